"""Each task runs a copy of a user's function, on threads as on a cluster."""

import random
import threading

import numpy as np
import pytest

from dstream import DaskContext, StreamingContext


def test_what_a_task_changes_reaches_neither_the_driver_nor_another_task(anywhere):
    seen = []
    rdd = anywhere.range(4, numSlices=2).map(lambda x: seen.append(x) or len(seen))
    assert (rdd.collect(), rdd.collect(), seen) == ([1, 2, 1, 2], [1, 2, 1, 2], [])


def test_a_retry_loses_no_row_that_the_failed_attempt_had_seen(master):
    seen, attempts = set(), []

    def fail_once(rdd):
        attempts.append(rdd.collect())
        assert len(attempts) > 1

    with DaskContext(master) as sc, StreamingContext(sc) as ssc:
        ssc.queueStream([[1, 2]]).filter(lambda x: x not in seen and not seen.add(x)).foreachRDD(fail_once)
        ssc.step()
    assert attempts == [[1, 2], [1, 2]]


def test_an_array_that_is_updated_in_place_keeps_its_old_value_in_earlier_steps(anywhere):
    weights, rdd = np.ones(1), anywhere.range(1, 3)
    for _ in range(3):
        rdd = rdd.map(lambda x: x * weights[0]).cache()
        weights[0] += 1
    assert rdd.collect() == [6, 12]


def test_neighbouring_steps_share_their_copy(anywhere):
    table = {}
    loaded = anywhere.range(1).mapPartitions(lambda rows: table.update({0: "zero"}) or rows)
    assert loaded.map(table.get).collect() == ["zero"]


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_tasks_do_not_repeat_each_others_random_numbers(anywhere, draw):
    assert len(set(anywhere.range(8, numSlices=4).map(lambda _: draw()).collect())) == 8


def test_a_function_that_cannot_be_pickled_runs_on_threads_and_says_so(sc, caplog):
    lock, shared, copied = threading.Lock(), [], []

    def locked(x):
        with lock:
            shared.append(x)

    sc.range(2).map(lambda x: copied.append(x) or x).foreach(locked)
    assert (sorted(shared), copied) == ([0, 1], [])
    assert "locked at test_functions.py" in caplog.text


def test_large_data_is_copied_with_a_warning_unless_it_is_broadcast(sc, caplog):
    table = bytearray(2 << 20)
    shared = sc.broadcast(table)
    assert sc.range(2).map(lambda _: id(shared.value)).collect() == [id(shared.value)] * 2
    assert not caplog.text
    assert sc.range(1).map(lambda at: table[at]).collect() == [0]
    assert "sc.broadcast" in caplog.text
