"""Real workers and a real scheduler are killed, frozen and held up in the middle of batches."""

import os
import signal
import threading

import pytest

from dstream import DaskContext
from dstream.execution.cluster import dask_cleanup
from dstream.execution.cluster.worker_registry import WorkerRegistry
from tests.cluster.jobs import Counting, Trap, statuses, until

pytestmark = pytest.mark.slow


def test_a_frozen_worker_is_worked_round_and_used_again_when_it_wakes(cluster, tmp_path, caplog):
    trap = Trap(tmp_path, signal.SIGSTOP)
    trap.set()
    with DaskContext(cluster.address) as sc, Counting(sc, tmp_path / "checkpoint", after=trap) as job:
        assert (job.step(), trap.sprung, job.step()) == (1, True, 2)
        assert statuses(sc) == {cluster.one: "ready", cluster.two: "silent"}
        assert f"{cluster.two} has stopped answering" in caplog.text
        shared = sc.broadcast(5)
        assert sc.range(2, numSlices=2).map(lambda _: shared.value).sum() == 10
        cluster.workers["two"].send_signal(signal.SIGCONT)
        until(lambda: statuses(sc)[cluster.two] == "ready")
        assert job.step() == 3
    with cluster.client() as client:
        assert client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.worker_ttl) == 300
        assert not any(
            "dstream" in name
            for name in client.run_on_scheduler(lambda dask_scheduler: [*dask_scheduler.worker_plugins])
        )


def test_results_held_by_a_worker_that_freezes_are_computed_again(cluster, tmp_path, caplog):
    attempts = []

    def freeze(rdd):
        attempts.append(len(attempts))
        if len(attempts) == 1:
            cluster.workers["two"].send_signal(signal.SIGSTOP)

    with DaskContext(cluster.address) as sc, Counting(sc, tmp_path / "checkpoint", each_batch=freeze) as job:
        assert (job.step(), len(attempts)) == (1, 2)
    assert "earlier results were on a worker that has died or frozen" in caplog.text


@pytest.mark.parametrize("where", ["before", "after"])
def test_a_straggler_is_overtaken_by_a_copy(cluster, tmp_path, where, caplog):
    caplog.set_level("INFO", "dstream")  # A `LocalCluster` raises the level of pytest's handlers while it lives.
    trap = Trap(tmp_path)
    with DaskContext(cluster.address) as sc, Counting(sc, tmp_path / "checkpoint", **{where: trap}) as job:
        try:
            job.step()
            trap.set()
            until(lambda: job.step() and trap.sprung)
            assert f"on {cluster.two} fell behind" in caplog.text
            assert statuses(sc)[cluster.two] == "lagging"
            job.step()
        finally:
            trap.let_go()
        until(lambda: statuses(sc)[cluster.two] == "ready")
        job.step()
    assert "ran twice" not in caplog.text


def test_a_slow_action_is_not_run_twice(cluster, tmp_path):
    trap, calls = Trap(tmp_path), tmp_path / "calls"
    calls.mkdir()

    def effect(rows):
        (calls / os.urandom(8).hex()).touch()
        trap(rows)

    checkpoint = tmp_path / "checkpoint"
    with (
        DaskContext(cluster.address) as sc,
        Counting(sc, checkpoint, each_batch=lambda r: r.foreachPartition(effect)) as job,
    ):
        job.step()
        trap.set()
        threading.Timer(3, trap.let_go).start()
        assert (job.step(), trap.sprung, len(list(calls.iterdir()))) == (2, True, 4)


def test_the_scheduler_keeps_no_record_of_each_graph(cluster):
    def records(dask_scheduler):
        return len(dask_scheduler.extensions["spans"].spans["dstream"].groups), len(dask_scheduler.task_prefixes)

    with cluster.client() as client, DaskContext(client) as sc:
        sc.range(1).count()
        prefixes = client.run_on_scheduler(records)[1]
        for _ in range(5):
            until(lambda: not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))
            sc.range(1).count()
        assert client.run_on_scheduler(records)[0] > 5
        client.run_on_scheduler(dask_cleanup.tidy_scheduler)
        groups, later_prefixes = client.run_on_scheduler(records)
        assert (groups <= 2, later_prefixes) == (True, prefixes)


def test_the_last_worker_is_killed_in_a_task_and_another_joins(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(
        WorkerRegistry, "silent_seconds", 300
    )  # So that the graph is never given up for want of workers.
    trap = Trap(tmp_path, signal.SIGKILL)
    trap.set()

    def replace():
        cluster.workers["two"].wait()
        cluster.workers["one"] = cluster.start_worker("one", env={"WORKER": "one"})

    cluster.kill(cluster.workers["one"])
    (replacing := threading.Thread(target=replace)).start()
    with DaskContext(cluster.address) as sc, Counting(sc, tmp_path / "checkpoint", after=trap) as job:
        assert (job.step(), trap.sprung) == (1, True)
    replacing.join()


def test_a_killed_worker_and_then_a_restarted_scheduler(cluster, tmp_path, caplog):
    trap = Trap(tmp_path, signal.SIGKILL)
    trap.set()

    def restart():
        until(lambda: "does not answer" in caplog.text)
        cluster.start_scheduler()
        until(lambda: "has no workers" in caplog.text)
        cluster.workers["one"] = cluster.start_worker("one", env={"WORKER": "one"})

    with DaskContext(cluster.address) as sc:
        shared = sc.broadcast(3)
        cached = sc.range(10, numSlices=2).map(lambda n: n * shared.value).cache()
        sums = []
        with Counting(sc, tmp_path / "checkpoint", after=trap, each_batch=lambda _: sums.append(cached.sum())) as job:
            assert (job.step(), trap.sprung, cluster.workers["two"].wait()) == (1, True, -signal.SIGKILL)
            cluster.kill(cluster.scheduler)
            cluster.kill(cluster.workers["one"])
            (restarting := threading.Thread(target=restart)).start()
            assert job.step() == 2
            restarting.join()
    assert set(sums) == {135}
