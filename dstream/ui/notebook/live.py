"""Displays that redraw themselves, through display ids, which every Jupyter front end has, and the pictures in them.

One thread redraws them all. Each then rests for ten times as long as that took, so that jobs keep the interpreter.
Each redraw replaces the output in the notebook, so a saved notebook holds the last one and needs no kernel to show it.
A table or a plot is of a bounded size, and legible on light and dark backgrounds.
"""

import base64
import io
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from dstream.core import codes
from dstream.core.errors import format_failure
from dstream.core.frames import to_pandas
from dstream.core.messages import count
from dstream.core.secrets import scrub
from dstream.driver.job import Job
from dstream.formats.locale import is_number
from dstream.ui import html
from dstream.ui.frames import format_frame
from dstream.ui.notebook.cells import Cell, current_cell, kernel_shell, name_cells, on_event

_EVERY_SECONDS = 1
_REST_FACTOR = 10
_MOST_DISPLAYS = 50
_TOO_MANY = f"Out of date: only the newest {_MOST_DISPLAYS} displays are live. Display this again for a live one."
if TYPE_CHECKING:
    import pandas as pd

_NO_ROWS = "No rows to plot yet."
_END_ROWS = 5
_MOST_CHARACTERS = 120
_MOST_SERIES, _MOST_BARS = 20, 500
_GREY = "#808894"


class Picture(NamedTuple):
    """What Jupyter shows: data and metadata, each by MIME type."""

    data: dict[str, str]
    metadata: dict[str, Any] | None = None


def failure_picture(error: BaseException) -> Picture:
    """An error, with the user's traceback."""
    text = name_cells(format_failure(error).rstrip())
    return Picture({"text/plain": text, "text/html": html.standalone("failure", text)})


class Feed(NamedTuple):
    """`draw` is called whenever `version` has changed, and for the last time once the job has ended."""

    job: Job
    draw: Callable[[], Picture]
    version: Callable[[], object]


@dataclass(eq=False)
class Live:
    """`hint` says why the display is out of date, if it is. That may come after the feed is over and let go of."""

    feed: Feed | None
    hint: Callable[[], str]
    _id: str = field(default_factory=lambda: uuid.uuid4().hex)
    _drawn: object = None
    _due: float = 0

    def show(self) -> None:
        """Display it in the running cell. An error in this first drawing is raised there."""
        assert self.feed is not None
        self._publisher = kernel_shell().display_pub
        with _drawing:
            is_over, self._drawn = self.feed.job.ended.is_set(), self.feed.version()
            self._picture = self.feed.draw()
            self._published = self._picture, self.hint()
            self._publisher.publish(*_with_hint(*self._published), transient={"display_id": self._id})
            self.feed = None if is_over else self.feed
            if hasattr(self._publisher, "register_hook"):  # %%capture would keep every redraw.
                _keep(self)

    def _redraw(self) -> None:
        if feed := self.feed:
            began, is_over = time.monotonic(), feed.job.ended.is_set()
            if (version := feed.version()) != self._drawn:
                try:
                    self._picture = feed.draw()
                except Exception as error:
                    self._picture = failure_picture(error)
                self._drawn, self._due = version, time.monotonic() + _REST_FACTOR * (time.monotonic() - began)
            if is_over:
                self.feed = self._drawn = None
        self._publish(self.hint())

    def _publish(self, hint: str) -> None:
        if (self._picture, hint) != self._published:
            self._published = self._picture, hint
            self._publisher.publish(*_with_hint(*self._published), transient={"display_id": self._id}, update=True)


def _with_hint(picture: Picture, hint: str) -> Picture:
    data = picture.data
    if not hint:
        return picture
    if "image/png" in data and picture.metadata:
        body = html.render("image", data["image/png"], picture.metadata["image/png"]["width"])
    else:
        body = data["text/html"]
    hinted = {"text/plain": f"{hint}\n{data['text/plain']}", "text/html": html.standalone("hint", hint) + body}
    return picture._replace(data={**data, **hinted})


_shown: dict[Live, Cell] = {}
_drawing = threading.RLock()
_thread: threading.Thread | None = None


def redraw_idle(result: object = None) -> None:
    """Bring up to date what no job is changing. A notebook may be saved, or its kernel ended, once a cell has run."""
    for live in list(_shown):
        if not ((feed := live.feed) and feed.job.started and not feed.job.ended.is_set()):
            with _drawing:
                live._redraw()


def _keep(live: Live) -> None:
    global _thread
    _shown[live] = current_cell()
    for is_fed in (True, False):
        for oldest in [each for each in _shown if bool(each.feed) == is_fed][:-_MOST_DISPLAYS]:
            del _shown[oldest]
            oldest._publish(_TOO_MANY if is_fed else oldest.hint())
    on_event("pre_run_cell", _forget_replaced)
    on_event("post_run_cell", redraw_idle)
    if _thread is None or not _thread.is_alive():
        _thread = threading.Thread(target=_redraw_all, name="dstream-displays", daemon=True)
        _thread.start()


def _redraw_all() -> None:
    global _thread
    while True:
        time.sleep(_EVERY_SECONDS)
        for live in list(_shown):
            with _drawing:
                if live._due <= time.monotonic():
                    live._redraw()
        with _drawing:
            if not any(live.feed for live in list(_shown)):
                _thread = None
                return


def _forget_replaced(info: object) -> None:
    cell = current_cell()
    for live, shown_by in list(_shown.items()):
        if shown_by.id and shown_by.is_rerun_by(cell):
            _shown.pop(live, None)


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
    view = html.standalone("view", job, total, rows.column_names, numeric, cells)
    return Picture({"text/plain": plain, "text/html": view})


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
