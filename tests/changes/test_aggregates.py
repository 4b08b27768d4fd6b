"""Aggregates of changing rows in groups that are large enough to have summaries."""

import math
import random
from fractions import Fraction

import pyarrow as pa
import pytest

from dstream import tumbling
from dstream.operators.aggregate import recomputed
from dstream.state.store import Store
from tests import oracle
from tests.changes.harness import check_sql

CALLS = [
    "sum(x) AS s, avg(x) AS m, count(*) AS n, max(x) AS high, min(k) AS low",
    "var_samp(v) AS a, stddev_pop(v * 0.5) AS b, sum(v)::int AS c, avg(v / 3) FILTER (v > 0) AS d, count(x) AS e",
    "sum(v * 1.25) AS a, min(v) FILTER (k = 'p') AS b, sum(v) AS c, sum(x / v) AS d, variance(v / 7) AS e",
    "count(DISTINCT v) AS a, count(DISTINCT x) FILTER (v > 0) AS b, max(v) AS c, count(DISTINCT [k]) AS d",
    "median(v) AS a, sum(x) AS b, count(DISTINCT v) AS c",
]
INPUTS = ["a", "(SELECT k, v, x FROM a JOIN b USING (k))", "(SELECT k, v, x FROM a UNION ALL SELECT k, n, 1.5 FROM e)"]
CASES = [(calls, rows, by) for by in ("k", "") for rows in INPUTS for calls in CALLS]


@pytest.mark.parametrize(("calls", "rows", "by"), oracle.slow_after(2, CASES))
def test_summaries_equal_one_shot_sql(tmp_path, monkeypatch, calls, rows, by):
    monkeypatch.setattr(recomputed, "_LARGE", 1)
    query = f"SELECT {by and 'k AS g,'} {calls} FROM {rows} {by and 'GROUP BY k'}"
    check_sql(query, CASES.index((calls, rows, by)), tmp_path, batches=8)


@pytest.mark.parametrize("window", ["tumble(u, t, '2 days')", "hop(u, t, '3 days', '2 days')"])
def test_changing_rows_move_between_windows(tmp_path, window):
    rows = "WITH u AS (SELECT k, DATE '1969-12-30' + v::int AS t FROM a)"
    check_sql(f"{rows} SELECT window_start, window_end, count(k) AS n FROM {window} GROUP BY ALL", 1, tmp_path)


def changing(ssc, frames):
    return ssc.tableStream(frames).upsertBy("id", deleteWhen="x IS NULL")


def frame(rows):
    return pa.table({"id": list(rows), "x": pa.array(list(rows.values()), pa.float64())})


def test_a_sum_of_floats_is_exact_and_reads_only_the_changes(tmp_path, monkeypatch):
    rng = random.Random(1)
    rows = {id: rng.uniform(-1, 1) * 10 ** rng.randint(-9, 9) for id in range(2000)}
    frames = [frame(rows)]
    with oracle.context(tmp_path) as ssc:
        view = changing(ssc, frames).groupBy().agg("sum(x) AS s", "avg(x) AS m", "max(x) AS high").toMemory()
        ssc.step()
        get, read = Store.get, []
        monkeypatch.setattr(Store, "get", lambda *args: read.append(len(found := get(*args))) or found)
        for change in (
            {1: -1e300},
            {1: 0.1, 2: None},
            {3: -math.inf},
            {3: 5e-324},
            {4: -1.7e308, 5: -1.7e308},
            {4: 1, 5: 2},
        ):
            frames.append(frame(change))
            ssc.step()
            rows |= change
            values = [value for value in rows.values() if value is not None]
            [got] = view.toArrow().to_pylist()
            assert got["high"] == max(values)
            if math.isinf(sum(values)):
                assert got["s"] == -math.inf
            else:
                assert (got["s"], got["m"]) == (math.fsum(values), float(sum(map(Fraction, values)) / len(values)))
        assert read and not any(read)


def test_a_summary_of_other_aggregates_is_not_used(tmp_path):
    """Rows of closed windows cannot be backfilled, so the step keeps its state through each edit."""

    def batch(keys):
        return pa.table({"k": keys, "t": pa.array([0] * len(keys), pa.timestamp("us"))})

    frames, counts = [batch(list(range(300))), batch([1, 1]), batch([2, 2, 2]), batch([3])], [300, 302, 305, 306]
    for done, calls in enumerate(
        [["sum(n / 2) AS s"], ["sum(n / 2) AS s", "median(n)"], ["sum(n / 2) AS s"], ["sum(n / 2) AS s"]]
    ):
        with oracle.context(tmp_path, now_ms=oracle.NOW_MS + done) as ssc:
            timed = ssc.tableStream(frames).withWatermark("t", "1h")
            windows = timed.groupBy("k", window=tumbling("1m")).agg("count(*) AS n", emit="updates")
            view = windows.groupBy().agg(calls).toMemory()
            ssc.step()
            assert view.toArrow()["s"].to_pylist() == [counts[done] / 2]
