"""Avro and Protobuf through a schema registry, in the wire format of confluent-kafka's serializers."""

import base64
import datetime as dt
import json
import os
from decimal import Decimal

import pandas as pd
import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference

from dstream import StreamingContext
from dstream.core.errors import InputError, OutputError
from tests.errors import raises
from tests.kafka.jobs import job, saved_bytes
from tests.messages.test_avro_codec import encoded, logical, record

V1 = record("Order", id="int", item="string")
V2 = record("Order", id="long", name=("string", {"aliases": ["item"]}), price=("double", {"default": 1.5}))
PASSWORD = "-".join(["open", "sesame"])


def test_columns_are_the_latest_schema_and_stay_as_the_topic_moves_on(topic, registry, caplog):
    topic.send(registry.avro(topic.name, V1, [{"id": 1, "item": "tea"}]))
    topic.send(registry.avro(topic.name, V2, [{"id": 2**40, "name": "jam", "price": 3}]))
    topic.send(registry.avro(topic.name, V1, [{"id": 3, "item": "tea"}]))
    first = [{"id": 1, "name": "tea", "price": 1.5}, {"id": 2**40, "name": "jam", "price": 3}]
    assert topic.read("avro", schemaRegistry=registry.url) == [*first, {**first[0], "id": 3}]

    v3 = record("Order", id="long", title=("string", {"aliases": ["name"]}), note=("string", {"default": ""}))
    topic.send([*registry.avro(topic.name, v3, [{"id": 4, "title": "pie", "note": "hot"}]), None])
    assert topic.read("avro", schemaRegistry=registry.url)[3:] == [
        {"id": 4, "name": "pie", "price": 1.5},
        {"id": None, "name": None, "price": None},
    ]
    assert "the new field note" in caplog.text
    topic.send(registry.avro(topic.name, v3, [{"id": 5, "title": "pie", "note": "cold"}]))
    wider = "id bigint, name varchar, price double, note varchar"
    assert topic.read("avro", wider, schemaRegistry=registry.url)[-1] == {
        "id": 5,
        "name": "pie",
        "price": None,
        "note": "cold",
    }


def test_a_bad_message_is_kept_whole_with_its_cause(topic, registry):
    [good] = registry.avro(topic.name, V1, [{"id": 1, "item": "tea"}])
    [other] = registry.avro("elsewhere", record("Click", url="string"), [{"url": "/"}])
    json_id = registry.client.register_schema("json", Schema("{}", "JSON"))
    bad = [good[:-1], good + b"\n", b'{"id": 1}', b"", b"\0\x7f\0\0\0\2", other, b"\0" + json_id.to_bytes(4)]
    topic.send([*bad, good])
    assert topic.table("avro", schemaRegistry=registry.url) == [(1, "tea")]
    causes, records = zip(*topic.rejected(), strict=True)
    assert list(map(base64.b64decode, records)) == bad
    expected = [
        "item: the message ends",
        "is longer",
        "zero byte",
        "zero byte",
        "no schema with",
        "another type",
        "is Json",
    ]
    assert all(part in cause for part, cause in zip(expected, causes, strict=True)), causes


def test_references_and_a_subject_that_is_not_named_after_the_topic(topic, registry):
    money = {**record("Money", amount=logical("bytes", "decimal", precision=6, scale=2)), "namespace": "shop"}
    registry.client.register_schema("money", Schema(json.dumps(money), "AVRO"))
    sale = Schema(json.dumps(record("Sale", net="shop.Money")), "AVRO", [SchemaReference("shop.Money", "money", 1)])
    with raises("MISSING_SCHEMA", f"{topic.name}-value"):
        topic.read("avro", schemaRegistry=registry.url)
    topic.send(registry.avro("sales", sale, [row := {"net": {"amount": Decimal("-0.50")}}]))
    assert topic.read("avro", schemaRegistry=registry.url) == [row]


def test_a_schema_in_the_program_needs_no_registry(topic, registry):
    framed = registry.avro(topic.name, V1, [{"id": 2, "item": "jam"}])
    topic.send([encoded(V1, {"id": 1, "item": "tea"}), *framed], [encoded("long", -7), b"\0"])
    assert topic.table("avro", json.dumps(V1), keySchema={"type": "long"}, metadata=["key"]) == [(1, "tea", -7)]
    assert "schemaRegistry=" in topic.rejected()[0][0]
    with raises("MISSING_SCHEMA", "avsc"):
        topic.read("avro", "id int")


@pytest.mark.slow
def test_keys_are_decoded_if_the_registry_knows_them(new_topic, registry):
    for keys, expected in [
        (lambda name: registry.avro(name, record("Key", shop="string"), [{"shop": "a"}], "key"), {"shop": "a"}),
        (lambda name: registry.avro(name, "long", [5], "key"), 5),
        (lambda name: ["plain"], "plain"),
    ]:
        topic = new_topic()
        topic.send(registry.avro(topic.name, V1, [{"id": 1, "item": "tea"}] * 2), [*keys(topic.name), None])
        only_keys = {"metadata": ["key"], "then": lambda stream: stream.select("key")}
        assert topic.read("avro", schemaRegistry=registry.url, **only_keys) == [{"key": expected}, {"key": None}]


