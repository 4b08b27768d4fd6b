"""Narrow steps that wait to be added to a dataset.

An RDD makes its dataset only when an action, a shuffle, a union or `cache` needs it. That is when PySpark lists files
and pickles functions, so it is when we do.
"""

import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dstream.core.task import Task
from dstream.execution.closures import Frozen
from dstream.execution.dataset import Dataset
from dstream.rdd.loops import Function

if TYPE_CHECKING:
    from dstream.rdd.rdd import RDD

_unfinished: weakref.WeakKeyDictionary[Dataset, Frozen] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Piped:
    """A step that has yet to be put on its parent's dataset: `loop(task, name, index, rows, *functions)`."""

    parent: "RDD"
    name: str
    loop: Function
    functions: tuple[Any, ...]
    keeps_keys: bool

    def __call__(self) -> Dataset:
        dataset, earlier = self.parent._pending()
        steps, frozen = [*earlier, self], _unfinished.pop(dataset, None) or Frozen()
        end = frozen.add([function for step in steps for function in step.functions])
        for step in steps:
            fn = _Bound(step.name, step.loop, frozen, slice(end, end := end + len(step.functions)))
            dataset = dataset.map(step.name, fn, keeps_keys=step.keeps_keys)
        return dataset


@dataclass(frozen=True, eq=False)
class _Bound:
    name: str
    loop: Function
    frozen: Frozen
    own: slice

    def __call__(self, task: Task, index: int, rows: Any) -> Any:
        return self.loop(task, self.name, index, rows, *self.frozen.of(task)[self.own])


def unfinished(dataset: Dataset) -> Dataset:
    """Let the next step's functions be frozen with this one's, as neighbouring steps of a DStream are in PySpark."""
    if isinstance(fn := getattr(dataset, "fn", None), _Bound):
        _unfinished[dataset] = fn.frozen
    return dataset
