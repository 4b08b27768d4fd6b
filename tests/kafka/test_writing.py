"""toKafka: committed rows as messages. `test_transactions.py` has what makes them exactly once."""

import contextlib
import json

import pandas as pd
import pytest
from confluent_kafka import KafkaError

from dstream import Checkpoint
from dstream.connectors.kafka import producers, sink
from dstream.connectors.kafka.metadata import MetadataClient
from dstream.core.errors import OutputError
from dstream.testing import checkSink
from tests.errors import raises
from tests.kafka.clusters import MockCluster
from tests.kafka.jobs import job

PRODUCE = 0
AT_LEAST_ONCE = {"guarantee": "at-least-once"}


def frames(*batches):
    return [pd.DataFrame({"k": list(batch)}) for batch in batches]


def pairs(kafka, topic):
    return [(message.key(), message.value()) for message in kafka.messages(topic)]


def ids(kafka, topic):
    return [dict(message.headers())[producers.ID_HEADER] for message in kafka.messages(topic)]


def counts(ssc, *batches):
    return ssc.tableStream(frames(*batches)).groupBy("k").agg("count(*) AS n")


def test_rows_are_sent_once_across_graceful_restarts(kafka, master, tmp_path):
    topic = kafka.topic()
    for runs in (1, 2, 2):
        with job(tmp_path, master) as ssc:
            ssc.tableStream(frames("ab", "c")[:runs]).toKafka(kafka.servers, topic)
            ssc.processAllAvailable()
    assert pairs(kafka, topic) == [(None, b'{"k":"%c"}' % letter) for letter in b"abc"]
    assert [identity[:11] for identity in ids(kafka, topic)] == [b"0000000000-", b"0000000000-", b"0000000001-"]
    assert len(set(ids(kafka, topic))) == 3


@pytest.mark.slow
@pytest.mark.parametrize("upserts", [False, True])
def test_the_sink_contract(kafka, upserts):
    """The mock cluster forgets a transaction's offsets, and shows aborted messages."""
    topic, once = kafka.topic(2), not isinstance(kafka, MockCluster)
    arguments = {} if once else AT_LEAST_ONCE

    def read():
        found = pairs(kafka, topic)
        return [json.loads(value) for _, value in (dict(found).items() if upserts else found) if value]

    checkSink(lambda rows: rows.toKafka(kafka.servers, topic, **arguments), read, upserts=upserts, exactlyOnce=once)


@pytest.mark.parametrize(
    ("columns", "key", "format", "message"),
    [
        ("k, 1 AS n", "N", "json", (b"1", b'{"k":"a","n":1}')),
        ("k, NULL::int AS n", ["k", "n"], "json", (b'["a",null]', b'{"k":"a","n":null}')),
        ("k, 'x' || chr(10) AS v", "k", "text", (b"a", b"x\n")),
        ("'\\xff'::blob AS k, NULL::blob AS v", "k", "bytes", (b"\xff", None)),
    ],
)
def test_keys_and_formats(kafka, tmp_path, columns, key, format, message):
    topic = kafka.topic()
    with job(tmp_path) as ssc:
        ssc.tableStream(frames("a")).select(columns).toKafka(kafka.servers, topic, key, format)
        ssc.step()
    assert pairs(kafka, topic) == [message]


def test_an_updating_stream_keeps_each_key_in_one_partition_and_deletes_with_tombstones(kafka, tmp_path):
    topic, total = kafka.topic(4), kafka.topic()
    with job(tmp_path, partitions=2) as ssc:
        counted = counts(ssc, ["a", "b", "", None], ["a", "", None], ["a", "", None])
        counted.where("n < 3").toKafka(kafka.servers, topic)
        counted.changes().groupBy().agg("count(*) AS n").toKafka(kafka.servers, total)
        ssc.processAllAvailable()
    history = {}
    for message in kafka.messages(topic):
        history.setdefault((message.key(), message.partition()), []).append(message.value())
    found = {key: [value and json.loads(value)["n"] for value in values] for (key, _), values in history.items()}
    assert found == {b"a": [1, 2, None], b"": [1, 2, None], b"\0": [1, 2, None], b"b": [1]}
    assert pairs(kafka, total)[-1] == (b"[]", b'{"n":10}')


