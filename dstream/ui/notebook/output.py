"""What a job that runs in the background prints. The end of it is kept for the job's card.

Left alone, it would land in whichever cell ran last, and grow the notebook for as long as the job runs.
"""

import asyncio
import contextlib
import re
import sys
import threading
from collections.abc import Callable
from typing import Any

from dstream.core.secrets import scrub
from dstream.ui.notebook.cells import name_cells, on_event

_KEPT_CHARACTERS = 20_000
_SHOWN_LINES = 200
_COLOURS = re.compile(r"\x1b\[[0-9;]{0,30}[A-Za-z]")


class Tail:
    """Takes what is written to standard output and error by the threads for which `owns_thread()` holds."""

    def __init__(self, owns_thread: Callable[[], bool]) -> None:
        self._owns_thread, self._text, self._lock = owns_thread, "", threading.RLock()

    def __str__(self) -> str:
        text = self._text
        if len(text) == _KEPT_CHARACTERS:  # What is left of the first word may be a password, with nothing to show it.
            text = re.sub(r"^\S*", "…", text)
        lines = name_cells(scrub(_COLOURS.sub("", text))).strip("\n").split("\n")
        return "\n".join(lines if len(lines) <= _SHOWN_LINES else ["…", *lines[-_SHOWN_LINES:]])

    def attach(self) -> None:
        """Begin to take output."""
        _tails.append(self)
        _divert()
        on_event("post_run_cell", _divert_again)

    def detach(self) -> None:
        """Take no more."""
        if self in _tails:
            _tails.remove(self)

    def _add(self, text: str) -> None:
        with self._lock:
            self._text = (self._text + text[-_KEPT_CHARACTERS:])[-_KEPT_CHARACTERS:]


_tails: list[Tail] = []


class _Write:
    """Stands for a stream's `write`. The stream itself stays, as the kernel and logging handlers hold on to it."""

    def __init__(self, write: Callable[[str], int]) -> None:
        self._write = write

    def __call__(self, text: str) -> int:
        tail = next((tail for tail in list(_tails) if tail._owns_thread()), None)
        if tail is None:
            return self._write(text)
        tail._add(text)
        return len(text)


def _divert() -> None:
    streams: list[Any] = [sys.stdout, sys.stderr]
    for stream in streams:
        if not isinstance(stream.write, _Write):
            stream.write = _Write(stream.write)


def _divert_again(result: object) -> None:
    """IPython wraps `write` for each cell, and puts back what it found only after this event."""
    with contextlib.suppress(RuntimeError):  # The cell was not run by the kernel's loop.
        asyncio.get_running_loop().call_soon(_divert)
