"""A `DataSource` of the program's own as a query's source. A position is its reader's offset."""

import functools
import inspect
import json
from collections import UserDict
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from dstream.api.context import StreamingContext
from dstream.api.table import TableStream
from dstream.checkpoint.records import Json
from dstream.core import pickles
from dstream.core.task import Task
from dstream.execution.dataset import Dataset, Leaf, from_partitions
from dstream.execution.formats import TABLES
from dstream.graph.contracts import EngineSource, Request, RequiredColumns, Slice
from dstream.graph.source import SourceNode
from dstream.spark.expressions.ddl import parse_schema
from dstream.spark.expressions.storage import arrow_schema, from_rows
from dstream.spark.queries.generated import Leaves
from dstream.spark.queries.options import Options
from dstream.spark.sql import types as T
from dstream.spark.sql.datasource import DataSource, DataSourceStreamReader, ReadAllAvailable, ReadLimit


class _AnyCase(UserDict[str, str]):
    def __setitem__(self, name: str, value: str) -> None:
        self.data[name.lower()] = value

    def __getitem__(self, name: str) -> str:
        return self.data[name.lower()]

    def __contains__(self, name: object) -> bool:
        return str(name).lower() in self.data


class PythonSource(EngineSource):
    """`per_trigger` is its reader's limit."""

    schema: pa.Schema

    def __init__(self, given: DataSource, columns: T.StructType) -> None:
        self._given, self._columns, self._reader = given, columns, given.streamReader(columns)
        self.default_name = self.origin = given.name()
        self.schema = arrow_schema(columns)
        self.per_trigger: ReadLimit | None = self._reader.getDefaultReadLimit()

    def plan(self, position: Json, request: Request) -> Slice | None:
        if request.stopping or not request.look:
            return None
        start, latest = self._reader.initialOffset() if position is None else position, self._reader.latestOffset
        arguments = (
            (dict(start), self.per_trigger or ReadAllAvailable()) if inspect.signature(latest).parameters else ()
        )
        taken = json.loads(json.dumps({"start": start, "end": latest(*arguments)}))
        return None if position == taken["end"] else Slice(taken)

    def read(self, range: Json, columns: RequiredColumns, num_partitions: Callable[[int], int]) -> Dataset:
        if not (parts := list(self._reader.partitions(dict(range["start"]), dict(range["end"])))):
            return from_partitions(self.origin, TABLES, [self.schema.empty_table()])
        # As in Spark, each task has a reader of its own, so the driver's may hold a connection.
        return Leaf(
            self.origin, TABLES, parts, functools.partial(_read, pickles.dumps_code(self._given), self._columns)
        )

    def advance(self, position: Json, range: Json, task: Task) -> Json:
        return range["end"]

    def committed(self, position: Json) -> None:
        self._reader.commit(dict(position))

    def close(self) -> None:
        self._reader.stop()


def _read(pickled: bytes, columns: T.StructType, task: Task, part: Any) -> pa.Table:
    reader: DataSourceStreamReader = pickles.loads(pickled).streamReader(columns)
    rows = list(reader.read(part))
    if rows and isinstance(rows[0], pa.RecordBatch):
        return pa.Table.from_batches(rows).select(columns.names).cast(arrow_schema(columns))
    return from_rows(rows, columns)


def source(kind: type[DataSource], schema: T.StructType | None, options: Options) -> Leaves:
    given = kind(_AnyCase(options.rest()))  # type: ignore[arg-type]
    columns = parse_schema(given.schema()) if schema is None else schema

    def make(ssc: StreamingContext) -> TableStream:
        own = PythonSource(given, columns)
        return ssc._table(SourceNode(own.origin, own), own.schema)

    return columns, make
