"""Whether the end of a file is taken or waits, and what the user is told meanwhile.

A last line without a newline may be whole, or half written. It is taken only on evidence that no more of it will come.
"""

import time
from dataclasses import dataclass

from dstream.connectors.files.listing import Stat, Watched
from dstream.connectors.files.reader import Ending
from dstream.core.messages import log
from dstream.graph.contracts import Request

SETTLE_MS = 1000

# A buffered writer flushes whole blocks, wherever in a line they end, and may then pause for long.
_BLOCK_BYTES = 4096
_BLOCK_SETTLE_S = 3600


@dataclass
class _Sighting:
    stat: Stat
    since: float
    grown: bool
    held: bool = False
    said: bool = False
    needs_time: bool = False
    stuck: bool = False


class Waiting:
    """What the driver has seen of the files that it has not read to their ends."""

    def __init__(self, watched: Watched, settle_ms: int) -> None:
        self._watched, self._settle_s = watched, settle_ms / 1000
        self._seen: dict[str, _Sighting] = {}

    def see(self, name: str, stat: Stat, earlier_size: int = 0) -> None:
        """Note a file as it is now. `earlier_size` is one that it has had before."""
        last = self._seen.get(name)
        if last is None or last.stat != stat:
            sizes = {earlier_size, last.stat.size if last else 0}
            grown = any(0 < size < stat.size for size in sizes) or bool(last and last.grown)
            self._seen[name] = _Sighting(stat, time.monotonic(), grown, held=bool(last and last.held))

    def has_grown(self, name: str) -> bool:
        """Whether the file has been seen at two sizes."""
        return self._seen[name].grown

    def is_changing(self, name: str) -> bool:
        """Whether the file could not be read last time, and has changed within the settle time."""
        return self._seen[name].held and self._age(name) < self._settle_s

    def is_stuck(self, name: str, stat: Stat) -> bool:
        """Whether the file's end waits for a change that has not come."""
        last = self._seen.get(name)
        return last is not None and last.stuck and last.stat == stat

    def takes(self, name: str, grown: bool, request: Request, ending: Ending) -> bool:
        """Whether to take an ending that looks so. It may wait for a fresh file to settle."""
        seen = self._seen[name]
        if request.final or self._watched.atomic or ending is Ending.COMPLETE:
            return True
        if ending is Ending.INCOMPLETE or grown or seen.grown:
            return False
        seen.needs_time = seen.stat.size % _BLOCK_BYTES == 0 and self._age(name) < _BLOCK_SETTLE_S
        if seen.needs_time:
            return False
        if (rest := self._settle_s - self._age(name)) > 0:
            # Even a live job waits a little: in a later batch, the line would be behind the watermark of its file.
            if request.live and rest > SETTLE_MS / 1000:
                return False
            time.sleep(rest)
        return self._watched.stat(name) == seen.stat

    def hold(self, name: str, reason: str, request: Request, *, gave_pieces: bool = False) -> None:
        """Say that a file waits: once for each size, and in a live job only when it has stopped changing.

        One that `gave_pieces` is looked at again, since their plan may be dropped.
        """
        seen = self._seen[name]
        seen.held = True
        if not seen.said and not (request.live and self._age(name) < 2 * self._settle_s):
            seen.said = True
            log.warning("%s is not read to its end: %s", self._watched.label(name), reason)
        seen.stuck = seen.said and not (seen.needs_time or gave_pieces)

    def forget(self, name: str) -> None:
        """The file has been read to its end."""
        self._seen.pop(name, None)

    def forget_missing(self, listed: dict[str, Stat]) -> None:
        """Say which files went away while they waited."""
        for name in self._seen.keys() - listed.keys():
            if self._seen.pop(name).held:
                log.warning("%s went away before it could be read to its end", self._watched.label(name))

    def _age(self, name: str) -> float:
        """Seconds for which the file has been still. An mtime in the future counts for nothing."""
        seen = self._seen[name]
        by_mtime = time.time() - seen.stat.stamp / 1e9 if isinstance(seen.stat.stamp, int) else 0
        return max(by_mtime, time.monotonic() - seen.since)
