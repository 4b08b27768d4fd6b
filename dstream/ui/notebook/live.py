"""Displays that redraw themselves, through display ids, which every Jupyter front end has.

One thread redraws them all. Each then rests for ten times as long as that took, so that jobs keep the interpreter.
Each redraw replaces the output in the notebook, so a saved notebook holds the last one and needs no kernel to show it.
"""

import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dstream.core.errors import format_failure
from dstream.ui import html
from dstream.ui.notebook.cells import Cell, current_cell, kernel_shell, name_cells, on_event

_EVERY_SECONDS = 1
_REST_FACTOR = 10
_MOST_DISPLAYS = 50
_TOO_MANY = f"Out of date: only the newest {_MOST_DISPLAYS} displays are live. Display this again for a live one."


class Picture(NamedTuple):
    """What Jupyter shows: data and metadata, each by MIME type."""

    data: dict[str, str]
    metadata: dict[str, Any] | None = None


def failure_picture(error: BaseException) -> Picture:
    """An error, with the user's traceback."""
    text = name_cells(format_failure(error).rstrip())
    return Picture({"text/plain": text, "text/html": html.standalone("failure", text)})


class Feed(NamedTuple):
    """`draw` is called whenever `version` has changed, and for the last time once `is_over`.

    `is_moving` says whether a job changes it in the background. If not, it is brought up to date as each cell ends.
    """

    draw: Callable[[], Picture]
    version: Callable[[], object]
    is_over: Callable[[], bool]
    is_moving: Callable[[], bool]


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
            is_over, self._drawn = self.feed.is_over(), self.feed.version()
            self._picture = self.feed.draw()
            self._published = self._picture, self.hint()
            self._publisher.publish(*_with_hint(*self._published), transient={"display_id": self._id})
            self.feed = None if is_over else self.feed
            if hasattr(self._publisher, "register_hook"):  # %%capture would keep every redraw.
                _keep(self)

    def _redraw(self) -> None:
        if feed := self.feed:
            began, is_over = time.monotonic(), feed.is_over()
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
        if not ((feed := live.feed) and feed.is_moving()):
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