def test_a_batch_that_does_not_commit_sends_nothing(kafka, tmp_path):
    def fail(frame, batch):
        raise KeyboardInterrupt

    topic = kafka.topic()
    with job(tmp_path) as ssc, contextlib.suppress(KeyboardInterrupt):
        stream = ssc.tableStream(frames("a"))
        stream.toKafka(kafka.servers, topic)
        stream.foreachBatch(fail)
        ssc.step()
    assert list(tmp_path.glob("staged/*")) and pairs(kafka, topic) == []


def test_a_repeat_after_a_crash_has_the_same_ids_and_a_reader_can_drop_it(kafka, tmp_path, monkeypatch):
    def crash(*given):
        send(*given)
        raise OutputError("crash")

    topic, send = kafka.topic(), producers.Sender.send
    for crashes in (True, False):
        with monkeypatch.context() as patch, job(tmp_path / "writer") as ssc, contextlib.suppress(OutputError):
            patch.setattr(producers.Sender, "send", crash if crashes else send)
            ssc.tableStream(frames("aa")).toKafka(kafka.servers, topic, **AT_LEAST_ONCE)
            ssc.step()
    found = ids(kafka, topic)
    assert found[:2] == found[2:] and found[0] != found[1]
    with job(tmp_path / "reader") as ssc:
        messages = ssc.kafkaStream(kafka.servers, topic, "json", "k varchar", metadata=["headers"])
        view = messages.withColumn("id", "headers['dstream-id']").dropDuplicates("id").toMemory()
        ssc.step()
        assert view.toPandas()["k"].tolist() == ["a", "a"]


@pytest.mark.parametrize("newer_batches", [1, pytest.param(12, marks=pytest.mark.slow)])
def test_an_older_driver_that_wakes_sends_no_more_of_its_batch(kafka, tmp_path, monkeypatch, newer_batches):
    topic, send, batches = kafka.topic(), producers.Sender.send, ["abc"] * (1 + newer_batches)

    def pause(sender, messages, size):
        send(sender, [next(messages)], 0)
        monkeypatch.setattr(producers.Sender, "send", send)
        with job(tmp_path) as newer:
            counts(newer, *batches).toKafka(kafka.servers, topic, **AT_LEAST_ONCE)
            newer.processAllAvailable()
        monkeypatch.setattr(sink, "TRUSTED_S", 0)
        send(sender, messages, size)

    monkeypatch.setattr(producers.Sender, "send", pause)
    with raises("DRIVER_FENCED"), job(tmp_path) as older:
        counts(older, *batches).toKafka(kafka.servers, topic, **AT_LEAST_ONCE)
        older.processAllAvailable()
    assert len(pairs(kafka, topic)) == 1 + 3 * len(batches)
    assert [json.loads(value)["n"] for value in dict(pairs(kafka, topic)).values()] == [len(batches)] * 3


@pytest.mark.slow
def test_staged_files_are_cleaned_away(kafka, tmp_path):
    with job(tmp_path) as ssc:
        ssc.tableStream(frames(*"a" * 35)).toKafka(kafka.servers, kafka.topic())
        ssc.processAllAvailable()
    assert not list(tmp_path.glob("staged/000000000*"))


def test_a_row_that_is_too_large_is_rejected_and_the_largest_that_fits_is_sent(kafka, tmp_path):
    topic = kafka.topic()
    with job(tmp_path) as ssc:
        ssc.tableStream(frames(["x" * 999_801, "y" * 999_800])).toKafka(kafka.servers, topic, format="text")
        ssc.step()
    assert pairs(kafka, topic) == [(None, b"y" * 999_800)]
    [rejected] = Checkpoint(tmp_path).rejected().itertuples()
    assert "can have 999,800 bytes" in rejected.detail and "x" * 999_801 in rejected.record


