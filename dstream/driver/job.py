"""The life cycle of one context's job, and when its batches are cut: on the clock, or back to back to drain its input.

One thread at a time drives it. A stop never interrupts a batch: it is a request that the driving thread honours.
"""

import contextlib
import dataclasses
import enum
import functools
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import pyarrow as pa

from dstream.checkpoint.log import REJECTED, Log
from dstream.checkpoint.records import Commit, Saved
from dstream.core import codes
from dstream.core.clock import Clock, ManualClock
from dstream.core.errors import Unavailable
from dstream.core.launch import LaunchOptions
from dstream.core.messages import log
from dstream.core.progress import Progress
from dstream.core.settings import Settings
from dstream.core.storage import Location, Storage
from dstream.core.task import BatchInfo, Task
from dstream.driver.background import Background, Inline
from dstream.driver.driver import Driver
from dstream.driver.explain import explain
from dstream.driver.planning import BatchRequest, Trigger
from dstream.driver.resume import check_saved_sinks
from dstream.driver.retry import RetryPolicy, restart_advice
from dstream.driver.startup import SharedStorageCheck, Startup
from dstream.driver.totals import Totals
from dstream.execution.engine import Engine
from dstream.graph.graph import Graph
from dstream.graph.names import claim
from dstream.graph.nodes import Node
from dstream.graph.observer import Observer
from dstream.graph.stateful import Stateful, manifest_of
from dstream.planner.nodes import PlanNode
from dstream.state.store import Store

T = TypeVar("T")

_live: weakref.WeakSet["Job"] = weakref.WeakSet()

_IDLE_AFTER_MS, _IDLE_POLL_MS = 1000, 100
"""After a second with nothing to do, a job skips ticks, so that it looks for input about ten times a second."""


class JobState(enum.Enum):
    """A job only moves down this list, and may skip states."""

    CREATED = enum.auto()
    """Streams are being added, and nothing has tried to open the checkpoint."""

    STEPPING = enum.auto()
    """Batches run on the caller's thread. An error ends only the call, and an added output reopens the job."""

    RUNNING = enum.auto()
    """`start()` has handed the job to a thread of its own."""

    STOPPING = enum.auto()
    """A stop has been requested, or that thread has failed."""

    STOPPED = enum.auto()


