"""Broadcasts reach each worker once, and accumulators count each committed batch once."""

import gc
import os

import pytest

from dstream import DaskContext, StreamingContext
from dstream.execution import broadcast
from tests.errors import raises

BATCHES = [[1, 2], [3], [], [4, 5]]
QUICK = {"dstream.retries": 1}


class Traced:
    """Writes a line whenever a process unpickles it."""

    def __init__(self, log):
        self.log, self.ballast = log, os.urandom(1 << 20)

    def __setstate__(self, state):
        vars(self).update(state)
        with open(self.log, "a") as file:
            print(os.getpid(), file=file)


@pytest.mark.slow
def test_a_broadcast_reaches_each_worker_once(client, tmp_path, monkeypatch):
    graphs, get = [], client.get
    monkeypatch.setattr(client, "get", lambda graph, *args, **more: graphs.append(graph) or get(graph, *args, **more))
    with DaskContext(client) as sc:
        shared = sc.broadcast(Traced(tmp_path / "log"))
        name, rdd = shared._broadcast_value.name, sc.range(16, numSlices=16).map(lambda _: shared.value and os.getpid())
        users = {pid for _ in range(3) for pid in rdd.collect()}
        assert sorted(map(int, (tmp_path / "log").read_text().split())) == sorted([os.getpid(), *users])
        sent = [len(part) for graph in graphs for task in graph.values() for part in task.args if type(part) is bytes]
        assert 0 < max(sent) < 1 << 16
        assert set(client.run(lambda: name in broadcast._received).values()) == {True}
        shared = rdd = None
        gc.collect()
        sc.range(1).count()
        assert set(client.run(lambda: name in broadcast._received).values()) == {False}


def run(sc, folder, build, batches):
    """One life of a job."""
    with StreamingContext(sc, checkpoint=folder) as ssc:
        built = build(ssc.queueStream(BATCHES))
        for _ in range(batches):
            ssc.step()
        return built


def flaky(action):
    """Fails the first attempt at every batch, after its work is done."""
    tried = set()

    def callback(time, rdd):
        action(rdd)
        if time not in tried:
            tried.add(time)
            raise OSError("try again")

    return callback


def eager(stream):
    total = stream.context().sparkContext.accumulator(100)
    stream.map(lambda x: total.add(x)).foreachRDD(flaky(lambda rdd: rdd.count()))
    return lambda: total.value


def lazy(stream):
    made = []

    def count(rdd):
        if not made:
            made.append(rdd.context.accumulator(100))
        rdd.foreach(made[0].add)

    stream.foreachRDD(flaky(count))
    return lambda: made[0].value


def named(stream):
    seen = []

    def count(rdd):
        total = rdd.context.accumulator(100, name="total")
        rdd.foreach(total.add)
        seen.append(total.value)

    stream.foreachRDD(flaky(count))
    return lambda: seen[-1]


@pytest.mark.parametrize("build", [eager, lazy, named])
@pytest.mark.slow
def test_each_batch_counts_once_through_retries_and_restarts(master, tmp_path, build):
    totals = []
    for batches in (1, 2, 1):
        with DaskContext(master, conf=QUICK) as sc:
            totals.append(run(sc, tmp_path, build, batches)())
    assert totals == [103, 106, 115]


@pytest.mark.parametrize("build", [eager, lazy, named])
@pytest.mark.parametrize("retried", [False, True])
@pytest.mark.slow
def test_a_restart_on_the_same_context(sc, tmp_path, build, retried, monkeypatch):
    if not retried:
        monkeypatch.setitem(globals(), "flaky", lambda action: action)
    readers = [run(sc, tmp_path, build, 2) for _ in range(2)]
    assert readers[1]() == 115
    assert run(sc, tmp_path / "another", build, 1)() == 103


def test_a_batch_that_never_commits_does_not_count(tmp_path):
    def doomed(stream):
        read = eager(stream)
        stream.foreachRDD(lambda rdd: rdd.collect() != [3] or 1 / 0)
        return read

    with DaskContext("local[2]", conf=QUICK) as sc, raises("BATCH_FAILED", cause="USER_CODE_FAILED"):
        run(sc, tmp_path, doomed, 2)
    with DaskContext("local[2]", conf=QUICK) as sc:
        assert run(sc, tmp_path, eager, 1)() == 106


def test_lazy_accumulators_keep_their_totals_in_whatever_order_they_are_made(tmp_path):
    def build(stream):
        made = {}

        def count(rdd):
            for x in rdd.collect():
                if x % 2 and "odd" not in made:
                    made["odd"] = rdd.context.accumulator(0)
                if not x % 2 and "even" not in made:
                    made["even"] = rdd.context.accumulator(0)
                made["odd" if x % 2 else "even"].add(x)

        stream.foreachRDD(count)
        return made

    for batches in (1, 2, 1):
        with DaskContext("local[2]") as sc:
            made = run(sc, tmp_path, build, batches)
    assert {name: total.value for name, total in made.items()} == {"even": 6, "odd": 9}


def test_an_accumulator_for_each_batch_starts_afresh_and_does_not_pile_up(tmp_path):
    sums = []

    def count(rdd):
        total = rdd.context.accumulator(0)
        rdd.foreach(lambda x: total.add(x))
        sums.append(total.value)

    for batches in (1, 30):
        with DaskContext("local[2]") as sc:
            run(sc, tmp_path, lambda stream: stream.foreachRDD(count), batches)
            saved = sc.engine.accumulators.totals()
    assert sums == [3, 3, 0, 9] + [0] * 27
    assert len(saved) < 3


def test_a_name_is_taken_once(sc):
    sc.accumulator(0, name="rows")
    for name, code in [("rows", "DUPLICATE_NAME"), ("0", "INVALID_NAME"), ("a#b", "INVALID_NAME")]:
        with raises(code):
            sc.accumulator(0, name=name)
