"""The life of one context's job: built, opened, run by hand or on a thread of its own, and stopped.

One thread at a time drives it. A stop never interrupts a batch: it is a request that the driving thread honours.
"""

import contextlib
import dataclasses
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from dstream.checkpoint.log import REJECTED, Log
from dstream.checkpoint.records import Commit, Saved
from dstream.checkpoint.writer import Writer
from dstream.core import launch
from dstream.core.errors import JobError
from dstream.core.messages import format_time, log
from dstream.core.progress import Progress
from dstream.core.settings import Settings
from dstream.core.storage import Location, Storage
from dstream.core.task import BatchInfo, Task
from dstream.core.world import Clock
from dstream.dataset.engine import Engine
from dstream.driver import loops
from dstream.driver.driver import Driver
from dstream.driver.planning import Call, Occasion
from dstream.graph.graph import Graph
from dstream.graph.names import claim
from dstream.graph.nodes import Node
from dstream.graph.observer import Observer
from dstream.graph.stateful import Stateful, manifest_of
from dstream.state.layout import EVENT_DUE
from dstream.state.store import Store
from dstream.views.explain import explain
from dstream.views.totals import Totals

_live: weakref.WeakSet["Job"] = weakref.WeakSet()


class Job:
    """`clock` may be replaced until the job opens. `on_open` is told of each driver, and `on_close` of the end."""

    def __init__(self, engine: Engine, settings: Settings, interval_ms: int) -> None:
        self.engine, self.interval_ms = engine, interval_ms
        self.settings = dataclasses.replace(settings, partitions=launch.current.partitions or settings.partitions)
        self.clock = Clock()
        self.outputs: list[Node] = []
        self.totals = Totals()
        self.observers: list[Observer] = [self.totals]
        self.on_open: list[Callable[[Driver], None]] = []
        self.on_close: list[Callable[[], None]] = []
        self.storage: Storage | None = None
        self.driver: Driver | None = None
        self.error: BaseException | None = None
        self.error_seen = self.started = self.signalled = False
        self.stopping, self.ended = threading.Event(), threading.Event()
        self._resets = launch.current.resets
        self._temporary = False
        self._turn, self._driving = threading.Lock(), threading.local()
        self.set_checkpoint(settings.checkpoint)
        if launch.current.on_job:
            launch.current.on_job(self)

    def set_checkpoint(self, url: Location | None, options: Mapping[str, Any] | None = None) -> None:
        """Choose the checkpoint, unless the command line has."""
        if self.driver is not None:
            raise JobError("the checkpoint cannot change once the job has begun to run.")
        if url := launch.current.checkpoint or url:
            self.storage = Storage(url, options)

    def saved_steps(self) -> dict[str, Saved]:
        """The steps of the newest commit, for what must be known while the job is still being built."""
        commit = self._newest()
        return {name: step for name, step in commit.steps.items() if name not in self._resets} if commit else {}

    def add_output(self, node: Node) -> None:
        """Add a sink or a callback. Between steps of a job that is run by hand, this reopens it."""
        if self.started or self.stopping.is_set():
            raise JobError(f"{node.label} cannot be added to a context that has been started or stopped.")
        self.outputs.append(node)

    def explain(self) -> str:
        """The graph and its stages."""
        graph = Graph(self.outputs)
        return explain(graph, claim(graph, self._newest(), self._resets).names, self.engine, self.settings)

    def open(self) -> None:
        """Recover, and publish the newest commit, without running a batch."""
        with self._by_hand():
            pass

    def step(self) -> Progress | None:
        """Run one tick now."""
        with self._by_hand() as driver:
            return driver.run(Call(Occasion.TICK))

    def drain(self, finish: bool) -> None:
        """Use up the input that is there."""
        with self._by_hand() as driver:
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

    def start(self) -> None:
        """Open the job here, so that the caller sees what stops it from starting, and run it on a thread."""
        if launch.current.until_idle:
            self.drain(finish=False)
            return
        with self._by_hand() as driver:
            self.started = True
        _live.add(self)
        threading.Thread(target=self._run_live, args=[driver], name="dstream-driver", daemon=True).start()

    def wait(self, timeout: float | None) -> bool:
        """Whether the job has ended within `timeout` seconds. Raises what ended it, if it failed."""
        if launch.current.until_idle and self.driver:
            self.stop()
        if timeout is None and not (self.started or self.stopping.is_set()):
            raise JobError("awaitTermination() would wait for ever, as the job is not running.", "Call start() first.")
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
        if getattr(self._driving, "now", False):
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
        return Log(self.storage).newest() if self.storage else None

    @contextlib.contextmanager
    def _by_hand(self) -> Iterator[Driver]:
        if self.signalled:
            raise SystemExit(0)  # The script might otherwise step it for ever.
        if self.stopping.is_set():
            raise JobError("this context has been stopped.", "Make a new one. Given the same checkpoint, it resumes.")
        if self.started or not self._turn.acquire(blocking=False):
            raise JobError("the job is already running.")
        self._driving.now = True
        try:
            yield self._open()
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

    def _open(self) -> Driver:
        earlier = self.driver
        if earlier is not None and earlier.graph.outputs == self.outputs:
            return earlier
        if not self.outputs:
            raise JobError("the job has no output.", "End a stream with toFiles(), toMemory(), pprint() or the like.")
        if earlier is not None:
            earlier.close()
        elif launch.current.on_open:
            launch.current.on_open(self)
        if self.storage is None:
            self.storage, self._temporary = Storage(tempfile.mkdtemp(prefix="dstream-checkpoint-")), True
            log.info("no checkpoint was given, so this job uses a temporary one and cannot resume after a stop")
        self.totals.checkpoint = self.storage.url
        writer = Writer(self.storage, self.engine.executor.ids)
        self._check_workers_see(writer)
        resets = self._resets if earlier is None else ()
        graph = Graph(self.outputs)
        self.driver = Driver(
            graph, self.engine, writer, self.settings, self.clock, self.interval_ms, self.observers, resets
        )
        for opened in self.on_open:
            opened(self.driver)
        return self.driver

    def _check_workers_see(self, writer: Writer) -> None:
        for worker, job in self.engine.executor.on_each_worker(writer.log.job).items():
            if job != writer.job:
                raise JobError(
                    f"the worker at {worker} cannot see the checkpoint at {writer.storage.url}.",
                    "On a cluster, the checkpoint must be on storage that every worker shares, such as NFS or S3.",
                )

    def _run_live(self, driver: Driver) -> None:
        self._driving.now = True
        try:
            loops.run_live(driver, self.stopping)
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
            stack.callback(self.engine.accumulators.end_job)
            for closed in reversed(self.on_close):
                stack.callback(closed)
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
