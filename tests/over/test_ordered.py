"""OVER in event-time order appends each row once, with the value that it has over all of the input."""

from datetime import timedelta

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from dstream import Checkpoint, StateMismatch, tumbling
from tests import oracle
from tests.over.running import DELAY_S, START, each_batch, events

WINDOWS = "WINDOW w AS (PARTITION BY k ORDER BY t, id), peers AS (PARTITION BY k ORDER BY t)"
SPAN, ALL = "INTERVAL 5 SECOND", "UNBOUNDED PRECEDING"

# Each list of calls, with what holds for a row once nothing can change its values, beside that it is settled.
CASES = [
    ("lag(v) OVER w, row_number() OVER w, sum(v) OVER w, avg(x) OVER (w ROWS 2 PRECEDING)", "true"),
    ("lead(v, 2, 9) OVER w, rank() OVER w, min(x) OVER w, lag(tags, 3) OVER w", "lead(id, 2) OVER w IS NOT NULL"),
    (f"dense_rank() OVER peers, count(*) OVER peers, sum(d) OVER (peers RANGE {SPAN} PRECEDING)", "true"),
    ("first_value(v) OVER w, last_value(v IGNORE NULLS) OVER w, nth_value(x, 3 IGNORE NULLS) OVER w", "true"),
    ("lag(v, 2 IGNORE NULLS) OVER w, stddev(x) OVER w, arg_max(v, id) OVER w, dense_rank() OVER w", "true"),
    ("lead(v IGNORE NULLS) OVER w, count(v) FILTER (x > 0) OVER w", "lead(v IGNORE NULLS) OVER w IS NOT NULL"),
    (
        f"sum(v) OVER (w ROWS BETWEEN {ALL} AND 2 PRECEDING),"
        f" last_value(x) OVER (w ROWS BETWEEN {ALL} AND 3 PRECEDING)",
        "true",
    ),
    (
        f"max(k) OVER (ORDER BY t RANGE BETWEEN {ALL} AND {SPAN} PRECEDING),"
        " avg(v) OVER (PARTITION BY g, v % 2 ORDER BY t)",
        "true",
    ),
    (
        f"sum(x) OVER (peers RANGE BETWEEN {ALL} AND {SPAN} FOLLOWING), rank() OVER peers, dense_rank() OVER peers",
        f"t + {SPAN} < (FROM mark)",
    ),
    (
        "list(id) OVER (w ROWS BETWEEN 1 PRECEDING AND 2 FOLLOWING),"
        " sum(v) OVER (w ROWS BETWEEN 1 FOLLOWING AND 2 FOLLOWING)",
        "lead(id, 2) OVER w IS NOT NULL",
    ),
    ("median(v) OVER w, count(DISTINCT v) OVER w, string_agg(id, '') OVER w, sum(v) OVER w, rank() OVER w", "true"),
    (
        f"count(*) OVER (peers RANGE {SPAN} PRECEDING EXCLUDE GROUP), sum(v) OVER (w ROWS {ALL} EXCLUDE CURRENT ROW)",
        "true",
    ),
    ("lag(id) OVER (PARTITION BY k ORDER BY t, v DESC NULLS FIRST, id), corr(v, id) FILTER (id > 9) OVER w", "true"),
    (
        "bool_or(v > 2) OVER w, count_if(x > 0) OVER peers, max(tags) OVER w, bit_xor(v) OVER w, min(v, 2) OVER w",
        "true",
    ),
]


def timed(stream):
    return stream.withWatermark("t", DELAY_S)


@pytest.mark.parametrize(("calls", "is_final"), oracle.slow_after(2, CASES))
def test_each_row_is_appended_as_soon_as_it_is_final(calls, is_final, tmp_path):
    text, seed = f"SELECT id, {calls} FROM a {WINDOWS}", len(calls)

    def build(ssc, stream):
        result = ssc.sql(text, a=timed(stream))
        assert repr(result).startswith("<appending")
        return [result]

    table = events(seed)
    for seen in each_batch(build, table, seed, tmp_path):
        wanted = oracle.sql(text, a=seen.accepted)
        if seen.watermark:
            settled = f"SELECT id, {is_final} AS is_final FROM a WHERE t < (FROM mark) {WINDOWS}"
            final = f"SELECT id FROM ({settled}) WHERE is_final"
            ids = oracle.sql(final, a=seen.accepted, mark=pa.table({"at": [seen.watermark]}))["id"]
            wanted = wanted.filter(pc.is_in(wanted["id"], ids))
        assert seen.outputs[0].schema.types == wanted.schema.types
        oracle.assert_same(seen.outputs[0], wanted)
    assert seen.watermark is None and seen.outputs[0].num_rows > len(table) * 0.8


