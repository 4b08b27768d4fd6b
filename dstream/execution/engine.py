"""Runs datasets on an executor, and records which task attempts counted.

A scope is the unit that succeeds or is discarded as a whole: one attempt at a batch, or one action outside any batch.
Within it, every task's notes count exactly once, however many graphs use that task's result.
"""

import contextlib
import itertools
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from dstream.core import codes
from dstream.core.errors import DivergedTask, RemoteTraceback, Unavailable
from dstream.core.messages import count, log
from dstream.core.task import BatchInfo, Note, running
from dstream.execution.accumulators import Accumulators
from dstream.execution.broadcast import BroadcastValue
from dstream.execution.cluster.handshake import NotAdmitted
from dstream.execution.dataset import CallSite, Dataset, current_scope
from dstream.execution.execution import Ledger, TaskTiming, merge_ledgers
from dstream.execution.executors import Executor, StageShape
from dstream.execution.stages import Outline, Stages

T = TypeVar("T")
Targets = Sequence[tuple[Dataset, Sequence[int]]]
StageTimes = dict[tuple[str, tuple[CallSite, ...]], float]
"""The milliseconds that tasks took, by their stage's name and sites. Different stages may share a name."""

_ATTEMPTS = 4
_REMIND_SECONDS = 30


class Scope:
    """The tasks that have run so far in one attempt."""

    def __init__(self, name: str, batch: BatchInfo | None) -> None:
        self.name, self.batch, self.open = name, batch, True
        self.ledger: Ledger = {}
        self.own_notes: list[Note] = []  # Of work that the driver does itself.
        self.persisted: list[tuple[dict[int, Any], int]] = []
        self.graphs = itertools.count()
        self.lock = threading.Lock()
        self.spoiled: DivergedTask | Unavailable | None = None
        self.stage_times: StageTimes = defaultdict(float)

    def stage_ms(self) -> dict[str, float]:
        """The milliseconds that tasks took, summed by stage name."""
        sums: dict[str, float] = defaultdict(float)
        for (name, _), ms in self.stage_times.items():
            sums[name] += ms
        return dict(sums)

    def time(self, shape: StageShape) -> list[TaskTiming]:
        """Record the timings of a stage that has run, and return them."""
        ran = ((index, self.ledger[key]) for index, key in shape.keys.items() if key in self.ledger)
        timings = [TaskTiming(shape.name, index, entry.worker, entry.seconds) for index, entry in ran]
        self.stage_times[shape.name, shape.sites] += 1000 * sum(timing.seconds for timing in timings)
        return timings

    def notes(self, channel: str) -> dict[Any, list[Any]]:
        """The values noted on a channel, by key, in an order that does not depend on timing."""
        found = defaultdict(list)
        tasks = sorted(self.ledger, key=lambda task: (task[2:], task[0]))
        for noted, key, value in itertools.chain(*(self.ledger[task].notes for task in tasks), self.own_notes):
            if noted == channel:
                found[key].append(value)
        return dict(found)


