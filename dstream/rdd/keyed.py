"""Steps that bring the pairs of each key together. All but `partitionBy` combine before they shuffle.

Keys come out in order of first appearance, and a key's values are met in the order of the input.
"""

import functools
import operator
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from dstream.core import pickles
from dstream.core.settings import whole
from dstream.core.task import Task
from dstream.rdd import loops, placement
from dstream.rdd.base import Function
from dstream.rdd.placement import portable_hash
from dstream.rdd.rows import RowSteps


class ResultIterable:
    """The values of one key. They can be counted, and read any number of times."""

    def __init__(self, data: list[Any]) -> None:
        self.data = data

    def __iter__(self) -> Iterator[Any]:
        return iter(self.data)

    def __len__(self) -> int:
        return len(self.data)

    def __repr__(self) -> str:
        return f"ResultIterable({self.data!r})"


class KeyedSteps(RowSteps):
    """Shuffles by key."""

    def partitionBy(self, numPartitions: int | None, partitionFunc: Function = portable_hash) -> Self:
        """Move each pair to partition `partitionFunc(key) % numPartitions`; by default, by our own hash of the key.

        >>> sc.parallelize([(1, "a"), (2, "b"), (3, "c")]).partitionBy(2, lambda key: key).glom().collect()
        [[(2, 'b')], [(1, 'a'), (3, 'c')]]
        """
        num_partitions = self._num_partitions(numPartitions)
        if self.partitioner == (num_partitions, partitionFunc):
            return self
        pairs = self._own("partitionBy", loops.mapped, _as_pair)
        return self._wrap(placement.by_key(pairs._dataset, "partitionBy", num_partitions, partitionFunc))

    def combineByKey(
        self,
        createCombiner: Function,
        mergeValue: Function,
        mergeCombiners: Function,
        numPartitions: int | None = None,
        partitionFunc: Function = portable_hash,
    ) -> Self:
        """Give each key a total: started from a value, grown by more values, and merged across partitions.

        >>> pairs = sc.parallelize([("a", 1), ("a", 2), ("a", 3)])
        >>> pairs.combineByKey(str, lambda text, n: text + str(n), str.__add__).collect()
        [('a', '123')]
        """
        return self._combine("combineByKey", createCombiner, mergeValue, mergeCombiners, numPartitions, partitionFunc)

    def reduceByKey(
        self, func: Function, numPartitions: int | None = None, partitionFunc: Function = portable_hash
    ) -> Self:
        """Merge each key's values with `func`, which must be associative.

        >>> sc.parallelize([("a", 1), ("a", 2)]).reduceByKey(lambda a, b: a + b).collect()
        [('a', 3)]
        """
        return self._combine("reduceByKey", None, func, func, numPartitions, partitionFunc)

    def aggregateByKey(
        self,
        zeroValue: Any,
        seqFunc: Function,
        combFunc: Function,
        numPartitions: int | None = None,
        partitionFunc: Function = portable_hash,
    ) -> Self:
        """Fold each key's values into a copy of `zeroValue` with `seqFunc`, and merge partitions with `combFunc`.

        >>> sc.parallelize([("a", "xy"), ("a", "z")]).aggregateByKey(0, lambda n, s: n + len(s), int.__add__).collect()
        [('a', 3)]
        """
        start = _starter(copier(zeroValue), seqFunc)
        return self._combine("aggregateByKey", start, seqFunc, combFunc, numPartitions, partitionFunc)

    def foldByKey(
        self, zeroValue: Any, func: Function, numPartitions: int | None = None, partitionFunc: Function = portable_hash
    ) -> Self:
        """`aggregateByKey` with one function for both jobs.

        >>> sc.parallelize([("a", 2), ("a", 3)]).foldByKey(1, lambda a, b: a * b).collect()
        [('a', 6)]
        """
        return self._combine("foldByKey", _starter(copier(zeroValue), func), func, func, numPartitions, partitionFunc)

    def groupByKey(self, numPartitions: int | None = None, partitionFunc: Function = portable_hash) -> Self:
        """Gather each key's values.

        >>> sc.parallelize([("a", 1), ("a", 2)]).groupByKey().mapValues(list).collect()
        [('a', [1, 2])]
        """
        return self._group("groupByKey", numPartitions, partitionFunc, loops.values_mapped, ResultIterable)

    def groupBy(self, f: Function, numPartitions: int | None = None, partitionFunc: Function = portable_hash) -> Self:
        """Gather the rows that have the same `f(row)`.

        >>> sorted(sc.range(5).groupBy(lambda x: x % 2).mapValues(list).collect())
        [(0, [0, 2, 4]), (1, [1, 3])]
        """
        return self._pipe("groupBy", loops.keyed, f).groupByKey(numPartitions, partitionFunc)

    def distinct(self, numPartitions: int | None = None) -> Self:
        """One of each set of equal rows.

        >>> sorted(sc.parallelize([1, 2, 1]).distinct().collect())
        [1, 2]
        """
        pairs = self._whole("distinct", lambda rows: list(dict.fromkeys(rows).items()))
        shuffled = pairs._shuffle(numPartitions, portable_hash)
        return shuffled._whole("distinct", lambda rows: list(dict(rows)))

    def _num_partitions(self, given: int | None) -> int:
        """The number of partitions after a shuffle: as given, as configured, or else as before it."""
        before = self.getNumPartitions()
        if given is None:
            return self.ctx._parallelism or before
        return whole(given, "numPartitions", min(before, 1))

    def _shuffle(self, num_partitions: int | None, partition_func: Function) -> Self:
        dataset = self._dataset
        return self._wrap(placement.by_key(dataset, dataset.name, self._num_partitions(num_partitions), partition_func))

    def _combine(
        self,
        method: str,
        create: Function | None,
        add: Function,
        merge: Function,
        num_partitions: int | None,
        by: Function,
    ) -> Self:
        partial = self._pipe(method, loops.combined, add, create, keeps_keys=True)
        if partial.partitioner == (partial._num_partitions(num_partitions), by):
            return partial
        return partial._shuffle(num_partitions, by)._pipe(method, loops.combined, merge, keeps_keys=True)

    def _group(self, method: str, num_partitions: int | None, by: Function, loop: Function, finish: Function) -> Self:
        """Gather each key's values in a list, and pass those through a row-wise `loop`."""
        shuffled = self._pipe(method, loops.grouped, keeps_keys=True)._shuffle(num_partitions, by)

        def merge(task: Task, step: str, index: int, rows: Iterable[Any]) -> Iterable[Any]:
            return loop(task, step, index, loops.combined(task, step, index, rows, operator.iadd), finish)

        return shuffled._pipe(method, merge, keeps_keys=True)


def copier(zero: Any) -> Callable[[], Any]:
    """A maker of copies of `zero` as it is now, since users' functions may change the one that they are given."""
    if zero is None or type(zero) in (int, float, str, bytes, bool):
        return lambda: zero
    return functools.partial(pickle.loads, pickles.dumps(zero))


def _starter(zero: Callable[[], Any], add: Function) -> Function:
    return lambda value: add(zero(), value)


def _as_pair(row: Any) -> tuple[Any, Any]:
    key, value = row
    return key, value
