"""`agg(ttl=)` forgets a key that has had no row for that long, and retracts its row."""

import math
import random
import sqlite3
from contextlib import closing

import pyarrow as pa
import pytest

from dstream import tumbling
from dstream.graph.stateful import Stateful
from dstream.testing import checkRecovery, driverOf, jobOf
from tests.aggregates.data import MIXES, SCHEMA, SEEDS, THOROUGH, events, ours, theirs, timed
from tests.errors import raises
from tests.late.stepping import late_ids, seconds, stepped
from tests.oracle import NOW_MS, assert_same, context, cut, slow_after, sql

CASES = [(clock, mix) for clock in ("event", "batch") for mix in MIXES]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("clock", "mix"), CASES if THOROUGH else slow_after(1, [("event", "distinct"), ("batch", "all"), ("event", "all")])
)
def test_after_every_batch_the_result_is_that_of_the_rows_of_live_keys(clock, mix, seed, tmp_path):
    seed, is_timed = f"{clock} {mix} {seed}", clock == "event"
    frames = cut(events(seed, keys=[*"abcdefghijk", None]), 12, random.Random(seed))

    def build(stream, ttl_s):
        rows = stream.withWatermark("t", "2s") if is_timed else stream
        totals = rows.groupBy("k").agg(*ours(MIXES[mix]), ttl=ttl_s)
        return [totals, totals.groupBy().agg("count(*) AS keys", "sum(n) AS n")]

    kept, seen, late, greatest, returns = {}, {}, set(), -math.inf, 0
    steps = stepped(build, frames, seed, tmp_path, [8, 3, 15] if is_timed else [2, 1, 3])
    for number, (frame, (ttl_s, (totals, overall))) in enumerate(zip(frames, steps, strict=True)):
        now = greatest - 2 if is_timed else number
        kept = {key: rows for key, rows in kept.items() if seen[key] + ttl_s > now}
        for row in frame.to_pylist():
            key, time = row["k"], seconds(row["t"]) if is_timed else number
            greatest = max(greatest, time)
            if time + ttl_s <= now:
                late.add(row["id"])
                continue
            returns += key in seen and key not in kept
            seen[key] = max(seen[key], time) if key in kept else time
            kept.setdefault(key, []).append(row)
        live = pa.Table.from_pylist([row for rows in kept.values() for row in rows], SCHEMA)
        wanted = sql(f"SELECT k, {theirs(MIXES[mix], 't, id' if is_timed else 'id')} FROM t GROUP BY k", t=live)
        assert_same(totals, wanted)
        assert_same(overall, sql("SELECT count(*) AS keys, sum(n) AS n FROM w", w=wanted))
        assert late_ids(tmp_path) == late
    assert returns


def totals_at(folder, second, frames, ttl, *, is_timed=False):
    """One run. Returns the counts, and how many rows the state has."""
    with context(folder, now_ms=NOW_MS + second * 1000) as ssc:
        rows = ssc.tableStream(frames)
        rows = rows.withWatermark("t", "0s") if is_timed else rows
        totals = rows.groupBy("k").agg("count(DISTINCT id) AS n", "list(DISTINCT id) AS ids", ttl=ttl).named("totals")
        view = totals.toMemory()
        ssc.processAllAvailable()
        [step] = [node for node in driverOf(ssc).graph.of_kind(Stateful) if node.given_name]
        return {row["k"]: row["n"] for row in view.toArrow().to_pylist()}, len(jobOf(ssc).read_state(step))


def test_adding_changing_and_removing_it_keeps_the_state(tmp_path):
    frames = [timed(1, 2), timed(3, k="b"), timed(4, k="b"), timed(5), timed(6, k="c")]
    assert totals_at(tmp_path, 0, frames[:1], None) == ({"a": 2}, 3)
    assert totals_at(tmp_path, 100, frames[:2], "1m") == ({"a": 2, "b": 1}, 5)
    assert totals_at(tmp_path, 150, frames[:3], "1m") == ({"a": 2, "b": 2}, 6)
    assert totals_at(tmp_path, 155, frames[:3], "10s") == ({"b": 2}, 3)
    assert totals_at(tmp_path, 900, frames[:4], None) == ({"a": 1, "b": 2}, 5)
    assert totals_at(tmp_path, 950, frames, "1h") == ({"a": 1, "b": 2, "c": 1}, 7)
    assert totals_at(tmp_path, 9000, frames, "1h") == ({}, 0)


def test_keys_from_before_event_time_wait_for_a_watermark(tmp_path):
    frames = [timed(1), timed(100, k="b"), timed(105, k="b"), timed(110, k="b")]
    assert totals_at(tmp_path, 0, frames[:1], "10s")[0] == {"a": 1}
    assert totals_at(tmp_path, 100, frames[:3], "10s", is_timed=True)[0] == {"a": 1, "b": 2}
    assert totals_at(tmp_path, 101, frames, "10s", is_timed=True) == ({"b": 3}, 4)


def test_a_table_loses_a_forgotten_key_and_keeps_the_others_at_the_finish(tmp_path):
    def table():
        with closing(sqlite3.connect(tmp_path / "db")) as database:
            return dict(database.execute("SELECT k, n FROM totals"))

    frames = [timed(1, 2), timed(20, k="b")]
    with context() as ssc:
        rows = ssc.tableStream(frames).withWatermark("t", "0s")
        ssc.sql("SELECT k, count(*) AS n FROM t GROUP BY k", ttl="10s", t=rows).toDatabase(tmp_path / "db", "totals")
        ssc.processAllAvailable()
        assert table() == {"b": 1}
        frames.append(timed(21))
        ssc.processAllAvailable(finish=True)
    assert table() == {"a": 1, "b": 1}


@pytest.mark.slow
def test_no_crash_changes_what_is_forgotten():
    published = checkRecovery(
        lambda rows: rows.groupBy("k").agg("count(*) AS n", ttl="2s"), [timed(1, 2), timed(), timed(3)], steps=5
    )
    changes = [[(row["n"], row["_deleted"]) for row in rows] for rows in published]
    assert changes == [[(2, False)], [], [(1, False)], [], [(1, True)]]


def test_it_is_refused_where_it_would_do_nothing_or_harm():
    with context() as ssc:
        rows = ssc.tableStream([timed(1)]).withWatermark("t", "0s")
        for grouped in (rows.groupBy(), rows.groupBy("k", window=tumbling("1m"))):
            with raises("INVALID_ARGUMENT", "ttl"):
                grouped.agg("count(*)", ttl="1m")
        with raises("UPDATING_INPUT_UNSUPPORTED", "ttl"):
            rows.groupBy("k").agg("count(*) AS n").groupBy("n").agg("count(*)", ttl="1m")
        with raises("INVALID_ARGUMENT", "ttl"):
            ssc.sql("SELECT count(*) FROM t", ttl="1m", t=rows)
        with raises("INVALID_DURATION", "ttl"):
            rows.groupBy("k").agg("count(*)", ttl="soon")
