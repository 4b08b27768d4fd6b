"""`dstream run` and `dstream explain`."""

import argparse
import contextlib
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType

from dstream.cli import interrupts, script
from dstream.cli.reporting import ProgressLine, report
from dstream.core import codes, launch
from dstream.core.clock import Clock
from dstream.core.errors import JobError, Unavailable
from dstream.core.messages import log
from dstream.core.settings import Settings
from dstream.driver.job import Job
from dstream.driver.retry import RetryPolicy
from dstream.execution.executors import Executor
from dstream.spark import aliasing
from dstream.ui.page.server import Page, report_on_pages
from dstream.ui.watch import Watch


def run(options: argparse.Namespace) -> int:
    """Run the script, wait for any job that it leaves running, and sum up."""
    script.prepare(options.job, options.job_arguments, options.conf)
    jobs: list[Job] = []
    line = ProgressLine(sys.stderr)

    def watch(job: Job) -> None:
        jobs.append(job)
        job.observers.append(line)

    with contextlib.ExitStack() as stack:
        if options.ui:
            page = stack.enter_context(Page(options.ui, lambda: Watch.of(*jobs)))
            log.info("the page is at %s", page.url)
        launch.current = launch.LaunchOptions(
            master=script.master_of(options, stack),
            checkpoint=options.checkpoint,
            partitions=options.partitions,
            until_idle=options.until_idle or options.finish,
            finish=options.finish,
            resets=options.reset,
            replans=options.replan,
            standby=options.standby,
            accept_sink_change=options.accept_sink_change,
            on_job=watch,
            on_open=_unless_interrupted,
            connect=functools.partial(_connect_with_retries, options.standby, options.pyspark),
        )
        _stop_on_signals(jobs)
        failure = (_run_as_spark_does if options.pyspark else _run_to_the_end)(options.job, jobs)
        report_on_pages(failure)
    line.erase()
    if isinstance(failure, Unavailable) and any(job.signalled for job in jobs):
        print(f"dstream: {failure}", file=sys.stderr)  # The user has ended the wait, so no line is at fault.
    elif failure is not None and not isinstance(failure, SystemExit):
        report(failure)
    for job in (job for job in jobs if job.driver):
        print(f"dstream: {job.totals}", file=sys.stderr)
    if isinstance(failure, SystemExit | KeyboardInterrupt):
        raise failure
    return 0 if failure is None else 1


def explain(options: argparse.Namespace) -> int:
    """Run the script until it would start its job, and show that job."""
    script.prepare(options.job, options.job_arguments, options.conf)
    jobs: list[Job] = []

    def interrupt(job: Job) -> None:
        raise script.Built

    launch.current = launch.LaunchOptions(
        checkpoint=options.checkpoint, partitions=options.partitions, on_job=jobs.append, on_open=interrupt
    )
    try:
        with contextlib.suppress(script.Built):
            script.execute(options.job)
    except Exception as error:
        report(error)
        return 1
    if not any(job.outputs for job in jobs):
        raise codes.NOTHING_TO_RUN(f"{options.job} builds no job with an output.")
    print("\n\n".join(job.explain() for job in jobs if job.outputs))
    return 0


def _unless_interrupted(job: Job) -> None:
    """The script, or a library, may have caught the first `KeyboardInterrupt`."""
    if interrupts.interrupted:
        raise KeyboardInterrupt


def _connect_with_retries(
    standby: bool, pyspark: bool, settings: Settings, connect: Callable[[], Executor]
) -> Executor:
    """A job that starts unattended may well come up before its scheduler does."""

    def attempt() -> Executor:
        try:
            return connect()
        except JobError as error:
            cause = error.__cause__  # Dask calls it fatal when TLS fails, which no wait would fix.
            if isinstance(cause, OSError) and type(cause).__name__ != "FatalCommClosedError":
                raise codes.CLUSTER_UNAVAILABLE(str(error)) from cause
            raise

    executor = RetryPolicy(settings, Clock(), threading.Event(), endless=standby).run("the start", attempt)
    if pyspark:  # A function may import it on a worker, even on one that joins later.
        executor.require("pyspark", lambda: aliasing.install)
    return executor


def _run_to_the_end(path: str, jobs: list[Job]) -> BaseException | None:
    """Returns what went wrong first. Every job is stopped, whatever happens."""
    failures: list[BaseException] = []
    try:
        script.execute(path)
        if not any(job.begun for job in jobs):
            raise codes.NOTHING_TO_RUN(f"{path} starts no job.", "End it with ssc.start() and ssc.awaitTermination().")
        for job in (job for job in jobs if job.started):
            job.ended.wait()
    except BaseException as error:
        failures.append(error)
    return _stop_all(jobs, failures, even_if_seen=True)


def _run_as_spark_does(path: str, jobs: list[Job]) -> BaseException | None:
    """The program may start no job, or handle a job's failure itself. What it leaves running is stopped."""
    failures: list[BaseException] = []
    try:
        script.execute(path)
    except BaseException as error:
        aliasing.explain(error)
        failures.append(error)
    return _stop_all(jobs, failures, even_if_seen=False)


def _stop_all(jobs: list[Job], failures: list[BaseException], *, even_if_seen: bool) -> BaseException | None:
    for job in jobs:
        try:
            job.stop()
            if even_if_seen or not job.error_seen:  # The script may have caught it, or have exited with 0.
                job.raise_error()
        except Exception as error:
            failures.append(error)
    return min(failures, key=lambda failure: isinstance(failure, SystemExit), default=None)


def _stop_on_signals(jobs: list[Job]) -> None:
    """The first signal lets the batch commit. A second ends the process, which is as safe as any crash."""

    def gracefully(number: int, frame: FrameType | None) -> None:
        for each in (signal.SIGINT, signal.SIGTERM):
            signal.signal(each, interrupts.exit_at_once)
        running = [job for job in jobs if job.begun and not job.ended.is_set()]
        if not running:
            interrupts.interrupt(number, frame)
        doing = b"stopping" if all(job.waiting for job in running) else b"finishing this batch, then stopping"
        os.write(2, b"\ndstream: %b. Press Ctrl-C again to stop at once.\n" % doing)
        for job in running:
            job.signalled = True
            threading.Thread(target=job.stopping.set).start()  # The interrupted code may hold the event's lock.

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, gracefully)
