"""The methods and SQL build the same plan nodes, so they take, and refuse, the same things."""

import dataclasses
import gc
import random
import weakref
from datetime import datetime, timedelta

import pyarrow as pa
import pytest

from dstream import session, tumbling
from dstream.core.columns import DELETED, TIME, visible
from dstream.core.ordering import inputs_first
from dstream.planner import nodes
from dstream.planner.lower import lower
from tests import oracle
from tests.errors import raises

DIM = pa.table({"k": ["a", "b", "z"], "region": ["north", "south", "west"]})
U = "(SELECT k, g, count(*) AS n, sum(v) AS total FROM s GROUP BY k, g)"
W = "(SELECT k, g, count(*) AS n, sum(v) AS total FROM r GROUP BY k, g)"


def table(seed, rows=40):
    rng = random.Random(seed)
    columns = {"k": ["a", "b", "c", None], "g": [1, 2, 3], "v": [-2, 1, 5, None]}
    times = [datetime(2024, 5, 1) + timedelta(seconds=at) for at in range(rows)]
    return pa.table({name: [rng.choice(values) for _ in times] for name, values in columns.items()} | {"t": times})


def totals(stream):
    return stream.groupBy("k", "g").agg("count(*) AS n", "sum(v) AS total")


ACCEPTED = {
    "an aggregate of an aggregate": (
        lambda s, r: totals(s).groupBy("k").agg("sum(n) AS rows_", "avg(total) AS mean"),
        f"SELECT k, sum(n) AS rows_, avg(total) AS mean FROM {U} GROUP BY k",
    ),
    "expressions of aggregates, by a computed key": (
        lambda s, r: totals(s).groupBy("n % 2 AS odd").agg("max(n) - min(n) + n % 2 AS x", "count(*) * 2 AS y"),
        f"SELECT n % 2 AS odd, max(n) - min(n) + n % 2 AS x, count(*) * 2 AS y FROM {U} GROUP BY 1",
    ),
    "a total of what passes a filter": (
        lambda s, r: totals(s).where("n < 4").groupBy().agg("count(*) AS groups, median(n) AS middle"),
        f"SELECT count(*) AS groups, median(n) AS middle FROM {U} WHERE n < 4",
    ),
    "a join of an aggregate with a table": (
        lambda s, r: totals(s).join(DIM, "k", "left").groupBy("region").agg("sum(n) AS n"),
        f"SELECT region, sum(n) AS n FROM {U} LEFT JOIN dim USING (k) GROUP BY region",
    ),
    "an anti join of an aggregate with a table": (
        lambda s, r: totals(s).join(DIM, "k", "anti"),
        f"SELECT * FROM {U} ANTI JOIN dim USING (k)",
    ),
    "a union of aggregates": (
        lambda s, r: totals(s).union(totals(r).select("total", "n::double AS n", "G", "k")),
        f"FROM {U} UNION ALL SELECT k, g, n::double, total FROM {W}",
    ),
    "distinct rows of an aggregate": (
        lambda s, r: totals(s).select("k", "n").dropDuplicates(),
        f"SELECT DISTINCT k, n FROM {U}",
    ),
    "a join with no time bound": (
        lambda s, r: s.select("k", "v").join(r.select("k", "g"), "k", within="forever"),
        "SELECT s.k, s.v, r.g FROM s JOIN r ON s.k = r.k",
    ),
    "a semi join with no time bound": (
        lambda s, r: s.join(r, ["k", "v"], "semi", within="forever"),
        "SELECT * FROM s SEMI JOIN r USING (k, v)",
    ),
    "a union in which one side has a watermark": (
        lambda s, r: s.withWatermark("t", "1h").union(r),
        "FROM s UNION ALL FROM r",
    ),
}


@pytest.mark.parametrize("seed", oracle.slow_after(1, range(3)))
@pytest.mark.parametrize("case", ACCEPTED)
def test_both_give_what_duckdb_gives_through_restarts(case, seed, tmp_path):
    methods, query = ACCEPTED[case]

    def job(ssc, s, r):
        return [methods(s, r), ssc.sql(query, s=s, r=r, dim=DIM)]

    oracle.run(job, seed, tmp_path, s=table(seed), r=table(seed + 100)).check(query, query, dim=DIM)


