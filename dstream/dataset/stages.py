"""Cut datasets into stages, and turn those into one Dask graph.

A stage is a dataset and the narrow steps fused beneath it; it has one task for each partition that is needed.
Only needed partitions are built, and a held one is an input, not a task. Nothing here recurses deeper than a stage.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from dask.task_spec import Task as DaskTask
from dask.task_spec import TaskRef

from dstream.core import pickles
from dstream.core.ordering import inputs_first
from dstream.core.task import BatchInfo
from dstream.dataset.dataset import Dataset, Leaf, Narrow, Shuffle
from dstream.dataset.execution import (
    Call,
    Expression,
    Gather,
    Program,
    Read,
    TaskKey,
    run_barrier,
    run_shipped,
    run_task,
)
from dstream.dataset.executors import Executor

_MAX_FUSED = 100


@dataclass(eq=False)
class Stage:
    """Computes `root`, or deals it into the buckets of the shuffle that it `feeds`."""

    number: int
    root: Dataset
    feeds: Shuffle | None = None
    functions: dict[Dataset, int] = field(default_factory=dict)
    tasks: dict[int, tuple[Expression, list[Any]]] = field(default_factory=dict)
    inputs: set[int] = field(default_factory=set)


class Stages:
    """The tasks that compute some partitions of some datasets."""

    def __init__(self, targets: Sequence[tuple[Dataset, Iterable[int]]], executor: Executor, name: tuple[str, int]):
        self._executor, self._name = executor, name
        self._ends = _stage_ends([dataset for dataset, _ in targets])
        self._stages: dict[tuple[Dataset, Shuffle | None], Stage] = {}
        self._todo: list[tuple[Stage, int]] = []
        self._barriers: dict[Stage, TaskKey] = {}
        self.outputs = [[self._key(self._need(dataset, None, i), i) for i in indices] for dataset, indices in targets]
        while self._todo:
            stage, index = self._todo.pop()
            self._build(stage, index)

    def held(self) -> list[tuple[Dataset, int, TaskKey]]:
        """The partitions that the graph computes and that are to be held."""
        kept = (stage for stage in self._stages.values() if stage.feeds is None and stage.root.held is not None)
        return [(stage.root, index, self._key(stage, index)) for stage in kept for index in stage.tasks]

    def graph(self, batch: BatchInfo | None) -> dict[TaskKey, Any]:
        """The Dask graph."""
        graph, remote = {}, self._executor.remote
        catalog = pickles.build_catalog() if remote else {}
        for stage in self._stages.values():
            program = self._program(stage, batch)
            shipped = pickles.dumps_code(program) if remote else None
            for index, (expression, inputs) in stage.tasks.items():
                key = self._key(stage, index)
                if remote:
                    sent = pickles.dumps_code(expression)
                    graph[key] = DaskTask(key, run_shipped, key, catalog, shipped, sent, *inputs)
                else:
                    graph[key] = DaskTask(key, run_task, key, program, expression, *inputs)
            if key_of_barrier := self._barriers.get(stage):
                maps = [TaskRef(self._key(stage, index)) for index in range(stage.root.width)]
                graph[key_of_barrier] = DaskTask(key_of_barrier, run_barrier, key_of_barrier, program.ids, *maps)
        return graph

    def describe(self) -> list[str]:
        """A line for each stage, inputs first."""
        by_number = {stage.number: stage for stage in self._stages.values()}
        order = inputs_first(list(by_number), lambda number: sorted(by_number[number].inputs))
        shown = {number: position for position, number in enumerate(order, 1)}
        lines = []
        for number in order:
            stage = by_number[number]
            steps = [dataset.name for dataset in stage.functions if dataset.name and dataset is not stage.feeds]
            steps += [f"shuffle into {stage.feeds.width}"] if stage.feeds else []
            inputs = ", ".join(str(shown[other]) for other in sorted(stage.inputs, key=shown.__getitem__))
            tasks = f"{len(stage.tasks)} task{'s' * (len(stage.tasks) != 1)}"
            lines.append(f"stage {shown[number]} ({tasks}{inputs and f', after {inputs}'}): {' -> '.join(steps)}")
        return lines

    def _key(self, stage: Stage, index: int) -> TaskKey:
        kind = re.match(r"[A-Za-z]*", (stage.feeds or stage.root).name)
        return (f"dstream-{kind and kind[0]}", *self._name, stage.number, index)

    def _need(self, root: Dataset, feeds: Shuffle | None, index: int) -> Stage:
        if (root, feeds) not in self._stages:
            self._stages[root, feeds] = Stage(len(self._stages), root, feeds)
        stage = self._stages[root, feeds]
        if index not in stage.tasks:
            stage.tasks[index] = (Read(root.format, 0), [])
            self._todo.append((stage, index))
        return stage

    def _build(self, stage: Stage, index: int) -> None:
        inputs: list[Any] = []
        expression = self._express(stage, stage.root, index, inputs, fuse=stage.feeds is None)
        if stage.feeds is not None:
            expression = Call(stage.functions.setdefault(stage.feeds, len(stage.functions)), index, [expression])
        stage.tasks[index] = (expression, inputs)

    def _express(self, stage: Stage, dataset: Dataset, index: int, inputs: list[Any], fuse: bool = False) -> Expression:
        if (held := (dataset.held or {}).get(index)) is not None:
            inputs.append(held)
            return Read(dataset.format, len(inputs) - 1)
        if dataset in self._ends and not fuse:
            inputs.append(self._reference(stage, dataset, None, index))
            return Read(dataset.format, len(inputs) - 1)
        if isinstance(dataset, Shuffle):
            first = len(inputs)
            inputs.extend(self._map_sides(stage, dataset))
            return Gather(dataset.format, range(first, len(inputs)), index)
        if isinstance(dataset, Leaf):
            argument, children = dataset.parts[index], []
        else:
            assert isinstance(dataset, Narrow)
            argument = index
            children = [self._express(stage, dataset.parents[p], i, inputs) for p, i in dataset.reads(index)]
        return Call(stage.functions.setdefault(dataset, len(stage.functions)), argument, children)

    def _reference(self, reader: Stage, root: Dataset, feeds: Shuffle | None, index: int) -> Any:
        stage = self._need(root, feeds, index)
        reader.inputs.add(stage.number)
        return TaskRef(self._key(stage, index))

    def _map_sides(self, reader: Stage, shuffle: Shuffle) -> list[Any]:
        [parent] = shuffle.parents
        stage = self._stages.get((parent, shuffle))
        if stage not in self._barriers:
            direct = [self._reference(reader, parent, shuffle, index) for index in range(parent.width)]
            if parent.width * shuffle.width <= self._executor.direct_edges:
                return direct
        stage = self._stages[parent, shuffle]
        reader.inputs.add(stage.number)
        return [TaskRef(self._barriers.setdefault(stage, ("dstream-barrier", *self._name, stage.number, 0)))]

    def _program(self, stage: Stage, batch: BatchInfo | None) -> Program:
        functions = [d.split if isinstance(d, Shuffle) else d.fn for d in stage.functions]  # type: ignore[attr-defined]
        # Threads share memory. Outside a batch there is no storage that all workers are known to see.
        can_spill = batch is not None and self._executor.spills
        spills = (True if stage in self._barriers else None) if can_spill else False
        return Program(functions, stage.root.format, batch, self._executor.ids, stage.feeds is not None, spills)


def _stage_ends(targets: list[Dataset]) -> set[Dataset]:
    """The datasets whose partitions are tasks' results: those that are asked for, held, shared, or very deep."""
    order = inputs_first(targets, lambda d: () if d.held and len(d.held) == d.width else d.parents)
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
