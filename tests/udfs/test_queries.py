"""Python functions in each place that takes SQL, against DuckDB with the same functions."""

import re
from datetime import datetime

import pyarrow as pa
import pytest

from dstream import session, sliding, tumbling
from dstream.testing import rows
from tests import oracle
from tests.changes import harness
from tests.sql import comparing
from tests.udfs.functions import register

CHANGING = [
    "SELECT a.id, w FROM a FULL JOIN b ON a.k = b.k AND near(v, w)",
    "SELECT shout(k) AS k, twice(sum(plus(v))::bigint) AS s FROM a WHERE v <> 0 AND share(v) > 2 GROUP BY shout(k)",
    "SELECT id, CASE WHEN v <> 0 THEN share(v) END AS s, unnest(upto(v)) AS u FROM a",
    "SELECT share(v) AS s FROM (SELECT * FROM a WHERE v <> 0) WHERE s > 2",
    "SELECT k, median(twice(v)) AS m, count(DISTINCT plus(n)) AS d FROM a JOIN e USING (k) GROUP BY k",
    "SELECT k, twice(sum(n)::bigint) AS s, max(share(n)) FILTER (n = 7) AS m FROM e WHERE n > 0 GROUP BY k",
    "SELECT id, v FROM a ORDER BY twice(v) DESC NULLS LAST, id LIMIT 2",
    "SELECT a.id, w FROM a JOIN b ON twice(v) = plus(w)",
    "SELECT a.id, w FROM a JOIN b ON a.k = b.k AND v <> w AND near(v, w)",
    *(f"SELECT v, w FROM a {how} JOIN b ON a.k = b.k AND near(v, w)" for how in ("LEFT", "RIGHT")),
    *(f"SELECT k, v FROM a {how} JOIN b ON a.k = b.k AND near(v, w)" for how in ("SEMI", "ANTI")),
    *(f"SELECT v, m FROM a {how} JOIN many ON a.k = many.k AND near(v, m)" for how in ("", "LEFT", "FULL")),
    *(f"SELECT n, m FROM e {how} JOIN many ON e.k = many.k AND near(n, m)" for how in ("LEFT", "RIGHT")),
    "SELECT e.n, f.n AS o FROM e LEFT JOIN e f ON e.k = f.k AND near(e.n, f.n + 2)",
    "SELECT id, s FROM a JOIN (SELECT k, shout(label) AS s FROM dim) USING (k) WHERE v IN (SELECT twice(m) FROM many)",
    "SELECT twice(v) AS t FROM (SELECT v FROM a UNION ALL SELECT n FROM e)",
    "SELECT id FROM a ORDER BY twice(v), id",
    "SELECT id, r FROM a JOIN (SELECT k, rank() OVER (PARTITION BY shout(k) ORDER BY m) AS r FROM many) USING (k)",
    "SELECT id, try(share(v)) AS s FROM a",
    "SELECT id FROM a WHERE EXISTS (SELECT 1 FROM b WHERE b.k = a.k AND near(v, w))",
    "SELECT shout(k) AS k, twice(v) AS t, count(*) AS n FROM a GROUP BY ROLLUP (1, 2)",
    "SELECT id, sum(twice(v)) OVER (PARTITION BY shout(k) ORDER BY plus(id))::bigint AS s FROM a",
    "SELECT id, twice((SELECT max(plus(w)) FROM b WHERE shout(b.k) = shout(a.k))) AS m FROM a",
    "SELECT id, list_transform(tags, lambda t: twice(t) + w)::varchar AS l FROM b",
]

METHODS = [
    (
        lambda a, **_: a.groupBy("shout(k) AS k").agg("twice(max(plus(v))) AS m", "count(*) AS n", "m + n AS o"),
        "SELECT shout(k) AS k, 2 * max(v + 1) AS m, count(*) AS n, m + n AS o FROM a GROUP BY 1",
    ),
    (
        lambda e, **_: e.groupBy("twice(n)").agg("twice(n) + median(plus(n)) AS m", "plus(sum(n)) AS s"),
        "SELECT twice(n), twice(n) + median(plus(n)) AS m, plus(sum(n)::bigint) AS s FROM e GROUP BY 1",
    ),
    (
        lambda e, **_: e.groupBy().agg("sum(share(n)) FILTER (n <> 0) AS s"),
        "SELECT sum(CASE WHEN n <> 0 THEN share(n) END)::bigint AS s FROM e",
    ),
    (
        lambda a, **_: a.top(1, by="twice(v), id", per="shout(k)").select("id"),
        "SELECT id FROM a QUALIFY row_number() OVER (PARTITION BY k ORDER BY v DESC NULLS LAST, id DESC) = 1",
    ),
    (
        lambda e, **_: e.where("n >= 0").upsertBy("k", orderBy="twice(n)", deleteWhen="plus(n) = 4").select("k", "n"),
        "SELECT k, max(n) AS n FROM e GROUP BY k HAVING max(n) < 3",
    ),
    (
        lambda a, **_: a.where("v <> 0").withColumn("s", "share(v)").select("id", "s", "s.twice() AS t"),
        "SELECT id, 6 // v AS s, 2 * s AS t FROM a WHERE v <> 0",
    ),
]

