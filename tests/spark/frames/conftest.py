import time

import pytest

from dstream.spark import sql
from dstream.spark.sql import functions  # noqa: F401
from tests.spark.frames import cases_batch, cases_streams
from tests.spark.frames.harness import Kit


@pytest.fixture(scope="module")
def shared_kit():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "UTC")
        time.tzset()
        with sql.SparkSession.builder.master("local[2]").getOrCreate() as spark:
            kit = Kit(spark, sql, ".")
            kit.define(cases_batch, cases_streams)
            yield kit
    time.tzset()


@pytest.fixture
def kit(shared_kit, tmp_path):
    shared_kit.root = tmp_path
    return shared_kit


@pytest.fixture
def spark(kit):
    return kit.names["spark"]