class Engine:
    """An executor, with the accumulators and broadcast values of the jobs that run on it."""

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.accumulators = Accumulators()
        self._dropped: deque[str] = deque()

    def broadcast_value(self, value: T) -> BroadcastValue[T]:
        """Wrap a value so that functions can carry it cheaply."""
        return BroadcastValue(value, self.executor, self._dropped)

    @contextlib.contextmanager
    def batch(self, batch: BatchInfo) -> Iterator[Scope]:
        """One attempt at a batch. Actions on this thread, and on its datasets from any thread, belong to it."""
        scope = Scope(self.executor.ids.draw(), batch)
        outer = current_scope.set(scope)
        try:
            yield scope
            if scope.spoiled:  # User code may have caught it.
                raise scope.spoiled
            self.executor.succeeded()
        except BaseException:
            for persisted, index in scope.persisted:  # Their notes are discarded, so they must be computed again.
                persisted.pop(index, None)
            raise
        finally:
            scope.open, scope.persisted = False, []
            current_scope.reset(outer)

    def collect(self, dataset: Dataset, partitions: Iterable[int] | None = None) -> list[Any]:
        """Compute some partitions, by default all, and bring them to the driver."""
        indices = range(dataset.num_partitions) if partitions is None else list(partitions)
        return self._act([(dataset, indices)], False)[0]

    def run(self, targets: Targets) -> list[list[Any]]:
        """`collect` for several datasets, as one graph with speculative execution of stragglers.

        That is never done to an action, such as `foreach`, whose purpose may be its side effects.
        """
        return self._act(targets, True)

    def outline(self, datasets: Sequence[Dataset]) -> list[Outline]:
        """The stages that would compute `datasets`."""
        targets = [(dataset, range(dataset.num_partitions)) for dataset in datasets]
        return Stages(targets, self.executor, ("", 0)).outline()

    def explain(self, datasets: Sequence[Dataset]) -> list[str]:
        """The stages that would compute `datasets`, a line each."""
        lines = []
        for at, (_, steps, tasks, inputs, _) in enumerate(self.outline(datasets), 1):
            after = f", after {', '.join(map(str, inputs))}" if inputs else ""
            lines.append(f"stage {at} ({count(tasks, 'task')}{after}): {' -> '.join(steps)}")
        return lines

    def _act(self, targets: Targets, repeatable: bool) -> list[list[Any]]:
        if running.get() is not None:
            raise RuntimeError("An action cannot run inside a task. Collect and broadcast its result, or use a join.")
        while self._dropped:
            self.executor.unshare(self._dropped.popleft())
        scopes = (current_scope.get(), *(dataset.scope for dataset, _ in targets))
        if scope := next((scope for scope in scopes if scope is not None and scope.open), None):
            return self._run(targets, scope, repeatable)
        attempts, told_at = 0, -float("inf")
        while True:  # In a batch, it is the driver that waits and tries again.
            try:
                results = self._run(targets, Scope(self.executor.ids.draw(), None), False)
                self.executor.succeeded()
                return results
            except DivergedTask:
                if (attempts := attempts + 1) == _ATTEMPTS:
                    raise
            except Unavailable as error:
                in_task = not self.executor.remote or isinstance(error.__cause__, RemoteTraceback)
                if in_task and not isinstance(error, NotAdmitted):  # The job's own code raised it.
                    raise
                if time.monotonic() - told_at > _REMIND_SECONDS:
                    told_at = time.monotonic()
                    log.warning("waiting for the cluster: %s", error)
                time.sleep(0.5)

    def _run(self, targets: Targets, scope: Scope, repeatable: bool) -> list[list[Any]]:
        stages = Stages(targets, self.executor, (scope.name, next(scope.graphs)))
        fetch, persisted = [key for keys in stages.outputs for key in keys], stages.to_persist()
        if not fetch:
            return [[] for _ in targets]
        try:
            # Computed again, their notes would count twice.
            if any(index not in kept for kept, index in scope.persisted):
                raise codes.RESULTS_LOST("the cluster has lost results that this batch had computed.")
            graph = stages.graph(scope.batch)
            graph.repeatable = repeatable
            results, handles = self.executor.run(graph, [*fetch, *stages.ledgers()], [key for *_, key in persisted])
            ledger = merge_ledgers(result.ledger for result in results)
            with scope.lock:
                fresh = sorted(key for key in ledger if key not in scope.ledger)
                merge_ledgers([ledger], into=scope.ledger)
                self.executor.learn(graph, [scope.time(shape) for shape in graph.shapes])
        except (DivergedTask, Unavailable) as error:
            scope.spoiled = error
            raise
        self.accumulators.add(note for key in fresh for note in ledger[key].notes)
        for (dataset, index, _), handle in zip(persisted, handles, strict=True):
            if dataset.held is not None:
                dataset.held.setdefault(index, handle)
                scope.persisted.append((dataset.held, index))
        values = iter(results)
        return [[dataset.format.decode(next(values).value) for _ in indices] for dataset, indices in targets]
