"""When windows close, which rows are late, and how the watermark passes through restarts and chains of steps."""

from datetime import UTC, datetime

import pyarrow as pa
import pytest

from dstream import Checkpoint, counted, session, sliding, trailing, tumbling
from tests.aggregates.data import SEEDS, ZERO, at, events, session_sql, sliding_sql, timed
from tests.errors import raises
from tests.oracle import NOW_MS, assert_same, context, run

ZERO_MS = int(ZERO.replace(tzinfo=UTC).timestamp()) * 1000


def seconds(view):
    """Each row as (start, end, n)."""
    rows = view.toArrow().to_pylist()
    return sorted(((r["window_start"] - ZERO).total_seconds(), (r["window_end"] - ZERO).seconds, r["n"]) for r in rows)


def play(folder, window, *batches, finish=True):
    """The windows, and the times of the late rows, when the watermark is the greatest time in earlier batches."""
    with context(folder) as ssc:
        rows = ssc.tableStream([timed(*batch) for batch in batches]).withWatermark("t", 0)
        view = rows.groupBy("k", window=window).agg("count(*) AS n").toMemory()
        ssc.processAllAvailable(finish=finish)
    rejected = Checkpoint(folder).rejected()
    assert set(rejected["reason"]) <= {"late"}
    return seconds(view), [int(record.split(",")[0].split(":")[1]) for record in rejected["record"]]


def test_a_window_closes_when_the_watermark_reaches_its_end(tmp_path):
    assert play(tmp_path, tumbling("10s"), [0, 9], [10], [19], finish=False) == ([(0, 10, 2)], [])


def test_a_row_behind_the_watermark_is_late_only_if_its_window_has_closed(tmp_path):
    assert play(tmp_path, tumbling("10s"), [3, 18], [10, 9]) == ([(0, 10, 1), (10, 20, 2)], [9])


def test_a_row_is_late_if_any_of_its_sliding_windows_has_closed(tmp_path):
    assert play(tmp_path, sliding("10s", "5s"), [12], [9, 10]) == ([(5, 15, 2), (10, 20, 2)], [9])


def test_rows_exactly_one_gap_apart_are_two_sessions(tmp_path):
    assert play(tmp_path, session("5s"), [0], [5, 9]) == ([(0, 5, 1), (5, 14, 2)], [])


def test_a_row_out_of_order_bridges_two_sessions_and_takes_back_their_rows():
    with context() as ssc:
        rows = ssc.tableStream([timed(0, 8), timed(4)]).withWatermark("t", "1m")
        view = rows.groupBy("k", window=session("5s")).agg("count(*) AS n", emit="updates").toMemory()
        ssc.step()
        assert seconds(view) == [(0, 5, 1), (8, 13, 1)]
        ssc.step()
        assert seconds(view) == [(0, 13, 3)]


def test_a_row_far_behind_the_watermark_joins_a_session_that_is_still_open(tmp_path):
    assert play(tmp_path, session("5s"), range(10, 400, 4), [11, 9, 2]) == ([(10, 403, 99)], [9, 2])


def test_a_row_that_would_reopen_a_closed_session_is_late(tmp_path):
    assert play(tmp_path, session("10s"), [0, 12], [12], [9, 10]) == ([(0, 10, 1), (10, 22, 3)], [9])


def test_trailing_rises_at_once_falls_with_the_watermark_and_deletes_when_empty():
    frames = [timed(0, 6), timed(15, k="b"), timed(20, k="b"), timed(9, 10)]
    with context() as ssc:
        recent = ssc.tableStream(frames).withWatermark("t", 0).groupBy("k", window=trailing("10s", "5s"))
        view = recent.agg("count(*) AS n").where("k = 'a'").select("n").changes().toMemory()
        rejected = [ssc.step().rejected for _ in frames]
        assert rejected == [{}, {}, {}, {"late": 1}]
        frames.append(timed(25, k="b"))
        ssc.processAllAvailable()
        assert [tuple(row.values()) for row in view.toArrow().to_pylist()] == [
            (2, 0, False),
            (1, 2, False),
            (1, 5, True),
        ]


def test_one_row_dated_far_ahead_is_rejected_and_makes_no_other_late(tmp_path):
    ahead = pa.table({"id": [98, 99], "t": [datetime(2099, 1, 1), None], "k": ["a", "a"]})
    with context(tmp_path) as ssc:
        rows = ssc.tableStream([timed(1), ahead, timed(2), timed(3)]).withWatermark("t", 0)
        view = rows.groupBy(window=tumbling("10s")).agg("count(*) AS n").toMemory()
        ssc.processAllAvailable(finish=True)
    assert seconds(view) == [(0, 10, 3)]
    assert Checkpoint(tmp_path).rejected()["reason"].tolist() == ["future", "no time"]


@pytest.mark.slow
def test_restarting_after_every_batch_equals_one_unbroken_run(tmp_path):
    def build(ssc, t):
        rows = t.withWatermark("t", "1s")
        windows = [tumbling("5s"), sliding("9s", "3s"), session("3s"), counted(3), trailing("4s", "2s")]
        return [rows.groupBy("k", window=window).agg("count(*) AS n").changes() for window in windows]

    unbroken, broken = (run(build, 5, tmp_path, t=events(5), restarts=chance, batches=4) for chance in (0, 1))
    for ours, theirs in zip(broken.outputs, unbroken.outputs, strict=True):
        assert_same(ours, theirs)
    late = [sorted((row["batch"], row["record"]["id"]) for row in result.rejected) for result in (broken, unbroken)]
    assert late[0] == late[1] != []


