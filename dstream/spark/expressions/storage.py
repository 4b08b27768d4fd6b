"""How each Spark type is held in Arrow and DuckDB, and the Python values that PySpark gives and takes for it.

TimestampType is DuckDB's TIMESTAMPTZ (Arrow's timestamp in UTC), and TimestampNTZType its TIMESTAMP. Every interval is
an INTERVAL, and one of days to seconds has only microseconds. NullType is an INTEGER. Arrow's types say nothing of
nulls, so keep the Spark type beside a table. As in PySpark, a naive `datetime` is in the process's own time zone.
"""

import datetime
import decimal
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pyarrow as pa

from dstream.expr.database import quote
from dstream.spark.errors import PySparkTypeError, PySparkValueError, unsupported
from dstream.spark.sql import types as T

_PLAIN: dict[type[T.DataType], tuple[pa.DataType, str]] = {
    T.StringType: (pa.string(), "VARCHAR"),
    T.BinaryType: (pa.binary(), "BLOB"),
    T.BooleanType: (pa.bool_(), "BOOLEAN"),
    T.ByteType: (pa.int8(), "TINYINT"),
    T.ShortType: (pa.int16(), "SMALLINT"),
    T.IntegerType: (pa.int32(), "INTEGER"),
    T.LongType: (pa.int64(), "BIGINT"),
    T.FloatType: (pa.float32(), "FLOAT"),
    T.DoubleType: (pa.float64(), "DOUBLE"),
    T.DateType: (pa.date32(), "DATE"),
    T.TimestampType: (pa.timestamp("us", "UTC"), "TIMESTAMPTZ"),
    T.TimestampNTZType: (pa.timestamp("us"), "TIMESTAMP"),
    T.DayTimeIntervalType: (pa.month_day_nano_interval(), "INTERVAL"),
    T.YearMonthIntervalType: (pa.month_day_nano_interval(), "INTERVAL"),
    T.CalendarIntervalType: (pa.month_day_nano_interval(), "INTERVAL"),
    T.NullType: (pa.int32(), "INTEGER"),
}
_FROM_ARROW: dict[pa.DataType, type[T.DataType]] = {
    **{arrow: kind for kind, (arrow, _) in reversed(_PLAIN.items())},
    **dict.fromkeys([pa.large_string(), pa.string_view()], T.StringType),
    **dict.fromkeys([pa.large_binary(), pa.binary_view()], T.BinaryType),
    pa.uint8(): T.ShortType,
    pa.uint16(): T.IntegerType,
    pa.uint32(): T.LongType,
    pa.null(): T.NullType,
}
_CLASSES: dict[type[T.DataType], tuple[type, ...]] = {
    T.BinaryType: (bytes, bytearray),
    T.BooleanType: (bool,),
    T.IntegralType: (int,),
    T.FloatType: (float,),
    T.DoubleType: (float,),
    T.DecimalType: (decimal.Decimal,),
    T.DateType: (datetime.date,),
    T.DatetimeType: (datetime.datetime,),
    T.DayTimeIntervalType: (datetime.timedelta,),
    T.ArrayType: (list, tuple),
    T.MapType: (dict,),
    T.StringType: (object,),
    T.StructType: (object,),
}
BITS: dict[type[T.DataType], int] = {T.ByteType: 8, T.ShortType: 16, T.IntegerType: 32, T.LongType: 64}
_DIGITS = decimal.Context(prec=80, rounding=decimal.ROUND_HALF_UP)

Convert = Callable[[Any], Any]


def arrow_type(kind: T.DataType) -> pa.DataType:
    """The Arrow type that DuckDB gives for it."""
    if isinstance(kind, T.DecimalType):
        return pa.decimal128(kind.precision, kind.scale)
    if isinstance(kind, T.ArrayType):
        return pa.list_(arrow_type(kind.elementType))
    if isinstance(kind, T.MapType):
        return pa.map_(arrow_type(kind.keyType), arrow_type(kind.valueType))
    if isinstance(kind, T.StructType):
        return pa.struct(arrow_schema(kind))
    return _PLAIN[type(kind)][0]


