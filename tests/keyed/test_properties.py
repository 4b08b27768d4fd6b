"""Under any cuts, partition counts, disorder and restarts, each step gives what one pass over its input gives.

Set DSTREAM_SEEDS to run more seeds.
"""

import math
import os
import random
from collections import Counter, defaultdict
from datetime import datetime, timedelta

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from dstream import tumbling
from tests.oracle import assert_same, run, slow_after, sql

ZERO = datetime(2020, 1, 1)
SECOND = timedelta(seconds=1)
SCHEMA = pa.schema({"id": pa.int64(), "k": pa.string(), "x": pa.float64(), "t": pa.timestamp("us")})
seeds = pytest.mark.parametrize("seed", slow_after(1, range(int(os.environ.get("DSTREAM_SEEDS", 3)))))


def events(seed, count=150):
    """Ids are in order of arrival. Times are whole seconds, so that ties and exact limits are common."""
    rng = random.Random(seed)
    pace, disorder = [3, 1, 0.2][seed % 3], rng.choice([0, 4, 20])
    keys = ["a", None, "", "b", "A"][: rng.randint(1, 5)]
    rows = [
        {
            "id": n,
            "k": rng.choice(keys),
            "x": rng.choice([0.0, -0.0, math.nan, None, 1.5]),
            "t": ZERO + SECOND * int(n * pace - rng.uniform(0, disorder)) if rng.random() > 0.02 else None,
        }
        for n in range(count)
    ]
    return pa.Table.from_pylist(rows, SCHEMA)


def check_only_stragglers_are_rejected(result, delay):
    rows, rejected = result.inputs["t"].to_pylist(), result.rejected
    assert len(rejected) + len(result.accepted["t"]) == len(rows)
    for entry in rejected:
        row = rows[entry["record"]["id"]]
        assert entry["reason"] == ("late" if row["t"] else "no time")
        assert not row["t"] or any(r["t"] and r["t"] - SECOND * delay > row["t"] for r in rows[: row["id"]])


@seeds
def test_drop_duplicates(seed, tmp_path):
    def build(ssc, t):
        return [t.dropDuplicates("k", "x"), t.dropDuplicates(["t"]).select("id"), t.select("k, t").dropDuplicates()]

    run(build, seed, tmp_path, t=events(seed)).check(
        "FROM t QUALIFY row_number() OVER (PARTITION BY k, x ORDER BY id) = 1",
        "SELECT min(id) AS id FROM t GROUP BY t.t",
        "SELECT DISTINCT k, t.t FROM t",
    )


def check_drop_duplicates_within(seed, folder, **options):
    rng = random.Random(seed)
    delay, within = rng.choice([0, 3, 30]), rng.choice([0, 1, 2, 5, 40])
    build = lambda ssc, t: t.withWatermark("t", delay).dropDuplicates("k", within=within)  # noqa: E731
    result, kept = run(build, seed, folder, t=events(seed, 400), **options), []
    for row in result.accepted["t"].to_pylist():
        if not any(old["k"] == row["k"] and abs(old["t"] - row["t"]) <= SECOND * within for old in kept):
            kept.append(row)
    assert_same(result.output, pa.Table.from_pylist(kept, SCHEMA))
    check_only_stragglers_are_rejected(result, delay)
    assert result.checkpoint.state("distinct-k").empty


@seeds
@pytest.mark.parametrize("batches", [1, 7])
def test_drop_duplicates_within(seed, batches, tmp_path):
    check_drop_duplicates_within(seed, tmp_path, batches=batches)


def test_drop_duplicates_on_a_cluster(client, tmp_path):
    check_drop_duplicates_within(1, tmp_path, master=client, batches=3)


@seeds
def test_a_function_with_failing_rows(seed, tmp_path):
    bad = set(random.Random(seed).sample(range(150), [0, 3, 20][seed % 3]))

    def twice(frame):
        if not bad.isdisjoint(frame["id"]):
            raise ValueError
        return pd.concat([frame, frame[frame["k"] == "a"]])[["id", "k", "t"]]

    result = run(lambda ssc, t: t.mapPandas(twice, onError="reject"), seed, tmp_path, t=events(seed))
    result.check("SELECT id, k, t.t FROM t UNION ALL SELECT id, k, t.t FROM t WHERE k = 'a'")
    assert sorted(row["record"]["id"] for row in result.rejected) == sorted(bad)


class Sessions:
    """Emits each key's runs of rows that are less than five seconds apart."""

    def process(self, key, frame, state):
        ids = (state.value or []) + frame["id"].tolist()
        state.clear()
        state.value = ids
        state.setTimer(frame["t"].max() + 5 * SECOND)

    def onTimer(self, key, time, state):
        ids, state.value = state.value, None
        return pd.DataFrame({"k": [key], "t": [time], "ids": [ids]})


