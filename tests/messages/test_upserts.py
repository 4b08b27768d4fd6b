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
    with raises("MALFORMED_RECORD", 'offset 1: column n: "many"') as error:
        topic.read("json", "id int, n int", upserts=True, key="id")
    assert "--replan" not in str(error.value)
    assert topic.table("json", "id int, n int", upserts=True, key="id", onBadRecord="reject") == [(1, 1)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "ids, keys, cause",
    [
        ("ab", ["a", '"b"'], "disagrees with the value, whose id is b"),
        ("ab", ['{"id": "a"}', "Struct{id=b}"], "disagrees with the value, whose id is a"),
        ([1, 2], ["1", "3"], "disagrees with the value, whose id is 2"),
        ([1, 1], ['{"tenant": 1, "id": 1}', '{"tenant": 2, "id": 1}'], "fields beyond id"),
        ([1, 1], ["1", '{"id": 1}'], "different message keys"),
        ([7, 200], [(7).to_bytes(4), (200).to_bytes(4)], "binary integers"),
    ],
)
def test_keys_that_are_not_just_the_named_column_stop_the_job(topic, ids, keys, cause):
    schema = f"id {'varchar' if isinstance(ids, str) else 'int'}, n int"
    topic.send([{"id": id, "n": n} for n, id in enumerate(ids)] + [None], [*keys, keys[0]])
    with raises("MALFORMED_RECORD", cause) as error:
        topic.read("json", schema, upserts=True, key="id")
    assert "Leave key= out" in str(error.value)
    topic.checkpoint = topic.checkpoint.with_suffix(".new")
    assert topic.table("json", schema, upserts=True) == [(ids[1], 1)]


@pytest.mark.slow
@pytest.mark.parametrize("other, cause", [("[1,  2]", "different message keys"), ("[1, 2, 3]", "of 2 values")])
def test_a_later_tombstone_of_another_key_deletes_nothing(topic, other, cause):
    topic.send([{"n": 0}], ["[1, 2]"])
    schema = "a int, b int, n int"
    assert topic.table("json", schema, upserts=True, key=["a", "b"]) == [(1, 2, 0)]
    topic.send([None], [other])
    with raises("MALFORMED_RECORD", cause):
        topic.read("json", schema, upserts=True, key=["a", "b"])


def test_a_text_key_that_looks_like_json_is_its_own_key(topic):
    keys = ["a", '{"k":"a"}', "b", '{"k":"b"}']
    topic.send([*({"k": key} for key in keys), None], [*keys, keys[3]])
    assert topic.table("json", "k varchar", upserts=True, key="k") == [("a",), ("b",), (keys[1],)]


@pytest.mark.slow
def test_a_record_s_field_must_agree_with_the_value_s(topic):
    record = {"type": "record", "name": "Key", "fields": [{"name": "id", "type": "int"}]}
    topic.send([{"id": 1, "n": 1}, {"id": 9, "n": 2}], [b"\x02", b"\x04"])
    with raises("MALFORMED_RECORD", "(?s)offset 1: the key disagrees.*without that one"):
        topic.read("json", "id int, n int", upserts=True, keySchema=record)
    assert topic.table("json", "n int", upserts=True, keySchema=record) == [(1, 1), (2, 2)]
