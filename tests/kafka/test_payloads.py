"""Each message is one row or one rejected record."""

import json
import random
from datetime import UTC, datetime

import pytest

from dstream import Checkpoint
from dstream.connectors.kafka import payloads
from tests.errors import raises
from tests.kafka.jobs import job


@pytest.fixture
def read(kafka, tmp_path):
    def run(values, format, schema=None, *, keys=None, fields=None, then=lambda stream: stream, **arguments):
        """The rows, and the reason and text of each rejected offset."""
        topic = kafka.topic(2)
        kafka.send(topic, values, 1, keys, **(fields or {}))
        with job(tmp_path / topic) as ssc:
            view = then(ssc.kafkaStream(kafka.servers, topic, format, schema, **arguments).named("in")).toMemory()
            assert ssc.step().rows_in == {"in": len(values)}
            rows = view.toArrow().to_pylist()
        rejected = Checkpoint(tmp_path / topic).rejected().itertuples()
        return rows, {int(r.origin.removeprefix(f"{topic}[1], offset ")): (r.detail, r.record) for r in rejected}

    return run


def test_json(read):
    values = [
        '{\n  "N": 1,\n  "tags": ["a"]\n}',
        None,
        '{"n": 1.5}',
        b'{"n": "\xff"}',
        "",
        " \n",
        "[1]",
        '{"n":1}\n{"n":2}',
    ]
    rows, rejected = read([*values, '{"n": true}', "{}", '{"n": 2, "other": 0}'], "json", "n int, tags varchar[]")
    assert [tuple(row.values()) for row in rows] == [(1, ["a"]), (None, None), (None, None), (2, None)]
    assert list(rejected) == [2, 3, 4, 5, 6, 7, 8]
    assert rejected[2][0].startswith("column n: ")
    assert "not UTF-8" in rejected[3][0] and rejected[3][1] == r'{"n": "\xff"}'
    assert rejected[4] == ("the value is blank", "")
    assert rejected[7] == ("the value is not valid JSON", values[7])


def test_csv(read):
    values = ['1;"two\nlines";1,5', "2;b;NA\r\n", "3;c;1\n4;d;1", "5;e", None, "x;f;1", ";;", "", '6;"open;1', "7;-;2"]
    rows, rejected = read(values, "csv", "n int, s varchar, x double", delimiter=";", decimal=",", nullValues="-")
    assert [tuple(row.values()) for row in rows] == [(1, "two\nlines", 1.5), (2, "b", None), (None,) * 3, (7, None, 2)]
    assert list(rejected) == [2, 3, 5, 6, 7, 8]
    assert rejected[3] == ("the record does not have the schema's 3 fields", "5;e")


def test_two_csv_lines_in_a_message_are_not_two_rows(read):
    rows, rejected = read(["1,a\n2,b", "3,c"], "csv", "n int, s varchar")
    assert (rows, list(rejected)) == ([{"n": 3, "s": "c"}], [0])


def test_text_and_bytes_are_kept_as_they_are(read):
    values = [b"two\nlines\n", b"", None, b"\xff"]
    rows, rejected = read(values, "text")
    assert ([row["value"] for row in rows], list(rejected)) == (["two\nlines\n", "", None], [3])
    assert read(values, "bytes", keys=values, metadata="key") == ([{"value": v, "key": v} for v in values], {})


def test_metadata(read):
    fields = {"timestamp": 1_700_000_000_123, "headers": [("h", b"old"), ("h", b"new"), ("none", None)]}
    metadata = {"key": "id", "partition": "p", "offset": "o", "timestamp": "at", "headers": "headers"}
    rows, _ = read(["bad", {"key": 1}], "json", "key int", keys=["j", "k"], fields=fields, metadata=metadata)
    at = datetime(2023, 11, 14, 22, 13, 20, 123_000, UTC)
    assert rows == [{"key": 1, "id": "k", "p": 1, "o": 1, "at": at, "headers": [("h", b"new"), ("none", None)]}]


def test_a_key_that_is_not_text(read):
    rows, rejected = read(["a", None, "c"], "text", keys=[b"\xff", b"\xff", None], metadata=["key"])
    assert (rows, list(rejected)) == ([{"value": "c", "key": None}], [0, 1])
    assert "rawKey" in rejected[0][0]
    assert read(["a"], "text", keys=[b"\xff"], metadata=["rawKey"]) == ([{"value": "a", "rawKey": b"\xff"}], {})


