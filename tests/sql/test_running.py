"""A query as a job: when rows come out, what stays in state, and what an edit or a restart keeps."""

import sqlite3
from contextlib import closing
from datetime import datetime, timedelta

import pandas as pd
import pyarrow as pa
import pytest

from dstream import Checkpoint, sliding
from dstream.core import launch
from dstream.operators.join import condition
from dstream.planner.validate import upsert_key
from tests import oracle
from tests.errors import raises
from tests.sql.comparing import compare, inputs, one_shot

TABLES = inputs(2)
START = datetime(2024, 5, 1)


def halves(folder, first, second, **changed):
    """The result of running one text over half of the input, and another over the rest."""
    for text, tables in ((first, TABLES), (second, {**TABLES, **changed})):
        with oracle.context(folder) as ssc:
            cut = {name: ssc.tableStream([tables[name][:12], tables[name][12:]]).named(name) for name in "ab"}
            view = ssc.sql(text, **{**tables, **{name: rows.withWatermark("t", "1h") for name, rows in cut.items()}})
            view = view.toMemory()
            if tables is TABLES:
                ssc.step()
            else:
                ssc.processAllAvailable(finish=True)
                return view.toArrow()


def at(*seconds, **columns):
    return pa.table(
        {"t": pa.array([START + timedelta(seconds=second) for second in seconds], pa.timestamp("us")), **columns}
    )


@pytest.mark.parametrize(
    ("first", "second"),
    oracle.slow_after(
        2,
        [
            (
                "WITH q AS (SELECT lower(k::text) l, v, x FROM a) SELECT l, x, sum(v) n, max(v) FROM q GROUP BY 1, 2",
                """with unused as (from b), other as (select X, id, A.V as amount, LOWER(k::TEXT) as name from A)
                select Sum(amount) + 1 total, x, o.name from other o group by all having total > 0""",
            ),
            (
                "SELECT sum(n), count(*) FROM (SELECT k, count(*) AS n, max(v) FROM a GROUP BY k)",
                "SELECT sum(n), count(*) FROM (SELECT k, count(*) * max(v) AS n FROM a GROUP BY k) WHERE n > 0",
            ),
            (
                "SELECT k, count(*) FROM a GROUP BY k",
                "SELECT max(n), min(n) FROM (SELECT k, count(*) AS n FROM a GROUP BY k)",
            ),
            (
                "SELECT window_start, count(*) FROM tumble(a, t, INTERVAL 10 SECOND) GROUP BY ALL",
                "SELECT count(*) AS n, time_bucket('10 seconds', t) AS began FROM a GROUP BY began",
            ),
            (
                "SELECT a.id, b.id FROM a JOIN b ON a.k = b.k AND v = w AND b.t BETWEEN a.t AND a.t + INTERVAL '1m'",
                """SELECT x.id, y.id FROM a x, b y
                WHERE w = v AND y.k = x.k AND x.t <= y.t AND x.t >= y.t - INTERVAL 60 SECOND""",
            ),
            (
                "SELECT k, count(*) FROM a GROUP BY k UNION ALL SELECT k, sum(w) FROM b GROUP BY k",
                """SELECT max(n), sum(n), count(*)
                FROM (SELECT sum(w) AS n FROM b GROUP BY k UNION ALL SELECT count(*) FROM a GROUP BY k)""",
            ),
            ("SELECT id, k FROM a ORDER BY v, id LIMIT 3", "SELECT k AS name, id FROM a z ORDER BY z.v ASC, 2 LIMIT 3"),
        ],
    ),
)
def test_state_outlives_a_harmless_edit(first, second, tmp_path):
    wanted = one_shot(second, TABLES)
    assert len(wanted)
    oracle.assert_same(halves(tmp_path, first, second), wanted)


def test_an_edit_that_changes_what_a_name_means_stops_the_start(tmp_path):
    text = "SELECT k, sum(n) FROM (SELECT k, v + length('{}') + ascii('{}') AS n FROM a) GROUP BY k"
    with raises("INCOMPATIBLE_STATE", 'step "agg-k" now computes'):
        halves(tmp_path, text.format("x", "x"), text.format("x", "X"))


def test_steps_after_an_updating_join_follow_a_new_table(tmp_path):
    text = "SELECT label, sum(c) FROM (SELECT k, count(*) AS c FROM a GROUP BY k) JOIN dim USING (k) GROUP BY label"
    dim = pa.table({"k": ["p", "r"], "label": ["new", "new"], "n": [1, 2]})
    oracle.assert_same(halves(tmp_path, text, text, dim=dim), one_shot(text, {**TABLES, "dim": dim}))


