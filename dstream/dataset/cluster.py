"""The executor for `dask.distributed`. Imported only when a cluster is used, since that library is slow to load."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from distributed import Client, WorkerPlugin

from dstream.core import pickles
from dstream.core.errors import JobError, RemoteTraceback
from dstream.dataset import parcels
from dstream.dataset.execution import Result, TaskKey
from dstream.dataset.executors import Executor, Pending

_RECOUNT_SECONDS = 10


class Cluster(Executor):
    """Runs graphs through a `Client`, which it closes only if it made it."""

    remote = spills = True

    def __init__(self, master: Any) -> None:
        self._owned = not isinstance(master, Client)
        try:
            self.client = Client(master, set_as_default=False) if self._owned else master
        except OSError as error:
            raise JobError(f"no Dask scheduler answers at {master}: {error}") from error
        self._threads, self._counted_at = 1, -float("inf")
        self._shared: set[str] = set()

    @property
    def threads(self) -> int:
        if time.monotonic() - self._counted_at > _RECOUNT_SECONDS:
            self._threads, self._counted_at = max(1, sum(self.client.nthreads().values())), time.monotonic()
        return self._threads

    def run(
        self, graph: dict[TaskKey, Any], fetch: Sequence[TaskKey], hold: Sequence[TaskKey]
    ) -> tuple[list[Result], list[Any]]:
        futures = self.client.get(graph, [*fetch, *hold], sync=False)
        try:
            results = self.client.gather(futures[: len(fetch)])
            for error, trace in (result.failure for result in results if result.failure):
                raise error from RemoteTraceback(f"\n{trace}")
        except BaseException:
            for future in futures:
                future.release()
            raise
        return results, futures[len(fetch) :]

    def submit(self, fn: Callable[..., Any], *args: Any) -> Pending:
        return self.client.submit(fn, *args, key=("dstream-merge", self.ids.draw()), priority=-1)

    def on_each_worker(self, fn: Callable[..., Any], *args: Any) -> dict[str, Any]:
        return self.client.run(fn, *args)

    def share(self, name: str, value: Any) -> None:
        self.client.register_plugin(_Delivery(name, pickles.dumps_code(value)), name=name)
        self._shared.add(name)

    def unshare(self, name: str) -> None:
        if name in self._shared and self.client.status == "running":
            self._shared.discard(name)
            self.client.unregister_worker_plugin(name)

    def close(self) -> None:
        for name in list(self._shared):
            self.unshare(name)
        if self._owned:
            self.client.close()


class _Delivery(WorkerPlugin):
    """The scheduler keeps a plugin and gives it to each worker once, including those that join later."""

    def __init__(self, name: str, pickled: bytes) -> None:
        self.name, self.pickled = name, pickled

    def setup(self, worker: Any) -> None:
        parcels.receive(self.name, self.pickled)

    def teardown(self, worker: Any) -> None:
        parcels.discard(self.name)
