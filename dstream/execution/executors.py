"""Where graphs run: on Dask's threads, or on a Dask cluster."""

import concurrent.futures
import contextlib
import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import dask.local

from dstream.core.clock import Ids
from dstream.execution.dataset import CallSite
from dstream.execution.execution import Result, TaskKey, TaskTiming

Check = Callable[[], str | None]
"""Runs on a worker, and says what is wrong with it, if anything: "cannot see ...", and a remedy on a second line."""


BackgroundWork = concurrent.futures.Future[Any]

_DRAIN_SECONDS = 10


class Worker(NamedTuple):
    """One process of a cluster. `memory_bytes` is its limit, or 0. `speed` is that of a thread, and 1 is typical.

    `status` is "ready", "joining", "paused" (by Dask), "lagging" (after straggling), "silent" or "refused".
    """

    address: str
    threads: int
    memory_bytes: int
    used_bytes: int
    speed: float
    status: str


class StageShape(NamedTuple):
    """One stage, for placement. Stages of equal `depth` run side by side.

    `follows` has the tasks that read one whole partition: the key of the task that makes it, or of the persisted
    result.
    """

    name: str
    depth: int
    num_partitions: int
    keys: dict[int, TaskKey]
    follows: dict[TaskKey, Any]
    sites: tuple[CallSite, ...] = ()


class TaskGraph(dict[TaskKey, Any]):
    """Dask tasks, and the persisted results (`held`) that they read. `repeatable` allows speculative execution."""

    shapes: Sequence[StageShape] = ()
    held: Sequence[Any] = ()
    repeatable = False
    describe: Callable[[TaskKey], str] = staticmethod(lambda key: f"task {key[0]}")
    """A task in words, for an error."""


class Executor(ABC):
    """Runs tasks, any of them perhaps more than once."""

    ids = Ids()
    remote = False
    """Whether tasks run in other processes, so that their code must be pickled."""

    spills = False
    """Whether wide or large shuffles go through files."""

    direct_edges = 1024
    """A shuffle with more pairs of tasks than this is wide."""

    @property
    @abstractmethod
    def threads(self) -> int:
        """How many tasks can run at once."""

    @property
    def num_partitions(self) -> int:
        """The number of equal partitions that keeps every thread busy."""
        return self.threads

    @property
    def memory(self) -> int | None:
        """The bytes of memory that each thread's task may use, where they are scarcest."""
        return None

    @property
    def dashboard_link(self) -> str | None:
        """The address of Dask's dashboard."""
        return None

    @property
    def ticket(self) -> Any:
        """What a task must carry to a remote worker, once all of its code has been pickled."""
        return None

    def workers(self) -> list[Worker]:
        """The other processes that run tasks. Like the properties, it is cheap and never raises."""
        return []

    @abstractmethod
    def run(
        self, graph: TaskGraph, fetch: Sequence[TaskKey], persist: Sequence[TaskKey]
    ) -> tuple[list[Result], list[Any]]:
        """Return the results of `fetch`, and for each of `persist` a handle that a later task can take as an input."""

    def has_lost(self, handle: Any) -> bool:
        """Whether a persisted result can no longer be used."""
        return False

    def learn(self, graph: TaskGraph, timings: Sequence[Sequence[TaskTiming]]) -> None:  # noqa: B027
        """Take in how long the tasks of each of the graph's shapes took."""

    def succeeded(self) -> None:  # noqa: B027
        """A whole batch, or an action outside any, has gone through."""

    def require(self, name: str, prepare: Callable[[], Check] | None, *, lenient: bool = False) -> None:  # noqa: B027
        """Have each worker pass the check that `prepare` makes, before it runs any more tasks; `None` withdraws it.

        Raises `JobError` if a present worker fails; if `lenient`, only if they all do. Any other that fails is named
        in the log, and given no work.
        """

    @abstractmethod
    def submit(self, fn: Callable[..., Any], *args: Any) -> BackgroundWork:
        """Start one of dstream's own functions in the background."""

    def on_each_worker(self, fn: Callable[..., Any], *args: Any) -> dict[str, Any]:
        """Call one of dstream's own functions in every other process that runs tasks."""
        return {}

    def share(self, name: str, value: Any) -> None:  # noqa: B027
        """Broadcast a value to every worker, present and future."""

    def unshare(self, name: str) -> None:  # noqa: B027
        """Undo `share`."""

    @abstractmethod
    def close(self) -> None:
        """Release what this executor itself started."""


class Threads(Executor):
    """Dask's threaded scheduler: no ports and no start-up."""

    threads = 1

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._pool = concurrent.futures.ThreadPoolExecutor(threads, "dstream-task")
        self._background = concurrent.futures.ThreadPoolExecutor(1, "dstream-merge")

    @functools.cached_property
    def memory(self) -> int | None:
        limits = []
        with contextlib.suppress(AttributeError, ValueError):  # Not every system has these.
            limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
        return min(limits) // self.threads if limits else None

    def run(
        self, graph: TaskGraph, fetch: Sequence[TaskKey], persist: Sequence[TaskKey]
    ) -> tuple[list[Result], list[Any]]:
        running: set[concurrent.futures.Future[Any]] = set()

        def submit(*call: Any) -> concurrent.futures.Future[Any]:
            running.add(future := self._pool.submit(*call))
            future.add_done_callback(running.discard)
            return future

        try:
            results = list(dask.local.get_async(submit, self.threads, graph, [*fetch, *persist]))
        except Exception:  # The other tasks would go on writing files. One that hangs must not hide the error.
            concurrent.futures.wait(running.copy(), _DRAIN_SECONDS)
            raise
        return results[: len(fetch)], results[len(fetch) :]

    def submit(self, fn: Callable[..., Any], *args: Any) -> BackgroundWork:
        return self._background.submit(fn, *args)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._background.shutdown(wait=False, cancel_futures=True)
