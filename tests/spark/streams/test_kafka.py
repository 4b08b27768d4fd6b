"""Kafka with Spark's options, for queries and for DStreams."""

import json

import pytest

from dstream import DaskContext, StreamingContext
from dstream.spark.errors import AnalysisException, StreamingQueryException
from dstream.spark.kafka_settings import client_settings
from dstream.spark.streaming.kafka import KafkaUtils, OffsetRange, TopicAndPartition
from tests.kafka.conftest import apache  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.fixture
def kafka(apache):  # noqa: F811
    return apache


def read(kit, kafka, **options):
    return (
        kit.spark.readStream.format("kafka").option("kafka.bootstrap.servers", kafka.servers).options(**options).load()
    )


def values(kit, frame):
    """Those of each batch, from where the checkpoint has got to."""
    kit.batches.clear()
    return [[row["value"] for row in rows] for _, rows in kit.drained(frame.selectExpr("CAST(value AS STRING)"))]


def test_columns(kit, kafka):
    plain, stamped = kafka.topic(), kafka.topic(config={"message.timestamp.type": "LogAppendTime"})
    kafka.send(plain, ["v"], keys=["k"], timestamp=1500, headers={"h": b"1"})
    kafka.send(stamped, [None])
    frame = read(kit, kafka, subscribe=f"{plain},{stamped}", startingOffsets="earliest", includeHeaders=True)
    [[_, [first, second]]] = kit.drained(frame)
    assert first == {
        "key": "b'k'",
        "value": "b'v'",
        "topic": plain,
        "partition": 0,
        "offset": 0,
        "timestamp": "datetime.datetime(1970, 1, 1, 0, 0, 1, 500000)",
        "timestampType": 0,
        "headers": [{"key": "h", "value": "b'1'"}],
    }
    assert (second["value"], second["timestampType"], second["headers"]) == (None, 1, None)


def test_the_default_is_latest_and_a_restart_misses_nothing(kit, kafka):
    kafka.send(topic := kafka.topic(), ["old"])
    assert values(kit, read(kit, kafka, subscribe=topic)) == [[]]
    kafka.send(topic, ["new"])
    assert values(kit, read(kit, kafka, subscribe=topic)) == [["new"]]


def test_assigned_partitions_and_offsets(kit, kafka):
    topic = kafka.topic(4)
    for partition in range(4):
        kafka.send(topic, [f"{partition}a", f"{partition}b"], partition)
    options = {"assign": json.dumps({topic: [0, 1, 2]}), "startingOffsets": json.dumps({topic: {0: 1, 1: -1, 2: -2}})}
    assert values(kit, read(kit, kafka, **options)) == [["0b", "2a", "2b"]]


def test_a_limit_is_shared_by_backlog(kit, kafka):
    topic = kafka.topic(2)
    kafka.send(topic, list("abcd"), 0)
    kafka.send(topic, list("xy"), 1)
    frame = read(kit, kafka, subscribe=topic, startingOffsets="earliest", maxOffsetsPerTrigger=3)
    assert values(kit, frame) == [["a", "b", "x"], ["c", "d", "y"]]


def test_a_pattern_takes_new_topics_whole(kit, kafka):
    kafka.send(first := kafka.topic(), ["old"])
    query = read(kit, kafka, subscribePattern=f"{first}.*").writeStream.format("memory").queryName("seen").start()
    query.processAllAvailable()
    kafka.send(kafka.topic(name=f"{first}-b"), ["new"])
    query.processAllAvailable()
    assert [row.value for row in kit.spark.table("seen").collect()] == [b"new"]
    assert json.loads(query.lastProgress.sources[0].endOffset) == {first: {"0": 1}, f"{first}-b": {"0": 1}}


def test_lost_offsets_stop_a_query_unless_it_allows_that(kit, kafka):
    kafka.send(topic := kafka.topic(), ["a"])
    assert values(kit, read(kit, kafka, subscribe=topic, startingOffsets="earliest")) == [["a"]]
    kafka.send(topic, ["b", "c"])
    kafka.expire(topic, 0, 2)
    with pytest.raises(StreamingQueryException, match="failOnDataLoss"):
        values(kit, read(kit, kafka, subscribe=topic))
    assert values(kit, read(kit, kafka, subscribe=topic, failOnDataLoss=False)) == [["c"]]


def test_updates_are_written_once_across_a_restart(kit, kafka):
    topic, counts = kafka.topic(), kit.spark.readStream.text(kit.folder()).groupBy("value").count()
    writer = kit.writer(counts.selectExpr("value AS key", "CAST(count AS STRING) AS value"), "update").format("kafka")
    for _ in range(2):
        kit.feed(writer.option("kafka.bootstrap.servers", kafka.servers).start(topic=topic), ["a"])
    assert [(m.key(), m.value()) for m in kafka.messages(topic)] == [(b"a", b"1"), (b"a", b"2")]


def test_a_direct_stream_has_ranges_and_decoders(kafka):
    kafka.send(topic := kafka.topic(), ["1", "2", "3"], keys=["a", "b", None])
    seen, settings, start = [], {"metadata.broker.list": kafka.servers}, {TopicAndPartition(topic, 0): 1}
    with DaskContext("local[1]") as sc, StreamingContext(sc) as ssc:
        pairs = KafkaUtils.createDirectStream(ssc, [topic], settings, start, valueDecoder=int)
        pairs.foreachRDD(lambda rdd: seen.append((rdd.collect(), rdd.offsetRanges())))
        ssc.step(), ssc.step()
    assert seen == [([("b", 2), (None, 3)], [OffsetRange(topic, 0, 1, 3)]), ([], [OffsetRange(topic, 0, 3, 3)])]


def test_a_receiver_stream_is_recovered_on_the_live_context(kafka, tmp_path):
    topic, out = kafka.topic(), tmp_path / "out"

    def setup():
        ssc = StreamingContext(DaskContext.getOrCreate())
        pairs = KafkaUtils.createStream(ssc, kafka.servers, "g", {topic: 1}, {"auto.offset.reset": "smallest"})
        pairs.map(lambda pair: pair[1]).saveAsTextFiles(str(out))
        return ssc

    contexts = []
    for value in "ab":
        kafka.send(topic, [value])
        with StreamingContext.getOrCreate(tmp_path / "ckpt", setup) as ssc:
            ssc.step()
        contexts.append(ssc.sparkContext)
    contexts[0].stop()
    assert contexts[0] is contexts[1]
    assert sorted(file.read_text() for file in tmp_path.glob("out*/part-*")) == ["a\n", "b\n"]


def test_java_settings():
    jaas = 'org.apache.kafka.common.security.plain.PlainLoginModule required username="me" password=\'p"w\';'
    given = {"bootstrap.servers": "b:1", "sasl.jaas.config": jaas, "max.poll.records": 5, "max.request.size": 9}
    assert client_settings(given) == ("b:1", {"sasl.username": "me", "sasl.password": 'p"w', "message.max.bytes": "9"})
    with pytest.raises(AnalysisException, match="trust store"):
        client_settings({"bootstrap.servers": "b:1", "ssl.truststore.location": "a.jks"})
