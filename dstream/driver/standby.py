"""A driver that waits, writing nothing, until the one that has the checkpoint stops or its heartbeat does.

Silence is counted in polls that succeeded and found no change. So it does not pass while storage is down, when
the other driver could send no heartbeat, nor while this process is itself paused.
"""

import threading

from dstream.checkpoint.lease import Sighting, look
from dstream.checkpoint.log import Log
from dstream.checkpoint.writer import Writer
from dstream.core.clock import Clock
from dstream.core.errors import Superseded, Unavailable
from dstream.core.ids import Ids
from dstream.core.launch import LaunchOptions
from dstream.core.messages import log
from dstream.core.progress import format_seconds
from dstream.driver.sink_changes import check_sinks
from dstream.graph.graph import Graph
from dstream.graph.names import claim

HEARTBEATS = 6
"""How many heartbeats a driver sends in one takeover time-out."""

_LONGEST_POLL_MS = 1000


class Standby:
    """`waiting` says what for. It is `in_outage` while it cannot read the checkpoint."""

    def __init__(self, saved: Log, graph: Graph, quiet_ms: int, launch: LaunchOptions) -> None:
        self._log, self._graph, self._quiet_ms, self._launch = saved, graph, quiet_ms, launch
        self._poll_ms = min(quiet_ms / HEARTBEATS, _LONGEST_POLL_MS)
        self._seen: Sighting | None = None
        self._silent_ms, self._is_compatible = 0.0, False
        self.waiting, self.in_outage = "standing by", False

    def take_over(self, clock: Clock, ids: Ids, stop: threading.Event) -> Writer | None:
        """Wait for as long as it takes, through any outage. `None` if `stop` is set first."""
        while not stop.is_set():
            try:
                if (epoch := self._vacant_epoch()) is not None:
                    return Writer(self._log.storage, ids, self._quiet_ms, after=epoch)
            except Superseded:
                log.info("another standby has taken over first")
            except Unavailable as error:
                if not self.in_outage:
                    log.warning("the standby cannot watch the running driver, and keeps trying: %s", error)
                self._seen, self.waiting, self.in_outage = None, str(error).partition("\n")[0], True
            clock.wait(self._poll_ms, stop)
        return None

    def _vacant_epoch(self) -> int | None:
        before, self._seen = self._seen, look(self._log, self._seen)
        seen, self.in_outage = self._seen, False
        self._silent_ms = self._silent_ms + self._poll_ms if seen == before else 0
        is_new = before is None or before.epoch != seen.epoch
        is_over = seen.is_vacant or self._silent_ms >= max(self._quiet_ms, seen.quiet_ms)
        if is_new or is_over or not self._is_compatible:
            self._check_compatible()
        if is_over and seen.epoch:
            why = "has stopped" if seen.is_vacant else f"has been quiet for {format_seconds(self._silent_ms / 1000)}"
            log.info("the driver of epoch %d %s, so this one takes over", seen.epoch, why)
        elif is_new and not is_over:
            self.waiting = f"standing by while the driver of epoch {seen.epoch} runs {self._log.storage.url}"
            log.info("%s", self.waiting)
        return seen.epoch if is_over else None

    def _check_compatible(self) -> None:
        """The job was built from what the checkpoint held then. If it could not go on, that should be known early."""
        if commit := self._log.newest():
            check_sinks(self._graph, commit, (), self._launch)
            claim(self._graph, commit)
            self._is_compatible = True