def test_a_union_follows_the_reset_of_one_of_its_parts(tmp_path, monkeypatch):
    text = """
        WITH p AS MATERIALIZED (SELECT count(*) AS n FROM a),
             q AS MATERIALIZED (SELECT count(*) AS n FROM b GROUP BY id)
        SELECT sum(n)::int AS total FROM (FROM p UNION ALL FROM q)"""
    for resets, total in (((), len(TABLES["a"]) + len(TABLES["b"])), (("q",), len(TABLES["a"]))):
        monkeypatch.setattr(launch, "current", launch.LaunchOptions(resets=[*resets]))
        with oracle.context(tmp_path) as ssc:
            view = ssc.sql(text, **{name: ssc.tableStream([TABLES[name]]).named(name) for name in "ab"}).toMemory()
            ssc.processAllAvailable()
            assert view.toArrow().to_pylist() == [{"total": total}]


def test_steps_can_be_named_and_looked_into(tmp_path):
    text = """
        WITH pairs AS MATERIALIZED (SELECT a.k, w FROM a JOIN b USING (k)),
            sums AS MATERIALIZED (SELECT k, sum(w) AS n FROM pairs GROUP BY k),
            signs AS MATERIALIZED (SELECT n > 0 AS up, count(*) AS c FROM sums GROUP BY up)
        SELECT max(c) FROM signs"""
    with oracle.context(tmp_path) as ssc:
        ssc.sql(text, **{name: ssc.tableStream([TABLES[name]]) for name in "ab"}).named("most").toMemory()
        ssc.step()
    state = Checkpoint(tmp_path).state
    assert list(state("pairs").columns) == ["side", "left.k", "right.k", "right.w"]
    assert list(state("sums").columns) == ["k", "sum(w)"]
    assert state("signs")["count_star()"].sum() == len(state("sums"))
    assert state("most").to_numpy().tolist() == one_shot(text, TABLES).to_pandas().to_numpy().tolist()


def test_windows_come_out_and_leave_the_state_as_the_watermark_passes(tmp_path):
    text = """
        WITH n AS MATERIALIZED (SELECT k, window_start, count(*) AS n FROM tumble(s, t, '10s') GROUP BY ALL),
            most AS MATERIALIZED (SELECT window_start, max(n) AS n FROM n GROUP BY ALL),
            best AS MATERIALIZED (FROM n JOIN most USING (window_start, n))
        SELECT k, count(*) OVER (PARTITION BY window_start) AS tied FROM best"""
    with oracle.context(tmp_path) as ssc:
        rows = ssc.tableStream([at(1, 2, 3, k=["p", "q", "p"]), at(10, k=["r"])]).withWatermark("t", 0)
        view = ssc.sql(text, s=rows).named("tied").toMemory()
        ssc.processAllAvailable()
        assert view.toArrow().to_pylist() == [{"k": "p", "tied": 1}]
    assert [len(Checkpoint(tmp_path).state(name)) for name in ("n", "most", "best", "tied")] == [1, 0, 0, 0]


def test_a_row_for_a_closed_window_is_set_aside_by_over(tmp_path):
    with oracle.context(tmp_path) as ssc:
        rows = ssc.tableStream([at(1, 12), at(13), at(2, 11)]).withWatermark("t", 0)
        view = ssc.sql("SELECT count(*) OVER (PARTITION BY window_end) n FROM tumble(s, t, '10s')", s=rows).toMemory()
        ssc.processAllAvailable(finish=True)
        assert view.toArrow()["n"].to_pylist() == [1, 3, 3, 3]
    assert Checkpoint(tmp_path).rejected()["reason"].tolist() == ["late"]


def test_an_as_of_join_keeps_only_the_latest_row_behind_the_watermark(tmp_path):
    with oracle.context(tmp_path) as ssc:
        trades = ssc.tableStream([at(0), at(5), at(900), at(901)]).withWatermark("t", 0)
        quotes = [at(1, 2, bid=[1, 2]), at(3, 4, bid=[3, 4]), at(950, bid=[5])]
        quotes = ssc.tableStream(quotes).withWatermark("t", 0)
        view = ssc.sql("SELECT bid FROM l ASOF LEFT JOIN r USING (t)", l=trades, r=quotes).named("asof").toMemory()
        ssc.processAllAvailable()
        assert view.toArrow()["bid"].to_pylist() == [None, 4, 4, 4]
    assert Checkpoint(tmp_path).state("asof")["right.bid"].tolist() == [4, 5]


