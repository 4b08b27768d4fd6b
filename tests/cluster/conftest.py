"""One scheduler for all these tests, with the workers "one" and "two". What a test has killed is started again."""

import signal

import pytest

from benchmarks.processes import Processes
from dstream.execution.cluster.speculation import SpeculativeRun
from dstream.execution.cluster.worker_registry import WorkerRegistry


@pytest.fixture(scope="package")
def processes(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("cluster")) as processes:
        processes.workers = {}
        yield processes


@pytest.fixture
def cluster(processes, monkeypatch):
    monkeypatch.setattr(WorkerRegistry, "silent_seconds", 4)
    monkeypatch.setattr(SpeculativeRun, "straggler_seconds", 0.5)
    for name in ("one", "two"):
        if name not in processes.workers or processes.workers[name].poll() is not None:
            processes.workers[name] = processes.start_worker(name, env={"WORKER": name})
    processes.one, processes.two = processes.await_workers("one", "two")
    with processes.client() as client:  # On a slow machine, a first import would be taken for silence.
        client.run(exec, "import dstream, duckdb, pandas", {})
    yield processes
    for worker in processes.workers.values():
        worker.send_signal(signal.SIGCONT)
