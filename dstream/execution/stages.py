"""Cut datasets into stages, and turn those into one Dask graph.

A stage is a dataset and the narrow steps fused beneath it; it has one task for each partition that is needed. Only
needed partitions are built, and a persisted one is an input, not a task. Nothing here recurses deeper than a stage.
"""

import functools
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dask.task_spec import Task as DaskTask
from dask.task_spec import TaskRef

from dstream.core import pickles
from dstream.core.ordering import inputs_first
from dstream.core.task import BatchInfo
from dstream.execution import execution
from dstream.execution.dataset import CallSite, Dataset, Leaf, Narrow, Shuffle
from dstream.execution.execution import CallFunction, Expression, GatherBucket, Program, Read, Relay, TaskKey, run_task
from dstream.execution.executors import Executor, StageShape, TaskGraph
from dstream.execution.shipping import run_shipped

_MAX_FUSED = 100
_MOST_RELAYED = 16


class Outline(NamedTuple):
    """One stage, for people. `name` is its name in timings, and `inputs` are positions among the stages, from 1."""

    name: str
    steps: list[str]
    tasks: int
    inputs: list[int]
    sites: tuple[CallSite, ...]


@dataclass(eq=False)
class Stage:
    """Computes `root`, or splits it into the buckets of the shuffle that it `feeds`."""

    number: int
    root: Dataset
    feeds: Shuffle | None = None
    functions: dict[Dataset, int] = field(default_factory=dict)
    tasks: dict[int, tuple[Expression, list[Any]]] = field(default_factory=dict)
    inputs: set[int] = field(default_factory=set)

    @functools.cached_property
    def kind(self) -> str:
        """A word from a bounded set: the method of the last step that has a name."""
        dataset = self.root
        while not dataset.name and dataset.parents:
            dataset = dataset.parents[0]
        return "shuffle" if self.feeds else re.split(r"[^A-Za-z]", dataset.name)[0] or "step"

    @property
    def steps(self) -> list[str]:
        """The names of the fused steps, inputs first."""
        fused = inputs_first([self.root], lambda step: [parent for parent in step.parents if parent in self.functions])
        return [dataset.name for dataset in fused if dataset.name and dataset in self.functions]

    @property
    def sites(self) -> tuple[CallSite, ...]:
        """Where its steps, and the shuffle that it feeds, were made."""
        return tuple(dataset.site for dataset in self.functions if dataset.site)

    @property
    def name(self) -> str:
        """The same in every batch, whatever its number of partitions."""
        return " -> ".join([*self.steps, *["shuffle"] * (self.feeds is not None)]) or "collect"


