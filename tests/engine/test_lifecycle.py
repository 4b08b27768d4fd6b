"""Starting, stepping, failing, stopping and finishing."""

import threading

import pyarrow as pa
import pytest

from dstream import Checkpoint, StreamingContext, UserCodeError
from dstream.driver.planning import BatchTimes
from dstream.testing import jobOf
from tests.engine.support import START_MS, as_totals, context, expected_totals, sales, totals
from tests.errors import raises


def test_a_failed_batch_is_retried_with_the_same_input_and_never_skipped(tmp_path):
    seen = []

    def job(ssc, fails):
        def call(frame, batch):
            seen.append((batch, len(frame)))
            if fails(batch):
                raise ConnectionError("the database is down")

        ssc.tableStream(sales(3)).foreachBatch(call)
        return totals(ssc, 3).toMemory()

    with context(tmp_path) as ssc:
        view = job(ssc, lambda batch: batch == 1)
        with raises(
            "BATCH_FAILED",
            r"batch 1 failed 3 times: step foreachBatch\(call at(.|\n)*frame 1",
            cause="USER_CODE_FAILED",
        ) as e:
            ssc.processAllAvailable()
        assert isinstance(e.value.__cause__.__cause__, ConnectionError)
        with raises("BATCH_FAILED", cause="USER_CODE_FAILED"):
            view.toPandas()
    with context(tmp_path) as ssc:
        view = job(ssc, lambda batch: seen.count((2, 3)) == 1)
        ssc.processAllAvailable()
    assert seen == [(0, 1), *[(1, 2)] * 4, (2, 3), (2, 3)]
    assert as_totals(view.toPandas()) == expected_totals(3)


def test_an_sql_error_names_the_one_fused_step_that_failed(tmp_path, master):
    with context(tmp_path, master, retries=0) as ssc:
        rows = ssc.tableStream([pa.table({"text": ["1", "x"]})])
        rows.where("text <> ''").select("text::int AS n").where("n > 0").toMemory()
        with raises("BATCH_FAILED", r"step select\(text::int AS n\) failed.*'x'", cause="USER_CODE_FAILED") as failure:
            ssc.step()
    assert isinstance(failure.value.__cause__, UserCodeError)


def test_a_live_job_runs_until_a_callback_stops_it_and_commits_that_batch(tmp_path):
    with context(tmp_path) as ssc:
        view = totals(ssc, 9).toMemory()
        ssc.tableStream(sales(9)).foreachBatch(lambda frame, batch: batch == 3 and ssc.stop())
        ssc.start()
        ssc.awaitTermination()
        with raises("INVALID_STATE", "has been stopped"):
            ssc.step()
    assert as_totals(view.toPandas()) == expected_totals(4)
    assert Checkpoint(tmp_path).batches()["time"].diff().dropna().dt.total_seconds().tolist() == [1, 1, 1]


def test_stop_waits_for_the_batch_under_way(tmp_path):
    inside = threading.Event()
    with context(tmp_path) as ssc:
        ssc.tableStream(sales(9)).foreachBatch(lambda frame, batch: (inside.set(), jobOf(ssc).stopping.wait()))
        ssc.start()
        inside.wait()
        assert not ssc.awaitTerminationOrTimeout(0)
        with raises("INVALID_STATE", "already running"):
            ssc.step()
        with raises("INVALID_STATE", "has been started"):
            ssc.tableStream(sales(1)).pprint()
        ssc.stop()
        assert ssc.awaitTerminationOrTimeout(0)
    assert Checkpoint(tmp_path).batches()["batch"].tolist() == [0]


def test_a_live_failure_is_raised_even_if_nobody_awaits_it(tmp_path):
    with raises("BATCH_FAILED", "ZeroDivisionError", cause="USER_CODE_FAILED"), context(tmp_path) as ssc:
        ssc.tableStream(sales(1)).foreachBatch(lambda frame, batch: 1 / 0)
        ssc.start()
        jobOf(ssc).ended.wait()


def test_an_idle_table_job_commits_nothing_but_its_clock_moves(tmp_path):
    frames = sales(1)
    with context(tmp_path) as ssc:
        view = ssc.tableStream(frames).select("epoch_ms(now()) AS ms").toMemory()
        assert [ssc.step() is not None for _ in range(3)] == [True, False, False]
        frames.append(frames[0])
        assert ssc.step().batch == 1
    assert view.toPandas()["ms"].tolist() == [START_MS, START_MS + 3000]


