"""Neither a row that is ahead of the clock nor a brief jump of the machine's clock closes anything early."""

import contextlib
import logging
import time

import pyarrow as pa
import pytest

from dstream import Checkpoint, tumbling
from dstream.core.clock import Clock
from dstream.driver.background import Inline
from dstream.driver.planning import BatchTimes
from dstream.testing import jobOf, setClock
from tests.engine.support import START_MS, context

MINUTE, HOUR, DAY = 60_000, 3_600_000, 86_400_000
YEAR = 365 * DAY


def at(*offsets_ms):
    return pa.table({"t": pa.array([(START_MS + offset) * 1000 for offset in offsets_ms], pa.timestamp("us"))})


def counted(ssc, frames, **options):
    rows = ssc.tableStream(frames, "t timestamp").withWatermark("t", "10m", **options)
    return rows.groupBy(window=tumbling("1m")).agg("count(*) AS n").toMemory()


def total(view):
    return view.toPandas()["n"].sum()


def rejected(folder):
    return Checkpoint(folder).rejected()["reason"].tolist()


@pytest.mark.parametrize("options", [{}, {"idleAfter": "1s"}])
def test_a_row_ahead_of_the_clock_makes_no_other_late_and_a_finish_closes_its_window(tmp_path, options):
    with context(tmp_path) as ssc:
        view = counted(ssc, [at(0, 9 * HOUR), at(0, -5 * MINUTE), at(-9 * MINUTE)], **options)
        for _ in range(3):
            progress = ssc.step()
            assert (progress.watermark_us or 0) <= (progress.time_ms - 10 * MINUTE) * 1000
        ssc.processAllAvailable(finish=True)
    assert (total(view), rejected(tmp_path)) == (5, [])


def test_the_watermark_catches_up_as_the_clock_does_and_stops_at_the_greatest_time(tmp_path):
    frames, closed = [at(HOUR, 2 * HOUR, 3 * HOUR)], []
    for now_ms in (0, HOUR + 9 * MINUTE, HOUR + 12 * MINUTE, 9 * HOUR):
        with context(tmp_path, now_ms=START_MS + now_ms) as ssc:
            view = counted(ssc, frames)
            ssc.processAllAvailable()
        closed.append(total(view))
    assert closed == [0, 0, 1, 2]


def test_input_that_gathered_during_a_stop_is_not_late_for_a_row_that_was_ahead(tmp_path):
    frames = [at(0, 9 * HOUR), *(at(minutes * MINUTE) for minutes in (1, 20, 40, 59))]
    for now_ms, count in ((0, 1), (HOUR, 5)):
        with context(tmp_path, now_ms=START_MS + now_ms) as ssc:
            view = counted(ssc, frames[:count])
            ssc.processAllAvailable()
    assert (total(view), rejected(tmp_path)) == (4, [])


LAGGING = {
    "among the others": [(0, [-HOUR, 9 * HOUR])],
    "in a batch of its own": [(0, [-HOUR]), (1, [9 * HOUR])],
    "before any other": [(0, [9 * HOUR])],
    "in every batch": [(n, [-HOUR, 9 * HOUR + n]) for n in range(3)],
    "and the next file comes a day later": [(0, [-HOUR, 9 * HOUR]), (DAY, [])],
    "and the clock gets there before the feed": [(0, [-HOUR]), (1, [9 * HOUR]), (9 * HOUR + 30 * MINUTE, [])],
    "and others have come since": [(0, [-HOUR]), (1, [9 * HOUR]), (2, [-HOUR]), (DAY, [])],
}


def feed(folder, arrivals, **options):
    """Each arrival is a time and its rows. A DStream has a batch without input run after each. Returns the count."""
    frames = []
    for now_ms, offsets in arrivals:
        frames += [at(*offsets)] if offsets else []
        with context(folder, now_ms=START_MS + now_ms) as ssc:
            view = counted(ssc, frames, **options)
            ssc.queueStream([]).foreachRDD(lambda rdd: None)
            ssc.step()
            ssc.step()
    return total(view)


@pytest.mark.parametrize("arrivals", LAGGING.values(), ids=LAGGING)
@pytest.mark.slow
def test_a_row_ahead_of_the_clock_makes_no_row_of_a_lagging_feed_late(tmp_path, arrivals):
    feed(tmp_path, [*arrivals, (arrivals[-1][0] + 1, [-HOUR + MINUTE])])
    assert rejected(tmp_path) == []


@pytest.mark.parametrize("first", [-YEAR, HOUR])
def test_a_feed_that_stays_ahead_of_the_clock_has_its_windows_closed(tmp_path, first):
    arrivals = [(0, [first]), *((n * HOUR, [(n + 1) * HOUR]) for n in range(1, 5))]
    assert (feed(tmp_path, arrivals), rejected(tmp_path)) == (3, [])


def test_rows_ahead_of_the_clock_do_not_keep_an_input_from_being_idle(tmp_path):
    assert feed(tmp_path, [(0, [0]), (HOUR - MINUTE, [9 * HOUR]), (HOUR, [9 * HOUR])], idleAfter="30m") == 1