@pytest.mark.parametrize("seed", oracle.slow_after(1, range(3)))
def test_rows_that_tie_take_one_order_in_all_calls_and_batches(seed, tmp_path):
    calls = """row_number() OVER o, lead(id) OVER o, lag(id) OVER o, first_value(id) OVER o,
        sum(id) OVER (o ROWS 1 PRECEDING)"""
    text = f"SELECT id, {calls} FROM a WINDOW o AS (PARTITION BY k ORDER BY t{{}})"
    peers = "SELECT id, last_value(id) OVER (PARTITION BY k ORDER BY t) AS last, rank() OVER o, lead(id) OVER o FROM a"
    peers += " WINDOW o AS (PARTITION BY k ORDER BY t)"

    def build(ssc, stream):
        return [ssc.sql(each, a=timed(stream)) for each in (text.format(""), peers)]

    *_, seen = each_batch(build, events(seed, late=False), seed, tmp_path)
    wanted = oracle.sql(text.format(", id"), a=seen.accepted)
    oracle.assert_same(seen.outputs[0], wanted.rename_columns(seen.outputs[0].column_names))
    wanted = "SELECT id, max(id) OVER (PARTITION BY k, t), rank() OVER peers, lead(id) OVER w FROM a " + WINDOWS
    oracle.assert_same(
        seen.outputs[1], oracle.sql(wanted, a=seen.accepted).rename_columns(seen.outputs[1].column_names)
    )


BUCKET = "time_bucket(INTERVAL 10 SECOND, t)"
CHAINS = [
    f"SELECT {BUCKET} AS b, sum(n) AS n FROM (SELECT t, lead(v) OVER w AS n FROM a {WINDOWS}) GROUP BY b",
    f"""SELECT {BUCKET} AS b, sum(id) AS n
    FROM (FROM a QUALIFY row_number() OVER (PARTITION BY k, v ORDER BY t, id) = 1) GROUP BY b""",
    f"SELECT id, lead(v) OVER w AS p, lead(x) OVER (PARTITION BY g ORDER BY t, id) AS q,"
    f" lag(x) OVER (ORDER BY t, id) AS r FROM a {WINDOWS}",
    f"SELECT id, lag(v) OVER w AS p, sum(v) OVER (PARTITION BY {BUCKET}) AS q FROM a {WINDOWS}",
    f"SELECT k, {BUCKET} AS b, count(*) - lag(count(*)) OVER (PARTITION BY k ORDER BY {BUCKET}) AS more"
    " FROM a GROUP BY k, b",
    f"""WITH n AS (SELECT *, count(*) OVER (peers RANGE BETWEEN CURRENT ROW AND {SPAN} FOLLOWING) AS c FROM a {WINDOWS})
    SELECT n.id, c, o.id AS other FROM n LEFT JOIN a o ON n.v = o.id AND o.t BETWEEN n.t - {SPAN} AND n.t + {SPAN}""",
    f"SELECT id FROM a {WINDOWS} QUALIFY dense_rank() OVER peers <= 3",
]


@pytest.mark.parametrize("text", oracle.slow_after(2, CHAINS))
def test_windows_and_joins_can_come_before_and_after(text, tmp_path):
    def build(ssc, stream):
        result = ssc.sql(text, a=timed(stream))
        assert repr(result).startswith("<appending")
        return [result]

    table = events(len(text), late=False)
    *_, before, seen = each_batch(build, table, len(text), tmp_path, batches=8)
    assert seen.accepted.num_rows == table.num_rows and before.outputs[0].num_rows
    oracle.assert_same(seen.outputs[0], oracle.sql(text, a=table))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "unit", "delay"), [(pa.timestamp("ns"), "SECOND", 4), (pa.date32(), "DAY", "4d")])
def test_event_time_in_nanoseconds_or_days_and_before_the_epoch(kind, unit, delay, tmp_path):
    table = events(3, late=False)
    counts = [int((time - START).total_seconds()) - 30 for time in table["t"].to_pylist()]
    counts = counts if unit == "DAY" else [count * 10**9 + at * 37 % 1000 for at, count in enumerate(counts)]
    table = table.drop_columns(["t"]).append_column("t", pa.array(counts, kind))
    frame = f"RANGE BETWEEN INTERVAL 4 {unit} PRECEDING AND INTERVAL 2 {unit} FOLLOWING"
    text = f"SELECT id, lead(v) OVER w, sum(v) OVER (peers {frame}), rank() OVER peers FROM a {WINDOWS}"
    result = oracle.run(lambda ssc, a: ssc.sql(text, a=a.withWatermark("t", delay)), 1, tmp_path, a=table)
    assert not result.rejected
    result.check(text)


