"""What a processor is called with, and when."""

import itertools
import threading
from datetime import date, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest

from dstream import tumbling
from dstream.testing import ManualClock, setClock
from tests.errors import raises
from tests.keyed.conftest import START_MS, finished, tuples

ZERO = pd.Timestamp("2020-01-01")


def at(second):
    return ZERO + pd.Timedelta(seconds=second)


def timed(ssc, *batches, delay=0):
    """Rows of the key "a", at these seconds."""
    frames = [pd.DataFrame({"k": "a", "t": [at(second) for second in batch]}) for batch in batches]
    return ssc.tableStream(frames, "k varchar, t timestamp").withWatermark("t", delay).groupBy("k")


def untimed(ssc, *batches):
    return ssc.tableStream([pd.DataFrame({"k": list(batch)}) for batch in batches], "k varchar").groupBy("k")


class Does:
    """A processor made of two functions, each of which may return a text to emit."""

    def __init__(self, on_rows, on_timer=None):
        self.process = lambda key, frame, state: self._said(on_rows(key, frame, state))
        self.onTimer = on_timer and (lambda key, time, state: self._said(on_timer(key, time, state)))

    @staticmethod
    def _said(text):
        return None if text is None else pd.DataFrame({"said": [str(text)]})


def saying(grouped, on_rows, on_timer=None, ttl=None):
    return grouped.process(Does(on_rows, on_timer), "said varchar", ttl=ttl).named("step")


def said(stream):
    return [text for (text,) in finished(stream)]


def second_of(key, time, state):
    return f"timer {(time - ZERO).total_seconds():g}"


def count(key, frame, state):
    state.value = (state.value or 0) + len(frame)
    return f"{key}{state.value}"


def test_values_outlive_restarts_and_show_in_the_checkpoint(context, master, saved):
    batches = ["aab", "b", "ab"]
    for upto in (1, 2, 3):
        with context(master, partitions=upto) as ssc:
            view = saying(untimed(ssc, *batches[:upto]), count).toMemory()
            ssc.processAllAvailable()
    assert sorted(tuples(view)) == [("a2",), ("a3",), ("b1",), ("b2",), ("b3",)]
    assert saved().state("step").sort_values("k").to_dict("list") == {"k": ["a", "b"], "value": [3, 3]}


@pytest.mark.parametrize(("keys", "shown"), [([], "()"), (["n"], "None"), (["k", "n"], "('a', None)")])
def test_a_key_is_a_value_or_a_tuple_and_a_frame_has_the_streams_columns(ssc, keys, shown):
    rows = ssc.tableStream([pd.DataFrame({"k": "a", "n": None, "t": [ZERO] * 2})], "k varchar, n int, t timestamp")
    describe = lambda key, frame, state: f"{key} {list(frame)} {list(frame.index)}"  # noqa: E731
    assert said(saying(rows.withWatermark("t", 0).groupBy(*keys), describe)) == [f"{shown} ['k', 'n', 't'] [0, 1]"]


def test_rows_wait_for_the_watermark_and_timers_fall_between_them(ssc, saved):
    def on_rows(key, frame, state):
        state.setTimer("2s")
        return f"{len(frame)} at {frame['t'][0].second}"

    view = saying(timed(ssc, [5, 1, 2, 5], [20, 3], [9], delay=10), on_rows, second_of).toMemory()
    ssc.step()
    ssc.step()
    assert tuples(view) == []
    ssc.processAllAvailable()
    expected = ["1 at 1", "1 at 2", "timer 3", "1 at 3", "timer 4", "timer 5", "2 at 5", "timer 7"]
    assert tuples(view) == [(text,) for text in expected]
    assert saved().rejected()["reason"].tolist() == ["late"]


def test_timers_are_set_once_cancelled_and_listed(ssc):
    def on_rows(key, frame, state):
        state.setTimer(at(50))
        state.clear()
        in_oslo = datetime(2020, 1, 1, 1, 0, 3, tzinfo=timezone(timedelta(hours=1)))
        for when in (at(4), timedelta(seconds=3), np.datetime64("2020-01-01T00:00:09"), in_oslo, date(2020, 1, 1)):
            state.setTimer(when)
        state.deleteTimer(at(9))
        state.deleteTimer(at(8))
        return [time.second for time in state.timers()]

    assert said(saying(timed(ssc, [1]), on_rows, second_of)) == ["[0, 3, 4]", "timer 0", "timer 3", "timer 4"]


def test_times_are_in_the_zone_of_the_frames(ssc):
    def on_rows(key, frame, state):
        state.value = frame["t"][0]
        state.setTimer(state.value + pd.Timedelta("1s"))

    rows = ssc.tableStream([pd.DataFrame({"t": [pd.Timestamp("2020-01-01", tz="Asia/Tokyo")]})]).withWatermark("t", 0)
    assert said(saying(rows.groupBy(), on_rows, lambda key, time, state: (time - state.value).seconds)) == ["1"]


@pytest.mark.parametrize("has_watermark", [False, True])
def test_a_batch_timer_fires_with_no_input_after_a_restart(context, has_watermark):
    def build(ssc):
        grouped = timed(ssc, [0, 1]) if has_watermark else untimed(ssc, "a")
        on_timer = lambda key, time, state: (state.clock, (state.batchTime - time).seconds)  # noqa: E731
        return saying(grouped, lambda key, frame, state: state.setTimer("5s", clock="batch"), on_timer).toMemory()

    with context() as ssc:
        build(ssc)
        ssc.step()
        ssc.step()
    with context() as ssc:
        view = build(ssc)
        woken = [progress.time_ms - START_MS for _ in range(8) if (progress := ssc.step())]
    assert (woken, tuples(view)) == ([6000 if has_watermark else 5000], [("('batch', 0)",)])


