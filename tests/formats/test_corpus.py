"""Each unnamed step of a released checkpoint is recognised, keeps its state, and gives an unbroken run's answers."""

import json
import sys
from pathlib import Path

import duckdb
import pyarrow as pa
import pytest

from dstream import Checkpoint
from dstream.checkpoint.records import FORMAT
from dstream.sql import MACROS
from dstream.state.cache import CACHE
from dstream.testing import driverOf, openJob
from tests.formats.archives import MACHINE_PATH, ROOT, members, restore
from tests.formats.corpus import AISLES, COMMITTED, JOBS, QUERIES, QUOTES, SALES, running, spelled

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sample's paths are under /proc")

PICKLED = {
    "dstream.dataset.rdd.keyed": ["ResultIterable"],
    "dstream.dataset.rdd.summaries": ["StatCounter"],
    "dstream.operators.records": ["make_row", "make_interval"],
    "dstream.ml.linalg": ["DenseVector", "SparseVector"],
    "dstream.ml.labeled": ["LabeledPoint"],
    "dstream.core.pickles": ["find_class"],
}


@pytest.fixture(params=range(2, FORMAT + 1))
def archive(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield f"format-{request.param}-corpus.tar.xz"
    CACHE.clear()


def test_the_sample_has_no_path_of_a_machine(archive):
    assert not [name for name, data in members(archive).items() if MACHINE_PATH.search(data)]


def test_the_state_of_format_2_names_each_of_our_classes_by_its_module():
    state = b"".join(members("format-2-corpus.tar.xz", "pickles/ckpt/files/").values())
    assert [name for module, held in PICKLED.items() for name in (module, *held) if name.encode() not in state] == []


@pytest.mark.parametrize("job", QUERIES)
def test_the_recorded_answers_of_queries_are_duckdbs(archive, job):
    answers = json.loads(members(archive, f"{job}/")["answers.json"])["rows"]
    with duckdb.connect() as database:
        database.execute(MACROS)
        database.register("aisles", AISLES)
        for name, batches in {"sales": SALES, "quotes": QUOTES}.items():
            database.register(name, pa.Table.from_pylist([row for rows in batches for row in rows]))
        for name, query in QUERIES[job].items():
            assert answers[f"view {name}"] == spelled(database.execute(query).fetchall()), name


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")
@pytest.mark.parametrize("job", JOBS)
def test_a_job_goes_on_with_every_step(archive, job):
    restore(sample := members(archive, f"{job}/"))
    answers = json.loads(sample["answers.json"])
    if "-2-" in archive and job in ("lambdas", "estimator") and answers["python"] != list(sys.version_info[:2]):
        pytest.skip("format 2 knows a function by its bytecode, which differs between versions of Python")
    saved = set(Checkpoint(ROOT / "ckpt").steps()["name"])
    with running(job, COMMITTED, partitions=1) as run:
        openJob(run.ssc)
        driver = driverOf(run.ssc)
        assert {driver.names[node] for node in driver.values} == saved
        rows, writes = run.finish()
    assert set(Checkpoint(ROOT / "ckpt").steps()["name"]) >= saved
    assert rows == answers["rows"]
    assert {table: count for table, count in writes.items() if count > answers["writes"].get(table, 0)} == {}
    published = {name: data for name, data in sample.items() if name.startswith("out/") and name.endswith(".parquet")}
    assert {name: Path(name).read_bytes() for name in published} == published
