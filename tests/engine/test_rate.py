"""Batches fit the interval and memory, and a job that cannot keep up says so."""

import io
import random

import pytest

from dstream import Checkpoint, Progress
from dstream.cli.reporting import ProgressLine
from dstream.core.settings import Settings
from dstream.driver.backpressure import RateEstimator
from dstream.execution.executors import Threads
from dstream.testing import jobOf
from tests.engine.support import context

MB = 1_000_000


def backlog(rate, batches, bytes_per_ms, fixed_ms=0, *, live=True, memory_bytes=None, noise=0):
    """The size and duration of each batch of a job that always has input waiting."""
    rng, seen = random.Random(0), []
    for _ in range(batches):
        size = rate.cap(live=live, memory_bytes=memory_bytes)
        seen.append((size, (fixed_ms + size / bytes_per_ms) * rng.uniform(1 - noise, 1 + noise)))
        rate.observe(Progress(0, 0, 0, seen[-1][1], input_bytes=size, backlog_bytes=1))
    return seen


@pytest.mark.parametrize("bytes_per_ms", [200, 5000, 200_000])
@pytest.mark.parametrize("fixed_ms", [0, 300])
def test_batches_come_to_fill_most_of_the_interval(bytes_per_ms, fixed_ms):
    durations = [ms for _, ms in backlog(RateEstimator(Settings(), 1000), 200, bytes_per_ms, fixed_ms, noise=0.05)]
    assert all(700 < ms <= 1020 for ms in durations[12:]), durations


def test_the_cap_follows_a_job_that_slows_down_and_speeds_up():
    rate = RateEstimator(Settings(), 1000)
    for bytes_per_ms in (50_000, 2000, 50_000):
        assert 800 < backlog(rate, 30, bytes_per_ms, 50)[-1][1] <= 1000


def test_a_fixed_cost_longer_than_the_interval_does_not_starve_the_job():
    size, duration_ms = backlog(RateEstimator(Settings(), 1000), 40, 10_000, fixed_ms=5000)[-1]
    assert size / duration_ms > 0.45 * 10_000


def test_a_small_batch_says_nothing_about_a_large_one():
    rate = RateEstimator(Settings(), 1000)
    first = rate.cap(live=True, memory_bytes=None)
    for duration_ms in (1, 5000):
        rate.observe(Progress(0, 0, 0, duration_ms, input_bytes=100))
        assert rate.cap(live=True, memory_bytes=None) == first <= 1 << 20


def test_memory_caps_every_batch_and_the_first_too():
    sizes = [size for size, _ in backlog(RateEstimator(Settings(), 1000), 9, MB, live=False, memory_bytes=80 * MB)]
    assert sizes == [10 * MB] * 9
    assert backlog(RateEstimator(Settings(), 1000), 9, MB, live=False)[-1][0] == Settings().max_batch_bytes


def test_sources_share_one_cap_and_a_quiet_one_leaves_its_part_to_the_others(tmp_path):
    for name, lines in {"a": 4000, "b": 4000, "c": 10}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "lines.txt").write_text("123456789\n" * lines)
    with context(tmp_path / "ckpt", first_batch_size=30_000, max_batch_size=30_000, task_size=1000) as ssc:
        for name in "abc":
            ssc.fileStream(tmp_path / name, "text").named(name).toMemory()
        first, second = ssc.step(), ssc.step()
        ssc.processAllAvailable()
    assert first.input_bytes <= 30_100 and first.rows_in["c"] == 10
    assert second.rows_in == pytest.approx({"a": 1500, "b": 1500}, abs=5)
    assert Checkpoint(tmp_path / "ckpt").batches()["rows_in"].sum() == 8010


def test_a_job_that_cannot_keep_up_reports_its_lag_until_it_has_caught_up(tmp_path, caplog):
    def call(time, rdd):
        batches.append(time)
        jobOf(ssc).clock.time_ms += 4000 if len(batches) <= 30 else 0
        if len(batches) == 130:
            ssc.stop()

    batches, screen = [], io.StringIO()
    screen.isatty = lambda: True
    with context("memory://" + tmp_path.name, retain=1) as ssc:
        jobOf(ssc).observers.append(ProgressLine(screen))
        ssc.queueStream([]).foreachRDD(call)
        ssc.start()
        ssc.awaitTermination()
    told = [record.message for record in caplog.records if "behind" in record.message or "caught" in record.message]
    assert told[0].startswith("the job is about 12 s behind: batch 4 began 12 s late, took 4.0 s")
    assert len(told) == 3 and told[2] == "the job has caught up"
    assert "| lag 87 s |" in screen.getvalue()


def test_a_batch_fits_the_memory_of_the_threads_that_run_it(tmp_path, monkeypatch):
    monkeypatch.setattr(Threads, "memory", 8 * 5000)
    (tmp_path / "lines.txt").write_text("123456789\n" * 9000)
    for partitions, size in {None: 15_000, 2: 10_000}.items():
        with context(None, "local[3]", partitions=partitions, task_size=1000) as ssc:
            ssc.fileStream(tmp_path, "text").groupBy("value").agg("count(*) AS n").named("counts").toMemory()
            progress = ssc.step()
        assert progress.input_bytes == pytest.approx(size, abs=50)
        assert progress.state_bytes["counts"] > 0 and any("state counts" in stage for stage in progress.stage_ms)
