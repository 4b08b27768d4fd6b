"""Processes that cannot do the job's work are found out before they get any."""

import os
import shutil

import pytest

from benchmarks.processes import Processes
from dstream import DaskContext, StreamingContext
from dstream.execution.cluster import handshake
from dstream.execution.cluster.placement import Placement
from dstream.execution.cluster.speculation import SpeculativeRun
from dstream.execution.cluster.worker_registry import WorkerRegistry
from tests.cluster.jobs import Counting, statuses, until
from tests.errors import raises

pytestmark = pytest.mark.slow

OWN_FOLDER = "/proc/self/cwd"
"""One path that is another folder in each process, as a local path is on each host."""


@pytest.fixture
def without_dstream(tmp_path):
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare/dstream.py").write_text("raise ModuleNotFoundError('no module named dstream')")
    return {"cwd": tmp_path / "bare"}


def test_a_worker_without_dstream_is_named_and_left_alive(cluster, tmp_path, without_dstream, caplog):
    with DaskContext(cluster.address) as sc, Counting(sc, tmp_path / "checkpoint") as job:
        job.step()
        bare = cluster.start_worker("bare", **without_dstream)
        try:
            [address] = cluster.await_workers("bare")
            until(lambda: statuses(sc).get(address) and job.step() and statuses(sc)[address] == "refused")
            assert sc.range(50, numSlices=25).count() == 50
            assert f"no work goes to the worker at {address}, which cannot import dstream" in caplog.text
            with DaskContext(cluster.address) as fresh, raises("CLUSTER_MISMATCH", "pip install dask-dstream=="):
                fresh.range(1).count()
            assert bare.poll() is None
        finally:
            cluster.kill(bare)


def test_a_scheduler_without_dstream_is_named(tmp_path, without_dstream):
    with (
        Processes(without_dstream["cwd"]) as cluster,
        cluster.client() as client,
        DaskContext(client) as sc,
        raises("CLUSTER_MISMATCH", r"scheduler at .* cannot import dstream"),
    ):
        sc.range(1).count()


def test_other_versions_are_named(cluster, monkeypatch):
    monkeypatch.setattr(handshake, "VERSIONS", {**handshake.VERSIONS, "duckdb": "0.9"}, raising=False)
    with DaskContext(cluster.address) as sc, raises("CLUSTER_MISMATCH", r"but the driver has duckdb 0\.9"):
        sc.range(1).count()


@pytest.mark.skipif(not os.path.exists(OWN_FOLDER), reason="needs /proc")
@pytest.mark.parametrize("role", ["checkpoint", "input", "output"])
def test_a_folder_that_workers_do_not_share_stops_the_start(cluster, tmp_path, monkeypatch, role):
    monkeypatch.chdir(tmp_path)
    paths = {name: f"{OWN_FOLDER if name == role else tmp_path}/{name}" for name in ("checkpoint", "input", "output")}
    for folder in (tmp_path, cluster.folder):
        (folder / "input").mkdir(exist_ok=True)
    (tmp_path / "input/a.csv").write_text("n\n1\n")
    with DaskContext(cluster.address) as sc:
        with StreamingContext(sc, checkpoint=paths["checkpoint"]) as ssc:
            ssc.fileStream(paths["input"], "csv").toFiles(paths["output"])
            with raises("CLUSTER_MISMATCH", f"cannot see the {role} at {OWN_FOLDER}"):
                ssc.step()
        assert sc.range(3).count() == 3


@pytest.mark.skipif(not os.path.exists(OWN_FOLDER), reason="needs /proc")
def test_a_late_worker_with_a_copy_of_the_checkpoint_writes_nothing(cluster, tmp_path, monkeypatch, caplog):
    """Even when the driver has not yet heard of it, and Dask hands it a task."""
    monkeypatch.chdir(cluster.folder)
    with DaskContext(cluster.address) as sc:
        with Counting(sc, f"{OWN_FOLDER}/state") as earlier:
            earlier.step()
        shutil.copytree("state", tmp_path / "state")
        copied = sorted((tmp_path / "state").rglob("*"))
        with Counting(sc, f"{OWN_FOLDER}/state") as job:
            job.totals.update(earlier.totals)
            job.step()
            late = cluster.start_worker("late", cwd=tmp_path)
            try:
                [address] = cluster.await_workers("late")
                monkeypatch.setattr(SpeculativeRun, "straggler_seconds", 300)
                with monkeypatch.context() as patch:

                    def misplace(placement, shapes, workers):
                        patch.undo()
                        return dict.fromkeys(placement.place(shapes, workers), address)

                    patch.setattr(WorkerRegistry, "await_handshakes", lambda self: None)
                    patch.setattr(WorkerRegistry, "refresh", lambda self: None)
                    patch.setattr(Placement, "place", misplace)
                    job.step()
                assert f"the worker at {address} cannot see the checkpoint" in caplog.text
                until(lambda: job.step() and statuses(sc)[address] == "refused")
                assert sorted((tmp_path / "state").rglob("*")) == copied
            finally:
                cluster.kill(late)