def arrow_schema(schema: T.StructType) -> pa.Schema:
    """The columns of a table of this schema."""
    return pa.schema([(field.name, arrow_type(field.dataType)) for field in schema])


def sql_type(kind: T.DataType) -> str:
    """The DuckDB type."""
    if isinstance(kind, T.DecimalType):
        return f"DECIMAL({kind.precision},{kind.scale})"
    if isinstance(kind, T.ArrayType):
        return f"{sql_type(kind.elementType)}[]"
    if isinstance(kind, T.MapType):
        return f"MAP({sql_type(kind.keyType)}, {sql_type(kind.valueType)})"
    if isinstance(kind, T.StructType):
        if len({name.lower() for name in kind.names} - {""}) < max(len(kind), 1):
            raise unsupported(f"{kind.simpleString()}, whose fields lack distinct names", "Give each its own name.")
        return f"STRUCT({', '.join(f'{quote(field.name)} {sql_type(field.dataType)}' for field in kind)})"
    return _PLAIN[type(kind)][1]


def spark_type(kind: pa.DataType) -> T.DataType:
    """The Spark type for an Arrow type. A timestamp with no zone is a TimestampNTZType."""
    if kind in _FROM_ARROW:
        return _FROM_ARROW[kind]()
    if pa.types.is_timestamp(kind):
        return T.TimestampType() if kind.tz else T.TimestampNTZType()
    if pa.types.is_duration(kind):
        return T.DayTimeIntervalType()
    if pa.types.is_decimal(kind):
        return T.DecimalType(kind.precision, kind.scale)
    if pa.types.is_dictionary(kind):
        return spark_type(kind.value_type)
    if pa.types.is_map(kind):
        return T.MapType(spark_type(kind.key_type), spark_type(kind.item_type))
    if pa.types.is_struct(kind):
        return spark_schema(kind)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return T.ArrayType(spark_type(kind.value_type))
    raise unsupported(f"a DataFrame column of the Arrow type {kind}")


def spark_schema(fields: Iterable[pa.Field]) -> T.StructType:
    """The Spark schema for an Arrow schema."""
    return T.StructType([T.StructField(field.name, spark_type(field.type)) for field in fields])


def to_python(column: pa.Array | pa.ChunkedArray, kind: T.DataType) -> list[Any]:
    """A column's values as `collect` gives them."""
    values: list[Any] = column.to_pylist()
    return values if (convert := _reader(kind)) is None else list(map(convert, values))


def to_rows(table: pa.Table, schema: T.StructType) -> list[T.Row]:
    """A table's rows as `collect` gives them. Columns are matched by position."""
    columns = [to_python(column, field.dataType) for column, field in zip(table.columns, schema, strict=True)]
    names = schema.names
    return [T.make_row(names, values) for values in (zip(*columns, strict=True) if columns else [()] * len(table))]


def from_python(values: Iterable[Any], kind: T.DataType, *, strict: bool = True) -> pa.Array:
    """Python's values as a column. One of another type is an error if `strict`, and otherwise a null."""
    return pa.array(list(map(_writer(kind, strict), values)), arrow_type(kind))


def from_rows(rows: Iterable[Any], schema: T.StructType) -> pa.Table:
    """Rows, tuples, dicts or objects as a table, checked as `createDataFrame` checks them."""
    columns = from_python(rows, schema).flatten()
    return pa.Table.from_arrays(columns, schema=arrow_schema(schema))


def _or_null(convert: Convert) -> Convert:
    return lambda value: None if value is None else convert(value)


def _same(value: Any) -> Any:
    return value


