"""The page's charts. They are built once, empty, and the browser fills their data source as batches commit."""

import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from bokeh.embed import json_item
from bokeh.models import ColumnDataSource, DataRange1d, DatetimeTickFormatter, HoverTool, Legend, NumeralTickFormatter
from bokeh.plotting import figure

_GREY, _BLUE, _GREEN, _AMBER = "#808894", "#3b82f6", "#16a34a", "#d97706"
_CHARTS = {
    "Rows per batch": (
        "0.[0]a",
        {"rows_in": ("in", _BLUE), "rows_out": ("out", _GREEN), "rejected": ("rejected", _AMBER)},
    ),
    "Batch time, ms": ("0,0", {"duration_ms": ("batch", _BLUE), "interval_ms": ("interval", _GREY)}),
    "Lag, ms": ("0,0", {"lag_ms": ("lag", _BLUE)}),
    "State, bytes": ("0.[0]a", {"state_bytes": ("state", _BLUE)}),
}
_JITTER_MS = 250
_COLUMNS = ["batch", "started_ms", *(column for _, lines in _CHARTS.values() for column in lines)]


def columns(batches: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """The charts' data. Lines break, at a `None`, wherever the job sat out an interval with no batch.

    >>> batch = {**dict.fromkeys(_COLUMNS, 10), "interval_ms": 1000}
    >>> columns([{**batch, "started_ms": ms} for ms in (0, 1000, 9000)])["started_ms"]
    [0, 1000, None, 9000]
    """
    points: list[Mapping[str, Any]] = list(batches[:1])
    for before, batch in itertools.pairwise(batches):
        rest_ms = batch["started_ms"] - before["started_ms"] - before["duration_ms"]
        points += [{}, batch] if rest_ms > batch["interval_ms"] + _JITTER_MS else [batch]
    return {name: [point.get(name) for point in points] for name in _COLUMNS}


@functools.cache
def as_json() -> str:
    """What `Bokeh.embed.embed_item` takes, for each chart."""
    return json.dumps([json_item(_chart(title, *rest)) for title, rest in _CHARTS.items()])


def _chart(title: str, numerals: str, lines: Mapping[str, tuple[str, str]]) -> Any:
    source = ColumnDataSource(columns([]), name="batches")
    chart = figure(
        title=title,
        height=170,
        sizing_mode="stretch_width",
        x_axis_type="datetime",
        x_range=DataRange1d(default_span=10_000, range_padding=0.04),
        y_range=DataRange1d(start=0, range_padding=0.2, min_interval=4),
        tools="",
        toolbar_location=None,
        context_menu=None,
        background_fill_color=None,
        border_fill_color=None,
        outline_line_color=None,
    )
    drawn, dots = [], []
    for column, (label, colour) in lines.items():
        is_limit = column == "interval_ms"
        width = 3 if column == "rows_in" else 1.5  # It would be hidden where as many rows go out.
        line = chart.line("started_ms", column, source=source, color=colour, width=width, dash=[4, 4] * is_limit)
        if not is_limit:  # A line alone would not show a batch between two idle spells.
            dots.append(chart.scatter("started_ms", column, source=source, color=colour, size=width + 2))
        drawn.append((label, [line]))
    tips = [("batch", "@batch"), *((label, f"@{column}{{0,0}}") for column, (label, _) in lines.items())]
    chart.add_tools(HoverTool(tooltips=tips, renderers=dots[:1], mode="vline"))
    text = {"label_text_color": _GREY, "label_text_font_size": "11px", "label_height": 12, "glyph_height": 12}
    frame = {"border_line_color": None, "background_fill_color": None, "padding": 0, "margin": 0, "spacing": 10}
    chart.add_layout(Legend(items=drawn, orientation="horizontal", glyph_width=14, **text, **frame), "below")
    chart.title.update(text_color=_GREY, text_font_size="12px")
    for axis in (*chart.xaxis, *chart.yaxis):
        axis.update(major_label_text_color=_GREY, axis_line_color=None, major_tick_line_color=None)
        axis.update(minor_tick_line_color=None, major_label_standoff=2)
        axis.ticker.desired_num_ticks = 3
    chart.yaxis.ticker.min_interval = 1
    clock = dict.fromkeys(("microseconds", "milliseconds", "seconds", "minsec", "minutes"), "%T")
    chart.xaxis.formatter = DatetimeTickFormatter(**clock, hourmin="%H:%M", hours="%H:%M", context=None)
    chart.yaxis.formatter = NumeralTickFormatter(format=numerals)
    chart.xgrid.visible, chart.ygrid.grid_line_color, chart.ygrid.grid_line_alpha = False, _GREY, 0.25
    return chart
