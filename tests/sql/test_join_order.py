"""Joins that are put in order, against DuckDB after every batch, and what their plans save."""

import pytest

from dstream.core.ordering import inputs_first
from dstream.planner import nodes
from tests import oracle
from tests.changes.harness import STATIC, check_sql, logs, streams
from tests.sql.comparing import places

QUERIES = [
    "FROM (FROM b, c, a WHERE a.k = b.k AND a.v = c.v)",
    "SELECT a.id, b.id AS other FROM a, b WHERE (a.k = b.k AND v = 1 AND w > 0) OR (b.k = a.k AND v > 1 AND w < 3)",
    "SELECT a.id, w FROM a, b WHERE a.k = b.k OR (a.k = b.k AND v = w)",
    "SELECT a.id, w FROM a, b WHERE (v = 1 AND w = 2) OR v = 3",
    "SELECT a.id, w, n FROM a, b, e WHERE a.k = e.k AND e.k = b.k AND e.k IN ('p', 'q')",
    "SELECT a.id, n FROM a, e WHERE a.id = n AND n = v AND n < 3",
    "SELECT a.id, w, d FROM a, c, b WHERE a.v + c.v = w AND a.v <= c.v",
    "SELECT a.id, w, d, n FROM a, b, c, e WHERE a.v = c.v AND b.k = e.k AND 1 = 1",
    "SELECT label, m, w FROM dim, many, c, b WHERE dim.k = b.k AND m = c.v AND w = m AND label > 'A'",
    "SELECT * FROM (SELECT count(*) AS n FROM a), (SELECT max(w) AS most FROM b), (SELECT min(n) AS low FROM e)",
    "SELECT a.id, w, d FROM a LEFT JOIN b ON a.k = b.k AND w > 0 AND v > 0, c WHERE c.v = a.v AND x > 0",
    "SELECT a.id, w FROM a LEFT JOIN b ON a.k = b.k WHERE w IS NULL OR (w > 1 AND v = 1)",
    "SELECT a.id, w FROM a LEFT JOIN b ON a.k = b.k WHERE coalesce(w, 1) = 1",
    "SELECT a.id, w FROM a LEFT JOIN b ON a.k = b.k WHERE w > 1 OR v = 1",
    "SELECT a.id, w FROM a LEFT JOIN b ON a.k = b.k WHERE v IN (w, 1)",
    "SELECT a.id, w FROM a RIGHT JOIN b ON a.k = b.k AND v > 0 AND w > 0 WHERE w < 3 AND v IS DISTINCT FROM 2",
    "SELECT k, v, w FROM a FULL JOIN b USING (k) WHERE v > 0",
    "SELECT k, v, w FROM a FULL JOIN b USING (k) WHERE k > 'p'",
    "SELECT a.id, w, d FROM a LEFT JOIN b ON a.k = b.k JOIN c ON c.v = w",
    "SELECT a.id, w, d FROM a LEFT JOIN (b JOIN c ON c.v = w) ON a.k = b.k AND d > 1.5 AND false IS NOT NULL",
    "SELECT a.id, d FROM a ANTI JOIN b ON a.k = b.k AND v > 0 AND w > 0, c WHERE c.v = a.v",
    "FROM (FROM a NATURAL JOIN c JOIN e USING (k))",
    "SELECT a.id, tag, d FROM a, b, unnest(tags) u(tag), c WHERE a.k = b.k AND c.v = tag AND x > 0",
    "SELECT k_1, count(*) AS n FROM (SELECT * FROM (FROM a, b WHERE v = w)) GROUP BY ALL",
    "SELECT count(*) AS n FROM (SELECT b.*, c.* FROM b, c WHERE v = w)",
    "WITH j AS (SELECT a.k, x, v + 1 AS y, y + w AS z FROM a, b WHERE v = w) SELECT z FROM j UNION ALL SELECT x FROM j",
    "WITH j(p, q) AS (FROM (FROM a, b WHERE v = w)) SELECT q FROM j",
    "SELECT v FROM (SELECT DISTINCT * FROM (SELECT v, b.k FROM a, b WHERE v = w))",
    "SELECT x.n, y.id FROM e x, e y WHERE x.n < y.n",
    "SELECT x.n, y.n AS other FROM e x, e y, e z WHERE x.k = z.k AND y.n = z.id",
]


