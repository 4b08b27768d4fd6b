"""One query for each thing that SQL can say, against DuckDB. Each must be accepted, and must append or update."""

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from tests import oracle
from tests.sql.comparing import DELAY_S, compare, inputs

APPENDING = [
    "SELECT k, window_start, sum(v), count(*) FROM tumble(a, t, INTERVAL 5 SECOND) GROUP BY ALL HAVING count(*) > 0",
    "SELECT a.id, b.id, w FROM a LEFT JOIN b ON a.k = b.k AND b.t > a.t AND b.t <= a.t + INTERVAL 4 SECOND AND w > v",
    "SELECT * EXCLUDE (tags) REPLACE (v + 1 AS v), A.K, v * 2 AS twice, twice + 1, s.*, a.s.f FROM a WHERE twice <> 2;",
    "SELECT id, k.upper(), [y + v FOR y IN tags], list_apply(tags, lambda v: v + id), struct_pack(k, z := v) FROM a",
    "WITH q(one, two) AS (SELECT v + 1, k FROM a) SELECT struct_pack(one), list_apply([1], lambda k: two) FROM q",
    "SELECT id, unnest(tags) AS tag FROM a UNION ALL SELECT id, tag FROM a, unnest(tags) u(tag)",
    "SELECT k, v FROM a UNION ALL BY NAME SELECT d, K, v FROM c",
    "SELECT k, x FROM a UNION SELECT k, w FROM b",
    "SELECT DISTINCT k, tags FROM a",
    """SELECT id FROM (SELECT id, coalesce(v::text, 'none') AS n FROM a)
    WHERE regexp_matches(n, '[0-9]') AND n::int > 0 AND n::int IN (SELECT m FROM many)""",
    "SELECT id, v IN (SELECT m FROM many), v NOT IN (SELECT n FROM dim WHERE n > 0), (SELECT max(n) FROM dim) FROM a",
    "SELECT id, (SELECT count(*) FROM many WHERE k = a.k), v IN (SELECT m FROM many WHERE many.k = a.k) FROM a",
    "SELECT id FROM a WHERE v > 2 OR EXISTS (SELECT 1 FROM many m WHERE m.k = a.k AND m > 0)",
    "SELECT id FROM a WHERE NOT EXISTS (SELECT 1 FROM many WHERE many.k = a.k AND m > v)",
    "SELECT * FROM dim RIGHT JOIN a USING (k) ANTI JOIN many ON m = x",
    "SELECT label, m, a.id FROM dim, many, a WHERE dim.k = many.k AND a.v BETWEEN m AND m + 1",
    "SELECT id, name FROM a JOIN (VALUES (1, 'one'), (2, 'two')) n(v, name) USING (v), range(2)",
    "SELECT time_bucket(INTERVAL 7 SECOND, t) AS w, avg(x), list(id ORDER BY id) FROM a GROUP BY 1",
    "SELECT date_trunc('minute', t), lower(k) AS key, count(DISTINCT v) FROM a GROUP BY key, date_trunc('minute', t)",
    "SELECT label, window_end, sum(v) // 2 FROM hop(a, t, '6s', '4s') h JOIN dim USING (k) WHERE v > 0 GROUP BY ALL",
    "SELECT k, window_start, window_end, count(*) FROM session(a, t, INTERVAL 3 SECOND, k) GROUP BY ALL",
    "SELECT window_start, max(v) FROM session(a, t, INTERVAL 2 SECOND) GROUP BY window_start",
    """WITH n AS (SELECT k, window_start, count(*) AS n FROM tumble(a, t, '2s') GROUP BY ALL)
    SELECT window_start, max(n) FROM tumble(n, window_start, '10s') GROUP BY ALL""",
    """WITH n AS (SELECT k, window_start, count(*) AS n FROM hop(a, t, '6s', '2s') GROUP BY ALL)
    SELECT n.* FROM n JOIN (SELECT window_start, max(n) AS most FROM n GROUP BY ALL) m USING (window_start)
    WHERE n >= most""",
    """SELECT k, window_end, count(*) / sum(count(*)) OVER w FROM hop(a, t, '6s', '2s') GROUP BY k, window_end
    WINDOW w AS (PARTITION BY window_end) QUALIFY rank() OVER (PARTITION BY window_end ORDER BY count(*) DESC) = 1""",
    "SELECT id, lag(v) OVER (PARTITION BY k, window_start ORDER BY id) FROM tumble(a, t, '10s')",
    """SELECT id FROM a JOIN (SELECT max(v) AS top, window_start, window_end FROM tumble('a', t, '5s') GROUP BY ALL)
    ON v = top AND t >= window_start AND t < window_end""",
    """SELECT * FROM (SELECT k, window_start, count(*) FROM tumble(a, t, '5s') GROUP BY ALL)
    FULL JOIN (SELECT k, window_start, sum(w) FROM tumble(b, t, '5s') GROUP BY ALL) USING (k, window_start)""",
    "SELECT a.id, c.id FROM a, c WHERE a.k = c.k AND a.v = c.v + 1 AND d < 2",
    "SELECT id FROM a WHERE v IN (SELECT w FROM b WHERE w > 1)",
    "SELECT id FROM a WHERE NOT EXISTS (FROM b WHERE k = a.k AND t BETWEEN a.t AND a.t + INTERVAL 3 SECOND)",
    *(
        f"SELECT a.id, b.id FROM a FULL JOIN b ON {distance}"
        for distance in (
            "b.t - a.t BETWEEN INTERVAL '-2 seconds' AND INTERVAL 3 SECOND",
            "abs(epoch(a.t) - epoch(b.t)) < 2.5",
            "date_diff('minute', a.t, b.t) = 1",
            "extract(epoch FROM a.t - b.t) > 1 AND b.t + '4 seconds' >= a.t",
        )
    ),
    "SELECT DISTINCT ON (name) upper(k) AS name FROM a",
    "SELECT a.id, b.id FROM a ASOF LEFT JOIN b USING (k, t)",
    "SELECT a.id, w FROM a ASOF JOIN b ON a.t > b.t",
    """SELECT time_bucket('5s', a.t), count(w) FROM a JOIN b ON a.k = b.k
    AND b.t BETWEEN a.t - INTERVAL 2 SECOND AND a.t + INTERVAL 2 SECOND GROUP BY 1""",
]
UPDATING = [
    """SELECT k, avg(top), count(*) FROM (
        SELECT a.id, a.k, max(w) AS top FROM a JOIN b ON a.v = b.w AND b.t >= a.t GROUP BY ALL) GROUP BY k""",
    "SELECT k, sum(v) AS v FROM a GROUP BY k HAVING v > 1 ORDER BY v DESC, k LIMIT 2",
    "SELECT count(*), sum(v), max(k), list_sum([y FOR y IN [1]]) FROM a WHERE v > 99 GROUP BY ALL",
    "SELECT n, count(*), sum(d), avg(d) FROM (SELECT k, count(*) AS n, max(d) AS d FROM c GROUP BY k) GROUP BY n",
    "SELECT max(n), median(n), sum(x) FROM (SELECT k, count(*) AS n, sum(x) AS x FROM a GROUP BY k HAVING n < 5)",
    "SELECT lower(k) AS k, count(*) FROM a GROUP BY 1 HAVING k = 'q'",
    "SELECT DISTINCT count(*) FROM a GROUP BY k",
    "SELECT label, total FROM (SELECT k, sum(v) AS total FROM a GROUP BY k) LEFT JOIN dim USING (k)",
    "SELECT k FROM a GROUP BY k HAVING sum(v) > (SELECT min(n) FROM dim)",
    "SELECT id, k FROM a ORDER BY x DESC NULLS FIRST, 1 LIMIT 3 OFFSET 2",
    """SELECT k, count(*) FROM a GROUP BY k UNION ALL SELECT k, sum(w) FROM b GROUP BY k
    UNION ALL SELECT '', max(x) FROM a""",
    "WITH n AS (SELECT k, count(*) AS n FROM a GROUP BY k) SELECT sum(n), min(n) FROM (FROM n UNION ALL FROM n)",
    "SELECT count(*) AS n FROM a GROUP BY v UNION SELECT count(*) FROM b GROUP BY k ORDER BY n DESC LIMIT 3",
    "(SELECT id, NULL AS w FROM a ORDER BY id DESC LIMIT 2) UNION ALL BY NAME (SELECT w, id FROM b ORDER BY 2 LIMIT 2)",
    "SELECT k FROM a UNION ALL SELECT k FROM b ORDER BY ALL LIMIT 5",
    "SELECT k, id, row_number() OVER (PARTITION BY k ORDER BY v DESC, id) AS place FROM a QUALIFY place < 3",
    "WITH r AS (SELECT id, row_number() OVER (PARTITION BY k ORDER BY t, id) AS rn FROM a) FROM r WHERE r.rn = 2",
    "SELECT DISTINCT ON (k) id, v FROM a ORDER BY k, t DESC, id",
    "SELECT DISTINCT ON (1) k, v, count(*) AS n FROM a GROUP BY k, v ORDER BY n DESC, v, k LIMIT 3",
    "SELECT t::date, time_bucket(INTERVAL 1 DAY, t::timestamptz, 'Asia/Tokyo'::text), count(*) FROM a GROUP BY ALL",
]
QUERIES = [(text, False) for text in APPENDING] + [(text, True) for text in UPDATING]


