"""When a query's batches are cut. A `TriggerLoop` takes the place of the job's own loop, on the job's thread."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from dstream.driver.driver import Driver
from dstream.driver.job import flush, run_available
from dstream.driver.planning import BatchRequest, Trigger

_POLL_S, _IDLE_POLL_S, _IDLE_AFTER_S = 0.01, 0.1, 1.0
_IDLE_EVENT_S = 10


@dataclass(frozen=True)
class Schedule:
    """Spark's trigger. With an interval of 0, each batch follows the last at once."""

    interval_ms: int = 0
    once: bool = False
    available_now: bool = False
    finish: bool = False


class TriggerLoop:
    """A trigger looks for input, and runs a batch if there is any. `is_limited` if a source has a limit for each."""

    def __init__(self, schedule: Schedule, is_limited: bool, on_idle: Callable[[], None]) -> None:
        self.is_active = self.has_data = self.has_begun = False
        self._schedule, self._is_limited, self._on_idle = schedule, is_limited, on_idle
        self._changed = threading.Condition()
        self._triggers = self._last_empty = self._awaited = 0
        self._has_ended = False

    def __call__(self, driver: Driver, stop: threading.Event) -> None:
        self.has_begun = self.is_active = True
        if self._schedule.available_now:
            run_available(driver, stop, finish=self._schedule.finish)
        elif self._schedule.once:
            self._trigger(driver, stop)
        else:
            self._repeat(driver, stop)
        flush(driver)

    def await_empty_trigger(self) -> None:
        """Wait until a trigger that begins after this call has found nothing to do, or the query has ended."""
        with self._changed:
            wanted = self._awaited = self._triggers + 1
            self._changed.wait_for(lambda: self._has_ended or self._last_empty >= wanted)

    def end(self) -> None:
        with self._changed:
            self._has_ended, self.is_active, self.has_data = True, False, False
            self._changed.notify_all()

    def _repeat(self, driver: Driver, stop: threading.Event) -> None:
        interval_s = self._schedule.interval_ms / 1000
        busy_at = told_at = time.monotonic()
        while not (stop.is_set() or driver.sealed):
            began = time.time()
            if ran := self._trigger(driver, stop):
                busy_at = told_at = time.monotonic()
            elif time.monotonic() - told_at >= _IDLE_EVENT_S:
                told_at = time.monotonic()
                self._on_idle()
            if interval_s:
                stop.wait(min((began // interval_s + 1) * interval_s - time.time(), interval_s))
            elif not ran and self._awaited <= self._last_empty:
                stop.wait(_POLL_S if time.monotonic() - busy_at < _IDLE_AFTER_S else _IDLE_POLL_S)

    def _trigger(self, driver: Driver, stop: threading.Event) -> bool:
        """What backpressure has held back follows in further batches at once, since Spark would have taken it."""
        with self._changed:
            self._triggers += 1
        self.is_active = True
        progress = driver.run(BatchRequest(Trigger.BACKLOG))
        ran = self.has_data = progress is not None
        while progress and progress.backlog_bytes and not (self._is_limited or stop.is_set()):
            progress = driver.run(BatchRequest(Trigger.BACKLOG, look=False))
        self.is_active = False
        if not ran:
            with self._changed:
                self._last_empty = self._triggers
                self._changed.notify_all()
        return ran
