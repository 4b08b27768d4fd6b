"""Sorts: sample the keys, cut them into ranges of about equal size, shuffle, and sort each partition stably."""

import bisect
import itertools
from collections.abc import Iterable
from random import Random
from typing import TYPE_CHECKING, Any

from dstream.core.task import Task
from dstream.execution.closures import Frozen
from dstream.rdd import keyed, placement
from dstream.rdd.loops import Function, Kind

if TYPE_CHECKING:
    from dstream.rdd.rdd import RDD

_SAMPLES_PER_RANGE = 60
_LEAST_SAMPLES = 200


def identity(key: Any) -> Any:
    """The default `keyfunc`."""
    return key


def sort_by_key(rdd: "RDD", ascending: bool, num_partitions: int | None, keyfunc: Function) -> "RDD":
    """Range-partition the pairs, and sort each partition."""
    num_partitions, [keyfunc] = keyed.partitions_after(rdd, num_partitions), Frozen([keyfunc]).thaw()
    if num_partitions == 1 and rdd.getNumPartitions():
        return sort_partitions(rdd._wrap(placement.coalesced(rdd._dataset, 1)), "sortByKey", ascending, keyfunc)
    size = max(_SAMPLES_PER_RANGE * num_partitions // max(rdd.getNumPartitions(), 1), _LEAST_SAMPLES)

    def sample(task: Task, step: str, index: int, pairs: Iterable[Any], by: Function) -> Iterable[Any]:
        """Some sort keys of a partition, each with the number of rows that it stands for."""
        pairs = list(pairs)
        chosen = Random(index).sample(pairs, min(size, len(pairs)))
        return Kind.MAP(task, step, index, chosen, lambda pair: (by(pair[0]), len(pairs) / len(chosen)))

    if not (samples := sorted(rdd._pipe("sortByKey", sample, keyfunc)._rows(), key=lambda found: found[0])):
        return rdd
    passed = list(itertools.accumulate(weight for _, weight in samples))
    ends = (bisect.bisect_right(passed, passed[-1] * cut / num_partitions) for cut in range(1, num_partitions))
    bounds = [samples[end][0] for end in ends]  # The greatest sort key of each range but the last.

    def place(key: Any) -> int:
        at = bisect.bisect_left(bounds, keyfunc(key))
        return at if ascending else len(bounds) - at

    return sort_partitions(rdd.partitionBy(num_partitions, place), "sortByKey", ascending, keyfunc)


def sort_partitions(rdd: "RDD", method: str, ascending: bool, keyfunc: Function) -> "RDD":
    """Order each partition's pairs by `keyfunc(key)`."""

    def order(pairs: Iterable[Any], by: Function | None) -> list[Any]:
        key = (lambda pair: pair[0]) if by is None else (lambda pair: by(pair[0]))
        return sorted(pairs, key=key, reverse=not ascending)

    return rdd._whole(method, order, None if keyfunc is identity else keyfunc, keeps_keys=True)
