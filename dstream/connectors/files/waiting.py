"""Whether the end of a file is taken or waits, and what the user is told meanwhile.

A last line without a newline may be whole, or half written. It is taken only on evidence that no more of it will come.
While it only waits for time to pass, it holds the watermark, so that it is no later than the lines before it.
"""

import contextlib
import math
import os
import time
from collections.abc import Container, Mapping
from dataclasses import dataclass

from dstream.connectors.files.ledger import Entry
from dstream.connectors.files.listing import Stat, Watched
from dstream.connectors.files.reader import Ending
from dstream.connectors.files.rotation import kin_of
from dstream.core.messages import log
from dstream.graph.contracts import Request

_LIVE_SETTLE_S, _SETTLE_S = 15, 1
"""A live job has other things to do meanwhile. `step` and `processAllAvailable` stand still."""

_GROWN_SETTLE_S = 60
_SAVING_S = 300
"""A file that has been growing for longer is a log, whose writer may pause for any time."""

# A buffered writer flushes whole blocks, wherever in a line they end, and may then pause for long.
_BLOCK_BYTES = 4096
_BLOCK_SETTLE_S = 3600

_EARLIER_RUN = -1


@dataclass
class Sighting:
    """A file at one size. It needs no look before `retry_at`, and has waited since the batch `waits_from`."""

    stat: Stat
    since: float
    grown: bool
    ends_on_block: bool
    was_begun: bool
    held: bool = False
    said: bool = False
    retry_at: float = 0
    waits_from: int | None = None