def quiet_and_busy(ssc, busy, idle_after, fail=False):
    quiet = ssc.tableStream([timed(1)]).named("quiet").withWatermark("t", "2s", idleAfter=idle_after)
    rows = quiet.union(ssc.tableStream(busy).named("busy").withWatermark("t", "2s"))
    counts = rows.groupBy(window=tumbling("5s")).agg("count(*) AS n")
    counts.foreachBatch(lambda frame, batch: 1 / (not fail or frame.empty))
    return counts.toMemory()


@pytest.mark.parametrize(("idle_after", "closed"), [(None, []), ("3s", [(0, 5, 6)])])
def test_a_quiet_input_holds_windows_back_unless_it_may_go_idle(idle_after, closed):
    with context(now_ms=ZERO_MS) as ssc:
        view = quiet_and_busy(ssc, [timed(second) for second in range(10)], idle_after)
        for _ in range(10):
            ssc.step()
        assert seconds(view) == closed


def test_a_batch_that_is_run_again_much_later_uses_the_idle_watermark_of_its_plan(tmp_path):
    busy = [timed(1, 30), *(timed(30) for _ in range(12))]
    with context(tmp_path, now_ms=ZERO_MS) as ssc:
        quiet_and_busy(ssc, busy, "3s", fail=True)
        with raises("BATCH_FAILED", cause="USER_CODE_FAILED"):
            for _ in busy:
                ssc.step()
    with context(tmp_path, now_ms=NOW_MS) as ssc:
        view = quiet_and_busy(ssc, busy, "3s")
        assert ssc.step().watermark_us == (ZERO_MS + 5000) * 1000
        assert seconds(view) == [(0, 5, 2)]


def test_an_idle_stream_closes_its_last_window_with_no_further_input():
    with context(now_ms=ZERO_MS) as ssc:
        rows = ssc.tableStream([timed(1)]).withWatermark("t", "1s", idleAfter="2s")
        view = rows.groupBy(window=tumbling("5s")).agg("count(*) AS n").toMemory()
        ran = [ssc.step() is not None for _ in range(9)]
        assert seconds(view) == [(0, 5, 1)]
        assert sum(ran) == 2


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_windows_of_windows_see_no_row_as_late(seed, master, tmp_path):
    def build(ssc, t):
        fives = t.withWatermark("t", "2s").groupBy("k", window=tumbling("5s")).agg("count(*) AS n").named("first")
        visits = fives.groupBy("k", window=session("6s")).agg("sum(n) AS n")
        return [
            fives.groupBy(window=sliding("20s", "10s")).agg("max(n) AS n", "min(window_start) AS since"),
            visits.groupBy(window=tumbling("1m")).agg("median(n) AS n"),
        ]

    result = run(build, seed, tmp_path, master=master, t=events(seed), batches=5, restarts=0.2)
    fives = f"SELECT window_start AS w, window_end - INTERVAL '1 us' AS t, k, count(*) AS n FROM {sliding_sql(5, 5)}"
    fives = f"({fives} GROUP BY ALL)"
    visits = f"(SELECT window_end - INTERVAL '1 us' AS t, sum(n) AS n FROM {session_sql(6, fives)} GROUP BY 1, k)"
    result.check(
        f"SELECT window_start, window_end, max(n) AS n, min(w) AS since FROM {sliding_sql(20, 10, fives)} GROUP BY ALL",
        f"SELECT window_start, window_end, median(n) AS n FROM {sliding_sql(60, 60, visits)} GROUP BY ALL",
    )
    assert all(row["origin"].endswith("step first") for row in result.rejected)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_window_after_a_join_sees_no_row_as_late(seed, tmp_path):
    def build(ssc, a, b):
        left, right = a.withWatermark("t", "2s"), b.select("id", "t AS u", "k", "v AS w").withWatermark("u", "2s")
        pairs = left.join(right, on="k", within="6s").named("pairs")
        return pairs.groupBy("k", window=tumbling("10s")).agg("count(*) AS n", "sum(v * w) AS total")

    b = events(f"b{seed}")
    result = run(build, seed, tmp_path, a=events(seed), b=b.set_column(0, "id", [range(1000, 1000 + len(b))]))
    pairs = "(SELECT a.t, k, a.v * b.v AS vw FROM a JOIN b USING (k) WHERE abs(epoch(a.t - b.t)) <= 6)"
    windowed = sliding_sql(10, 10, pairs)
    result.check(f"SELECT window_start, window_end, k, count(*) AS n, sum(vw) AS total FROM {windowed} GROUP BY ALL")
    assert all(row["origin"].endswith("step pairs") for row in result.rejected)


def test_a_late_row_is_kept_whole_though_the_aggregate_reads_little_of_it(tmp_path):
    (tmp_path / "in").mkdir()
    with context(tmp_path / "checkpoint") as ssc:
        rows = ssc.fileStream(tmp_path / "in", "csv", "t timestamp, note varchar").withWatermark("t", 0)
        rows.groupBy(window=session("5s")).agg("count(*)").toMemory()
        for name, second in (("1.csv", 30), ("2.csv", 1)):
            (tmp_path / "in" / name).write_text(f"t,note\n{at(second)},hello\n")
            ssc.processAllAvailable()
    assert Checkpoint(tmp_path / "checkpoint").rejected()["record"].tolist() == [f'{{"t":"{at(1)}","note":"hello"}}']
