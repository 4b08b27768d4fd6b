"""DataFrames against the answers that PySpark gave."""

import json
import time

import pytest

from dstream.spark import sql
from dstream.spark.sql import functions  # noqa: F401
from tests.spark.frames import cases_batch, cases_streams
from tests.spark.frames.harness import CASES, Kit
from tests.spark.frames.record import ANSWERS

QUICK = (
    "select",
    "agg",
    "join left",
    "show",
    "rdd",
    "sql groups in order",
    "write partitions",
    "stream sliding append",
)
RECORDED = json.loads(ANSWERS.read_text())


@pytest.fixture(scope="module")
def kit():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "UTC")
        time.tzset()
        with sql.SparkSession.builder.master("local[2]").getOrCreate() as spark:
            kit = Kit(spark, sql, ".")
            kit.define(cases_batch, cases_streams)
            yield kit
    time.tzset()


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in CASES])
def test_a_case_gives_what_pyspark_gave(kit, name, tmp_path):
    kit.root = tmp_path
    is_refused_sooner = RECORDED[name] == "failed" and "kit.run" in CASES[name]  # PySpark starts it, and then fails.
    assert kit.outcome(name) == ("refused" if is_refused_sooner else RECORDED[name])
