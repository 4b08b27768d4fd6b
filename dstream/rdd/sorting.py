"""Sorts: sample the keys, cut them into ranges of about equal size, shuffle, and sort each partition stably."""

import bisect
import functools
import itertools
from collections.abc import Iterable, Sequence
from random import Random
from typing import Any, Self

from dstream.core.task import Task
from dstream.execution.closures import Frozen
from dstream.rdd import loops, placement
from dstream.rdd.base import Function
from dstream.rdd.keyed import KeyedSteps
from dstream.rdd.placement import portable_hash

_SAMPLES_PER_RANGE = 60
_LEAST_SAMPLES = 200


def _itself(key: Any) -> Any:
    return key


class Sorting(KeyedSteps):
    """Ordering rows within and across partitions."""

    def sortByKey(self, ascending: bool = True, numPartitions: int | None = None, keyfunc: Function = _itself) -> Self:
        """Order the pairs by `keyfunc(key)`. For more than one partition, this reads the RDD at once to sample it.

        >>> sc.parallelize([("b", 1), ("A", 2), ("C", 3)]).sortByKey(keyfunc=str.lower).keys().collect()
        ['A', 'b', 'C']
        """
        num_partitions, [keyfunc] = self._num_partitions(numPartitions), Frozen([keyfunc]).thaw()
        if num_partitions == 1 and self.getNumPartitions():
            return self._wrap(placement.coalesced(self._dataset, 1))._sorted("sortByKey", ascending, keyfunc)
        if not (samples := self._key_samples(num_partitions, keyfunc)):
            return self
        place = functools.partial(_range_of, _bounds(samples, num_partitions), ascending, keyfunc)
        return self.partitionBy(num_partitions, place)._sorted("sortByKey", ascending, keyfunc)

    def sortBy(self, keyfunc: Function, ascending: bool = True, numPartitions: int | None = None) -> Self:
        """Order the rows by `keyfunc(row)`.

        >>> sc.parallelize([2, 3, 1]).sortBy(lambda x: x, ascending=False).collect()
        [3, 2, 1]
        """
        return self._pipe("sortBy", loops.keyed, keyfunc).sortByKey(ascending, numPartitions).values()

    def repartitionAndSortWithinPartitions(
        self,
        numPartitions: int | None = None,
        partitionFunc: Function = portable_hash,
        ascending: bool = True,
        keyfunc: Function = _itself,
    ) -> Self:
        """`partitionBy`, then order each partition by `keyfunc(key)`.

        >>> pairs = sc.parallelize([(3, "c"), (2, "b"), (1, "a")])
        >>> pairs.repartitionAndSortWithinPartitions(2, lambda key: key).keys().glom().collect()
        [[2], [1, 3]]
        """
        placed = self.partitionBy(numPartitions, partitionFunc)
        return placed._sorted("repartitionAndSortWithinPartitions", ascending, keyfunc)

    def _sorted(self, method: str, ascending: bool, keyfunc: Function) -> Self:
        def order(pairs: Iterable[Any], by: Function | None) -> list[Any]:
            key = (lambda pair: pair[0]) if by is None else (lambda pair: by(pair[0]))
            return sorted(pairs, key=key, reverse=not ascending)

        return self._whole(method, order, None if keyfunc is _itself else keyfunc, keeps_keys=True)

    def _key_samples(self, num_partitions: int, keyfunc: Function) -> list[tuple[Any, float]]:
        """Some sort keys of each partition, each with the number of rows that it stands for."""
        size = max(_SAMPLES_PER_RANGE * num_partitions // max(self.getNumPartitions(), 1), _LEAST_SAMPLES)

        def loop(task: Task, step: str, index: int, pairs: Iterable[Any], by: Function) -> Iterable[Any]:
            pairs = list(pairs)
            chosen = Random(index).sample(pairs, min(size, len(pairs)))
            return loops.mapped(task, step, index, chosen, lambda pair: (by(pair[0]), len(pairs) / len(chosen)))

        return self._pipe("sortByKey", loop, keyfunc)._rows()


def _bounds(samples: list[tuple[Any, float]], num_partitions: int) -> list[Any]:
    """The greatest sort key of each range but the last."""
    samples.sort(key=lambda sample: sample[0])
    passed = list(itertools.accumulate(weight for _, weight in samples))
    return [
        samples[bisect.bisect_right(passed, passed[-1] * cut / num_partitions)][0] for cut in range(1, num_partitions)
    ]


def _range_of(bounds: Sequence[Any], ascending: bool, keyfunc: Function, key: Any) -> int:
    place = bisect.bisect_left(bounds, keyfunc(key))
    return place if ascending else len(bounds) - place
