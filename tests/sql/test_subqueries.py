"""Subqueries over streams that change, against DuckDB after every batch."""

import itertools

import duckdb
import pyarrow as pa
import pytest

from dstream.core.ordering import inputs_first
from dstream.planner import nodes
from dstream.sql.subqueries.unnesting import ZERO_IF_EMPTY
from tests import oracle
from tests.changes.harness import STATIC, check_sql, logs, streams
from tests.errors import raises
from tests.sql.comparing import compare, inputs

SCALARS = [
    "SELECT id, (SELECT count(*) FROM b WHERE b.k = a.k) AS n FROM a",
    "SELECT id, (SELECT count(*) + coalesce(sum(w), 7) * v FROM b WHERE b.k = a.k AND a.v > 0) AS n FROM a",
    "SELECT id, (SELECT max(w) FROM b) AS most, (SELECT count(v) FROM c) AS n FROM a",
    "SELECT id, (SELECT w FROM b WHERE b.id = a.v) AS w, (SELECT tags FROM b WHERE b.id + 1 = a.id) AS tags FROM a",
    "SELECT id, (SELECT DISTINCT b.k FROM b WHERE b.k = a.k) AS k FROM a",
    "SELECT id, (SELECT count(*) FROM b WHERE w < v) AS n FROM a",
    "SELECT id, (SELECT sum(w * v) FROM b WHERE b.k IS NOT DISTINCT FROM a.k OR v IS NULL) AS n FROM a",
    "SELECT id, (SELECT count(*) FROM b WHERE b.k = a.k HAVING count(*) < 2) AS n FROM a",
    "SELECT id, (SELECT count(*) FROM b WHERE b.k = a.k GROUP BY b.k) AS n FROM a",
    "SELECT id, (SELECT w FROM b WHERE b.k = a.k ORDER BY w DESC, id LIMIT 1) AS w FROM a",
    "SELECT id, (SELECT w + v FROM b WHERE b.id > a.id ORDER BY id LIMIT 1 OFFSET 1) AS w FROM a",
    "SELECT id, (SELECT b.k FROM b WHERE b.k = a.k LIMIT 1) AS k FROM a",
    "SELECT id, (SELECT max(n) FROM (SELECT count(*) AS n FROM b WHERE w <= v GROUP BY k)) AS n FROM a",
    "SELECT id, (WITH q AS (SELECT count(*) AS n FROM b WHERE w = v) SELECT p.n + q.n FROM q, q p) AS n FROM a",
    "SELECT id, (SELECT count(*) FROM (SELECT w FROM b WHERE b.k = a.k UNION SELECT v FROM c WHERE id = a.id)) FROM a",
    "SELECT id, (SELECT count(*) FROM b WHERE (b.k = a.k AND w = 1) OR (a.k = b.k AND w > 2)) AS n FROM a",
    "SELECT id, (SELECT count(*) FROM c WHERE c.v::text || '.0' = a.v OR d = a.x) AS n FROM a",
    "SELECT id, (SELECT count(*) FROM c WHERE lpad(c.v::text, id::int % 2 + 1, '0') = a.v) AS n FROM a",
    "SELECT id, (SELECT count(*) FROM b o WHERE o.tags = b.tags) AS n FROM b",
    "SELECT id, (SELECT v + 1) AS u, (SELECT v WHERE x > 0) AS w, (SELECT k.upper()) AS big FROM a",
    "SELECT id, (SELECT sum(t) FROM unnest(tags) u(t)) AS n, (SELECT count(*) FROM range(w)) AS m FROM b",
    "SELECT id, (SELECT count(*) FROM b LEFT JOIN c ON c.v = w AND c.id <> a.id WHERE b.k = a.k) AS n FROM a",
    "SELECT id, (SELECT list(w ORDER BY id) FROM b WHERE b.k = a.k) AS ws FROM a",
    "SELECT id, (SELECT count(*) + (SELECT max(id) FROM c WHERE c.v = a.v) FROM b WHERE b.k = a.k) AS n FROM a",
    "SELECT id FROM a WHERE v > (SELECT avg(v) FROM a)",
    "SELECT id FROM a WHERE v >= (SELECT count(*) FROM b)",
    "SELECT id FROM a WHERE v < 1.5 * (SELECT avg(w) FROM b WHERE b.k = a.k)",
    "SELECT id FROM a WHERE v = (SELECT count(*) FROM b WHERE b.k = a.k)",
    "SELECT id FROM a WHERE (SELECT count(*) FROM b WHERE b.k = a.k) BETWEEN 0 AND 1",
    "SELECT id FROM a WHERE (SELECT max(w) FROM b WHERE b.k = a.k) IS NULL",
    "SELECT id FROM a WHERE (SELECT min(w) FROM b) < (SELECT max(v) FROM c WHERE c.id <> a.id)",
    "SELECT id FROM a WHERE v = (SELECT DISTINCT w FROM b WHERE w = 2) OR v = (SELECT min(m) FROM many)",
    "SELECT id FROM a WHERE v <> (SELECT w + 0 FROM b WHERE b.id + 0 = a.id)",
]
MEMBERS = [
    "SELECT id, (lower(k), v + 1) IN (SELECT k, w FROM b) AS y FROM a WHERE v + 2 NOT IN (SELECT id FROM c)",
    "SELECT id FROM a WHERE v IN (SELECT w FROM b)",
    "SELECT id FROM a WHERE v NOT IN (SELECT w FROM b)",
    "SELECT id FROM a WHERE v NOT IN (SELECT w FROM b WHERE b.k = a.k)",
    "SELECT id FROM a WHERE v NOT IN (SELECT w + a.id FROM b WHERE b.id < a.id)",
    "SELECT id, v IN (SELECT w FROM b) AS y, v NOT IN (SELECT w FROM b WHERE b.k = a.k) AS z FROM a",
    "SELECT id FROM a WHERE v = 0 OR v IN (SELECT w FROM b) OR NOT (k IN (SELECT k FROM e) AND id > 1)",
    "SELECT id, v IN (SELECT max(w) FROM b WHERE b.k = a.k) AS y FROM a",
    "SELECT id FROM a WHERE v IN (SELECT count(*) FROM b WHERE b.k = a.k GROUP BY w)",
    "SELECT id FROM a WHERE k IN (SELECT k FROM b GROUP BY k HAVING sum(w) > 1)",
    "SELECT id FROM a WHERE v IN (SELECT w FROM b WHERE b.k = a.k EXCEPT SELECT v FROM c)",
    "SELECT id FROM a WHERE v IN (SELECT w FROM b WHERE w <> a.id UNION ALL SELECT 1 ORDER BY 1 LIMIT 2)",
    "SELECT id FROM a WHERE v IN (SELECT DISTINCT ON (k) w FROM b WHERE b.id <= a.id ORDER BY k, id)",
    "SELECT id FROM a WHERE (k, v) IN (SELECT k, w FROM b)",
    "SELECT id FROM a WHERE (k, v) NOT IN (SELECT k, w FROM b)",
    "SELECT id, (k, v) IN (SELECT k, w FROM b) AS y, (k, v) IN (FROM many) AS z FROM a",
    "SELECT id, (k, v) <> ANY (SELECT k, w FROM b) AS y, (id, v) < ANY (SELECT id, w FROM b) AS z FROM a",
    "SELECT id, v > ALL (SELECT w FROM b) AS y, v <= ANY (SELECT w FROM b WHERE b.k = a.k) AS z FROM a",
    "SELECT id, v = ALL (SELECT w FROM b WHERE b.k = a.k) AS y, v < ANY (SELECT w FROM b WHERE id > a.id) AS z FROM a",
    "SELECT id FROM a WHERE v >= ALL (SELECT w FROM b WHERE w IS NOT NULL) AND x < ANY (SELECT d FROM c)",
    "SELECT id, w = ANY (tags) AS y, w > ALL (tags) AS z, 2 IN (VALUES (w), (id)) AS two FROM b",
    "SELECT id FROM a WHERE (SELECT max(w) FROM b WHERE b.k = a.k) IN (SELECT v FROM c)",
    "SELECT id FROM a WHERE EXISTS (FROM b WHERE b.k = a.k AND w <> v) AND NOT EXISTS (FROM c WHERE c.v > a.v)",
    "SELECT id, EXISTS (FROM b WHERE b.k = a.k LIMIT 1) AS y, NOT EXISTS (FROM c) AS z FROM a",
    "SELECT id FROM a WHERE CASE WHEN EXISTS (FROM b WHERE w = v) THEN id > 2 ELSE EXISTS (FROM e WHERE n = v) END",
    "SELECT id FROM a WHERE EXISTS (SELECT 1 FROM b WHERE b.k = a.k HAVING count(*) <> 1)",
    "SELECT id FROM a WHERE EXISTS (FROM b, c WHERE w = c.v AND b.k = a.k AND d > 1.5)",
    "SELECT id FROM a WHERE NOT EXISTS (FROM b WHERE b.k = a.k AND NOT EXISTS (FROM c WHERE c.v = w AND c.id <> a.id))",
    "SELECT id FROM a WHERE EXISTS (FROM b WHERE b.k = a.k AND w > (SELECT min(v) FROM c WHERE c.id >= b.id))",
    "SELECT id FROM a WHERE EXISTS (SELECT * FROM b WHERE w IN (SELECT c.v FROM c WHERE c.v = a.v OR id = b.id))",
]
CLAUSES = [
    "SELECT id FROM a QUALIFY row_number() OVER (ORDER BY id) IN (SELECT w FROM b)",
    "SELECT id FROM a WHERE v IN (SELECT rank() OVER (ORDER BY w) FROM b WHERE b.k = a.k)",
    "SELECT id FROM a WHERE v IN (SELECT count(*) FROM b WHERE w >= v GROUP BY GROUPING SETS ((k), (w)))",
    "SELECT k, sum(v) AS n FROM a GROUP BY k HAVING sum(v) > (SELECT avg(w) FROM b)",
    "SELECT k, (SELECT count(*) FROM b WHERE b.k = a.k AND w < max(a.v)) AS n FROM a GROUP BY k",
    "SELECT k FROM a GROUP BY k HAVING count(*) IN (SELECT w FROM b WHERE b.k = a.k) OR min(v) = 0",
    "SELECT k, sum((SELECT count(*) FROM b WHERE w = v)), count(*) FILTER (v IN (SELECT v FROM c)) FROM a GROUP BY k",
    "SELECT (SELECT max(w) FROM b WHERE b.k = a.k) AS w, count(*) AS n FROM a GROUP BY 1",
    "SELECT k, count(*) + (SELECT count(*) FROM b WHERE b.k = a.k) AS n FROM a GROUP BY ROLLUP (k)",
    "SELECT id FROM a ORDER BY (SELECT count(*) FROM b WHERE b.k = a.k), id LIMIT 2",
    "SELECT id FROM a QUALIFY row_number() OVER (PARTITION BY k ORDER BY id) <= 1 AND v IN (SELECT w FROM b)",
    "SELECT DISTINCT EXISTS (FROM b WHERE w = v) AS y FROM a",
    "SELECT v + 1 AS u FROM a WHERE EXISTS (FROM b WHERE w = u)",
    "SELECT w FROM a, b, c WHERE a.k = b.k AND c.v = w AND a.v IN (SELECT n FROM e) AND w >= (SELECT min(v) FROM c)",
    "SELECT a.id, w FROM a LEFT JOIN b USING (k) WHERE w IN (SELECT v FROM c) AND a.v > (SELECT min(n) FROM e)",
    "SELECT a.id, w FROM a JOIN b ON a.k = b.k AND w = (SELECT max(w) FROM b o WHERE o.k = a.k AND o.id <> b.id)",
    "SELECT a.id, w FROM a LEFT JOIN b ON a.k = b.k AND w = (SELECT max(w) FROM b o WHERE o.k = a.k)",
    "SELECT a.id, w FROM a FULL JOIN b ON a.k = b.k AND w IN (SELECT v FROM c) AND v > (SELECT min(m) FROM many)",
    "SELECT a.id, w FROM a LEFT JOIN b ON a.k = b.k AND EXISTS (FROM c WHERE c.v = a.v AND c.id > w)",
    "SELECT a.id FROM a ANTI JOIN b ON a.k = b.k AND v + w IN (SELECT v FROM c)",
]
LATERALS = [
    "SELECT id, n, most FROM a, LATERAL (SELECT count(*) AS n, max(w) AS most FROM b WHERE b.k = a.k) WHERE n < 2",
    "SELECT a.id, t.* FROM a, LATERAL (SELECT id, w FROM b WHERE b.k = a.k ORDER BY w, id LIMIT 2) t(other)",
    "SELECT v, t.* FROM a LEFT JOIN LATERAL (SELECT * FROM b WHERE w > v ORDER BY id LIMIT 1) t ON true",
    "SELECT id, u, one FROM a LEFT JOIN (SELECT coalesce(w, v) AS u, 1 AS one FROM b WHERE b.k = a.k) ON u > 0",
    "SELECT id, n FROM a LEFT JOIN LATERAL (SELECT count(*) AS n FROM b WHERE b.k = a.k) ON true",
    "SELECT id, w, n FROM a, (SELECT w, count(*) + v AS n FROM b WHERE b.k = a.k GROUP BY w)",
    "SELECT * FROM a, LATERAL (SELECT v + 1, k AS j), LATERAL (SELECT x * 2 AS y WHERE v > 0)",
    "SELECT a.id, u, d FROM a, LATERAL (SELECT coalesce(v, 2) AS u) JOIN c ON c.v = u",
    "SELECT a.id, u, d FROM a CROSS JOIN LATERAL (SELECT coalesce(v, 2) AS u) RIGHT JOIN c ON c.v = u",
    "SELECT id, r, u FROM a, range(v) t(r), (VALUES (v), (id)) s(u)",
    "SELECT a.id, n FROM a JOIN b USING (k), LATERAL (SELECT count(*) AS n FROM c WHERE c.v BETWEEN a.v AND w)",
]
MIXED = [
    "SELECT dim.k, m FROM dim, many WHERE dim.k = many.k AND m IN (SELECT v FROM a)",
    "SELECT 1 AS one WHERE EXISTS (FROM a WHERE v = 1)",
    "SELECT m FROM many WHERE m >= (SELECT count(*) FROM e WHERE n > 2)",
    "SELECT id FROM e WHERE EXISTS (FROM e o WHERE (o.k = e.k AND o.n > 1) OR (o.k = e.k AND o.n < e.n))",
    "SELECT k, (SELECT count(*) FROM a WHERE a.k = dim.k) AS n FROM dim",
    "SELECT m FROM many WHERE m NOT IN (SELECT v FROM a WHERE v > 0) AND k IN (SELECT k FROM dim)",
    "SELECT k FROM many GROUP BY k HAVING count(*) >= (SELECT count(*) FROM a WHERE a.k = many.k)",
    "SELECT (SELECT count(*) FROM a) AS n, EXISTS (FROM e) AS y, 1 IN (SELECT w FROM b) AS z",
    "SELECT k, n FROM dim, LATERAL (SELECT n FROM e WHERE e.k >= dim.k)",
    "SELECT id, (SELECT max(m) FROM many WHERE m < v) AS m, v > ALL (SELECT m FROM many WHERE k = a.k) AS y FROM a",
    "SELECT id, (SELECT max(m) + n FROM many) AS m, n IN (SELECT count(*) FROM many WHERE k = e.k) AS y FROM e",
    "SELECT id, m FROM e, LATERAL (SELECT m FROM many WHERE many.k = e.k ORDER BY m DESC LIMIT 1)",
    "SELECT id FROM e WHERE n IN (SELECT v FROM a) AND NOT EXISTS (FROM e o WHERE o.k = e.k AND o.n > e.n)",
    "SELECT id, (SELECT count(*) FROM e o WHERE o.n < e.n) AS n, EXISTS (FROM e o WHERE o.n = e.id) AS y FROM e",
    "SELECT id FROM a WHERE EXISTS (FROM many WHERE many.k = a.k AND m IN (SELECT w FROM b WHERE b.id <> a.id))",
    "SELECT id FROM a WHERE v IN (SELECT w FROM b, dim WHERE b.k = dim.k AND label IS NOT NULL)",
]
QUERIES = [*SCALARS, *MEMBERS, *CLAUSES, *LATERALS, *MIXED]