def holding(*parts):
    return [next(case for case in QUERIES if part in case[0]) for part in parts]


FIRST = holding("tumble(", "LEFT JOIN b", "EXCLUDE", "WHERE k = a.k", "QUALIFY rank", "ASOF", "avg(top)", "median(n)")


@pytest.mark.parametrize(("text", "updates"), oracle.slow_after(len(FIRST), dict.fromkeys([*FIRST, *QUERIES])))
def test_a_query_gives_what_duckdb_gives(text, updates, tmp_path):
    seed = QUERIES.index((text, updates))
    assert len(compare(text, inputs(seed), seed, tmp_path, updates=updates).output)


@pytest.mark.slow
@pytest.mark.parametrize("zone", [None, "UTC"])
@pytest.mark.parametrize(
    "window",
    [
        "date_trunc('week', t)",
        "date_trunc('quarter', t)",
        "time_bucket(INTERVAL 11 DAY, t, INTERVAL 5 HOUR)",
        "time_bucket(INTERVAL 2 MONTH, t) + INTERVAL 2 MONTH",
    ],
)
def test_calendar_windows_lie_where_duckdb_puts_them(window, zone, tmp_path):
    step_s = 3 * 86_400
    tables = inputs(2, zone=zone, step_s=step_s)
    text = f"SELECT {window}, count(*) FROM a GROUP BY 1"
    assert len(compare(text, tables, 2, tmp_path, delay_s=DELAY_S * step_s, updates=False).output) > 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "bound", ["a.t::date = b.t::date", "b.t BETWEEN a.t - INTERVAL 1 MONTH AND a.t + INTERVAL '1 month -1 day'"]
)
def test_dates_and_months_bound_a_join(bound, tmp_path):
    step_s = 40_000 if "date" in bound else 2 * 86_400
    text = f"SELECT a.id, b.id FROM a FULL JOIN b ON {bound}"
    compare(text, inputs(2, step_s=step_s), 2, tmp_path, delay_s=DELAY_S * step_s)


