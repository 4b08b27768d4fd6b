"""A job over changing tables is edited between runs. Its outputs are then the new job's, or it does not start."""

import sqlite3

import pyarrow as pa
import pytest

from dstream.testing import setRunOptions
from tests import oracle
from tests.changes.harness import STATIC, current, logs, streams
from tests.errors import raises

MADE = logs(3, 6)


def run(folder, query, start, stop, reset=(), **static):
    """The view and the table after the batches from `start` to `stop`."""
    with oracle.context(folder / "job", partitions=start % 3 + 1, now_ms=oracle.NOW_MS + start) as ssc:
        setRunOptions(ssc, reset=reset)
        tables = streams(ssc, MADE)
        for name in "abe":  # Each is read by every version of the job.
            tables[name].groupBy().agg("count(*)").toMemory()
        result = ssc.sql(query, **tables, **(STATIC | static))
        view = result.toMemory()
        result.select(result.columns[0]).toDatabase(folder / "out.db", "result")
        for _ in range(start, stop):
            ssc.step()
        db = sqlite3.connect(folder / "out.db")
        written = db.execute(f"SELECT {result.columns[0]} FROM result").fetchall()
        db.close()
        return view.toArrow(), written


def assert_right(outputs, query, done, **static):
    wanted = oracle.sql(query, **{name: current(name, log[:done]) for name, log in MADE.items()}, **(STATIC | static))
    assert wanted.num_rows
    oracle.assert_same(outputs[0], wanted)
    assert sorted(outputs[1], key=repr) == sorted(((value,) for value in wanted[0].to_pylist()), key=repr)


EDITS = [
    ("SELECT n, v FROM e JOIN a ON n = a.id WHERE a.id > 0", "SELECT n, v FROM e JOIN a ON n = a.id"),
    ("SELECT n, v FROM e LEFT JOIN a USING (k)", "SELECT n, v, x FROM e LEFT JOIN a USING (k)"),
    ("SELECT v FROM a JOIN b USING (k)", "SELECT v, w FROM a FULL JOIN b ON v = w"),
    ("SELECT n, v FROM e JOIN a USING (k)", "SELECT n, v FROM e JOIN a USING (k) WHERE v > 0"),
    ("SELECT n, v FROM e JOIN a USING (k)", "SELECT n, x FROM e JOIN a USING (k)"),
    ("SELECT n, v FROM e JOIN a USING (k)", "SELECT n, v FROM e JOIN a ON e.k = a.k AND n >= v"),
    ("SELECT v, count(*) FROM a JOIN b USING (k) GROUP BY v", "SELECT v, sum(x) FROM a JOIN b USING (k) GROUP BY v"),
    ("SELECT m FROM many LEFT JOIN a USING (k)", "SELECT m, v FROM many LEFT JOIN a USING (k)"),
]


@pytest.mark.parametrize(("before", "after"), oracle.slow_after(2, EDITS))
def test_an_edit_is_backfilled(tmp_path, before, after):
    assert_right(run(tmp_path, before, 0, 3), before, 3)
    assert_right(run(tmp_path, after, 3, 4), after, 4)
    assert_right(run(tmp_path, after, 4, 6), after, 6)


def test_another_static_table_takes_the_place_of_the_old_one(tmp_path):
    query, other = "SELECT m, n FROM many LEFT JOIN e USING (k)", STATIC["many"][1:3]
    run(tmp_path, query, 0, 3)
    assert_right(run(tmp_path, query, 3, 5, many=other), query, 5, many=other)


@pytest.mark.parametrize(
    "after", ["SELECT n, e.id, v FROM e JOIN a USING (k)", "SELECT n, v FROM e LEFT JOIN a USING (k)"]
)
def test_an_edit_that_needs_appended_rows_again_is_refused(tmp_path, after):
    run(tmp_path, "SELECT n, v FROM e JOIN a USING (k)", 0, 3)
    with raises("INCOMPATIBLE_STATE"):
        run(tmp_path, after, 3, 4)


def test_a_step_cannot_start_afresh_under_one_that_holds_its_rows_among_appended_ones(tmp_path):
    query = """WITH counts AS MATERIALIZED (SELECT k, count(*) AS n FROM e GROUP BY k),
        totals AS MATERIALIZED (SELECT k, sum(n) FROM (FROM counts UNION ALL SELECT k, n FROM e) GROUP BY k)
        FROM totals"""
    run(tmp_path, query, 0, 3)
    with raises("INCOMPATIBLE_STATE", "--reset totals"):
        run(tmp_path, query, 3, 4, reset=["counts"])
    view, _ = run(tmp_path, query, 3, 6, reset=["counts", "totals"])
    oracle.assert_same(view, oracle.sql(query, e=current("e", MADE["e"][3:])))


def test_a_view_keeps_closed_windows_when_it_comes_to_be_sorted_by_another_column(tmp_path):
    frames = [pa.table({"v": [n, n + 1], "t": pa.array([n * 10**7] * 2, pa.timestamp("us"))}) for n in range(4)]
    query = """SELECT DISTINCT ON (window_end) window_end FROM (
        SELECT window_end, v FROM tumble(s, t, '1s') GROUP BY ALL) ORDER BY v DESC"""
    for done, text in enumerate([f"FROM ({query})", query]):
        with oracle.context(tmp_path, now_ms=oracle.NOW_MS + done) as ssc:
            stream = ssc.tableStream(frames[: 3 + done]).withWatermark("t", 0)
            view = ssc.sql(text, s=stream).toMemory()
            ssc.processAllAvailable()
            assert view.toArrow().num_rows == 2 + done
