"""What a Python function gets and may return, how it fails, and whose it is."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from dstream import Checkpoint, StreamingContext, UserCodeError
from dstream.core.errors import format_failure
from dstream.expr import udfs
from dstream.expr.database import query
from dstream.expr.udf_values import WrongType, from_values, from_vector
from dstream.testing import rows
from tests import oracle
from tests.errors import raises

MOMENT = datetime.datetime(2024, 2, 29, 1, 2, 3, 4)
VALUES = {
    "boolean": True,
    "ubigint": 2**64 - 1,
    "double": 0.5,
    "decimal(6, 2)": Decimal("1.25"),
    "varchar": "é",
    "blob": b"\0",
    "date": MOMENT.date(),
    "time": MOMENT.time(),
    "timestamp": MOMENT,
    "timestamptz": MOMENT.replace(tzinfo=datetime.UTC),
    "interval": datetime.timedelta(2, 3),
    "interval[]": [datetime.timedelta(1), None],
    "struct(n int, tags varchar[])": {"n": None, "tags": ["a"]},
    "map(varchar, double[])": {"a": [1.5]},
}


@pytest.fixture
def ssc():
    with oracle.context() as ssc:
        yield ssc


def numbers(ssc, *values):
    return ssc.tableStream([pa.table({"n": pa.array(values, pa.int64())})])


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("kind", VALUES)
def test_values_of_each_type_go_out_and_come_back(ssc, kind, vectorized):
    seen = []
    ssc.registerFunction("make", lambda n: VALUES[kind] if n else None, kind)
    ssc.registerFunction("same", lambda value: value, kind, vectorized)
    ssc.registerFunction("keep", seen.append, "int")
    with udfs.scope(ssc._udfs, "test"):
        query("SELECT keep(same(make(range))) FROM range(2)")
    assert seen == [None, VALUES[kind]]


@pytest.mark.slow
def test_any_number_of_arguments(ssc):
    ssc.registerFunction("Total", lambda *values: sum(values), "bigint")
    ssc.registerFunction("current_price", lambda n, factor=2: n * factor, "bigint")
    items = f"total() AS a, TOTAL({', '.join('n' * 50)}) AS b, current_price(n) AS c, current_price(n, 3) AS d"
    assert rows(ssc.sql(f"SELECT {items} FROM t", t=numbers(ssc, 2))) == [{"a": 0, "b": 100, "c": 4, "d": 6}]


def test_a_sum_of_integers_is_an_integer(ssc):
    ssc.registerFunction("kind", lambda value: type(value).__name__, "varchar")
    assert rows(ssc.sql("SELECT kind(sum(n)) AS k FROM t", t=numbers(ssc, 2))) == [{"k": "int"}]


@pytest.mark.parametrize(
    "vector",
    [[1, None], pa.chunked_array([[1], [None]]), pd.Series([1, np.nan]), pd.Series([1, pd.NA], dtype=object)],
)
def test_kinds_of_vector(vector):
    assert from_vector(vector, pa.int32()).equals(pa.array([1, None], pa.int32()))


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (2.5, pa.int64()),
        ("1", pa.int64()),
        (True, pa.int64()),
        (300, pa.int8()),
        (1, pa.string()),
        (b"a", pa.string()),
        (1, pa.bool_()),
        (1, pa.timestamp("us")),
        (MOMENT, pa.date32()),
        (1.25, pa.decimal128(6, 2)),
        (Decimal("1.255"), pa.decimal128(6, 2)),
        ("ab", pa.list_(pa.string())),
        ([1.5], pa.list_(pa.int64())),
        ({"m": 1}, pa.struct({"n": pa.int64()})),
        ({"n": 1.5}, pa.map_(pa.string(), pa.int64())),
    ],
)
def test_a_result_of_another_type_is_never_cast(value, kind):
    with pytest.raises(WrongType):
        from_values([None, value], kind)
    with pytest.raises(WrongType):
        from_vector(pa.array([None, value]), kind)


def divide(n, password):
    return 6 // n


def divide_all(n, password):
    return [6 // each for each in n.to_pylist()]


@pytest.mark.parametrize(("fn", "line"), [(divide, "return 6 // n"), (divide_all, "6 // each")])
def test_a_failure_names_the_function_its_row_and_its_line(ssc, fn, line):
    ssc.registerFunction("share", fn, "bigint", vectorized=fn is divide_all)
    numbers(ssc, *range(-3000, 9)).select("share(n, 'hunter' || 2) AS s").toMemory()
    with raises("BATCH_FAILED", r"on share\(n=0, password=\*\*\*\).*ZeroDivision", cause="USER_CODE_FAILED") as caught:
        ssc.step()
    assert line in format_failure(caught.value)
    assert "hunter2" not in format_failure(caught.value)


@pytest.mark.parametrize(
    ("fn", "vectorized", "message"),
    [
        (lambda n: n / 2, False, r"f\(n=1\).*not the bigint that it declares: 0.5 is not a whole number"),
        (lambda n: n.to_numpy() / 2, True, r"f\(n=1\).*not the bigint"),
        (lambda n: n[1:], True, "returned 2 values for 3 rows"),
        (lambda n: 1, True, "returned one int for 3 rows"),
        (lambda n: next(iter(range(n, 2))), False, r"f\(n=2\).*StopIteration"),
    ],
)
def test_a_wrong_result(ssc, fn, vectorized, message):
    ssc.registerFunction("f", fn, "bigint", vectorized)
    with udfs.scope(ssc._udfs, "test"), pytest.raises(UserCodeError, match=message):
        query("SELECT f(range) FROM range(3)")


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        *(((name, abs, "int"), "INVALID_NAME") for name in ("Sum", "coalesce", "if", "now", "tumble", "select", "a b")),
        (("f", 1, "int"), "INVALID_ARGUMENT"),
        (("f", lambda *, n: n, "int"), "INVALID_ARGUMENT"),
        (("f", lambda: 1, "int", True), "INVALID_ARGUMENT"),
        *((("f", abs, returns), "INVALID_SCHEMA") for returns in ("number", "int, y int", int)),
    ],
)
def test_what_cannot_be_registered(ssc, arguments, code):
    with raises(code):
        ssc.registerFunction(*arguments)


def test_a_wrong_number_of_arguments_is_refused_as_the_job_is_built(ssc):
    ssc.registerFunction("f", abs, pa.int64())
    with raises("INVALID_EXPRESSION", r"f\(\) does not support the supplied arguments"):
        numbers(ssc, 1).select("f(n, n)")


def test_a_function_is_private_to_its_job(ssc):
    def build(context):
        return context.sql("SELECT max(f(n)) AS m, f(min(n)) AS l FROM t", t=numbers(context, -2)).toMemory()

    with oracle.context() as other, oracle.context() as without:
        ssc.registerFunction("f", abs, "bigint")
        other.registerFunction("f", lambda n: f"<{n}>", "varchar")
        views = [build(ssc), build(other)]
        with raises("INVALID_EXPRESSION", "Function with name f does not exist"):
            build(without)
        ssc.step(), other.step()
    assert [view.toArrow().to_pylist() for view in views] == [[{"m": 2, "l": 2}], [{"m": "<-2>", "l": "<-2>"}]]


def test_get_or_create_restores_functions(tmp_path):
    def setup():
        ssc = StreamingContext()
        ssc.registerFunction("f", lambda n: n + 1, "bigint")
        ssc.tableStream([pa.table({"n": [1]})] * 2).groupBy().agg("f(sum(f(n))) AS s").toMemory()
        return ssc

    for _ in range(2):
        with StreamingContext.getOrCreate(tmp_path, setup) as ssc:
            ssc.step()
    assert Checkpoint(tmp_path).state("results")["s"].tolist() == [5]


def test_a_stream_keeps_the_function_that_it_was_built_with(ssc):
    ssc.registerFunction("f", lambda n: n + 1, "bigint")
    earlier = numbers(ssc, 1).select("f(n) AS n")
    ssc.registerFunction("f", lambda n: n / 4, "double")
    assert rows(earlier.select("n", "f(n)")) == [{"n": 2, "f(n)": 0.5}]


def test_an_aggregate_of_appended_rows_keeps_its_state_when_a_function_is_edited(tmp_path):
    frames = [pa.table({"n": [1]}), pa.table({"n": [2]})]
    for fn in (lambda n: n * 10, lambda n: n * 100):
        with oracle.context(tmp_path) as ssc:
            ssc.registerFunction("f", fn, "bigint")
            ssc.tableStream(frames).groupBy().agg("sum(f(n)) AS total").named("total").toMemory()
            ssc.step()
    assert Checkpoint(tmp_path).state("total")["total"].tolist() == [210]
