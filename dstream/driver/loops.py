"""When batches are cut: on the clock for a live job, and back to back to work off what is there."""

import threading

from dstream.driver.driver import Driver
from dstream.driver.planning import Call, Occasion


def run_live(driver: Driver, stop: threading.Event) -> None:
    """Run a batch at each tick until `stop` is set or the job turns out to be sealed, then flush."""
    behind = False
    while not stop.is_set():
        # A table job has no reason to wait while input does.
        if not (behind or driver.has_plan or driver.sealed):
            driver.clock.wait(driver.timing.wait_ms(driver.clock.now_ms()), stop)
            if stop.is_set():
                break
        progress = driver.run(Call(Occasion.BACKLOG if behind else Occasion.TICK, live=True))
        behind = not driver.graph.ticks and progress is not None and progress.backlog_bytes > 0
        if driver.sealed:
            return
    flush(driver)


def run_available(driver: Driver, stop: threading.Event, *, finish: bool) -> None:
    """Use up the input that is there now, and emit what is due. With `finish`, close every window too."""
    if driver.has_plan:
        driver.run(Call(Occasion.BACKLOG, final=finish))
    look, timers_ms = True, None
    while not stop.is_set() and (progress := driver.run(Call(Occasion.BACKLOG, look, finish, timers_ms=timers_ms))):
        if look or progress.rows_in:  # Timers that set timers would otherwise keep it going for ever.
            timers_ms = max(progress.time_ms, driver.clock.now_ms())
        look = False
    if finish:
        while not stop.is_set() and driver.run(Call(Occasion.LAST_SLIDE, timers_ms=0)):
            pass
        while not stop.is_set() and not driver.sealed:
            driver.run(Call(Occasion.FINISH))
    flush(driver)


def flush(driver: Driver) -> None:
    """Commit what sources and steps hold in buffers."""
    while not driver.sealed and driver.run(Call(Occasion.FLUSH, timers_ms=0)):
        pass