class Job:
    """`on_open` is told of each driver, and `on_close` of the end.

    `launch`, `clock`, `background` and `loop` may be replaced until the job opens.
    """

    def __init__(self, engine: Engine, settings: Settings, interval_ms: int, launch: LaunchOptions) -> None:
        self.engine, self.interval_ms, self.launch = engine, interval_ms, launch
        self.settings = dataclasses.replace(settings, partitions=launch.partitions or settings.partitions)
        self.clock = Clock()
        self.background: Background | None = None
        self.loop: Callable[[Driver, threading.Event], None] = run_live
        self.outputs: list[Node] = []
        self.plans: dict[Node, PlanNode] = {}
        self.totals, self._storage_check = Totals(), SharedStorageCheck(engine.executor)
        self.observers: list[Observer] = [self.totals]
        self.on_open: list[Callable[[Driver], None]] = []
        self.on_close: list[Callable[[], None]] = []
        self.storage: Storage | None = None
        self.driver: Driver | None = None
        self.error: BaseException | None = None
        self.error_seen = self.signalled = self._wants_last_tick = self._temporary = False
        self._reached, self.stopping, self.ended = JobState.CREATED, threading.Event(), threading.Event()
        self._retry_policy: RetryPolicy | None = None
        self._startup: Startup | None = None
        self._turn, self._driving = threading.Lock(), threading.local()
        self.set_checkpoint(settings.checkpoint)
        if launch.on_job:
            launch.on_job(self)

    @property
    def state(self) -> JobState:
        """The last two states are events, since any thread may ask for a stop or wait for one."""
        if self.ended.is_set():
            return JobState.STOPPED
        return JobState.STOPPING if self.stopping.is_set() else self._reached

    @property
    def begun(self) -> bool:
        """Whether it is or was `STEPPING` or `RUNNING`."""
        return self._reached is not JobState.CREATED

    @property
    def started(self) -> bool:
        """Whether it is or was `RUNNING`."""
        return self._reached is JobState.RUNNING

    @property
    def waiting(self) -> str | None:
        """Why the job makes no progress, if it is standing by or something is unavailable."""
        waiter = (self._startup.standby if self._startup else None) or self._retry_policy
        return waiter.waiting if waiter else None

    @property
    def standing_by(self) -> bool:
        """Whether it is watching another driver. One that cannot, for an outage, is merely `waiting`."""
        standby = self._startup.standby if self._startup else None
        return standby is not None and not standby.in_outage

    @property
    def driving(self) -> bool:
        """Whether this thread is the one that drives the job."""
        return getattr(self._driving, "now", False)

    def set_checkpoint(self, url: Location | None, options: Mapping[str, Any] | None = None) -> None:
        """Choose the checkpoint, unless the command line has."""
        if self.driver is not None or self.started:
            raise codes.INVALID_STATE("the checkpoint cannot change once the job has begun to run.")
        if url := self.launch.checkpoint or url:
            self.storage = Storage(url, options)

    def newest_commit(self) -> Commit | None:
        """As the checkpoint has it now, whether or not the job has opened."""
        if self.storage is None:
            return None
        saved = Log(self.storage)
        newest = saved.newest_readable if self.launch.replaying else saved.newest
        return self.with_retries("reading the checkpoint", newest)

    def saved_steps(self) -> dict[str, Saved]:
        """The steps of the newest commit, for what must be known while the job is still being built."""
        steps = commit.steps if (commit := self.newest_commit()) else {}
        return {name: step for name, step in steps.items() if name not in self.launch.resets}

    def with_retries(self, what: str, attempt: Callable[[], T]) -> T:
        """Do something that building the job needs, waiting out an outage as its batches would."""
        retry_policy = RetryPolicy(self.settings, self.clock, self.stopping, endless=self.launch.standby)
        self._retry_policy = self._retry_policy if self.begun else retry_policy
        return retry_policy.run(what, attempt)

    def add_output(self, node: Node) -> None:
        """Add a sink or a callback. Between steps of a `STEPPING` job, this reopens it."""
        if self.state not in (JobState.CREATED, JobState.STEPPING):
            raise codes.INVALID_STATE(f"{node.label} cannot be added to a context that has been started or stopped.")
        self.outputs.append(node)

    def explain(self) -> str:
        graph = Graph(self.outputs)
        names = claim(graph, self.newest_commit(), self.launch.resets).names
        return explain(graph, self.plans, names, self.engine, self.settings)

    def check_sinks(self) -> None:
        """Refuse a checkpoint that seems to be another job's, before anything is written to it."""
        if self.storage and self.outputs:
            check_saved_sinks(Graph(self.outputs), Log(self.storage), self.launch)

    def open(self) -> None:
        """Recover, and publish the newest commit, without running a batch."""
        with self._stepping():
            pass

    def step(self) -> Progress | None:
        """Run one tick now."""
        with self._stepping() as driver:
            return driver.run(BatchRequest(Trigger.TICK)) if driver else None

    def drain(self, finish: bool) -> None:
        """Use up the input that is there."""
        with self._stepping() as driver:
            if driver is None:
                return
            run_available(driver, self.stopping, finish=finish or self.launch.finish)
            for node in driver.graph.of_kind(Stateful):
                if not driver.sealed:
                    node.report_waiting(driver.names, driver.values, driver.clock.now_ms())

    def start(self, standby: bool = False) -> None:
        """Open the job here, so that the caller sees what stops it from starting, and run it on a thread.

        A standby opens on that thread, once its turn has come.
        """
        self.launch = dataclasses.replace(self.launch, standby=standby or self.launch.standby)
        if self.launch.until_idle:
            self.drain(finish=False)
            return
        with self._stepping(opens=not self.launch.standby):
            self._reached, self.totals.live = JobState.RUNNING, True
        _live.add(self)
        threading.Thread(target=self._run_live, name="dstream-driver", daemon=True).start()

    def wait(self, timeout: float | None) -> bool:
        """Whether the job has ended within `timeout` seconds. Raises what ended it, if it failed."""
        if self.launch.until_idle and self.begun:
            self.stop()
        if timeout is None and self.state in (JobState.CREATED, JobState.STEPPING):
            raise codes.INVALID_STATE("awaitTermination() needs a job that is running.", "Call start() first.")
        ended = self.ended.wait(timeout)
        self.raise_error()
        return ended

    def raise_error(self) -> None:
        if self.error is not None:
            self.error_seen = True
            raise self.error

    def stop(self, *, last_tick: bool = False) -> None:
        """Let the current batch commit, flush, and close. From inside a batch, that happens once it has committed."""
        self._wants_last_tick |= last_tick and not self.driving
        self.stopping.set()
        if self.driving:
            return
        if self.started:
            self.ended.wait()
            return
        with self._turn:
            self._flush_and_close()

    def read_state(self, node: Stateful) -> pa.Table:
        """A step's committed state."""
        layout, driver = node.operator.layout, self.driver
        if driver is None:
            return layout.schema.empty_table()
        info = BatchInfo(driver.writer.job, 0, 0, driver.writer.storage, self.settings)
        return Store(Task("", in_batch=info), layout, manifest_of(driver.values.get(node))).scan()

    @contextlib.contextmanager
    def _stepping(self, *, opens: bool = True) -> Iterator[Driver | None]:
        """The driver; none for a standby that was stopped before its turn came."""
        if self.signalled:
            raise SystemExit(0)  # The script might otherwise step it for ever.
        if self.state in (JobState.STOPPING, JobState.STOPPED):
            raise codes.INVALID_STATE("this context has been stopped.", "Resume from its checkpoint in a new one.")
        if self.state is JobState.RUNNING or not self._turn.acquire(blocking=False):
            raise codes.INVALID_STATE("the job is already running.")
        self._driving.now = True
        try:
            self._prepare()
            driver = self._open() if opens else None
            yield driver
            if driver:
                driver.cleaner.wait()
            self.error = None
        except Exception as error:  # An interrupt is no failure: the next call recovers and goes on.
            self.error, self.error_seen = error, True
            raise
        finally:
            self._driving.now = False
            try:
                if self.stopping.is_set():
                    self._flush_and_close()
            finally:
                self._turn.release()

    def _prepare(self) -> None:
        """What can be refused or decided without a look at the checkpoint."""
        if not self.outputs:
            raise codes.NOTHING_TO_RUN(
                "the job has no output.", "End a stream with toFiles(), toMemory(), pprint() or the like."
            )
        if self.driver is not None:
            return
        if self.launch.on_open:
            self.launch.on_open(self)
        if self.launch.standby and (self.storage is None or self._temporary):
            raise codes.MISSING_CHECKPOINT("a standby has no checkpoint to watch.", "Give it that of the running job.")
        if self.launch.standby and (self.launch.resets or self.launch.replans):
            raise codes.INVALID_ARGUMENT(
                "a standby cannot take --reset or --replan, since it may take over at any time.",
                "Run the job once with that option and without --standby.",
            )
        if self.storage is None:
            self.storage, self._temporary = Storage(tempfile.mkdtemp(prefix="dstream-checkpoint-")), True
            log.info("no checkpoint was given, so this job uses a temporary one and cannot resume after a stop")
        self.totals.checkpoint, self._reached = self.storage.url, JobState.STEPPING

    def _open(self) -> Driver | None:
        earlier, launch = self.driver, self.launch
        if earlier is not None and earlier.graph.outputs == self.outputs:
            return earlier
        assert self.storage is not None
        if earlier is not None:
            earlier.close()
            launch = dataclasses.replace(launch, resets=(), standby=False)
        if self._startup:
            self._startup.heartbeat.end(release=False)
        graph = Graph(self.outputs)
        background = self.background or (Inline() if isinstance(self.clock, ManualClock) else Background())
        retry_policy = self._retry_policy = RetryPolicy(self.settings, self.clock, self.stopping)
        retry_policy.advice = restart_advice(graph, temporary=self._temporary)
        parts = graph, Log(self.storage), self.engine, self.settings, self.clock, self.interval_ms, self.observers
        self._startup = Startup(*parts, launch, retry_policy, background, self._storage_check)
        if driver := self._startup.run(self.stopping, is_first=earlier is None, is_temporary=self._temporary):
            self.driver = driver
            for opened in self.on_open:
                retry_policy.run("the start", functools.partial(opened, driver))
        return driver

    def _run_live(self) -> None:
        self._driving.now = True
        try:
            if driver := self._open():
                self.loop(driver, self.stopping)
                if self._wants_last_tick and driver.graph.ticks and not driver.sealed:
                    driver.run(BatchRequest(Trigger.TICK, live=True))
                    flush(driver)
        except BaseException as error:
            self.error = error
            if not self.launch.on_job:  # The command reports it itself.
                log.error("the job has stopped: %s", error)
        finally:
            self.stopping.set()
            self._close()

    def _flush_and_close(self) -> None:
        if self.state is JobState.STOPPED:
            return
        try:
            if self.driver and not self.error and not self.driver.has_plan:
                flush(self.driver)
        finally:
            self._close()

    def _close(self) -> None:
        with contextlib.ExitStack() as stack:  # Last in, first out; each runs whatever the others raise.
            stack.callback(self.ended.set)
            stack.callback(self._drop_temporary)
            stack.callback(self._storage_check.close)
            stack.callback(self.engine.accumulators.end_job)
            for closed in reversed(self.on_close):
                stack.callback(closed)
            if self._startup:
                stack.callback(self._startup.heartbeat.end, release=not isinstance(self.error, Unavailable))
            if self.driver:
                stack.callback(self.driver.close)
        if self.totals.rejected and not self.launch.on_job:
            log.warning("%s", self.totals)

    def _drop_temporary(self) -> None:
        if self._temporary and self.storage:
            if self.storage.list(REJECTED):
                log.warning("the temporary checkpoint %s is kept, as it holds rejected rows", self.storage.url)
            else:
                shutil.rmtree(self.storage.root, ignore_errors=True)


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


def _stop_live_jobs() -> None:
    for job in list(_live):
        job.stop()


# `atexit` would be too late: by then Python has shut down the thread pools that the last batch needs.
threading._register_atexit(_stop_live_jobs)  # type: ignore[attr-defined]
