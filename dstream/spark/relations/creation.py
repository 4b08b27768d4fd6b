"""`createDataFrame` and `range`: batch relations of Python's own data, with Spark's inference of types."""

import datetime
import decimal
import functools
import itertools
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.core.task import Task
from dstream.execution.dataset import Dataset, Leaf, from_partitions
from dstream.execution.formats import TABLES
from dstream.rdd.rdd import RDD
from dstream.spark.errors import PySparkTypeError, PySparkValueError
from dstream.spark.expressions import values as V
from dstream.spark.expressions.coercion import contains
from dstream.spark.expressions.ddl import parse_type
from dstream.spark.expressions.storage import arrow_schema, arrow_type, from_python, from_rows, spark_type
from dstream.spark.relations.relation import Relation
from dstream.spark.relations.sources import dataset_source, table_source
from dstream.spark.sql import types as T

if TYPE_CHECKING:
    from dstream.spark.sql.session import SparkSession

_TYPES: dict[type, T.DataType] = {
    type(None): V.NULL,
    bool: V.BOOLEAN,
    int: V.LONG,
    float: V.DOUBLE,
    str: V.STRING,
    bytes: V.BINARY,
    bytearray: V.BINARY,
    decimal.Decimal: T.DecimalType(38, 18),
    datetime.date: V.DATE,
    datetime.datetime: V.TIMESTAMP,
    datetime.timedelta: T.DayTimeIntervalType(),
}
_SAMPLED_ROWS, _PARTITION_ROWS = 100, 1 << 20
_GIVE_SCHEMA = 'Give a schema, such as "id BIGINT, name STRING".'


