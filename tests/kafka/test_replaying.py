"""Replays and savepoints of a job that reads and writes Kafka."""

import json

import pandas as pd
import pytest

from dstream import Checkpoint, tumbling
from dstream.connectors.kafka.producers import ID_HEADER
from dstream.connectors.kafka.sink import KafkaSink
from tests.errors import raises
from tests.history.conftest import shell  # noqa: F401
from tests.kafka.clusters import MockCluster, eventually
from tests.kafka.jobs import NOW_MS, job, read_on, shown_offset

STEPS = """(ssc.kafkaStream({servers!r}, {given!r}, "json", "s bigint", group={given!r})
    .withColumn("t", "epoch_ms(s * 1000)").withWatermark("t", "0s", idleAfter="2s")
    .groupBy(window=tumbling("10s")).agg("count(*) AS n").toKafka({servers!r}, {made!r}))
"""


@pytest.mark.slow
def test_a_replay_agrees_on_a_quiet_partition_and_leaves_kafka_alone(kafka, shell):  # noqa: F811
    given, made = kafka.topic(2), kafka.topic()
    steps = STEPS.format(servers=kafka.servers, given=given, made=made)
    with job("ckpt") as ssc:
        exec(steps, {"ssc": ssc, "tumbling": tumbling})
        for second in (0, 1, 10, 2, 20, 21):
            kafka.send(given, [{"s": NOW_MS // 1000 - 1000 + second}])
            ssc.step()
    eventually(lambda: shown_offset(kafka, given) == 6)
    kafka.send(given, [{"s": 0}], 1)
    shell.job(f"ssc = StreamingContext()\n{steps}ssc.start()\nssc.awaitTermination()\n")
    assert "No difference" in shell.replay("--to", 4, into="again")
    assert pd.read_parquet(f"again/kafka-{made}")["n"].tolist() == [2]
    assert (shown_offset(kafka, given), len(kafka.messages(made))) == (6, 2)


def copying(ssc, kafka, given, made, guarantee="exactly-once", **arguments):
    stream = ssc.kafkaStream(kafka.servers, given, "text", **arguments)
    stream.toKafka(kafka.servers, made, format="text", guarantee=guarantee)


def sent(kafka, topic):
    return [(message.value().decode(), dict(message.headers())[ID_HEADER]) for message in kafka.messages(topic)]


def test_a_savepoint_reads_on_from_its_own_batch_whatever_is_latest(kafka, tmp_path):
    given, made = kafka.topic(), kafka.topic()
    kafka.send(given, ["before"])
    with job(tmp_path / "old") as ssc:
        copying(ssc, kafka, given, made, startingOffsets="latest")
        ssc.step()
        for value in "ab":
            kafka.send(given, value)
            ssc.step()
    Checkpoint(tmp_path / "old").savepoint(tmp_path / "new", 1)
    kafka.send(given, "c")
    with job(tmp_path / "new") as ssc:
        copying(ssc, kafka, given, made, startingOffsets="latest")
        ssc.processAllAvailable()
    values, ids = zip(*sent(kafka, made), strict=True)
    assert (values, len(set(ids))) == (("a", "b", "b", "c"), 4)


@pytest.mark.parametrize("published", [False, True])
def test_a_savepoint_sends_its_own_batch_only_if_that_is_owed(kafka, tmp_path, monkeypatch, published):
    """The mock cluster forgets a transaction's offsets."""
    given, made, once = kafka.topic(), kafka.topic(), not isinstance(kafka, MockCluster)
    guarantee = "exactly-once" if once else "at-least-once"
    kafka.send(given, "ab")
    with job(tmp_path / "old") as old, monkeypatch.context() as patch:
        if not published:
            patch.setattr(KafkaSink, "publish", lambda *given: None)
        copying(old, kafka, given, made, guarantee)
        old.step()
        for name in ("one", "two"):
            Checkpoint(tmp_path / "old").savepoint(tmp_path / name)
    for name in ("one", "two"):
        with job(tmp_path / name) as ssc:
            copying(ssc, kafka, given, made, guarantee)
            ssc.processAllAvailable()
    found = sent(kafka, made)
    assert [value for value, _ in found] == list("ab" if published or once else "abab")
    assert len(set(found)) == 2


def test_a_savepoint_gives_a_topic_every_current_total(kafka, tmp_path):
    given, made = kafka.topic(), kafka.topic()

    def run(name, values):
        kafka.send(given, values)
        with job(tmp_path / name) as ssc:
            counts = ssc.kafkaStream(kafka.servers, given, "text").groupBy("value").agg("count(*) AS n")
            counts.toKafka(kafka.servers, made)
            ssc.processAllAvailable()

    run("old", "aab")
    Checkpoint(tmp_path / "old").savepoint(tmp_path / "new")
    kafka.recreate(made)
    run("new", "b")
    assert {message.key(): json.loads(message.value())["n"] for message in kafka.messages(made)} == {b"a": 2, b"b": 2}


def test_input_that_has_expired_stops_a_replay_and_a_savepoint(kafka, tmp_path, shell):  # noqa: F811
    topic = kafka.topic()
    for values in ("a", "bc"):
        kafka.send(topic, values)
        read_on("ckpt", kafka, topic)
    kafka.expire(topic, 0, 2)
    shell.job(f"""
        ssc = StreamingContext()
        ssc.kafkaStream({kafka.servers!r}, {topic!r}, "text").named("in").pprint()
        ssc.start()
    """)
    assert f"offsets 1 to 1 of {topic}[0] have expired" in shell.replay(first=1, status=1)
    Checkpoint("ckpt").savepoint("copy", 0)
    with raises("DATA_LOSS", r"offsets 1 to 1 of .* have expired"):
        read_on("copy", kafka, topic)
    assert read_on("copy", kafka, topic, acceptLossAt=1) == ["c"]
