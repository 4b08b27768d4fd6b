"""A driver's heartbeat, and the standby that waits for it to stop. They decide only when: epochs do the fencing.

`leases/E` is the one file that is overwritten. A standby asks only whether it has changed, so no clocks are compared.

Heartbeats do not depend on the batches. A driver that is idle, slow or stuck is alive, and a standby would only get
stuck in the same batch.

Silence is counted in polls that succeeded and found no change. So it does not pass while storage is down, when
the other driver could send no heartbeat, nor while this process is itself paused.
"""

import contextlib
import itertools
import threading
from typing import NamedTuple

from dstream.checkpoint.log import EPOCHS, LEASES, Log, entry
from dstream.checkpoint.records import decode
from dstream.checkpoint.writer import Writer
from dstream.core import codes
from dstream.core.clock import Clock, Ids
from dstream.core.errors import CheckpointError, Superseded, Unavailable
from dstream.core.launch import LaunchOptions
from dstream.core.messages import log
from dstream.core.progress import format_seconds
from dstream.driver.background import Background
from dstream.driver.resume import check_sinks
from dstream.driver.retry import STALL_MS, RetryPolicy
from dstream.graph.graph import Graph
from dstream.graph.names import claim

_RELEASED = b"released"
HEARTBEATS = 6
"""How many heartbeats a driver sends in one takeover time-out."""

_LONGEST_POLL_MS = 1000


class Sighting(NamedTuple):
    """The newest epoch, how long its driver may stay quiet by its own settings, and its last heartbeat."""

    epoch: int
    quiet_ms: int
    heartbeat: bytes | None

    @property
    def is_vacant(self) -> bool:
        """Whether no driver has ever run, or the last has said that it is done."""
        return not self.epoch or self.heartbeat == _RELEASED


def look(saved: Log, before: Sighting | None) -> Sighting:
    """Who has the checkpoint now. It writes nothing."""
    storage = saved.storage
    if before and storage.find(entry(EPOCHS, before.epoch + 1)) is None:
        epoch, quiet_ms = before.epoch, before.quiet_ms
    else:
        epoch = max(saved.numbers(EPOCHS), default=0)
        data = storage.find(entry(EPOCHS, epoch))
        try:
            quiet_ms = decode(data, f"{storage.url}/{entry(EPOCHS, epoch)}")["quiet_ms"] if data else 0
        except CheckpointError as error:
            if error.code != codes.CHECKPOINT_CORRUPT.name:
                raise
            quiet_ms = 0  # Fencing needs only the file's name, and a standby has a time-out of its own.
    return Sighting(epoch, quiet_ms, storage.find(entry(LEASES, epoch)))


class LeaseHeartbeat:
    """Renews the lease, and reports stalls. It begins before the checkpoint is taken, since that too can stall."""

    def __init__(self, retry_policy: RetryPolicy, background: Background) -> None:
        self._background, self._over, self._renewals = background, threading.Event(), itertools.count(1)
        self._writer: Writer | None = None
        background.every(STALL_MS / 4, retry_policy.report_stall, self._over)

    def hold(self, writer: Writer, quiet_ms: int) -> None:
        """Renew the lease, often enough that a few may be lost."""
        self._writer = writer
        self._background.every(quiet_ms / HEARTBEATS, self._renew, self._over)

    def end(self, *, release: bool) -> None:
        """Stop the heartbeats. With `release`, a standby need not wait to be sure of that."""
        self._over.set()
        writer, self._writer = self._writer, None
        if writer and release:
            with contextlib.suppress(Exception):  # It only saves the standby some time.
                _write_lease(writer, _RELEASED)

    def _renew(self) -> None:
        try:
            if writer := self._writer:
                writer.check()
                _write_lease(writer, b"%d" % next(self._renewals))
        except Superseded:
            self._writer = None
        except Exception as error:  # The batches meet the same fault, and report it.
            log.debug("could not renew the lease: %s", error)


def _write_lease(writer: Writer, heartbeat: bytes) -> None:
    # A job that was left open must not bring back a folder that the user has deleted.
    if not writer.storage.local or writer.storage.exists(entry(EPOCHS, writer.epoch)):
        writer.storage.write(entry(LEASES, writer.epoch), heartbeat, durable=False)


class Standby:
    """Writes nothing while it waits. `waiting` says what for. It is `in_outage` while it cannot read the checkpoint."""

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
        # The job was built from what the checkpoint held then. If it could not go on, that should be known early.
        if (is_new or is_over or not self._is_compatible) and (commit := self._log.newest()):
            check_sinks(self._graph, commit, (), self._launch)
            claim(self._graph, commit)
            self._is_compatible = True
        if is_over and seen.epoch:
            why = "has stopped" if seen.is_vacant else f"has been quiet for {format_seconds(self._silent_ms / 1000)}"
            log.info("the driver of epoch %d %s, so this one takes over", seen.epoch, why)
        elif is_new and not is_over:
            self.waiting = f"standing by while the driver of epoch {seen.epoch} runs {self._log.storage.url}"
            log.info("%s", self.waiting)
        return seen.epoch if is_over else None
