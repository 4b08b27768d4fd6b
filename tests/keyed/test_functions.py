"""`mapPandas` and `mapArrow` change no value by themselves, and reject exactly the rows that fail."""

import json
from datetime import datetime

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from dstream import tumbling
from dstream.core.errors import Unavailable
from dstream.expr.database import query
from tests.errors import raises
from tests.keyed.conftest import finished


def numbers(ssc, count):
    return ssc.tableStream([pa.table({"n": range(count)})])


@pytest.mark.parametrize("method", ["mapPandas", "mapArrow"])
def test_a_function_that_changes_nothing_changes_nothing(ssc, method):
    table = query(
        "SELECT 9007199254740993 AS big, 1::tinyint AS tiny, 0.1::float AS f, 'é' AS s, true AS b, 'x'::blob AS raw, "
        "1.25::decimal(38, 9) AS d, DATE '0001-01-01' AS day, TIME '10:00' AS clock, INTERVAL '1 month 2 days' AS i, "
        "TIMESTAMP '9999-01-01 00:00:00.000001' AS t, now() AS z, '2020-01-01 00:00:00.000000001'::timestamp_ns AS ns, "
        "[9007199254740993, NULL] AS l, {'a': 1} AS st, MAP {'k': 1} AS m UNION ALL BY NAME SELECT NULL AS big"
    )
    source = ssc.tableStream([table]).withColumn("s", "s::enum('é')")
    view = getattr(source, method)(lambda rows: rows).toMemory()
    ssc.processAllAvailable()
    assert view.toArrow().equals(table)


def test_a_function_may_change_its_frame_and_no_other_reader_sees_that(ssc):
    def edit(frame):
        frame.loc[0, ["n", "x", "t"]] = [9, 9.5, pd.Timestamp("2001-01-01")]
        return frame

    source = ssc.tableStream([pd.DataFrame({"n": [1], "x": [1.5], "t": pd.to_datetime(["2000-01-01"])})])
    assert finished(source.mapPandas(edit, source.schema).union(source)) == [
        (9, 9.5, datetime(2001, 1, 1)),
        (1, 1.5, datetime(2000, 1, 1)),
    ]


@pytest.mark.parametrize(
    ("result", "schema", "message"),
    [
        (pd.DataFrame({"n": [1.7]}), "n bigint", "holds double, not bigint"),
        (pd.DataFrame({"n": [300]}), "n tinyint", "not in range"),
        (pd.DataFrame({"n": [2**53 + 1]}), "n double", "not double"),
        (pd.DataFrame({"n": [1700000000]}), "n timestamp", "would change values"),
        (pd.DataFrame({"n": [1.239]}), "n decimal(5, 2)", "would round values"),
        (pd.DataFrame({"n": [{"b": 2}]}), "n struct(a int)", "would change values"),
        (pd.DataFrame({"n": [[2]]}), "n boolean[]", "would change values"),
        (pd.DataFrame({"n": [pd.Timedelta("1s")]}), "n bigint", "would change values"),
        (pd.DataFrame({"m": [1]}), "n bigint", "no column 'n'"),
        (pd.DataFrame({"n": [1, "a"]}), "n varchar", "cannot be made a table"),
        (None, "n bigint", "not NoneType"),
    ],
)
def test_a_result_that_does_not_fit_names_the_step_and_the_cause(ssc, result, schema, message):
    with raises(
        "BATCH_FAILED",
        rf"step mapPandas\(<lambda> at test_functions.py:\d+\) failed.*{message}",
        cause="USER_CODE_FAILED",
    ):
        finished(numbers(ssc, 1).mapPandas(lambda frame: result, schema))


def test_an_error_keeps_the_users_traceback(context, master):
    def divide(frame):
        return 1 / 0

    with context(master) as ssc, raises("BATCH_FAILED", "ZeroDivisionError", cause="USER_CODE_FAILED") as raised:
        finished(numbers(ssc, 1).mapPandas(divide, "n bigint"))
    assert "return 1 / 0" in raised.value.__cause__.trace


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda frame: frame.iloc[[0]], "fails on the empty table"),
        (lambda frame: frame.assign(m=pd.Series([], dtype=object)), "gives m no type"),
        (lambda frame: pd.DataFrame(), "no columns"),
    ],
)
def test_a_schema_that_cannot_be_found_is_asked_for(ssc, fn, message):
    with raises("MISSING_SCHEMA", rf"(?s){message}.*schema="):
        numbers(ssc, 1).mapPandas(fn)


