"""A window is emitted when the watermark reaches its end, and corrected until the allowed lateness has passed."""

import math
import random

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from dstream import Checkpoint, counted, session, sliding, trailing, tumbling
from dstream.testing import checkRecovery, simulate
from tests.aggregates.data import MIXES, SEEDS, THOROUGH, at, events, ours, session_sql, sliding_sql, theirs, timed
from tests.errors import raises
from tests.late.stepping import late_ids, seconds, stepped
from tests.oracle import assert_same, context, cut, run, slow_after, sql

# Each with its one-shot SQL, and the end of the first window of a row at a time.
WINDOWS = {
    "tumbling": (tumbling("10s"), sliding_sql(10, 10), lambda t: t // 10 * 10 + 10),
    "sliding": (sliding("12s", "4s"), sliding_sql(12, 4), lambda t: t // 4 * 4 + 4),
    "uneven": (sliding("10s", "4s"), sliding_sql(10, 4), lambda t: (t - 2) // 4 * 4 + 6),
    "session": (session("4s"), session_sql(4), None),
}
CASES = [(kind, mix, emit) for kind in WINDOWS for mix in MIXES for emit in (None, "updates", "final")]
if not THOROUGH:
    CASES = [("uneven", "merged", None), ("session", "all", None), ("tumbling", "distinct", None)]
    CASES = slow_after(1, [*CASES, ("sliding", "all", None), ("sliding", "merged", "final")])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("kind", "mix", "emit"), CASES)
def test_after_every_batch_the_fired_windows_equal_one_shot_sql(kind, mix, emit, seed, tmp_path):
    (window, windowed, first_end), seed = WINDOWS[kind], f"{kind} {mix} {seed}"
    table = events(seed, disorder_s=25)
    frames = cut(table, 10, random.Random(seed))

    def build(stream, lateness_s):
        rows = stream.withWatermark("t", "2s", allowedLateness=lateness_s)
        results = rows.groupBy("k", window=window).agg(*ours(MIXES[mix]), emit=emit).named("windows")
        return [results, results.groupBy("k").agg("count(*) AS windows", "sum(n) AS n")]

    mark, closed, given, due_late = -math.inf, -math.inf, table[:0], set()
    steps = stepped(build, frames, seed, tmp_path, [9, 4, 16], finish=True)
    for frame, (lateness_s, (results, totals)) in zip([*frames, None], steps, strict=True):
        mark = seconds(pc.max(given["t"]).as_py()) - 2 if len(given) else mark
        closed, late = max(closed, mark - lateness_s), late_ids(tmp_path)
        for row in frame.to_pylist() if frame else ():
            time = seconds(row["t"])
            is_late = first_end(time) <= closed if first_end else time < closed and row["id"] in late
            due_late |= {row["id"]} if is_late else set()
        assert late == due_late
        given = given if frame is None else pa.concat_tables([given, frame])
        shown = {None: mark, "final": closed, "updates": math.inf}[emit] if frame is not None else math.inf
        wanted = sql(
            f"SELECT window_start, window_end, k, {theirs(MIXES[mix])} FROM {windowed} "
            f"WHERE epoch(window_end - TIMESTAMP '{at(0)}') <= '{shown}'::double GROUP BY ALL",
            t=given.filter(~pc.field("id").isin(pa.array(late, pa.int64()))),
        )
        assert_same(results, wanted)
        assert_same(totals, sql("SELECT k, count(*) AS windows, sum(n) AS n FROM w GROUP BY k", w=wanted))
    assert len(late) < 60
    assert Checkpoint(tmp_path).state("windows").empty


def counts(stream, lateness="20s", **options):
    rows = stream.withWatermark("t", "0s", allowedLateness=lateness)
    return rows.groupBy(window=tumbling("10s")).agg("count(*) AS n", **options).named("counts")


def changed(published):
    return [[(seconds(row["window_start"]), row["n"]) for row in rows] for rows in published]


FRAMES = [timed(1, 2), timed(11), timed(12), timed(3), timed(30), timed(4, 13)]
PUBLISHED = [[], [], [(0, 2)], [(0, 3)], [], [(10, 3)]]


def test_a_window_fires_once_and_then_at_each_late_row():
    assert changed(simulate(counts, FRAMES).published) == PUBLISHED


@pytest.mark.slow
def test_no_crash_changes_that():
    assert changed(checkRecovery(counts, FRAMES[1:4], finish=True)) == [[], [], [(0, 1)], [(10, 2)]]


def test_a_window_fires_and_later_goes_without_further_input(tmp_path, caplog):
    caplog.set_level("INFO", "dstream")
    frames = [timed(1, 11)]
    with context(tmp_path) as ssc:
        view = counts(ssc.tableStream(frames)).toMemory()
        ssc.processAllAvailable()
        assert (view.toArrow()["n"].to_pylist(), len(Checkpoint(tmp_path).state("counts"))) == ([1], 2)
        assert "to reach 2024-05-01 00:00:20" in caplog.text
        frames.append(timed(30))
        ssc.processAllAvailable()
        assert (view.toArrow()["n"].to_pylist(), len(Checkpoint(tmp_path).state("counts"))) == ([1, 1], 2)


def test_a_new_consumer_is_backfilled_with_the_fired_windows_alone(tmp_path):
    for has_view in (False, True):
        with context(tmp_path) as ssc:
            results = counts(ssc.tableStream([timed(1, 2, 11)]))
            results.changes().toMemory()
            view = results.toMemory() if has_view else None
            ssc.processAllAvailable()
    assert view.toArrow()["n"].to_pylist() == [2]


def test_adding_lateness_keeps_the_state_only_if_the_output_mode_stays(tmp_path):
    def resume(frames, lateness, **options):
        with context(tmp_path) as ssc:
            view = counts(ssc.tableStream(frames), lateness, **options).toMemory()
            ssc.processAllAvailable()
        return view.toArrow()["n"].to_pylist()

    frames = [timed(1, 11), timed(2, 21), timed(12, 40)]
    assert resume(frames[:1], None) == [1]
    with raises("INCOMPATIBLE_STATE", "with allowed lateness"):
        resume(frames, "20s")
    assert resume(frames, "20s", emit="final") == [1, 2]
    assert late_ids(tmp_path) == {2}


def test_raising_it_neither_reopens_a_window_nor_fires_one_early(tmp_path):
    frames = [timed(1, 16, 25), timed(2, 17, 26)]
    for batches, lateness in ((1, "10s"), (2, "1h")):
        with context(tmp_path) as ssc:
            rows = ssc.tableStream(frames[:batches]).withWatermark("t", "0s", allowedLateness=lateness)
            view = rows.dropDuplicates("id").groupBy(window=tumbling("10s")).agg("count(*) AS n").toMemory()
            ssc.processAllAvailable()
    assert (view.toArrow()["n"].to_pylist(), late_ids(tmp_path)) == ([1, 2], {2})


def test_a_trailing_window_is_no_longer_for_it():
    def job(lateness):
        def build(stream):
            rows = stream.withWatermark("t", "0s", allowedLateness=lateness)
            return rows.groupBy(window=trailing("10s", every="1s")).agg("count(*) AS n")

        return simulate(build, FRAMES, finish=True).published

    assert job("1m") == job(None)


class Numbered:
    def process(self, key, frame, state):
        before, state.value = state.value or 0, (state.value or 0) + len(frame)
        return pd.DataFrame({"t": frame["t"], "k": key, "place": range(before, state.value)})


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_no_step_loses_a_row_within_the_allowed_lateness(seed, tmp_path):
    def by_window(rows):
        return rows.groupBy(window=tumbling("10s")).agg("count(*) AS n")

    def build(ssc, t, u):
        t, u = (rows.select("id", "t", "k").withWatermark("t", "1s", allowedLateness="15s") for rows in (t, u))
        u, query = u.select("k", "t AS other"), "FROM tumble(t, t, INTERVAL 10 SECOND)"
        minutes = t.groupBy("k", window=tumbling("10s")).agg("count(*) AS n", emit="final").named("first")
        return [
            by_window(t.union(t).dropDuplicates("id", within="5s")).named("deduplicated"),
            by_window(t.join(u, on="k", within="2s", how="left")).named("joined"),
            t.asofJoin(u, on="k", within="1h").select("id", "other"),
            by_window(t.groupBy("k").process(Numbered(), "t timestamp, k varchar, place bigint")).named("processed"),
            t.groupBy("k", window=counted(4)).agg("max(t) AS t"),
            minutes.groupBy(window=tumbling("20s")).agg("sum(n) AS n"),
            t.groupBy("k", window=tumbling("10s")).agg("count(*) AS n").top(1, "n", "window_start").select("n"),
            ssc.sql(f"SELECT id, count(*) OVER (PARTITION BY window_start) AS n {query}", t=t),
            ssc.sql(f"SELECT window_start, window_end, count(*) AS n {query} GROUP BY ALL", t=t),
        ]

    result = run(build, seed, tmp_path, t=events(seed, keys="ab"), u=events(f"u{seed}", keys="ab"), batches=5)
    windows = "SELECT window_start, window_end, count(*) AS n FROM {} GROUP BY ALL".format
    plain, pairs = sliding_sql(10, 10), "SELECT t.t FROM t LEFT JOIN u ON t.k = u.k AND abs(epoch(t.t - u.t)) <= 2"
    numbered = "SELECT *, (row_number() OVER (PARTITION BY k ORDER BY t) - 1) // 4 * 4 AS window_start FROM t"
    assert not result.rejected
    result.check(
        windows(plain),
        windows(sliding_sql(10, 10, f"({pairs})")),
        "SELECT t.id, u.t AS other FROM t ASOF LEFT JOIN u ON t.k = u.k AND t.t >= u.t",
        windows(plain),
        f"SELECT window_start, window_start + count(*) AS window_end, k, max(t) AS t FROM ({numbered}) GROUP BY 1, 3",
        windows(sliding_sql(20, 20)),
        f"SELECT max(n) AS n FROM (SELECT window_start AS w, k, count(*) AS n FROM {plain} GROUP BY ALL) GROUP BY w",
        f"SELECT id, count(*) OVER (PARTITION BY window_start) AS n FROM {plain}",
        windows(plain),
    )


def test_what_cannot_be_kept_right_is_refused():
    with context() as ssc:
        rows = ssc.tableStream([timed(1)])
        with raises("UPDATING_INPUT_UNSUPPORTED", 'emit="final"'):
            counts(rows).groupBy(window=tumbling("1m"))
        with raises("INCOMPATIBLE_UNION", "allowedLateness"):
            rows.withWatermark("t", "0s", allowedLateness="1m").union(rows.withWatermark("t", "0s"))
        with raises("INVALID_DURATION", "allowedLateness"):
            rows.withWatermark("t", "0s", allowedLateness=-1)


@pytest.mark.parametrize(
    ("emit", "lateness", "published"),
    [
        (None, "20s", PUBLISHED),
        ("updates", None, [[(0, 2)], [(10, 1)], [(10, 2)], [], [(30, 1)], []]),
        ("final", "20s", [[], [], [], [], [], [(0, 3)]]),
    ],
)
def test_sql_has_the_same_output_modes(emit, lateness, published):
    def job(stream):
        query = "SELECT window_start, count(*) AS n FROM tumble(t, t, INTERVAL 10 SECOND) GROUP BY ALL"
        return stream._ssc.sql(query, emit=emit, t=stream.withWatermark("t", "0s", allowedLateness=lateness))

    assert changed(simulate(job, FRAMES).published) == published


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_sql_windows_that_emit_updates_equal_one_shot_sql_unfinished(seed, tmp_path):
    query = "SELECT window_start, window_end, k, sum(v) AS total FROM {} GROUP BY ALL HAVING count(*) > 1".format
    calls = ["hop(t, t, INTERVAL 12 SECOND, INTERVAL 4 SECOND)", "session(t, t, INTERVAL 4 SECOND, k)"]

    def build(ssc, t):
        return [ssc.sql(query(call), emit="updates", t=t.withWatermark("t", "20s")) for call in calls]

    run(build, seed, tmp_path, t=events(seed), finish=False).check(query(sliding_sql(12, 4)), query(session_sql(4)))


def test_sql_still_takes_tables_named_as_its_options():
    with context() as ssc:
        query = "SELECT id FROM emit JOIN ttl USING (id)"
        view = ssc.sql(query, emit=ssc.tableStream([timed(1, 2)]), ttl=pd.DataFrame({"id": [2]})).toMemory()
        ssc.step()
        assert view.toArrow().to_pylist() == [{"id": 2}]
        with raises("INVALID_ARGUMENT", "complete"):
            ssc.sql("FROM t", emit="complete", t=ssc.tableStream([timed(1)]))
