"""The values that a Python function (a UDF) gets from SQL, and the check that what it returns has its declared type.

Arrow would turn 2.5 into 2, or 7 into a timestamp. So the kind of each value is checked before Arrow converts it.
"""

import datetime
import decimal
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_is = pa.types
_INTEGERS, _FLOATS = (int, np.integer), (float, np.floating)
_SEQUENCES = (list, tuple, np.ndarray)
_CLASSES: Sequence[tuple[Callable[[pa.DataType], bool], tuple[type, ...]]] = [
    (_is.is_boolean, (bool, np.bool_)),
    (_is.is_integer, (*_INTEGERS, *_FLOATS)),
    (_is.is_floating, (*_INTEGERS, *_FLOATS)),
    (_is.is_decimal, (int, decimal.Decimal)),
    (_is.is_string, (str,)),
    (_is.is_binary, (bytes, bytearray, memoryview)),
    (_is.is_timestamp, (datetime.datetime, np.datetime64)),
    (_is.is_date, (datetime.date,)),
    (_is.is_time, (datetime.time,)),
    (_is.is_interval, (datetime.timedelta, pa.MonthDayNano)),
    (_is.is_struct, (dict, tuple)),
    (_is.is_map, (dict, list)),
    (_is.is_nested, _SEQUENCES),
]


class WrongType(TypeError):
    """A function has returned a value that its declared type cannot hold."""


def to_values(column: pa.Array) -> list[Any]:
    """As Python's own values: `None` for a null, a dict for a struct or a map, and a timedelta for an interval."""
    kind = column.type
    if not column.null_count and (_is.is_integer(kind) or _is.is_floating(kind)):
        return list(column.to_numpy().tolist())
    values: list[Any] = column.to_pylist(maps_as_pydicts="strict") if "map<" in str(kind) else column.to_pylist()
    return _with_timedeltas(values) if "interval" in str(kind) else values


def from_values(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    """Python's values as an array of exactly that type.

    >>> from_values([1, None, 2.5], pa.int64())
    Traceback (most recent call last):
    dstream.expr.udf_values.WrongType: 2.5 is not a whole number
    """
    _check_values(values, kind)
    try:
        return pa.array(values, kind)
    except (pa.ArrowException, OverflowError, ValueError, TypeError) as error:
        raise WrongType(str(error)) from None


def from_vector(vector: Any, kind: pa.DataType) -> pa.Array:
    """An Arrow or NumPy array, a pandas series or a list, as an array of that type. In pandas, NaN is a null."""
    if (pandas := sys.modules.get("pandas")) and isinstance(vector, pandas.Series | pandas.Index):
        if vector.dtype == object:
            vector = [None if is_null else value for value, is_null in zip(vector, vector.isna(), strict=True)]
    elif isinstance(vector, np.ndarray) and (vector.dtype == object or vector.ndim > 1):
        vector = vector.tolist()
    if isinstance(vector, list | tuple):
        return from_values(vector, kind)
    try:
        array = vector if isinstance(vector, pa.Array | pa.ChunkedArray) else pa.array(vector)
        array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
        if array.type == kind:
            return array
        if _is.is_nested(kind) or _is.is_interval(kind) or _is.is_decimal(kind) or array.null_count == len(array):
            return from_values(to_values(array), kind)
        # One value that is there shows what kind they all are.
        _check_values(pc.drop_null(array)[:1].to_pylist(), kind)
        return array.cast(kind)
    except pa.ArrowException as error:
        raise WrongType(str(error)) from None


def is_vector(result: Any) -> bool:
    """Whether `from_vector` can take it."""
    return isinstance(result, list | tuple | pa.Array | pa.ChunkedArray) or (
        getattr(result, "ndim", 0) > 0 and hasattr(result, "dtype")
    )


def _check_values(values: Sequence[Any], kind: pa.DataType) -> None:
    allowed = next((classes for test, classes in _CLASSES if test(kind)), ())
    found = set(map(type, values)) - {type(None)}
    for given in found:
        # A bool is an int to Python, and a datetime a date.
        is_lookalike = issubclass(given, (bool, datetime.datetime)) and not {bool, datetime.datetime} & {*allowed}
        if is_lookalike or not issubclass(given, allowed):
            raise WrongType(f"it is of the class {given.__name__}")
    if _is.is_integer(kind) and any(issubclass(given, _FLOATS) for given in found):
        for value in (value for value in values if isinstance(value, _FLOATS) and not value.is_integer()):
            raise WrongType(f"{value} is not a whole number")
    if not _is.is_nested(kind):
        return
    present = [value for value in values if value is not None]
    if _is.is_struct(kind):
        _check_structs(present, kind)
    elif _is.is_map(kind):
        entries = [entry for value in present for entry in (value.items() if isinstance(value, dict) else value)]
        _check_values(entries, pa.struct({"key": kind.key_type, "value": kind.item_type}))
    else:
        _check_values([item for value in present for item in value], kind.value_type)


def _check_structs(values: Sequence[Any], kind: pa.StructType) -> None:
    names = set(kind.names)
    for value in values:
        if isinstance(value, dict) and not value.keys() <= names:
            raise WrongType(f"it has the field {next(key for key in value if key not in names)!r}")
        if isinstance(value, tuple) and len(value) != len(names):
            raise WrongType(f"it has {len(value)} fields")
    for at, field in enumerate(kind):
        _check_values([value.get(field.name) if isinstance(value, dict) else value[at] for value in values], field.type)


def _with_timedeltas(value: Any) -> Any:
    """A month is 30 days, as it is when SQL compares intervals."""
    if isinstance(value, pa.MonthDayNano):
        return datetime.timedelta(30 * value.months + value.days, microseconds=value.nanoseconds // 1000)
    if isinstance(value, dict):
        return {key: _with_timedeltas(item) for key, item in value.items()}
    return [_with_timedeltas(item) for item in value] if isinstance(value, list) else value
