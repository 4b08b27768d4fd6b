"""A driver that is killed, or that sleeps while another takes over, at each point of a batch in turn."""

import contextlib
import itertools
import multiprocessing
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dstream import Superseded
from dstream.connectors.staged import TransactionalSink
from dstream.graph.sink import SinkNode
from dstream.testing import driverOf, openJob
from tests.stores import faults, places
from tests.stores.faults import at_point, build, check, table

pytestmark = pytest.mark.slow


def assert_all_met(names, place):
    wanted = {"before plans", "after staging", "before commits", "after commits", "after the table's commit"}
    inside = {"in transaction: loading", "after in transaction: UPDATE", "after in transaction: DELETE"}
    assert wanted | ({"before the table's commit"} if isinstance(place, places.Delta) else inside) <= set(names)


@pytest.mark.parametrize("name", ["sqlite", "postgres", "mysql", "delta", "delta_on_s3"])
def test_kill_9_at_every_point_leaves_the_one_shot_answer(name, request, tmp_path):
    place = request.getfixturevalue(name)
    processes, names = multiprocessing.get_context("forkserver"), []
    libraries = ["pandas", "pyarrow.parquet", "deltalake", "psycopg", "sqlalchemy.dialects.postgresql", "dask.threaded"]
    dialects = ["sqlalchemy.dialects.sqlite", "sqlalchemy.dialects.mysql"]
    processes.set_forkserver_preload([*libraries, *dialects, "pymysql", "s3fs", "dstream"])
    for point in itertools.count():
        driver = processes.Process(target=faults.recover_and_die, args=(tmp_path, place, point + 1, point))
        driver.start()
        driver.join(300)
        driver.kill()
        if driver.exitcode == 0:
            break
        assert driver.exitcode == -signal.SIGKILL, f"after a kill {names[-1:]}"
        names.append((tmp_path / "killed").read_text())
        (tmp_path / "killed").unlink()
    check(place, point + 2)
    assert_all_met(names, place)


def test_an_older_driver_waking_at_any_point_changes_nothing(place, tmp_path):
    tables, names, stopped = [table(0)], [], 0

    def take_over():
        with build(tmp_path, place, [*tables, table(len(tables)), table(len(tables) + 1)], partitions=2) as newer:
            newer.processAllAvailable()

    def sleep(name):
        names.append(name)
        epochs = len(list((tmp_path / "ckpt/epochs").iterdir()))
        takeovers.append(pool.submit(take_over))
        if isinstance(place, places.Sqlite) and "transaction" in name:  # Its lock is the sleeper's until it wakes.
            while len(list((tmp_path / "ckpt/epochs").iterdir())) == epochs and not takeovers[0].done():
                time.sleep(0.005)
        else:
            takeovers[0].result(300)

    for point in itertools.count():
        takeovers = []
        with ThreadPoolExecutor(1) as pool, contextlib.suppress(Superseded), build(tmp_path, place, tables) as older:
            openJob(older)
            tables.append(table(len(tables)))
            try:
                with at_point(point, sleep):
                    older.step()
            except Superseded:
                stopped += 1
        if not takeovers:
            break
        takeovers[0].result()
        tables += [table(len(tables)), table(len(tables) + 1)]
        check(place, len(tables))
    assert_all_met(names, place)
    assert stopped


def test_drivers_that_publish_one_batch_at_once_write_it_once(place, tmp_path, monkeypatch):
    """Each has read the marker, or is waiting to, before either writes."""
    contexts, tables = [], [table(0)]
    for _ in range(2):
        contexts.append(build(tmp_path, place, tables))
        openJob(contexts[-1])
    sinks = [driverOf(ssc).graph.of_kind(SinkNode)[0] for ssc in contexts]
    with monkeypatch.context() as patch:
        patch.setattr(sinks[1].sink, "publish", lambda *arguments: None)
        contexts[1].step()
    driver, meeting, real = driverOf(contexts[1]), threading.Barrier(2), TransactionalSink.check_kept

    def check_kept(*arguments):
        with contextlib.suppress(threading.BrokenBarrierError):
            meeting.wait(0.5)  # With a lock on the marker, they cannot meet.
        real(*arguments)

    monkeypatch.setattr(TransactionalSink, "check_kept", check_kept)
    assert place.read("rows") == []
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda node: node.sink.publish(driver.writer.job, 0, driver.values[sinks[1]]), sinks))
    check(place, 1)
    for ssc in contexts:
        with contextlib.suppress(Superseded):
            ssc.stop()
