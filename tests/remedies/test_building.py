"""The remedies of errors that refuse a job as it is built. Each case makes the mistake, then does as it is told."""

import re
from datetime import datetime, timedelta

import pandas as pd
import pyarrow as pa
import pytest
from sklearn.linear_model import LinearRegression, SGDClassifier, SGDRegressor

from dstream import DaskContext, DStreamError, StreamingContext, sliding, tumbling
from dstream.ml import FittedModel, StreamingEstimator
from dstream.testing import jobOf
from tests.engine.support import context
from tests.errors import raises

T = datetime(2020, 1, 1)
ROWS = pa.table({"k": ["a"], "n": [1], "x": [1.5e12], "t": [T], "day": ["2020-01-01"], "gap": [timedelta(seconds=2)]})
NAMES = pd.DataFrame({"k": ["a"], "name": ["Ann"]})
MINUTE = tumbling("1m")


def counts(rows, **options):
    return rows.groupBy("k", window=MINUTE if options else None).agg("count(*) AS n", **options)


def timed(rows):
    return rows.withWatermark("t", "1s")


def line():
    return LinearRegression().fit(pd.DataFrame({"n": [0, 1]}), [0, 2])


def apply(stream, printed, **names):
    """Call a method as the remedy has spelled it."""
    return eval(f"stream.{printed}", {"stream": stream, "tumbling": tumbling, **names})


