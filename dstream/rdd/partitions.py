"""Steps that rearrange partitions without looking at keys."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Self

from dstream.core.errors import JobError
from dstream.core.settings import whole
from dstream.core.task import Task
from dstream.execution.dataset import Dataset, Narrow
from dstream.execution.formats import ROWS
from dstream.rdd import placement
from dstream.rdd.base import RDDBase


class PartitionSteps(RDDBase):
    """Unions, products, zips and changes of the partition count."""

    def union(self, other: RDDBase) -> Self:
        """The rows of this RDD, then those of `other`.

        >>> sc.parallelize([1, 2]).union(sc.parallelize([2])).collect()
        [1, 2, 2]
        """
        return self._wrap(union_of([self, other]))

    def __add__(self, other: RDDBase) -> Self:
        return self.union(other)

    def repartition(self, numPartitions: int) -> Self:
        """Shuffle the rows into `numPartitions` partitions, ten at a time.

        >>> sc.range(60, numSlices=1).repartition(3).glom().map(len).collect()
        [20, 20, 20]
        """
        return self.coalesce(numPartitions, shuffle=True)

    def coalesce(self, numPartitions: int, shuffle: bool = False) -> Self:
        """Join neighbouring partitions until there are at most `numPartitions`. With `shuffle`, `repartition`.

        >>> sc.range(4, numSlices=4).coalesce(2).glom().collect()
        [[0, 1], [2, 3]]
        """
        rearrange = placement.partitioned if shuffle else placement.coalesced
        return self._wrap(rearrange(self._dataset, whole(numPartitions, "numPartitions")))

    def cartesian(self, other: RDDBase) -> Self:
        """Every pair of a row of this RDD and a row of `other`.

        >>> sc.parallelize("ab").cartesian(sc.parallelize([1, 2])).collect()
        [('a', 1), ('a', 2), ('b', 1), ('b', 2)]
        """
        left, right = self._dataset, checked(other)._dataset
        across = right.num_partitions

        def reads(index: int) -> list[tuple[int, int]]:
            return [(0, index // across), (1, index % across)]

        return self._wrap(
            Narrow("cartesian", left.num_partitions * across, ROWS, [left, right], _product, reads=reads, fans_out=True)
        )

    def zip(self, other: RDDBase) -> Self:
        """Pair the rows by position. Both RDDs need as many partitions, and as many rows in each.

        >>> sc.parallelize("ab").zip(sc.range(2)).collect()
        [('a', 0), ('b', 1)]
        """
        left, right = self._dataset, checked(other)._dataset
        if left.num_partitions != right.num_partitions:
            raise JobError(
                f"zip needs RDDs with the same number of partitions, "
                f"not {left.num_partitions} and {right.num_partitions}."
            )
        return self._wrap(Narrow("zip", left.num_partitions, ROWS, [left, right], _zipped))

    def zipWithIndex(self) -> Self:
        """Pair each row with its position. Unless there is one partition, this counts the rows at once.

        >>> sc.parallelize("abc").zipWithIndex().collect()
        [('a', 0), ('b', 1), ('c', 2)]
        """
        sizes = self._summaries("zipWithIndex", size) if self.getNumPartitions() > 1 else []
        starts = [0, *itertools.accumulate(sizes)]
        return self._pipe("zipWithIndex", lambda task, step, index, rows: _numbered(rows, starts[index], 1))

    def zipWithUniqueId(self) -> Self:
        """Pair each row with a number of its own, without counting: partition `i` of `n` gives `i`, `i + n`, ...

        >>> sc.parallelize("abcd", 2).zipWithUniqueId().collect()
        [('a', 0), ('b', 2), ('c', 1), ('d', 3)]
        """
        num_partitions = self.getNumPartitions()
        return self._pipe("zipWithUniqueId", lambda task, step, index, rows: _numbered(rows, index, num_partitions))


def checked(rdd: object) -> RDDBase:
    """Refuse anything but an RDD."""
    if not isinstance(rdd, RDDBase):
        raise TypeError(f"an RDD is needed here, not {type(rdd).__name__}. Make one with sc.parallelize.")
    return rdd


def union_of(rdds: Iterable[RDDBase]) -> Dataset | placement.Union:
    """The dataset of a union, or its recipe."""
    recipes = [(rdd, checked(rdd)._unbuilt()) for rdd in rdds]
    return placement.united(
        [recipe if isinstance(recipe, placement.Union) else rdd._dataset for rdd, recipe in recipes]
    )


def size(rows: Iterable[Any]) -> int:
    """How many rows there are, without keeping them."""
    return sum(1 for _ in rows)


def _product(task: Task, index: int, left: Iterable[Any], right: Iterable[Any]) -> Iterator[Any]:
    return itertools.product(left, right)


def _numbered(rows: Iterable[Any], start: int, step: int) -> Iterator[Any]:
    return zip(rows, itertools.count(start, step))


def _zipped(task: Task, index: int, left: Iterable[Any], right: Iterable[Any]) -> Iterator[Any]:
    missing = object()
    for pair in itertools.zip_longest(left, right, fillvalue=missing):
        if pair[0] is missing or pair[1] is missing:
            raise JobError(
                f"zip needs the same number of rows in each partition, and partition {index} differs.",
                "Give both RDDs keys with zipWithIndex, and join them.",
            )
        yield pair