@pytest.mark.parametrize(
    "seed", [pytest.param(at, marks=[pytest.mark.slow] if at % 12 else []) for at in range(len(QUERIES))]
)
def test_a_subquery_equals_duckdb_after_every_batch(seed, tmp_path):
    check_sql(QUERIES[seed], seed, tmp_path, batches=4, restarts=0.15, master="local")


@pytest.mark.parametrize(
    ("query", "updates"),
    oracle.slow_after(
        2,
        [
            ("SELECT id, EXISTS (FROM b WHERE k = a.k AND t BETWEEN a.t AND a.t + INTERVAL 3 SECOND) FROM a", False),
            (
                """WITH n AS (SELECT k, window_start, count(*) AS n FROM tumble(a, t, '5s') GROUP BY ALL)
                FROM n WHERE n >= (SELECT max(n) FROM n o WHERE o.window_start = n.window_start)""",
                False,
            ),
            (
                """SELECT id, (SELECT count(*) FROM tumble(b, t, '5s') o WHERE o.window_start = w.window_start)
                FROM tumble(a, t, '5s') w""",
                False,
            ),
            ("SELECT a.id, w FROM a, LATERAL (SELECT w FROM b WHERE t BETWEEN a.t AND a.t + INTERVAL 2 SECOND)", False),
            ("SELECT id, v > ALL (SELECT m FROM many), v = ANY (tags), (SELECT s.f + 1) FROM a", False),
            ("SELECT id, (SELECT count(*) FROM b WHERE t BETWEEN a.t AND a.t + INTERVAL 3 SECOND) FROM a", True),
            (
                "SELECT id, (SELECT count(*) FROM a WHERE s.f = 1) FROM (SELECT id, k, 2 AS f FROM b) s",
                True,
            ),
            ("SELECT id, (SELECT count(*) FROM a o WHERE o.s = a.s AND o.t < a.t) FROM a", True),
            ("SELECT id, (SELECT count(*) FROM many WHERE m < second(window_end)) FROM tumble(a, t, '5s')", True),
            (
                """SELECT window_start, count(*) FROM hop(a, t, '4s', '2s')
                WHERE v = 0 OR v > ANY (SELECT m FROM many) GROUP BY ALL""",
                False,
            ),
        ],
    ),
)
def test_a_subquery_that_is_bounded_in_time_or_reads_tables_appends(query, updates, tmp_path):
    compare(query, inputs(3), 3, tmp_path, updates=updates)


