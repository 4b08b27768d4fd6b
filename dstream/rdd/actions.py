"""Running actions. They compute no more partitions than they need, and no shuffle twice."""

import contextlib
import functools
import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from dstream.core import codes
from dstream.core.ordering import inputs_first
from dstream.execution.dataset import Dataset, Shuffle, current_scope
from dstream.execution.formats import ROWS
from dstream.rdd import loops
from dstream.rdd.loops import Function

if TYPE_CHECKING:
    from dstream.rdd.rdd import RDD


def compute(rdd: "RDD", partitions: Iterable[int] | None) -> list[Any]:
    """Compute some partitions, by default all, and return their rows."""
    if current_scope.get() is not None:  # As in PySpark, the batch's next action starts from these shuffles.
        for shuffle in _last_shuffles(rdd):
            if _is_in_batch(shuffle):
                shuffle.persist()
    return list(itertools.chain.from_iterable(rdd.ctx._collect(rdd._dataset, partitions)))


def best(rdd: "RDD", method: str, choose: Function, num: int, key: Function | None) -> list[Any]:
    """The `num` rows that `choose` prefers: in each partition, and then among those."""
    return choose(num, rdd._whole(method, lambda rows, by: choose(num, rows, key=by), key)._rows(), key=key)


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
        count = int(num_partitions)
        addressed = rdd._pipe("tree", lambda task, step, index, rows, n=count: [(index % n, row) for row in rows])
        rdd = addressed.reduceByKey(merge, count, int).values()
    return rdd._rows()


def exhaust(result: object) -> None:
    """Run a generator to its end."""
    if isinstance(result, Iterable):
        deque(result, maxlen=0)


@contextlib.contextmanager
def shuffled_once(rdd: "RDD") -> Iterator[None]:
    """For an action that takes partitions a few at a time, and would otherwise repeat the shuffles each time.

    A batch's own shuffles stay persisted: the batch computes the other partitions later, and no task of its may
    run twice, or what that task reports would count twice.
    """
    shuffles = [shuffle for shuffle in _last_shuffles(rdd) if shuffle.num_partitions > 1]
    borrowed = [shuffle for shuffle in shuffles if shuffle.held is None and not _is_in_batch(shuffle)]
    try:
        for shuffle in shuffles:
            rdd.ctx.engine.collect(drained(shuffle.persist()))
        yield
    finally:
        for dataset in borrowed:
            dataset.release()


def _last_shuffles(rdd: "RDD") -> list[Dataset]:
    """The shuffles that an action would run last."""
    reached = inputs_first([rdd._pending()[0]], lambda d: () if _is_shuffle(d) or _is_materialized(d) else d.parents)
    return [dataset for dataset in reached if _is_shuffle(dataset) and not _is_materialized(dataset)]


def _is_shuffle(dataset: Dataset) -> bool:
    """A shuffle of one partition into one is a narrow step, known by the partitioner that it brings."""
    if isinstance(dataset, Shuffle):
        return True
    is_single = dataset.num_partitions == len(dataset.parents) == 1
    return is_single and dataset.partitioner not in (None, dataset.parents[0].partitioner)


def _is_in_batch(dataset: Dataset) -> bool:
    return dataset.scope is not None and dataset.scope.open


def _is_materialized(dataset: Dataset) -> bool:
    """Whether every partition is persisted."""
    return dataset.held is not None and len(dataset.held) == dataset.num_partitions


def drained(held: Dataset) -> Dataset:
    """A dataset that computes a persisted one and brings nothing back."""
    return held.map("", lambda task, index, data: [], ROWS)
