"""Debezium's change events, each as the row after the change and the hidden columns that say what to do with it.

The row before a change is never read, since PostgreSQL by default logs only its key.
"""

import base64
import contextlib
import functools
import hashlib
import json
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.connectors.kafka.decoders import (
    Binary,
    among,
    in_groups,
    parsed,
    refused,
    warn_of_absent_fields,
    warn_of_new_fields,
)
from dstream.connectors.kafka.registry import Definition
from dstream.core.change_events import GONE, LOG_POSITION, unavailable
from dstream.core.columns import visible
from dstream.core.task import Task
from dstream.expr.database import SqlError
from dstream.formats import connect_json, json_records
from dstream.formats.avro import schemas
from dstream.formats.connect_json import Schema, Spelling
from dstream.formats.locale import PLAIN
from dstream.formats.logical_types import fitted
from dstream.formats.records import (
    Mask,
    Values,
    all_begin_with,
    fault_where,
    first_fault,
    is_sequence,
    mask,
    matches,
    struct_of,
    within,
)
from dstream.formats.values import read_values

TRUNCATED = "the table was truncated"
NO_EVENT = "it is no change event of Debezium's, which has an op of c, r, u or d, and the row after it"

_SOURCE = ["connector", "lsn", "ts_ms", "txId"]

# What stands for a large value that an update did not change, which PostgreSQL does not log, in each type.
_TEXT = "__debezium_unavailable_value"
_BYTES = _TEXT.encode()
_BASE64 = base64.b64encode(_BYTES).decode()
_UUID = str(uuid.UUID(bytes=hashlib.md5(_BYTES, usedforsecurity=False).digest(), version=3))
_LISTS: list[list[Any]] = [[_TEXT], [_BASE64], [_UUID], list(_BYTES)]
_PLACEHOLDERS = [_TEXT, _BASE64, _BYTES.hex()]
_PLACEHOLDERS += [json.dumps(value, separators=(",", ":")) for value in (*_LISTS, {_TEXT: _TEXT})]


def hidden_columns(columns: pa.Schema) -> list[pa.Field]:
    """Those that a decoder gives beside these."""
    flags = [unavailable(field.name) for field in columns if _can_be_large(field.type)]
    return [*(pa.field(name, pa.int64()) for name in LOG_POSITION), *(pa.field(name, pa.bool_()) for name in flags)]


def unwrapped(messages: pa.Array) -> tuple[pa.Array, Values]:
    """The Connect schema of each JSON message, if it has one, and the object that it holds."""
    texts, faults = fitted(Values(messages), pa.string())
    try:
        envelopes, payloads = json_records.extract(texts, ["schema", "payload"], True)
    except SqlError:
        texts, valid = json_records.validated(texts)
        texts, faults = (
            pc.if_else(valid, texts, None),
            first_fault([faults, fault_where(~valid, "it is not valid JSON")]),
        )
        envelopes, payloads = json_records.extract(texts, ["schema", "payload"], True)
    is_wrapped = mask(pc.starts_with(envelopes, '{"')) & mask(payloads.is_valid())
    objects = _objects(pc.if_else(is_wrapped, payloads, texts))
    return pc.if_else(is_wrapped, envelopes, None), Values(objects, faults)


def rows_after(events: pa.Array) -> pa.Array:
    """The row after each change, as a JSON object."""
    return _objects(json_records.extract(events, ["after"], True)[0])


@functools.lru_cache(maxsize=64)
def row_schema(text: str, field: str | None = "after") -> Schema | None:
    """The struct that a Connect schema has as a `field`, or else that it is. Nothing if there is none."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        schema = connect_json.fields_of(json.loads(text))[field] if field else json.loads(text)
        return schema if pa.types.is_struct(connect_json.column_type(schema)) else None
    return None


def row_type(definition: Definition) -> schemas.Type | None:
    """That of the table's rows, if this is the Avro schema of change events."""
    fields = {field.name: field.type.plain for field in parsed(definition).fields} if definition.kind == "AVRO" else {}
    return fields["after"] if "op" in fields and "after" in fields and fields["after"].kind == "record" else None