def test_an_output_can_be_added_between_steps(tmp_path):
    with context(tmp_path) as ssc:
        rows = ssc.tableStream(sales(2))
        first = rows.toMemory()
        ssc.step()
        second = rows.where("true").toMemory()
        ssc.step()
    assert (len(first.toPandas()), len(second.toPandas())) == (3, 2)


def test_a_finished_job_ends_quietly_unless_there_is_new_input(tmp_path):
    for _ in range(2):
        with context(tmp_path) as ssc:
            totals(ssc, 2).toMemory()
            ssc.processAllAvailable(finish=True)
    with context(tmp_path) as ssc:
        view = totals(ssc, 2).toMemory()
        ssc.start()
        ssc.awaitTermination()
    assert as_totals(view.toPandas()) == expected_totals(2)
    assert Checkpoint(tmp_path).batches()["sealed"].tolist() == [False, False, True]
    with context(tmp_path) as ssc, raises("JOB_FINISHED", "finished at batch 2, but has new input: frame 2"):
        totals(ssc, 3).toMemory()
        ssc.processAllAvailable()


def test_other_frames_after_a_restart_are_not_skipped_in_silence(tmp_path):
    with context(tmp_path) as ssc:
        ssc.tableStream(sales(2)).toMemory()
        ssc.processAllAvailable()
    with context(tmp_path) as ssc, raises("INPUT_CHANGED"):
        ssc.tableStream(sales(5)[2:]).toMemory()
        ssc.processAllAvailable()


def test_a_temporary_checkpoint_is_announced_and_removed_unless_it_holds_rejected_rows(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    for times in ([0], [None]):
        assert not list(tmp_path.iterdir())
        with StreamingContext() as ssc:
            ssc.tableStream([pa.table({"t": pa.array(times, pa.timestamp("s"))})]).withWatermark("t", 0).toMemory()
            ssc.step()
    [kept] = tmp_path.iterdir()
    assert "uses a temporary one" in caplog.text and f"{kept} is kept" in caplog.text
    assert Checkpoint(kept).rejected()[["reason", "record"]].values.tolist() == [["no time", '{"t":null}']]


def test_a_job_with_no_output_is_refused(tmp_path):
    with context(tmp_path) as ssc, raises("NOTHING_TO_RUN"):
        totals(ssc, 1)
        ssc.start()


def test_ticks_are_caught_up_after_a_pause_and_skipped_after_long_downtime():
    timing = BatchTimes(1000, ticks=True)
    assert (timing.wait_ms(10_400), timing.next_tick(11_000)) == (600, 11_000)
    timing.passed(11_000, 11_100)
    assert (timing.wait_ms(30_500), timing.next_tick(30_500)) == (0, 12_000)
    assert timing.next_tick(500_500) == 500_000
    timing.passed(12_000, 500_000)  # Slow, but never away.
    assert timing.next_tick(500_500) == 13_000


def test_batch_times_increase_when_the_clock_goes_back_and_the_job_does_not_stall():
    timing = BatchTimes(1000, ticks=False, last_ms=900_000, seen_ms=900_000)
    assert (timing.next_tick(5_200), timing.next_instant(5_200), timing.wait_ms(5_200)) == (901_000, 900_001, 800)


@pytest.mark.parametrize("early_ticks", [0, 1, 2, 8])
def test_ticks_that_a_stop_ran_early_do_not_keep_batch_times_ahead_of_the_clock(early_ticks):
    timing, now_ms, times = (
        BatchTimes(1000, ticks=True, last_ms=10_000 + 1000 * early_ticks, seen_ms=10_400),
        10_500,
        [],
    )
    for _ in range(10):
        now_ms += timing.wait_ms(now_ms)
        times.append((tick_ms := timing.next_tick(now_ms), tick_ms - now_ms))
        timing.passed(tick_ms, now_ms := now_ms + 30)
    assert times == [(1000 * (11 + early_ticks + n), 1000 * max(early_ticks - n - 1, 0)) for n in range(10)]


def test_a_dstream_job_keeps_its_pace_when_the_clock_goes_far_back():
    assert BatchTimes(1000, ticks=True, last_ms=900_000, seen_ms=900_000).wait_ms(5_200) == 800
