"""Control of a context that a test steps itself: its clock, its command-line options, and its opening."""

import dataclasses
from collections.abc import Collection
from typing import TypeVar

from dstream.api.context import StreamingContext
from dstream.core.clock import Clock
from dstream.driver.driver import Driver
from dstream.driver.job import Job

C = TypeVar("C", bound=Clock)


def setClock(ssc: StreamingContext, clock: C) -> C:
    """Give a job its clock before it first runs, and return that clock.

    Args:
        ssc: The job's context.
        clock: Usually a `ManualClock`, which stands still until its `time_ms` is set, and makes no retry sleep.

    >>> from dstream import StreamingContext, testing
    >>> ssc = StreamingContext()
    >>> clock = testing.setClock(ssc, testing.ManualClock(60_000))
    >>> view = ssc.rateStream(1).toMemory()
    >>> ssc.step().time_ms
    60000
    """
    ssc._job.clock = clock
    return clock


def setRunOptions(
    ssc: StreamingContext,
    *,
    reset: Collection[str] = (),
    replan: Collection[tuple[str, int]] = (),
    standby: bool = False,
) -> None:
    """Make a job behave as under these options of `dstream run`. Call it before making streams.

    Args:
        ssc: The job's context.
        reset: The names of the steps whose saved state is dropped.
        replan: Each source's name and batch whose planned input is dropped.
        standby: Wait until no other driver is running the checkpoint.
    """
    ssc._job.launch = dataclasses.replace(ssc._job.launch, resets=reset, replans=replan, standby=standby)


def openJob(ssc: StreamingContext) -> None:
    """Take the checkpoint, recover, and connect sources and sinks, without running a batch.

    Args:
        ssc: The job's context.
    """
    ssc._job.open()


def driverOf(ssc: StreamingContext) -> Driver | None:
    """The job's driver, or `None` until the job has opened. Its attributes may change in any release.

    Args:
        ssc: The job's context.
    """
    return ssc._job.driver


def jobOf(ssc: StreamingContext) -> Job:
    """The job, with its `state`, `clock` and `outputs`. Its attributes may change in any release.

    Args:
        ssc: The job's context.
    """
    return ssc._job
