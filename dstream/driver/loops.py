"""When batches are cut: on the clock for a live job, and back to back to drain the available input."""

import threading

from dstream.driver.driver import Driver
from dstream.driver.planning import BatchRequest, Trigger

_IDLE_AFTER_MS, _IDLE_POLL_MS = 1000, 100
"""After a second with nothing to do, a job skips ticks, so that it looks for input about ten times a second."""


def run_live(driver: Driver, stop: threading.Event) -> None:
    """Run a batch at each tick until `stop` is set or the job turns out to be sealed, then flush."""
    behind, idle_ms, timing = False, 0, driver.timing
    while not stop.is_set():
        # A table job has no reason to wait while input does.
        if not (behind or driver.has_plan or driver.sealed):
            skipped = max(_IDLE_POLL_MS // timing.interval_ms - 1, 0) if idle_ms >= _IDLE_AFTER_MS else 0
            driver.clock.wait(timing.wait_ms(driver.clock.now_ms()) + skipped * timing.interval_ms, stop)
            if skipped:
                timing.skip_to(driver.clock.now_ms())
            if stop.is_set():
                break
        progress = driver.run(BatchRequest(Trigger.BACKLOG if behind else Trigger.TICK, live=True))
        behind = not driver.graph.ticks and progress is not None and progress.backlog_bytes > 0
        idle_ms = 0 if progress else idle_ms + timing.interval_ms
        if driver.sealed:
            return
    flush(driver)


def run_available(driver: Driver, stop: threading.Event, *, finish: bool) -> None:
    """Use up the input that is there now, and emit what is due. With `finish`, close every window too."""
    if driver.has_plan:
        driver.run(BatchRequest(Trigger.BACKLOG, final=finish))
    look, timers_ms = True, None
    while not stop.is_set() and (
        progress := driver.run(BatchRequest(Trigger.BACKLOG, look, finish, timers_ms=timers_ms))
    ):
        if look or progress.rows_in:  # Timers that set timers would otherwise keep it going for ever.
            timers_ms = max(progress.time_ms, driver.clock.now_ms())
        look = False
    if finish:
        while not stop.is_set() and driver.run(BatchRequest(Trigger.LAST_SLIDE, timers_ms=0)):
            pass
        while not stop.is_set() and not driver.sealed:
            driver.run(BatchRequest(Trigger.FINISH))
    flush(driver)


def flush(driver: Driver) -> None:
    """Commit what sources and steps hold in buffers."""
    while not driver.sealed and driver.run(BatchRequest(Trigger.FLUSH, timers_ms=0)):
        pass