class Waiting:
    """What the driver has seen of the files that it has not read to their ends."""

    def __init__(self, watched: Watched, settle_ms: int | None) -> None:
        self._watched, self._settle_s = watched, None if settle_ms is None else settle_ms / 1000
        self._seen: dict[str, Sighting] = {}
        self._open: tuple[object, set[str]] = None, set()

    def see(self, name: str, stat: Stat, known: Entry | None = None, earlier_size: int = 0) -> Sighting:
        """Note a file as it is now. `earlier_size` is one that it has had before."""
        last = self._seen.get(name)
        if last and last.stat == stat:
            return last
        last = last if last and last.stat.inode == stat.inode and last.stat.size <= stat.size else None
        sizes = {earlier_size, known.size if known else 0, last.stat.size if last else 0}
        smaller = [size for size in sizes if 0 < size < stat.size]
        self._seen[name] = Sighting(
            stat,
            time.monotonic() - max(time.time() - stat.stamp / 1e9 if isinstance(stat.stamp, int) else 0, 0),
            grown=bool(smaller or (last and last.grown) or (known and known.grown)),
            ends_on_block=any((stat.size - size) % _BLOCK_BYTES == 0 for size in (0, *smaller)),
            was_begun=bool(known and known.is_of(stat)),
            held=bool(last and last.held),
        )
        return self._seen[name]

    def is_changing(self, name: str) -> bool:
        """Whether the file could not be read last time, and has only just changed."""
        return self._seen[name].held and self._age(name) < _SETTLE_S

    def is_stuck(self, name: str, stat: Stat, *, live: bool) -> bool:
        """Whether the file's end waits for a change, or for a time, that has not come."""
        last = self._seen.get(name)
        return last is not None and last.stat == stat and last.retry_at > (time.monotonic() if live else 1e300)

    def holds_any(self) -> bool:
        """Whether the end of some file is waiting."""
        return any(seen.held for seen in self._seen.values())

    def since(self) -> int | None:
        """The first batch that could have had a line which only waits for time to pass."""
        return min((seen.waits_from for seen in self._seen.values() if seen.waits_from is not None), default=None)

    def takes(self, name: str, request: Request, ending: Ending) -> bool:
        """Whether to take an ending that looks so. It may wait for a fresh file to settle."""
        seen = self._seen[name]
        if seen.was_begun and seen.waits_from is None and ending is not Ending.INCOMPLETE:
            seen.waits_from = _EARLIER_RUN
        if request.final or self._watched.atomic or ending is Ending.COMPLETE:
            return True
        if ending is Ending.INCOMPLETE:
            return False
        settle_s = (_LIVE_SETTLE_S if request.live else _SETTLE_S) if self._settle_s is None else self._settle_s
        rest = self._rest_s(name, settle_s)
        if seen.waits_from is None:
            seen.waits_from = request.task.batch.number
        if 0 < rest <= settle_s and not (request.live or seen.grown or seen.ends_on_block):
            time.sleep(rest)
            rest = 0
        if rest <= 0 and self._is_open(name, request):
            seen.waits_from, rest = None, max(settle_s, _SETTLE_S)
        if rest == math.inf:
            seen.waits_from = None
        elif rest > 0:
            seen.retry_at = time.monotonic() + min(rest, _LIVE_SETTLE_S)
        return rest <= 0 and self._watched.stat(name) == seen.stat

    def hold(self, name: str, reason: str, request: Request, *, gave_pieces: bool = False) -> None:
        """Say that a file waits: once for each size, and in a live job only when that is lasting.

        One that `gave_pieces` is looked at again, since their plan may be dropped.
        """
        seen = self._seen[name]
        seen.held = True
        timeout_s = 2 * _SETTLE_S if seen.waits_from is None else 2 * max(_GROWN_SETTLE_S, self._settle_s or 0)
        if not seen.said and not (request.live and self._age(name) < timeout_s):
            seen.said = True
            log.warning("%s is not read to its end: %s", self._watched.label(name), reason)
        if gave_pieces:
            seen.retry_at = 0
        elif seen.said and seen.retry_at <= time.monotonic():
            seen.retry_at = math.inf

    def forget(self, name: str) -> None:
        """The file has been read to its end."""
        self._seen.pop(name, None)

    def forget_missing(self, listed: Mapping[str, Stat], moved: Container[str]) -> None:
        """Say which files went away while they waited, unless they were rotated."""
        for name in self._seen.keys() - listed.keys():
            seen, plain = self._seen.pop(name), kin_of(self._watched.short(name)).plain
            if not seen.held or name in moved:
                continue
            later = ((kin_of(self._watched.short(other)), stat) for other, stat in listed.items())
            if not any(plain in kin[:2] or stat.inode == seen.stat.inode != 0 for kin, stat in later):
                log.warning("%s went away before it could be read to its end", self._watched.label(name))

    def _rest_s(self, name: str, settle_s: float) -> float:
        """For how much longer the file must be still."""
        seen = self._seen[name]
        if not seen.grown:
            return max(settle_s, _BLOCK_SETTLE_S * seen.ends_on_block) - self._age(name)
        if seen.ends_on_block or not seen.stat.inode:
            return math.inf
        changed_ns = os.stat(self._watched.path(name)).st_ctime_ns  # No program can set this one back.
        if changed_ns - self._watched.birth(name) > _SAVING_S * 10**9:
            return math.inf
        return max(settle_s, _GROWN_SETTLE_S) - min(self._age(name), time.time() - changed_ns / 1e9)

    def _is_open(self, name: str, request: Request) -> bool:
        """Whether a process on this machine is writing it. Finding out takes some milliseconds, so it is asked once."""
        if not self._watched.storage.local:
            return False
        if self._open[0] is not request:
            self._open = request, _open_for_writing()
        return os.path.realpath(self._watched.path(name)) in self._open[1]

    def _age(self, name: str) -> float:
        """Seconds for which the file has been still. The machine's clock counts only as the file is first seen."""
        return time.monotonic() - self._seen[name].since


def _open_for_writing() -> set[str]:
    """The real paths of the files that are being written by those processes that this one may look at."""
    import psutil

    paths: set[str] = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            paths.update(file.path for file in process.open_files() if getattr(file, "mode", "w") != "r")
    return paths