def create(session: "SparkSession", data: Any, schema: Any, sampling_ratio: float | None) -> Relation:
    """`schema` is a type, its DDL, a list of names, or None."""
    kind = parse_type(schema) if isinstance(schema, str | T.DataType) else None
    names = list(schema) if kind is None and schema is not None else []
    if isinstance(data, pa.Table) or ("pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame)):
        return _of_columns(session, data, kind, names)
    rows = data if isinstance(data, RDD) else list(data)
    if kind is not None and not isinstance(kind, T.StructType):
        kind, rows = T.StructType().add("value", kind), rows.map(_alone) if isinstance(rows, RDD) else list(zip(rows))
    struct = kind or _inferred(rows, names, sampling_ratio)
    assert isinstance(struct, T.StructType)
    convert = functools.partial(_table, struct, kind is None)
    if not isinstance(rows, RDD):
        return table_source(session, struct, convert(rows))

    def read() -> Dataset:
        if not rows.getNumPartitions():
            return from_partitions("toDF", TABLES, [convert([])])
        return rows._dataset.map("toDF", lambda task, index, part: convert(part), TABLES)

    return dataset_source(session, struct, read, "toDF")


def numbers(session: "SparkSession", values: range, partitions: int | None) -> Relation:
    """A column `id`."""
    count = partitions or len(values) // _PARTITION_ROWS + 1
    parts = [values[len(values) * at // count : len(values) * (at + 1) // count] for at in range(count)]
    schema = T.StructType().add("id", V.LONG, False)
    return dataset_source(session, schema, lambda: Leaf("range", TABLES, parts, _numbers), "range")


def from_pandas(frame: Any, schema: T.StructType, zone: str) -> pa.Table:
    """A frame's columns, by position, in these types. A time with no zone is on the session's clock."""
    if frame.shape[1] != len(schema):
        raise PySparkValueError(f"The frame has {frame.shape[1]} columns, and its schema {len(schema)}.")
    columns = [_column(frame.iloc[:, at], field.dataType, zone) for at, field in enumerate(schema)]
    return pa.table(columns, schema=arrow_schema(schema))


def _numbers(task: Task, part: range) -> pa.Table:
    return pa.table({"id": np.arange(part.start, part.stop, part.step, dtype=np.int64)})


def _alone(value: Any) -> tuple[Any]:
    return (value,)


def _table(schema: T.StructType, is_inferred: bool, rows: Iterable[Any]) -> pa.Table:
    """Where the schema is a guess, a value of another type is null."""
    if not is_inferred:
        return from_rows(rows, schema)
    return pa.Table.from_arrays(from_python(rows, schema, strict=False).flatten(), schema=arrow_schema(schema))


def _of_columns(session: "SparkSession", data: Any, kind: T.DataType | None, names: list[str]) -> Relation:
    zone, is_arrow = session._scope().timezone, isinstance(data, pa.Table)
    if kind is None:
        types = data.schema.types if is_arrow else [pa.Array.from_pandas(c).type for _, c in data.items()]
        own = [*names, *map(str, (data.column_names if is_arrow else data.columns)[len(names) :])]
        found = (V.TIMESTAMP if pa.types.is_timestamp(each) else spark_type(each) for each in types)
        kind = T.StructType([T.StructField(name, each) for name, each in zip(own, found, strict=True)])
    schema = kind if isinstance(kind, T.StructType) else T.StructType().add("value", kind)
    if not is_arrow:
        return table_source(session, schema, from_pandas(data, schema, zone))
    columns = [_as(column, field.dataType, zone) for column, field in zip(data.columns, schema, strict=True)]
    return table_source(session, schema, pa.table(columns, schema=arrow_schema(schema)))


def _column(series: Any, kind: T.DataType, zone: str) -> pa.Array:
    if series.dtype == object and contains(kind, T.ArrayType, T.MapType, T.StructType):
        return pa.array(series, arrow_type(kind), from_pandas=True)
    return _as(pa.array(series, from_pandas=True), kind, zone)


def _as(column: Any, kind: T.DataType, zone: str) -> Any:
    if column.null_count == len(column):
        return pa.nulls(len(column), arrow_type(kind))
    if pa.types.is_duration(column.type):
        return from_python(column.to_pylist(), kind)
    if pa.types.is_timestamp(column.type):
        column = column.cast(pa.timestamp("us", column.type.tz), safe=False)
        if kind == V.TIMESTAMP and column.type.tz is None:
            column = pc.assume_timezone(column, zone, ambiguous="latest", nonexistent="latest")
    try:
        return column.cast(arrow_type(kind))
    except pa.ArrowException as error:
        raise PySparkValueError(f"A column of {column.type} cannot be {kind.simpleString()}: {error}") from None


def _inferred(rows: RDD | list[Any], names: list[str], sampling_ratio: float | None) -> T.StructType:
    sample: Sequence[Any]
    if not isinstance(rows, RDD):
        sample = rows
    elif sampling_ratio is not None:
        sample = (rows.sample(False, sampling_ratio) if sampling_ratio < 0.99 else rows).collect()
    elif (sample := rows.take(1)) and contains(_row_type(sample[0], names), T.NullType):
        sample = rows.take(_SAMPLED_ROWS)
    if not sample:
        raise PySparkValueError("No schema can be inferred from no rows.", _GIVE_SCHEMA)
    schema = functools.reduce(_merged, dict.fromkeys(_row_type(row, names) for row in sample))
    if contains(schema, T.NullType):
        raise PySparkValueError(
            f"Some types cannot be inferred from nulls alone: {schema.simpleString()}.", _GIVE_SCHEMA
        )
    assert isinstance(schema, T.StructType)
    if len(names) > len(schema):
        raise PySparkValueError(f"There are {len(names)} names for {len(schema)} columns.")
    renamed = itertools.chain(names, schema.names[len(names) :])
    return T.StructType([T.StructField(name, field.dataType) for name, field in zip(renamed, schema, strict=True)])


def _row_type(row: Any, names: Sequence[str] = ()) -> T.DataType:
    if isinstance(row, tuple | list):
        own = getattr(row, "__fields__", None) or getattr(row, "_fields", None) or names
        pairs = list(zip([*own, *(f"_{at + 1}" for at in range(len(own), len(row)))], row, strict=False))
    elif isinstance(row, dict) or hasattr(row, "__dict__"):
        pairs = sorted((row if isinstance(row, dict) else vars(row)).items())
    else:
        raise PySparkTypeError(f"No schema can be inferred for a {type(row).__name__}.", "Put each value in a tuple.")
    return T.StructType([T.StructField(name, _type(value)) for name, value in pairs])


def _type(value: Any) -> T.DataType:
    if type(value) in _TYPES:
        return _TYPES[type(value)]
    if isinstance(value, list):
        return T.ArrayType(_common(value))
    if isinstance(value, dict):
        return T.MapType(_common(value), _common(value.values()))
    return _row_type(value)


def _common(values: Iterable[Any]) -> T.DataType:
    return functools.reduce(_merged, map(_type, [None, *values]))


def _merged(a: T.DataType, b: T.DataType) -> T.DataType:
    if a == b or V.NULL in (a, b):
        return b if a == V.NULL else a
    if V.STRING in (a, b) and isinstance(a, T.AtomicType) and isinstance(b, T.AtomicType):
        return V.STRING
    if isinstance(a, T.ArrayType) and isinstance(b, T.ArrayType):
        return T.ArrayType(_merged(a.elementType, b.elementType))
    if isinstance(a, T.MapType) and isinstance(b, T.MapType):
        return T.MapType(_merged(a.keyType, b.keyType), _merged(a.valueType, b.valueType))
    if not (isinstance(a, T.StructType) and isinstance(b, T.StructType)):
        raise PySparkTypeError(f"One column has both {a.simpleString()} and {b.simpleString()}.", "Give all one type.")
    ours, theirs = ({field.name: field.dataType for field in each} for each in (a, b))
    merged = {name: _merged(ours.get(name, V.NULL), theirs.get(name, V.NULL)) for name in {**ours, **theirs}}
    return T.StructType([T.StructField(name, kind) for name, kind in merged.items()])
