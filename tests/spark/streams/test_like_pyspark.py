"""Each case must give what PySpark gave."""

import json

import pytest

from tests.spark.streams.record import ANSWERS, CASES

QUICK = {"totals_complete", "windows_update", "json_permissive", "console", "refusals"}


@pytest.mark.parametrize("name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in CASES])
def test_case(name, kit):
    assert json.dumps(CASES[name](kit), indent=1) == json.dumps(json.loads(ANSWERS.read_text())[name], indent=1)
