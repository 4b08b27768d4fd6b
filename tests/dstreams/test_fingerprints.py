"""Every step of a DStream has the label and fingerprint by which the checkpoints of 0.2.0 know it."""

import inspect
import json
import re
import sys
from pathlib import Path

import pytest

from dstream import DaskContext, DStream, StreamingContext
from tests.dstreams.fingerprints import JOBS, steps

RELEASED = json.loads(Path(__file__).with_name("fingerprints.json").read_text())
ADD_NO_TRANSFORMATION = {
    *("context", "named", "cache", "persist", "checkpoint", "slice", "foreachRDD", "pprint", "saveAsTextFiles")
}


def test_every_method_has_a_job():
    public = {name for name in vars(DStream) if not name.startswith("_")}
    assert public - {name.split()[0] for name in JOBS} == ADD_NO_TRANSFORMATION


@pytest.mark.parametrize("name", JOBS)
def test_a_step_is_known_as_it_was_in_format_2(name):
    if name == "groupByKeyAndWindow 6" and sys.version_info[:2] != (3, 11):
        pytest.skip("its inverse function is known by bytecode, which was recorded on Python 3.11")
    assert steps(JOBS[name], "legacy_lineages") == RELEASED[name]


@pytest.mark.parametrize(
    "name", ["count", "countByValue", "reduce", *(name for name in JOBS if re.search("(By|And)Window", name))]
)
def test_stages_name_the_users_line_and_no_file_of_ours(name, capsys):
    with DaskContext("local[2]") as sc, StreamingContext(sc, 1) as ssc:
        JOBS[name](ssc.queueStream([[1]])).pprint()
        shown = str(ssc.explain()) + capsys.readouterr().out
    line = f"fingerprints.py:{inspect.getsourcelines(JOBS[name])[1]}"
    assert set(re.findall(r"\w+\.py:\d+", shown)) == (set() if name.startswith("reduceByKeyAnd") else {line})