def test_a_group_whose_rows_are_all_taken_back_leaves_the_state(tmp_path):
    with oracle.context(tmp_path) as ssc:
        rows = ssc.tableStream([pa.table({"k": [1]})] * 3)
        ssc.sql("SELECT n, count(*) FROM (SELECT count(*) n FROM s) GROUP BY n", s=rows).named("sizes").toMemory()
        ssc.processAllAvailable()
    assert Checkpoint(tmp_path).state("sizes").to_numpy().tolist() == [[3, 1]]


@pytest.mark.parametrize(
    "text",
    [
        "SELECT count(*) AS n FROM tumble(s, now(), INTERVAL 2 SECOND) GROUP BY window_start",
        "SELECT count(*) AS n FROM s GROUP BY time_bucket(INTERVAL 2 SECOND, current_timestamp)",
    ],
)
def test_windows_of_processing_time_close_by_the_clock(text):
    with oracle.context() as ssc:
        view = ssc.sql(text, s=ssc.tableStream([pa.table({"v": range(size)}) for size in (1, 2, 4)])).toMemory()
        for _ in range(7):
            ssc.step()
        assert view.toArrow()["n"].to_pylist() == [3, 4]


def test_windows_are_known_across_queries_and_stream_calls():
    with oracle.context() as ssc:
        rows = ssc.tableStream([at(1, 2, 7, 30, k=["p", "p", "q", "q"])]).withWatermark("t", 0)
        counts = (
            rows.groupBy("k", window=sliding("10s", "5s")).agg("count(*) AS n").select("window_start AS began", "n")
        )
        most = ssc.sql("SELECT began, max(n) AS most FROM counts GROUP BY began", counts=counts)
        view = ssc.sql("SELECT n, most FROM counts LEFT JOIN most USING (began)", counts=counts, most=most).toMemory()
        ssc.processAllAvailable()
        assert sorted(view.toPandas().to_numpy().tolist()) == [[1, 1], [1, 2], [2, 2], [2, 2]]


def test_a_table_that_is_loaded_again_is_joined_as_it_stands():
    snapshots = iter([pd.DataFrame({"k": [1, 1], "least": [0, 5]}), pd.DataFrame({"k": [1], "least": [9]})])
    with oracle.context() as ssc:
        limits = ssc.table(lambda: next(snapshots), refresh=0, schema="k bigint, least bigint")
        rows = ssc.tableStream([pa.table({"k": [1], "v": [3]})] * 2)
        view = ssc.sql("SELECT l.least FROM s LEFT JOIN l ON s.k = l.k AND v > l.least", s=rows, l=limits).toMemory()
        ssc.step(), ssc.step()
        assert view.toArrow()["least"].to_pylist() == [0, None]


def test_a_top_by_a_random_column_shows_the_values_that_it_ranked_by():
    with oracle.context() as ssc:
        rows = ssc.tableStream([pa.table({"v": range(1000)})])
        view = ssc.sql("SELECT random() AS r, random() AS other FROM s ORDER BY r LIMIT 20", s=rows).toMemory()
        ssc.step()
        found = view.toPandas()
        assert found["r"].is_monotonic_increasing and not found["other"].is_monotonic_increasing


def test_a_keyed_sink_finds_the_keys_under_their_aliases(tmp_path):
    with oracle.context() as ssc:
        text = "SELECT count(*) n, upper(k) AS name, row_number() OVER (PARTITION BY name ORDER BY v) AS place FROM a"
        rows = ssc.tableStream([TABLES["a"]])
        assert upsert_key(ssc.sql(f"{text} GROUP BY name, v QUALIFY place < 3", a=rows)._plan, "sink") == (
            "name",
            "place",
        )
        assert upsert_key(ssc.sql("SELECT k AS name, max(v) FROM a GROUP BY 1", a=rows)._plan, "sink") == ("name",)


