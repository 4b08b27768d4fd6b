"""Set operations, grouping sets and nested keys over changing tables, against DuckDB after every batch."""

import pytest

from tests import oracle
from tests.changes.harness import check_sql, logs, streams
from tests.errors import raises
from tests.sql.comparing import compare, inputs, places

QUERIES = [
    "SELECT k, v FROM a EXCEPT SELECT k, w FROM b",
    "SELECT k FROM a EXCEPT ALL SELECT k FROM b",
    "SELECT v FROM a INTERSECT SELECT w FROM b INTERSECT SELECT n FROM e",
    "SELECT k FROM e INTERSECT ALL SELECT k FROM b",
    "SELECT k FROM many EXCEPT ALL SELECT k FROM a",
    "SELECT k FROM e INTERSECT SELECT k FROM dim",
    "SELECT v, v AS again, true AS yes FROM a EXCEPT ALL SELECT d, v, true FROM c",
    "SELECT sum(v) AS s FROM a GROUP BY k EXCEPT SELECT 1 UNION SELECT NULL UNION ALL SELECT m FROM many",
    "SELECT tags FROM b EXCEPT ALL SELECT [v] FROM a",
    "SELECT DISTINCT tags, {k: k} AS s FROM b",
    "SELECT tags, to_days(w) AS days, count(*) AS n FROM b GROUP BY ROLLUP (tags, days)",
    "SELECT k, v, grouping(k, v) AS g, count(*) AS n, sum(v) AS s, max(x) AS m FROM a GROUP BY CUBE (k, v)",
    "SELECT k, n, count(DISTINCT id) AS ids FROM e GROUP BY k, ROLLUP (n) HAVING grouping_id(n) = 1 OR n > 0",
    "SELECT k, count(*) AS n, avg(v) AS mean FROM a WHERE id < 0 GROUP BY ROLLUP (k)",
    "SELECT k, v % 2 + 1 AS odd FROM a GROUP BY GROUPING SETS ((k), (k), (v % 2), (), ())",
    "SELECT p, q, count(*) AS n FROM (SELECT k AS p, k AS q FROM a) GROUP BY CUBE (p, q)",
    "SELECT a.k, b.k AS other, sum(v * w) AS s FROM a, b WHERE a.k = b.k GROUP BY CUBE (1, 2)",
    "SELECT s, count(*) AS n FROM (SELECT sum(v) AS s FROM a GROUP BY k) GROUP BY ROLLUP (s)",
    "SELECT k, grouping(k) AS g FROM a GROUP BY k",
]


@pytest.mark.parametrize("at", places(QUERIES, quick=(0, 1, 4, 11)))
def test_a_query_equals_duckdb(at, tmp_path):
    check_sql(QUERIES[at], at, tmp_path, restarts=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        "SELECT k, v FROM a EXCEPT SELECT k, w FROM b",
        "SELECT k, v, grouping(v, k) AS g, count(*) AS n FROM a GROUP BY CUBE (k, v)",
        "SELECT k, n, grouping(k) AS g, grouping(n) AS h, count(*) AS c FROM e GROUP BY ROLLUP (k, n)",
    ],
)
def test_a_result_with_a_key_goes_to_a_table(text, tmp_path):
    check_sql(text, 1, tmp_path, table=True, restarts=0)


@pytest.mark.parametrize("marks", ["", ", grouping(k)"])
def test_sets_that_the_columns_do_not_tell_apart_have_no_key(marks):
    with oracle.context() as ssc:
        stream = ssc.sql(f"SELECT k, v{marks} FROM a GROUP BY ROLLUP (k, v)", **streams(ssc, logs(0, 1)))
        assert stream._plan.properties.unique_key is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "sets", "updates"),
    [
        ("tumble(a, t, '4s')", "window_start, ROLLUP (k, v)", False),
        ("hop(a, t, '4s', '2s')", "window_start, CUBE (k, v)", False),
        ("tumble(a, t, '4s')", "ROLLUP (window_start, k, v)", True),
        ("tumble(a, t, '4s')", "CUBE (window_start, k), v", True),
    ],
)
def test_grouping_sets_append_if_each_has_the_window(source, sets, updates, tmp_path):
    text = f"SELECT window_start, k, v, grouping(k) AS g, count(*) AS n FROM {source} GROUP BY {sets}"
    compare(text, inputs(1), 1, tmp_path, updates=updates)


def test_too_many_sets_are_refused():
    with oracle.context() as ssc, raises("UNSUPPORTED_QUERY", "4,096 grouping sets"):
        keys = ", ".join(f"v + {at}" for at in range(13))
        ssc.sql(f"SELECT count(*) FROM a GROUP BY CUBE ({keys})", **streams(ssc, logs(0, 1)))