def _reader(kind: T.DataType) -> Convert | None:
    """What turns Arrow's Python value into PySpark's, unless they are the same."""
    if isinstance(kind, T.TimestampType):
        return _or_null(lambda value: value.astimezone().replace(tzinfo=None))
    if isinstance(kind, T.DayTimeIntervalType):
        return _or_null(lambda value: datetime.timedelta(value.days, microseconds=value.nanoseconds // 1000))
    if isinstance(kind, T.ArrayType):
        element = _reader(kind.elementType)
        return element and _or_null(lambda value: list(map(element, value)))
    if isinstance(kind, T.MapType):
        key, item = _reader(kind.keyType) or _same, _reader(kind.valueType) or _same
        return _or_null(lambda value: {key(k): item(v) for k, v in value})
    if isinstance(kind, T.StructType):
        names, parts = kind.names, [_reader(field.dataType) or _same for field in kind]
        return _or_null(lambda value: T.make_row(names, [f(v) for f, v in zip(parts, value.values(), strict=True)]))
    return None


def _writer(kind: T.DataType, strict: bool, nullable: bool = True) -> Convert:
    classes = next((classes for family, classes in _CLASSES.items() if isinstance(kind, family)), ())
    convert = conversion(kind, strict, lambda part, allowed: _writer(part, strict, allowed))

    def write(value: Any) -> Any:
        if value is None:
            if strict and not nullable:
                raise PySparkValueError(f"A field of the type {kind.simpleString()} is not nullable, and got None.")
            return None
        if isinstance(value, classes) and not (type(value) is bool and isinstance(kind, T.IntegralType)):
            return convert(value)
        if strict:
            raise PySparkTypeError(f"{kind!r} cannot hold {value!r}, which is of the class {type(value).__name__}.")
        return None

    return write


def conversion(kind: T.DataType, strict: bool, inner: Callable[[T.DataType, bool], Convert]) -> Convert:
    """What makes a value of the right class ready for Arrow. `inner` does so for a part, given if it may be null."""
    if isinstance(kind, T.StringType):
        return lambda value: str(value).lower() if isinstance(value, bool) else str(value)
    if isinstance(kind, T.IntegralType):
        return lambda value: _integer(value, kind, strict)
    if isinstance(kind, T.DecimalType):
        return lambda value: _decimal(value, kind)
    if isinstance(kind, T.TimestampType):
        return lambda value: datetime.datetime.astimezone(value, datetime.UTC)  # pandas refuses one with no zone.
    if isinstance(kind, T.TimestampNTZType):
        return lambda value: value.replace(tzinfo=None)
    if isinstance(kind, T.DateType):
        return lambda value: value.date() if isinstance(value, datetime.datetime) else value
    if isinstance(kind, T.DayTimeIntervalType):
        return lambda value: pa.MonthDayNano([0, 0, value // datetime.timedelta(microseconds=1) * 1000])
    if isinstance(kind, T.ArrayType):
        element = inner(kind.elementType, kind.containsNull)
        return lambda value: list(map(element, value))
    if isinstance(kind, T.MapType):
        key, item = inner(kind.keyType, False), inner(kind.valueType, kind.valueContainsNull)
        return lambda value: [(key(k), item(v)) for k, v in value.items()]
    if isinstance(kind, T.StructType):
        names, parts = kind.names, [inner(field.dataType, field.nullable) for field in kind]
        return lambda value: tuple(f(v) for f, v in zip(parts, _field_values(value, names), strict=True))
    return _same


def _integer(value: int, kind: T.DataType, strict: bool) -> int:
    half = 1 << BITS[type(kind)] - 1
    if strict and not -half <= value < half:
        raise PySparkValueError(f"{value} is out of the range of {kind!r}.")
    return (value + half) % (2 * half) - half


def _decimal(value: decimal.Decimal, kind: T.DecimalType) -> decimal.Decimal | None:
    if not math.isfinite(value):
        return None
    rounded = value.quantize(decimal.Decimal(1).scaleb(-kind.scale), context=_DIGITS)
    if rounded.adjusted() >= kind.precision - kind.scale:
        raise PySparkValueError(f"{value} is out of the range of {kind!r}.")
    return rounded


def _field_values(value: Any, names: list[str]) -> Sequence[Any]:
    if isinstance(value, tuple | list):
        if len(value) != len(names):
            raise PySparkValueError(f"{value!r} has {len(value)} values, for the {len(names)} fields {names}.")
        return value
    if not isinstance(value, dict) and not hasattr(value, "__dict__"):
        raise PySparkTypeError(f"A struct cannot hold {value!r}.", "Give a Row, a tuple or a dict.")
    return list(map((value if isinstance(value, dict) else vars(value)).get, names))
