"""Every case gives what PySpark gave, in one run and with a restart after every batch."""

import builtins
import json
import re
from pathlib import Path

import pytest

from dstream import DaskContext, DStream, StreamingContext
from dstream.testing import ManualClock, setClock
from tests.dstreams.cases import CASES, TICKS, Queues

ANSWERS = json.loads(Path(__file__).with_name("pyspark.json").read_text())
REFUSED = [name for name in CASES if isinstance(ANSWERS[name], str)]
RUNNING = [name for name in CASES if name not in REFUSED]
REMEMBERING = [name for name in RUNNING if any(word in name.lower() for word in ("window", "state", "inverse", "init"))]
INVERTIBLE = ("countByWindow", "countByValueAndWindow", "groupByKeyAndWindow")
ON_A_CLUSTER = [
    *("window of a window", "window that skips", *INVERTIBLE, *(f"{method} of 5 slides" for method in INVERTIBLE)),
    *("reduceByWindow", "reduceByWindow with an inverse", "reduceByKeyAndWindow", "inverse with filterFunc"),
    *("state with two consumers", "state that forgets", "state with keys of a class", "initial RDD"),
]


def run(names, master, folder, ticks_per_run):
    """All the cases as one job, which is far quicker than a job for each."""
    found = {name: {} for name in names}

    def keeper(name):
        return lambda time, rdd: found[name].update({str(round(time.timestamp())): sorted(map(repr, rdd.collect()))})

    (folder / "empty").mkdir()
    sc = DaskContext(master, conf={"spark.default.parallelism": 2})
    for first in range(1, TICKS + 1, ticks_per_run):
        with StreamingContext(sc, 1, checkpoint=folder / "ckpt") as ssc:
            setClock(ssc, ManualClock(first * 1000))
            for name in names:
                CASES[name](Queues(ssc, folder / "empty")).foreachRDD(keeper(name))
            for _ in range(ticks_per_run):
                ssc.step()
    sc.stop()
    return found


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run(RUNNING, "local[2]", tmp_path_factory.mktemp("cases"), TICKS)


@pytest.mark.parametrize("name", RUNNING)
def test_a_job_gives_what_pyspark_gives(unbroken, name):
    assert unbroken[name] == ANSWERS[name]


@pytest.mark.parametrize("name", REFUSED)
def test_a_job_that_pyspark_refuses_raises_the_same_kind_of_error(name, tmp_path):
    with StreamingContext() as ssc, pytest.raises(getattr(builtins, ANSWERS[name])):
        CASES[name](Queues(ssc, tmp_path))


@pytest.mark.slow
def test_a_restart_after_every_batch_changes_nothing(tmp_path):
    assert run(REMEMBERING, "local[2]", tmp_path, 1) == {name: ANSWERS[name] for name in REMEMBERING}


@pytest.mark.slow
def test_nor_does_it_on_a_cluster(client, tmp_path):
    assert run(ON_A_CLUSTER, client, tmp_path, 1) == {name: ANSWERS[name] for name in ON_A_CLUSTER}


def test_restarts_cover_every_stateful_and_windowed_method():
    """PySpark has no `mapWithState`, so `test_state.py` checks that against a model."""
    methods = {name for name in dir(DStream) if re.match(r"[a-z].*(Window|State)|window", name)}
    used = {word for name in ON_A_CLUSTER for word in CASES[name].__code__.co_names}
    assert methods - used == {"mapWithState"}
    assert set(ON_A_CLUSTER) <= set(REMEMBERING)
