"""Offsets, ranges and consumers."""

import random
import subprocess
import sys

import pytest
from confluent_kafka import Producer, TopicPartition

from dstream import Checkpoint
from dstream.connectors.kafka import consumers, offsets
from dstream.connectors.kafka.metadata import Extent
from dstream.testing import checkSource, openJob
from tests.errors import raises
from tests.kafka.clusters import DEADLINE_S, eventually
from tests.kafka.jobs import collect, job, leave_a_plan, read_on


def test_restarts_at_any_width_read_each_message_once_and_in_order(kafka, master, tmp_path):
    topics, sent, rows, dice = [kafka.topic(3), kafka.topic(1)], {}, [], random.Random(0)
    for num_partitions in (1, 3, 2):
        for topic, partition in [(topics[0], 0), (topics[0], 2), (topics[1], 0)]:
            values = [f"{dice.random():.8f}" for _ in range(dice.randrange(1, 60))]
            kafka.send(topic, values, partition)
            sent.setdefault((topic, partition), []).extend(values)
        with job(tmp_path, master, partitions=num_partitions, batch_bytes=1500) as ssc:
            read = collect(ssc.kafkaStream(kafka.servers, topics, "text", metadata=True))
            ssc.processAllAvailable()
        rows += read
    assert len(rows) == sum(map(len, sent.values()))
    for place, values in sent.items():
        own = [(row["offset"], row["value"]) for row in rows if (row["topic"], row["partition"]) == place]
        assert own == list(enumerate(values))
    assert len(Checkpoint(tmp_path).batches()) > 3


@pytest.mark.slow
def test_the_source_contract(kafka):
    topic = kafka.topic(2)

    def add(table):
        for partition in (0, 1):
            kafka.send(topic, [row for row in table.to_pylist() if row["id"] % 2 == partition], partition)

    def stream(ssc):
        return ssc.kafkaStream(kafka.servers, topic, "json", "id bigint, text varchar")

    checkSource(stream, add, addBad=lambda: kafka.send(topic, ["oops"], 1), partitions=2)


def test_the_first_batch_is_capped_and_shared_by_backlog(kafka, tmp_path):
    topic = kafka.topic(3)
    for partition, messages in enumerate([300, 100, 1]):
        kafka.send(topic, ["x" * 1000] * messages, partition)
    with job(tmp_path, batch_bytes=40_000) as ssc:
        rows = collect(ssc.kafkaStream(kafka.servers, topic, "bytes", metadata=["partition"]))
        progress = ssc.step()
    assert [[row["partition"] for row in rows].count(partition) for partition in range(3)] == [30, 10, 1]
    assert progress.input_bytes == pytest.approx(41_000, rel=0.05)
    assert progress.backlog_bytes == pytest.approx(360_000, rel=0.05)


def test_the_cap_follows_the_size_of_messages(kafka, tmp_path):
    topic = kafka.topic()
    kafka.send(topic, ["x"] * 3)
    with job(tmp_path, batch_bytes=100_000) as ssc:
        collect(ssc.kafkaStream(kafka.servers, topic, "bytes").named("in"))
        ssc.step()
        kafka.send(topic, ["x" * 10_000] * 50)
        ssc.step()
        kafka.send(topic, ["x" * 10_000] * 50)
        assert ssc.step().rows_in["in"] <= 12


def test_working_off_a_backlog_ends_though_messages_keep_coming(kafka, tmp_path):
    topic = kafka.topic()
    kafka.send(topic, ["old"] * 20)
    with job(tmp_path, batch_bytes=100) as ssc:
        stream = ssc.kafkaStream(kafka.servers, topic, "text")
        rows = collect(stream)
        stream.foreachBatch(lambda frame, batch: kafka.send(topic, ["new"]))
        ssc.processAllAvailable()
    assert rows == [{"value": "old"}] * 20


def test_a_plan_gives_the_same_rows_when_it_is_run_again(kafka, tmp_path):
    topic = kafka.topic(2)
    for partition in (1, 0):
        kafka.send(topic, [f"{partition}a", f"{partition}b"], partition)
    first = leave_a_plan(tmp_path, kafka, topic)
    kafka.send(topic, ["later"])
    assert first == leave_a_plan(tmp_path, kafka, topic) == ["0a", "0b", "1a", "1b"]
    assert read_on(tmp_path, kafka, topic) == [*first, "later"]