SESSIONS = """
    WITH begun AS (SELECT *, coalesce(t.t - lag(t.t) OVER (PARTITION BY k ORDER BY t.t, id) >= '5s', true) b FROM t),
    numbered AS (SELECT *, sum(b::int) OVER (PARTITION BY k ORDER BY t, id) AS session FROM begun)
    SELECT k, max(t) + INTERVAL '5s' AS t, list(id ORDER BY t, id) AS ids FROM numbered GROUP BY k, session
"""


def check_sessions(seed, folder, **options):
    delay = random.Random(seed).choice([0, 3, 30])

    def build(ssc, t):
        sessions = t.withWatermark("t", delay).groupBy("k").process(Sessions(), "k varchar, t timestamp, ids bigint[]")
        return [sessions, sessions.groupBy(window=tumbling(10)).agg("count(*) AS n").select("window_start, n")]

    result = run(build, seed, folder, t=events(seed), **options)
    result.check(SESSIONS, f"SELECT time_bucket('10s', t) AS window_start, count(*) AS n FROM ({SESSIONS}) GROUP BY 1")
    check_only_stragglers_are_rejected(result, delay)
    assert len(pc.list_flatten(result.outputs[0]["ids"])) + len(result.rejected) == 150


@seeds
def test_sessions_made_of_timers_and_a_window_after_them(seed, tmp_path):
    check_sessions(seed, tmp_path)


def test_timers_on_a_cluster(client, tmp_path):
    check_sessions(1, tmp_path, master=client, batches=3)


class Numbers:
    """Numbers each key's rows."""

    def process(self, key, frame, state):
        before = state.value or 0
        state.value = before + len(frame)
        return frame.assign(n=frame.index + before + 1)


@seeds
def test_rows_in_order_with_a_ttl_and_without_a_watermark(seed, tmp_path):
    def build(ssc, t):
        timed = t.withWatermark("t", 3).groupBy("k").process(Numbers(), "id bigint, n bigint", ttl=4)
        return [timed, t.groupBy("k", "x").process(Numbers(), "id bigint, n bigint")]

    table = events(seed)
    result = run(build, seed, tmp_path, t=table)
    wanted, counts, seen = [], Counter(), {}
    for row in result.accepted["t"].sort_by([("t", "ascending"), ("id", "ascending")]).to_pylist():
        key = row["k"]
        counts[key] = 1 if key not in seen or row["t"] - seen[key] >= 4 * SECOND else counts[key] + 1
        seen[key] = row["t"]
        wanted.append({"id": row["id"], "n": counts[key]})
    assert_same(result.outputs[0], pa.Table.from_pylist(wanted))
    assert_same(
        result.outputs[1], sql("SELECT id, row_number() OVER (PARTITION BY k, x ORDER BY id) n FROM t", t=table)
    )
    check_only_stragglers_are_rejected(result, 3)


def delays_of_row(id):
    return [(-2,), (), (0, 3), (7,), (3, 3, 12)][id % 5]


def delays_of_timer(time):
    return [(3,), (), (1,), (2,)][time.second % 4]


class Diary:
    """Sets timers from rows and from timers, some in the past and some without end, and numbers every call."""

    def process(self, key, frame, state):
        for delay in (delay for id in frame["id"] for delay in delays_of_row(id)):
            state.setTimer(state.eventTime + SECOND * delay)
        return self.entry(key, state, state.eventTime, frame["id"].tolist())

    def onTimer(self, key, time, state):
        for delay in delays_of_timer(time):
            state.setTimer(time + SECOND * delay)
        return self.entry(key, state, time, [])

    def entry(self, key, state, time, ids):
        state.value = (state.value or 0) + 1
        return pa.table({"k": [key], "n": [state.value], "time": [time], "ids": [ids]})


def diary_of(arrivals, watermark):
    """One key's calls, as `(time, ids)`, given its ids by time."""
    timers = set()
    while arrivals or any(timer <= watermark for timer in timers):
        time = min([*timers, *arrivals])
        if time in timers:
            timers = timers - {time} | {time + SECOND * delay for delay in delays_of_timer(time)}
            yield time, []
        else:
            ids = arrivals.pop(time)
            timers |= {time + SECOND * delay for id in ids for delay in delays_of_row(id)}
            watermark = max(watermark, time)
            yield time, ids
    yield from ((time, []) for time in sorted(timers))


@seeds
def test_timers_that_set_timers(seed, tmp_path):
    def build(ssc, t):
        return t.withWatermark("t", 6).groupBy("k").process(Diary(), "k varchar, n int, time timestamp, ids bigint[]")

    table, arrivals = events(seed, 80), defaultdict(lambda: defaultdict(list))
    result = run(build, seed, tmp_path, t=table)
    for row in result.accepted["t"].to_pylist():
        arrivals[row["k"]][row["t"]].append(row["id"])
    watermark = pc.max(table["t"]).as_py() - 6 * SECOND
    wanted = [
        {"k": key, "n": n, "time": time, "ids": ids}
        for key in arrivals
        for n, (time, ids) in enumerate(diary_of(arrivals[key], watermark), 1)
    ]
    assert_same(result.output, pa.Table.from_pylist(wanted))
    check_only_stragglers_are_rejected(result, 6)
