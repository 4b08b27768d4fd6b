"""The life of one context's job: built, opened, run by hand or on a thread of its own, and stopped.

One thread at a time drives it. A stop never interrupts a batch: it is a request that the driving thread honours.
"""

import contextlib
import dataclasses
import functools
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import pyarrow as pa

from dstream.checkpoint.lease import look
from dstream.checkpoint.log import COMMITS, REJECTED, Log
from dstream.checkpoint.records import Commit, Saved
from dstream.checkpoint.writer import Writer
from dstream.core import codes, launch
from dstream.core.clock import Clock, ManualClock
from dstream.core.errors import Unavailable
from dstream.core.messages import format_time, log
from dstream.core.progress import Progress
from dstream.core.settings import Settings
from dstream.core.storage import Location, Storage
from dstream.core.task import BatchInfo, Task
from dstream.driver import loops
from dstream.driver.advice import restart_advice
from dstream.driver.background import Background, Inline
from dstream.driver.driver import Driver
from dstream.driver.explain import explain
from dstream.driver.heartbeat import LeaseHeartbeat
from dstream.driver.planning import BatchRequest, Trigger
from dstream.driver.preflight import Preflight
from dstream.driver.retry import RetryPolicy
from dstream.driver.shared_storage_check import SharedStorageCheck
from dstream.driver.sink_changes import check_sinks
from dstream.driver.standby import Standby
from dstream.driver.totals import Totals
from dstream.execution.engine import Engine
from dstream.graph.graph import Graph
from dstream.graph.names import claim
from dstream.graph.nodes import Node
from dstream.graph.observer import Observer
from dstream.graph.stateful import Stateful, manifest_of
from dstream.state.layout import EVENT_DUE
from dstream.state.store import Store

T = TypeVar("T")

_live: weakref.WeakSet["Job"] = weakref.WeakSet()


