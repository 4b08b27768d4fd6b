"""`DStream`: PySpark's interface to a stream of Python rows.

A built-in step is a function from RDDs to an RDD that runs no action, so neighbouring steps fuse into one task.
"""

import functools
import operator
import os
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from dstream.connectors.text_batches import TextBatchSink
from dstream.core import codes
from dstream.core.durations import Duration, format_us, to_ms, to_us
from dstream.core.settings import whole
from dstream.core.storage import Location
from dstream.execution.dataset import Dataset, from_partitions
from dstream.execution.formats import TABLES
from dstream.execution.functions import given
from dstream.execution.unions import bounded
from dstream.expr.schemas import SchemaLike, format_schema, parse_schema
from dstream.graph.batch import Batch
from dstream.graph.nodes import Node, Transform
from dstream.graph.sink import Callback, SinkNode
from dstream.graph.window import WindowNode
from dstream.operators.python.nodes import (
    Combined,
    KeyedState,
    WindowTotals,
    call,
    describe,
    lend,
    takes_time,
    transformed,
)
from dstream.operators.python.state import MapWithState, PythonState, ReduceWindow, UpdateByKey
from dstream.operators.python.tabulate import tabulate
from dstream.rdd.conf import StorageLevel
from dstream.rdd.keyed import ResultIterable
from dstream.rdd.loops import Function, Kind, size
from dstream.rdd.placement import portable_hash
from dstream.rdd.rdd import RDD, unfinished
from dstream.ui.notebook.context import stream_html

if TYPE_CHECKING:
    from dstream.api.context import StreamingContext
    from dstream.api.table import TableStream

T_co = TypeVar("T_co", covariant=True)

_RULE = "-" * 43
_INVERSE_FROM_SLIDES = 5
"""A window shorter than this is reduced afresh, as in PySpark. It shows: only the inverse leaves spent keys behind."""


