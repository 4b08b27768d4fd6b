"""The test kit finds what it is there to find."""

from datetime import datetime

import pandas as pd
import pytest

from dstream import tumbling
from dstream.testing import Simulation, checkRecovery, simulate


def test_a_job_that_keeps_state_of_its_own_is_caught():
    def job(numbers):
        seen = []
        return numbers.transform(lambda rdd: seen.extend(rdd.collect()) or rdd.context.parallelize([sum(seen)]))

    with pytest.raises(AssertionError, match=r"with a restart after every step, step 1 published \[2\], not \[3\]"):
        checkRecovery(job, [[1], [2]])


@pytest.mark.slow
def test_every_crash_fires_and_some_repeat_a_callback():
    calls, repeats = [], set()

    def job(numbers):
        numbers.foreachRDD(lambda time, rdd: calls.append(time))
        return numbers

    for point in range(simulate(job, [[1], [2]]).points):
        calls.clear()
        run = simulate(job, [[1], [2]], crashAt=point)
        assert (run.crashes, run.published, len(set(calls))) == (1, [[1], [2]], 2)
        repeats.add(len(calls) - 2)
    assert repeats == {0, 1}


def test_tables_with_windows(master):
    def job(events):
        return events.withWatermark("t", "0s").groupBy(window=tumbling("1m")).agg("count(*) AS n").select("n")

    frames = [pd.DataFrame({"t": [datetime(2024, 1, 1, 0, minute)] * count}) for minute, count in [(0, 2), (5, 1)]]
    run = simulate(job, frames, steps=4, restartAfter=range(4), finish=True, master=master)
    assert [row for rows in run.published[:4] for row in rows] == [{"n": 2}]
    assert run.published[4] == [{"n": 1}]


def test_an_updating_table_shows_its_changes_and_keeps_the_time():
    def job(rows):
        return rows.groupBy("k").agg("count(*) AS n").withColumn("k", "upper(k)")

    frames = [pd.DataFrame({"k": ["a"]})] * 2
    assert simulate(job, frames, crashAt=11).published == [[{"k": "A", "n": n, "_deleted": False}] for n in (1, 2)]


def test_the_clock_runs_on_through_idle_steps_and_restarts():
    frames = [pd.DataFrame({"n": [1]})]

    def build(ssc):
        return ssc.tableStream(frames).select("second(now()) AS at")

    with Simulation(build, batchDuration="10s", start=datetime(2024, 1, 1)) as run:
        assert [run.step(), run.step(), run.step()] == [[{"at": 0}], [], []]
        run.restart()
        frames.append(frames[0])
        assert run.step() == [{"at": 30}]