# The mistake, what the remedy says, and the job that follows it, given the pattern's group. The stream `s` has ROWS
# three times. Last, a column of the result and its values.
CASES = {
    "windows of windows that update": (
        lambda s: counts(timed(s), emit="updates").groupBy(window=tumbling("1d")),
        "Take windows first, and (aggregate) those",
        lambda s, _: counts(timed(s), emit="updates").groupBy().agg("sum(n) AS total"),
        {"total": [3]},
    ),
    "a result that varies": (
        lambda s: s.groupBy("k").agg("count(*) + random() AS r"),
        r"after (changes\(\))",
        lambda s, call: apply(counts(s), call).select("floor(n + random()) AS r"),
        {"r": [1, 2, 3]},
    ),
    "no event time": (
        lambda s: counts(s, emit="final"),
        r"Call (withWatermark\(.*\))",
        lambda s, call: counts(apply(s.withColumn("time_column", "t"), call), emit="final"),
        {"n": [3]},
    ),
    "a number as event time": (
        lambda s: s.withWatermark("n", 0),
        r'(withColumn\(".*?"\))',
        lambda s, call: timed(apply(s, call)).select("epoch_ms(t) AS ms"),
        {"ms": [1] * 3},
    ),
    "a fraction as event time": (
        lambda s: s.withWatermark("x", 0),
        r'(withColumn\(".*?"\))',
        lambda s, call: timed(apply(s, call)).select("epoch_ms(t) AS ms"),
        {"ms": [1.5e12] * 3},
    ),
    "text as event time": (
        lambda s: s.withWatermark("day", 0),
        r'"(day::\w+)"',
        lambda s, sql: timed(s.withColumn("t", sql)).select("year(t) AS y"),
        {"y": [2020] * 3},
    ),
    "no aggregate": (
        lambda s: s.groupBy("k").agg(),
        r"example: (agg\(.*\))",
        lambda s, call: apply(s.groupBy("k"), call),
        {"n": [3]},
    ),
    "an aggregate in a select": (
        lambda s: s.select("sum(n)"),
        r"groupBy\(\.\.\.\)\.agg\(\.\.\.\), with no keys()",
        lambda s, _: s.groupBy().agg("sum(n) AS n"),
        {"n": [3]},
    ),
    "a window among the keys": (
        lambda s: timed(s).groupBy("k", MINUTE),
        r"example: (groupBy\(.*\))",
        lambda s, call: apply(timed(s.withColumn("shop", "k")), call).agg("count(*) AS n"),
        {"n": [3]},
    ),
    "a key that is a list": (
        lambda s: s.groupBy("[n]").agg("count(*)"),
        "its text: (.*)",
        lambda s, sql: s.groupBy(sql).agg("count(*) AS c"),
        {"c": [3]},
    ),
    "a rank that is a column": (
        lambda s: s.top(1, "n", rank="n"),
        'rank="(.*)"',
        lambda s, name: s.top(1, "n", rank=name),
        {"place": [1]},
    ),
    "a step longer than its window": (
        lambda s: sliding("1m", "2m"),
        "The size comes first()",
        lambda s, _: timed(s).groupBy(window=sliding("2m", "1m")).agg("count(*) AS n"),
        {"n": [3, 3]},
    ),
    "an unknown zone": (
        lambda s: tumbling("1d", timezone="Gotham"),
        'such as "(.*)"',
        lambda s, zone: timed(s).groupBy(window=tumbling("1d", timezone=zone)).agg("count(*) AS n"),
        {"n": [3]},
    ),
    "no duration": (
        lambda s: s.withWatermark("t", "soon"),
        'such as "(.*)"',
        lambda s, delay: s.withWatermark("t", delay),
        {"n": [1] * 3},
    ),
    "keys of two types": (
        lambda s: s.join(pd.DataFrame({"n": ["1"], "name": ["one"]}), on="n"),
        r"as in (withColumn\(.*\))",
        lambda s, call: apply(s, call).join(pd.DataFrame({"n": ["1"], "name": ["one"]}), on="n"),
        {"name": ["one"] * 3},
    ),
    "a bound on a table": (
        lambda s: s.join(NAMES, on="k", within="1m"),
        "Leave it out()",
        lambda s, _: s.join(NAMES, on="k"),
        {"name": ["Ann"] * 3},
    ),
    "no bound on two streams": (
        lambda s: timed(s).join(timed(s), on="k"),
        r'within="(.*?)"',
        lambda s, within: timed(s).join(timed(s), on="k", within=within),
        {"n": [1] * 9},
    ),
    "a join of streams with no bound": (
        lambda s: s.join(s, on="k"),
        'pass within="(.*)"',
        lambda s, within: s.join(s, on="k", within=within),
        {"n": [1] * 9},
    ),
    "a type with no Arrow type": (
        lambda s: s.select("n::bignum AS b"),
        r"such as (\w+)",
        lambda s, kind: s.select(f"n::bignum::{kind} AS b"),
        {"b": ["1"] * 3},
    ),
    "a function with no schema": (
        lambda s: s.mapPandas(lambda frame: frame.iloc[[0]]),
        r"as (schema)=",
        lambda s, option: s.mapPandas(lambda frame: frame.iloc[[0]], **{option: "n int"}),
        {"n": [1] * 3},
    ),
    "one table for a list": (
        lambda s: s._ssc.tableStream(ROWS),
        r"pass (\[table\])",
        lambda s, text: s._ssc.tableStream(eval(text, {"table": ROWS})),
        {"n": [1]},
    ),
    "no frame to infer from": (
        lambda s: s._ssc.tableStream([]),
        r"Pass (schema)=",
        lambda s, option: s._ssc.tableStream([], **{option: "n int"}),
        {"n": []},
    ),
    "a stream that the query was not given": (
        lambda s: s._ssc.sql("SELECT n FROM clicks"),
        r"(ssc\.sql\(query, .*?\))",
        lambda s, call: eval(call, {"ssc": s._ssc, "query": "SELECT n FROM clicks", "stream": s}),
        {"n": [1] * 3},
    ),
    "a NUL in a query": (
        lambda s: s._ssc.sql("SELECT length('\0') AS c FROM s", s=s),
        r"Write (chr\(0\))",
        lambda s, sql: s._ssc.sql(f"SELECT length({sql}) AS c FROM s", s=s),
        {"c": [1] * 3},
    ),
    "a prediction's name in use": (
        lambda s: FittedModel(line()).predictOn(s.withColumn("prediction", "0")),
        r"Pass (output)=",
        lambda s, option: FittedModel(line()).predictOn(s.withColumn("prediction", "0"), **{option: "p"}),
        {"prediction": [0] * 3},
    ),
    "a DStream for a model of tables": (
        lambda s: FittedModel(line()).predictOn(s._ssc.queueStream([[(1,)]])),
        r"has (toTable\(schema\))",
        lambda s, call: FittedModel(line()).predictOn(apply(s._ssc.queueStream([[(1,)]]), call, schema="n int")),
        {"n": [1]},
    ),
    "a model that cannot learn by batches": (
        lambda s: StreamingEstimator(LinearRegression(), ["n"], "x"),
        "use (FittedModel)",
        lambda s, _: FittedModel(line()).predictOn(s),
        {"n": [1] * 3},
    ),
    "a model with no target": (
        lambda s: StreamingEstimator(SGDRegressor(), ["n"]),
        "the column to predict()",
        lambda s, _: StreamingEstimator(SGDRegressor(), ["n"], "x").trainOn(s) or s,
        {"n": [1] * 3},
    ),
    "a classifier with no classes": (
        lambda s: StreamingEstimator(SGDClassifier(), ["n"], "k"),
        r"as (classes)=",
        lambda s, option: StreamingEstimator(SGDClassifier(), ["n"], "k", **{option: ["a", "b"]}).trainOn(s) or s,
        {"n": [1] * 3},
    ),
}