@pytest.mark.parametrize("case", ACCEPTED)
def test_the_derived_properties_are_those_of_the_steps(case):
    methods, query = ACCEPTED[case]
    with oracle.context() as ssc:
        s, r = (ssc.tableStream([table(0)]) for _ in "sr")
        plans = [methods(s, r)._plan, ssc.sql(query, s=s, r=r, dim=DIM)._plan]
        assert plans[0].properties.updates == plans[1].properties.updates
        for node in inputs_first(plans, lambda node: node.inputs):
            if not isinstance(node, nodes.Values):
                schema, known = lower(node).schema, node.properties
                assert (visible(schema), TIME in schema.names, DELETED in schema.names) == (
                    (known.schema, known.timed, known.updates)
                )


REFUSED = {
    "UPDATING_INPUT_UNSUPPORTED": (
        lambda s, r: totals(s).groupBy(window=session("1m")),
        "WITH u AS (SELECT k, max(t) AS t FROM s GROUP BY k) FROM session(u, t, '1 minute')",
    ),
    "NONDETERMINISTIC_EXPRESSION": (
        lambda s, r: totals(s).groupBy().agg("sum(n * random()) AS x"),
        f"SELECT sum(n * random()) AS x FROM {U}",
    ),
}


@pytest.mark.parametrize("code", REFUSED)
def test_both_refuse_with_one_code(code):
    methods, query = REFUSED[code]
    with oracle.context() as ssc:
        s, r = (ssc.tableStream([table(0)]) for _ in "sr")
        with raises(code):
            methods(s, r)
        with raises(code):
            ssc.sql(query, s=s, r=r)


def test_what_depends_on_arrival_or_on_time_is_refused_on_an_updating_input():
    with oracle.context() as ssc:
        s = ssc.tableStream([table(0)]).withWatermark("t", "1s")
        by_minute = s.groupBy("k", window=tumbling("1m")).agg("count(*) AS n", emit="updates")
        with raises("NONDETERMINISTIC_EXPRESSION", "ORDER BY"):
            totals(s).groupBy("k").agg("first(n)")
        with raises("UPDATING_INPUT_UNSUPPORTED"):
            by_minute.groupBy(window=tumbling("1h"))


def test_an_aggregate_that_is_added_later_is_backfilled(tmp_path):
    frames = [table(1), table(2)]
    with oracle.context(tmp_path) as ssc:
        totals(ssc.tableStream(frames)).toMemory()
        ssc.step()
    with oracle.context(tmp_path, now_ms=oracle.NOW_MS + 1000) as ssc:
        view = totals(ssc.tableStream(frames)).groupBy().agg("sum(n)").toMemory()
        ssc.step()
        assert view.toArrow().to_pylist() == [{"sum(n)": 80}]


def test_explain_shows_the_plan_and_what_each_step_keeps():
    with oracle.context() as ssc:
        s = ssc.tableStream([table(0)]).withWatermark("t", "1s")
        s.groupBy("k", window=tumbling("1m")).agg("count(*) AS n").toFiles("memory://explained")
        ssc.sql("SELECT k, count(*) AS n FROM s GROUP BY k", s=s).toMemory()
        plan, steps, stages = ssc.explain().split("\n\n")
    assert plan.startswith("Logical plan") and stages.startswith("Stages")
    assert plan.count("Watermark: ") == 1 and "[appending; event time t]" in plan and "[updating; key (k)]" in plan
    assert "keeps a summary of each key in open windows]" in steps
    assert "keeps a summary of each key, without bound]" in steps


def test_a_plan_is_frozen_and_goes_with_its_streams():
    with oracle.context() as ssc:
        stream = totals(ssc.tableStream([table(0)])).join(DIM, "k").top(2, "n")
        with pytest.raises(dataclasses.FrozenInstanceError):
            stream._plan.n = 3
        plan = weakref.ref(stream._plan)
        del stream
        gc.collect()
        assert plan() is None
