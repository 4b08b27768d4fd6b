"""The methods of a DStream that add no step."""

import pytest

from dstream import DaskContext, StorageLevel, StreamingContext


@pytest.fixture
def context():
    with DaskContext("local[2]") as sc, StreamingContext(sc, 1) as ssc:
        yield ssc


def test_caching_and_checkpointing_are_recorded(context):
    plain, cached, persisted, checkpointed = streams = [context.queueStream([[1]]) for _ in range(4)]
    assert [plain, cached.cache(), persisted.persist(StorageLevel.DISK_ONLY), checkpointed.checkpoint(10)] == streams
    assert [stream.is_cached for stream in streams] == [False, True, True, False]
    assert [stream.is_checkpointed for stream in streams] == [False, False, False, True]


def test_a_named_source_reports_its_rows_under_that_name(context):
    numbers = context.queueStream([[1, 2]]).named("numbers")
    numbers.foreachRDD(lambda rdd: None)
    assert numbers.context() is context
    assert context.step().rows_in == {"numbers": 2}
