"""What a job does when something fails or stalls: wait out an outage, retry other failures a few times, and say why."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from dstream.core import codes
from dstream.core.clock import Clock
from dstream.core.errors import DivergedTask, DStreamError, Unavailable, UserCodeError, one_line
from dstream.core.messages import log
from dstream.core.outages import outage
from dstream.core.progress import format_seconds
from dstream.core.settings import Settings
from dstream.core.storage import oldest_request
from dstream.graph.graph import Graph
from dstream.graph.source import SourceNode

T = TypeVar("T")

_FIRST_WAIT_MS, _LONGEST_WAIT_MS = 100, 5000
_STOPPING_MS = 5000
"""A job that has been asked to stop still waits this long, so that a brief outage does not cost it its last batch."""

_REMIND_MS = 30_000
_LONGEST_HANG_MS = 60_000
"""An attempt that took longer than this to fail was working for the rest of the time."""

STALL_MS = 20_000
_RESUMES = "Nothing is lost: fix the cause and start the job again, and it goes on from its last commit."


class RetryPolicy:
    """`doing` is what the attempt under way is busy with. If `endless`, as a standby is, no outage is too long.

    `advice` ends each error that gives up.
    """

    advice = _RESUMES

    def __init__(self, settings: Settings, clock: Clock, stop: threading.Event, *, endless: bool = False) -> None:
        self._settings, self._clock, self._stop, self._endless = settings, clock, stop, endless
        self.doing = ""
        self._outage: str | None = None
        self._under_way: tuple[str, float] | None = None
        self._reported_s = 0.0

    @property
    def waiting(self) -> str | None:
        """What is unavailable or does not answer, if anything."""
        url, seconds = (self._under_way and oldest_request()) or ("", 0)
        return f"{url} has not answered for {format_seconds(seconds)}" if seconds * 1000 > STALL_MS else self._outage

    def run(
        self, what: str, attempt: Callable[[], T], failure: Callable[[int, Exception], Exception] | None = None
    ) -> T:
        """Only outages are tried again, unless there is a `failure(attempts, error)` to raise after other retries."""
        failures = lost_ms = 0
        wait_ms, told_ms = _FIRST_WAIT_MS, None
        try:
            while True:
                began_ms = self._clock.now_ms()
                self._under_way, self._reported_s, self.doing = (what, time.monotonic()), 0, ""
                try:
                    result = attempt()
                    break
                except Exception as error:
                    self._under_way = None
                    lost_ms += min(max(self._clock.now_ms() - began_ms, 0), _LONGEST_HANG_MS)
                    if (down := as_outage(error)) is None:
                        failures += 1
                        if not failure or (isinstance(error, DStreamError) and not isinstance(error, UserCodeError)):
                            raise
                        if failures > self._settings.retries or self._must_stop(lost_ms):
                            raise failure(failures, error) from error
                        log.warning("%s failed, and will be tried again: %s", what, one_line(error))
                    else:
                        self._wait_or_raise(what, down, lost_ms)
                        if told_ms is None or lost_ms - told_ms >= _REMIND_MS:
                            told_ms, left = lost_ms, format_seconds((self._settings.outage_ms - lost_ms) / 1000)
                            limit = "" if self._endless else f", for up to {left}"
                            log.warning("%s is waiting%s: %s", what, limit, down)
                self._clock.wait(wait_ms, threading.Event() if self._stop.is_set() else self._stop)
                lost_ms, wait_ms = lost_ms + wait_ms, min(2 * wait_ms, _LONGEST_WAIT_MS)
        finally:
            self._outage = self._under_way = None
        if told_ms is not None:
            log.info("%s has gone on, after waiting for %s", what, format_seconds(lost_ms / 1000))
        return result

    def report_stall(self) -> None:
        """From another thread, now and then: say what a long attempt is doing, ever less often."""
        what, since = self._under_way or ("", time.monotonic())
        seconds = time.monotonic() - since
        if seconds - self._reported_s >= min(max(STALL_MS / 1000, self._reported_s), 300):
            self._reported_s = seconds
            why = self.waiting or f"it is {self.doing or 'still at work'}"
            log.warning("%s has taken %s so far: %s", what, format_seconds(seconds), why)

    def _wait_or_raise(self, what: str, down: DStreamError, lost_ms: int) -> None:
        self._outage, waited = str(down).partition("\n")[0], format_seconds(lost_ms / 1000)
        if self._must_stop(lost_ms):
            cause = f"the job was stopped when {what} had waited for {waited}: {down}"
            raise codes.OUTAGE_TIMEOUT(cause, self.advice) from down
        if lost_ms >= self._settings.outage_ms and not self._endless:
            remedy = f"{self.advice} The setting dstream.outage-timeout makes it wait longer."
            raise codes.OUTAGE_TIMEOUT(f"{what} gave up after waiting for {waited}: {down}", remedy) from down

    def _must_stop(self, lost_ms: int) -> bool:
        return self._stop.is_set() and lost_ms >= _STOPPING_MS


def restart_advice(graph: Graph, *, temporary: bool) -> str:
    """The remedy for a job that has given up. Its checkpoint may be a `temporary` one."""
    unreplayable = sorted({node.source.origin for node in graph.of_kind(SourceNode) if not node.source.replayable})
    if temporary:
        advice = (
            "Fix the cause. This job has no checkpoint, so a new run begins afresh, with no state and no record of "
            "what it has read or written. Give it one, with checkpoint= or --checkpoint, to resume after a failure."
        )
    elif unreplayable:
        advice = "Fix the cause and start the job again, and it goes on from its last commit."
    else:
        return _RESUMES
    which = "what it has sent" if temporary else "what no batch has taken yet, or is sent while the job is down,"
    return advice + "".join(f" A {origin} cannot be read again, so {which} is lost." for origin in unreplayable)


def as_outage(error: Exception) -> DStreamError | None:
    """`error`, if waiting may fix it. A task runs twice when a cluster loses workers, which is no fault of the job."""
    if isinstance(error, DStreamError):
        return error if isinstance(error, Unavailable | DivergedTask) else None
    if (down := outage(error, "something that the job needs")) is not None:
        down.__cause__ = error
    return down