APPENDING = [
    "SELECT id, twice(v), shout(k) AS loud FROM a WHERE v <> 0 AND share(v) > 0",
    "SELECT window_start, shout(k) AS k, sum(plus(v)) AS s FROM tumble(a, t, INTERVAL 5 SECOND) GROUP BY ALL",
    "SELECT a.id, w FROM a LEFT JOIN b ON b.t BETWEEN a.t AND a.t + INTERVAL 3 SECOND AND near(v, w)",
    "SELECT id, sum(twice(v)) OVER (PARTITION BY window_start, shout(k) ORDER BY plus(id)) AS s "
    "FROM tumble(a, t, INTERVAL 5 SECOND)",
]


@pytest.mark.parametrize("query", oracle.slow_after(2, CHANGING))
def test_sql_over_changing_tables(query, tmp_path):
    def build(ssc, **tables):
        return register(ssc).sql(query, **{name: tables[name] for name in re.findall(r"\w+", query) if name in tables})

    harness.check(build, query, CHANGING.index(query), tmp_path, batches=4, table=True)


@pytest.mark.parametrize(("build", "query"), oracle.slow_after(1, METHODS))
def test_methods_over_changing_tables(build, query, tmp_path):
    harness.check(lambda ssc, **tables: register(ssc) and build(**tables), query, 5, tmp_path, batches=4)


@pytest.mark.parametrize("query", oracle.slow_after(1, APPENDING))
def test_sql_in_event_time(query, tmp_path):
    def build(ssc, **streams):
        return register(ssc).sql(query, **{name: own.withWatermark("t", "3s") for name, own in streams.items()})

    tables = {name: comparing.inputs(1)[name] for name in ("a", "b")}
    oracle.run(build, 1, tmp_path, batches=3, **tables).check(f"{comparing.MACROS} {query}")


def test_results_of_windows_are_forgotten_as_they_close(tmp_path):
    def build(ssc, a):
        register(ssc)
        windows = a.withWatermark("t", "3s").groupBy(window=tumbling("5s"))
        return windows.agg("twice(count(*)) AS n", emit="updates").select("window_start", "n")

    result = oracle.run(build, 2, tmp_path, batches=4, a=comparing.inputs(2)["a"])
    result.check("SELECT time_bucket(INTERVAL 5 SECOND, t) AS window_start, 2 * count(*) AS n FROM a GROUP BY 1")
    assert result.checkpoint.state("results").empty


@pytest.mark.slow
@pytest.mark.parametrize("window", [session("2s"), sliding("4s", "2s")])
def test_windows_that_late_rows_correct(window, tmp_path):
    def build(ssc, a):
        register(ssc)
        groups = a.withWatermark("t", "1s", allowedLateness="2s").groupBy("k", window=window)
        return [groups.agg(f"{double} AS n", emit="updates") for double in ("twice(count(*))", "2 * count(*)")]

    oracle.assert_same(*oracle.run(build, 2, tmp_path, a=comparing.inputs(2)["a"]).outputs)


def test_a_versioned_table_and_over():
    def days(ssc, *numbers, **columns):
        times = [datetime(2024, 5, day) for day in numbers]
        return ssc.tableStream([pa.table({"id": [1, 1], "t": times, **columns})]).withWatermark("t", "0s")

    with oracle.context() as ssc:
        log = days(register(ssc), 1, 3, price=[5, 0])
        prices = log.upsertBy("id", orderBy="t", deleteWhen="twice(price) = 0").withColumn("price", "plus(price)")
        joined = days(ssc, 2, 4).asofJoin(prices, "id")
        result = joined.select("twice(lag(plus(price)) OVER (PARTITION BY twice(id) ORDER BY t)) AS x", "price")
        assert rows(result) == [{"x": None, "price": 6}, {"x": 14, "price": None}]


def _doubled(frame):
    return frame.assign(v=frame["v"] * 2).sort_values("v")


def _repeated(table):
    return table.take(pa.array([at for at, n in enumerate(table["v"].to_pylist()) for _ in range(n or 0)], pa.int64()))


MAPS = [
    (lambda a: a.mapPandas(_doubled, "k varchar, v bigint"), "SELECT k, 2 * v AS v FROM a"),
    (lambda a: a.mapArrow(_repeated, "id bigint, v bigint"), "SELECT id, v FROM a, range(v)"),
    (lambda a: a.mapArrow(lambda table: table.sort_by("v"), "id bigint, v bigint"), "SELECT id, v FROM a"),
    (lambda a: a.mapPandas(lambda f: _doubled(f).reset_index(drop=True), "v bigint"), "SELECT 2 * v AS v FROM a"),
    (lambda a: a.mapPandas(lambda f: f[f["v"] > 1]).select("k", "v"), "SELECT k, v FROM a WHERE v > 1"),
    (lambda a: a.mapPandas(_doubled, "id bigint, v bigint", preservesKey=True), "SELECT id, 2 * v AS v FROM a"),
    (
        lambda a: a.mapPandas(lambda f: f.assign(v=[6 // int(v) for v in f["v"]]), "v bigint", onError="reject-all"),
        "SELECT 6 // v AS v FROM a WHERE v <> 0",
    ),
]


@pytest.mark.parametrize(("build", "query"), oracle.slow_after(2, MAPS))
def test_maps_of_changing_tables(build, query, tmp_path):
    harness.check(lambda ssc, a, **_: build(a), query, 1, tmp_path, batches=4, table=True)