def plan_of(query):
    with oracle.context() as ssc:
        plan = ssc.sql(query, **streams(ssc, logs(0, 1)), **STATIC)._plan
    return inputs_first([plan], lambda node: node.inputs)


@pytest.mark.parametrize(
    ("query", "steps"),
    [
        ("SELECT id FROM a WHERE v > (SELECT avg(v) FROM a)", "aggregate semi"),
        ("SELECT k FROM a GROUP BY k HAVING sum(v) > 2 * (SELECT sum(w) FROM b)", "aggregate aggregate semi"),
        ("SELECT (SELECT max(w) FROM b WHERE b.k = a.k) FROM a", "aggregate left"),
        ("FROM a WHERE (SELECT count(*) FROM b WHERE k = a.k) BETWEEN 0 AND 1", "aggregate filter anti filter anti"),
        (
            "FROM a WHERE v < (SELECT sum(w) FROM b WHERE k = a.k AND w = 1 OR k = a.k AND w = 2)",
            "filter aggregate semi",
        ),
        ("FROM a WHERE EXISTS (FROM b, c WHERE b.k = a.k AND w = c.v AND d > 1)", "filter inner semi"),
        ("SELECT w FROM a, b WHERE a.k = b.k AND a.v IN (SELECT v FROM c)", "semi inner"),
    ],
)
def test_a_common_subquery_takes_no_more_steps_than_its_join_would(query, steps):
    kinds = (nodes.Join, nodes.Aggregate, nodes.Filter)
    found = [node for node in plan_of(query) if isinstance(node, kinds)]
    assert [node.spec.how if isinstance(node, nodes.Join) else type(node).__name__.lower() for node in found] == (
        steps.split()
    )


