"""Runs datasets on an executor, and keeps the books of what ran.

A scope is the unit that succeeds or is discarded as a whole: one attempt at a batch, or one action outside any batch.
Within it, every task's notes count exactly once, however many graphs use that task's result.
"""

import contextlib
import itertools
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from dstream.core.errors import DivergedTask
from dstream.core.task import BatchInfo, running
from dstream.dataset.accumulators import Accumulators
from dstream.dataset.dataset import Dataset, current_scope
from dstream.dataset.execution import Ledger, merge_ledgers, unfold
from dstream.dataset.executors import Executor
from dstream.dataset.parcels import Parcel
from dstream.dataset.stages import Stages

T = TypeVar("T")

_ATTEMPTS = 4


class Scope:
    """The tasks that have run so far in one attempt."""

    def __init__(self, name: str, batch: BatchInfo | None) -> None:
        self.name, self.batch, self.open = name, batch, True
        self.ledger: Ledger = {}
        self.held: list[tuple[dict[int, Any], int]] = []
        self.graphs = itertools.count()
        self.lock = threading.Lock()
        self.diverged: DivergedTask | None = None

    def notes(self, channel: str) -> dict[Any, list[Any]]:
        """The values noted on a channel, by key, in an order that does not depend on timing."""
        found = defaultdict(list)
        for task in sorted(self.ledger, key=lambda task: task[2:]):
            for noted, key, value in self.ledger[task][1]:
                if noted == channel:
                    found[key].append(value)
        return dict(found)


class Engine:
    """An executor, with the accumulators and parcels of the jobs that run on it."""

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.accumulators = Accumulators()
        self._dropped: deque[str] = deque()

    def parcel(self, value: T) -> Parcel[T]:
        """Wrap a value so that functions can carry it cheaply."""
        return Parcel(value, self.executor, self._dropped)

    @contextlib.contextmanager
    def batch(self, batch: BatchInfo) -> Iterator[Scope]:
        """One attempt at a batch. Actions on this thread, and on its datasets from any thread, belong to it."""
        scope = Scope(self.executor.ids.draw(), batch)
        outer = current_scope.set(scope)
        try:
            yield scope
            if scope.diverged:  # User code may have caught it.
                raise scope.diverged
        except BaseException:
            for held, index in scope.held:  # Their notes are discarded, so they must be computed again.
                held.pop(index, None)
            raise
        finally:
            scope.open, scope.held = False, []
            current_scope.reset(outer)

    def collect(self, dataset: Dataset, partitions: Iterable[int] | None = None) -> list[Any]:
        """Compute some partitions, by default all, and bring them to the driver."""
        return self.run([(dataset, range(dataset.width) if partitions is None else list(partitions))])[0]

    def run(self, targets: Sequence[tuple[Dataset, Sequence[int]]]) -> list[list[Any]]:
        """`collect` for several datasets, as one graph."""
        if running.get() is not None:
            raise RuntimeError("An action cannot run inside a task. Collect and broadcast its result, or use a join.")
        while self._dropped:
            self.executor.unshare(self._dropped.popleft())
        scopes = (current_scope.get(), *(dataset.scope for dataset, _ in targets))
        if scope := next((scope for scope in scopes if scope is not None and scope.open), None):
            return self._run(targets, scope)
        for _ in range(_ATTEMPTS - 1):
            with contextlib.suppress(DivergedTask):
                return self._run(targets, Scope(self.executor.ids.draw(), None))
        return self._run(targets, Scope(self.executor.ids.draw(), None))

    def explain(self, datasets: Sequence[Dataset]) -> list[str]:
        """The stages that would compute `datasets`, a line each."""
        return Stages([(dataset, range(dataset.width)) for dataset in datasets], self.executor, ("", 0)).describe()

    def _run(self, targets: Sequence[tuple[Dataset, Sequence[int]]], scope: Scope) -> list[list[Any]]:
        stages = Stages(targets, self.executor, (scope.name, next(scope.graphs)))
        fetch, held = [key for keys in stages.outputs for key in keys], stages.held()
        if not fetch:
            return [[] for _ in targets]
        try:
            results, handles = self.executor.run(stages.graph(scope.batch), fetch, [key for *_, key in held])
            ledger = merge_ledgers(unfold(merge_ledgers(result.ledger for result in results)))
            with scope.lock:
                fresh = sorted(key for key in ledger if key not in scope.ledger)
                merge_ledgers([ledger], into=scope.ledger)
        except DivergedTask as error:
            scope.diverged = error
            raise
        self.accumulators.add(note for key in fresh for note in ledger[key][1])
        for (dataset, index, _), handle in zip(held, handles, strict=True):
            if dataset.held is not None:
                dataset.held.setdefault(index, handle)
                scope.held.append((dataset.held, index))
        values = iter(results)
        return [[dataset.format.decode(next(values).value) for _ in indices] for dataset, indices in targets]
