"""Joins of events with a changing dimension: as of each event's time, and as it stands."""

import random
from datetime import datetime, timedelta

import pyarrow as pa
import pytest

from dstream import Checkpoint, JobError, StateMismatch, tumbling
from dstream.core import launch
from tests import oracle
from tests.changes import harness

START = datetime(2024, 5, 1)
SCHEMAS = {
    "log": pa.schema({"id": "int64", "k": "int32", "t": "timestamp[us]", "seq": "int64", "v": "int64", "gone": "bool"}),
    "e": pa.schema({"id": "int64", "k": "int64", "t": "timestamp[us]", "n": "int64"}),
}
LABELS = pa.table({"v": [0, 1, 3], "label": ["none", "one", "three"]})


def table(name, *rows):
    rows = [(number, key, START + timedelta(seconds=second), *rest) for number, key, second, *rest in rows]
    return pa.Table.from_pylist([dict(zip(SCHEMAS[name].names, row, strict=True)) for row in rows], SCHEMAS[name])


def tables(seed):
    """Times repeat within a key, and some rows are late."""
    rng = random.Random(seed)

    def row(number, *more):
        return number, rng.choice([1, 2, 3] * 3 + [None]), number % 100 // 4 - rng.choice([0, 0, 1, 2, 6]), *more

    log = [row(n, rng.choice([0, 1, None]), rng.randrange(4), rng.random() < 0.25) for n in range(60)]
    return {"log": table("log", *log), "e": table("e", *(row(n, rng.randrange(4)) for n in range(100, 170)))}


def timed(rows):
    return rows.withWatermark("t", "2s")


def versioned(log, order="t"):
    return timed(log).upsertBy("k", orderBy=order, deleteWhen="gone")


def as_of(select, stands="true", order="id DESC", sign=">=", where="true"):
    """Over `e`, and `d`, the log's row as of each event, whose `v` is null unless it `stands`."""
    return f"""
        WITH last AS (FROM log QUALIFY row_number() OVER (PARTITION BY k, t ORDER BY {order}) = 1)
        SELECT {select} FROM (
            SELECT e.*, CASE WHEN NOT gone AND {stands} THEN v END AS v
            FROM e ASOF LEFT JOIN last d ON e.k = d.k AND e.t {sign} d.t) WHERE {where}"""


def in_sql(text):
    return lambda ssc, e, log: ssc.sql(text, e=timed(e), dim=versioned(log))


CHECKED = "k AS key, t, CASE WHEN v = 2 OR gone THEN error('not a version') ELSE v END AS v"
AS_OF = [
    (
        lambda ssc, e, log: (
            timed(e)
            .asofJoin(versioned(log, ["t", "seq"]).where("v <> 2").select(CHECKED), {"k": "key"})
            .select("id", "v")
        ),
        as_of("id, v", "v <> 2", order="seq DESC NULLS LAST, id DESC"),
    ),
    (
        in_sql("SELECT e.id, d.v FROM e JOIN dim FOR SYSTEM_TIME AS OF e.t AS d ON e.k = d.k WHERE d.v > 0"),
        as_of("id, v", where="v > 0"),
    ),
    (lambda ssc, e, log: timed(e).asofJoin(versioned(log), "k").select("id", "v"), as_of("id, v")),
    (
        lambda ssc, e, log: timed(e).asofJoin(versioned(log), "k", "1s").select("id", "v"),
        as_of("id, v", "e.t - d.t <= INTERVAL 1 SECOND"),
    ),
    (
        lambda ssc, e, log: timed(e).asofJoin(versioned(log), {"n": "v", "k": "k"}).select("id", "v"),
        as_of("id, v", "v = n"),
    ),
    (
        lambda ssc, e, log: timed(e).asofJoin(versioned(log).join(LABELS, "v"), "k").select("id", "v"),
        as_of("id, v", "v <> 2"),
    ),
    (in_sql("SELECT e.id, v FROM e ASOF LEFT JOIN dim d ON e.k = d.k AND e.t > d.t"), as_of("id, v", sign=">")),
    (
        in_sql("WITH d AS (SELECT k, t, v FROM dim WHERE v > 1) SELECT id, v FROM e ASOF JOIN d USING (k, t)"),
        as_of("id, v", where="v > 1"),
    ),
    (
        in_sql(
            """SELECT date_trunc('second', e.t) AS t, sum(v) AS v, sum(e.id) AS ids
            FROM e LEFT JOIN dim for system_time as of "e".t USING (k) GROUP BY 1"""
        ),
        as_of("t, sum(v) AS v, sum(id) AS ids") + " GROUP BY t",
    ),
]


@pytest.mark.parametrize(("case", "seed"), oracle.slow_after(2, [(n % len(AS_OF), n) for n in range(2 * len(AS_OF))]))
def test_an_event_gets_the_version_of_its_time(case, seed, tmp_path):
    build, query = AS_OF[case]
    result = oracle.run(build, seed, tmp_path, **tables(seed))
    result.check(query)
    assert len(result.output) > 3


