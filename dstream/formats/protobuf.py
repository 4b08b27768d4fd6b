"""Protobuf messages that share a writer's schema, as the columns of a reader's. Fields are matched by number.

ptars decodes them in bulk. A field that no column could hold, since its type contains itself, is given to ptars as
bytes, and then becomes JSON text.
"""

import base64
import contextlib
import functools
import importlib
import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import ptars
import pyarrow as pa
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from google.protobuf.message import DecodeError

from dstream.core import codes
from dstream.core.ordering import inputs_first
from dstream.formats import logical_types
from dstream.formats.records import Values, entries_of, first_fault, list_of, mask, struct_of

_CONFIG = ptars.PtarsConfig(timestamp_unit="us", time_unit="us", duration_unit="us", enum_repr="string")
_ALWAYS_JSON = {f"google.protobuf.{name}" for name in ("Struct", "Value", "ListValue")}
_CONFLUENT = "confluent_kafka.schema_registry.confluent"


def files_of(descriptor: Any) -> tuple[list[tuple[str, str]], list[int]]:
    """What `Message` takes, for the descriptor of a generated class."""
    files = inputs_first([descriptor.file], lambda file: file.dependencies)
    return [(file.name, base64.b64encode(file.serialized_pb).decode()) for file in files], _path(descriptor)