def test_a_join_saves_only_the_columns_in_use():
    query = "SELECT id FROM a WHERE NOT EXISTS (SELECT * FROM b WHERE b.k = a.k AND w > 0)"
    [join] = [node for node in plan_of(query) if isinstance(node, nodes.Join)]
    assert [side.schema.names for side in join.inputs] == [["id", "k"], ["k"]]


def test_a_moving_average_retracts_only_the_rows_that_it_passes():
    with oracle.context() as ssc:
        rows = ssc.tableStream([pa.table({"v": [0, 1, 6, 9, 9]}), pa.table({"v": [17]})])
        log = ssc.sql("SELECT v FROM s WHERE v > (SELECT avg(v) FROM s)", s=rows).changes().toMemory()
        ssc.processAllAvailable()
    found = [(row["v"], row["_deleted"]) for row in log.toArrow().to_pylist() if row["_batch"] == 1]
    assert sorted(found) == [(6, True), (17, False)]


@pytest.mark.parametrize("text", ["SELECT k, ({}) AS w FROM s", "SELECT k, k AS w FROM s WHERE k = ({})"])
def test_more_than_one_row_is_an_error_once_an_outer_row_seeks_it(text):
    def run(ssc, inner):
        outer = ssc.tableStream([pa.table({"k": [1]}), pa.table({"k": [2]})])
        rows = ssc.tableStream([pa.table({"k": [1, 2, 2], "w": [1, 2, 3]})])
        view = ssc.sql(text.format(inner), s=outer, o=rows).toMemory()
        ssc.step()
        assert view.toArrow().to_pylist() == [{"k": 1, "w": 1}]
        ssc.step()
        return sorted(view.toArrow()["w"].to_pylist())

    with oracle.context() as ssc, raises("BATCH_FAILED", "More than one row"):
        run(ssc, "SELECT w FROM o WHERE o.k = s.k")
    with oracle.context() as ssc:
        assert run(ssc, "SELECT w FROM o WHERE o.k = s.k ORDER BY w LIMIT 1") == [1, 2]