@pytest.mark.parametrize(
    ("text", "wanted"),
    oracle.slow_after(
        1,
        [
            ("SELECT DISTINCT ON (k) k, v FROM s ORDER BY v DESC", [("p", 4), ("q", 2)]),
            ("FROM s QUALIFY row_number() OVER (PARTITION BY k ORDER BY v DESC) = 1", [("p", 4), ("q", 2)]),
            ("FROM s ORDER BY v DESC LIMIT 1", [("p", 4)]),
        ],
    ),
)
def test_the_best_row_of_each_key_is_upserted_without_its_place(text, wanted, tmp_path):
    batches = [pa.table({"k": ["p", "q"], "v": [1, 2]}), pa.table({"k": ["p", "q"], "v": [4, 0]})]
    for count in (1, 2):
        with oracle.context(tmp_path / "checkpoint") as ssc:
            ssc.sql(text, s=ssc.tableStream(batches[:count])).toDatabase(tmp_path / "best.db", "best")
            ssc.processAllAvailable()
    with closing(sqlite3.connect(tmp_path / "best.db")) as database:
        assert database.execute("SELECT k, v FROM best ORDER BY k").fetchall() == wanted


def test_a_join_by_the_distance_between_times_forgets_old_rows(tmp_path):
    with oracle.context(tmp_path) as ssc:
        sides = {name: ssc.tableStream([at(0, k=[1]), at(60, k=[1])]).withWatermark("t", 0) for name in "lr"}
        ssc.sql("FROM l JOIN r USING (k) WHERE abs(date_diff('second', l.t, r.t)) < 5", **sides).named("j").toMemory()
        ssc.processAllAvailable()
    assert len(Checkpoint(tmp_path).state("j")) == 2


def test_a_semi_join_at_any_time_keeps_neither_repeats_nor_what_it_has_emitted(tmp_path):
    def run(how):
        with oracle.context(tmp_path) as ssc:
            left = ssc.tableStream([pa.table({"k": [1, 1, 2]}), pa.table({"k": [1, 3]}), pa.table({"k": [2]})])
            right = ssc.tableStream([pa.table({"k": [1, 1]}), pa.table({"k": [1, 2]}), pa.table({"k": [1, 2]})])
            view = ssc.sql(f"SELECT k FROM l {how} JOIN r USING (k)", l=left, r=right).named("j").toMemory()
            ssc.processAllAvailable()
            return sorted(view.toArrow()["k"].to_pylist())

    assert run("SEMI") == [1, 1, 1, 2, 2]
    assert Checkpoint(tmp_path).state("j")["side"].tolist() == ["left", "right", "right"]
    with raises("INCOMPATIBLE_STATE", "was a semi join"):
        run("INNER")


def test_the_time_of_arrival_can_be_a_column_and_be_tested():
    with oracle.context() as ssc:
        text = "WITH q AS (SELECT t, now() AS arrived FROM s) SELECT count(*) AS n FROM q WHERE t < arrived"
        view = ssc.sql(text, s=ssc.tableStream([at(0, 10**9)])).toMemory()
        ssc.step()
        assert view.toArrow()["n"].to_pylist() == [1]


@pytest.mark.parametrize(
    "text",
    oracle.slow_after(
        1,
        [
            "SELECT a.id, m FROM a LEFT JOIN many ON m > v",
            "SELECT a.id, m FROM a LEFT JOIN many ON m + 1 > v AND m < x + 2",
            "SELECT a.id, m FROM a LEFT JOIN many ON a.k = many.k AND m > v",
            "SELECT id FROM a SEMI JOIN many ON m >= v OR m IS NULL",
            "SELECT id FROM a ANTI JOIN many ON a.k = many.k AND m > v",
        ],
    ),
)
def test_many_pairs_are_tested_a_few_at_a_time_or_joined(text, tmp_path, monkeypatch):
    monkeypatch.setattr(condition, "_PAIRS_PER_QUERY", 3)
    assert len(compare(text, TABLES, 0, tmp_path, restarts=0).output) > 7


def test_a_join_with_ranges_does_not_try_every_pair():
    count = 100_000  # Ten billion pairs.
    ranges = pa.table({"low": range(0, 2 * count, 2), "high": range(2, 2 * count + 2, 2)})
    with oracle.context() as ssc:
        text = "SELECT count(*) AS n, max(v - low) AS most FROM s JOIN ranges ON v >= low AND v < high"
        view = ssc.sql(text, s=ssc.tableStream([pa.table({"v": range(count)})]), ranges=ranges).toMemory()
        ssc.step()
        assert view.toArrow().to_pylist() == [{"n": count, "most": 1}]
