"""`pyspark.sql.functions`, against PySpark's recorded answers, and inside a job."""

import importlib
import pickle
import re

import pyarrow as pa
import pytest

from dstream import StreamingContext, testing
from dstream.spark.errors import AnalysisException
from dstream.spark.expressions import records, storage
from dstream.spark.expressions.ddl import parse_schema, parse_type
from dstream.spark.expressions.evaluation import evaluate
from dstream.spark.expressions.resolver import resolve
from dstream.spark.expressions.values import Scope, attributes_of
from dstream.spark.sql import functions as F
from dstream.spark.sql import types as T
from dstream.spark.sql.session import SparkSession
from dstream.spark.sql.window import Window
from tests.errors import raises
from tests.spark.expressions import comparing

QUICK = ["json", "documents", "csv", "collections", "strings"]
SLOW = ["aggregates", "generators", "maths", "patterns", "regexes", "times"]
_TIMESTAMP = pytest.param("timestamp", marks=pytest.mark.slow)
SCHEMA = parse_schema(comparing.SCHEMA)
SCOPE = Scope(attributes_of(SCHEMA))


def cases(name):
    return importlib.import_module(f"tests.spark.expressions.cases_{name}")


def succeeding(module, scope):
    """The values of the cases that fail for no row."""
    for source in module.CASES:
        answer = comparing.answer(source, module, {})
        if isinstance(answer, list) and comparing.FAILS not in answer[3]:
            yield resolve(comparing.build(source, module, F, T, Window).node, scope)


def context_for(values):
    ssc = StreamingContext()
    for function in {function for value in values for function in value.python_functions}:
        ssc.registerFunction(function.name, function.fn, storage.arrow_type(function.returns), vectorized=True)
    return ssc


def differing(values, rows, expected):
    got = pa.Table.from_pylist(rows, expected.schema)
    return [
        value.name for at, value in enumerate(values) if repr(got[at].to_pylist()) != repr(expected[at].to_pylist())
    ]


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_answers_are_those_of_pyspark(name):
    assert not (found := comparing.differences(cases(name))), "\n".join(found)


def test_every_function_has_a_recorded_case():
    called = {word for name in QUICK + SLOW for case in cases(name).CASES for word in re.findall(r"F\.(\w+)\(", case)}
    of_steps = {"broadcast", "session_window", "window", "window_time"}
    of_columns = {"PandasUDFType", "column", "pandas_udf", "udf"}
    assert {name for name in F.__all__ if not re.match("asc($|_)|desc", name)} - called == of_steps | of_columns


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["collections", "csv", "documents", "json", "maths", "patterns", "regexes", "strings", "times"]
)
def test_a_job_gives_the_same_values(name):
    """A step parses its SQL and writes it out again."""
    module = cases(name)
    schema = parse_schema(getattr(module, "SCHEMA", comparing.SCHEMA))
    table = storage.from_rows(getattr(module, "ROWS", comparing.ROWS), schema)
    values = list(succeeding(module, Scope(attributes_of(schema))))[::3]
    stream = context_for(values).tableStream([table]).select(*(f"{value} AS c{at}" for at, value in enumerate(values)))
    assert len(values) > 3
    assert not differing(values, testing.rows(stream), evaluate(values, table))


@pytest.mark.slow
def test_a_stream_aggregates_two_batches_as_one():
    table = storage.from_rows(comparing.ROWS, SCHEMA)
    values = [value for value in succeeding(cases("aggregates"), SCOPE) if not value.find("over")]
    # The last digits of these depend on the order in which their terms are added.
    values = [value for value in values if value.function != "corr" and value.name != "avg(l)"]
    batches = context_for(values).tableStream([table[:2], table[2:]])
    stream = batches.groupBy().agg(*(f"{value} AS c{at}" for at, value in enumerate(values)))
    assert len(values) > 100
    assert not differing(values, testing.rows(stream), evaluate(values, table))


@pytest.mark.parametrize("kind", ["tinyint", "double", "string", "array<int>", "struct<c:int>", _TIMESTAMP])
def test_arrow_reads_json_as_python_does(kind, monkeypatch):
    """The recorded cases are too few to take Arrow's path, so here two rows are enough."""
    reader = records.Reader(parse_type(f"a {kind}, b string"), "UTC")
    texts = pa.array([text for (text,) in cases("json").ROWS])
    expected, read_objects, counts = reader._json_by_row(texts), records._read_objects, []

    def counting(*args):
        counts.append(len(array := read_objects(*args)))
        return array

    monkeypatch.setattr(records, "_TOO_FEW_FOR_ARROW", 1)
    monkeypatch.setattr(records, "_read_objects", counting)
    got = [reader.json(pa.array(["{}", text]))[1].as_py() for text in texts.to_pylist()]
    assert repr(got) == repr(expected.to_pylist())
    assert sum(counts) > 3