class Stages:
    """The tasks that compute some partitions of some datasets."""

    def __init__(self, targets: Sequence[tuple[Dataset, Iterable[int]]], executor: Executor, name: tuple[str, int]):
        self._executor, self._name = executor, name
        self._targets = dict.fromkeys(dataset for dataset, _ in targets)
        self._ends = _stage_ends(list(self._targets), executor)
        self._stages: dict[tuple[Dataset, Shuffle | None], Stage] = {}
        self._todo: list[tuple[Stage, int]] = []
        self._barriers: dict[Stage, TaskKey] = {}
        self._persisted_inputs: list[Any] = []
        self.outputs = [[self._key(self._need(dataset, None, i), i) for i in indices] for dataset, indices in targets]
        while self._todo:
            stage, index = self._todo.pop()
            inputs: list[Any] = []
            expression = self._express(stage, stage.root, index, inputs, fuse=stage.feeds is None)
            if stage.feeds is not None:
                split = stage.functions.setdefault(stage.feeds, len(stage.functions))
                expression = CallFunction(split, index, [expression])
            stage.tasks[index] = (expression, inputs)

    def to_persist(self) -> list[tuple[Dataset, int, TaskKey]]:
        """The partitions that the graph computes and that are to be persisted."""
        kept = (stage for stage in self._stages.values() if stage.feeds is None and stage.root.held is not None)
        return [(stage.root, index, self._key(stage, index)) for stage in kept for index in stage.tasks]

    def ledgers(self) -> list[TaskKey]:
        """The tasks that bring the ledgers of wide shuffles to the driver."""
        return [("dstream-ledger", *key[1:]) for key in self._barriers.values()]

    def graph(self, batch: BatchInfo | None) -> TaskGraph:
        graph, remote = TaskGraph(), self._executor.remote
        pack = pickles.dumps_code if remote else lambda value: value
        tasks: dict[TaskKey, list[Any]] = {}
        for stage in self._stages.values():
            program = self._program(stage, batch)
            packed = pack(program)
            for index, (expression, inputs) in stage.tasks.items():
                tasks[self._key(stage, index)] = [packed, pack(expression), *inputs]
            if barrier := self._barriers.get(stage):
                senders = [TaskRef(self._key(stage, index)) for index in range(stage.root.num_partitions)]
                if program.spills:
                    bare = pack(Program([], program.format, batch, program.ids))
                    size = min(_MOST_RELAYED, math.isqrt(len(senders) - 1) + 1)
                    groups = {("dstream-relay", *barrier[1:4], at): at for at in range(0, len(senders), size)}
                    tasks.update({key: [bare, pack(Relay()), *senders[at : at + size]] for key, at in groups.items()})
                    senders = [TaskRef(key) for key in groups]
                graph[barrier] = DaskTask(barrier, execution.run_barrier, barrier, program.ids, *senders)
        for key, barrier in zip(self.ledgers(), self._barriers.values(), strict=True):
            graph[key] = DaskTask(key, execution.run_unfold, TaskRef(barrier))
        # Pickling has sent the broadcast values, so only now is the ticket known.
        shared = [self._executor.ticket, pickles.build_catalog()] if remote else []
        for key, arguments in tasks.items():
            graph[key] = DaskTask(key, run_shipped if remote else run_task, key, *shared, *arguments)
        graph.held, graph.shapes = self._persisted_inputs, self._shapes() if batch else ()
        graph.describe = self._describe
        return graph

    def outline(self) -> list[Outline]:
        """The stages, inputs first."""
        order = self._in_order()
        shown = {stage.number: position for position, stage in enumerate(order, 1)}
        return [
            Outline(
                stage.name,
                stage.steps + ([f"shuffle into {stage.feeds.num_partitions}"] if stage.feeds else []),
                len(stage.tasks),
                sorted(shown[other] for other in stage.inputs),
                stage.sites,
            )
            for stage in order
        ]

    def _describe(self, key: TaskKey) -> str:
        """A task's steps and partition, and the input that it takes with no shuffle between."""
        stage, index = list(self._stages.values())[key[3]], key[4]
        if key != self._key(stage, index):
            return f"the shuffle after {stage.name}"
        reached = inputs_first([(stage.root, index)], _narrow_inputs)
        steps = dict.fromkeys(dataset.name for dataset, _ in reached if dataset.name)
        inputs = [leaf.describe(leaf.parts[at]) for leaf, at in reached if isinstance(leaf, Leaf) and leaf.describe]
        return f"partition {index} of {' -> '.join(steps)}" + (f" (input: {'; '.join(inputs)})" if inputs else "")

    def _in_order(self) -> list[Stage]:
        stages = list(self._stages.values())
        return inputs_first(stages, lambda stage: [stages[number] for number in sorted(stage.inputs)])

    def _shapes(self) -> list[StageShape]:
        shapes: dict[int, StageShape] = {}
        for stage in self._in_order():
            keys = {index: self._key(stage, index) for index in sorted(stage.tasks)}
            reads = ((keys[index], inputs, _first_read(tree)) for index, (tree, inputs) in stage.tasks.items())
            follows = {key: getattr(inputs[at], "key", None) for key, inputs, at in reads if at is not None}
            depth = max((shapes[number].depth + 1 for number in stage.inputs), default=0)
            shapes[stage.number] = StageShape(stage.name, depth, stage.root.num_partitions, keys, follows, stage.sites)
        return list(shapes.values())

    def _key(self, stage: Stage, index: int) -> TaskKey:
        return (f"dstream-{stage.kind}", *self._name, stage.number, index)

    def _need(self, root: Dataset, feeds: Shuffle | None, index: int) -> Stage:
        if (root, feeds) not in self._stages:
            self._stages[root, feeds] = Stage(len(self._stages), root, feeds)
        stage = self._stages[root, feeds]
        if index not in stage.tasks:
            stage.tasks[index] = (Read(root.format, 0), [])
            self._todo.append((stage, index))
        return stage

    def _express(self, stage: Stage, dataset: Dataset, index: int, inputs: list[Any], fuse: bool = False) -> Expression:
        if (persisted := (dataset.held or {}).get(index)) is not None:
            inputs.append(persisted)
            self._persisted_inputs.append(persisted)
            return Read(dataset.format, len(inputs) - 1)
        if dataset in self._ends and not fuse:
            inputs.append(self._reference(stage, dataset, None, index))
            return Read(dataset.format, len(inputs) - 1)
        if isinstance(dataset, Shuffle):
            first = len(inputs)
            inputs.extend(self._map_sides(stage, dataset))
            return GatherBucket(dataset.format, range(first, len(inputs)), index)
        if isinstance(dataset, Leaf):
            argument, children = dataset.parts[index], []
        else:
            assert isinstance(dataset, Narrow)
            argument = dataset.parts[index]
            children = [self._express(stage, dataset.parents[p], i, inputs) for p, i in dataset.reads(index)]
        return CallFunction(stage.functions.setdefault(dataset, len(stage.functions)), argument, children)

    def _reference(self, reader: Stage, root: Dataset, feeds: Shuffle | None, index: int) -> Any:
        stage = self._need(root, feeds, index)
        reader.inputs.add(stage.number)
        return TaskRef(self._key(stage, index))

    def _map_sides(self, reader: Stage, shuffle: Shuffle) -> list[Any]:
        [parent] = shuffle.parents
        stage = self._stages.get((parent, shuffle))
        if stage not in self._barriers:
            direct = [self._reference(reader, parent, shuffle, index) for index in range(parent.num_partitions)]
            if parent.num_partitions * shuffle.num_partitions <= self._executor.direct_edges:
                return direct
        stage = self._stages[parent, shuffle]
        reader.inputs.add(stage.number)
        return [TaskRef(self._barriers.setdefault(stage, ("dstream-barrier", *self._name, stage.number, 0)))]

    def _program(self, stage: Stage, batch: BatchInfo | None) -> Program:
        functions = [d.split if isinstance(d, Shuffle) else d.fn for d in stage.functions]  # type: ignore[attr-defined]
        # Threads share memory. Outside a batch there is no storage that all workers are known to see.
        spills = batch is not None and self._executor.spills
        buckets, fetched = stage.feeds is not None, stage.root in self._targets
        return Program(functions, stage.root.format, batch, self._executor.ids, buckets, spills, fetched)


