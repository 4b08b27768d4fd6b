"""The values or keys of messages as structs, for formats whose messages are not all read in the same way.

With a registry, a message begins with a zero byte and its schema's id, and in Protobuf then with the path of its type.
Those that begin alike are decoded together.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.connectors.kafka.registry import Definition, NoSuchSchema, Registry
from dstream.core import codes
from dstream.core.errors import JobError
from dstream.core.extras import need
from dstream.core.task import Task
from dstream.formats import json_records
from dstream.formats.avro import reading, schemas
from dstream.formats.avro.cursor import Cursor
from dstream.formats.locale import PLAIN
from dstream.formats.logical_types import fitted
from dstream.formats.records import Values, fault_where, first_bytes, first_fault, mask, struct_of
from dstream.formats.values import read_values
from dstream.graph.rejects import warn

NULL_KEY = b"\0"
"""Stands for a null in an updating stream, since a message without a key replaces no other."""

_HEAD_BYTES = 5
_DEEPEST_TYPE = 32
_NO_HEAD = "it does not begin with a zero byte and a schema's id, as with a schema registry it must"
_HAS_HEAD = "it begins as if its schema were in a registry, which schemaRegistry=... would name: "


class Decoder(Protocol):
    """It is pickled for workers."""

    def read(self, task: Task, messages: pa.Array, wanted: pa.Schema) -> Values:
        """A struct of the `wanted` columns, or a fault, for each of these binary values, none of which is null."""


@functools.lru_cache(maxsize=256)
def parsed(definition: Definition) -> Any:
    """An Avro type, or a Protobuf message's."""
    if definition.kind == "AVRO":
        return schemas.parse([text for _, text in definition.texts])
    if definition.kind == "PROTOBUF":
        return protobuf().Message(definition.texts, definition.path)
    raise codes.INVALID_SCHEMA(f"the schema is of the kind {definition.kind}, and neither Avro nor Protobuf.")


def protobuf() -> Any:
    """The module that reads it, which needs optional libraries."""
    return need("dstream.formats.protobuf", "protobuf", "kafkaStream")


def is_record(definition: Definition) -> bool:
    """Whether its values have fields. An Avro schema may also be that of one bare value."""
    return definition.kind != "AVRO" or (parsed(definition).kind == "record" and not parsed(definition).logical)


def columns_of(definition: Definition, name: str = "value") -> pa.Schema:
    """Its fields, or else one column of that name."""
    return pa.schema(_record(definition, name).arrow) if definition.kind == "AVRO" else parsed(definition).columns


def split(messages: pa.Array, kind: str) -> tuple[pa.Array, pa.Array]:
    """Each message's head, which is null if it has none, and its body."""
    cursor = Cursor.over(messages)
    starts = cursor.skip(_HEAD_BYTES)
    cursor.fail(first_bytes(messages) != 0, "")
    counts = cursor.index(_DEEPEST_TYPE, "") if kind == "PROTOBUF" else starts[:0]
    for depth in range(counts.max(initial=0)):
        (deeper := cursor.pick(some := np.flatnonzero(counts > depth))).longs()
        cursor.at[some] = deeper.at
    sizes, cursor.at = cursor.at - starts, starts
    heads, faults = cursor.binary(sizes), cursor.all_faults()
    return heads if faults is None else pc.if_else(faults.is_null(), heads, None), cursor.binary(cursor.end - cursor.at)


def named_by(head: bytes, registry: Registry) -> Definition:
    """The schema that a message's head names."""
    definition = registry.by_id(int.from_bytes(head[1:_HEAD_BYTES]))
    cursor, numbers = Cursor.over(pa.array([head[_HEAD_BYTES:]])), []
    while cursor.at[0] < cursor.end[0]:
        numbers.append(int(cursor.longs()[0]))
    return definition._replace(path=tuple(numbers[1:] or numbers))  # A count of none stands for the first type.


