"""Columns, casts, SQL text, types and udfs, against PySpark's recorded answers and inside a job."""

import functools
import importlib
import operator

import pyarrow as pa
import pytest

from dstream import StreamingContext, testing
from dstream.spark.errors import AnalysisException, ParseException
from dstream.spark.expressions import storage, tree
from dstream.spark.expressions.ddl import parse_schema
from dstream.spark.expressions.evaluation import evaluate
from dstream.spark.expressions.resolver import bind, resolve, resolve_all
from dstream.spark.expressions.values import Scope, Value, attributes_of
from dstream.spark.sql import functions as F
from dstream.spark.sql import types as T
from dstream.spark.sql.window import Window
from tests.errors import raises
from tests.spark.expressions import comparing

SCHEMA = parse_schema(comparing.SCHEMA)
SCOPE = Scope(attributes_of(SCHEMA))
SLOW = ["operators", "casts", "numbers", "names", "udfs"]


def cases(name):
    return importlib.import_module(f"tests.spark.expressions.cases_{name}")


def values_of(column, schema, rows):
    schema = parse_schema(schema)
    value = resolve(column.node, Scope(attributes_of(schema)))
    return storage.to_python(evaluate([value], storage.from_rows(rows, schema))[0], value.type)


@pytest.mark.parametrize(
    "name", ["sql", "text", "zones", "types", *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]
)
def test_answers_are_those_of_pyspark(name):
    assert not (found := comparing.differences(cases(name))), "\n".join(found)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sql", "casts", "operators"])
def test_a_job_takes_the_sql_and_gives_the_same_values(name):
    """A step parses its SQL and writes it out again, and has its own rules for the names of Python functions."""
    module, table, values = cases(name), storage.from_rows(comparing.ROWS, SCHEMA), []
    for source in module.CASES:
        answer = comparing.answer(source, module, {})
        if isinstance(answer, list) and comparing.FAILS not in answer[3]:
            values.append(resolve(comparing.build(source, module, F, T, Window).node, SCOPE))
    values = [value for value in values if not value.find("aggregate", "over") and "current" not in value.name]
    values.append(resolve(F.udf(lambda r: r and r.v)("r").try_cast("int").node, SCOPE))
    assert len(values) > 100
    ssc = StreamingContext()
    for function in {function for value in values for function in value.python_functions}:
        ssc.registerFunction(function.name, function.fn, storage.arrow_type(function.returns), vectorized=True)
    stream = ssc.tableStream([table]).select(*(f"{value} AS c{at}" for at, value in enumerate(values)))
    expected = evaluate(values, table)
    got = pa.Table.from_pylist(testing.rows(stream), expected.schema)
    assert [
        value.name for at, value in enumerate(values) if repr(got[at].to_pylist()) != repr(expected[at].to_pylist())
    ] == []


def test_a_bound_column_is_found_after_a_join_where_its_name_is_ambiguous():
    left, right = (attributes_of(parse_schema(f"k {kind}"), side) for side, kind in [("l", "int"), ("r", "date")])
    both = Scope([*left, *right])
    assert resolve(bind(tree.Name(("K",)), Scope(right)), both).type == T.DateType()
    assert [value.type for value in resolve_all([F.col("l.*").node, F.col("R.k").node], both)] == [
        T.IntegerType(),
        T.DateType(),
    ]
    with raises("INVALID_EXPRESSION", "ambiguous", kind=AnalysisException):
        resolve(F.col("k").node, both)
    with raises("COLUMN_NOT_FOUND", "another DataFrame", kind=AnalysisException):
        resolve(bind(tree.Name(("k",)), Scope(right)), Scope(left))


def test_a_planner_can_put_a_column_where_an_aggregate_was():
    def substitute(value):
        return Value("total", value.type) if value.kind == "aggregate" else value

    value = resolve(F.expr("sum(l) + l").node, Scope(SCOPE.attributes, substitute=substitute))
    assert (value.name, value.sql) == ("(sum(l) + l)", '(total + "l")')


def test_a_column_named_like_a_keyword_is_read_in_backquotes():
    with raises("PARSE_ERROR", "backquotes", kind=ParseException):
        F.expr("from + 1")
    assert values_of(F.expr("`from` + 1"), "from int", [(1,)]) == [2]


@pytest.mark.parametrize(
    ("make", "missing"),
    [
        (lambda: F.expr("nothing(i)"), "the function nothing"),
        (lambda: F.col("s").cast("interval day"), "text to an interval"),
        (lambda: F.col("s").cast("variant"), "VARIANT"),
        (lambda: F.expr("i IN (SELECT 1)"), "SELECT 1"),
        (lambda: F.pandas_udf(len, "int", F.PandasUDFType.GROUPED_AGG), "pandas_udf of groups"),
    ],
)
def test_what_is_missing_is_named(make, missing):
    with raises("UNSUPPORTED_FEATURE", missing, kind=AnalysisException):
        resolve(make().node, SCOPE)


def test_a_bad_like_pattern_is_refused_before_any_row():
    with raises("INVALID_EXPRESSION", "Double it", kind=AnalysisException):
        resolve(F.col("s").like(r"\d%").node, SCOPE)
    assert values_of(F.col("s").like(r"\\d%"), "s string", [(r"\d1",), ("1",)]) == [True, False]


def test_sql_grows_in_step_with_a_chain_and_too_deep_a_chain_is_refused():
    for link in (operator.truediv, operator.mod, lambda a, b: a.cast("string").cast("double") + b):
        assert len(resolve(functools.reduce(link, [F.col("d")] * 16).node, SCOPE).sql) < 50_000
    with raises("LIMIT_EXCEEDED", "isin", kind=AnalysisException):
        resolve(functools.reduce(operator.or_, [F.col("i") == n for n in range(5000)]).node, SCOPE)
    assert values_of(F.col("i").isin(list(range(5000))), "i int", [(4999,), (5000,)]) == [True, False]


def test_a_udf_is_called_once_for_a_row_though_a_cast_reads_it_often():
    def count(calls=[]):  # noqa: B006
        calls.append(1)
        return str(len(calls))

    assert values_of(F.udf(count)().cast("int"), "i int", [(0,)] * 3) == [1, 2, 3]


def test_udfs_of_one_name_stay_apart_and_one_that_is_made_again_keeps_its_sql():
    def adding(amount):
        return F.udf(lambda i: i + amount, "int")("i")

    assert values_of(adding(1) * adding(2), "i int", [(2,)]) == [12]
    assert resolve(adding(2).node, SCOPE).sql == resolve(adding(2).node, SCOPE).sql


@pytest.mark.slow
def test_a_pandas_udf_may_take_an_iterator():
    def products(batches) -> "Iterator[pd.Series]":  # noqa: F821
        for a, b in batches:
            yield a * b

    assert values_of(F.pandas_udf(products, "long")("i", "i"), "i int", [(2,), (3,)]) == [4, 9]