def with_gaps(kafka):
    """A topic of four messages, and three markers that end their transactions."""
    topic = kafka.topic()
    producer = Producer({**kafka.settings, "transactional.id": topic})
    producer.init_transactions(DEADLINE_S)
    for values in ("ab", "c", "d"):
        producer.begin_transaction()
        for value in values:
            producer.produce(topic, value, partition=0)
        producer.commit_transaction(DEADLINE_S)
    with kafka.consumer() as consumer:
        eventually(lambda: consumer.get_watermark_offsets(TopicPartition(topic, 0))[1] == 7)
    return topic


def test_gaps_in_offsets_and_ranges_without_messages_are_read_past(kafka, tmp_path):
    topic = with_gaps(kafka)
    with job(tmp_path, batch_bytes=1) as ssc:
        rows = collect(ssc.kafkaStream(kafka.servers, topic, "text", metadata=["offset"]))
        ssc.processAllAvailable()
    assert [(row["offset"], row["value"]) for row in rows] == [(0, "a"), (1, "b"), (3, "c"), (5, "d")]
    assert len(Checkpoint(tmp_path).batches()) == 7


def test_a_damaged_stretch_of_the_log_is_not_read_past(mock, tmp_path):
    """The mock writes its markers without a checksum, and the library goes on after reporting each."""
    topic = with_gaps(mock)
    mock.send(topic, "e" * 20)
    with raises("READ_FAILED", r"offsets 2 to 26 .* failed CRC32C check"):
        read_on(tmp_path, mock, topic, options={"check.crcs": True})


@pytest.mark.slow
def test_open_and_aborted_transactions_are_not_read(apache, tmp_path):
    """The mock cluster ignores `read_committed`."""
    kafka, topic = apache, apache.topic()
    producer = Producer({**kafka.settings, "transactional.id": topic})
    producer.init_transactions(DEADLINE_S)
    kafka.send(topic, ["before"])
    producer.begin_transaction()
    producer.produce(topic, "aborted", partition=0)
    producer.flush(DEADLINE_S)
    kafka.send(topic, ["after"])
    assert read_on(tmp_path, kafka, topic) == ["before"]
    producer.abort_transaction(DEADLINE_S)
    assert eventually(lambda: read_on(tmp_path, kafka, topic)) == ["after"]


@pytest.mark.parametrize("steps", [0, 1])
def test_latest_is_fixed_as_the_job_first_starts(kafka, tmp_path, steps):
    topic = kafka.topic()
    kafka.send(topic, ["before"])
    with job(tmp_path) as ssc:
        collect(ssc.kafkaStream(kafka.servers, topic, "text", startingOffsets="latest").named("in"))
        openJob(ssc)
        for _ in range(steps):
            ssc.step()
    kafka.send(topic, ["while stopped"])
    assert read_on(tmp_path, kafka, topic, startingOffsets="latest") == ["while stopped"]


