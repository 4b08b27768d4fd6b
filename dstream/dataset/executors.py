"""Where graphs run: on Dask's threads, or on a Dask cluster."""

import concurrent.futures
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import dask.threaded

from dstream.core.world import Ids
from dstream.dataset.execution import Result, TaskKey


class Pending(Protocol):
    """Work that runs beside the batches."""

    def done(self) -> bool: ...

    def result(self, timeout: float | None = None) -> Any: ...

    def cancel(self) -> Any: ...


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

    @abstractmethod
    def run(
        self, graph: dict[TaskKey, Any], fetch: Sequence[TaskKey], hold: Sequence[TaskKey]
    ) -> tuple[list[Result], list[Any]]:
        """Return the results of `fetch`, and for each of `hold` a handle that a later task can take as an input."""

    @abstractmethod
    def submit(self, fn: Callable[..., Any], *args: Any) -> Pending:
        """Start one of dstream's own functions in the background."""

    def on_each_worker(self, fn: Callable[..., Any], *args: Any) -> dict[str, Any]:
        """Call one of dstream's own functions in every other process that runs tasks."""
        return {}

    def share(self, name: str, value: Any) -> None:  # noqa: B027
        """Send a value once to every worker, present and future."""

    def unshare(self, name: str) -> None:  # noqa: B027
        """Undo `share`."""

    @abstractmethod
    def close(self) -> None:
        """Release what this executor itself started."""


class Threads(Executor):
    """Dask's threaded scheduler: no ports and no start-up."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._pool = concurrent.futures.ThreadPoolExecutor(threads, "dstream-task")
        self._background = concurrent.futures.ThreadPoolExecutor(1, "dstream-merge")

    @property
    def threads(self) -> int:
        return self._threads

    def run(
        self, graph: dict[TaskKey, Any], fetch: Sequence[TaskKey], hold: Sequence[TaskKey]
    ) -> tuple[list[Result], list[Any]]:
        results = list(dask.threaded.get(graph, [*fetch, *hold], pool=self._pool))
        return results[: len(fetch)], results[len(fetch) :]

    def submit(self, fn: Callable[..., Any], *args: Any) -> Pending:
        return self._background.submit(fn, *args)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._background.shutdown(wait=False, cancel_futures=True)
