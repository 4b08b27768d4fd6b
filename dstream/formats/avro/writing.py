"""Rows as Avro, a column at a time. Every value may be null, so that a column can be added or dropped later."""

import json
import re
import struct
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.core import codes
from dstream.expr.schemas import sql_type
from dstream.formats.avro.schemas import Type
from dstream.formats.records import is_sequence, mask

_EMPTY = pa.scalar(b"", pa.large_binary())
_PLAIN = {pa.bool_(): "boolean", pa.float32(): "float", pa.float64(): "double", pa.string(): "string"}
_PLAIN |= {pa.binary(): "bytes", pa.int64(): "long", pa.uint32(): "long"}
_PLAIN |= dict.fromkeys([pa.int8(), pa.int16(), pa.int32(), pa.uint8(), pa.uint16()], "int")
_UNSIGNED = pa.decimal128(20, 0)


def schema_of(columns: pa.Schema, name: str) -> str:
    """The schema in which `write` writes these columns, as a record of that name."""
    return json.dumps({**_schema(pa.struct(columns), name, ""), "namespace": "dstream"})


def write(rows: pa.Table, head: bytes) -> pa.ChunkedArray:
    """Each row's bytes, after a `head`."""
    start = pa.scalar(head, pa.large_binary())
    return pa.chunked_array([_join(start, *map(_nullable, b.columns)) for b in rows.to_batches()], pa.large_binary())


def write_default(kind: Type, value: Any) -> bytes:
    """A field's default, as a schema spells it."""
    match kind.kind:
        case "union":
            at = next(at for at, field in enumerate(kind.fields) if (field.type.kind == "null") == (value is None))
            return _long(at) + write_default(kind.fields[at].type, value)
        case "record":
            return b"".join(write_default(field.type, value.get(field.name, field.default)) for field in kind.fields)
        case "array" | "map" if kind.items:
            pairs = [(b"", item) for item in value] if kind.kind == "array" else value.items()
            items = (_key(kind, key) + write_default(kind.items, item) for key, item in pairs)
            return _long(len(value)) + b"".join(items) + (b"\0" if value else b"")
        case "int" | "long" | "boolean" | "enum":
            number = kind.symbols.index(value) if kind.kind == "enum" else int(value)
            return bytes([number]) if kind.kind == "boolean" else _long(number)
        case "float" | "double":
            return struct.pack("<f" if kind.kind == "float" else "<d", float(value))
        case "string" | "bytes" | "fixed":
            data = value.encode("utf-8" if kind.kind == "string" else "latin-1")
            return data if kind.kind == "fixed" else _long(len(data)) + data
    return b""


def _key(kind: Type, key: Any) -> bytes:
    return write_default(Type("string", pa.string()), key) if kind.kind == "map" else b""


def _long(number: int) -> bytes:
    return _longs(np.array([number]))[0].as_py()


def _schema(kind: pa.DataType, name: str, column: str) -> Any:
    kind = _UNSIGNED if kind == pa.uint64() else kind
    if pa.types.is_struct(kind):
        return {"type": "record", "name": name, "fields": [_field(field, name, column) for field in kind]}
    if pa.types.is_map(kind) and pa.types.is_string(kind.key_type):
        return {"type": "map", "values": ["null", _schema(kind.item_type, name, column)]}
    if is_sequence(kind):
        return {"type": "array", "items": ["null", _schema(kind.value_type, name, column)]}
    if pa.types.is_decimal128(kind):
        return {"type": "bytes", "logicalType": "decimal", "precision": kind.precision, "scale": kind.scale}
    if pa.types.is_timestamp(kind):
        unit = {"ns": "nanos", "us": "micros"}.get(kind.unit, "millis")
        return {"type": "long", "logicalType": f"{'' if kind.tz else 'local-'}timestamp-{unit}"}
    if kind == pa.date32():
        return {"type": "int", "logicalType": "date"}
    if kind == pa.time64("us"):
        return {"type": "long", "logicalType": "time-micros"}
    if kind not in _PLAIN:
        raise codes.UNSUPPORTED_TYPE(
            f"Avro has no type for the {sql_type(kind).lower()} of column {column}.",
            "Cast the column to varchar in select().",
        )
    return _PLAIN[kind]