@pytest.mark.slow
def test_latest_outlives_a_process_that_dies_before_its_first_batch(kafka, tmp_path):
    topic = kafka.topic()
    kafka.send(topic, ["before"])
    script = f"""
import os, dstream
ssc = dstream.StreamingContext(batchDuration="1000 days", checkpoint={str(tmp_path)!r})
ssc.kafkaStream({kafka.servers!r}, {topic!r}, "text", startingOffsets="latest").named("in").pprint()
ssc.start()
os._exit(9)
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=DEADLINE_S).returncode == 9
    assert not list(tmp_path.glob("plans/*"))
    kafka.send(topic, ["while dead"])
    assert read_on(tmp_path, kafka, topic, startingOffsets="latest") == ["while dead"]


def test_given_offsets_count_only_at_the_first_start(kafka, tmp_path):
    topic = kafka.topic(2)
    kafka.send(topic, ["a", "b", "c"], 0)
    kafka.send(topic, ["d"], 1)
    for start, said in [({0: 4}, "from 0 to 3, not at 4"), ({2: 0}, "names partition 2")]:
        with raises("OFFSET_OUT_OF_RANGE", said):
            read_on(tmp_path, kafka, topic, startingOffsets={topic: start})
    assert read_on(tmp_path, kafka, topic, startingOffsets={topic: {0: 2}}) == ["c", "d"]
    assert read_on(tmp_path, kafka, topic, startingOffsets={topic: {0: 0}}) == []


def test_a_named_source_can_gain_and_lose_topics(kafka, tmp_path):
    one, two = kafka.topic(), kafka.topic()
    kafka.send(one, ["1a"])
    kafka.send(two, ["2a"])
    assert read_on(tmp_path, kafka, one) == ["1a"]
    assert read_on(tmp_path, kafka, two) == ["2a"]
    kafka.send(one, ["1b"])
    assert read_on(tmp_path, kafka, f"{one}, {two}") == ["1b"]


def test_an_idle_topic_commits_nothing(kafka, tmp_path):
    with job(tmp_path) as ssc:
        collect(ssc.kafkaStream(kafka.servers, kafka.topic(2), "text"))
        assert [ssc.step() is None for _ in range(3)] == [False, True, True]


def test_pairs_feed_a_dstream_job(kafka, master, tmp_path):
    topic, counts = kafka.topic(), []
    for keys, lines in [(["k", None], ["a b", "b"]), (["k"], ["a"])]:
        kafka.send(topic, lines, keys=keys)
        with job(tmp_path, master) as ssc:
            words = ssc.kafkaPairStream(kafka.servers, topic).flatMapValues(str.split).map(lambda pair: (pair, 1))
            totals = words.updateStateByKey(lambda new, old: sum(new) + (old or 0))
            totals.foreachRDD(lambda rdd: counts.append(dict(rdd.collect())))
            ssc.step()
    assert counts[-1] == {("k", "a"): 2, ("k", "b"): 1, (None, "b"): 1}


def test_consumers_are_reused_and_closed(kafka, tmp_path, monkeypatch):
    topic, made, connect = kafka.topic(), [], consumers.connect
    monkeypatch.setattr(consumers, "connect", lambda *given: made.append(connect(*given)) or made[-1])
    with job(tmp_path) as ssc:
        collect(ssc.kafkaStream(kafka.servers, topic, "text"))

        def step():
            kafka.send(topic, ["a"])
            ssc.step()
            return len(made), len(consumers._kept)

        assert [step(), step(), step()] == [(1, 1)] * 3
        with monkeypatch.context() as patch:
            patch.setattr(consumers, "KEPT_S", 0)
            consumers.close_unused()
        assert step() == (2, 1)
    assert len(consumers._kept) == 0
    for lease in made:
        with pytest.raises(RuntimeError, match="closed"):
            lease.consumer.poll(0)


def test_a_process_keeps_only_so_many_consumers(kafka, tmp_path, monkeypatch):
    monkeypatch.setattr(consumers, "MOST_KEPT", 2)
    topic = kafka.topic()
    kafka.send(topic, ["a"])
    with job(tmp_path) as ssc:
        reads = [collect(ssc.kafkaStream(kafka.servers, topic, "text")) for _ in range(4)]
        ssc.step()
        assert (len(consumers._kept), reads) == (2, [[{"value": "a"}]] * 4)


@pytest.mark.slow
def test_workers_close_their_consumers_when_the_job_stops(kafka, client, tmp_path):
    topic = kafka.topic()
    kafka.send(topic, ["a"])
    with job(tmp_path, client) as ssc:
        collect(ssc.kafkaStream(kafka.servers, topic, "text"))
        ssc.step()
        assert sum(client.run(lambda: len(consumers._kept)).values()) == 1
    assert sum(client.run(lambda: len(consumers._kept)).values()) == 0


@pytest.mark.parametrize("seed", range(20))
def test_ranges_are_capped_and_dealt_without_gap_or_overlap(seed):
    dice = random.Random(seed)
    starts = {topic: [dice.randrange(50) for _ in range(dice.randint(1, 5))] for topic in "ab"}
    highs = {topic: [start + dice.choice([0, 1, 7, 300]) for start in own] for topic, own in starts.items()}
    sizes, most, num_partitions = (
        {topic: dice.choice([1, 30, 999]) for topic in "ab"},
        dice.choice([1, 500, 10**9]),
        seed % 6 + 1,
    )
    taken = offsets.cut(0, starts, {t: Extent(None, None, starts[t], highs[t]) for t in "ab"}, sizes, most)
    spans = offsets.spans_of(taken.range)
    assert taken.size <= most + sum(span.message_bytes for span in spans)
    assert all(
        span.start < span.end <= high or span.end == high for span in spans for high in [highs[span[0]][span[1]]]
    )
    shares = offsets.partition_spans(spans, lambda size: num_partitions)
    assert len(shares) <= num_partitions
    assert all(len({span.source_partition for span in share}) == len(share) for share in shares)

    def each(spans):
        return [(span.source_partition, offset) for span in spans for offset in range(span.start, span.end)]

    assert each(span for share in shares for span in share) == each(spans)