class Message:
    """The type at `path` in the last of `files`: names, and descriptors in base64, each after those that it imports."""

    def __init__(self, files: Sequence[tuple[str, str]], path: Sequence[int]) -> None:
        self._whole, self._flat = descriptor_pool.DescriptorPool(), descriptor_pool.DescriptorPool()
        self._added: set[str] = set()
        try:
            for name, text in files:
                self._add(name, base64.b64decode(text))
            found = self._whole.FindFileByName(files[-1][0])
            for index in path:
                found = _messages(found, _proto(found))[index]
        except (ValueError, TypeError, LookupError, ImportError, DecodeError) as error:
            raise codes.INVALID_SCHEMA(f"cannot read the Protobuf schema: {error}.") from None
        self.descriptor = found
        self._handlers = ptars.HandlerPool([self._flat.FindFileByName(name) for name in self._added], _CONFIG)

    @functools.cached_property
    def columns(self) -> pa.Schema:
        """One for each field."""
        return pa.schema(self.read(pa.array([b""]), self, None).array.type)

    def path_of(self, name: str) -> list[int] | None:
        """That of the type with this full name, if the same file declares it."""
        with contextlib.suppress(KeyError):
            found = self._whole.FindMessageTypeByName(name)
            return _path(found) if found.file is self.descriptor.file else None
        return None

    def read(self, messages: pa.Array, reader: "Message", names: Collection[str] | None) -> Values:
        """Structs of the reader's fields: all, or those that have these `names` in lower case."""
        decoded = self._decode(messages, self.descriptor)
        found = reader._struct(decoded.array, self.descriptor, reader.descriptor, names)
        return Values(found.array, first_fault([decoded.faults, found.faults]))

    def _add(self, name: str, serialized: bytes) -> None:
        if name in self._added:
            return
        self._added.add(name)
        file = descriptor_pb2.FileDescriptorProto.FromString(serialized)
        file.name = name
        for imported in (imported for imported in file.dependency if imported not in self._added):
            self._add(imported, _well_known(imported))
        whole = self._whole.AddSerializedFile(file.SerializeToString())
        for message, proto in _all_messages(whole, file):
            for field in (field for field in proto.field if _is_json(message.fields_by_name[field.name])):
                field.type = field.TYPE_BYTES
                field.ClearField("type_name")
                is_single = field.label != field.LABEL_REPEATED and not proto.options.map_entry
                if (
                    file.syntax == "proto3" and is_single and not field.HasField("oneof_index")
                ):  # It may still be unset.
                    field.proto3_optional, field.oneof_index = True, len(proto.oneof_decl)
                    proto.oneof_decl.add(name=f"_{field.name}")
        self._flat.Add(file)

    def _decode(self, messages: pa.Array, descriptor: Any) -> Values:
        """One bad message fails them all, so the bad ones are found by halving."""
        handler = self._handlers.get_for_message(self._flat.FindMessageTypeByName(descriptor.full_name))
        faults: dict[int, str] = {}

        def decode(start: int, end: int) -> list[pa.Array]:
            try:
                return [handler.array_to_record_batch(messages[start:end]).to_struct_array()]
            except ValueError as error:
                if end - start > 1:
                    return decode(start, (start + end) // 2) + decode((start + end) // 2, end)
                faults[start] = str(error).replace("failed to decode Protobuf message", "it is not valid Protobuf")
                return [handler.array_to_record_batch(pa.array([b""])).to_struct_array()]

        array = pa.concat_arrays(decode(0, len(messages)))
        return Values(array, pa.array(map(faults.get, range(len(messages))), pa.string()) if faults else None)

    def _struct(self, structs: pa.Array, written: Any, wanted: Any, names: Collection[str] | None = None) -> Values:
        """`wanted` is one of this schema's types."""
        given, fields = dict(zip(structs.type.names, structs.flatten(), strict=True)), {}
        for field in (field for field in wanted.fields if names is None or field.name.lower() in names):
            if source := written.fields_by_number.get(field.number):
                fields[field.name] = self._field(given[source.name], source, field)
            else:
                default = self._field(self._decode(pa.array([b""]), wanted).array.field(field.name), field, field)
                fields[field.name] = Values(default.array.take(np.zeros(len(structs), np.int64)))
        if not fields:
            return Values(pa.repeat(pa.scalar({}, pa.struct([])), len(structs)))
        return struct_of(fields, mask(structs.is_null()), pa.struct({n: v.array.type for n, v in fields.items()}))

    def _field(self, values: pa.Array, written: Any, wanted: Any) -> Values:
        if pa.types.is_map(values.type):
            shape, entry = values.cast(pa.list_(values.type.field(0))), written.message_type.fields_by_name["value"]
            keys, items = shape.flatten().flatten()
            found = self._value(items, entry, wanted.message_type.fields[1] if _is_map(wanted) else entry)
            return list_of(shape, entries_of(Values(keys), found), pa.map_(keys.type, found.array.type))
        if pa.types.is_list(values.type):
            found = self._value(values.flatten(), written, wanted)
            return list_of(values, found, pa.list_(found.array.type))
        return self._value(values, written, wanted)

    def _value(self, values: pa.Array, written: Any, wanted: Any) -> Values:
        kind = written.message_type
        if _is_json(written):
            return _as_json(values, kind)
        if pa.types.is_timestamp(values.type):
            return logical_types.timestamps("us", logical_types.INSTANT, values.view(pa.int64()))
        if pa.types.is_duration(values.type):
            return logical_types.intervals(values.view(pa.int64()))
        if kind and kind.full_name == "confluent.type.Decimal":
            return logical_types.fitted(logical_types.scaled_decimals(values), logical_types.ANY_DECIMAL)
        if pa.types.is_struct(values.type) and wanted.message_type and not _is_json(wanted):
            return self._struct(values, kind, wanted.message_type)
        return Values(values)


def _well_known(name: str) -> bytes:
    """A file that a registry takes for granted."""
    if re.fullmatch(r"google/(protobuf|type)/\w+\.proto", name):
        module = name.removesuffix(".proto").replace("/", ".")
    elif re.fullmatch(r"confluent/(meta|type/decimal)\.proto", name):
        module = f"{_CONFLUENT}.meta" if "meta" in name else f"{_CONFLUENT}.type.decimal"
    else:
        raise ValueError(f"it imports {name}, to which it has no reference")
    return importlib.import_module(f"{module}_pb2").DESCRIPTOR.serialized_pb


def _path(descriptor: Any) -> list[int]:
    outer = descriptor.containing_type or descriptor.file
    before = _path(outer) if descriptor.containing_type else []
    return [*before, _messages(outer, _proto(outer)).index(descriptor)]


def _proto(descriptor: Any) -> Any:
    is_file = hasattr(descriptor, "message_types_by_name")
    descriptor.CopyToProto(
        proto := descriptor_pb2.FileDescriptorProto() if is_file else descriptor_pb2.DescriptorProto()
    )
    return proto


def _inner(proto: Any) -> Any:
    return proto.message_type if hasattr(proto, "message_type") else proto.nested_type


def _messages(outer: Any, proto: Any) -> list[Any]:
    """The types that a file or a message declares, in order."""
    by_name = outer.message_types_by_name if hasattr(proto, "message_type") else outer.nested_types_by_name
    return [by_name[inner.name] for inner in _inner(proto)]


def _all_messages(outer: Any, proto: Any) -> Iterator[tuple[Any, Any]]:
    for message, inner in zip(_messages(outer, proto), _inner(proto), strict=True):
        yield message, inner
        yield from _all_messages(message, inner)


def _is_map(field: Any) -> bool:
    return field.message_type is not None and field.message_type.GetOptions().map_entry


def _is_json(field: Any) -> bool:
    if (kind := field.message_type) is None or _is_map(field):
        return False
    reached, left = set(), [kind]
    while left:
        reached.add((one := left.pop()).full_name)
        left += [f.message_type for f in one.fields if f.message_type and f.message_type.full_name not in reached]
    return kind.full_name in _ALWAYS_JSON or not kind.fields or field.containing_type.full_name in reached


def _as_json(values: pa.Array, descriptor: Any) -> Values:
    parse, texts, faults = message_factory.GetMessageClass(descriptor).FromString, [], []
    for data in values.to_pylist():
        text = fault = None
        try:
            if data is not None:
                text = json.dumps(json_format.MessageToDict(parse(data), preserving_proto_field_name=True))
        except (DecodeError, ValueError, TypeError, json_format.Error) as error:
            fault = f"it is no valid {descriptor.full_name}: {error}"
        texts.append(text)
        faults.append(fault)
    return Values(pa.array(texts, pa.string()), pa.array(faults, pa.string()) if any(faults) else None)