def in_groups(labels: pa.Array, read: Callable[[Any, Any], Values]) -> Values:
    """Call `read` with each label and the places that have it, and put the results in the labels' order."""
    encoded = labels.dictionary_encode(null_encoding="encode")
    if len(distinct := encoded.dictionary.to_pylist()) == 1:
        return read(distinct[0], slice(None))
    numbers = encoded.indices.to_numpy()
    order = np.argsort(numbers, kind="stable")
    parts = list(map(read, distinct, np.split(order, np.cumsum(np.bincount(numbers))[:-1])))
    back = np.argsort(order)
    array = pa.concat_arrays([part.array for part in parts]).take(back)
    if all(part.faults is None for part in parts):
        return Values(array)
    faults = (pa.nulls(len(part.array), pa.string()) if part.faults is None else part.faults for part in parts)
    return Values(array, pa.concat_arrays(list(faults)).take(back))


def among(values: pa.Array, places: Any) -> pa.Array:
    """Those at the places that `in_groups` gives."""
    return values if isinstance(places, slice) else values.take(places)


def refused(count: int, kind: pa.DataType, reason: str) -> Values:
    """So many values that all have one fault."""
    return Values(pa.nulls(count, kind), pa.repeat(reason, count))


def warn_of_new_fields(task: Task, names: list[str], *, updates: bool = False) -> None:
    """For columns that the user did not choose."""
    if names:
        again = ", until you read the topic again by running once with --reset and the source's name" * updates
        warn(
            task,
            f"Kafka messages have the new field {names[0]}, which is left out. To read it, pass schema=... "
            f"Rows that were read before then lack its values{again}",
        )


def warn_of_absent_fields(task: Task, wanted: Iterable[str], present: Iterable[str]) -> None:
    """A column may be misspelled, or have been dropped."""
    known = set(map(str.lower, present))
    for name in (name for name in wanted if name.lower() not in known):
        warn(task, f"Kafka messages lack the field {name}, which is read as null")


@dataclass(frozen=True)
class Binary:
    """Avro or Protobuf, as `kind` says. Without a `reader`, fields go to columns by name.

    Without a `registry`, the reader's schema is the writer's too. If it is `inferred`, new fields are told of.
    The columns `in_key` need not be in the value.
    """

    kind: str
    registry: Registry | None
    reader: Definition | None
    inferred: bool = False
    in_key: tuple[str, ...] = ()

    def read(self, task: Task, messages: pa.Array, wanted: pa.Schema) -> Values:
        return self.each_writer(messages, pa.struct(wanted), functools.partial(self.decode, task, wanted))

    def each_writer(
        self, messages: pa.Array, kind: pa.DataType, decode: Callable[[pa.Array, Definition], Values]
    ) -> Values:
        """Call `decode` with the bodies that each schema has written."""
        if (registry := self.registry) is None:
            assert self.reader is not None
            array, faults = decode(messages, self.reader)
            if faults is not None:
                has_head = (first_bytes(messages) == 0) & (pc.binary_length(messages).to_numpy() > _HEAD_BYTES)
                faults = pc.if_else(has_head, pc.binary_join_element_wise(_HAS_HEAD, faults, ""), faults)
            return Values(array, faults)
        heads, bodies = split(messages, self.kind)

        def read(head: bytes | None, places: Any) -> Values:
            own = among(bodies, places)
            if head is None:
                return refused(len(own), kind, _NO_HEAD)
            id = int.from_bytes(head[1:_HEAD_BYTES])
            try:
                if (writer := named_by(head, registry)).kind != self.kind:
                    return refused(len(own), kind, f"its schema {id} is {writer.kind.title()}, not {self.kind.title()}")
                parsed(writer)
            except NoSuchSchema:
                return refused(len(own), kind, f"the registry has no schema with the id {id}")
            except JobError as error:
                if error.code not in (codes.INVALID_SCHEMA.name, codes.UNSUPPORTED_TYPE.name):
                    raise
                return refused(len(own), kind, f"its schema {id}: {str(error).splitlines()[0]}")
            return decode(own, writer)

        return in_groups(heads, read)

    def decode(self, task: Task, wanted: pa.Schema, bodies: pa.Array, writer: Definition) -> Values:
        """The bodies that one schema has written."""
        kind, read = pa.struct(wanted), self._avro if self.kind == "AVRO" else self._protobuf
        values, new = read(bodies, writer, wanted)
        if values is None:
            return refused(len(bodies), kind, f"it is a message of another type, with the fields {', '.join(new)}")
        warn_of_new_fields(task, new if self.inferred else [])
        if self.reader is None and is_record(writer):
            fields = parsed(writer).fields if self.kind == "AVRO" else ()
            aliases = [alias for field in fields for alias in field.aliases]
            warn_of_absent_fields(task, wanted.names, [*columns_of(writer).names, *aliases, *self.in_key])
        return fitted(values, kind) if wanted.names else values

    def _avro(self, bodies: pa.Array, writer: Definition, wanted: pa.Schema) -> tuple[Values | None, list[str]]:
        """Nothing if the writer has none of the reader's fields; and the writer's fields that the reader lacks."""
        name = wanted.names[0] if len(wanted) == 1 else "value"
        written, reader = _record(writer, name), _record(self.reader, name) if self.reader else None
        known = reader.fields if reader else ()
        new = [field.name for field in written.fields if not reading.counterpart(field, known)]
        if reader and len(new) == len(written.fields) > 0:
            return None, new
        fields = (schemas.Field(field.name, schemas.of_column(field.type)) for field in wanted)
        chosen = [(reading.counterpart(field, known) or field)._replace(name=field.name) for field in fields]
        return reading.read(bodies, written, schemas.record(chosen)), new

    def _protobuf(self, bodies: pa.Array, writer: Definition, wanted: pa.Schema) -> tuple[Values | None, list[str]]:
        written, reader = parsed(writer), parsed(self.reader or writer)
        if written.descriptor.name != reader.descriptor.name:
            return None, [field.name for field in written.descriptor.fields]
        new = [f.name for f in written.descriptor.fields if f.number not in reader.descriptor.fields_by_number]
        array, faults = written.read(bodies, reader, {name.lower() for name in wanted.names})
        no_tag = (first_bytes(bodies) < 8) & (pc.binary_length(bodies).to_numpy() > 0)
        return Values(array, first_fault([fault_where(no_tag, "it is not valid Protobuf"), faults])), new


