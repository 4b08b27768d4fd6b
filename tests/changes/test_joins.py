"""Joins with no bound in time, against one-shot SQL after every batch."""

import itertools

import pytest

from tests.changes.harness import check, check_sql
from tests.oracle import slow_after

HOWS = ["full", "anti", "inner", "left", "right", "semi"]
SIDES = [("a", "b"), ("e", "b"), ("a", "e"), ("e", "e"), ("many", "b"), ("a", "many")]
CONDITIONS = ["l.k = r.k AND l.{0} <= r.{1}", "l.k = r.k", "l.k IS NOT DISTINCT FROM r.k", "l.{0} < r.{1}"]
VALUES = {"a": "v", "b": "w", "e": "n", "many": "m"}


@pytest.mark.parametrize(("left", "right", "how"), slow_after(2, [(*sides, how) for sides in SIDES for how in HOWS]))
def test_a_join_equals_one_shot_sql(tmp_path, left, right, how):
    seed = SIDES.index((left, right)) + HOWS.index(how)
    ours, theirs = VALUES[left], VALUES[right]
    shown = f"l.{ours} AS x" + ("" if how in ("semi", "anti") else f", r.{theirs} AS y")
    for condition in CONDITIONS[seed % 2 :: 2]:
        query = f"SELECT {shown} FROM {left} l {how} JOIN {right} r ON {condition.format(ours, theirs)}"
        check_sql(query, seed, tmp_path, table={left, right} != {"e"})


@pytest.mark.parametrize(("how", "on"), slow_after(1, itertools.product(HOWS, ["k", "id"])))
def test_the_method_joins_changing_streams(tmp_path, how, on):
    other = "id" if on == "k" else "k"
    shown = "a.*" if how in ("semi", "anti") else f"a.* REPLACE ({on} AS {on}), b.{other} AS {other}_right, w"
    check(
        lambda ssc, a, b, **_: a.select("id", "k", "v").join(b.select("id", "k", "w"), on, how),
        f"SELECT {shown} FROM (SELECT id, k, v FROM a) a {how} JOIN b USING ({on})",
        HOWS.index(how),
        tmp_path,
        table=True,
    )


QUERIES = [
    "SELECT a.k, count(*) AS n, max(w) AS w FROM a JOIN b USING (k) LEFT JOIN c ON c.v = b.w GROUP BY a.k",
    "SELECT k, unnest(tags) AS tag FROM b",
    "SELECT k, v FROM a UNION ALL SELECT k, n FROM e",
    "SELECT k, count(*) AS n FROM (SELECT k FROM a UNION ALL SELECT k FROM e) GROUP BY k",
    "SELECT k, v FROM a UNION SELECT k, n FROM e",
    "SELECT x.id, y.id AS other FROM a x JOIN a y ON x.v = y.id",
    "SELECT x.k, x.n, y.n AS m FROM (SELECT k, count(*) n FROM a GROUP BY k) x "
    "FULL JOIN (SELECT k, count(*) n FROM e GROUP BY k) y USING (k)",
    "SELECT v, w FROM a JOIN b USING (k) ORDER BY v DESC, w LIMIT 3",
    "SELECT DISTINCT v, w FROM a LEFT JOIN b USING (k)",
    "SELECT v, n FROM a, (SELECT count(*) AS n FROM b)",
    "SELECT id, tags FROM b WHERE EXISTS (FROM a WHERE a.k = b.k AND a.v <> b.w)",
    "SELECT v, tags FROM a JOIN b USING (k) JOIN dim USING (k) WHERE label IS NULL",
]


@pytest.mark.parametrize("query", slow_after(3, QUERIES))
def test_steps_follow_one_another(tmp_path, query):
    check_sql(query, QUERIES.index(query), tmp_path, table="tags" not in query and "FROM e" not in query)
