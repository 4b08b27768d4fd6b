"""Jobs that take turns on one checkpoint would split its input, so a start that leaves a gap needs confirming."""

import re

import pandas as pd
import pyarrow as pa
import pytest

from dstream import DaskContext, StreamingContext
from dstream.checkpoint.log import Log
from dstream.core import launch
from dstream.core.storage import Storage
from tests.engine.support import context
from tests.errors import raises


def build(ssc, folder, sinks, batches):
    rows = ssc.tableStream([pa.table({"n": [n]}) for n in range(batches)])
    rows.foreachBatch(lambda frame, batch: None)
    for sink in sinks:
        rows.toFiles(folder / sink)


def run(folder, sinks, batches, **options):
    with StreamingContext(DaskContext("local[1]"), checkpoint=folder / "ckpt", **options) as ssc:
        build(ssc, folder, sinks, batches)
        ssc.processAllAvailable()


def written(folder):
    return sorted(pd.read_parquet(folder)["n"])


def everything(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def refusal(folder, sinks, batches, **options):
    """The error's text, and the option that it prints."""
    before = everything(folder)
    with raises("SINK_CHANGED") as raised:
        run(folder, sinks, batches, **options)
    assert everything(folder) == before
    name, value = re.search(r"pass (\w+)=(\d+)", str(raised.value)).groups()
    return str(raised.value), {name: int(value)}


@pytest.mark.parametrize("others", [["refunds"], []])
def test_a_job_that_keeps_no_sink_is_refused_and_the_first_goes_on_whole(tmp_path, others):
    run(tmp_path, ["sales"], 1)
    assert str(tmp_path / "sales") in refusal(tmp_path, others, 2)[0]
    run(tmp_path, ["sales"], 2)
    assert written(tmp_path / "sales") == [0, 1]


def test_a_confirmation_covers_one_change(tmp_path):
    run(tmp_path, ["old"], 1)
    _, moved = refusal(tmp_path, ["new"], 2)
    run(tmp_path, ["new"], 2, **moved)
    run(tmp_path, ["new"], 3, **moved)
    assert written(tmp_path / "new") == [1, 2]
    refusal(tmp_path, ["old"], 4, **moved)
    refusal(tmp_path, ["third"], 4, acceptSinkChangeAt=1000)


def test_a_sink_that_has_missed_batches_is_refused_until_the_gap_is_accepted(tmp_path):
    run(tmp_path, ["audit", "sales"], 1)
    run(tmp_path, ["audit"], 2)
    run(tmp_path, ["audit", "refunds"], 3)
    text, accepted = refusal(tmp_path, ["audit", "sales"], 4)
    assert "sales has missed batches 1 to 2" in text
    run(tmp_path, ["audit", "sales"], 4, **accepted)
    run(tmp_path, ["audit", "sales"], 5)
    assert (written(tmp_path / "sales"), written(tmp_path / "audit")) == ([0, 3, 4], [0, 1, 2, 3, 4])


def test_a_sink_that_has_missed_nothing_comes_back_unasked(tmp_path):
    run(tmp_path, ["audit", "sales"], 1)
    run(tmp_path, ["audit"], 1)
    run(tmp_path, ["audit", "sales"], 2)
    assert written(tmp_path / "sales") == [0, 1]


def test_a_reset_that_names_the_old_sink_confirms_too(tmp_path, monkeypatch):
    run(tmp_path, ["old"], 1)
    [name] = (name for name, step in Log(Storage(tmp_path / "ckpt")).newest().steps.items() if step.role == "sink")
    monkeypatch.setattr(launch, "current", launch.LaunchOptions(resets=[name]))
    run(tmp_path, ["new"], 2)
    assert written(tmp_path / "new") == [1]


@pytest.mark.parametrize("standby", [False, True])
def test_another_job_leaves_the_running_one_alone(tmp_path, standby):
    with context(tmp_path / "ckpt") as first:
        build(first, tmp_path, ["sales"], 2)
        first.step()
        with raises("SINK_CHANGED", "keeps none"), context(tmp_path / "ckpt") as second:
            build(second, tmp_path, ["refunds"], 2)
            second.start(standby=standby)
            second.awaitTermination(60)
        first.step()
    assert written(tmp_path / "sales") == [0, 1]
