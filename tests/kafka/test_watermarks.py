"""The watermark is that of the slowest partition."""

import random
from collections import Counter

import pandas as pd
import pytest

from dstream import Checkpoint, tumbling
from tests.kafka.jobs import NOW_MS, collect, job

PAST_S = NOW_MS // 1000 - 100_000


def events(ssc, kafka, topic):
    return ssc.kafkaStream(kafka.servers, topic, "json", "s bigint").withColumn("t", "epoch_ms(s * 1000)")


def counted(stream, **arguments):
    return collect(stream.withWatermark("t", "0s", **arguments).groupBy(window=tumbling("10s")).agg("count(*) AS n"))


def send(kafka, topic, partition, *seconds):
    kafka.send(topic, [{"s": PAST_S + second} for second in seconds], partition)


def windows(rows):
    return {int(pd.Timestamp(row["window_start"]).timestamp()) - PAST_S: row["n"] for row in rows}


STEPS = {
    "nothing": lambda ssc, stream: stream,
    "where and select": lambda ssc, stream: stream.where("s > 0").select("t"),
    "a join with a table": lambda ssc, stream: stream.join(pd.DataFrame({"s": [0], "x": [1]}), "s", "left"),
    "a lookup": lambda ssc, stream: stream.join(ssc.table(lambda: pd.DataFrame({"s": [0]}), "1h"), "s", "anti"),
    "mapPandas": lambda ssc, stream: stream.mapPandas(lambda frame: frame[::-1]),
    "a shuffle": lambda ssc, stream: stream.dropDuplicates("s").mapArrow(lambda table: table),
    "a union with itself": lambda ssc, stream: stream.where("s % 2 = 0").union(stream.where("s % 2 = 1")),
}