def test_what_in_seeks_is_worked_out_once_for_each_row():
    numbers = itertools.count()
    with oracle.context(master="local") as ssc:
        ssc.registerFunction("draw", lambda _: next(numbers), "bigint")
        rows, known = ssc.tableStream([pa.table({"id": [7]})]), ssc.tableStream([pa.table({"n": [0]})])
        view = ssc.sql("SELECT id, draw(id) IN (SELECT n FROM known) AS y FROM s", s=rows, known=known).toMemory()
        ssc.step()
    assert view.toArrow().to_pylist() == [{"id": 7, "y": True}]


def test_a_table_that_is_loaded_again_is_read_as_each_row_arrives():
    snapshots = iter([pa.table({"k": [1], "n": [1]}), pa.table({"k": [2], "n": [1]})])
    with oracle.context() as ssc:
        known = ssc.table(lambda: next(snapshots), refresh=0, schema="k bigint, n bigint")
        rows = ssc.tableStream([pa.table({"id": [at], "k": [1]}) for at in range(2)])
        text = "SELECT id, EXISTS (FROM known WHERE known.k = s.k AND n > 0) AS y FROM s"
        view = ssc.sql(text, s=rows, known=known).toMemory()
        with raises("UNSUPPORTED_QUERY", "EXISTS with a plain"):
            ssc.sql("SELECT (SELECT max(n) FROM known WHERE known.k < s.k) FROM s", s=rows, known=known)
        ssc.step(), ssc.step()
    assert view.toArrow().to_pylist() == [{"id": 0, "y": True}, {"id": 1, "y": False}]


