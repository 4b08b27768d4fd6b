"""The sources that Spark offers for trying things out: `rate`, `rate-micro-batch` and `socket`."""

import functools
import itertools
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa

from dstream.api.context import StreamingContext
from dstream.api.table import TableStream
from dstream.checkpoint.records import Json
from dstream.connectors.socket import SocketSource
from dstream.core import codes
from dstream.core.task import Task
from dstream.execution.dataset import Dataset, Leaf, from_partitions
from dstream.execution.formats import TABLES
from dstream.graph.batch import Batch
from dstream.graph.contracts import EngineSource, Request, RequiredColumns, Slice
from dstream.graph.nodes import Transform
from dstream.graph.source import SourceNode
from dstream.spark.errors import IllegalArgumentException, analysis
from dstream.spark.expressions.ddl import parse_schema
from dstream.spark.expressions.storage import arrow_schema
from dstream.spark.queries.options import Options
from dstream.spark.sql import types as T

Leaves = tuple[T.StructType, Callable[[StreamingContext], TableStream]]
"""A source's columns, and what makes it for each query."""

_NUMBERS = parse_schema("timestamp TIMESTAMP, value BIGINT")
_TIME = pa.timestamp("us", "UTC")
_ROW_BYTES = 16


class _Numbers(EngineSource):
    """A range is the values `[low, high)`, from the time `start_ms` on, with `ms` for every `rows` of them."""

    default_name = origin = "rate"
    schema = arrow_schema(_NUMBERS)

    def __init__(self, rows: int, ms: int, start_ms: int | None) -> None:
        """Without `start_ms`, rows come as the clock's seconds pass. With it, each batch has `rows` of one time."""
        self._rows, self._ms, self._start_ms, self._now_ms = rows, ms, start_ms, 0

    def plan(self, position: Json, request: Request) -> Slice | None:
        if request.stopping or not (request.look or self._start_ms is None):
            return None
        self._now_ms = request.task.batch.time_ms if request.look else self._now_ms
        start_ms = position["end_ms"] if position else self._now_ms if self._start_ms is None else self._start_ms
        due = max(self._now_ms - start_ms, 0) // self._ms if self._start_ms is None else 1
        if position and not due:
            return None
        steps, low = (
            min(due, max(request.max_bytes // (self._rows * _ROW_BYTES), 1)),
            position["high"] if position else 0,
        )
        taken = {"low": low, "high": low + steps * self._rows, "start_ms": start_ms, "rows": self._rows}
        taken |= {"end_ms": start_ms + steps * self._ms, "ms": self._ms if self._start_ms is None else 0}
        return Slice(taken, steps * self._rows * _ROW_BYTES, (due - steps) * self._rows * _ROW_BYTES)

    def read(self, range: Json, columns: RequiredColumns, num_partitions: Callable[[int], int]) -> Dataset:
        count = range["high"] - range["low"]
        edges = np.linspace(0, count, num_partitions(count * _ROW_BYTES) + 1).round().astype(np.int64).tolist()
        return Leaf("rate", TABLES, list(itertools.pairwise(edges)), functools.partial(_numbers, range))

    def advance(self, position: Json, range: Json, task: Task) -> Json:
        return range


def rate(options: Options) -> Leaves:
    rows = options.number("rowsPerSecond", 1)
    options.finish("numPartitions")
    return _NUMBERS, functools.partial(_number_stream, rows, 1000, None)


def rate_micro_batch(options: Options) -> Leaves:
    if (rows := options.number("rowsPerBatch")) is None:
        raise IllegalArgumentException("The source rate-micro-batch needs the option rowsPerBatch.")
    step_ms, start_ms = options.number("advanceMillisPerBatch", 1000, 0), options.number("startTimestamp", 0, 0)
    options.finish("numPartitions")
    return _NUMBERS, functools.partial(_number_stream, rows, step_ms, start_ms)


def _number_stream(rows: int, ms: int, start_ms: int | None, ssc: StreamingContext) -> TableStream:
    return ssc._table(SourceNode("rate", _Numbers(rows, ms, start_ms)), _Numbers.schema)


def _numbers(taken: Json, task: Task, part: tuple[int, int]) -> pa.Table:
    places = np.arange(*part, dtype=np.int64)
    times_ms = taken["start_ms"] + (2 * places * taken["ms"] + taken["rows"]) // (2 * taken["rows"])
    return pa.table([pa.array(times_ms * 1000, _TIME), places + taken["low"]], schema=_Numbers.schema)


class _Socket(SocketSource):
    """As in Spark, batch 0 runs at once, even with no line."""

    def plan(self, position: Json, request: Request) -> Slice | None:
        taken = super().plan(position, request)
        is_first = position is None and not request.stopping
        return taken or (Slice({"receiver": self._id, "end": 0, "segments": []}) if is_first else None)


def socket(options: Options) -> Leaves:
    host, port, is_timed = options.text("host"), options.number("port"), options.flag("includeTimestamp")
    if not (host and port and port <= 65535):
        raise analysis(codes.INVALID_ARGUMENT, "The socket source needs the options host and port, up to 65535.")
    options.finish("numPartitions")
    schema = parse_schema("value STRING" + ", timestamp TIMESTAMP" * is_timed)
    columns = arrow_schema(schema)

    def tabulate(batch: Batch, lines: Dataset) -> Dataset:
        if not lines.num_partitions:
            return from_partitions("socket", TABLES, [columns.empty_table()])
        return lines.map("socket", functools.partial(_lines, columns), TABLES)

    def make(ssc: StreamingContext) -> TableStream:
        node = SourceNode(f"socket({host}:{port})", _Socket(host, port, lambda event, detail: None))
        node.disposable = True
        return ssc._table(Transform("socket", [node], tabulate), columns)

    return schema, make


def _lines(columns: pa.Schema, task: Task, index: int, lines: Iterable[str]) -> pa.Table:
    values = pa.array(list(lines), pa.string())
    times = pa.repeat(pa.scalar(task.batch.time_ms * 1000, _TIME), len(values))
    return pa.table([values, times][: len(columns)], schema=columns)
