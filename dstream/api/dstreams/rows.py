"""The methods of `DStream` that make each batch from that batch alone."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dstream.api.dstreams.base import DStreamBase, Function, Stream, describe, nodes_of
from dstream.api.dstreams.calls import takes_time, transformed
from dstream.core.settings import whole
from dstream.execution.dataset import Dataset
from dstream.execution.unions import bounded
from dstream.graph.batch import Batch
from dstream.graph.nodes import Transform
from dstream.operators.python.nodes import Combined
from dstream.rdd.rdd import RDD


class RowSteps(DStreamBase):
    """Steps over rows of any kind."""

    def map(self, f: Function, preservesPartitioning: bool = False) -> Stream:
        """Replace each row with `f(row)`.

        >>> batches(ssc.queueStream([[1, 2], [3]]).map(lambda n: n * 10))
        [[10, 20], [30]]
        """
        return self._step("map", lambda rdd: rdd.map(f, preservesPartitioning), f)

    def flatMap(self, f: Function, preservesPartitioning: bool = False) -> Stream:
        """Replace each row with all that `f(row)` yields.

        >>> batches(ssc.queueStream([["a b", "c"]]).flatMap(str.split))
        [['a', 'b', 'c']]
        """
        return self._step("flatMap", lambda rdd: rdd.flatMap(f, preservesPartitioning), f)

    def filter(self, f: Function) -> Stream:
        """Keep the rows for which `f(row)` is true.

        >>> batches(ssc.queueStream([[1, 2, 3]]).filter(lambda n: n > 1))
        [[2, 3]]
        """
        keep = bool if f is None else f  # As Python's own `filter` has it.
        return self._step("filter", lambda rdd: rdd.filter(keep), keep)

    def mapPartitions(self, f: Function, preservesPartitioning: bool = False) -> Stream:
        """Replace each partition with `f(iterator)`.

        >>> batches(ssc.queueStream([[1, 2, 3, 4]]).mapPartitions(lambda rows: [sum(rows)]))
        [[3, 7]]
        """
        return self._step("mapPartitions", lambda rdd: rdd.mapPartitions(f, preservesPartitioning), f)

    def mapPartitionsWithIndex(self, f: Function, preservesPartitioning: bool = False) -> Stream:
        """Replace each partition with `f(index, iterator)`.

        >>> batches(ssc.queueStream([[5, 6]]).mapPartitionsWithIndex(lambda index, rows: [(index, *rows)]))
        [[(0, 5), (1, 6)]]
        """
        return self._step("mapPartitionsWithIndex", lambda rdd: rdd.mapPartitionsWithIndex(f, preservesPartitioning), f)

    def glom(self) -> Stream:
        """Replace each partition with one row, the list of its rows.

        >>> batches(ssc.queueStream([[1, 2, 3, 4]]).glom())
        [[[1, 2], [3, 4]]]
        """
        return self._step("glom", lambda rdd: rdd.glom())

    def repartition(self, numPartitions: int) -> Stream:
        """Deal each batch into `numPartitions` partitions.

        >>> batches(ssc.queueStream([[1, 2, 3]]).repartition(1).glom())
        [[[1, 2, 3]]]
        """
        num_partitions = whole(numPartitions, "numPartitions")
        return self._step("repartition", lambda rdd: rdd.repartition(num_partitions))

    def reduce(self, func: Function) -> Stream:
        """Combine each batch's rows into one, with `func(a, b)`. An empty batch stays empty.

        >>> batches(ssc.queueStream([[1, 5, 3], []]).reduce(max))
        [[5], []]
        """
        return self._step("reduce", functools.partial(_reduce, func), func)

    def count(self) -> Stream:
        """Replace each batch with the number of its rows. One with no partitions stays empty, as in PySpark.

        >>> batches(ssc.queueStream([["a", "b"], []]).count())
        [[2], [0]]
        """
        return self._step("count", lambda rdd: _reduce(operator.add, rdd.mapPartitions(count_rows)))

    def countByValue(self) -> Stream:
        """Replace each batch with `(row, times seen)` pairs.

        >>> batches(ssc.queueStream([["a", "b", "a"]]).countByValue())
        [[('a', 2), ('b', 1)]]
        """
        num_partitions = self._num_partitions(None)
        return self._step(
            "countByValue", lambda rdd: rdd.map(lambda row: (row, 1)).reduceByKey(operator.add, num_partitions)
        )

    def union(self, other: Stream) -> Stream:
        """The rows of both streams, which must have the same slide duration.

        >>> batches(ssc.queueStream([[1], [2]]).union(ssc.queueStream([[3]])))
        [[1, 3], [2]]
        """
        return self._combine("union", lambda left, right: left.union(right), other, in_step=True)

    def transform(self, func: Function) -> Stream:
        """Replace each batch with `func(rdd)` or `func(time, rdd)`, which runs on the driver and may call actions.

        >>> batches(ssc.queueStream([[1, 3]]).transform(lambda rdd: rdd.map(lambda n, all=rdd.sum(): n / all)))
        [[0.25, 0.75]]
        """
        label, fingerprint = describe("transform", [func])
        compute = functools.partial(transformed, label, func, takes_time("transform", func, 1), self._sc)
        return self._derive(
            Transform(label, [self._node], compute, self._period_ms, fingerprint=fingerprint, eager=True)
        )

    def transformWith(self, func: Function, other: Stream, keepSerializer: bool = False) -> Stream:
        """Like `transform`, with `func(rdd, otherRdd)` or `func(time, rdd, otherRdd)`, at this stream's times.

        >>> batches(ssc.queueStream([[1, 2]]).transformWith(lambda a, b: a.subtract(b), ssc.queueStream([[2]])))
        [[1]]
        """
        label, fingerprint = describe("transformWith", [func])
        compute = functools.partial(transformed, label, func, takes_time("transformWith", func, 2), self._sc)
        nodes = nodes_of(self._ssc, [self, other], "transformWith", in_step=False)
        return self._derive(Combined(label, nodes, compute, self._period_ms, fingerprint=fingerprint, eager=True))

    def _combine(self, method: str, build: Callable[[Any, Any], Any], other: Stream, in_step: bool = False) -> Stream:
        sc = self._sc

        def compute(batch: Batch, left: Dataset, right: Dataset) -> Dataset:
            return bounded(build(RDD(left, sc), RDD(right, sc))._dataset)

        nodes = nodes_of(self._ssc, [self, other], method, in_step=in_step)
        return self._derive(Combined(method, nodes, compute, self._period_ms))


def count_rows(rows: Iterable[Any]) -> Iterator[int]:
    """A partition of one row: how many there were."""
    yield sum(1 for _ in rows)


def _reduce(func: Function, rdd: Any) -> Any:
    return rdd.map(lambda row: (None, row)).reduceByKey(func, 1).values()