class TextKeys:
    """Keys as `toKafka` writes them: one column as its text or bytes, and several as a JSON array.

    A JSON object of just those columns is read too, unless the one column is text, which could itself be such JSON.
    """

    def read(self, task: Task, messages: pa.Array, wanted: pa.Schema) -> Values:
        kind, none = pa.struct(wanted), np.zeros(len(messages), bool)
        keys = pc.if_else(pc.equal(messages, NULL_KEY), None, messages)
        if wanted.types == [pa.binary()]:
            return struct_of({wanted.names[0]: Values(keys)}, none, kind)
        texts, faults = fitted(Values(keys), pa.string())
        if wanted.types == [pa.string()]:
            return Values(pa.StructArray.from_arrays([texts], fields=list(wanted)), faults)
        is_json = mask(pc.match_substring_regex(texts, r"^\s*[\[{]")) & json_records.is_valid(texts)
        nested = pc.if_else(is_json, texts, None)
        found = json_records.texts_under(nested, wanted.names, False, wanted.names)
        is_whole = np.logical_and.reduce([mask(part.is_valid()) for part in found.values()])
        more = mask(pc.greater(pc.list_value_length(json_records.children(nested, "$.*", False)), len(wanted)))
        faults = first_fault([faults, fault_where(is_whole & more, f"it has fields beyond {', '.join(wanted.names)}")])
        if len(wanted) == 1:
            parts = [pc.coalesce(found[wanted.names[0]], texts)]
        else:
            places = json_records.extract(nested, list(map(str, range(len(wanted)))), False)
            parts = [pc.coalesce(found[name], part) for name, part in zip(wanted.names, places, strict=True)]
            sizes = pc.list_value_length(json_records.children(nested, "$[*]", False))
            unfit = ~(is_whole | mask(pc.equal(sizes, len(wanted))))
            faults = first_fault([faults, fault_where(unfit, f"it is no JSON array or object of {len(wanted)} values")])
        locale = replace(PLAIN, json=True)
        fields = {f.name: read_values(part, f.type, locale) for f, part in zip(wanted, parts, strict=True)}
        array, own = struct_of(fields, none, kind)
        return Values(array, first_fault([faults, own]))


def _record(definition: Definition, name: str) -> schemas.Type:
    """A bare value has the same bytes as a record that holds only it."""
    kind = parsed(definition)
    return kind if is_record(definition) else schemas.record([schemas.Field(name, kind)])
