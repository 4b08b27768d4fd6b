"""Actions that boil an RDD down to one value: each partition first, then their results in order on the driver."""

import functools
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from dstream.core import codes
from dstream.core.task import Task
from dstream.rdd import loops
from dstream.rdd.loops import Function

if TYPE_CHECKING:
    from dstream.rdd.rdd import RDD


def merged(method: str, merge: Function, totals: list[Any]) -> Any:
    """Merge the partitions' results, of which there must be some."""
    if not totals:
        raise ValueError(f"{method}() of an empty RDD has no answer. Check isEmpty() first, or use fold.")
    return functools.reduce(merge, totals)


def aggregate(rdd: "RDD", method: str, zero: Function, add: Function, merge: Function) -> Any:
    """Fold each partition into `zero()` with `add`, and those results into another with `merge`."""
    return functools.reduce(merge, rdd._pipe(method, loops.folded, add, zero)._rows(), zero())


def extreme(rdd: "RDD", pick: Function, key: Function | None) -> Any:
    """The row that `pick`, which is `min` or `max`, chooses."""

    def best(rows: Iterable[Any], by: Function | None) -> list[Any]:
        found = pick(rows, key=by, default=rows)
        return [] if found is rows else [found]

    return merged(pick.__name__, functools.partial(pick, key=key), rdd._whole(pick.__name__, best, key)._rows())


def tree_merge(rdd: "RDD", merge: Function, depth: int) -> list[Any]:
    """Merge partitions of at most one row, for as long as a round saves the driver more work than it makes."""
    if depth < 1:
        raise codes.INVALID_ARGUMENT(f"depth must be at least 1, not {depth}.")
    num_partitions = float(rdd.getNumPartitions())
    fan_in = max(math.ceil(num_partitions ** (1 / depth)), 2)
    while num_partitions > fan_in + num_partitions / fan_in:
        num_partitions /= fan_in
        rdd = _merge_into(rdd, int(num_partitions), merge)
    return rdd._rows()


def _merge_into(rdd: "RDD", num_partitions: int, merge: Function) -> "RDD":
    def address(task: Task, step: str, index: int, rows: Iterable[Any]) -> list[Any]:
        return [(index % num_partitions, row) for row in rows]

    return rdd._pipe("tree", address).reduceByKey(merge, num_partitions, int).values()
