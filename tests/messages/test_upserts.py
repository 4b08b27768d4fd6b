"""A compacted topic as an updating stream."""

import pandas as pd
import pytest

from tests.errors import raises
from tests.kafka.jobs import job


def test_each_key_has_its_last_value_until_a_tombstone(topic):
    topic.send([{"n": 1}, {"n": 2}, {"n": 3}, None], ["a", b"\xff", "a", "never"])
    assert topic.read("json", "n int", upserts=True) in ([{"n": 2}, {"n": 3}], [{"n": 3}, {"n": 2}])
    topic.send([None, {"n": 2}, {"n": 9}], ["a", "c", None])
    assert topic.table("json", "n int", upserts=True) == [(2,), (2,)]
    assert topic.rejected() == [("the key is missing, and the stream updates by it", '{"n": 9}')]


@pytest.mark.parametrize("format, value", [("text", "y"), ("bytes", b"y")])
def test_the_key_as_a_column(topic, format, value):
    topic.send(["x", "y", "z", None], ["a", "a", "b", "b"])
    assert topic.table(format, upserts=True, metadata={"rawKey": "id"}) == [(value, b"a")]


@pytest.mark.parametrize("key", [["n"], ["s"], ["s", "n"]])
@pytest.mark.slow
def test_what_toKafka_writes_is_read_back(topic, tmp_path, key):
    frames = [{"s": ["[1]", None, "c"], "n": [1, None, 3], "v": [1, 2, 3]}, {"s": ["c"], "n": [3], "v": [None]}]
    with job(tmp_path / "writer") as ssc:
        rows = ssc.tableStream(list(map(pd.DataFrame, frames)), schema := "s varchar, n int, v int")
        rows.upsertBy(key, deleteWhen="v IS NULL").toKafka(topic.kafka.servers, topic.name)
        ssc.processAllAvailable()
    assert topic.table("json", schema, upserts=True, key=key) == [("[1]", 1, 1), (None, None, 2)]


@pytest.mark.slow
def test_a_change_that_cannot_be_read_stops_the_job_until_it_is_given_up(topic):
    topic.send([{"id": 1, "n": 1}, {"id": 1, "n": "many"}], ['{"id": 1}'] * 2)
    with raises("MALFORMED_RECORD", 'offset 1: column n: "many"'):
        topic.read("json", "id int, n int", upserts=True, key="id")
    assert topic.table("json", "id int, n int", upserts=True, key="id", onBadRecord="reject") == [(1, 1)]