def test_only_the_columns_in_use_are_parsed(read):
    given = {"keys": [b"\xff"], "metadata": True, "then": lambda stream: stream.select("a")}
    assert read([{"a": 1, "b": "no number"}], "json", "a int, b int", **given) == ([{"a": 1}], {})


def test_a_value_past_the_limit_is_rejected(read, monkeypatch):
    monkeypatch.setattr(payloads, "MAX_RECORD_BYTES", 2000)
    rows, rejected = read(["x" * 2001, "y" * 2000], "text")
    assert (rows, rejected) == (
        [{"value": "y" * 2000}],
        {0: ("the value has over 2,000 bytes. Its start is kept", "x" * 1024)},
    )


def test_a_bad_record_can_stop_the_job(read):
    with raises("MALFORMED_RECORD", r"\[1\], offset 1: the value is not a JSON object. The value is: oops"):
        read([{"n": 1}, "oops"], "json", "n int", onBadRecord="fail")


def test_keys_that_differ_in_case_and_half_a_surrogate_pair_are_read(read):
    rows, rejected = read([{"E": 1, "e": "cut \ud83d"}, {"E": 2, "e": None}], "json", "e varchar, E bigint")
    assert rows == [{"e": "cut \ufffd", "E_1": 1}, {"e": None, "E_1": 2}]
    assert not rejected


def test_a_misspelled_key_is_pointed_out(read, caplog):
    read([{"price": 1}], "json", "prize int")
    assert "lack the key prize, which is read as null, and have price" in caplog.text


@pytest.mark.parametrize("seed", range(3))
def test_rows_keep_their_own_metadata_among_bad_messages(read, seed, monkeypatch):
    monkeypatch.setattr(payloads, "_BLOCK_BYTES", 1)
    dice = random.Random(seed)
    values = [dice.choice([json.dumps({"n": n}), None, "", "{", '{"n": "x"}', b"\xff"]) for n in range(200)]
    rows, rejected = read(values, "json", "n int", metadata=["offset"])
    sound = {n: value and n for n, value in enumerate(values) if value in (None, json.dumps({"n": n}))}
    assert {row["offset"]: row["n"] for row in rows} == sound
    assert sorted([*rejected, *sound]) == list(range(200))


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        ({"format": "thrift"}, "INVALID_ARGUMENT", "no format 'thrift'"),
        ({"schema": None}, "MISSING_SCHEMA", "needs a schema for json"),
        ({"format": "text"}, "INVALID_SCHEMA", "gives the one column value"),
        ({"schema": "Key int", "metadata": True}, "DUPLICATE_COLUMN", 'metadata={"key": "kafka_key"}'),
        ({"metadata": ["partitions"]}, "INVALID_ARGUMENT", "metadata is True, or some of"),
        ({"metadata": {"key": "k", "topic": "K"}}, "DUPLICATE_COLUMN", "k|K"),
        ({"topics": "orders.*"}, "INVALID_ARGUMENT", "no pattern"),
        ({"topics": []}, "INVALID_ARGUMENT", "needs a topic"),
        ({"servers": "kafka://127.0.0.1:1"}, "INVALID_ARGUMENT", "knows no protocol kafka://"),
        ({"servers": "me:pw@127.0.0.1:1"}, "INVALID_ARGUMENT", "A login goes in options"),
        ({"startingOffsets": "newest"}, "INVALID_ARGUMENT", "startingOffsets is"),
        ({"startingOffsets": {"other": {0: 1}}}, "INVALID_ARGUMENT", "startingOffsets is"),
        ({"startingOffsets": {"t": {0: -1}}}, "INVALID_ARGUMENT", "startingOffsets is"),
        ({"delimiter": ";"}, "INVALID_ARGUMENT", "option of csv"),
        ({"group": ""}, "INVALID_ARGUMENT", "name of a consumer group"),
        ({"options": {"enable.auto.commit": True}}, "INVALID_ARGUMENT", "only with enable.auto.commit=false"),
        ({"options": {"topic.auto.offset.reset": "latest"}}, "INVALID_ARGUMENT", "only with auto.offset.reset=error"),
        (
            {"options": {"isolation.level": "read_uncommitted"}},
            "INVALID_ARGUMENT",
            "only with isolation.level=read_committed",
        ),
        ({"options": {"group.id": "g"}}, "INVALID_ARGUMENT", "Pass it as group="),
    ],
)
def test_what_cannot_work_is_refused_when_the_job_is_built(tmp_path, arguments, code, said):
    with job(tmp_path) as ssc, raises(code, said):
        ssc.kafkaStream(**{"servers": "127.0.0.1:1", "topics": "t", "format": "json", "schema": "n int", **arguments})
