"""Values as Kafka Connect's JSON converter writes them, with a schema beside them or without.

Without one, the column's type tells what a value means, since a date is only a number, and a decimal only base64.
A value that could mean two things is a fault, unless `Spelling` settles it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.expr.database import query
from dstream.expr.schemas import sql_type
from dstream.formats import json_records, logical_types
from dstream.formats.locale import PLAIN, is_number
from dstream.formats.logical_types import Logical, fitted
from dstream.formats.records import (
    Mask,
    Values,
    as_array,
    concat,
    fault_where,
    first_fault,
    is_sequence,
    list_of,
    mask,
    matches,
    struct_of,
)
from dstream.formats.values import read_values

Schema = Mapping[str, Any]

_JSON = replace(PLAIN, json=True)
_SCALARS = {f"int{bits}": pa.type_for_alias(f"int{bits}") for bits in (8, 16, 32, 64)}
_SCALARS |= {"float": pa.float32(), "double": pa.float64(), "boolean": pa.bool_()}
_SCALARS |= {"string": pa.string(), "bytes": pa.binary()}
_SCALED = {
    "type": "struct",
    "name": "io.debezium.data.VariableScaleDecimal",
    "fields": [{"field": "scale", "type": "int32"}, {"field": "value", "type": "bytes"}],
}
_BASE64 = r"^(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
_NUMBER = r"^(?:-?\d+(?:\.\d*)?(?:[eE][+-]?\d+)?|NAN|NaN)$"
_INTEGER = r"^-?\d+$"
_DAY_MS, _YEAR_2100_MS = 86_400_000, 4_102_444_800_000

_WHICH_UNIT = (
    ' may count milliseconds or microseconds. Pass timestampFormat="epoch_ms" if the database keeps up to 3 digits '
    'of a second, and otherwise timestampFormat="epoch_us"'
)
_WHICH_MODE = " may be digits or base64. Pass the connector's decimal.handling.mode as decimalHandlingMode=..."


@dataclass(frozen=True)
class Spelling:
    """The connector's mode for `decimals`, and the `unit` of times, except in the columns known to count `micros`."""

    decimals: str | None = None
    unit: str | None = None
    micros: Sequence[str] = ()

    def of(self, column: str) -> "Spelling":
        """That of one column."""
        return replace(self, unit="us") if column in self.micros else self


def is_doubtful(kind: pa.DataType) -> bool:
    """Whether some values of this type could mean two things."""
    return pa.types.is_decimal(kind) or (getattr(kind, "unit", None) == "us" and not getattr(kind, "tz", None))


def evidence(columns: pa.Schema, texts: Mapping[str, pa.Array]) -> dict[str, Any]:
    """What these values prove of their `Spelling`."""
    found: dict[str, Any] = {}
    for field in (field for field in columns if is_doubtful(field.type)):
        values = texts[field.name]
        if pa.types.is_decimal(field.type):
            encoded, digits = matches(values, _BASE64), matches(values, _NUMBER)
            found |= {"decimals": "string"} if (digits & ~encoded).any() else {}
            found |= {"decimals": "precise"} if (encoded & ~digits).any() else {}
        else:
            counts = read_values(_only(values, matches(values, _INTEGER)), pa.int64(), _JSON).array
            if logical_types.has_micros(counts, field.type):
                found.setdefault("micros", []).append(field.name)
    return found


def column_type(schema: Schema) -> pa.DataType:
    """The type that holds the values of a Connect schema."""
    return logical.type if (logical := _logical(schema)) else _raw_type(schema)


def read(texts: pa.Array, schema: Schema | None, kind: pa.DataType, spelling: Spelling) -> Values:
    """`texts` are JSON values, with strings unquoted."""
    if texts.null_count == len(texts):
        return Values(pa.nulls(len(texts), kind))
    logical = schema and _logical(schema)
    raw = kind if schema is None else _raw_type(schema)
    shaped = kind if not logical and type(kind) is type(raw) else raw
    if pa.types.is_map(raw):
        values = _nested(texts, "{", shaped, lambda valid: json_records.read_json(valid, shaped, _JSON))
    elif pa.types.is_struct(raw):
        values = _nested(texts, "{", shaped, lambda valid: _structs(valid, schema, shaped, spelling))
    elif is_sequence(raw):
        values = _nested(texts, "[", shaped, lambda valid: _lists(valid, schema and schema["items"], shaped, spelling))
    elif pa.types.is_binary(raw):
        values = _from_base64(texts)
    else:
        values = read_values(texts, raw, _JSON) if schema else _guessed(texts, kind, spelling)
    return fitted(_then(values, logical.read) if logical else values, kind)


def fields_of(schema: Schema | None) -> dict[str, Schema]:
    """A struct's fields, by their names."""
    return {field["field"]: field for field in schema["fields"]} if schema else {}


def field_named(schema: Schema | None, name: str) -> Schema | None:
    """A struct's field, in this letter case or else in another."""
    fields = fields_of(schema)
    return fields.get(name) or next((field for own, field in fields.items() if own.lower() == name.lower()), None)


