"""A start that is refused leaves the running driver alone, and one unfit worker does not keep a job down."""

import contextlib
import itertools
import os
import sqlite3

import pytest

from dstream import Checkpoint, InputError
from dstream.connectors.queue import FrameSource
from dstream.core import launch
from dstream.testing import driverOf, jobOf, openJob, setRunOptions
from tests.engine.support import Store, as_totals, context, expected_totals, sales, totals
from tests.errors import raises

OWN_FOLDER = "/proc/self/cwd"
"""One path that is another folder in each process, as a local path is on each host."""


def build(ssc, folder, out="out", columns=("*",)):
    takings = totals(ssc, 4)
    takings.changes().toFiles(folder / out)
    takings.select(*columns).toDatabase(folder / "shop.db", "takings")
    return takings


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_whole(folder):
    with contextlib.closing(sqlite3.connect(folder / "shop.db")) as shop:
        assert dict(shop.execute("SELECT item, takings FROM takings")) == expected_totals(4)


def other_aggregate(ssc, folder, patch):
    ssc.tableStream(sales(4)).groupBy("item").agg("max(price) AS takings").named("takings").toMemory()


def unknown_reset(ssc, folder, patch):
    setRunOptions(ssc, reset=["taking"])
    build(ssc, folder)


def unknown_replan(ssc, folder, patch):
    setRunOptions(ssc, replan=[("tables", 7)])
    build(ssc, folder)


def moved_sink(ssc, folder, patch):
    build(ssc, folder, out="elsewhere")


def foreign_output(ssc, folder, patch):
    (folder / "theirs").mkdir()
    (folder / "theirs/a.parquet").touch()
    build(ssc, folder).changes().toFiles(folder / "theirs")


def column_that_the_table_lacks(ssc, folder, patch):
    build(ssc, folder, columns=["*", "takings * 2 AS twice"])


def unreadable_source(ssc, folder, patch):
    def check(source, position):
        assert position
        raise InputError("there is no such topic.")

    patch.setattr(FrameSource, "check", check)
    build(ssc, folder)


@pytest.mark.parametrize(
    ("edit", "code", "message"),
    [
        (other_aggregate, "SINK_CHANGED", 'step "takings"'),
        (unknown_reset, "STEP_NOT_FOUND", "cannot reset"),
        (unknown_replan, "STEP_NOT_FOUND", "cannot replan"),
        (moved_sink, "SINK_CHANGED", "written batch 1"),
        (foreign_output, "OUTPUT_EXISTS", "did not write"),
        (column_that_the_table_lacks, "INCOMPATIBLE_TARGET", "twice"),
        (unreadable_source, "READ_FAILED", "no such topic"),
    ],
)
def test_a_refused_start_changes_nothing_and_the_running_driver_goes_on(tmp_path, monkeypatch, edit, code, message):
    with context(tmp_path / "ckpt") as running:
        build(running, tmp_path)
        running.step(), running.step()
        before = contents(tmp_path / "ckpt")
        with context(tmp_path / "ckpt") as edited, raises(code, message):
            edit(edited, tmp_path, monkeypatch)
            edited.step()
        assert contents(tmp_path / "ckpt") == before
        running.processAllAvailable()
    assert_whole(tmp_path)


def test_a_start_that_fits_takes_over_with_its_options(tmp_path, monkeypatch):
    with context(tmp_path / "ckpt") as running:
        build(running, tmp_path)
        running.step()
        monkeypatch.setattr(launch, "current", launch.LaunchOptions(resets=["output-out"]))
        with context(tmp_path / "ckpt") as edited:
            build(edited, tmp_path, out="elsewhere")
            edited.processAllAvailable()
        with raises("DRIVER_FENCED"):
            running.step()
    assert_whole(tmp_path)


@pytest.mark.parametrize("committed", [False, True])
@pytest.mark.slow
def test_batches_between_any_two_requests_of_the_checks_get_no_start_refused(committed):
    """The running driver meanwhile publishes its first output, or cleans away what the checks have just read."""

    def job(ssc, store):
        pairs = ssc.queueStream([], default=[(0, 1)]).updateStateByKey(lambda new, old: sum(new) + (old or 0), 1)
        pairs.saveAsTextFiles("sim://store/text/batch", storageOptions=store.options)

    def speculative_run(at):
        store, requests = Store(), []

        def meanwhile(kind, path):
            store.fault = lambda kind, path: None
            requests.append(kind)
            if kind != "create":
                # Also between reading a commit and looking for its files.
                if len(requests) == at or (len(requests) > at and path.endswith(".arrow")):
                    running.step()
                store.fault = meanwhile

        options = {"options": store.options, "retain": 1}
        with context("sim://store/ckpt", **options) as running, context("sim://store/ckpt", **options) as newer:
            job(running, store), job(newer, store)
            openJob(running)
            driverOf(running).cleaner.every = 1
            if committed:
                running.step()
            store.fault = meanwhile
            assert newer.step().batch == driverOf(running).next_batch
            jobOf(running).error, jobOf(running).error_seen = RuntimeError(), True
        return len(requests) > at

    assert next(at for at in itertools.count(1) if not speculative_run(at)) > 10


def test_a_damaged_checkpoint_is_refused_before_it_is_taken(tmp_path):
    with context(tmp_path) as running:
        totals(running, 2).toMemory()
        running.step()
        next((tmp_path / "files").iterdir()).unlink()
        with context(tmp_path) as newer, raises("CHECKPOINT_CORRUPT", "is missing"):
            totals(newer, 2).toMemory()
            newer.step()
    assert len(list((tmp_path / "epochs").iterdir())) == 1


@pytest.fixture
def share(client, tmp_path, monkeypatch):
    """`share(n)` lets so many of the two workers see the driver's own folder."""
    before = client.run(os.getcwd)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other").mkdir()

    def share(count):
        for at, worker in enumerate(before):
            client.run(os.chdir, tmp_path if at < count else tmp_path / "other", workers=[worker])

    yield share
    for worker, folder in before.items():
        client.run(os.chdir, folder, workers=[worker])


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists(OWN_FOLDER), reason="needs /proc")
@pytest.mark.parametrize("standby", [False, True], ids=["restart", "standby"])
def test_one_unfit_worker_stops_a_new_job_and_only_all_of_them_an_old_one(client, share, tmp_path, caplog, standby):
    @contextlib.contextmanager
    def job(master, standby=False):
        with context(f"{OWN_FOLDER}/ckpt", master, partitions=2) as ssc:
            setRunOptions(ssc, standby=standby)
            totals(ssc, 4).toMemory()
            yield ssc

    share(1)
    with job(client) as new, raises("CLUSTER_MISMATCH", "cannot see the checkpoint"):
        new.step()
    with job("local[1]") as running:
        running.step()
        share(0)
        with job(client) as refused, raises("CLUSTER_MISMATCH", "cannot see the checkpoint"):
            refused.step()
        running.step()
        share(1)
        with job(client, standby) as newer:
            newer.processAllAvailable()
        with raises("DRIVER_FENCED"):
            running.step()
    assert caplog.text.count("no work goes to the worker") == 1
    assert as_totals(Checkpoint(tmp_path / "ckpt").state("takings")) == expected_totals(4)
    assert not list((tmp_path / "other").iterdir())
