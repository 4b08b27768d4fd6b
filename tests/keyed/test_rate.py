"""`rateStream` gives each number once, at the time that its rate says."""

import math
import random
from datetime import datetime, timedelta
from fractions import Fraction

import pytest

from tests.errors import raises
from tests.keyed.conftest import START_MS, tuples

FIRST = datetime(1970, 1, 1) + timedelta(milliseconds=START_MS - 1000)


@pytest.mark.parametrize("rate", [Fraction(1, 3), Fraction(5, 2), 7, 999])
@pytest.mark.slow
def test_rows_keep_to_the_rate_across_restarts_downtime_and_small_batches(context, rate):
    rng = random.Random(str(rate))
    for seconds in (0, 3, 90):
        options = {"partitions": rng.randint(1, 3), "first-batch-size": "200kB", "max-batch-size": "200kB"}
        with context(now_ms=START_MS + seconds * 1000, **options) as ssc:
            view = ssc.rateStream(float(rate)).toMemory()
            ssc.step()
            ssc.processAllAvailable()
    rows = tuples(view)
    assert rows == [(FIRST + timedelta(microseconds=n * 10**6 // Fraction(rate)), n) for n in range(len(rows))]
    assert len(rows) in (math.ceil(rate * 91), math.ceil(rate * 92))


def test_each_step_has_one_interval_of_rows(context, master):
    with context(master, partitions=2) as ssc:
        ssc.rateStream(10).toMemory()
        assert [ssc.step().rows_in for _ in range(3)] == [{"rate": 10}] * 3


def test_a_failed_batch_is_given_the_same_rows_whenever_it_is_run_again(context):
    frames = []

    def fail(frame, batch):
        frames.append(frame)
        raise RuntimeError

    for later_ms, rate in [(0, 4), (500_000, 9)]:
        with context(now_ms=START_MS + later_ms) as ssc, raises("BATCH_FAILED", cause="USER_CODE_FAILED"):
            ssc.rateStream(rate).foreachBatch(fail)
            ssc.step()
    assert len(frames[0]) == 4
    assert frames[0].equals(frames[1])


def test_a_new_rate_applies_from_the_next_row(context):
    for rate in (2, 4):
        with context() as ssc:
            view = ssc.rateStream(rate).toMemory()
            ssc.step()
    assert [((t - FIRST).total_seconds(), n) for t, n in tuples(view)] == list(
        zip([0, 0.5, 1, 1.25, 1.5, 1.75], range(6), strict=True)
    )


@pytest.mark.parametrize("rate", [0, -1, True, "10", math.nan, math.inf])
def test_a_rate_must_be_a_positive_number(ssc, rate):
    with raises("INVALID_ARGUMENT", "rowsPerSecond"):
        ssc.rateStream(rate)
