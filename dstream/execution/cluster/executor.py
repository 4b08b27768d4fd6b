"""The executor for a Dask cluster. It changes none of Dask's settings, as others may be using it.

No call waits long for a cluster that is away: it raises `Unavailable` with the cause, and the next call tries afresh.
"""

import concurrent.futures
import contextlib
import functools
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from dask.task_spec import Task as DaskTask
from distributed import KilledWorker, secede
from distributed.comm import get_address_host
from distributed.utils import format_dashboard_link

from dstream.core import codes, pickles
from dstream.core.errors import RemoteTraceback, Unavailable
from dstream.execution.cluster.connection import Connection
from dstream.execution.cluster.handshake import NotAdmitted, Ticket
from dstream.execution.cluster.placement import Placement
from dstream.execution.cluster.speculation import Failures, InputLost, SpeculativeRun, TaskKilledWorkers
from dstream.execution.cluster.worker_registry import WorkerRegistry
from dstream.execution.execution import Result, TaskKey, TaskTiming
from dstream.execution.executors import BackgroundWork, Check, Executor, TaskGraph, Worker
from dstream.execution.shipping import guarded

_WORKER_WAIT_SECONDS = 5
_IDLE_WORKER_BYTES = 200 << 20


class Cluster(Executor):
    """Runs graphs through a `Client`, or through one of its own for an address or a cluster object."""

    remote = spills = True

    def __init__(self, master: Any) -> None:
        self._connection = Connection(master)
        self._registry = WorkerRegistry(self._connection, self.ids.draw())
        self._placement, self._lock, self._failures = Placement(), threading.Lock(), Failures()
        self._pins: weakref.WeakKeyDictionary[Any, frozenset[str] | None] = weakref.WeakKeyDictionary()
        """For a persisted result, the workers without which Dask cannot make it again; `None` once it is given up."""

    @property
    def client(self) -> Any:
        return self._connection.client

    @property
    def ticket(self) -> Ticket:
        return self._registry.ticket

    @property
    def threads(self) -> int:
        return max(1, sum(worker.threads for worker in self._usable()))

    @property
    def num_partitions(self) -> int:
        workers = self._usable()
        with self._lock:
            return self._placement.num_partitions(workers)

    @property
    def memory(self) -> int | None:
        return min((_memory_per_thread(worker) for worker in self._usable() if worker.memory_bytes), default=None)

    @property
    def dashboard_link(self) -> str | None:
        if self.client.cluster is not None:
            return getattr(self.client.cluster, "dashboard_link", None) or None
        port, address = self._registry.dashboard_port, self._connection.address
        return format_dashboard_link(get_address_host(address), port) if port else None

    def workers(self) -> list[Worker]:
        self._registry.refresh()
        return [worker._replace(speed=self._placement.speed(worker.address)) for worker in self._registry.workers()]

    def run(
        self, graph: TaskGraph, fetch: Sequence[TaskKey], persist: Sequence[TaskKey]
    ) -> tuple[list[Result], list[Any]]:
        return self._run(graph, fetch, persist, lambda: False)

    def learn(self, graph: TaskGraph, timings: Sequence[Sequence[TaskTiming]]) -> None:
        with self._lock:
            for shape, measured in zip(graph.shapes, timings, strict=True):
                if measured:
                    self._placement.learn(shape, measured)
            self._placement.warmed([timing for measured in timings for timing in measured])

    def succeeded(self) -> None:
        self._registry.timeout_seconds, self._failures = self._registry.silent_seconds, Failures()

    def has_lost(self, handle: Any) -> bool:
        if handle.client is not self.client or handle.status == "cancelled" or not self._connection.is_up:
            return True
        pins = self._pins.get(handle, frozenset())
        return pins is None or bool(pins and not pins <= {worker.address for worker in self._registry.workers()})

    def submit(self, fn: Callable[..., Any], *args: Any) -> BackgroundWork:
        key: TaskKey = ("dstream-merge", self.ids.draw(), 0, 0, 0)
        graph, work = TaskGraph({key: DaskTask(key, _run_in_background, self.ticket, fn, *args)}), BackgroundWork()

        def run() -> None:
            with contextlib.suppress(concurrent.futures.InvalidStateError):  # It has been cancelled.
                try:
                    work.set_result(self._run(graph, [key], [], work.cancelled)[0][0].value)
                except Exception as error:
                    work.set_exception(error)

        threading.Thread(target=run, name="dstream-merge", daemon=True).start()
        return work

    def on_each_worker(self, fn: Callable[..., Any], *args: Any) -> dict[str, Any]:
        answering = [worker.address for worker in self._usable() if worker.status != "joining"]
        reply = self._connection.ask(lambda client: client.run(fn, *args, workers=answering))
        if not concurrent.futures.wait([reply], _WORKER_WAIT_SECONDS).done:
            raise codes.CLUSTER_UNAVAILABLE(f"a worker of the cluster at {self._connection.address} does not answer.")
        return self._connection.answer(reply)

    def require(self, name: str, prepare: Callable[[], Check] | None, *, lenient: bool = False) -> None:
        self._registry.require(name, prepare, lenient=lenient)

    def share(self, name: str, value: Any) -> None:
        self._registry.share(name, pickles.dumps_code(value))

    def unshare(self, name: str) -> None:
        self._registry.share(name, None)

    def close(self) -> None:
        try:
            self._registry.close()
        finally:
            self._connection.close()

    def _usable(self) -> list[Worker]:
        return [worker for worker in self.workers() if worker.status not in ("silent", "refused")]

    def _ready(self) -> list[Worker]:
        deadline = time.monotonic() + _WORKER_WAIT_SECONDS
        while True:
            self._registry.await_handshakes()
            by_status = defaultdict(list)
            for worker in self._registry.workers():
                by_status[worker.status].append(worker)
            if ready := by_status["ready"] or by_status["lagging"]:
                return ready
            if time.monotonic() > deadline + self._registry.silent_seconds * bool(by_status["joining"]):
                raise codes.CLUSTER_UNAVAILABLE(self._registry.why_idle())
            self._registry.pause()

    def _run(
        self, graph: TaskGraph, fetch: Sequence[TaskKey], persist: Sequence[TaskKey], unwanted: Callable[[], bool]
    ) -> tuple[list[Result], list[Any]]:
        ready = self._ready()
        if any(map(self.has_lost, graph.held)):
            raise codes.RESULTS_LOST("results that the cluster held have been lost, so they are computed again.")
        place = functools.partial(self._place, graph)
        speculative_run = SpeculativeRun(self._connection, self._registry, self._failures, graph, place, unwanted)
        try:
            results, handles = speculative_run.run(fetch, persist, ready)
        except InputLost:
            self._pins.update(dict.fromkeys(speculative_run.lost_inputs))
            self._registry.timeout_seconds *= 2  # It may be the job's own task that silences each worker in turn.
            raise
        except KilledWorker as error:
            raise self._failures.error(graph, error.allowed_failures + 1, error.task[:5]) from error
        except Exception as error:
            if self._connection.is_up or isinstance(error, Unavailable | TaskKilledWorkers):
                raise
            raise self._connection.lost() from error
        for failure, trace in (result.failure for result in results if result.failure):
            if isinstance(failure, NotAdmitted):
                self._registry.forget()
            raise failure from RemoteTraceback(f"\n{trace}")
        if speculative_run.pinned:
            self._pins.update(dict.fromkeys(handles, speculative_run.pinned))
        return results, handles

    def _place(self, graph: TaskGraph, workers: Sequence[Worker]) -> tuple[dict[TaskKey, str], float | None]:
        if not graph.shapes:
            return {}, None
        with self._lock:
            self._placement.meet(self._registry.workers())
            placed = self._placement.place(graph.shapes, workers)
            return placed, self._placement.longest(graph.shapes, placed) if graph.repeatable else None


def _memory_per_thread(worker: Worker) -> int:
    """For each thread: what is left below the level at which Dask pauses a worker, once its libraries are loaded."""
    return max(worker.memory_bytes * 4 // 5 - _IDLE_WORKER_BYTES, worker.memory_bytes // 8) // worker.threads


def _run_in_background(ticket: Ticket, fn: Callable[..., Any], *args: Any) -> Result:
    secede()  # Or the batches' tasks would queue behind it.
    return guarded(ticket, lambda worker: Result(fn(*args), {}))