def remedy(error):
    return str(error).partition("\n")[2]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_a_stream_that_follows_the_remedy_gives_the_right_rows(tmp_path, case):
    mistake, pattern, followed, expected = CASES[case]
    with context(tmp_path) as ssc:
        stream = ssc.tableStream([ROWS] * 3)
        with pytest.raises(DStreamError) as raised:
            mistake(stream)
        view = followed(stream, re.search(pattern, remedy(raised.value))[1]).toMemory()
        ssc.processAllAvailable(finish=True)
    assert view.toArrow().select(list(expected)).to_pydict() == expected


@pytest.mark.parametrize(
    "step",
    [
        lambda rows, other: rows.groupBy(window=tumbling("1m")),
        lambda rows, other: other.join(rows, on="k", within="1m"),
        lambda rows, other: other.asofJoin(rows, on="k", within="1m"),
        lambda rows, other: rows.upsertBy("k"),
        lambda rows, other: StreamingEstimator(SGDRegressor(), ["n"], "x").trainOn(rows),
    ],
)
def test_a_step_that_combines_rows_is_never_sent_to_a_changelog(tmp_path, step):
    with context(tmp_path) as ssc, raises("UPDATING_INPUT_UNSUPPORTED") as raised:
        step(counts(rows := ssc.tableStream([ROWS])), timed(rows))
    assert "changes()" not in str(raised.value)


# The step before the sink, the sink, and that step as the remedy has it.
SINKS = {
    "text of two columns": (
        lambda s: s.select("k AS a", "n AS b"),
        lambda s, path: s.toFiles(path, "text"),
        r"(select\(.*\)), or",
        apply,
    ),
    "an interval in Parquet": (
        lambda s: s.select("INTERVAL 2 SECOND AS gap"),
        lambda s, path: s.toFiles(path),
        r"(epoch)\(\.\.\.\)",
        lambda s, name: s.select(f"{name}(gap) AS gap"),
    ),
    "folders by a list": (
        lambda s: s.select("[x] AS x", "n"),
        lambda s, path: s.toFiles(path, partitionBy="x"),
        "Cast it to (text)",
        lambda s, kind: s.withColumn("x", f"x::{kind}"),
    ),
    "totals in files": (counts, lambda s, path: s.toFiles(path), r"call (changes\(\))", apply),
}


@pytest.mark.parametrize("case", SINKS)
def test_a_sink_takes_the_stream_that_follows_the_remedy(tmp_path, case):
    before, write, pattern, followed = SINKS[case]
    with context(tmp_path / "ckpt") as ssc:
        stream = before(ssc.tableStream([ROWS]))
        with pytest.raises(DStreamError) as raised:
            write(stream, tmp_path / "out")
        write(followed(stream, re.search(pattern, remedy(raised.value))[1]), tmp_path / "out")
        assert list(ssc.step().rows_out.values()) == [1]


def test_a_misspelled_setting_and_a_duration_in_the_wrong_place():
    with raises("INVALID_SETTING") as setting:
        DaskContext("local[1]", conf={"dstream.retrys": 7})
    with raises("INVALID_ARGUMENT") as order:
        StreamingContext("1s")
    sc = DaskContext("local[1]", conf={f"dstream.{remedy(setting.value).split()[1]}": 7})
    with StreamingContext(sc, **dict([re.search(r'(\w+)="(.*)"', remedy(order.value)).groups()])) as ssc:
        assert (jobOf(ssc).settings.retries, jobOf(ssc).interval_ms) == (7, 1000)
