"""The sinks that act on the driver before each commit: `console`, `memory`, `noop`, `foreach` and `foreachBatch`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from dstream.api.table import TableStream
from dstream.core import pickles
from dstream.core.task import Task
from dstream.execution.dataset import Dataset, from_partitions
from dstream.execution.formats import ROWS, TABLES, materialize
from dstream.graph.batch import Batch
from dstream.graph.sink import Callback
from dstream.planner import nodes
from dstream.spark.errors import PySparkTypeError
from dstream.spark.expressions.storage import arrow_schema
from dstream.spark.queries.options import Options
from dstream.spark.relations.building import table_of
from dstream.spark.relations.display import show_string
from dstream.spark.relations.sources import dataset_source
from dstream.spark.sql.dataframe import DataFrame

EachBatch = Callable[[DataFrame, int], object]

_RULE = "-" * 43


def add(rows: TableStream, like: DataFrame, label: str, fn: EachBatch) -> None:
    """Call `fn` with every batch, even an empty one, as a batch DataFrame with the schema of `like`."""
    session, schema = like.sparkSession, like.schema

    def call(batch: Batch, dataset: Dataset) -> int:
        fn(DataFrame(dataset_source(session, schema, lambda: dataset, "batch")), batch.plan.batch)
        return sum(count for [count] in batch.engine.collect(dataset.map("", _count, ROWS)))

    rows._output(nodes.Export(rows._plan, lambda parent: Callback(label, parent, call), label))


def _count(task: Task, index: int, data: Any) -> list[int]:
    return [materialize(data).num_rows]


def console(options: Options) -> EachBatch:
    count, width = options.number("numRows", 20, 0), 20 if options.flag("truncate", True) else 0

    def show(frame: DataFrame, number: int) -> None:
        print(_RULE, f"Batch: {number}", _RULE, show_string(frame._relation, count, width), sep="\n", flush=True)

    return show


class MemoryTable:
    """Each batch's rows, or with `replaces` the last one's. A batch that runs again replaces its first run."""

    def __init__(self, like: DataFrame, replaces: bool) -> None:
        self._empty, self._replaces = arrow_schema(like.schema).empty_table(), replaces
        self._batches: dict[int, pa.Table] = {}
        self.relation = dataset_source(like.sparkSession, like.schema, self._read, "memory")

    def __call__(self, frame: DataFrame, number: int) -> None:
        self._batches[0 if self._replaces else number] = table_of(frame._relation)

    def _read(self) -> Dataset:
        return from_partitions("memory", TABLES, [pa.concat_tables(list(self._batches.values()) or [self._empty])])


def each_row(writer: Any) -> EachBatch:
    """For a function of a row, or an object with `process`, and perhaps `open` and `close`."""
    methods = [getattr(writer, name) for name in ("open", "close") if hasattr(writer, name)]
    if not (callable(writer) or all(map(callable, [getattr(writer, "process", None), *methods]))):
        raise PySparkTypeError("foreach takes a function, or an object with the methods open, process and close.")
    if callable(writer):
        return lambda frame, number: frame.foreach(writer)
    pickled = pickles.dumps_code(writer)  # Each partition has a copy of its own, even on threads.
    return lambda frame, number: frame.rdd.mapPartitionsWithIndex(functools.partial(_write, pickled, number)).count()


def _write(pickled: bytes, number: int, partition: int, rows: Iterator[Any]) -> list[Any]:
    writer, failure = pickles.loads(pickled), None
    is_open = writer.open(partition, number) if hasattr(writer, "open") else True
    try:
        for row in rows if is_open else ():
            writer.process(row)
    except Exception as error:
        failure = error
        raise
    finally:
        if hasattr(writer, "close"):
            writer.close(failure)
    return []
