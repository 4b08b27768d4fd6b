"""Steps that work on each row or partition where it lies. They fuse into one task."""

import operator
import warnings
from collections.abc import Iterable
from typing import Any, Self

from dstream.core.task import Task
from dstream.rdd import loops
from dstream.rdd.base import Function, RDDBase


class RowSteps(RDDBase):
    """Narrow steps."""

    def map(self, f: Function, preservesPartitioning: bool = False) -> Self:
        """Apply `f` to each row.

        >>> sc.parallelize([1, 2]).map(lambda x: x * 10).collect()
        [10, 20]
        """
        return self._pipe("map", loops.mapped, f, keeps_keys=preservesPartitioning)

    def flatMap(self, f: Function, preservesPartitioning: bool = False) -> Self:
        """Replace each row by the items of `f(row)`.

        >>> sc.parallelize(["a b", "c"]).flatMap(str.split).collect()
        ['a', 'b', 'c']
        """
        return self._pipe("flatMap", loops.flattened, f, keeps_keys=preservesPartitioning)

    def filter(self, f: Function) -> Self:
        """Keep the rows for which `f` is true.

        >>> sc.range(5).filter(lambda x: x % 2).collect()
        [1, 3]
        """
        return self._pipe("filter", loops.filtered, f, keeps_keys=True)

    def mapPartitions(self, f: Function, preservesPartitioning: bool = False) -> Self:
        """Replace each partition by the items of `f(iterator of rows)`.

        >>> sc.range(4, numSlices=2).mapPartitions(lambda rows: [sum(rows)]).collect()
        [1, 5]
        """
        return self._whole("mapPartitions", lambda rows, fn: fn(rows), f, keeps_keys=preservesPartitioning)

    def mapPartitionsWithIndex(self, f: Function, preservesPartitioning: bool = False) -> Self:
        """Replace each partition by the items of `f(index, iterator of rows)`.

        >>> sc.range(4, numSlices=2).mapPartitionsWithIndex(lambda i, rows: [(i, max(rows))]).collect()
        [(0, 1), (1, 3)]
        """
        return self._pipe("mapPartitionsWithIndex", _indexed, f, keeps_keys=preservesPartitioning)

    def mapPartitionsWithSplit(self, f: Function, preservesPartitioning: bool = False) -> Self:
        """The old name of `mapPartitionsWithIndex`."""
        warnings.warn("Use mapPartitionsWithIndex instead of mapPartitionsWithSplit.", FutureWarning, stacklevel=2)
        return self.mapPartitionsWithIndex(f, preservesPartitioning)

    def glom(self) -> Self:
        """Turn each partition into one row, a list.

        >>> sc.range(4, numSlices=2).glom().collect()
        [[0, 1], [2, 3]]
        """
        return self._whole("glom", lambda rows: [list(rows)])

    def keyBy(self, f: Function) -> Self:
        """Pair each row with the key `f(row)`.

        >>> sc.parallelize(["ant", "be"]).keyBy(len).collect()
        [(3, 'ant'), (2, 'be')]
        """
        return self._pipe("keyBy", loops.keyed, f)

    def keys(self) -> Self:
        """The first item of each row.

        >>> sc.parallelize([("a", 1), ("b", 2)]).keys().collect()
        ['a', 'b']
        """
        return self._own("keys", loops.mapped, operator.itemgetter(0))

    def values(self) -> Self:
        """The second item of each row.

        >>> sc.parallelize([("a", 1), ("b", 2)]).values().collect()
        [1, 2]
        """
        return self._own("values", loops.mapped, operator.itemgetter(1))

    def mapValues(self, f: Function) -> Self:
        """Apply `f` to each pair's value. Keys stay in their partitions.

        >>> sc.parallelize([("a", "xy")]).mapValues(len).collect()
        [('a', 2)]
        """
        return self._pipe("mapValues", loops.values_mapped, f, keeps_keys=True)

    def flatMapValues(self, f: Function) -> Self:
        """Pair each key with every item of `f(value)`. Keys stay in their partitions.

        >>> sc.parallelize([("a", "xy")]).flatMapValues(list).collect()
        [('a', 'x'), ('a', 'y')]
        """
        return self._pipe("flatMapValues", loops.values_flattened, f, keeps_keys=True)


def _indexed(task: Task, step: str, index: int, rows: Iterable[Any], fn: Function) -> Iterable[Any]:
    return loops.call(task, step, fn, index, iter(rows))
