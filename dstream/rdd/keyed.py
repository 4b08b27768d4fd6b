"""Steps that shuffle pairs by key: aggregations, which combine before they shuffle, joins and sorts.

Unless they are sorted, keys come out in order of first appearance. A key's values are met in the order of the input.
"""

import bisect
import functools
import itertools
import operator
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from random import Random
from typing import TYPE_CHECKING, Any

from dstream.core import pickles
from dstream.core.settings import whole
from dstream.core.task import Task
from dstream.execution.closures import Frozen
from dstream.rdd import loops, placement
from dstream.rdd.loops import Function, Kind

if TYPE_CHECKING:
    from dstream.rdd.rdd import RDD


_SAMPLES_PER_RANGE = 60
_LEAST_SAMPLES = 200


class ResultIterable:
    """The values of one key. They can be counted, and read any number of times.

    Args:
        data: The values.
    """

    def __init__(self, data: list[Any]) -> None:
        self.data = data

    def __iter__(self) -> Iterator[Any]:
        return iter(self.data)

    def __len__(self) -> int:
        return len(self.data)

    def __repr__(self) -> str:
        return f"ResultIterable({self.data!r})"


def partitions_after(rdd: "RDD", given: int | None) -> int:
    """The number of partitions after a shuffle: as given, as configured, or else as before it."""
    before = rdd.getNumPartitions()
    if given is None:
        return rdd.ctx._parallelism or before
    return whole(given, "numPartitions", min(before, 1))


def combine(
    rdd: "RDD",
    method: str,
    create: Function | None,
    add: Function,
    merge: Function,
    num_partitions: int | None,
    by: Function,
) -> "RDD":
    """Total each key's values in each partition, and merge the totals after a shuffle if one is needed."""
    partial = rdd._pipe(method, loops.combined, add, create, keeps_keys=True)
    if partial.partitioner == (partitions_after(partial, num_partitions), by):
        return partial
    return shuffle(partial, num_partitions, by)._pipe(method, loops.combined, merge, keeps_keys=True)


def group(rdd: "RDD", method: str, num_partitions: int | None, by: Function, loop: Function, finish: Function) -> "RDD":
    """Gather each key's values in a list, and pass those through a row-wise `loop`."""
    shuffled = shuffle(rdd._pipe(method, loops.grouped, keeps_keys=True), num_partitions, by)

    def merge(task: Task, step: str, index: int, rows: Iterable[Any]) -> Iterable[Any]:
        return loop(task, step, index, loops.combined(task, step, index, rows, operator.iadd), finish)

    return shuffled._pipe(method, merge, keeps_keys=True)


def join(method: str, sides: Sequence["RDD"], num_partitions: int | None, emit: Function) -> "RDD":
    """Pair each key with every item of `emit(*its values in each of the sides)`.

    Values are tagged with their side, and the union is grouped. Sides that are partitioned alike are not shuffled.
    """
    count = len(sides)

    def tag(side: int) -> "RDD":
        return sides[side]._own(method, Kind.MAP_VALUES, lambda value: (side, value), keeps_keys=True)

    def by_side(tagged: list[tuple[int, Any]]) -> Iterable[Any]:
        values: list[list[Any]] = [[] for _ in range(count)]
        for side, value in tagged:
            values[side].append(value)
        return emit(*values)

    united = sides[0].ctx.union(map(tag, range(count)))
    return group(united, method, num_partitions, placement.portable_hash, Kind.FLAT_MAP_VALUES, by_side)


def cogrouped(*sides: list[Any]) -> list[tuple[ResultIterable, ...]]:
    """The one value that `cogroup` has for a key."""
    return [tuple(map(ResultIterable, sides))]


def copier(zero: Any) -> Callable[[], Any]:
    """A maker of copies of `zero` as it is now, since users' functions may change the one that they are given."""
    if zero is None or type(zero) in (int, float, str, bytes, bool):
        return lambda: zero
    return functools.partial(pickle.loads, pickles.dumps(zero))


def starter(zero_value: Any, add: Function) -> Function:
    """A `createCombiner` that adds a key's first value to a copy of `zero_value`."""
    zero = copier(zero_value)
    return lambda value: add(zero(), value)


def shuffle(rdd: "RDD", num_partitions: int | None, partition_func: Function) -> "RDD":
    """Partition pairs by key, as part of the step that has made them."""
    dataset = rdd._dataset
    return rdd._wrap(placement.by_key(dataset, dataset.name, partitions_after(rdd, num_partitions), partition_func))


def as_pair(row: Any) -> tuple[Any, Any]:
    """Any two items as a tuple. Anything else fails."""
    key, value = row
    return key, value


def identity(key: Any) -> Any:
    """The default `keyfunc`."""
    return key


def sort_by_key(rdd: "RDD", ascending: bool, num_partitions: int | None, keyfunc: Function) -> "RDD":
    """Sample the keys, cut them into ranges of about equal size, shuffle, and sort each partition stably."""
    num_partitions, [keyfunc] = partitions_after(rdd, num_partitions), Frozen([keyfunc]).thaw()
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