@dataclass(frozen=True)
class JsonKeys:
    """A key must have exactly the columns that are wanted, or two rows could be taken for one."""

    spelling: Spelling

    def read(self, task: Task, messages: pa.Array, wanted: pa.Schema) -> Values:
        texts, (objects, faults) = unwrapped(messages)
        kind, other = pa.struct(wanted), f"it is no JSON object of just {', '.join(wanted.names)}"

        def read(text: str | None, places: Any) -> Values:
            own = among(objects, places)
            if (schema := row_schema(text, None) if text else None) is None and text:
                return refused(len(own), kind, other)
            columns, _ = _columns(own, schema, wanted, self.spelling)
            return struct_of(columns, np.zeros(len(own), bool), kind)

        array, own_faults = in_groups(texts, read)
        unfit = ~mask(pc.equal(pc.list_value_length(json_records.children(objects, "$.*", False)), len(wanted)))
        if (unknown := json_records.unknown_key_faults(objects, wanted.names)) is not None:
            unfit |= mask(unknown.is_valid())
        return Values(array, first_fault([faults, fault_where(unfit, other), own_faults]))


@dataclass(frozen=True)
class JsonEvents:
    """With or without the schema envelope. `inferred` has the table's columns, unless the user chose them."""

    spelling: Spelling
    inferred: tuple[str, ...] = ()

    def read(self, task: Task, messages: pa.Array, wanted: pa.Schema) -> Values:
        texts, (objects, faults) = unwrapped(messages)
        array, own = in_groups(texts, lambda text, places: self._read(task, among(objects, places), text, wanted))
        return Values(array, first_fault([faults, own]))

    def _read(self, task: Task, objects: pa.Array, text: str | None, wanted: pa.Schema) -> Values:
        if (schema := row_schema(text) if text else None) is None and text:
            return refused(len(objects), pa.struct(wanted), NO_EVENT)
        if self.inferred:
            new = [name for name in connect_json.fields_of(schema) if name not in self.inferred]
            warn_of_new_fields(task, new, updates=True)
        ops, after, source = json_records.extract(objects, ["op", "after", "source"], True)
        columns, flags = _columns(after := _objects(after), schema, visible(wanted), self.spelling)
        if after.null_count < len(after):
            warn_of_absent_fields(task, visible(wanted).names, json_records.keys_of(after.drop_null()[:1]))
        place = json_records.extract(_objects(source), _SOURCE, False)
        return _events(pc.ascii_trim(ops, '"'), mask(after.is_valid()), columns, flags, place, wanted)


@dataclass(frozen=True)
class AvroEvents:
    """`inferred` is as for `JsonEvents`."""

    binary: Binary
    inferred: tuple[str, ...] = ()

    def read(self, task: Task, messages: pa.Array, wanted: pa.Schema) -> Values:
        return self.binary.each_writer(messages, pa.struct(wanted), functools.partial(self._read, task, wanted))

    def _read(self, task: Task, wanted: pa.Schema, bodies: pa.Array, writer: Definition) -> Values:
        if (row := row_type(writer)) is None:
            return refused(len(bodies), pa.struct(wanted), NO_EVENT)
        if self.inferred:
            new = [field.name for field in row.fields if field.name not in self.inferred]
            warn_of_new_fields(task, new, updates=True)
        warn_of_absent_fields(task, visible(wanted).names, [field.name for field in row.fields])
        source = pa.struct(dict.fromkeys(_SOURCE, pa.string()))
        envelope = pa.schema({"op": pa.string(), "after": pa.struct(visible(wanted)), "source": source})
        structs, faults = self.binary.decode(task, envelope, bodies, writer)
        ops, after, place = structs.flatten()
        given = dict(zip(after.type.names, after.flatten(), strict=True))
        flags = {name: _is_placeholder(values) for name, values in given.items() if unavailable(name) in wanted.names}
        columns = {name: Values(_without(values, flags.get(name))) for name, values in given.items()}
        array, own = _events(ops, mask(after.is_valid()), columns, flags, place.flatten(), wanted)
        return Values(array, first_fault([faults and pc.replace_substring(faults, "column after: ", "column "), own]))


