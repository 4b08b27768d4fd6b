"""Rows as a table or a plot for a notebook, each of a bounded size, and legible on light and dark backgrounds."""

import base64
import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from dstream.core import codes
from dstream.core.frames import to_pandas
from dstream.core.messages import count
from dstream.core.secrets import scrub
from dstream.formats.locale import is_number
from dstream.ui import html
from dstream.ui.frames import format_frame
from dstream.ui.notebook.live import Picture

if TYPE_CHECKING:
    import pandas as pd

_NO_ROWS = "No rows to plot yet."
_END_ROWS = 5
_MOST_CHARACTERS = 120
_MOST_SERIES, _MOST_BARS = 20, 500
_GREY = "#808894"


def table_picture(rows: pa.Table, job: Mapping[str, Any]) -> Picture:
    """The first and last rows, under the job's status."""
    total = rows.num_rows
    is_cut = total > 3 * _END_ROWS
    ends = pa.concat_tables([rows.slice(0, _END_ROWS), rows.slice(total - _END_ROWS)]) if is_cut else rows
    frame = to_pandas(ends)
    cells: list[Any] = [
        [_cell(value) if is_valid else None for value, is_valid in zip(values, valid, strict=True)]
        for values, valid in zip(frame.itertuples(index=False), frame.notna().itertuples(index=False), strict=True)
    ]
    if is_cut:
        cells.insert(_END_ROWS, None)
    numeric = list(map(is_number, rows.schema.types))
    plain = "\n".join([count(total, "row"), *([scrub(format_frame(frame))] if total else [])])
    return Picture(
        {"text/plain": plain, "text/html": html.standalone("view", job, total, rows.column_names, numeric, cells)}
    )


@dataclass(frozen=True)
class Plot:
    """The arguments of `MemoryView.plot`."""

    x: str | None
    y: str | list[str] | None
    by: str | None
    transform: "Callable[[pd.DataFrame], Any] | None"
    options: Mapping[str, Any]

    def check(self, columns: list[str]) -> None:
        """Refuse what could never be drawn, without waiting for rows."""
        if self.by is not None and not (self.x and isinstance(self.y, str)):
            raise codes.INVALID_ARGUMENT("plot(by=...) needs one column as x and one as y.")
        named = [] if self.transform else [self.x, self.by, *(self.y if isinstance(self.y, list) else [self.y])]
        for name in (name for name in named if name is not None and name not in columns):
            raise codes.COLUMN_NOT_FOUND(f"plot finds no column {name!r}.", f"The columns are: {', '.join(columns)}")

    def picture(self, rows: pa.Table) -> Picture:
        """Drawn without pyplot's figures, which belong to the notebook's own thread."""
        from matplotlib.figure import Figure

        data = to_pandas(rows)
        if self.transform and len(data):
            data = self.transform(data)
        if not len(data):
            return Picture({"text/plain": _NO_ROWS, "text/html": html.standalone("notice", _NO_ROWS)})
        options = dict(self.options)
        figure = Figure(options.pop("figsize", (8, 3)), layout="constrained")
        self._draw(data, figure.subplots(), options)
        _suit_any_theme(figure)
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=200, transparent=True)
        encoded = base64.b64encode(image.getvalue()).decode()
        return Picture(
            {"text/plain": f"<a plot of {count(len(data), 'row')}>", "image/png": encoded},
            {"image/png": {"width": round(figure.get_figwidth() * 100)}},
        )

    def _draw(self, data: Any, axes: Any, options: dict[str, Any]) -> None:
        kind = options.get("kind", "line")
        if self.by is not None and (series := data[self.by].nunique()) > _MOST_SERIES:
            raise codes.LIMIT_EXCEEDED(f"plot(by={self.by!r}) has {series:,} series, and draws at most {_MOST_SERIES}.")
        if kind in ("bar", "barh", "pie") and len(data) > _MOST_BARS:
            raise codes.LIMIT_EXCEEDED(
                f"a {kind} plot draws at most {_MOST_BARS} rows, not {len(data):,}.",
                "Pick some with top() or transform=.",
            )
        if self.by is not None:
            data.pivot(index=self.x, columns=self.by, values=self.y).plot(ax=axes, **{"ylabel": self.y, **options})
            return
        if self.x is not None and kind in ("line", "area"):
            data = data.sort_values(self.x)
        data.plot(ax=axes, **{name: value for name, value in (("x", self.x), ("y", self.y)) if value}, **options)


def _suit_any_theme(figure: Any) -> None:
    from matplotlib.text import Text

    for axes in figure.axes:
        axes.tick_params(which="both", colors=_GREY)
        axes.spines[:].set_color(_GREY)
        axes.spines[["top", "right"]].set_visible(False)
        if legend := axes.get_legend():
            legend.set_frame_on(False)
    for text in figure.findobj(Text):
        text.set_color(_GREY)
        if "$" in text.get_text() and "\\mathdefault" not in text.get_text():  # A user's "$5 to $10" is no formula.
            text.set_parse_math(False)


def _cell(value: object) -> str:
    text = f"{round(value, 6):.15g}" if isinstance(value, float) and abs(value) >= 1e-3 else str(value)
    text = scrub(text[: 100 * _MOST_CHARACTERS])
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…"