def test_a_quiet_key_that_waits_does_not_hold_up_the_other_calls_of_its_select(tmp_path):
    with oracle.context(tmp_path) as ssc:
        rows = ssc.tableStream([ticks(0, 1, ["quiet"]), ticks(1, 5, ["busy"])]).withWatermark("t", 0)
        view = rows.select("lead(v) OVER (PARTITION BY k ORDER BY t) AS a", "row_number() OVER (ORDER BY t) AS b")
        view = view.toMemory()
        ssc.processAllAvailable()
    assert view.toPandas().values.tolist() == [[2, 2], [3, 3]]


def ticks(first, last, keys):
    seconds = [second for second in range(first, last) for _ in keys]
    times = [START + timedelta(seconds=second) for second in seconds]
    return pa.table({"k": keys * (last - first), "v": seconds, "t": times})


def test_a_row_that_waits_for_its_successor_holds_later_windows_open(tmp_path):
    batches = [
        ticks(0, 1, ["quiet"]),
        ticks(0, 35, ["busy"]),
        ticks(35, 37, ["quiet", "busy"]),
        ticks(39, 40, ["busy"]),
    ]
    with oracle.context(tmp_path) as ssc:
        led = ssc.tableStream(batches).withWatermark("t", 0).withColumn("n", "lead(v) OVER (PARTITION BY k ORDER BY t)")
        view = led.groupBy(window=tumbling("10s")).agg("count(*) AS n").toMemory()
        ssc.step(), ssc.step(), ssc.step()
        assert view.toPandas().empty
        ssc.processAllAvailable()
        assert view.toPandas()["n"].tolist() == [11, 10, 10]
    assert Checkpoint(tmp_path).rejected().empty


def test_state_is_the_frame_and_not_the_history(tmp_path):
    calls = ["sum(v) OVER w", "lag(v, 2) OVER w", "first_value(v) OVER w", "lead(v) OVER w", "stddev(v) OVER w"]
    batches = [ticks(50 * at, 50 * at + 50, ["a", "b"]) for at in range(4)]
    passing = [ticks(50 * at, 50 * at + 50, [f"key {at}"]) for at in range(4)]
    with oracle.context(tmp_path) as ssc:
        text = f"SELECT {', '.join(calls)} FROM a WINDOW w AS (PARTITION BY k ORDER BY t)"
        ssc.sql(text, a=timed(ssc.tableStream(batches))).named("counted").toMemory()
        moving = timed(ssc.tableStream(passing)).select(
            f"sum(v) OVER (PARTITION BY k ORDER BY t RANGE {SPAN} PRECEDING)"
        )
        moving.named("moving").toMemory()
        ssc.processAllAvailable()
        assert ssc.explain().count("of each key, without bound") == 1
    # Four seconds are pending. Before them are a held row, two for its lag, and the first; or five seconds.
    assert len(Checkpoint(tmp_path).state("counted")) == 2 * (4 + 1 + 2 + 1)
    assert Checkpoint(tmp_path).state("moving")["v"].tolist() == [*range(191, 200)]


def test_a_late_row_is_rejected_and_changes_nothing(tmp_path):
    with oracle.context(tmp_path) as ssc:
        rows = ssc.tableStream([ticks(5, 9, ["a"]), ticks(7, 8, ["a"])]).withWatermark("t", 0)
        view = rows.select("sum(v) OVER (ORDER BY t)::int AS total").toMemory()
        ssc.processAllAvailable(finish=True)
    assert view.toPandas()["total"].tolist() == [5, 11, 18, 26]
    assert Checkpoint(tmp_path).rejected()["reason"].tolist() == ["late"]


def test_saved_state_outlives_aliases_and_refuses_another_frame(tmp_path):
    def run(*items):
        with oracle.context(tmp_path) as ssc:
            timed(ssc.tableStream([ticks(0, 9, ["a"])])).select(*items).toMemory()
            ssc.processAllAvailable()

    run("lag(v) OVER (ORDER BY t) AS a", "sum(v) OVER (ORDER BY t) AS b")
    run("SUM(V) OVER (ORDER BY t) AS total", "v - lag(v) OVER (ORDER BY t) AS step")
    with pytest.raises(StateMismatch, match="now computes"):
        run("lag(v, 2) OVER (ORDER BY t) AS a", "sum(v) OVER (ORDER BY t) AS b")
