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
from dstream.views import html
from dstream.views.notebook.cells import Cell, current_cell, kernel_shell, name_cells, on_event

_EVERY_SECONDS = 1
_REST_FACTOR = 10
_MOST_DISPLAYS = 50


class Picture(NamedTuple):
    """What Jupyter shows: data and metadata, each by MIME type."""

    data: dict[str, str]
    metadata: dict[str, Any] | None = None


def failure_picture(error: BaseException) -> Picture:
    """An error, with the user's traceback."""
    text = name_cells(format_failure(error).rstrip())
    return Picture({"text/plain": text, "text/html": html.standalone("failure", text)})


@dataclass(eq=False)
class Live:
    """`draw` is called whenever `version` has changed, and for the last time once `is_over`.

    `is_moving` says whether a job changes it in the background. If not, it is brought up to date as each cell ends.
    """

    draw: Callable[[], Picture]
    version: Callable[[], object]
    is_over: Callable[[], bool]
    is_moving: Callable[[], bool]
    _id: str = field(default_factory=lambda: uuid.uuid4().hex)
    _drawn: object = None
    _due: float = 0

    def show(self) -> None:
        """Display it in the running cell. An error in this first drawing is raised there."""
        self._publisher = kernel_shell().display_pub
        with _drawing:
            is_over, self._drawn = self.is_over(), self.version()
            self._picture = self.draw()
            self._publisher.publish(*self._picture, transient={"display_id": self._id})
            if not is_over and hasattr(self._publisher, "register_hook"):  # %%capture would keep every redraw.
                _keep(self)

    def _redraw(self) -> None:
        began, is_over = time.monotonic(), self.is_over()
        if (version := self.version()) != self._drawn:
            try:
                picture = self.draw()
            except Exception as error:
                picture = failure_picture(error)
            if picture != self._picture:
                self._publisher.publish(*picture, transient={"display_id": self._id}, update=True)
            self._picture, self._drawn = picture, version
            self._due = time.monotonic() + _REST_FACTOR * (time.monotonic() - began)
        if is_over:
            _shown.pop(self, None)


_shown: dict[Live, Cell] = {}
_drawing = threading.RLock()
_thread: threading.Thread | None = None


def _keep(live: Live) -> None:
    global _thread
    _shown[live] = current_cell()
    if len(_shown) > _MOST_DISPLAYS:
        del _shown[next(iter(_shown))]
    on_event("pre_run_cell", _forget_replaced)
    on_event("post_run_cell", _settle)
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
            if not _shown:
                _thread = None
                return


def _forget_replaced(info: object) -> None:
    cell = current_cell()
    for live, shown_by in list(_shown.items()):
        if shown_by.id and shown_by.is_rerun_by(cell):
            _shown.pop(live, None)


def _settle(result: object) -> None:
    """A notebook may be saved, or its kernel ended, as soon as a cell has run."""
    for live in [live for live in list(_shown) if not live.is_moving()]:
        with _drawing:
            live._redraw()
