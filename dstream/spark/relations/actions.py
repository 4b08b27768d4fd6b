"""What runs a batch relation, and brings its rows to Python."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from dstream.core.task import Task
from dstream.execution.dataset import Dataset
from dstream.execution.formats import ROWS, materialize
from dstream.rdd.rdd import RDD
from dstream.spark.expressions.coercion import contains
from dstream.spark.expressions.storage import to_python, to_rows
from dstream.spark.expressions.values import TIMESTAMP, tzinfo
from dstream.spark.relations.building import dataset_of, table_of
from dstream.spark.relations.relation import Relation
from dstream.spark.relations.selection import only_shown
from dstream.spark.relations.sources import dataset_as
from dstream.spark.sql import types as T

if TYPE_CHECKING:
    import pandas as pd


def arrow_table(relation: Relation) -> pa.Table:
    """All rows, under Spark's names."""
    names = relation.schema.names
    return table_of(only_shown(relation)).select(range(len(names))).rename_columns(names)


def collect(relation: Relation) -> list[T.Row]:
    """All rows."""
    return to_rows(arrow_table(relation), relation.schema)


def count(relation: Relation) -> int:
    """The number of rows. Only that leaves a task."""
    counts = dataset_of(relation).map("count", lambda task, index, data: [materialize(data).num_rows], ROWS)
    return sum(sum(part) for part in relation.session.sparkContext.engine.collect(counts))


def rdd_of(relation: Relation) -> RDD:
    """The rows as an RDD."""
    rows = dataset_of(only_shown(relation)).map("rdd", functools.partial(_rows, relation.schema), ROWS)
    return RDD(rows, relation.session.sparkContext)


def pandas_frame(relation: Relation) -> "pd.DataFrame":
    """All rows as pandas."""
    return to_pandas(arrow_table(relation), relation.schema, relation.scope.timezone)


def to_pandas(table: pa.Table, schema: T.StructType, zone: str) -> "pd.DataFrame":
    """A table as PySpark gives it to pandas: times are on the session's clock, and nested values are Python's."""
    import pandas as pd

    def series(column: pa.ChunkedArray, kind: T.DataType) -> "pd.Series[Any]":
        if isinstance(kind, T.DayTimeIntervalType | T.NullType) or (
            kind != TIMESTAMP and contains(kind, T.TimestampType)
        ):
            values = to_python(column, kind)
            values = [row and row.asDict(True) for row in values] if isinstance(kind, T.StructType) else values
            return pd.Series(values, dtype="timedelta64[us]" if isinstance(kind, T.DayTimeIntervalType) else object)
        if isinstance(kind, T.StructType):  # The fields of a null struct count as nulls, so integers become floats.
            whole = column.combine_chunks()
            column = pa.StructArray.from_arrays(whole.flatten(), kind.names, mask=whole.is_null())
        converted: pd.Series[Any] = column.to_pandas(maps_as_pydicts="strict")
        return converted.dt.tz_convert(tzinfo(zone)).dt.tz_localize(None) if kind == TIMESTAMP else converted

    columns = [series(column, field.dataType) for column, field in zip(table.columns, schema, strict=True)]
    return pd.DataFrame(dict(enumerate(columns)), pd.RangeIndex(table.num_rows)).set_axis(schema.names, axis=1)


def cached(relation: Relation) -> Relation:
    """The same rows, each partition of which is computed at most once."""

    @functools.cache
    def read() -> Dataset:
        return dataset_of(relation).map("cache", lambda task, index, data: data).persist()

    return dataset_as(relation.session, relation.attributes, read, "cache")


def _rows(schema: T.StructType, task: Task, index: int, data: Any) -> Iterator[T.Row]:
    for chunk in materialize(data).select(range(len(schema))).to_batches(1 << 14):
        yield from to_rows(chunk, schema)