@pytest.mark.slow
def test_the_steps_that_only_sql_makes_run_on_a_cluster(client, tmp_path):
    for text, _ in holding("LEFT JOIN b", "AND m > v", "QUALIFY rank", "ASOF", "avg(top)", "median(n)"):
        compare(text, inputs(2), 2, tmp_path, master=client, batches=2, restarts=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [pa.date32(), pa.timestamp("ns"), pa.timestamp("ns", "UTC")], ids=str)
def test_event_time_may_be_coarser_or_finer_than_a_microsecond(kind, tmp_path):
    tables, delay_s = inputs(0, step_s=43_200), 3 * 86_400
    for name in "ab":
        times = tables[name]["t"].cast(kind)
        if kind != pa.date32():  # Just beside the edges of windows, on both sides.
            times = pc.add(times, pa.array([-300, 0, 700] * 8, pa.duration("ns")))
        tables[name] = tables[name].drop_columns(["t"]).append_column("t", times)
    for text in (
        "SELECT window_start, count(*) FROM tumble(a, t, '36 hours') GROUP BY ALL",
        "SELECT window_end, count(*) FROM hop(a, t, '36 hours', '12 hours') GROUP BY ALL",
        "SELECT window_start, count(*) FROM session(a, t, '36 hours') GROUP BY ALL",
        "SELECT time_bucket(INTERVAL 36 HOUR, t), count(*) FROM a GROUP BY ALL",
        "SELECT a.id, b.id FROM a LEFT JOIN b ON b.t > a.t AND b.t <= a.t + INTERVAL 1 DAY",
    ):
        assert len(compare(text, tables, 0, tmp_path, delay_s=delay_s, restarts=0).output) > 1
