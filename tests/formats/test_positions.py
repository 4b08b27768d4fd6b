"""A checkpoint in the middle of files goes on from there."""

import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from dstream import Checkpoint
from dstream.checkpoint.records import FORMAT
from dstream.state.cache import CACHE
from tests.formats.archives import MACHINE_PATH, ROOT, members, restore
from tests.formats.positions import COMMITTED, GROWN, MTIME, ROWS, WRITTEN, note, running

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sample's paths are under /proc")


@pytest.fixture(params=range(2, FORMAT + 1))
def sample(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield members(f"format-{request.param}-positions.tar.xz")
    CACHE.clear()


def output(source):
    return pq.read_table(ROOT / "out" / source).sort_by("id")


def test_the_sample_is_part_of_the_way_through_each_source(sample):
    restore(sample)
    assert not [name for name, data in sample.items() if MACHINE_PATH.search(data)]
    assert f"ckpt/plans/{COMMITTED:010}" in sample and f"ckpt/commits/{COMMITTED:010}" not in sample
    for source, rows in ROWS.items():
        assert 0 < output(source).num_rows < rows * 0.9, source
    assert output("many").num_rows > 2 * 16 and any(name.endswith(".arrow") for name in sample)
    assert len(output("large")["note"][0].as_py()) > 1 << 20
    assert sample["in/growing/app.log"] == GROWN[:WRITTEN]


@pytest.mark.slow
@pytest.mark.parametrize("mtime", [MTIME, MTIME + 60], ids=["untouched", "copied"])
def test_each_row_comes_out_once(sample, mtime):
    restore(sample, mtime)
    with Path("in/growing/app.log").open("ab") as log:
        log.write(GROWN[WRITTEN:])
    with running(COMMITTED) as run:
        assert run.ssc.step().batch == COMMITTED
        assert all(output(source).num_rows < rows for source, rows in ROWS.items() if source != "many")
        run.ssc.processAllAvailable(finish=True)
    for source, rows in ROWS.items():
        expected = [{"id": id, "note": note(source, id)} for id in range(rows)]
        assert output(source).select(["id", "note"]).to_pylist() == expected, source
    assert Checkpoint(ROOT / "ckpt").rejected().empty