@pytest.mark.parametrize("kind", ["date", "timestamp", "timestamp_ntz"])
def test_iso_times_in_json_are_read_as_a_cast_reads_them(kind):
    reader = records.Reader(parse_type(f"a {kind}"), "UTC")
    for text in [
        "2024-02-29",
        "2023-02-29",
        "0001-01-01T00:00:00Z",
        "2024-03-05 07:08:09.5",
        "2024-03-05T07:08:09-11:30",
    ]:
        expected = evaluate([reader.time_value(parse_type(kind))], pa.table({"s": [text]}))[0]
        assert reader.json(pa.array([f'{{"a": "{text}"}}'])).field(0) == expected.combine_chunks(), text


@pytest.mark.slow
def test_functions_that_call_python_serve_as_filters_keys_and_results():
    texts = ['{"who": "éve", "n": 2}', '{"who": "ÉVE", "n": "x"}', '{"who": "bob", "n": 5}', "swarm!"]
    frame = SparkSession.builder.getOrCreate().createDataFrame([(text,) for text in texts * 100], "value string")
    people = frame.select(F.from_json("value", "who string, n int").alias("data")).select("data.*")
    totals = people.where(F.col("who").rlike("^(?!b)")).groupBy(F.initcap("who")).agg(F.format_number(F.sum("n"), 1))
    assert list(map(tuple, totals.collect())) == [("Éve", "200.0")]


def test_a_missing_function_is_named():
    with raises("UNSUPPORTED_FEATURE", "xpath", kind=AnalysisException):
        F.xpath("s", "a")
    with raises("UNSUPPORTED_FEATURE", "xpath", kind=AnalysisException):
        resolve(F.expr("xpath(s, 'a')").node, SCOPE)
    with pytest.raises(ImportError, match="xpath"):
        from dstream.spark.sql.functions import xpath  # noqa: F401
    assert not hasattr(F, "xpath")


def test_functions_are_imported_by_a_star_take_keywords_and_pickle():
    names = {}
    exec("from dstream.spark.sql.functions import *", names)
    assert names["round"](col="d", scale=1).node == F.round("d", 1).node
    assert names["desc_nulls_first"]("i").node == F.col("i").desc_nulls_first().node
    assert pickle.loads(pickle.dumps([F.upper, F.trim, F.asc])) == [F.upper, F.trim, F.asc]
    with pytest.raises(TypeError, match="substring"):
        F.substring("s")


@pytest.mark.parametrize(
    ("code", "wrong", "right"),
    [
        ("INVALID_ARGUMENT", F.regexp_replace("s", "a", "$"), F.regexp_replace("s", "a", "\\$")),
        ("INVALID_ARGUMENT", F.regexp_extract("s", "a", 1), F.regexp_extract("s", "a", 0)),
        ("INVALID_ARGUMENT", F.split("s", "{"), F.split("s", "\\{")),
        ("INVALID_ARGUMENT", F.date_format("ts", "d#"), F.date_format("ts", "d'#'")),
        ("UNSUPPORTED_FEATURE", F.date_format("ts", "YYYY"), F.date_format("ts", "yyyy")),
        ("UNSUPPORTED_FEATURE", F.date_format("ts", "dTH"), F.date_format("ts", "d'T'H")),
        ("UNSUPPORTED_FEATURE", F.to_utc_timestamp("ts", "Mars"), F.to_utc_timestamp("ts", "Europe/Paris")),
        ("INVALID_ARGUMENT", *(F.from_json("s", "a int", {"mode": mode}) for mode in ["DROPMALFORMED", "PERMISSIVE"])),
    ],
)
def test_what_would_fail_on_every_row_is_refused_when_built(code, wrong, right):
    with raises(code, kind=AnalysisException):
        resolve(wrong.node, SCOPE)
    assert len(evaluate([resolve(right.node, SCOPE)], storage.from_rows(comparing.ROWS, SCHEMA))) == len(comparing.ROWS)