class Job:
    """`on_open` is told of each driver, and `on_close` of the end.

    `clock` and `background` may be replaced until the job opens. It has `begun` from the first try at that.
    """

    def __init__(self, engine: Engine, settings: Settings, interval_ms: int) -> None:
        self.engine, self.interval_ms = engine, interval_ms
        self.settings = dataclasses.replace(settings, partitions=launch.current.partitions or settings.partitions)
        self.clock = Clock()
        self.background: Background | None = None
        self.outputs: list[Node] = []
        self.totals, self._storage_check = Totals(), SharedStorageCheck(engine.executor)
        self.observers: list[Observer] = [self.totals]
        self.on_open: list[Callable[[Driver], None]] = []
        self.on_close: list[Callable[[], None]] = []
        self.storage: Storage | None = None
        self.driver: Driver | None = None
        self.error: BaseException | None = None
        self.error_seen = self.begun = self.started = self.signalled = False
        self.stopping, self.ended = threading.Event(), threading.Event()
        self.wants_standby, self.wants_last_tick = launch.current.standby, False
        self._resets, self._replans = launch.current.resets, launch.current.replans
        self.accepted_at = launch.current.accept_sink_change
        self._retry_policy: RetryPolicy | None = None
        self._standby: Standby | None = None
        self._heartbeat: LeaseHeartbeat | None = None
        self._temporary = False
        self._turn, self._driving = threading.Lock(), threading.local()
        self.set_checkpoint(settings.checkpoint)
        if launch.current.on_job:
            launch.current.on_job(self)

    @property
    def waiting(self) -> str | None:
        """Why the job is not getting on, if it is not: it is standing by, or something is away."""
        waiter = self._standby or self._retry_policy
        return waiter.waiting if waiter else None

    @property
    def standing_by(self) -> bool:
        """Whether it is watching another driver. One that cannot, for an outage, is merely `waiting`."""
        return (standby := self._standby) is not None and not standby.is_blind

    @property
    def driving(self) -> bool:
        """Whether this thread is the one that drives the job."""
        return getattr(self._driving, "now", False)

    def set_checkpoint(self, url: Location | None, options: Mapping[str, Any] | None = None) -> None:
        """Choose the checkpoint, unless the command line has."""
        if self.driver is not None or self.started:
            raise codes.INVALID_STATE("the checkpoint cannot change once the job has begun to run.")
        if url := launch.current.checkpoint or url:
            self.storage = Storage(url, options)

    def saved_steps(self) -> dict[str, Saved]:
        """The steps of the newest commit, for what must be known while the job is still being built."""
        commit = self._newest()
        return {name: step for name, step in commit.steps.items() if name not in self._resets} if commit else {}

    def with_retries(self, what: str, attempt: Callable[[], T]) -> T:
        """Do something that building the job needs, waiting out an outage as its batches would."""
        retry_policy = RetryPolicy(self.settings, self.clock, self.stopping, endless=self.wants_standby)
        self._retry_policy = self._retry_policy if self.begun else retry_policy
        return retry_policy.run(what, attempt)

    def add_output(self, node: Node) -> None:
        """Add a sink or a callback. Between steps of a job that is run by hand, this reopens it."""
        if self.started or self.stopping.is_set():
            raise codes.INVALID_STATE(f"{node.label} cannot be added to a context that has been started or stopped.")
        self.outputs.append(node)

    def explain(self) -> str:
        """The graph and its stages."""
        graph = Graph(self.outputs)
        return explain(graph, claim(graph, self._newest(), self._resets).names, self.engine, self.settings)

    def check_sinks(self) -> None:
        """Refuse a checkpoint that seems to be another job's, before anything is written to it."""
        if self.storage and self.outputs and (commit := (saved := Log(self.storage)).newest()):
            resets = [*self._resets]
            with contextlib.suppress(FileNotFoundError):
                resets += saved.plan(commit.batch + 1).resets
            check_sinks(Graph(self.outputs), commit, resets, self.accepted_at)

    def open(self) -> None:
        """Recover, and publish the newest commit, without running a batch."""
        with self._by_hand():
            pass

    def step(self) -> Progress | None:
        """Run one tick now."""
        with self._by_hand() as driver:
            return driver.run(BatchRequest(Trigger.TICK)) if driver else None

    def drain(self, finish: bool) -> None:
        """Use up the input that is there."""
        with self._by_hand() as driver:
            if driver is None:
                return
            loops.run_available(driver, self.stopping, finish=finish or launch.current.finish)
            for node in driver.graph.of_kind(Stateful):
                due = manifest_of(driver.values.get(node)).next_due(EVENT_DUE)
                if due is not None and node.operator.owes_output and not driver.sealed:
                    log.info(
                        'step "%s" has windows still open, waiting for the watermark to reach %s or later. '
                        "More input closes them, and so does finishing the job: finish=True, or --finish",
                        driver.names[node],
                        format_time(due),
                    )

    def start(self, standby: bool = False) -> None:
        """Open the job here, so that the caller sees what stops it from starting, and run it on a thread.

        A standby opens on that thread, once its turn has come.
        """
        self.wants_standby |= standby
        if launch.current.until_idle:
            self.drain(finish=False)
            return
        with self._by_hand(opens=not self.wants_standby):
            self.started = self.totals.live = True
        _live.add(self)
        threading.Thread(target=self._run_live, name="dstream-driver", daemon=True).start()

    def wait(self, timeout: float | None) -> bool:
        """Whether the job has ended within `timeout` seconds. Raises what ended it, if it failed."""
        if launch.current.until_idle and self.begun:
            self.stop()
        if timeout is None and not (self.started or self.stopping.is_set()):
            raise codes.INVALID_STATE(
                "awaitTermination() would wait for ever, as the job is not running.", "Call start() first."
            )
        ended = self.ended.wait(timeout)
        self.raise_error()
        return ended

    def raise_error(self) -> None:
        """Raise what made the job fail, if it has."""
        if self.error is not None:
            self.error_seen = True
            raise self.error

    def stop(self) -> None:
        """Let the current batch commit, flush, and close. From inside a batch, that happens once it has committed."""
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

    def _newest(self) -> Commit | None:
        if self.storage is None:
            return None
        saved = Log(self.storage)
        newest = saved.newest_readable if launch.current.replaying else saved.newest
        return self.with_retries("reading the checkpoint", newest)

    @contextlib.contextmanager
    def _by_hand(self, *, opens: bool = True) -> Iterator[Driver | None]:
        """The driver; none for a standby that was stopped before its turn came."""
        if self.signalled:
            raise SystemExit(0)  # The script might otherwise step it for ever.
        if self.stopping.is_set():
            raise codes.INVALID_STATE(
                "this context has been stopped.", "Make a new one. Given the same checkpoint, it resumes."
            )
        if self.started or not self._turn.acquire(blocking=False):
            raise codes.INVALID_STATE("the job is already running.")
        self._driving.now = True
        try:
            self._prepare()
            driver = self._open() if opens else None
            yield driver
            if driver:
                driver.cleaner.settle()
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
        """What can be refused or settled without a look at the checkpoint."""
        if not self.outputs:
            raise codes.NOTHING_TO_RUN(
                "the job has no output.", "End a stream with toFiles(), toMemory(), pprint() or the like."
            )
        if self.driver is not None:
            return
        if launch.current.on_open:
            launch.current.on_open(self)
        if self.wants_standby and (self.storage is None or self._temporary):
            raise codes.MISSING_CHECKPOINT("a standby has no checkpoint to watch.", "Give it that of the running job.")
        if self.wants_standby and (self._resets or self._replans):
            raise codes.INVALID_ARGUMENT(
                "a standby cannot take --reset or --replan, since it may take over at any time.",
                "Run the job once with that option and without --standby.",
            )
        if self.storage is None:
            self.storage, self._temporary = Storage(tempfile.mkdtemp(prefix="dstream-checkpoint-")), True
            log.info("no checkpoint was given, so this job uses a temporary one and cannot resume after a stop")
        self.totals.checkpoint, self.begun = self.storage.url, True

    def _open(self) -> Driver | None:
        earlier, storage = self.driver, self.storage
        if earlier is not None and earlier.graph.outputs == self.outputs:
            return earlier
        assert storage is not None
        if earlier is not None:
            earlier.close()
        if self._heartbeat:
            self._heartbeat.end(release=False)
        graph, ids, quiet_ms = Graph(self.outputs), self.engine.executor.ids, self.settings.takeover_ms
        background = self.background or (Inline() if isinstance(self.clock, ManualClock) else Background())
        retry_policy = self._retry_policy = RetryPolicy(self.settings, self.clock, self.stopping)
        retry_policy.advice = restart_advice(graph, temporary=self._temporary)
        heartbeat = self._heartbeat = LeaseHeartbeat(retry_policy, background)
        stands_by = self.wants_standby and earlier is None
        if stands_by:
            self._standby = Standby(storage, graph, quiet_ms, self.accepted_at)
            try:
                writer = self._standby.take_over(self.clock, ids, self.stopping)
            finally:
                self._standby = None
        else:
            retry_policy.run("the start", self.check_sinks)
            if earlier is None:
                retry_policy.run("the start", functools.partial(self._preflight, graph, storage))
            writer = retry_policy.run("the start", lambda: Writer(storage, ids, quiet_ms))
        if writer is None:
            return None
        if not self._temporary:
            heartbeat.hold(writer, quiet_ms)

        def recover() -> Driver:
            self._storage_check.lenient = (stands_by and writer.epoch > 1) or self._has_committed(writer.log)
            self._storage_check.require_checkpoint(writer)
            parts = (graph, self.engine, writer, self.settings, self.clock, self.interval_ms, self.observers)
            resets = self._resets if earlier is None else ()
            return Driver(
                *parts,
                resets,
                replans=self._replans,
                accepted_at=self.accepted_at,
                retry_policy=retry_policy,
                background=background,
            )

        try:
            with contextlib.ExitStack() as on_failure:
                driver = retry_policy.run("the start", recover)
                on_failure.callback(driver.close)
                retry_policy.run("the start", functools.partial(self._storage_check.require_folders, graph, writer.job))
                on_failure.pop_all()
        except BaseException as error:
            heartbeat.end(release=isinstance(error, Exception) and not isinstance(error, Unavailable))
            raise
        self.driver = driver
        for opened in self.on_open:
            retry_policy.run("the start", functools.partial(opened, driver))
        return driver

    def _preflight(self, graph: Graph, storage: Storage) -> None:
        """Taking the checkpoint ends the driver that has it, so what would refuse the start must do so first."""
        saved = Log(storage)
        if (seen := look(saved, None)).is_vacant or (job := saved.job()) is None:
            return
        preflight = Preflight(graph, saved, job, self._resets, self._replans)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(preflight.abandon)
            self._storage_check.lenient = self._has_committed(saved)
            self._storage_check.require_epoch(storage, job, seen.epoch)
            preflight.run()
            self._storage_check.require_folders(graph, job)
            on_failure.pop_all()

    def _has_committed(self, saved: Log) -> bool:
        """A job that has run on this cluster is not kept down by one unfit worker. A new one is told at once."""
        return self.engine.executor.remote and bool(saved.numbers(COMMITS))

    def _run_live(self) -> None:
        self._driving.now = True
        try:
            if driver := self._open():
                loops.run_live(driver, self.stopping)
                if self.wants_last_tick and driver.graph.ticks and not driver.sealed:
                    driver.run(BatchRequest(Trigger.TICK, live=True))
                    loops.flush(driver)
        except BaseException as error:
            self.error = error
            if not launch.current.on_job:  # The command reports it itself.
                log.error("the job has stopped: %s", error)
        finally:
            self.stopping.set()
            self._close()

    def _flush_and_close(self) -> None:
        if self.ended.is_set():
            return
        try:
            if self.driver and not self.error and not self.driver.has_plan:
                loops.flush(self.driver)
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
            if self._heartbeat:
                stack.callback(self._heartbeat.end, release=not isinstance(self.error, Unavailable))
            if self.driver:
                stack.callback(self.driver.close)
        if self.totals.rejected and not launch.current.on_job:
            log.warning("%s", self.totals)

    def _drop_temporary(self) -> None:
        if self._temporary and self.storage:
            if self.storage.list(REJECTED):
                log.warning("the temporary checkpoint %s is kept, as it holds rejected rows", self.storage.url)
            else:
                shutil.rmtree(self.storage.root, ignore_errors=True)


def _stop_live_jobs() -> None:
    for job in list(_live):
        job.stop()


# `atexit` would be too late: by then Python has shut down the thread pools that the last batch needs.
threading._register_atexit(_stop_live_jobs)  # type: ignore[attr-defined]