def _narrow_inputs(partition: tuple[Dataset, int]) -> list[tuple[Dataset, int]]:
    dataset, index = partition
    return [(dataset.parents[p], at) for p, at in dataset.reads(index)] if isinstance(dataset, Narrow) else []


def _first_read(expression: Expression) -> int | None:
    """The position of the first input that a task takes whole."""
    if isinstance(expression, CallFunction):
        return next((at for at in map(_first_read, expression.children) if at is not None), None)
    return expression.at if isinstance(expression, Read) else None


def _stage_ends(targets: list[Dataset], executor: Executor) -> set[Dataset]:
    """The datasets whose partitions are tasks' results: those that are asked for, persisted, shared, or very deep."""

    def needed_parents(dataset: Dataset) -> Sequence[Dataset]:
        persisted = dataset.held or {}
        for index in [index for index, handle in list(persisted.items()) if executor.has_lost(handle)]:
            persisted.pop(index, None)
        return () if persisted and len(persisted) == dataset.num_partitions else dataset.parents

    order = inputs_first(targets, needed_parents)
    readers = Counter(parent for dataset in order for parent in dataset.parents)
    ends = {*targets, *(dataset for dataset in order if dataset.held is not None or readers[dataset] > 1)}
    ends.update(parent for d in order if isinstance(d, Narrow) and d.fans_out for parent in d.parents)
    depth: dict[Dataset, int] = {}
    for dataset in order:
        fused = () if isinstance(dataset, Shuffle) else (p for p in dataset.parents if p not in ends)
        depth[dataset] = 1 + max((depth.get(parent, 0) for parent in fused), default=0)
        if depth[dataset] >= _MAX_FUSED:
            ends.add(dataset)
    return ends