def _raw_type(schema: Schema) -> pa.DataType:
    match schema["type"]:
        case "struct":
            return pa.struct({name: column_type(field) for name, field in fields_of(schema).items()})
        case "array":
            return pa.list_(column_type(schema["items"]))
        case "map":
            return pa.map_(column_type(schema["keys"]), column_type(schema["values"]))
    return _SCALARS[schema["type"]]


def _logical(schema: Schema) -> Logical | None:
    parameters = schema.get("parameters") or {}
    precision, scale = int(parameters.get("connect.decimal.precision", 0)), int(parameters.get("scale", 0))
    return logical_types.find(schema["name"], _raw_type(schema), precision, scale) if schema.get("name") else None


def _then(values: Values, step: Any) -> Values:
    array, faults = step(values.array)
    return Values(array, first_fault([values.faults, faults]))


def _only(texts: pa.Array, kept: Mask) -> pa.Array:
    return texts if kept.all() else pc.if_else(kept, texts, None)


def _quoting(texts: pa.Array, bad: Mask, reason: str) -> pa.Array | None:
    return fault_where(bad, concat('"', pc.utf8_slice_codeunits(texts, 0, 80), '"', reason)) if bad.any() else None


def _nested(texts: pa.Array, opening: str, kind: pa.DataType, reader: Any) -> Values:
    fits = mask(pc.starts_with(texts, opening)) & json_records.is_valid(texts)
    faults = _quoting(texts, mask(texts.is_valid()) & ~fits, f" does not fit {sql_type(kind).lower()}")
    return _then(Values(_only(texts, fits), faults), reader)


def _structs(objects: pa.Array, schema: Schema | None, kind: pa.DataType, spelling: Spelling) -> Values:
    texts = json_records.texts_under(objects, kind.names, False, kind.names)
    fields = {f.name: read(texts[f.name], field_named(schema, f.name), f.type, spelling) for f in kind}
    return struct_of(fields, mask(objects.is_null()), kind)


def _lists(arrays: pa.Array, items: Schema | None, kind: pa.DataType, spelling: Spelling) -> Values:
    shape = json_records.children(arrays, "$[*]", False)
    return list_of(shape, read(shape.flatten(), items, kind.value_type, spelling), kind)


def _from_base64(texts: pa.Array) -> Values:
    fits = matches(texts, _BASE64)
    data = as_array(query("SELECT from_base64(x) FROM t", t=pa.table({"x": _only(texts, fits)}))[0])
    return Values(data, _quoting(texts, mask(texts.is_valid()) & ~fits, " is not base64"))


def _guessed(texts: pa.Array, kind: pa.DataType, spelling: Spelling) -> Values:
    """Each way of writing the type reads its own values, and what is left is read as text."""
    parts, taken, doubts = [], np.zeros(len(texts), bool), None
    if is_number(kind) and (taken := mask(pc.starts_with(texts, "{"))).any():
        parts.append(read(_only(texts, taken), _SCALED, kind, spelling))
    if pa.types.is_decimal(kind) and spelling.decimals in (None, "precise"):
        encoded = matches(texts, _BASE64)
        doubts = None if spelling.decimals else _quoting(texts, encoded & matches(texts, _NUMBER), _WHICH_MODE)
        parts.append(_then(_from_base64(_only(texts, encoded)), lambda data: logical_types.decimals(kind, data)))
        taken = taken | encoded
    if pa.types.is_temporal(kind):
        counts = read_values(_only(texts, taken := matches(texts, _INTEGER)), pa.int64(), _JSON)
        parts.append(fitted(_then(counts, lambda numbers: _counted(numbers, kind, spelling.unit)), kind))
        texts = logical_types.zoned_texts(texts).array if pa.types.is_timestamp(kind) else pc.utf8_rtrim(texts, "Z")
    parts.append(read_values(_only(texts, ~taken), kind, _JSON))
    return Values(pc.coalesce(*(part.array for part in parts)), first_fault([doubts, *(part.faults for part in parts)]))


def _counted(counts: pa.Array, kind: pa.DataType, unit: str | None) -> Values:
    """Debezium counts milliseconds for a column of up to 3 digits, microseconds for up to 6, and else nanoseconds."""
    if pa.types.is_date(kind):
        return logical_types.dates(counts)
    if pa.types.is_interval(kind):
        return logical_types.intervals(counts)
    doubts, is_time = None, pa.types.is_time(kind)
    if kind.unit != "us":
        unit = "ns" if kind.unit == "ns" else "ms"
    elif unit is None:
        numbers, limit = pc.fill_null(counts, 0).to_numpy(), _DAY_MS + 1 if is_time else _YEAR_2100_MS
        small = (numbers != 0) & (numbers > -limit) & (numbers < limit)
        doubts, unit = _quoting(counts.cast(pa.string()), small, _WHICH_UNIT), "us"
    finest = pa.timestamp("ns" if kind.unit == "ns" else "us")
    found = logical_types.times(unit, counts) if is_time else logical_types.timestamps(unit, finest, counts)
    return Values(found.array, first_fault([doubts, found.faults]))