class DStream(Generic[T_co]):
    """A stream of Python rows, with an RDD for each batch. It is computed only if an output reads it.

    A stream never changes: each transformation returns a new one. Methods that work by key need rows that are
    `(key, value)` pairs, and their `numPartitions` defaults to the job's `partitions`, or else to `defaultParallelism`.
    A duration is in seconds, or text such as `"5 minutes"`. Those of a window must be multiples of the stream's own
    slide duration, which is also what a `slideDuration` of `None` means.

    >>> from dstream.testing import batches, queue
    >>> batches(queue(["to be", "to do"], ["be"]).flatMap(str.split).countByValue())
    [[('be', 1), ('do', 1), ('to', 2)], [('be', 1)]]
    """

    def __init__(self, ssc: "StreamingContext", node: Node) -> None:
        assert node.period_ms is not None
        self._ssc, self._sc, self._node, self._period_ms = ssc, ssc._sc, node, node.period_ms
        self.is_cached = self.is_checkpointed = False
        ssc._recent.watch(node)

    def context(self) -> "StreamingContext":
        """The context that the stream belongs to."""
        return self._ssc

    def named(self, name: str) -> Self:
        """Name the latest step that saves something, so that its state stays its own however the job is edited.

        Args:
            name: Up to 100 letters, digits, spaces and `_ - . : @`.
        """
        self._node.give_name(name)
        return self

    def __repr__(self) -> str:
        return f"<DStream: {self._node.label}>"

    def _repr_html_(self) -> str:
        return stream_html(self._ssc._job, self._node, f"DStream, every {format_us(self._period_ms * 1000)}")

    # Transformations of each batch

    def map(self, f: Function, preservesPartitioning: bool = False) -> "DStream[Any]":
        """Replace each row with `f(row)`.

        Args:
            f: Takes a row and returns the new row.
            preservesPartitioning: Whether `f` leaves every key as it is, which can save a later shuffle.
        """
        return self._step("map", lambda rdd: rdd.map(f, preservesPartitioning), f)

    def flatMap(self, f: Function, preservesPartitioning: bool = False) -> "DStream[Any]":
        """Replace each row with all that `f(row)` yields.

        Args:
            f: Takes a row and returns an iterable of rows.
            preservesPartitioning: Whether `f` leaves every key as it is, which can save a later shuffle.
        """
        return self._step("flatMap", lambda rdd: rdd.flatMap(f, preservesPartitioning), f)

    def filter(self, f: Function) -> "DStream[Any]":
        """Keep the rows for which `f(row)` is true.

        Args:
            f: Takes a row and returns whether to keep it.
        """
        keep = bool if f is None else f  # As Python's own `filter` has it.
        return self._step("filter", lambda rdd: rdd.filter(keep), keep)

    def mapPartitions(self, f: Function, preservesPartitioning: bool = False) -> "DStream[Any]":
        """Replace each partition with the rows that `f` makes of it.

        Args:
            f: Takes an iterator over a partition's rows and returns an iterable of rows.
            preservesPartitioning: Whether `f` leaves every key as it is, which can save a later shuffle.
        """
        return self._step("mapPartitions", lambda rdd: rdd.mapPartitions(f, preservesPartitioning), f)

    def mapPartitionsWithIndex(self, f: Function, preservesPartitioning: bool = False) -> "DStream[Any]":
        """Like `mapPartitions`, and `f` is also given the partition's index.

        Args:
            f: Takes a partition's index and an iterator over its rows, and returns an iterable of rows.
            preservesPartitioning: Whether `f` leaves every key as it is, which can save a later shuffle.
        """
        return self._step("mapPartitionsWithIndex", lambda rdd: rdd.mapPartitionsWithIndex(f, preservesPartitioning), f)

    def glom(self) -> "DStream[Any]":
        """Replace each partition with one row, the list of its rows."""
        return self._step("glom", lambda rdd: rdd.glom())

    def repartition(self, numPartitions: int) -> "DStream[Any]":
        """Shuffle each batch's rows round-robin into new partitions.

        Args:
            numPartitions: How many partitions the result has.
        """
        num_partitions = whole(numPartitions, "numPartitions")
        return self._step("repartition", lambda rdd: rdd.repartition(num_partitions))

    def reduce(self, func: Function) -> "DStream[Any]":
        """Merge each batch's rows into one. An empty batch stays empty.

        Args:
            func: Merges two rows into one. It must be associative.
        """
        name = _at_caller("reduce")
        return self._step("reduce", lambda rdd: rdd._own(name, Kind.MAP, _keyless).reduceByKey(func, 1).values(), func)

    def count(self) -> "DStream[Any]":
        """Replace each batch with the number of its rows. One with no partitions stays empty, as in PySpark."""
        name = _at_caller("count")

        def count(rdd: RDD) -> RDD:
            return rdd._whole(name, lambda rows: [(None, size(rows))]).reduceByKey(operator.add, 1).values()

        return self._step("count", count)

    def countByValue(self) -> "DStream[Any]":
        """Replace each batch with `(row, times seen)` pairs."""
        name, num_partitions = _at_caller("countByValue"), self._num_partitions(None)

        def count(rdd: RDD) -> RDD:
            return rdd._own(name, Kind.MAP, lambda row: (row, 1)).reduceByKey(operator.add, num_partitions)

        return self._step("countByValue", count)

    def union(self, other: "DStream[Any]") -> "DStream[Any]":
        """The rows of both streams.

        Args:
            other: Another stream of the same context, with the same slide duration.
        """
        return self._combine("union", lambda left, right: left.union(right), other, in_step=True)

    def transform(self, func: Function) -> "DStream[Any]":
        """Replace each batch with an RDD that `func` makes of it. `func` runs on the driver, and may call actions.

        Args:
            func: Takes `(rdd)` or `(time, rdd)` and returns an RDD.

        >>> from dstream.testing import batches, queue
        >>> batches(queue([1, 3]).transform(lambda rdd: rdd.map(lambda n, total=rdd.sum(): n / total)))
        [[0.25, 0.75]]
        """
        label, fingerprint = describe("transform", [func])
        compute = functools.partial(transformed, label, func, takes_time("transform", func, 1), self._sc)
        node = Transform(label, [self._node], compute, self._period_ms, fingerprint=fingerprint, eager=True)
        return self._derive(node)

    def transformWith(self, func: Function, other: "DStream[Any]", keepSerializer: bool = False) -> "DStream[Any]":
        """Like `transform`, with the batches of two streams, at this stream's times.

        Args:
            func: Takes `(rdd, otherRdd)` or `(time, rdd, otherRdd)` and returns an RDD.
            other: Another stream of the same context.
            keepSerializer: Ignored.
        """
        label, fingerprint = describe("transformWith", [func])
        compute = functools.partial(transformed, label, func, takes_time("transformWith", func, 2), self._sc)
        nodes = nodes_of(self._ssc, [self, other], "transformWith", in_step=False)
        return self._derive(Combined(label, nodes, compute, self._period_ms, fingerprint=fingerprint, eager=True))

    # Aggregations and joins by key, within a batch

    def mapValues(self, f: Function) -> "DStream[Any]":
        """Replace each value with `f(value)`.

        Args:
            f: Takes a value and returns the new value.
        """
        return self._step("mapValues", lambda rdd: rdd.mapValues(f), f)

    def flatMapValues(self, f: Function) -> "DStream[Any]":
        """Make a pair for each item of `f(value)`.

        Args:
            f: Takes a value and returns an iterable of values.
        """
        return self._step("flatMapValues", lambda rdd: rdd.flatMapValues(f), f)

    def reduceByKey(self, func: Function, numPartitions: int | None = None) -> "DStream[Any]":
        """Merge each key's values in a batch into one.

        Args:
            func: Merges two values into one. It must be associative.
            numPartitions: How many partitions the result has.
        """
        num_partitions = self._num_partitions(numPartitions)
        return self._step("reduceByKey", lambda rdd: rdd.reduceByKey(func, num_partitions), func)

    def combineByKey(
        self, createCombiner: Function, mergeValue: Function, mergeCombiners: Function, numPartitions: int | None = None
    ) -> "DStream[Any]":
        """Combine each key's values into something of another type.

        Args:
            createCombiner: Makes a total from a key's first value in a partition.
            mergeValue: Takes a total and a value, and returns the new total.
            mergeCombiners: Merges two totals into one.
            numPartitions: How many partitions the result has.
        """
        functions, num_partitions = (createCombiner, mergeValue, mergeCombiners), self._num_partitions(numPartitions)
        return self._step("combineByKey", lambda rdd: rdd.combineByKey(*functions, num_partitions), *functions)

    def groupByKey(self, numPartitions: int | None = None) -> "DStream[Any]":
        """Pair each key with an iterable of its values.

        Args:
            numPartitions: How many partitions the result has.
        """
        num_partitions = self._num_partitions(numPartitions)
        return self._step("groupByKey", lambda rdd: rdd.groupByKey(num_partitions))

    def partitionBy(self, numPartitions: int, partitionFunc: Function = portable_hash) -> "DStream[Any]":
        """Shuffle the pairs so that those with equal keys are in one partition.

        Args:
            numPartitions: How many partitions the result has.
            partitionFunc: Returns a whole number for a key. That number modulo `numPartitions` is the key's partition.
        """
        num_partitions = self._num_partitions(numPartitions)
        return self._step("partitionBy", lambda rdd: rdd.partitionBy(num_partitions, partitionFunc), partitionFunc)

    def cogroup(self, other: "DStream[Any]", numPartitions: int | None = None) -> "DStream[Any]":
        """Pair each key with two iterables: its values in this stream, and those in the other.

        Args:
            other: Another stream of the same context.
            numPartitions: How many partitions the result has.
        """
        return self._by_key("cogroup", other, numPartitions)

    def join(self, other: "DStream[Any]", numPartitions: int | None = None) -> "DStream[Any]":
        """Make `(key, (value, otherValue))` for each two pairs of a batch that have the same key.

        Args:
            other: Another stream of the same context.
            numPartitions: How many partitions the result has.
        """
        return self._by_key("join", other, numPartitions)

    def leftOuterJoin(self, other: "DStream[Any]", numPartitions: int | None = None) -> "DStream[Any]":
        """Like `join`, and this stream's pairs that match nothing get `None`.

        Args:
            other: Another stream of the same context.
            numPartitions: How many partitions the result has.
        """
        return self._by_key("leftOuterJoin", other, numPartitions)

    def rightOuterJoin(self, other: "DStream[Any]", numPartitions: int | None = None) -> "DStream[Any]":
        """Like `join`, and the other stream's pairs that match nothing get `None`.

        Args:
            other: Another stream of the same context.
            numPartitions: How many partitions the result has.
        """
        return self._by_key("rightOuterJoin", other, numPartitions)

    def fullOuterJoin(self, other: "DStream[Any]", numPartitions: int | None = None) -> "DStream[Any]":
        """Like `join`, and either stream's pairs that match nothing get `None`.

        Args:
            other: Another stream of the same context.
            numPartitions: How many partitions the result has.
        """
        return self._by_key("fullOuterJoin", other, numPartitions)

    # Windows

    def window(self, windowDuration: Duration, slideDuration: Duration | None = None) -> "DStream[Any]":
        """Every `slideDuration`, the rows of the last `windowDuration`.

        Args:
            windowDuration: The window's length.
            slideDuration: How often there is a result.

        >>> from dstream.testing import batches, queue
        >>> batches(queue([1], [2], [3]).window(2))
        [[1], [1, 2], [2, 3]]
        """
        return self._derive(WindowNode(self._node, *self._spans_ms(windowDuration, slideDuration)))

    def reduceByKeyAndWindow(
        self,
        func: Function,
        invFunc: Function | None,
        windowDuration: Duration,
        slideDuration: Duration | None = None,
        numPartitions: int | None = None,
        filterFunc: Function | None = None,
    ) -> "DStream[Any]":
        """Merge each key's values in the window into one.

        With `invFunc`, a slide costs only what enters and leaves the window, and a key stays until `filterFunc` drops
        it. Without `invFunc`, `filterFunc` is ignored, as in PySpark.

        Args:
            func: Merges two values into one. It must be associative.
            invFunc: Takes a total and what leaves the window, and returns the new total; or `None`.
            windowDuration: The window's length.
            slideDuration: How often there is a result.
            numPartitions: How many partitions the result has.
            filterFunc: Takes `(key, total)` and returns whether to keep the key.

        >>> from dstream.testing import batches, queue
        >>> pairs = queue([("a", 1)], [("a", 2)], [("a", 4)])
        >>> batches(pairs.reduceByKeyAndWindow(lambda a, b: a + b, lambda a, b: a - b, 2))
        [[('a', 1)], [('a', 3)], [('a', 6)]]
        """
        length_ms, slide_ms = self._spans_ms(windowDuration, slideDuration)
        reduced, num_partitions = self.reduceByKey(func, numPartitions), self._num_partitions(numPartitions)
        if invFunc and length_ms >= _INVERSE_FROM_SLIDES * slide_ms:
            label, fingerprint = describe("reduceByKeyAndWindow", [func, invFunc, *filter(None, [filterFunc])])
            deltas = WindowNode(reduced._node, length_ms, slide_ms, deltas=True)
            totals = ReduceWindow(f"totals-{deltas.default_name}", label, num_partitions)
            return self._derive(WindowTotals(deltas, totals, [func, invFunc, filterFunc], fingerprint))
        afresh = reduced.window(windowDuration, slideDuration).reduceByKey(func, num_partitions)
        return afresh.filter(filterFunc) if invFunc and filterFunc else afresh

    def reduceByWindow(
        self,
        reduceFunc: Function,
        invReduceFunc: Function | None,
        windowDuration: Duration,
        slideDuration: Duration | None,
    ) -> "DStream[Any]":
        """Combine all the rows in the window into one.

        Args:
            reduceFunc: Merges two rows into one. It must be associative.
            invReduceFunc: Takes a total and what leaves the window, and returns the new total; or `None`.
            windowDuration: The window's length.
            slideDuration: How often there is a result.
        """
        keyed = self._builtin("reduceByWindow", Kind.MAP, _keyless)
        totals = keyed.reduceByKeyAndWindow(reduceFunc, invReduceFunc, windowDuration, slideDuration, 1)
        return totals._step("values", lambda rdd: rdd.values())

    def countByWindow(self, windowDuration: Duration, slideDuration: Duration | None) -> "DStream[Any]":
        """The number of rows in the window.

        Args:
            windowDuration: The window's length.
            slideDuration: How often there is a result.
        """
        name = _at_caller("countByWindow")
        counts = self._step("countByWindow", lambda rdd: rdd._whole(name, lambda rows: filter(None, [size(rows)])))
        return counts.reduceByWindow(operator.add, operator.sub, windowDuration, slideDuration)

    def countByValueAndWindow(
        self, windowDuration: Duration, slideDuration: Duration | None, numPartitions: int | None = None
    ) -> "DStream[Any]":
        """`(row, times seen)` for each distinct row in the window.

        Args:
            windowDuration: The window's length.
            slideDuration: How often there is a result.
            numPartitions: How many partitions the result has.
        """
        ones = self._builtin("countByValueAndWindow", Kind.MAP, lambda row: (row, 1))
        return ones.reduceByKeyAndWindow(
            operator.add, operator.sub, windowDuration, slideDuration, numPartitions, operator.itemgetter(1)
        )

    def groupByKeyAndWindow(
        self, windowDuration: Duration, slideDuration: Duration | None, numPartitions: int | None = None
    ) -> "DStream[Any]":
        """Pair each key with an iterable of its values in the window, oldest first.

        Args:
            windowDuration: The window's length.
            slideDuration: How often there is a result.
            numPartitions: How many partitions the result has.
        """
        lists = self._builtin("groupByKeyAndWindow", Kind.MAP_VALUES, lambda value: [value])
        grouped = lists.reduceByKeyAndWindow(operator.iadd, _drop_oldest, windowDuration, slideDuration, numPartitions)
        return grouped.mapValues(ResultIterable)

    # State by key

    def updateStateByKey(
        self, updateFunc: Function, numPartitions: int | None = None, initialRDD: Any = None
    ) -> "DStream[Any]":
        """Keep a state for each key. At every batch, update every key's state, and emit `(key, state)`.

        Args:
            updateFunc: Takes `(values, state)` and returns the state. `None` stands for a new or a forgotten key.
            numPartitions: How many partitions the result has.
            initialRDD: An RDD or a list of `(key, state)` to start from, unless the checkpoint has state for this step.

        >>> from dstream.testing import batches, queue
        >>> pairs = queue([("a", 1)], [("b", 2)], [("a", 3)])
        >>> batches(pairs.updateStateByKey(lambda values, total: sum(values) + (total or 0)))
        [[('a', 1)], [('a', 1), ('b', 2)], [('a', 4), ('b', 2)]]
        """
        label, fingerprint = describe("updateStateByKey", [updateFunc])
        operator = UpdateByKey("updateStateByKey", label, self._num_partitions(numPartitions))
        return self._keep(operator, updateFunc, fingerprint, initialRDD)

    def mapWithState(
        self, fn: Function, ttl: Duration | None = None, numPartitions: int | None = None, initialRDD: Any = None
    ) -> "DStream[Any]":
        """Keep a state for each key. At every batch, emit an output for each key in it. Other keys cost nothing.

        Args:
            fn: Takes `(key, values, state)` and returns `(output, state)`. A state of `None` forgets the key.
            ttl: How long a key is kept without input. The default is for ever.
            numPartitions: How many partitions the result has.
            initialRDD: An RDD or a list of `(key, state)` to start from, unless the checkpoint has state for this step.

        >>> from dstream.testing import batches, queue
        >>> def total(key, values, state):
        ...     state = sum(values) + (state or 0)
        ...     return (key, state), state
        >>> batches(queue([("a", 1)], [("b", 2)], [("a", 3)]).mapWithState(total))
        [[('a', 1)], [('b', 2)], [('a', 4)]]
        """
        label, fingerprint = describe("mapWithState", [fn])
        ttl_us = None if ttl is None else to_us(ttl, "ttl")
        operator = MapWithState(label, self._num_partitions(numPartitions), ttl_us)
        return self._keep(operator, fn, given(fingerprint, ttl=ttl_us), initialRDD)

    # Outputs

    def foreachRDD(self, func: Function) -> None:
        """Call `func` on the driver at each batch, before its commit.

        After a failure it may see a batch again, with the same time and input.

        Args:
            func: Takes `(rdd)` or `(time, rdd)`.
        """
        label, _ = describe("foreachRDD", [func])
        self._call_back(label, func, takes_time("foreachRDD", func, 1))

    def pprint(self, num: int = 10) -> None:
        """Print each batch's time and its first `num` rows.

        Args:
            num: The most rows to print.
        """
        self._call_back("pprint", functools.partial(_print_batch, whole(num, "num", 0)), timed=True)

    def saveAsTextFiles(
        self,
        prefix: Location,
        suffix: str | None = None,
        *,
        ifExists: str = "fail",
        storageOptions: Mapping[str, Any] | None = None,
    ) -> None:
        """Write each batch, exactly once and a row to a line, in a folder named `prefix-TIME_IN_MS[.suffix]`.

        Args:
            prefix: The start of each folder's path or URL.
            suffix: The end of each folder's name.
            ifExists: `"fail"` refuses a place that holds another job's output, and `"append"` adds to it.
            storageOptions: Options for the fsspec file system, such as credentials.
        """
        sink = TextBatchSink(prefix, suffix, storageOptions, ifExists)
        self._ssc._job.add_output(SinkNode("saveAsTextFiles", self._node, sink))

    def toTable(self, schema: SchemaLike) -> "TableStream":
        """A table stream of these rows: tuples, dicts, named tuples, dataclasses, or the values of a single column.

        A row that does not fit the schema is rejected as malformed; no value is cast to make it fit.

        Args:
            schema: The columns, such as `"word varchar, n bigint"`.

        >>> from dstream.testing import queue, rows
        >>> rows(queue([("a", 1), {"word": "b", "n": 2}]).toTable("word varchar, n bigint"))
        [{'word': 'a', 'n': 1}, {'word': 'b', 'n': 2}]
        """
        columns = parse_schema(schema)
        label, convert = f"toTable({format_schema(columns)})", functools.partial(tabulate, columns)

        def compute(batch: Batch, dataset: Dataset | None) -> Dataset:
            if dataset is None or not dataset.num_partitions:
                return from_partitions("toTable", TABLES, [columns.empty_table()])
            return dataset.map("toTable", convert, TABLES)

        return self._ssc._table(Transform(label, [self._node], compute), columns)

    # Caching

    def cache(self) -> Self:
        """Changes nothing: each batch is computed once anyway."""
        return self.persist(StorageLevel.MEMORY_ONLY)

    def persist(self, storageLevel: StorageLevel) -> Self:
        """Changes nothing, like `cache`.

        Args:
            storageLevel: Ignored.
        """
        if not isinstance(storageLevel, StorageLevel):
            raise TypeError(f"persist takes a StorageLevel, not {storageLevel!r}.")
        self.is_cached = True
        return self

    def checkpoint(self, interval: Duration) -> Self:
        """Changes nothing: state is saved at every batch, and has no lineage to cut.

        Args:
            interval: Ignored.
        """
        to_ms(interval, "interval")
        self.is_checkpointed = True
        return self

    def slice(self, begin: datetime | float, end: datetime | float) -> list[RDD]:
        """The RDDs of the batches between two times, among those that `ssc.remember` has kept since the start.

        Args:
            begin: The first time: a datetime, or seconds since the epoch. It stands for the batch at or before it.
            end: The last time, which is included.
        """
        recent = self._ssc._recent
        if recent.span_ms is None:
            raise codes.INVALID_STATE(
                "slice needs batches that are remembered.", "Call ssc.remember(duration) before the start."
            )
        first_ms, last_ms = (round((t.timestamp() if isinstance(t, datetime) else t) * 1000) for t in (begin, end))
        return [
            lend(dataset, self._sc)
            for time_ms, dataset in recent.batches(self._node)
            if first_ms - self._period_ms < time_ms <= last_ms
        ]

    # What the methods above build on

    def _derive(self, node: Node) -> "DStream[Any]":
        return DStream(self._ssc, node)

    def _step(self, method: str, build: Callable[[Any], Any], *functions: Function) -> "DStream[Any]":
        """Add `build(rdd)`. The user's `functions` name the step, and tell it from others when the job is edited."""
        sc = self._sc

        def compute(batch: Batch, dataset: Dataset) -> Dataset:
            built = build(RDD(dataset, sc))._dataset
            return built if built is dataset else unfinished(built)

        label, fingerprint = describe(method, functions)
        return self._derive(Transform(label, [self._node], compute, self._period_ms, fingerprint=fingerprint))

    def _builtin(self, method: str, kind: Kind, fn: Function) -> "DStream[Any]":
        """Add a row step whose function is ours."""
        name = _at_caller(method)
        return self._step(method, lambda rdd: rdd._own(name, kind, fn, keeps_keys=kind is Kind.MAP_VALUES))

    def _num_partitions(self, numPartitions: int | None) -> int:
        if numPartitions is None:
            return self._ssc._job.settings.partitions or self._sc.defaultParallelism
        return whole(numPartitions, "numPartitions")

    def _combine(
        self, method: str, build: Callable[[Any, Any], Any], other: "DStream[Any]", in_step: bool = False
    ) -> "DStream[Any]":
        sc = self._sc

        def compute(batch: Batch, left: Dataset, right: Dataset) -> Dataset:
            return bounded(build(RDD(left, sc), RDD(right, sc))._dataset)

        nodes = nodes_of(self._ssc, [self, other], method, in_step=in_step)
        return self._derive(Combined(method, nodes, compute, self._period_ms))

    def _by_key(self, method: str, other: "DStream[Any]", numPartitions: int | None) -> "DStream[Any]":
        num_partitions = self._num_partitions(numPartitions)
        return self._combine(method, lambda left, right: getattr(left, method)(right, num_partitions), other)

    def _spans_ms(self, length: Duration, slide: Duration | None) -> tuple[int, int]:
        def multiple(duration: Duration, what: str) -> int:
            if (ms := to_ms(duration, what)) % (period_ms := self._period_ms):
                raise codes.INVALID_DURATION(
                    f"{what} must be a multiple of the stream's slide (batch) duration, {period_ms} ms, not {ms} ms."
                )
            return ms

        length_ms = multiple(length, "windowDuration")
        return length_ms, self._period_ms if slide is None else multiple(slide, "slideDuration")

    def _keep(self, operator: PythonState, fn: Function, fingerprint: str, initial: Any) -> "DStream[Any]":
        if initial is not None and not isinstance(initial, RDD):
            initial = self._sc.parallelize(initial)
        dataset = None if initial is None else initial._dataset
        return self._derive(KeyedState(self._node, operator, [fn], given(fingerprint, initialRDD=initial), dataset))

    def _call_back(self, label: str, fn: Function, timed: bool) -> None:
        sc = self._sc

        def run(batch: Batch, dataset: Dataset) -> None:
            call(fn, timed, sc, batch, dataset)  # What it returns must not be taken for a count of rows.

        self._ssc._job.add_output(Callback(label, self._node, run))