def test_finishing_fires_what_is_pending_and_ends(ssc):
    def on_rows(key, frame, state):
        state.value = state.value or state.setTimer("4s") or state.setTimer("1h", "batch") or "beating"

    def beat(key, time, state):
        state.setTimer("4s")
        state.setTimer("1s", "batch") if state.finishing else None
        return f"{second_of(key, time, state) if state.clock == 'event' else 'batch'} {state.finishing}"

    stream = saying(timed(ssc, [0, 10], delay=5), on_rows, beat)
    assert said(stream) == ["timer 4 False", "timer 8 False", "timer 12 True", "batch True"]


def test_timers_that_keep_waking_each_other_do_not_keep_a_job_from_stopping(context):
    class Racing(ManualClock):
        def now_ms(self):
            self.time_ms += 5
            return self.time_ms

    calls = itertools.count()

    def again(key, time, state):
        assert next(calls) < 500
        state.setTimer("1ms", "batch")
        state.setTimer(ZERO) if state.clock == "batch" else None

    with context() as ssc:
        setClock(ssc, Racing(START_MS))
        saying(timed(ssc, [0, 1]), again, again).toMemory()
        for _ in range(4):
            ssc.step()
        ssc.processAllAvailable()
    assert next(calls) > 2


def test_with_no_watermark_a_key_expires_in_batch_time(ssc, saved):
    view = saying(untimed(ssc, "ab", "", "a", "", "ab"), count, ttl=3).toMemory()
    for _ in range(8):
        ssc.step()
    assert sorted(text for (text,) in tuples(view)) == ["a1", "a2", "a3", "b1", "b1"]
    assert saved().batches()["time"].iloc[-1] == pd.Timestamp(START_MS + 7000, unit="ms")
    assert saved().state("step").empty


def test_under_a_watermark_a_key_expires_in_event_time_with_its_later_timers(ssc):
    def on_rows(key, frame, state):
        state.setTimer("3s")
        state.setTimer("4s")
        return count(key, frame, state)

    stream = saying(timed(ssc, [0, 2, 5]), on_rows, second_of, ttl=3)
    assert said(stream) == ["a1", "a2", "timer 3", "timer 4", "timer 5", "a1", "timer 8"]


def test_output_that_keeps_the_time_column_feeds_a_window(ssc, saved):
    class Echo:
        def process(self, key, frame, state):
            state.setTimer("7s")
            return frame

        def onTimer(self, key, time, state):
            return pd.DataFrame({"t": [time]})

    grouped = timed(ssc, [1, 4], [30], [31, 50], delay=2)
    with raises("MISSING_WATERMARK", "withWatermark"):
        grouped.process(Echo(), "k varchar").groupBy(window=tumbling(10))
    counts = grouped.process(Echo(), "t timestamp").groupBy(window=tumbling(10)).agg("count(*) AS n")
    assert sorted((start.second, n) for start, _, n in finished(counts)) == [(0, 3), (10, 1), (30, 4), (50, 2)]
    assert saved().rejected().empty


def test_results_of_different_types_and_reused_frames_keep_their_values(ssc):
    class Reuses:
        frame = pd.DataFrame({"n": [0]})

        def process(self, key, frame, state):
            self.frame.loc[0, "n"] = 2**53 + ord(key)
            return pd.DataFrame({"n": [1.0]}) if key in "cf" else self.frame

    rows = finished(untimed(ssc, "abcdefg").process(Reuses(), "n bigint"))
    assert sorted(n for (n,) in rows) == [1, 1, *(2**53 + ord(key) for key in "abdeg")]


@pytest.mark.parametrize(
    ("on_rows", "on_timer", "message"),
    [
        (lambda key, frame, state: frame["typo"], None, "KeyError"),
        (lambda key, frame, state: setattr(state, "value", threading.Lock()), None, "cannot pickle"),
        (lambda key, frame, state: setattr(state, "vlaue", 1), None, "vlaue"),
        (lambda key, frame, state: state.setTimer("1s", "batch"), None, "onTimer"),
        (lambda key, frame, state: state.setTimer("1s"), print, "needs a watermark"),
        (lambda key, frame, state: state.setTimer("1s", "wall"), print, "not 'wall'"),
        (lambda key, frame, state: state.setTimer(1700000000, "batch"), print, "takes a time"),
        (lambda key, frame, state: state.setTimer(pd.NaT, "batch"), print, "takes a time"),
        (lambda key, frame, state: state.setTimer("soon", "batch"), print, "not a duration"),
        (
            lambda k, f, state: state.setTimer(ZERO, "batch"),
            lambda k, t, state: state.setTimer(t, "batch"),
            "only later",
        ),
    ],
)
def test_a_mistake_names_the_step_and_the_key(ssc, on_rows, on_timer, message):
    with raises("BATCH_FAILED", rf"step process\(.*\) failed on 'a'.*{message}", cause="USER_CODE_FAILED"):
        said(saying(untimed(ssc, "a"), on_rows, on_timer))


def test_what_cannot_be_right_is_refused(context):
    with context() as ssc:
        with raises("INVALID_ARGUMENT", r"Pass Does\(\)"):
            untimed(ssc, "a").process(Does, "said varchar")
        with raises("INVALID_ARGUMENT", "with a method process"):
            untimed(ssc, "a").process(count, "said varchar")
        saying(timed(ssc, [0]), count).toMemory()
        ssc.step()
    with context() as ssc, raises("INCOMPATIBLE_STATE", "now runs in batch time"):
        said(saying(ssc.tableStream([], "k varchar, t timestamp").groupBy("k"), count))