def test_an_update_that_is_too_large_stops_the_job_before_the_commit(kafka, tmp_path):
    topic = kafka.topic()

    def run(limit):
        with job(tmp_path) as ssc:
            wide = counts(ssc, "a").withColumn("pad", "repeat('x', 2000)")
            wide.toKafka(kafka.servers, topic, options={"message.max.bytes": limit})
            ssc.step()

    with raises("WRITE_FAILED", "can have 1,800 bytes of key and value, and key b'a' needs 2,025"):
        run(2000)
    assert not list(tmp_path.glob("commits/*"))
    run(3000)
    assert len(pairs(kafka, topic)) == 1


def test_the_topics_own_limits_count(kafka, master, tmp_path, monkeypatch):
    """The mock cluster has no topic settings, so they are given here."""
    topic, settings = kafka.topic(), {"max.message.bytes": "1200", "cleanup.policy": "compact,delete"}
    monkeypatch.setattr(MetadataClient, "settings", lambda self, topic: settings)
    with job(tmp_path, master) as ssc, raises("INCOMPATIBLE_TARGET", "is compacted"):
        ssc.tableStream(frames("a")).toKafka(kafka.servers, topic)
        ssc.step()
    with job(tmp_path, master) as ssc:
        ssc.tableStream(frames(["x" * 600, None, "a"])).toKafka(kafka.servers, topic, "k")
        assert ssc.step().rejected == {"malformed": 2}
    assert pairs(kafka, topic) == [(b"a", b'{"k":"a"}')]


def test_a_refusal_after_the_commit_loses_nothing(mock, tmp_path):
    topic = mock.topic()
    mock.call("push_request_errors", PRODUCE, 1, KafkaError.TOPIC_AUTHORIZATION_FAILED)
    for expected in (raises("WRITE_FAILED", "Topic authorization failed"), contextlib.nullcontext()):
        with job(tmp_path) as ssc, expected:
            ssc.tableStream(frames("a")).toKafka(mock.servers, topic, format="text", **AT_LEAST_ONCE)
            ssc.step()
    assert pairs(mock, topic) == [(None, b"a")]


@pytest.mark.slow
def test_a_batch_larger_than_the_producers_queue_arrives_in_order(kafka, tmp_path):
    topic, values = kafka.topic(), [str(number) for number in range(25_000)]
    with job(tmp_path) as ssc:
        options = {"queue.buffering.max.messages": 1000}
        ssc.tableStream(frames(values)).toKafka(kafka.servers, topic, format="text", options=options)
        ssc.step()
    assert [value.decode() for _, value in pairs(kafka, topic)] == values
    assert len(set(ids(kafka, topic))) == len(values)


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        ({"key": "n"}, "MISSING_UPSERT_KEY", r"upsert key is \(k\)"),
        ({"key": "nope"}, "COLUMN_NOT_FOUND", "nope"),
        ({"key": 3}, "INVALID_ARGUMENT", "a column's name"),
        ({"format": "csv"}, "INVALID_ARGUMENT", "no format 'csv'"),
        ({"format": "text"}, "INVALID_SCHEMA", "needs one varchar column"),
        ({"topic": "a,b"}, "INVALID_ARGUMENT", "cannot name a topic"),
        ({"options": {"acks": 1}}, "INVALID_ARGUMENT", "only with acks=all"),
        ({"options": {"enable.idempotence": False}}, "INVALID_ARGUMENT", "only with enable.idempotence=true"),
        ({"options": {"partitioner": "random"}}, "INVALID_ARGUMENT", "only with partitioner=murmur2_random"),
        ({"options": {"transactional.id": "x"}}, "INVALID_ARGUMENT", "makes its own"),
        ({"options": {"transaction.timeout.ms": "1m"}}, "INVALID_ARGUMENT", "is a whole number"),
        ({"guarantee": "exactly_once"}, "INVALID_ARGUMENT", 'guarantee is "exactly-once" or'),
    ],
)
def test_what_cannot_work_is_refused_when_the_job_is_built(tmp_path, arguments, code, said):
    with job(tmp_path) as ssc, raises(code, said):
        counts(ssc, "a").toKafka(**{"servers": "127.0.0.1:1", "topic": "t", **arguments})
