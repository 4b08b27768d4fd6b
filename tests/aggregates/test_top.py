"""`top` equals `row_number()` over the final rows, on streams that append and on those whose values fall."""

import random

import pyarrow as pa
import pytest

from dstream import Checkpoint, session, trailing, tumbling
from tests.aggregates.data import SEEDS, events, session_sql, sliding_sql, timed
from tests.oracle import assert_same, context, run, sql


def ranked(rows, n, order, per="1"):
    return (
        f"SELECT *, row_number() OVER (PARTITION BY {per} ORDER BY {order}) AS rank FROM ({rows}) QUALIFY rank <= {n}"
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_top_of_appended_rows(seed, tmp_path):
    def build(ssc, t):
        return [t.top(3, by="v"), t.top(2, by=["s ASC NULLS FIRST", "x * 2"], per=["k", "v > 0"])]

    run(build, seed, tmp_path, t=events(seed)).check(
        ranked("FROM t", 3, "v DESC, id"), ranked("FROM t", 2, "s NULLS FIRST, x DESC, id", "k, v > 0")
    )


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_top_of_windows_and_of_trailing_totals(seed, tmp_path):
    def build(ssc, t):
        rows = t.withWatermark("t", "15s")
        tens, sessions = (rows.groupBy("k", window=window) for window in (tumbling("10s"), session("9s")))
        return [
            tens.agg("count(*) AS n").top(2, by="n", per="window_start"),
            tens.agg("sum(v) AS n", emit="updates").top(1, by="n", per="window_end"),
            sessions.agg("count(*) AS n", emit="updates").top(3, by="n"),
            rows.groupBy("k", window=trailing("10s", "5s")).agg("count(*) AS n").top(2, by="n"),
        ]

    windowed = "SELECT window_start, window_end, k, {} AS n FROM {} GROUP BY ALL".format
    inside = "(floor(epoch(t) / 5) + 1) * 5 + 10 > (SELECT epoch(max(t)) - 15 FROM t)"
    run(build, seed, tmp_path, t=events(seed, keys=[*"abcdefgh", None], step_s=1), restarts=0.2).check(
        ranked(windowed("count(*)", sliding_sql(10, 10)), 2, "n DESC, k", "window_start"),
        ranked(windowed("sum(v)", sliding_sql(10, 10)), 1, "n DESC, k", "window_start"),
        ranked(windowed("count(*)", session_sql(9)), 3, "n DESC, window_start, window_end, k"),
        ranked(f"SELECT k, count(*) AS n FROM t WHERE {inside} GROUP BY k", 2, "n DESC, k"),
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_a_leaderboard_is_right_after_every_batch_while_its_leaders_fall_and_change_groups(seed):
    rng, frames = random.Random(seed), [pa.table({"k": range(150), "v": [k % 40 for k in range(150)]})]
    totals = "SELECT k, sum(v) AS total FROM t GROUP BY k HAVING total > -20"
    with context(partitions=2) as ssc:
        board = ssc.tableStream(frames).groupBy("k").agg("sum(v) AS total").where("total > -20")
        view = board.top(2, by="total", per="total % 2 = 0").toMemory()
        for _ in range(16):
            ssc.step()
            so_far = pa.concat_tables(frames)
            assert_same(view.toArrow(), sql(ranked(totals, 2, "total DESC, k", "total % 2 = 0"), t=so_far))
            leaders = sql(f"{totals} ORDER BY total DESC LIMIT {rng.choice([1, 5, 30])}", t=so_far)["k"].to_pylist()
            others = rng.sample(range(170), 10)
            changes = [-rng.randint(1, 45) for _ in leaders] + [rng.randint(-9, 9) for _ in others]
            frames.append(pa.table({"k": leaders + others, "v": changes}))


def test_top_forgets_a_window_once_it_has_closed_but_its_rows_stand(tmp_path):
    with context(tmp_path) as ssc:
        rows = ssc.tableStream([timed(1, 2, 11), timed(25)]).withWatermark("t", 0)
        counts = rows.groupBy("k", window=tumbling("10s")).agg("count(*) AS n", emit="updates")
        view = counts.select("window_start AS w", "n").top(1, by="n", per="w").named("best").toMemory()
        ssc.processAllAvailable()
        assert view.toArrow()["n"].to_pylist() == [2, 1, 1]
    assert Checkpoint(tmp_path).state("best")[["n", "rank"]].to_dict("records") == [{"n": 1, "rank": 1}]


def test_an_updating_stream_knows_which_columns_identify_its_rows():
    with context() as ssc:
        rows = ssc.tableStream([timed(1)]).withWatermark("t", 0)
        grouped = rows.groupBy("upper(k) AS big", window=tumbling("1s"))
        assert grouped.agg("count(*)")._plan.properties.key is None
        assert grouped.agg("count(*)", emit="updates")._plan.properties.key == ("window_start", "big")
        assert rows.top(1, by="id", per=["K", "id % 2"])._plan.properties.key == ("k", None, "rank")
