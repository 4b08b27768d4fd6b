"""Python rows to a typed table. A value is stored as it is, or its row is rejected; nothing is cast to fit.

Rows of one kind, with values of just the expected types, are converted a column at a time. Others are checked singly.
"""

import contextlib
import dataclasses
import math
import numbers
import operator
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa

from dstream.core.task import Task
from dstream.expr.schemas import sql_type
from dstream.formats.records import is_sequence
from dstream.graph.rejects import reject

_INCOMPATIBLE = (pa.ArrowException, TypeError, ValueError, OverflowError)
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_PYTHON_TYPES: list[tuple[Callable[[pa.DataType], bool], tuple[type, ...]]] = [
    (pa.types.is_boolean, (bool,)),
    (pa.types.is_integer, (int,)),
    (pa.types.is_floating, (float, int)),
    (pa.types.is_decimal, (Decimal, int)),
    (pa.types.is_string, (str,)),
    (pa.types.is_binary, (bytes, bytearray)),
    (pa.types.is_timestamp, (datetime,)),
    (pa.types.is_date, (date,)),
    (pa.types.is_time, (time,)),
    (pa.types.is_interval, (timedelta, pa.MonthDayNano)),
]

Faults = dict[int, str]
"""Why each rejected row, by its index, does not fit."""


def tabulate(schema: pa.Schema, task: Task, index: int, data: Iterable[Any]) -> pa.Table:
    rows = list(data)
    if not rows:
        return schema.empty_table()
    faults: Faults = {}
    columns = _columns(rows, schema, faults)
    table = pa.table([_array(*pair, faults) for pair in zip(columns, schema, strict=True)], schema=schema)
    if not faults:
        return table
    bad = sorted(faults)
    origin = f"{task.origin}, at step toTable" if task.origin else "step toTable"
    reject(task, "malformed", origin, [_text(faults[at]) for at in bad], [_text(repr(rows[at])) for at in bad])
    return table.take(np.delete(np.arange(len(rows)), bad))


def _columns(rows: list[Any], schema: pa.Schema, faults: Faults) -> Sequence[Sequence[Any]]:
    names, kinds = schema.names, set(map(type, rows))
    if kinds == {tuple} and set(map(len, rows)) == {len(names)}:
        return [list(map(operator.itemgetter(at), rows)) for at in range(len(names))]
    if len(names) == 1 and kinds <= {*_python_types(schema.types[0]), type(None)} - {pa.MonthDayNano}:
        return [rows]
    if len(kinds) == 1 and (kinds == {dict} or _has_fields(rows[0])):
        getter = operator.itemgetter if kinds == {dict} else operator.attrgetter
        if kinds == {dict} or set(names) <= set(_field_names(rows[0])):
            with contextlib.suppress(KeyError):
                return [list(map(getter(name), rows)) for name in names]
    records, lists_are_values = [], len(names) == 1 and is_sequence(schema.types[0])
    for at, row in enumerate(rows):
        try:
            records.append([row] if lists_are_values and isinstance(row, list) else _record(row, names))
        except ValueError as error:
            faults[at] = str(error)
            records.append([None] * len(names))
    return list(zip(*records, strict=True))


def _has_fields(row: Any) -> bool:
    return (isinstance(row, tuple) and hasattr(row, "_fields")) or dataclasses.is_dataclass(type(row))


def _field_names(row: Any) -> Sequence[str]:
    return [field.name for field in dataclasses.fields(row)] if dataclasses.is_dataclass(row) else row._fields


def _record(row: Any, names: Sequence[str]) -> Sequence[Any]:
    """A row's values, by name if it has names. A dict may leave some out, as a line of JSON may."""
    if isinstance(row, Mapping):
        if not any(name in row for name in names):
            raise ValueError(f"it has none of the keys {', '.join(names)}")
        return [row.get(name) for name in names]
    if _has_fields(row):
        if missing := [name for name in names if name not in _field_names(row)]:
            raise ValueError(f"it has no field {missing[0]!r}")
        return [getattr(row, name) for name in names]
    values = row if isinstance(row, tuple | list) else [row]
    if len(values) != len(names):
        raise ValueError(f"it has {len(values)} of {len(names)} values")
    return values


def _array(values: Sequence[Any], field: pa.Field, faults: Faults) -> pa.Array:
    kind = field.type
    if kind != pa.float32() and set(map(type, values)) <= {*_python_types(kind), type(None)}:
        with contextlib.suppress(*_INCOMPATIBLE):
            return pa.array(values, kind)
    try:
        return pa.array(list(_checked(values, field, faults, singly=False)), kind)
    except _INCOMPATIBLE:  # Asking Arrow about each value is slow, and needed only if it refuses some.
        return pa.array(list(_checked(values, field, faults, singly=True)), kind)


def _checked(values: Sequence[Any], field: pa.Field, faults: Faults, *, singly: bool) -> Iterator[Any]:
    for at, value in enumerate(values):
        try:
            plain = _plain(value, field.type)
            if singly:
                pa.scalar(plain, field.type)
        except _INCOMPATIBLE:
            faults.setdefault(at, f"{field.name}: {reprlib.repr(value)} is not a {sql_type(field.type).lower()}")
            plain = None
        yield plain


def _python_types(kind: pa.DataType) -> tuple[type, ...]:
    return next((types for matches, types in _PYTHON_TYPES if matches(kind)), ())


def _plain(value: Any, kind: pa.DataType) -> Any:
    """The same value in the form that Arrow stores unchanged. Raises `TypeError` if there is none."""
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return None
    if pa.types.is_nested(kind):
        return _plain_nested(value, kind)
    if isinstance(value, np.datetime64 | np.timedelta64):
        return _plain((value.astype(f"{value.dtype.kind}8[us]") if "ns" in value.dtype.name else value).item(), kind)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, UUID) and pa.types.is_string(kind):
        return str(value)
    if isinstance(value, float | Decimal) and pa.types.is_integer(kind) and int(value) == value:
        return int(value)
    is_other = (isinstance(value, bool) and not pa.types.is_boolean(kind)) or (
        isinstance(value, datetime) and pa.types.is_date(kind)
    )
    if is_other or not isinstance(value, _python_types(kind)):
        raise TypeError
    if kind == pa.float32() and isinstance(value, numbers.Real) and _LARGEST_FLOAT32 < abs(float(value)) < math.inf:
        raise TypeError
    return value


def _plain_nested(value: Any, kind: pa.DataType) -> Any:
    if pa.types.is_struct(kind) and (isinstance(value, Mapping | tuple) or _has_fields(value)):
        parts = _record(value, [field.name for field in kind])
        return {field.name: _plain(part, field.type) for field, part in zip(kind, parts, strict=True)}
    if pa.types.is_map(kind) and isinstance(value, Mapping):
        return [(_plain(key, kind.key_type), _plain(item, kind.item_type)) for key, item in value.items()]
    if is_sequence(kind) and isinstance(value, list | tuple | np.ndarray):
        return [_plain(item, kind.value_type) for item in value]
    raise TypeError


def _text(text: str) -> str:
    return text.encode("utf-8", "backslashreplace").decode()
