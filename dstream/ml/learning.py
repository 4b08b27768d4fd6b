"""How a batch changes a model: what a learner must do, and the steps that run one and save its result.

A model is a small table, its state. A batch makes the next state from the committed one and changes nothing in place,
so it may run any number of times. Rows stay in tasks: all that the driver sees of them is what partitions sum up.
"""

import functools
import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.core.errors import UserCodeError
from dstream.core.task import Task
from dstream.execution.dataset import Dataset, Narrow, from_partitions
from dstream.execution.formats import ROWS, TABLES
from dstream.graph.batch import Batch
from dstream.graph.contracts import Operator, Step
from dstream.state.layout import Layout
from dstream.state.manifest import Manifest
from dstream.state.store import Store

RUNAWAY = 1000
"""An error so many times the size of the labels is no bad fit, but a descent that has diverged."""

ROW = "_ds_row"
"""The subkey of a state that is one row."""


Over = Callable[[Callable[[Any], Any]], list[Any]]
"""Applies a function to each partition of a batch, and gives the results in order."""


class Diverged(UserCodeError):
    """Training has diverged. The batch is not committed, so the model stays as it was."""

    code = "MODEL_DIVERGED"


class Learner(ABC):
    """An algorithm with its settings. It is pickled for tasks, and keeps nothing."""

    default_name: ClassVar[str]
    layout: ClassVar[Layout]
    view: ClassVar[Json] = None

    divides: ClassVar[bool] = True
    """Whether it needs only sums over partitions, so that `learn` may run on the driver."""

    iterates: ClassVar[bool] = False
    """Whether it passes over a batch many times, so that a small one is better brought to one task."""

    @abstractmethod
    def learn(self, state: pa.Table, over: Over) -> pa.Table:
        """The state after one batch; the very same table if nothing has changed."""

    @abstractmethod
    def model(self, state: pa.Table) -> Any:
        """The state as users see it: a new object, which they may change."""


@dataclass(frozen=True)
class SavedModel:
    """A model as it stood before a batch. Only one that has saved nothing carries its `initial` state to tasks."""

    layout: Layout
    manifest: Manifest
    initial: pa.Table | None

    def read(self, task: Task) -> pa.Table:
        """The state."""
        if self.initial is not None:
            return self.initial
        return Store(task, self.layout, self.manifest).scan().select(self.layout.schema.names)


class SaveModel(Operator):
    """Its input is the model's new state, or no rows. A model never loses a row, so writing replaces it whole."""

    format = ROWS
    num_partitions = 1

    def __init__(self, learner: Learner) -> None:
        self.default_name, self.layout, self._view = learner.default_name, learner.layout, learner.view

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        [state] = inputs
        return [], self.layout.changes(put=[state]) if state.num_rows else None

    def view(self) -> Json:
        return self._view


def learned(label: str, learner: Learner, before: SavedModel, batch: Batch, inputs: Sequence[Dataset]) -> Dataset:
    """One partition with the state after learning from each of `inputs` in turn, or with no rows if it is unchanged."""
    counts = [dataset.num_partitions for dataset in inputs]

    def learn(task: Task, passes: Sequence[Over]) -> pa.Table:
        after = functools.reduce(learner.learn, passes, state := before.read(task))
        return learner.layout.schema.empty_table() if after is state else after

    def on_workers(step: str, dataset: Dataset, fn: Callable[[Any], Any]) -> list[Any]:
        results = batch.engine.collect(dataset.map(step, lambda task, index, partition: [fn(partition)], ROWS))
        return [result for [result] in results]

    def in_one_task(task: Task, index: int, *partitions: Any) -> pa.Table:
        spans = itertools.pairwise(itertools.accumulate(counts, initial=0))
        return learn(task, [functools.partial(_each, partitions[start:end]) for start, end in spans])

    sizes = (size for dataset in inputs for size in on_workers("", dataset, operator.attrgetter("nbytes")))
    if not learner.divides or max(counts) <= 1 or (learner.iterates and sum(sizes) <= batch.info.settings.task_bytes):
        places = [(side, index) for side, count in enumerate(counts) for index in range(count)]
        return Narrow(label, 1, TABLES, inputs, in_one_task, reads=lambda index: places)
    passes = [functools.partial(on_workers, label, dataset) for dataset in inputs]
    return from_partitions(label, TABLES, [learn(batch.task(), passes)])


def _each(partitions: Sequence[Any], fn: Callable[[Any], Any]) -> list[Any]:
    return list(map(fn, partitions))