@pytest.mark.parametrize(("ahead_ms", "notices"), [([9 * HOUR] * 3, 1), ([9 * HOUR], 0), ([MINUTE] * 3, 0)])
def test_a_job_says_once_that_most_rows_are_ahead_of_the_clock(tmp_path, caplog, ahead_ms, notices):
    with context(tmp_path) as ssc, caplog.at_level(logging.WARNING, "dstream"):
        counted(ssc, [at(0, 0, *ahead_ms)] * 2)
        ssc.processAllAvailable()
    assert sum("ahead of the clock" in text and "timezone=" in text for text in caplog.messages) == notices


class Machine:
    """A machine whose clock is wrong by `error_ms`."""

    def __init__(self, monkeypatch, folder):
        self.passed_ms = self.error_ms = 0
        self._folder = folder
        monkeypatch.setattr(time, "time_ns", lambda: (START_MS + self.passed_ms + self.error_ms) * 10**6)
        monkeypatch.setattr(Clock, "uptime_ms", lambda clock: self.passed_ms, raising=False)

    @contextlib.contextmanager
    def run(self):
        with context(self._folder) as ssc:
            setClock(ssc, Clock())
            jobOf(ssc).background = Inline()
            yield ssc

    def step(self, ssc, ms=1000):
        """The batch's time, since the start."""
        self.passed_ms += ms
        progress = ssc.step()
        return progress and progress.time_ms - START_MS


@pytest.fixture
def machine(monkeypatch, tmp_path):
    return Machine(monkeypatch, tmp_path)


@pytest.mark.parametrize("jump_ms", [YEAR, 5 * MINUTE, -YEAR])
@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.slow
def test_a_brief_jump_leaves_no_trace(machine, tmp_path, jump_ms, restarts):
    def build(ssc):
        ssc.queueStream([[0]] * 9).foreachRDD(lambda rdd: None)
        return counted(ssc, [at(n * 1000) for n in range(6)], idleAfter="1s")

    times = []
    with contextlib.ExitStack() as stack:
        for n, error_ms in enumerate([0, 0, jump_ms, jump_ms, 0, 0]):
            machine.error_ms = error_ms
            if restarts or not n:
                stack.close()
                view = build(ssc := stack.enter_context(machine.run()))
            times.append(machine.step(ssc))
        assert (times, total(view)) == ([1000, 2000, 3000, 4000, 5000, 6000], 0)
        ssc.processAllAvailable(finish=True)
    assert (total(view), rejected(tmp_path)) == (6, [])


def test_a_jump_in_the_middle_of_a_batch_leaves_no_trace(machine):
    with machine.run() as ssc:
        ssc.tableStream([at(0)] * 3).foreachBatch(lambda frame, batch: setattr(machine, "error_ms", YEAR * (not batch)))
        assert ssc.step().duration_ms == 0
        assert [machine.step(ssc), machine.step(ssc)] == [1000, 2000]


def test_a_brief_jump_expires_no_state_and_fires_no_timer(machine):
    class Count:
        def process(self, key, frame, state):
            state.value = (state.value or 0) + 1
            state.setTimer("30m", "batch")
            return pa.table({"n": [state.value]})

        def onTimer(self, key, time, state):
            return pa.table({"n": [-1]})

    with machine.run() as ssc:
        view = ssc.tableStream([pa.table({"k": [1]})] * 3).groupBy("k").process(Count(), "n int", ttl="1h").toMemory()
        for machine.error_ms in (0, YEAR, 0):
            machine.step(ssc)
    assert view.toPandas()["n"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_lasting_jump_is_followed_and_costs_no_row_meanwhile(machine, tmp_path, restarts):
    frames, times = [at(0), *[at(3 * DAY)] * 4], []
    with contextlib.ExitStack() as stack:
        for n in range(5):
            if restarts or not n:
                stack.close()
                counted(ssc := stack.enter_context(machine.run()), frames)
            times.append(machine.step(ssc, 25_000))
            machine.error_ms = 3 * DAY
    assert max(times[:4]) <= 100_000 and times[4] == 3 * DAY + 125_000
    assert rejected(tmp_path) == []


@pytest.mark.parametrize("rebooted", [False, True])
def test_the_clock_is_believed_at_once_after_a_long_stop_or_on_another_boot(machine, monkeypatch, rebooted):
    with machine.run() as ssc:
        counted(ssc, [at(0)])
        machine.step(ssc)
    machine.error_ms, machine.passed_ms = DAY, 1000 if rebooted else HOUR
    if rebooted:
        monkeypatch.setattr("dstream.core.clock._boot_id", lambda: "another")
    with machine.run() as ssc:
        counted(ssc, [at(0)] * 2)
        assert machine.step(ssc) == DAY + machine.passed_ms


@pytest.mark.parametrize("ticks", [False, True])
def test_a_live_job_comes_level_with_a_clock_that_was_set_back(ticks):
    timing, now_ms = BatchTimes(1000, ticks, last_ms=START_MS + MINUTE, seen_ms=START_MS), START_MS
    for _ in range(700):
        wait_ms = timing.wait_ms(now_ms)
        assert wait_ms <= 2000
        now_ms += wait_ms
        timing.passed(timing.next_tick(now_ms), now_ms)
    assert timing.last_ms == now_ms