@pytest.mark.parametrize("step", STEPS)
def test_a_slow_partition_makes_no_row_late(kafka, tmp_path, step):
    topic = kafka.topic(2)
    with job(tmp_path, partitions=2) as ssc:
        rows = counted(STEPS[step](ssc, events(ssc, kafka, topic)))
        send(kafka, topic, 0, 1, 95)
        send(kafka, topic, 1, 2, 13)
        ssc.processAllAvailable()
        assert windows(rows) == {0: 2}
        send(kafka, topic, 1, 14, 25)
        ssc.processAllAvailable()
    assert windows(rows) == {0: 2, 10: 2}
    assert Checkpoint(tmp_path).rejected().empty


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("known", [True, False])
def test_a_backlog_read_unevenly_with_restarts_gives_the_batch_answer(kafka, tmp_path, seed, known):
    dice, topic, seconds, rows = random.Random(seed), kafka.topic(3), [], []
    for partition in range(3):
        own = sorted(dice.randrange(dice.choice([40, 400])) for _ in range(dice.randrange(5, 30)))
        send(kafka, topic, partition, *own)
        seconds += own
    for run in range(3):
        with job(tmp_path, batch_bytes=400, partitions=run + 1) as ssc:
            stream = events(ssc, kafka, topic)
            emitted = counted(stream if known else stream.changes())
            ssc.step() if run < 2 else ssc.processAllAvailable(finish=True)
        rows += emitted
    assert windows(rows) == Counter(second // 10 * 10 for second in seconds)
    assert len(Checkpoint(tmp_path).batches()) > 3


def test_two_sources_in_a_union_each_hold_the_watermark(kafka, master, tmp_path):
    fast, slow = kafka.topic(), kafka.topic()
    with job(tmp_path, master) as ssc:
        rows = counted(events(ssc, kafka, fast).union(events(ssc, kafka, slow)).mapPandas(lambda frame: frame))
        send(kafka, fast, 0, 1, 95)
        send(kafka, slow, 0, 12)
        ssc.processAllAvailable()
    assert windows(rows) == {0: 1}


def test_rows_from_elsewhere_count_as_one_more_partition(kafka, tmp_path):
    topic, frames = kafka.topic(), [pd.DataFrame({"t": pd.to_datetime([PAST_S + 12], unit="s")})]
    with job(tmp_path) as ssc:
        rows = counted(ssc.tableStream(frames).union(events(ssc, kafka, topic).select("t")))
        send(kafka, topic, 0, 1, 25)
        ssc.processAllAvailable()
        assert windows(rows) == {0: 1}
        frames.append(pd.DataFrame({"t": pd.to_datetime([PAST_S + 95], unit="s")}))
        ssc.processAllAvailable()
    assert windows(rows) == {0: 1, 10: 1}


def test_bounded_history_gives_way_to_the_slowest_partition(kafka, tmp_path, caplog):
    caplog.set_level("INFO", "dstream")
    topic, frames = kafka.topic(2), [pd.DataFrame({"t": pd.to_datetime([PAST_S + s], unit="s")}) for s in (12, 11, 1)]
    with job(tmp_path) as ssc:
        rows = counted(ssc.tableStream(frames, bounded=True).union(events(ssc, kafka, topic).select("t")))
        send(kafka, topic, 0, 21, 95)
        send(kafka, topic, 1, 35)
        ssc.processAllAvailable()
    assert windows(rows) == {0: 1, 10: 2, 20: 1}
    assert f"held back by partition {topic}[1] of source" in caplog.text


def test_an_empty_partition_holds_the_watermark_and_is_named(kafka, tmp_path, caplog):
    topic = kafka.topic(2)
    send(kafka, topic, 0, 1, 25)
    with job(tmp_path) as ssc:
        rows = counted(events(ssc, kafka, topic))
        ssc.processAllAvailable()
    assert rows == []
    assert f"waits for a first row from {topic}[1]" in caplog.text


@pytest.mark.slow
def test_idle_after_releases_a_quiet_partition_and_no_busy_one(kafka, tmp_path):
    topic, rows = kafka.topic(3), []
    send(kafka, topic, 1, 2)
    for second in range(6):
        send(kafka, topic, 0, 20 + second)
        with job(tmp_path, now_ms=NOW_MS + second * 1000) as ssc:
            emitted = counted(events(ssc, kafka, topic), idleAfter="3s")
            ssc.step()
        rows.append(windows(emitted))
    assert rows == [{}, {}, {}, {0: 1}, {}, {}]
    with job(tmp_path, now_ms=NOW_MS + 3_600_000) as ssc:
        emitted = counted(events(ssc, kafka, topic), idleAfter="3s")
        ssc.step()
    assert windows(emitted) == {20: 6}


def test_a_partition_with_a_backlog_is_not_idle_though_its_rows_are_filtered_out(kafka, tmp_path):
    topic = kafka.topic(2)
    send(kafka, topic, 0, *range(20, 100, 10))
    send(kafka, topic, 1, *[0] * 7, 5)
    with job(tmp_path, batch_bytes=1) as ssc:
        rows = counted(events(ssc, kafka, topic).where(f"s > {PAST_S}"), idleAfter="2s")
        for _ in range(8):
            ssc.step()
        ssc.processAllAvailable(finish=True)
    assert windows(rows)[0] == 1


def test_an_added_partition_is_read_from_its_start_and_never_moves_the_watermark_back(growing, tmp_path):
    topic = growing.topic(1)
    send(growing, topic, 0, 1, 25)
    with job(tmp_path) as ssc:
        rows = counted(events(ssc, growing, topic))
        ssc.processAllAvailable()
        growing.add_partition(topic)
        send(growing, topic, 0, 95)
        marks = [ssc.step().watermark_us]
        send(growing, topic, 1, 3, 26, 41)
        marks += [ssc.step().watermark_us, ssc.step().watermark_us]
    assert [mark // 10**6 - PAST_S for mark in marks] == [25, 25, 41]
    assert windows(rows) == {0: 1, 20: 2}
    assert Checkpoint(tmp_path).rejected()["reason"].tolist() == ["late"]


def test_no_step_shows_the_partition_that_rows_carry(kafka, tmp_path):
    class Count:
        def process(self, key, frame, state):
            return pd.DataFrame({"columns": [" ".join(frame.columns)]})

    topic, pairs = kafka.topic(), []
    kafka.send(topic, [{"s": 1}])
    with job(tmp_path / "checkpoint") as ssc:
        stream = ssc.kafkaStream(kafka.servers, topic, "json", "s bigint")
        stream.toFiles(tmp_path / "out", "json", every="1h")
        stream.toDStream().foreachRDD(lambda rdd: pairs.extend(rdd.collect()))
        views = [
            stream.select("COLUMNS(*)").toMemory(),
            stream.groupBy("s").agg("count(*) AS n").toMemory(),
            stream.groupBy("s").process(Count(), "columns varchar").toMemory(),
        ]
        ssc.processAllAvailable()
        assert [view.toArrow().to_pylist() for view in views] == [[{"s": 1}], [{"s": 1, "n": 1}], [{"columns": "s"}]]
    assert [path.read_text() for path in (tmp_path / "out").glob("*.json")] == ['{"s":1}\n']
    assert pairs == [(1,)]


@pytest.mark.parametrize("arguments", [{}, {"idleAfter": "1h"}])
def test_rows_ahead_of_the_clock_in_every_partition_make_none_late(kafka, tmp_path, arguments):
    topic, now = kafka.topic(2), 100_000
    with job(tmp_path) as ssc:
        rows = counted(events(ssc, kafka, topic), **arguments)
        for second in (now + 9 * 3600, now + 60):
            send(kafka, topic, 0, second)
            send(kafka, topic, 1, second)
            ssc.processAllAvailable()
        assert not rows
        ssc.processAllAvailable(finish=True)
    assert sorted(windows(rows).values()) == [2, 2] and Checkpoint(tmp_path).rejected().empty