def _field(field: pa.Field, record: str, column: str) -> Any:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", field.name):
        raise codes.INVALID_NAME(
            f"{field.name!r} cannot name an Avro field, which has only the letters A to Z, digits and _.",
            "Rename it with AS in select().",
        )
    kind = _schema(field.type, f"{record}_{field.name.replace('_', '__')}", column or field.name)
    return {"name": field.name, "type": ["null", kind], "default": None}


def _nullable(values: pa.Array) -> pa.Array:
    present = _join(pa.scalar(b"\2", pa.large_binary()), _written(values))
    return pc.if_else(values.is_null(), pa.scalar(b"\0", present.type), present) if values.null_count else present


def _written(values: pa.Array) -> pa.Array:
    """Anything may stand for a null."""
    kind = values.type
    if pa.types.is_struct(kind):
        return _join(*map(_nullable, values.flatten()))
    if pa.types.is_nested(kind):
        return _blocks(values.cast(pa.list_(kind.field(0))) if pa.types.is_map(kind) else values, pa.types.is_map(kind))
    if pa.types.is_decimal(kind) or kind == pa.uint64():
        return _sized(_unscaled(values.cast(_UNSIGNED) if kind == pa.uint64() else values))
    if pa.types.is_string(kind) or pa.types.is_binary(kind):
        return _sized(values.cast(pa.large_binary()))
    if pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        numbers = pc.fill_null(values, pa.scalar(0).cast(kind)).to_numpy(zero_copy_only=False)
        return _pieces(numbers.view(np.uint8), np.full(len(numbers), numbers.itemsize))
    counts = values.view(pa.int32() if kind.bit_width == 32 else pa.int64()) if pa.types.is_temporal(kind) else values
    return _longs(pc.fill_null(counts.cast(pa.int64()), 0).to_numpy() * (1000 if kind == pa.timestamp("s") else 1))


def _blocks(lists: pa.Array, is_map: bool) -> pa.Array:
    counts, items = pc.fill_null(pc.list_value_length(lists), 0).to_numpy(), lists.flatten()
    written = _join(_written(items.flatten()[0]), _nullable(items.flatten()[1])) if is_map else _nullable(items)
    grouped = pa.LargeListArray.from_arrays(np.append(0, np.cumsum(counts)), written)
    ends = _pieces(np.zeros(len(counts), np.uint8), counts > 0)
    return _join(_longs(counts), pc.binary_join(grouped, _EMPTY), ends)


def _unscaled(decimals: pa.Array) -> pa.Array:
    """In as few bytes as Java writes."""
    octets = np.frombuffer(decimals.buffers()[1] or b"", np.uint8, (decimals.offset + len(decimals)) * 16)
    octets = octets.reshape(-1, 16)[decimals.offset :, ::-1] * mask(decimals.is_valid())[:, None]
    repeats = octets[:, :-1] == np.where(octets[:, 1:] > 127, 255, 0)
    sizes = 16 - np.logical_and.accumulate(repeats, axis=1).sum(axis=1)
    return _pieces(octets[np.arange(16) >= 16 - sizes[:, None]], sizes)


def _sized(values: pa.Array) -> pa.Array:
    return _join(_longs(pc.fill_null(pc.binary_length(values), 0).to_numpy()), values)


def _longs(numbers: Any) -> pa.Array:
    numbers = numbers.astype(np.int64)
    zigzag = ((numbers << 1) ^ (numbers >> 63)).view(np.uint64)
    shifts = np.arange(0, max(int(zigzag.max(initial=0)).bit_length(), 1), 7, dtype=np.uint64)
    rests = zigzag[:, None] >> shifts
    used = (rests > 0) | (shifts == 0)
    octets = (rests.astype(np.uint8) & 127) | ((rests > 127).view(np.uint8) << 7)
    return _pieces(octets[used], used.sum(axis=1))


def _pieces(data: Any, sizes: Any) -> pa.Array:
    buffers = [None, pa.py_buffer(np.append(0, np.cumsum(sizes, dtype=np.int64))), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(sizes), buffers)


def _join(*parts: Any) -> pa.Array:
    return pc.binary_join_element_wise(*parts, _EMPTY)
