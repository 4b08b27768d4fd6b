"""Protobuf messages as rows. Their classes are made from descriptors, as protoc's are."""

import datetime as dt
import json
import random
from decimal import Decimal

import pyarrow as pa
from confluent_kafka.schema_registry.confluent.type import decimal_pb2
from google.protobuf import (
    descriptor_pb2,
    descriptor_pool,
    duration_pb2,
    message_factory,
    struct_pb2,
    text_format,
    timestamp_pb2,
    wrappers_pb2,
)

from dstream.formats.protobuf import Message, files_of
from tests.errors import raises

KNOWN = [module.DESCRIPTOR for module in (timestamp_pb2, duration_pb2, wrappers_pb2, struct_pb2, decimal_pb2)]


def field(name, number, kind, more=""):
    named = f'type_name: "{kind}"' if kind.startswith(".") else f"type: TYPE_{kind.upper()}"
    return f'field {{ name: "{name}" number: {number} {named} {more} }}'


def message_class(*fields):
    """`Outer.Order`, which is not the first type of its file, and may use `Place` from another."""
    place = f'name: "place.proto" message_type {{ name: "Place" {field("city", 1, "string")} }}'
    order = f"""name: "order.proto" dependency: {json.dumps(["place.proto", *(file.name for file in KNOWN)])}
        enum_type {{ name: "Size" value {{ name: "SMALL" number: 0 }} value {{ name: "LARGE" number: 1 }} }}
        message_type {{ name: "First" }}
        message_type {{ name: "Outer" nested_type {{ name: "Order" {" ".join(fields)} }} }}"""
    pool = descriptor_pool.DescriptorPool()
    for file in KNOWN:
        pool.AddSerializedFile(file.serialized_pb)
    for text in (place, order):
        pool.Add(text_format.Parse(f'syntax: "proto3" {text}', descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Outer.Order"))


REPEATED = "label: LABEL_REPEATED"
Rich = message_class(
    field("id", 1, "uint64"),
    field("size", 2, ".Size"),
    field("places", 3, ".Place", REPEATED),
    field("counts", 4, ".Outer.Order.CountsEntry", REPEATED),
    field("at", 5, ".google.protobuf.Timestamp"),
    field("wait", 6, ".google.protobuf.Duration"),
    field("tip", 7, ".google.protobuf.Int32Value"),
    field("extra", 8, ".google.protobuf.Struct"),
    field("parent", 9, ".Outer.Order"),
    field("price", 10, ".confluent.type.Decimal"),
    field("card", 11, "string", "oneof_index: 0"),
    field("cash", 12, "sint32", "oneof_index: 0"),
    'oneof_decl { name: "payment" }',
    f'nested_type {{ name: "CountsEntry" {field("key", 1, "string")} {field("value", 2, "int32")}',
    "options { map_entry: true } }",
)
FULL = Rich(
    id=2**64 - 1,
    size="LARGE",
    places=[{"city": "Oslo"}],
    counts={"a": 1},
    at={"seconds": 86_400, "nanos": 1000},
    wait={"seconds": 2},
    tip={"value": 0},
    extra={"a": [True]},
    parent={"size": "LARGE"},
    price={"value": b"\xf1", "scale": 1},
    cash=-1,
)


def test_every_kind_of_field(topic, registry):
    topic.send(registry.protobuf(topic.name, [FULL, Rich()]))
    full, empty = topic.read("protobuf", schemaRegistry=registry.url)
    assert full == {
        "id": 2**64 - 1,
        "size": "LARGE",
        "places": [{"city": "Oslo"}],
        "counts": [("a", 1)],
        "at": dt.datetime(1970, 1, 2, microsecond=1, tzinfo=dt.UTC),
        "wait": pa.MonthDayNano([0, 0, 2 * 10**9]),
        "tip": 0,
        "extra": '{"a": [true]}',
        "parent": '{"size": "LARGE"}',
        "price": Decimal("-1.5"),
        "card": None,
        "cash": -1,
    }
    assert empty == {**dict.fromkeys(full), "id": 0, "size": "SMALL", "places": [], "counts": []}


def test_fields_are_followed_by_number(topic, registry):
    Old = message_class(field("id", 1, "int64"), field("item", 2, "string"), field("gone", 3, "bool"))
    New = message_class(field("id", 1, "int32"), field("name", 2, "string"), field("count", 4, "int32"))
    keys = registry.protobuf(topic.name, [wrappers_pb2.StringValue(value="k")], "key")
    topic.send(registry.protobuf(topic.name, [Old(id=1, item="tea", gone=True), Old(id=2**40)]), keys * 2)
    [new] = registry.protobuf(topic.name, [New(id=2, name="jam", count=3)])
    topic.send([new[:-1], new], keys * 2)
    rows = topic.table("protobuf", schemaRegistry=registry.url, metadata=["key"])
    assert rows == [(1, "tea", 0, {"value": "k"}), (2, "jam", 3, {"value": "k"})]
    [(too_large, _), (cut, _)] = topic.rejected()
    assert "does not fit integer" in too_large and "not valid Protobuf" in cut


def test_a_class_in_the_program_needs_no_registry(topic, registry):
    topic.send([FULL.SerializeToString(), b"", *registry.protobuf(topic.name, [FULL])])
    assert topic.table("protobuf", Rich, then=lambda stream: stream.select("cash")) == [(-1,), (None,)]
    assert "schemaRegistry=" in topic.rejected()[0][0]
    with raises("INVALID_SCHEMA", 'format="protobuf"'):
        topic.read("avro", Rich)
    with raises("INVALID_SCHEMA", "protoc"):
        topic.read("protobuf", 'syntax = "proto3";')


def test_a_damaged_message_harms_no_other():
    rng, kind, whole = random.Random(0), Message(*files_of(Rich.DESCRIPTOR)), FULL.SerializeToString()
    damaged = [whole[:at] + rng.randbytes(rng.randint(0, 9)) + whole[at + 1 :] for at in list(range(len(whole))) * 2]
    array, faults = kind.read(pa.array([data for one in damaged for data in (whole, one)]), kind, None)
    assert array[::2].to_pylist() == kind.read(pa.array([whole]), kind, None).array.to_pylist() * len(damaged)
    assert faults[::2].null_count == len(damaged) > 2 * faults[1::2].null_count
