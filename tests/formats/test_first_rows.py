"""A checkpoint that has the first rows as an updating top of one goes on as that."""

import contextlib
import sqlite3
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dstream import Checkpoint
from dstream.state.cache import CACHE
from tests import oracle
from tests.formats.archives import MACHINE_PATH, ROOT, members, restore
from tests.formats.first_rows import BATCHES, COMMITTED, DISTINCT_ON, FIRST, SAMPLE, TOTAL, running

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sample's paths are under /proc")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    CACHE.clear()


def test_its_state_and_its_sinks_go_on_through_restarts():
    restore(sample := members(SAMPLE))
    assert not [name for name, data in sample.items() if MACHINE_PATH.search(data)]
    for batch in range(COMMITTED, len(BATCHES)):
        rows = pa.concat_tables(BATCHES[: batch + 1])
        first = oracle.sql(FIRST, s=rows)
        with running() as (ssc, (earliest, total)):
            assert ssc.step().batch == batch
            oracle.assert_same(earliest.toArrow(), oracle.sql(DISTINCT_ON, s=rows))
            oracle.assert_same(total.toArrow(), oracle.sql(TOTAL, first=first))
        with contextlib.closing(sqlite3.connect(ROOT / "shop.db")) as database:
            assert dict(database.execute("SELECT * FROM first")) == dict(zip(*first.to_pydict().values(), strict=True))
    log = pq.read_table(ROOT / "log").sort_by([("_batch", "ascending"), ("k", "ascending")])
    assert log["second"].to_pylist() == [4, 6, 20, 19, 1, 18, 21, 24]
    assert Checkpoint(ROOT / "ckpt").rejected().empty


def test_the_same_job_appends_with_a_new_checkpoint_and_keeps_to_that():
    for _ in range(2):
        with running() as (ssc, _):
            assert "TopN" not in ssc.explain()
            ssc.step()
