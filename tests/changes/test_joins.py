"""Joins with no bound in time, against one-shot SQL after every batch."""

import itertools
from collections import Counter

import pytest

from dstream.operators.join import regular
from tests import oracle
from tests.changes.harness import check, check_sql, current, logs, streams
from tests.errors import raises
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


def test_a_join_keeps_the_key_of_the_side_whose_rows_have_one_partner():
    with oracle.context() as ssc:
        a, b, _, e = streams(ssc, logs(0, 1)).values()
        by_k = b.groupBy("k").agg("count(*) AS n")
        for joined, key in [
            (a.join(by_k, "k", "left"), ("id",)),
            (by_k.join(a, "k"), ("id",)),
            (a.join(b, "k"), ("id", "id_right")),
            (a.join(e, "k", "anti"), ("id",)),
            (e.join(by_k, "k"), None),
            (a.join(b, "id", "full"), None),
        ]:
            assert joined._plan.properties.unique_key == key


def test_changes_of_rows_with_no_key_are_what_the_batch_left_different(tmp_path):
    made, standing = logs(5, 6), Counter()
    with oracle.context(tmp_path, partitions=3) as ssc:
        a, b, *_ = streams(ssc, made).values()
        log = a.join(b, "k", "left").select("v", "w").changes().toMemory()
        for batch in range(6):
            ssc.step()
            tables = {name: current(name, made[name][: batch + 1]) for name in "ab"}
            rows = oracle.sql("SELECT v, w FROM a LEFT JOIN b USING (k)", **tables).to_pylist()
            wanted = Counter((row["v"], row["w"]) for row in rows)
            given = [row for row in log.toArrow().to_pylist() if row["_batch"] == batch]
            for deleted, differing in ((True, standing - wanted), (False, wanted - standing)):
                assert Counter((row["v"], row["w"]) for row in given if row["_deleted"] == deleted) == differing
            standing = wanted


def test_matches_are_counted_a_few_pairs_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(regular, "_PAIRS_AT_ONCE", 2)
    check_sql("SELECT id FROM a WHERE NOT EXISTS (FROM b WHERE a.v < b.w)", 2, tmp_path)


def test_windows_of_a_join_that_updates_cannot_be_final():
    query = "SELECT window_start, v, count(*) FROM tumble(events, t, '1m') JOIN a {} USING (k) GROUP BY ALL"
    with oracle.context() as ssc:
        a, *_, e = streams(ssc, logs(0, 1)).values()
        events = e.withColumn("t", "to_timestamp(n)").withWatermark("t", 0)
        with raises("INVALID_WINDOW", "PROCTIME"):
            ssc.sql(query.format(""), events=events, a=a, emit="final")
        followed = ssc.sql(query.format("FOR SYSTEM_TIME AS OF PROCTIME()"), events=events, a=a, emit="final")
        assert repr(followed).startswith("<appending")


@pytest.mark.slow
def test_changing_tables_on_threads_and_on_a_cluster(tmp_path, master):
    query = """SELECT m, sum(x) AS x, rank() OVER (ORDER BY count(*)) AS place
        FROM many LEFT JOIN a USING (k) WHERE v NOT IN (SELECT w FROM b WHERE b.id = a.id) GROUP BY m
        UNION ALL SELECT n, NULL, NULL FROM e"""
    check_sql(query, 4, tmp_path, master=master)
