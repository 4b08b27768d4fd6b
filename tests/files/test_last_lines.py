"""A last line without a newline in a live job: half written, or the end of a saved file."""

import os
import time
from types import SimpleNamespace

import pytest

from dstream import tumbling
from dstream.connectors.files import waiting
from dstream.driver.planning import BatchRequest, Trigger
from dstream.testing import driverOf, openJob


@pytest.fixture
def live(bench, monkeypatch):
    """Lets so many seconds pass for the waiting code, with a tick of a live job in each."""
    passed = [0]
    clock = SimpleNamespace(time=lambda: time.time() + passed[0], monotonic=lambda: time.monotonic() + passed[0])
    monkeypatch.setattr(waiting, "time", clock)
    monkeypatch.setattr(os, "utime", lambda path, times=None, utime=os.utime: utime(path, (clock.time(),) * 2))

    def run(seconds, step=1):
        for _ in range(0, seconds, step):
            openJob(bench.ssc)
            driverOf(bench.ssc).run(BatchRequest(Trigger.TICK, live=True))
            passed[0] += step

    return run


def test_a_writer_that_pauses_for_seconds_loses_no_half_line(bench, live):
    bench.start("text")
    bench.write("a", "one\ntw")
    live(8)
    bench.append("a", "o\nthr")
    live(30, step=10)
    assert bench.values() == ["one", "two"]


def test_a_writer_that_keeps_its_file_open_may_pause_for_any_time(bench, live):
    bench.start("text")
    with open(bench.write("a", "one\ntw"), "a") as writer:
        live(20_000, step=5000)
        assert bench.values() == ["one"]
        writer.write("o")
    live(20_000, step=5000)
    assert bench.values() == ["one", "two"]


def test_a_saved_file_is_read_to_its_end_even_if_it_was_seen_while_it_was_saved(bench, live):
    bench.start("text")
    bench.write("a", "one\ntw")
    live(1)
    bench.append("a", "o\nthree")
    live(90, step=10)
    assert bench.values() == ["one", "two", "three"]


def test_a_log_that_grows_by_blocks_waits_for_the_rest_of_its_line(bench, live):
    bench.start("text")
    bench.write("a", "one\n")
    live(1)
    bench.append("a", "x" * 8192)
    live(20_000, step=5000)
    assert bench.values() == ["one"]


@pytest.mark.parametrize("restarts", [False, True])
def test_last_lines_are_not_late_for_having_waited_and_windows_still_close(bench, live, restarts):
    def hourly(stream):
        return stream.withWatermark("t", "1s").groupBy(window=tumbling("1h")).agg("count(*) AS n").select("n")

    bench.start("csv", "t timestamp", then=hourly)
    for day in range(1, 10):
        bench.write(f"{day}.csv", f"t\n2020-01-0{day} 10:00\n2020-01-0{day} 01:00")
        live(6, step=3)
        if restarts and day == 2:
            bench.start("csv", "t timestamp", then=hourly)
    assert bench.values(), "some file always waits, and yet the watermark moves"
    live(30, step=5)
    assert bench.rejected().empty
    assert bench.values() == [1] * 17
