"""A job's states and launch options, the guard of a saved graph, and the scratch context of `dstream.testing`."""

from pathlib import Path

import dask.config

from dstream import DaskContext, StreamingContext
from dstream.api.get_or_create import recovery
from dstream.core import launch
from dstream.driver.job import JobState
from dstream.testing import batches, jobOf, openJob, queue, rows, stream
from tests.engine.support import context, totals
from tests.errors import raises


def test_a_job_goes_through_its_states_in_order():
    with StreamingContext(batchDuration="10ms") as ssc:
        job, seen = jobOf(ssc), []

        def stop_from_inside(rdd):
            seen.append(job.state)
            ssc.stop()
            seen.append(job.state)

        ssc.queueStream([[1]]).foreachRDD(stop_from_inside)
        seen.append(job.state)
        openJob(ssc)
        seen.append(job.state)
        ssc.start()
        assert ssc.awaitTerminationOrTimeout(60)
    assert [*seen, job.state] == list(JobState)


def test_a_job_keeps_the_launch_options_that_its_context_was_made_under(tmp_path, monkeypatch):
    with context(tmp_path) as ssc:
        monkeypatch.setattr(launch, "current", launch.LaunchOptions(finish=True, resets=["unknown"]))
        totals(ssc, 2).toMemory()
        ssc.processAllAvailable()
        assert ssc.status()["status"] == "idle"


def test_scratch_streams_share_a_context_until_it_has_run_even_if_that_fails():
    before = list(DaskContext._active)
    first, second = queue([1]), queue([0])
    assert first.context() is second.context()
    with raises("BATCH_FAILED", "ZeroDivisionError", cause="USER_CODE_FAILED"):
        batches(first.union(second).map(lambda n: 1 / n))
    assert batches(queue([2, 1])) == [[1, 2]]
    assert DaskContext._active == before


def test_the_scratch_context_leaves_the_checkpoint_of_the_settings_alone(tmp_path):
    with dask.config.set({"dstream.checkpoint": str(tmp_path)}):
        assert rows(stream(n=[1])) == [{"n": 1}]
    assert not list(tmp_path.iterdir())


def test_a_saved_graph_is_guarded_by_the_source_of_the_whole_package(monkeypatch):
    before, read = recovery._own_checksum(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * (path.parent.name == "operators"))
    assert recovery._own_checksum.__wrapped__() != before