@pytest.mark.parametrize("at", places(QUERIES, quick=(0, 1, 10, 23)))
def test_ordered_joins_equal_duckdb(at, tmp_path):
    check_sql(QUERIES[at], at, tmp_path, restarts=0.1)


@pytest.fixture(scope="module")
def joins():
    """The joins of a query, first to last."""
    with oracle.context() as ssc:
        tables = {**streams(ssc, logs(0, 1)), **STATIC, "live": ssc.table(lambda: STATIC["dim"], "1h")}

        def planned(text):
            plan = inputs_first([ssc.sql(text, **tables)._plan], lambda node: node.inputs)
            return [node for node in plan if isinstance(node, nodes.Join)]

        yield planned


def keys(joins):
    return [sorted(zip(*join.spec.on, strict=True)) for join in joins]


def filters(side):
    return [node.condition.text for node in inputs_first([side], lambda n: n.inputs) if isinstance(node, nodes.Filter)]


def test_each_join_has_an_equality(joins):
    assert keys(joins("FROM b, c, a WHERE a.k = b.k AND a.v = c.v")) == [[("k", "k")], [("v", "v")]]
    assert keys(joins("SELECT 1 FROM e x, e y, e z WHERE x.k = z.k AND y.n = z.n")) == [
        [("k", "k")],
        [("n_right", "n")],
    ]


def test_a_join_by_a_unique_key_comes_before_one_of_many_with_many(joins):
    assert keys(joins("SELECT 1 FROM a, b, c WHERE a.k = b.k AND a.v = c.id")) == [[("v", "id")], [("k", "k")]]


def test_tables_are_joined_with_a_stream_that_upserts_and_not_with_each_other(joins):
    found = joins("SELECT label FROM dim, many, a WHERE dim.k = a.k AND m = v")
    assert keys(found) == [[("k", "k")], [("v", "m")]]


def test_a_table_that_is_loaded_again_is_joined_while_the_stream_appends(joins):
    first, _ = joins("SELECT label FROM live, a, e WHERE a.id = n AND live.k = e.k")
    assert isinstance(first.right, nodes.Lookup)


def test_an_or_gives_a_key_and_a_filter_for_each_side(joins):
    [join] = joins("SELECT 1 FROM a, b WHERE (a.k = b.k AND v = 1 AND w = 2) OR (b.k = a.k AND v = 3 AND w = 0)")
    assert keys([join]) == [[("k", "k")]]
    assert [*map(filters, join.inputs)] == [["((v = 1) OR (v = 3))"], ["((w = 2) OR (w = 0))"]]


def test_conditions_pass_through_equalities_and_outer_joins(joins):
    [join] = joins("SELECT 1 FROM a, b WHERE a.k = b.k AND b.k = 'p'")
    assert [*map(filters, join.inputs)] == [["(k = 'p')"]] * 2
    [join] = joins("SELECT 1 FROM a LEFT JOIN b USING (k) WHERE v > 1 AND w IS NULL")
    assert [*map(filters, join.inputs)] == [["(v > 1)"], []]


@pytest.mark.parametrize(
    "text",
    [
        "SELECT x FROM (FROM (FROM a JOIN b USING (id)))",
        "WITH j AS (SELECT x, v, w + 1 AS y FROM a JOIN b USING (id)) SELECT sum(x) FROM j",
    ],
)
def test_a_join_saves_only_what_its_readers_use(joins, text):
    [join] = joins(text)
    assert [side.schema.names for side in join.inputs] == [["id", "x"], ["id"]]


def test_joins_of_appending_streams_that_run_as_written_are_left_so(joins):
    [join] = joins("SELECT n FROM (FROM e x JOIN e y ON x.k = y.k AND y.k = 'p')")
    assert [side.schema.names for side in join.inputs] == [["id", "k", "n"]] * 2
    assert not filters(join.left)


def test_explain_marks_a_cross_join(capsys):
    for text, is_cross in (("FROM a, b", True), ("FROM e x, e y", True), ("FROM a, b WHERE v = w", False)):
        with oracle.context() as ssc:
            ssc.sql(text, **streams(ssc, logs(0, 1))).toMemory()
            assert ("cross join" in (ssc.explain() or capsys.readouterr().out)) == is_cross