@pytest.mark.parametrize(
    ("query", "cause", "remedied"),
    [
        (
            "SELECT id FROM a WHERE v IN (SELECT count(*) FROM b WHERE b.k = a.k GROUP BY ROLLUP (w))",
            "UNION ALL",
            """SELECT id FROM a WHERE v IN (
                SELECT count(*) FROM b WHERE b.k = a.k GROUP BY w UNION ALL SELECT count(*) FROM b WHERE b.k = a.k)""",
        ),
        (
            "SELECT v, w FROM a RIGHT JOIN b ON v + w IN (SELECT v FROM c)",
            "Use a left join",
            "SELECT v, w FROM b LEFT JOIN a ON v + w IN (SELECT v FROM c)",
        ),
        (
            "SELECT id, year(now()) AS y FROM e WHERE EXISTS (FROM b WHERE w < y)",
            "Select it in a CTE",
            "WITH q AS (SELECT id, year(now()) AS y FROM e) SELECT id FROM q WHERE EXISTS (FROM b WHERE w < y)",
        ),
    ],
)
@pytest.mark.slow
def test_a_refused_subquery_has_a_remedy_that_works(query, cause, remedied, tmp_path):
    with raises("UNSUPPORTED_QUERY", cause):
        plan_of(query)
    check_sql(remedied, 1, tmp_path, batches=3, restarts=0)


@pytest.mark.slow
def test_the_aggregates_that_are_not_null_of_no_rows_are_known():
    db, found = duckdb.connect(), {}
    for (name,) in db.sql(
        "SELECT DISTINCT function_name FROM duckdb_functions() WHERE function_type = 'aggregate'"
    ).fetchall():
        for arguments in ("", "x", "x > 0", "x, x", "x, 0.5", "x::text"):
            try:
                [(found[name],)] = db.sql(f"SELECT {name}({arguments}) FROM range(0) t(x)").fetchall()
                break
            except duckdb.Error:
                continue
    assert {name: value for name, value in found.items() if value is not None} == dict.fromkeys(ZERO_IF_EMPTY, 0)