@dataclass(frozen=True)
class AvroKeys:
    """As for `JsonKeys`, a key must have exactly the columns that are wanted."""

    binary: Binary

    def read(self, task: Task, messages: pa.Array, wanted: pa.Schema) -> Values:
        def read(bodies: pa.Array, writer: Definition) -> Values:
            if {field.name.lower() for field in parsed(writer).fields} != set(map(str.lower, wanted.names)):
                return refused(len(bodies), pa.struct(wanted), f"it is no record of just {', '.join(wanted.names)}")
            return self.binary.decode(task, wanted, bodies, writer)

        return self.binary.each_writer(messages, pa.struct(wanted), read)


def _can_be_large(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.binary()) or pa.types.is_nested(kind)


def _objects(texts: pa.Array) -> pa.Array:
    """Of valid JSON texts, with null for any other value."""
    return texts if all_begin_with(texts, b"{") else _without(texts, ~matches(texts, r"^\s*\{"))


def _without(values: pa.Array, dropped: Mask | None) -> pa.Array:
    return (
        values if dropped is None or not dropped.any() else values.take(pa.array(np.arange(len(values)), mask=dropped))
    )


def _columns(
    objects: pa.Array, schema: Schema | None, wanted: pa.Schema, spelling: Spelling
) -> tuple[dict[str, Values], dict[str, Mask]]:
    """The values of each column, and which of them are placeholders."""
    texts, columns, flags = json_records.texts_under(objects, wanted.names, False, wanted.names), {}, {}
    for field in wanted:
        if _can_be_large(field.type):
            flags[field.name] = mask(pc.is_in(texts[field.name], pa.array(_PLACEHOLDERS)))
        known, given = _without(texts[field.name], flags.get(field.name)), connect_json.field_named(schema, field.name)
        columns[field.name] = connect_json.read(known, given, field.type, spelling.of(field.name))
    return columns, flags


def _is_placeholder(values: pa.Array) -> Mask:
    kind = values.type
    if kind in (pa.string(), pa.binary()):
        return mask(pc.is_in(values.cast(pa.binary()), pa.array(_PLACEHOLDERS, pa.binary())))
    if pa.types.is_map(kind) and kind.key_type == pa.string():
        return mask(pc.map_lookup(values, _TEXT, "first").is_valid())
    if is_sequence(kind) and kind.value_type in (pa.string(), pa.binary()):
        texts = pc.binary_join(values.cast(pa.list_(pa.binary())), b",")
        return mask(pc.is_in(texts, pa.array([_TEXT, _UUID], pa.binary())))
    found = np.zeros(len(values), bool)
    if is_sequence(kind) and (pa.types.is_integer(item := kind.value_type) or item == pa.date32()):
        found = mask(pc.equal(pc.list_value_length(values), len(_BYTES))).copy()
        items = values.filter(found).flatten()
        numbers = items.view(pa.int32()) if item == pa.date32() else items
        found[found] = (pc.fill_null(numbers, 0).to_numpy().reshape(-1, len(_BYTES)) == list(_BYTES)).all(axis=1)
    return found


def _events(
    ops: pa.Array,
    has_row: Mask,
    columns: Mapping[str, Values],
    flags: Mapping[str, Mask],
    source: list[pa.Array],
    wanted: pa.Schema,
) -> Values:
    is_gone, is_snapshot, is_truncate = (mask(pc.equal(ops, op)) for op in "drt")
    is_sound = is_gone | (mask(pc.is_in(ops, pa.array(["c", "r", "u"]))) & has_row)
    is_logged = mask(pc.equal(source[0], "postgresql")) & ~is_snapshot
    found = {name: values.array for name, values in columns.items()} | {GONE: pa.array(is_gone)}
    found |= {unavailable(name): pa.array(flag) for name, flag in flags.items()}
    for name, texts in zip(LOG_POSITION, source[1:], strict=True):
        found[name] = read_values(_without(texts, ~is_logged), pa.int64(), PLAIN).array
    arrays = [found[f.name] if f.name in found else pa.nulls(len(ops), f.type) for f in wanted]
    faults = [fault_where(is_truncate, TRUNCATED), fault_where(~is_sound, NO_EVENT)]
    faults += [within(f"column {name}: ", values).faults for name, values in columns.items()]
    return Values(pa.StructArray.from_arrays(arrays, fields=list(wanted)), first_fault(faults))
