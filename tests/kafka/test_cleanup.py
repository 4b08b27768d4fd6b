"""Topics that Apache Kafka compacts, or lets expire."""

import itertools
import json

import pandas as pd
import pytest

from tests.errors import raises
from tests.kafka.clusters import eventually
from tests.kafka.jobs import job, leave_a_plan, read_on

pytestmark = pytest.mark.slow

COMPACTED = {"cleanup.policy": "compact", "segment.ms": "100", "min.cleanable.dirty.ratio": "0"}


def compact(apache, topic, left):
    """Only a segment that later messages have closed is cleaned."""
    keys = (f"filler {number}" for number in itertools.count())

    def is_compacted():
        apache.send(topic, ["filler"], keys=[next(keys)])
        return sum(message.value() != b"filler" for message in apache.messages(topic)) == left

    eventually(is_compacted)


def test_a_plan_whose_messages_are_compacted_away_reads_what_is_left(apache, tmp_path):
    topic = apache.topic(config=COMPACTED)
    apache.send(topic, ["a1", "b1", "a2"], keys="aba")
    assert leave_a_plan(tmp_path, apache, topic) == ["a1", "b1", "a2"]
    apache.send(topic, ["a3"], keys="a")
    compact(apache, topic, 2)
    assert [value for value in read_on(tmp_path, apache, topic) if value != "filler"] == ["b1", "a3"]


def test_a_compacted_topic_keeps_each_keys_last_total(apache, tmp_path):
    topic = apache.topic(config=COMPACTED)
    with job(tmp_path) as ssc:
        rows = ssc.tableStream([pd.DataFrame({"k": list(keys)}) for keys in ("ab", "a", "a")])
        rows.groupBy("k").agg("count(*) AS n").toKafka(apache.servers, topic)
        ssc.processAllAvailable()
    compact(apache, topic, 2)
    totals = [json.loads(message.value()) for message in apache.messages(topic) if message.value() != b"filler"]
    assert totals == [{"k": "b", "n": 1}, {"k": "a", "n": 3}]


def test_a_topics_settings_are_read_from_the_broker(apache, tmp_path):
    topic = apache.topic(config={**COMPACTED, "max.message.bytes": "1200"})
    with job(tmp_path) as ssc:
        ssc.tableStream([pd.DataFrame({"k": ["x" * 600, None, "a"]})]).toKafka(apache.servers, topic, "k")
        assert ssc.step().rejected == {"malformed": 2}
    assert [message.key() for message in eventually(lambda: apache.messages(topic))] == [b"a"]


def test_messages_that_retention_takes_unread_stop_the_job(apache, tmp_path):
    topic = apache.topic(config={"retention.ms": "3600000"})
    assert read_on(tmp_path, apache, topic) == []
    apache.send(topic, "ab", timestamp=1000)
    eventually(lambda: not apache.messages(topic))
    apache.send(topic, "c")
    with raises("DATA_LOSS", r"(?s)offsets 0 to 1 of .* have expired.*acceptLossAt=1"):
        read_on(tmp_path, apache, topic)
    assert read_on(tmp_path, apache, topic, acceptLossAt=1) == ["c"]