@pytest.mark.parametrize(
    "fn",
    [
        lambda frame: frame.assign(m=pd.Series(["007"] * len(frame), dtype="str" if len(frame) else int)),
        lambda frame: frame.assign(m=pd.Series([0.5] * len(frame), dtype=float if len(frame) else int)),
        lambda frame: frame.join(pd.get_dummies(frame["n"], prefix="is")),
    ],
)
def test_a_wrong_guess_at_the_schema_stops_the_job_and_rejects_nothing(ssc, fn):
    with raises("BATCH_FAILED", r"for an empty table.*schema=", cause="USER_CODE_FAILED"):
        finished(numbers(ssc, 2).mapPandas(fn, onError="reject"))


def test_a_few_bad_rows_cost_a_few_calls(ssc, saved):
    calls = []

    def picky(table):
        calls.append(table.num_rows)
        if bad := {0, 777, 49_999} & set(table["n"].to_pylist()):
            raise ValueError(f"not {min(bad)}")
        return table

    assert len(finished(numbers(ssc, 50_000).mapArrow(picky, "n bigint", onError="reject"))) == 49_997
    rejected = saved().rejected()
    assert rejected[["reason", "detail", "record"]].to_numpy().tolist() == [
        ["error", f"ValueError: not {n}", json.dumps({"n": n}, separators=",:")] for n in (0, 777, 49_999)
    ]
    assert len(calls) <= 2 + 3 * 2 * 16


def test_a_function_that_fails_on_every_row_of_a_large_batch_stops_the_job_soon(ssc):
    calls = []

    def broken(table):
        calls.append(table.num_rows)
        return table["typo"]

    with raises("BATCH_FAILED", r"every row tried.*KeyError", cause="USER_CODE_FAILED"):
        finished(numbers(ssc, 100_000).mapArrow(broken, "n bigint", onError="reject"))
    assert len(calls) < 250


def test_a_long_stretch_of_bad_rows_is_rejected(ssc, saved):
    small = lambda table: pa.table({"n": pc.subtract(1500, table["n"]).cast(pa.int8())})  # noqa: E731
    assert len(finished(numbers(ssc, 1500).mapArrow(small, "n bigint", onError="reject"))) == 127
    assert len(saved().rejected()) == 1500 - 127


def test_event_time_follows_its_column_unseen(ssc, saved):
    def shift(frame):
        assert list(frame) == ["t"]
        return frame.assign(t=(frame["t"] + pd.Timedelta("1h")).where(frame["t"].dt.minute != 2))

    times = pd.to_datetime(["2020-01-01 00:00", "2020-01-01 00:01", "2020-01-01 00:02"])
    timed = ssc.tableStream([pd.DataFrame({"t": times})]).withWatermark("t", 0)
    with raises("MISSING_WATERMARK", "withWatermark"):
        timed.mapPandas(lambda frame: frame.rename(columns={"t": "u"})).dropDuplicates(within=1)
    counts = timed.mapPandas(shift).groupBy(window=tumbling("1h")).agg("count(*) AS n")
    assert finished(counts) == [(datetime(2020, 1, 1, 1), datetime(2020, 1, 1, 2), 2)]
    assert saved().rejected()["reason"].tolist() == ["no time"]


def test_what_cannot_be_right_is_refused_when_the_job_is_built(ssc):
    with raises("INVALID_ARGUMENT", "onError"):
        numbers(ssc, 1).mapArrow(lambda table: table, onError="skip")
    with raises("INVALID_ARGUMENT", "needs a function"):
        numbers(ssc, 1).mapArrow("n + 1")


def test_an_outage_inside_a_function_rejects_no_row(context, saved):
    def away(table):
        raise Unavailable("the store is away")

    with (
        context(**{"outage-timeout": 0}) as ssc,
        raises("OUTAGE_TIMEOUT", "the store is away", cause="SERVICE_UNAVAILABLE"),
    ):
        finished(numbers(ssc, 2).mapArrow(away, "n bigint", onError="reject"))
    assert saved().rejected().empty


def test_a_difference_of_times_is_a_timedelta_in_pandas(ssc):
    frame = pd.DataFrame({"t": pd.to_datetime(["2024-01-03 00:00:01.5", None])})
    waits = ssc.tableStream([frame]).select("t - timestamp '2024-01-01' AS wait")
    seconds = waits.mapPandas(lambda frame: frame.assign(s=frame["wait"].dt.total_seconds()))
    assert finished(seconds.select("epoch(wait)", "s")) == [(172_801.5, 172_801.5), (None, None)]
