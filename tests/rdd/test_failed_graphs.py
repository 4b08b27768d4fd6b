"""A failed action leaves no task running that could still write files."""

import threading

from dstream import DaskContext
from tests.errors import raises


def test_a_failure_waits_for_the_tasks_beside_it():
    started, returned, ended = threading.Event(), threading.Event(), []

    def work(n):
        if n:
            started.wait()
            raise ValueError(n)
        started.set()
        ended.append(returned.wait(0.2))

    with DaskContext("local[2]") as sc, raises("USER_CODE_FAILED"):
        sc.parallelize([0, 1], 2).foreach(work)
    returned.set()
    assert ended == [False]