def nodes_of(ssc: "StreamingContext", streams: Sequence[object], method: str, *, in_step: bool) -> list[Node]:
    """The nodes of streams that a step combines. With `in_step`, they must all have output at the same times."""
    nodes = []
    for stream in streams:
        if not isinstance(stream, DStream) or stream._ssc._job is not ssc._job:
            raise codes.CONTEXT_MISMATCH(f"{method} needs DStreams of one context, not {stream!r}.")
        nodes.append(stream._node)
    if not nodes:
        raise codes.INVALID_ARGUMENT(f"{method} needs at least one DStream.")
    if in_step and len(periods := dict.fromkeys(f"{node.period_ms} ms" for node in nodes)) > 1:
        raise codes.INVALID_DURATION(
            f"{method} needs streams with the same slide duration, not {' and '.join(periods)}.",
            "Give the faster one a window that slides as the slower one does.",
        )
    return nodes


def _at_caller(method: str) -> str:
    """Such as `count(at job.py:12)`: errors and stages name a built-in step by the user's line, not by our function."""
    stack = traceback.walk_stack(sys._getframe())
    frame, line = next(at for at in stack if not at[0].f_globals.get("__name__", "").startswith("dstream."))
    return f"{method}(at {os.path.basename(frame.f_code.co_filename)}:{line})"


def _keyless(row: Any) -> tuple[None, Any]:
    return None, row


def _print_batch(num: int, time: datetime, rdd: RDD) -> None:
    """The time and the first `num` rows, as PySpark prints them."""
    rows = rdd.take(num + 1)
    more = ["..."] if len(rows) > num else []
    print(_RULE, f"Time: {time}", _RULE, *rows[:num], *more, "", sep="\n", flush=True)


def _drop_oldest(values: list[Any], leaving: list[Any]) -> list[Any]:
    # Formats 1 and 2 know this step by this function's name and bytecode, which even a docstring would change.
    return values[len(leaving) :]
