"""A row that kills each worker that meets it stops the job after a few, while other deaths do not."""

import os
import signal
import threading

import pytest

from benchmarks.processes import Processes
from dstream import DaskContext, StreamingContext
from tests.errors import raises

pytestmark = pytest.mark.slow

MOST_WORKERS = 20


class Poison:
    """Kills its process on the row "poison", so many `times`."""

    def __init__(self, folder, times):
        self.folder, self.times = folder, times
        folder.mkdir()

    @property
    def deaths(self):
        return len(os.listdir(self.folder))

    def __call__(self, row):
        if row == "poison" and self.deaths < self.times:
            (self.folder / str(os.getpid())).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return row


@pytest.fixture
def address(tmp_path):
    """That of a cluster in which a worker that dies is replaced, as by a nanny."""
    over = threading.Event()

    def supervise():
        started = 2
        while not over.wait(0.1):
            for at in (at for at, worker in enumerate(workers) if worker.poll() is not None):
                workers[at] = processes.start_worker(f"w{(started := started + 1)}")

    with Processes(tmp_path) as processes:
        workers = [processes.start_worker(name) for name in ("w1", "w2")]
        processes.await_workers("w1", "w2")
        (supervisor := threading.Thread(target=supervise)).start()
        yield processes.address
        over.set()
        supervisor.join()


def test_the_job_stops_names_the_input_and_goes_on_once_the_row_is_passed_over(tmp_path, address):
    def run(function):
        with DaskContext(address) as sc, StreamingContext(sc, checkpoint=tmp_path / "ckpt", partitions=5) as ssc:
            ssc.textFileStream(tmp_path / "in").map(function).foreachRDD(lambda rdd: seen.extend(rdd.collect()))
            ssc.processAllAvailable()

    seen, poison = [], Poison(tmp_path / "deaths", MOST_WORKERS)
    (tmp_path / "in").mkdir()
    for name, row in zip("abcde", ["orange"] * 4 + ["poison"], strict=True):
        (tmp_path / "in" / name).write_text(f"{row}\n")
    with raises(
        "BATCH_FAILED", r"failed 3 times: \d+ workers died .* map.*\(input: \S*in/e\)", cause="TASK_KILLED_WORKERS"
    ):
        run(poison)
    assert 4 <= poison.deaths <= 12 and not seen
    run(lambda row: None if row == "poison" else poison(row))
    assert seen == ["orange"] * 4 + [None]


def test_deaths_within_the_limit_use_no_retry_and_are_forgotten_after_the_batch(tmp_path, address):
    seen, poison = [], Poison(tmp_path / "deaths", 3)
    with (
        DaskContext(address, conf={"dstream.retries": 0}) as sc,
        StreamingContext(sc, checkpoint=tmp_path / "c") as ssc,
    ):
        ssc.queueStream([["poison"]] * 2).map(poison).foreachRDD(lambda rdd: seen.extend(rdd.collect()))
        ssc.step()
        next(poison.folder.iterdir()).unlink()
        ssc.step()
    assert (seen, poison.deaths) == (["poison"] * 2, 3)
