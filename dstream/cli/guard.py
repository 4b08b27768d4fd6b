"""Keeps a script that is run only for the sake of its job from changing the job's local checkpoint or output.

Scripts often clear old output before they build their job. This sees what goes through Python's own file functions,
so it guards against such habits, and is no sandbox.
"""

import contextlib
import fnmatch
import functools
import glob
import os
import sys
from collections.abc import Iterator
from typing import Any

from dstream.core import codes
from dstream.core.storage import Storage
from dstream.history.retained import Retained, is_within

_WRITES = os.O_WRONLY | os.O_RDWR
_PLACES: dict[str, list[tuple[int, int | None]]] = {
    "open": [(0, None)],
    "os.truncate": [(0, None)],
    "os.remove": [(0, 1)],
    "shutil.rmtree": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
}
"""For each audit event, which of its arguments are paths, each with the one that has the folder it is relative to."""

_guarded: list[str] = []


@contextlib.contextmanager
def guarding(checkpoint: str) -> Iterator[None]:
    """Meanwhile, a change to the checkpoint or to a folder that its sinks write raises a `JobError`."""
    _listen()
    _guarded[:] = _places(checkpoint)
    try:
        yield
    finally:
        _guarded.clear()


@functools.cache
def _listen() -> None:
    sys.addaudithook(_audit)  # It cannot be removed.


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _PLACES or not _guarded or (event == "open" and not arguments[2] & _WRITES):
        return
    for at, folder_at in _PLACES[event]:
        if isinstance(arguments[at], int) or (folder_at and arguments[folder_at] not in (None, -1)):
            continue
        path = os.path.realpath(os.fsdecode(arguments[at]))
        if any(_overlap(path, place) for place in _guarded):
            raise codes.READ_ONLY(
                f"the script was stopped from changing {path}, where the job has its checkpoint or output.",
                "Take that line out of the script, or of a copy of it, for this command.",
            )


def _places(checkpoint: str) -> list[str]:
    if "://" in checkpoint and not checkpoint.startswith("file://"):  # Its keys may be in the script.
        return []
    storage = Storage(checkpoint)
    commit = Retained(storage).log.newest_readable()
    steps = commit.steps.values() if commit else ()
    places = [storage.url, *(step.origins[0] for step in steps if step.role == "sink")]
    return [os.path.realpath(place) for place in places if os.path.isabs(place)]


def _overlap(path: str, place: str) -> bool:
    """The place of `saveAsTextFiles` has a `*` for the batch's time."""
    pattern = "[0-9]*".join(map(glob.escape, place.split("*")))
    return is_within(place, path) or fnmatch.fnmatchcase(f"{path}/", f"{pattern}/*")
