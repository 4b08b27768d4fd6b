"""Running actions. They compute no more partitions than they need, and no shuffle twice."""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from dstream.core.ordering import inputs_first
from dstream.core.task import Task
from dstream.execution.dataset import Dataset, Shuffle, current_scope
from dstream.execution.formats import ROWS
from dstream.rdd import loops
from dstream.rdd.loops import Function

if TYPE_CHECKING:
    from dstream.rdd.rdd import RDD

_GROWTH = 4


def compute(rdd: "RDD", partitions: Iterable[int] | None) -> list[Any]:
    """Compute some partitions, by default all, and return their rows."""
    if current_scope.get() is not None:  # As in PySpark, the batch's next action starts from these shuffles.
        for shuffle in _last_shuffles(rdd):
            if _is_in_batch(shuffle):
                shuffle.persist()
    return list(itertools.chain.from_iterable(rdd.ctx._collect(rdd._dataset, partitions)))


def take(rdd: "RDD", num: int) -> list[Any]:
    """Read the first partition, then more and more of them while rows are missing."""
    taken: list[Any] = []
    num_partitions, done = rdd.getNumPartitions(), 0
    if num <= 0:
        return taken
    with shuffled_once(rdd):
        while len(taken) < num and done < num_partitions:
            missing = num - len(taken)
            likely = missing * done // len(taken) + 1 if taken else num_partitions
            end = min(num_partitions, done + max(1, min(likely, done * _GROWTH)))
            heads = rdd._whole("take", lambda rows, count=missing: list(itertools.islice(rows, count)))
            taken += heads._rows(range(done, end))
            done = end
    return taken[:num]


def best(rdd: "RDD", method: str, choose: Function, num: int, key: Function | None) -> list[Any]:
    """The `num` rows that `choose` prefers: in each partition, and then among those."""
    return choose(num, rdd._whole(method, lambda rows, by: choose(num, rows, key=by), key)._rows(), key=key)


def visit(task: Task, step: str, index: int, rows: Iterable[Any], fn: Function) -> list[Any]:
    """Call `fn` on each row, and return no rows."""
    exhaust(loops.mapped(task, step, index, rows, fn))
    return []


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