def test_old_versions_and_deleted_keys_leave_the_state(tmp_path):
    logs = [
        table("log", (0, 1, 0, 0, 1, False), (1, 2, 0, 0, 1, False)),
        table("log", (2, 1, 10, 0, 2, False), (3, 2, 10, 0, 0, True)),
        table("log", (4, 3, 30, 0, 3, False)),
    ]
    events = [table("e", (n, 2, second, 0)) for n, second in enumerate([5, 15, 30])]
    with oracle.context(tmp_path) as ssc:
        joined = timed(ssc.tableStream(events)).asofJoin(versioned(ssc.tableStream(logs)), "k").named("asof")
        view = joined.select("id", "v").toMemory()
        ssc.processAllAvailable()
        assert view.toArrow().to_pydict() == {"id": [0, 1], "v": [1, None]}
    state = Checkpoint(tmp_path).state("asof")
    assert sorted(state[state["side"] == "right"]["right.v"]) == [2, 3]


def run_edited(folder, steps, build):
    """The first versions come two batches before the events that need them."""
    logs = [table("log", (0, 1, 0, 0, 1, False), (1, 2, 0, 0, 2, False)), *[table("log", (2, 3, 20, 0, 3, False))] * 2]
    events = [table("e"), table("e"), table("e", (0, 1, 30, 0), (1, 2, 30, 0))]
    with oracle.context(folder) as ssc:
        e, dim = timed(ssc.tableStream(events).named("e")), versioned(ssc.tableStream(logs).named("log"))
        e.toMemory(), dim.toMemory()
        view = build and build(e, dim).select("id", "v").toMemory()
        for _ in range(steps):
            ssc.step()
        if not steps:
            ssc.processAllAvailable(finish=True)
            return view.toArrow().sort_by("id")["v"].to_pylist()


@pytest.mark.parametrize("method", ["asofJoin", "lookupJoin"])
def test_a_join_that_is_added_gets_the_rows_that_stand(method, tmp_path):
    run_edited(tmp_path, 2, None)
    assert run_edited(tmp_path, 0, lambda e, dim: getattr(e, method)(dim, "k")) == [1, 2]


def test_a_lookup_join_follows_an_edit_of_its_dimension(tmp_path):
    run_edited(tmp_path, 2, lambda e, dim: e.lookupJoin(dim.where("v = 1").select("k", "v"), "k", "left"))
    assert run_edited(tmp_path, 0, lambda e, dim: e.lookupJoin(dim.where("v = 2"), "k", "left")) == [None, 2]


def test_an_as_of_join_refuses_an_edit_of_its_versions_until_it_is_reset(tmp_path, monkeypatch):
    def edited(e, dim):
        return e.asofJoin(dim.where("v = 2"), "k").named("asof")

    run_edited(tmp_path, 2, lambda e, dim: e.asofJoin(dim.where("v = 1"), "k").named("asof"))
    with pytest.raises(StateMismatch, match="filtered in another way"):
        run_edited(tmp_path, 0, edited)
    monkeypatch.setattr(launch, "current", launch.LaunchOptions(resets=["asof"]))
    assert run_edited(tmp_path, 0, edited) == [None, 2]


NOW = "FOR SYSTEM_TIME AS OF PROCTIME()"
LOOKUPS = [
    (
        lambda e, a, **_: e.lookupJoin(a.select("k", "v"), "k", "left"),
        "FROM e LEFT JOIN (SELECT k, v FROM a) USING (k)",
    ),
    f"SELECT e.id, v, w FROM e JOIN a {NOW} ON e.k = a.k AND v >= n LEFT JOIN b {NOW} AS c ON c.w = v",
    (lambda e, b, **_: e.lookupJoin(b, {"n": "w"}, "anti"), "FROM e ANTI JOIN b ON n = w"),
    (lambda e, b, **_: e.lookupJoin(b, "k", "semi"), "FROM e SEMI JOIN b USING (k)"),
    f"WITH s AS (SELECT k, sum(v) AS s FROM a GROUP BY k) SELECT e.id, s.s FROM e, s {NOW} WHERE e.k = s.k",
    f"WITH j AS (SELECT a.k, w FROM a FULL JOIN b ON v = w) SELECT n, w FROM e JOIN j {NOW} USING (k)",
    f"SELECT n, v FROM e LEFT JOIN a {NOW} ON a.k IS NOT DISTINCT FROM e.k",
    f"SELECT n FROM e SEMI JOIN a {NOW} ON a.k = e.k AND v <> n",
    f"SELECT e.id, label FROM dim, e JOIN a {NOW} ON v = n WHERE dim.k = e.k",
    f"WITH past AS (FROM history) SELECT e.n, past.n AS m FROM e JOIN past {NOW} USING (k)",
    f"SELECT n, label, 'a {NOW}' AS é FROM e JOIN dim {NOW} USING (k)",
]