@pytest.mark.parametrize("status", [503, 404, 401])
@pytest.mark.slow
def test_an_outage_rejects_nothing(topic, registry, status):
    topic.send(registry.avro(topic.name, V1, [{"id": 1, "item": "tea"}]))
    registry.failure = status
    with raises("SERVICE_UNAVAILABLE", "schema registry", kind=InputError):
        topic.read("avro", schemaRegistry=registry.url)
    registry.failure = None
    assert topic.table("avro", schemaRegistry=registry.url) == [(1, "tea")]

    topic.send(registry.avro(topic.name, V1, [{"id": 2, "item": "jam"}]))
    registry.failure = status
    with raises("OUTAGE_TIMEOUT", "schema registry"), job(topic.checkpoint, outage_timeout="1ms") as ssc:
        topic.stream(ssc, "avro", schemaRegistry=registry.url).toMemory()
        ssc.processAllAvailable()
    registry.failure = None
    assert topic.table("avro", schemaRegistry=registry.url) == [(1, "tea"), (2, "jam")]
    assert topic.rejected() == []


@pytest.mark.parametrize("in_url", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_login_is_neither_saved_nor_shown(topic, registry, in_url, nothing_declared, caplog):
    def login(password):
        user = f"app:{password}"
        return (
            registry.url.replace("//", f"//{user}@") if in_url else {"url": registry.url, "basic.auth.user.info": user}
        )

    topic.send(registry.avro(topic.name, V1, [{"id": 1, "item": "tea"}]))
    registry.login = f"app:{PASSWORD}"
    with raises("SERVICE_UNAVAILABLE", "denies access", kind=InputError) as caught:
        topic.read("avro", schemaRegistry=login(f"{PASSWORD}2"))
    assert topic.table("avro", schemaRegistry=login(PASSWORD)) == [(1, "tea")]
    assert PASSWORD not in f"{caught.value}{caplog.text}" and PASSWORD.encode() not in saved_bytes(topic.checkpoint)


@pytest.mark.slow
def test_getOrCreate_saves_no_login(topic, registry, monkeypatch):
    topic.send(registry.avro(topic.name, V1, [{"id": 1, "item": "tea"}]))
    registry.login = f"app:{PASSWORD}"
    monkeypatch.setenv("REGISTRY", registry.url.replace("//", f"//{registry.login}@"))
    servers, name, checkpoint = topic.kafka.servers, topic.name, str(topic.checkpoint)

    def setup():
        ssc = StreamingContext(checkpoint=checkpoint)
        ssc.kafkaStream(servers, name, "avro", schemaRegistry=os.environ["REGISTRY"]).toMemory()
        return ssc

    with StreamingContext.getOrCreate(checkpoint, setup) as ssc:
        assert sum(ssc.step().rows_in.values()) == 1
    assert PASSWORD.encode() not in saved_bytes(topic.checkpoint) and not list(topic.checkpoint.rglob("*graph*"))


@pytest.mark.slow
def test_workers_ask_the_registry_themselves(topic, registry, client):
    topic.send(registry.avro(topic.name, V1, [{"id": 1, "item": "tea"}]))
    with job(topic.checkpoint, client) as ssc:
        view = topic.stream(ssc, "avro", V2, schemaRegistry=registry.url).toMemory()
        ssc.processAllAvailable()
        assert view.toArrow().to_pylist() == [{"id": 1, "name": "tea", "price": 1.5}]


@pytest.mark.slow
def test_avro_is_written_with_keys_and_tombstones_and_read_back(topic, registry, tmp_path):
    def write(schema, frames, folder="out"):
        with job(tmp_path / folder) as ssc:
            rows = ssc.tableStream(list(map(pd.DataFrame, frames)), schema).upsertBy("id", deleteWhen="day IS NULL")
            rows.toKafka(topic.kafka.servers, topic.name, format="avro", schemaRegistry=registry.url)
            ssc.processAllAvailable()

    day = dt.date(2024, 2, 29)
    write("id int, day date", [{"id": [1, 2], "day": [day, day]}, {"id": [1], "day": [None]}])
    messages = topic.kafka.messages(topic.name)
    pairs = [
        (registry.read_avro(topic.name, m.key(), "key"), registry.read_avro(topic.name, m.value())) for m in messages
    ]
    assert [value for key, value in pairs if key == {"id": 1}] == [{"id": 1, "day": day}, None]
    assert topic.table("avro", schemaRegistry=registry.url, upserts=True) == [(2, day)]

    registry.frozen = True
    with raises("INCOMPATIBLE_TARGET", f"{topic.name}-value", kind=OutputError):
        write("id int, day varchar", [{"id": [1], "day": ["x"]}], "other")
    write("id int, day date", [{"id": [3], "day": [day]}], "other")
    assert topic.table("avro", schemaRegistry=registry.url, upserts=True) == [(2, day), (3, day)]


@pytest.mark.parametrize(
    "format, arguments, pattern",
    [
        ("json", {"schemaRegistry": "http://127.0.0.1:1"}, "not for json"),
        ("avro", {"schemaRegistry": "127.0.0.1:1"}, "a URL"),
        ("avro", {"schemaRegistry": {"url": "http://127.0.0.1:1", "colour": "red"}}, "colour"),
        ("debezium-avro", {}, "schemaRegistry="),
        ("json", {"key": "id"}, "upserts=True"),
        ("debezium-json", {"decimalHandlingMode": "exact"}, "precise"),
    ],
)
def test_arguments_that_do_not_go_together(topic, format, arguments, pattern):
    with raises("INVALID_ARGUMENT", pattern):
        topic.read(format, "id int", **arguments)
