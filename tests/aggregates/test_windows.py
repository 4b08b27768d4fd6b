"""Every kind of window equals one-shot SQL, whatever the cuts, partitions, disorder and restarts."""

import random

import numpy as np
import pytest

from dstream import counted, session, sliding, trailing, tumbling
from tests.aggregates.data import (
    MIXES,
    SEEDS,
    THOROUGH,
    counted_sql,
    events,
    ours,
    session_sql,
    sliding_sql,
    theirs,
    timed,
)
from tests.oracle import assert_same, run, slow_after, sql

WINDOWS = {
    "tumbling": (tumbling("10s"), sliding_sql(10, 10)),
    "sliding": (sliding("12s", "4s"), sliding_sql(12, 4)),
    "uneven": (sliding("10s", "4s"), sliding_sql(10, 4)),
    "session": (session("6s"), session_sql(6)),
    "counted": (counted(4), counted_sql(4, "t, id")),
}
CASES = [(kind, mix) for kind in WINDOWS for mix in MIXES]
if not THOROUGH:  # Each way through each operator, once.
    CASES = [("sliding", "merged"), ("tumbling", "distinct"), ("session", "merged")]
    CASES = slow_after(4, CASES + [(kind, "all") for kind in reversed(WINDOWS) if kind != "sliding"])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("kind", "mix"), CASES)
def test_a_window_equals_one_shot_sql_as_final_rows_and_as_updates(kind, mix, seed, tmp_path):
    (window, windowed), seed = WINDOWS[kind], f"{kind} {mix} {seed}"

    def build(ssc, t):
        grouped = t.withWatermark("t", "3s").groupBy("k", window=window)
        return [grouped.agg(*ours(MIXES[mix]), emit=emit).named(emit) for emit in ("final", "updates")]

    result = run(build, seed, tmp_path, t=events(seed), restarts=0.2, batches=4)
    wanted = f"SELECT window_start, window_end, k, {theirs(MIXES[mix])} FROM {windowed} GROUP BY ALL"
    result.check(wanted, wanted)
    assert {row["reason"] for row in result.rejected} <= {"late"}
    assert len(result.accepted["t"]) > 60
    assert result.checkpoint.state("final").empty
    assert result.checkpoint.state("updates").empty


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("mix", MIXES if THOROUGH else slow_after(1, ["distinct", "all"]))
def test_without_event_time_order_is_that_of_arrival(mix, seed, tmp_path):
    def build(ssc, t):
        groupings = [t.groupBy("k"), t.groupBy(), t.groupBy("k", window=counted(7))]
        return [grouped.agg(*ours(MIXES[mix])) for grouped in groupings]

    listed, seed = theirs(MIXES[mix], "id"), f"{mix} {seed}"
    run(build, seed, tmp_path, t=events(seed), batches=4).check(
        f"SELECT k, {listed} FROM t GROUP BY k",
        f"SELECT {listed} FROM t",
        f"SELECT window_start, window_end, k, {listed} FROM {counted_sql(7, 'id')} GROUP BY ALL",
    )


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("mix", MIXES if THOROUGH else slow_after(1, ["distinct", "all"]))
def test_trailing_equals_sql_over_the_panes_that_the_watermark_has_not_left(mix, seed, tmp_path):
    def build(ssc, t):
        return t.withWatermark("t", "3s").groupBy("k", window=trailing("30s", "4s")).agg(*ours(MIXES[mix]))

    seed = f"{mix} {seed}"
    table, finish = events(seed, keys=[*"aaaabbbcdefg", None], rows=70), random.Random(seed).random() < 0.5
    inside = "(floor(epoch(t) / 4) + 1) * 4 + 30 > (SELECT epoch(max(t)) - 3 FROM t)"
    result = run(build, seed, tmp_path, t=table, finish=finish, batches=6)
    result.check(f"SELECT k, {theirs(MIXES[mix])} FROM t WHERE {inside} GROUP BY k")
    assert 0 < sql("SELECT sum(n) FROM o", o=result.output)[0][0].as_py() < len(table)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("delay", ["150s", "1h"])
def test_long_and_short_sessions_merge_from_rows_in_any_order(delay, seed, tmp_path):
    def build(ssc, t):
        return t.withWatermark("t", delay).groupBy("k", window=session("3s")).agg("count(*) AS n", "list(id) AS ids")

    rng = np.random.default_rng(seed)
    seconds = np.cumsum(rng.choice([1, 2, 3], 900, p=[0.9, 0.095, 0.005]))
    lags = rng.uniform(0, 400, len(seconds)) * (rng.random(len(seconds)) < 0.06)
    result = run(build, seed, tmp_path, t=timed(*seconds[np.argsort(seconds + lags)].tolist()), restarts=0.1, batches=8)
    wanted = "count(*) AS n, list(id ORDER BY t) AS ids"
    result.check(f"SELECT window_start, window_end, k, {wanted} FROM {session_sql(3)} GROUP BY ALL")
    assert max(result.output["n"].to_pylist()) > 100


def test_the_other_steps_give_on_a_cluster_what_they_give_on_threads(client, tmp_path):
    def build(ssc, t):
        windows = [None, counted(5), trailing("1m", "5s"), tumbling("2m", "Asia/Kolkata")]
        rows = t.withWatermark("t", "3s")
        totals = [rows.groupBy("k", window=window).agg("count(DISTINCT s) AS n") for window in windows]
        return [*totals, totals[0].top(2, by="n"), t.top(2, by="v")]

    options = {"t": events(0), "batches": 2, "restarts": 0}
    threads, cluster = (run(build, 0, tmp_path, master=master, **options) for master in ("local[2]", client))
    for got, wanted in zip(cluster.outputs, threads.outputs, strict=True):
        assert len(got)
        assert_same(got, wanted)
