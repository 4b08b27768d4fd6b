"""Steps that rearrange partitions without looking at keys."""

import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from dstream.core import codes
from dstream.core.task import Task
from dstream.execution.dataset import Dataset, Narrow
from dstream.execution.formats import ROWS
from dstream.rdd import placement

if TYPE_CHECKING:
    from dstream.rdd.rdd import RDD


def union_of(rdds: Iterable["RDD"]) -> Dataset | placement.Union:
    """The dataset of a union, or its recipe."""
    recipes = [(rdd, rdd._unbuilt()) for rdd in rdds]
    return placement.united(
        [recipe if isinstance(recipe, placement.Union) else rdd._dataset for rdd, recipe in recipes]
    )


def cartesian(rdd: "RDD", other: "RDD") -> "RDD":
    """A partition for each two partitions, one of each RDD."""
    left, right = rdd._dataset, other._dataset
    across = right.num_partitions

    def reads(index: int) -> list[tuple[int, int]]:
        return [(0, index // across), (1, index % across)]

    return rdd._wrap(
        Narrow("cartesian", left.num_partitions * across, ROWS, [left, right], _product, reads=reads, fans_out=True)
    )


def zipped(rdd: "RDD", other: "RDD") -> "RDD":
    """Pair the rows of corresponding partitions."""
    left, right = rdd._dataset, other._dataset
    if left.num_partitions != right.num_partitions:
        raise codes.PARTITION_MISMATCH(
            f"zip needs RDDs with the same number of partitions, not {left.num_partitions} and {right.num_partitions}."
        )
    return rdd._wrap(Narrow("zip", left.num_partitions, ROWS, [left, right], _zipped))


def size(rows: Iterable[Any]) -> int:
    """How many rows there are, without keeping them."""
    return sum(1 for _ in rows)


def _product(task: Task, index: int, left: Iterable[Any], right: Iterable[Any]) -> Iterator[Any]:
    return itertools.product(left, right)


def _zipped(task: Task, index: int, left: Iterable[Any], right: Iterable[Any]) -> Iterator[Any]:
    missing = object()
    for pair in itertools.zip_longest(left, right, fillvalue=missing):
        if pair[0] is missing or pair[1] is missing:
            raise codes.PARTITION_MISMATCH(
                f"zip needs the same number of rows in each partition, and partition {index} differs.",
                "Give both RDDs keys with zipWithIndex, and join them.",
            )
        yield pair
