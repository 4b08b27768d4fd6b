"""DataFrames against the answers that PySpark gave."""

import json

import pytest

from tests.spark.frames.harness import CASES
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


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in CASES])
def test_a_case_gives_what_pyspark_gave(kit, name):
    is_refused_sooner = RECORDED[name] == "failed" and "kit.run" in CASES[name]  # PySpark starts it, and then fails.
    assert kit.outcome(name) == ("refused" if is_refused_sooner else RECORDED[name])
