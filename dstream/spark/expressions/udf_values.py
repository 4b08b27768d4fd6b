"""Calling a user's function on Arrow arrays, with the values that PySpark gives it and accepts from it.

PySpark hands results to Arrow, which converts what it can (1.5 to 1, "7" to 7) and fails on the rest. With
`useArrow=False`, a result of another type is a null.
"""

import datetime
import decimal
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dstream.spark.expressions import storage
from dstream.spark.expressions.literals import java_number
from dstream.spark.expressions.values import tzinfo
from dstream.spark.sql import types as T

_NEEDED: dict[type[T.DataType], tuple[type, ...]] = {
    T.DecimalType: (decimal.Decimal,),
    T.TimestampType: (datetime.datetime,),
    T.TimestampNTZType: (datetime.datetime,),
    T.DayTimeIntervalType: (datetime.timedelta,),
    T.BinaryType: (bytes, bytearray),
    T.ArrayType: (list, tuple),
    T.MapType: (dict,),
    T.StructType: (tuple, dict),
}


@dataclass(frozen=True)
class Call:
    """A user's function with the types of one call. The last arguments go by `keywords`."""

    fn: Callable[..., Any]
    takes: Sequence[T.DataType]
    keywords: Sequence[str]
    returns: T.DataType
    timezone: str

    def __call__(self, *args: Any) -> Any:
        count = len(args) - len(self.keywords)
        return self.fn(*args[:count], **dict(zip(self.keywords, args[count:], strict=True)))


def by_row(call: Call, use_arrow: bool, *columns: pa.Array) -> pa.Array:
    """`udf`. A function of no arguments is given one column, which says how many rows there are."""
    values = [storage.to_python(column, kind) for column, kind in zip(columns, call.takes, strict=False)]
    fn = call if call.keywords else call.fn
    results = [fn(*row) for row in zip(*values, strict=True)] if values else [fn() for _ in range(len(columns[0]))]
    if not use_arrow:
        texts = (None if each is None else _java_text(each) for each in results)
        return storage.from_python(texts if call.returns == T.StringType() else results, call.returns, strict=False)
    if (prepare := _preparer(call.returns)) is not None:
        results = list(map(prepare, results))
    try:
        return pa.array(results, storage.arrow_type(call.returns))
    except pa.ArrowInvalid:
        return pa.array(results).cast(storage.arrow_type(call.returns))


def by_series(call: Call, iterates: bool, *columns: pa.Array) -> pa.Array:
    """`pandas_udf`. One that `iterates` takes an iterator of batches, and yields its results."""
    import pandas as pd

    series = [_to_pandas(column, kind, call.timezone) for column, kind in zip(columns, call.takes, strict=True)]
    result = pd.concat(call.fn(iter([tuple(series) if series[1:] else series[0]]))) if iterates else call(*series)
    wanted = pd.DataFrame if isinstance(call.returns, T.StructType) else pd.Series
    if not isinstance(result, wanted):
        raise TypeError(f"this pandas_udf must return a pandas {wanted.__name__}, not {type(result).__name__}")
    return _from_pandas(result, call.returns, call.timezone)


def _preparer(kind: T.DataType) -> storage.Convert | None:
    """What makes a result ready for Arrow, if anything must."""
    if isinstance(kind, T.NumericType | T.BooleanType | T.DateType | T.NullType) and type(kind) not in _NEEDED:
        return None
    convert = storage.conversion(kind, True, lambda part, _: _preparer(part) or (lambda value: value))
    classes = _NEEDED.get(type(kind), (object,))

    def prepare(value: Any) -> Any:
        if value is not None and not isinstance(value, classes):
            raise TypeError(f"its result {value!r} is not the {kind.simpleString()} that it declares")
        return None if value is None else convert(value)

    return prepare


def _java_text(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_java_text, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_java_text(key)}={_java_text(item)}' for key, item in value.items())}}}"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return java_number(value) if isinstance(value, float) else str(value)


def _to_pandas(column: pa.Array, kind: T.DataType, zone: str, *, is_field: bool = False) -> Any:
    import pandas as pd

    if isinstance(kind, T.StructType) and not is_field:
        parts = zip(kind, column.flatten(), strict=True)
        return pd.DataFrame(
            {field.name: _to_pandas(part, field.dataType, zone, is_field=True) for field, part in parts}
        )
    if isinstance(kind, T.TimestampType):
        column = pc.local_timestamp(column.cast(pa.timestamp("us", _arrow_zone(zone))))
    if isinstance(kind, T.DayTimeIntervalType):
        column = pa.array(storage.to_python(column, kind), pa.duration("us"))
    return column.to_pandas(
        maps_as_pydicts="strict", coerce_temporal_nanoseconds=True, integer_object_nulls=isinstance(kind, T.ArrayType)
    )


def _from_pandas(result: Any, kind: T.DataType, zone: str) -> pa.Array:
    import pandas as pd

    arrow = storage.arrow_type(kind)
    if isinstance(result, pd.DataFrame) and isinstance(kind, T.StructType):
        is_named = any(isinstance(name, str) for name in result.columns)
        if len(result.columns) != len(kind) or (is_named and set(result.columns) != set(kind.names)):
            raise TypeError(f"its result has the columns {list(result.columns)}, and it declares {kind.names}")
        parts = (result[field.name] if is_named else result.iloc[:, at] for at, field in enumerate(kind))
        arrays = [_from_pandas(part, field.dataType, zone) for part, field in zip(parts, kind, strict=True)]
        return pa.StructArray.from_arrays(arrays, kind.names)
    if isinstance(kind, T.TimestampType):
        times = pa.array(result, from_pandas=True)
        if pa.types.is_timestamp(times.type) and times.type.tz is None:
            times = pc.assume_timezone(times, _arrow_zone(zone), ambiguous="latest")
        return times.cast(arrow, safe=False)
    if isinstance(kind, T.DayTimeIntervalType):
        return storage.from_python(pa.array(result, pa.duration("us"), from_pandas=True).to_pylist(), kind)
    return pa.array(result, arrow, from_pandas=True)


def _arrow_zone(zone: str) -> str:
    known = tzinfo(zone)
    return str(known).removeprefix("UTC") or "UTC" if isinstance(known, datetime.timezone) else zone