@pytest.mark.parametrize(("case", "seed"), oracle.slow_after(2, list(enumerate(range(len(LOOKUPS))))))
def test_an_event_gets_the_rows_that_stand_after_its_batch(case, seed, tmp_path):
    build, query = LOOKUPS[case] if isinstance(LOOKUPS[case], tuple) else (None, LOOKUPS[case])
    rng, made, wanted = random.Random(seed), harness.logs(seed, 6), []
    made["e"] = [
        pa.concat_tables(rows) for rows in zip(*(harness.logs(seed + n, 6)["e"] for n in (1, 2, 3)), strict=True)
    ]
    while len(wanted) < 6:
        with oracle.context(tmp_path, partitions=rng.choice([None, 1, 2, 3])) as ssc:
            given = harness.streams(ssc, made) | harness.STATIC
            stream = build(**given) if build else ssc.sql(query, history=given["e"], **given)
            assert repr(stream).startswith("<appending")
            view = stream.toMemory()
            for done in range(len(wanted) + 1, min(len(wanted) + rng.randint(2, 4), 6) + 1):
                ssc.step()
                now = {name: harness.current(name, log[:done]) for name, log in made.items()} | harness.STATIC
                now |= {"history": now["e"], "e": harness.current("e", made["e"][done - 1 : done])}
                wanted.append(oracle.sql(query.replace(f" {NOW} ", " "), **now))
                oracle.assert_same(view.toArrow(), pa.concat_tables(wanted))
    assert sum(map(len, wanted))


def test_a_window_closes_after_a_lookup_join_that_keeps_no_event(tmp_path):
    events = [table("e", (n, 1, 20 * n, 0)) for n in range(3)]
    logs = [table("log", (0, 1, 0, 0, 5, False)), table("log", (1, 1, 0, 0, 7, False))]
    with oracle.context(tmp_path) as ssc:
        joined = timed(ssc.tableStream(events)).lookupJoin(ssc.tableStream(logs).upsertBy("k"), "k").named("lookup")
        view = joined.groupBy(window=tumbling("10s")).agg("sum(v) AS v").toMemory()
        ssc.processAllAvailable()
        assert view.toArrow()["v"].to_pylist() == [5, 7]
    assert Checkpoint(tmp_path).state("lookup")["v"].tolist() == [7]


def test_a_quiet_dimension_holds_back_no_window_that_allows_lateness():
    events = [table("e", (n, 1, 20 * n, 0)) for n in range(3)]
    with oracle.context() as ssc:
        e = ssc.tableStream(events).withWatermark("t", "2s", allowedLateness="1h")
        joined = e.lookupJoin(versioned(ssc.tableStream([table("log", (0, 1, 0, 0, 5, False))])), "k")
        view = joined.groupBy(window=tumbling("10s")).agg("sum(v) AS v").toMemory()
        ssc.processAllAvailable()
        assert view.toArrow()["v"].to_pylist() == [5, 5]


def counts(log):
    return timed(log).groupBy("k").agg("count(*) AS v")


@pytest.mark.parametrize(
    ("build", "code", "remedied"),
    [
        (lambda e, log: e.asofJoin(versioned(log), {"n": "v"}), "UNSUPPORTED_JOIN", {"n": "v"}),
        (lambda e, log: e.asofJoin(versioned(log).select("k + 1 AS k"), "k"), "UNSUPPORTED_JOIN", None),
        (lambda e, log: e.asofJoin(timed(log).upsertBy("k"), "k"), "MISSING_WATERMARK", None),
        (lambda e, log: e.asofJoin(log.upsertBy("k", orderBy="t"), "k"), "MISSING_WATERMARK", None),
        (lambda e, log: e.asofJoin(counts(log), "k"), "UPDATING_INPUT_UNSUPPORTED", None),
        (lambda e, log: counts(e).lookupJoin(log, "k"), "UPDATING_INPUT_UNSUPPORTED", None),
        (lambda e, log: e.lookupJoin(log, "k", "full"), "UNSUPPORTED_JOIN", None),
    ],
)
def test_what_has_no_right_answer_is_refused(build, code, remedied):
    with oracle.context() as ssc:
        e, log = timed(ssc.tableStream([table("e")])), ssc.tableStream([table("log")])
        with pytest.raises(JobError) as caught:
            build(e, log)
        assert caught.value.code == code
        if remedied:
            assert "v" in e.lookupJoin(versioned(log), remedied).columns


@pytest.mark.parametrize(
    "text",
    [
        f"FROM dim {NOW}",
        f"FROM e JOIN dim d {NOW} USING (k)",
        "FROM e JOIN dim FOR SYSTEM_TIME AS OF e.n USING (k)",
    ],
)
def test_system_time_is_refused_where_it_means_nothing(text):
    with oracle.context() as ssc, pytest.raises(JobError, match="FOR SYSTEM_TIME AS OF") as caught:
        in_sql(text)(ssc, ssc.tableStream([table("e")]), ssc.tableStream([table("log")]))
    assert caught.value.code == "UNSUPPORTED_QUERY"
