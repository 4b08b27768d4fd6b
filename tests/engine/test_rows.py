"""`where`, `select`, `withColumn` and `union`: what they refuse, and that fusing and pruning change no answer."""

import random
from datetime import datetime

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.engine.support import context, sales, totals
from tests.errors import raises

STEPS = [
    ("where", ["a % 3 <> 0"], "SELECT * FROM t WHERE a % 3 <> 0"),
    ("where", ["B IS NULL OR b > 2 -- note"], "SELECT * FROM t WHERE b IS NULL OR b > 2"),
    ("withColumn", ["a", "a + coalesce(b, 0)"], "SELECT * REPLACE (a + coalesce(b, 0) AS a) FROM t"),
    ("withColumn", ["c", "s.x::bigint"], "SELECT * REPLACE (s.x::bigint AS c) FROM t"),
    ("select", ["* REPLACE (c * 2 AS b)"], "SELECT * REPLACE (c * 2 AS b) FROM t"),
    ("select", ["b AS a, a AS b", "c", "s", "t"], "SELECT b AS a, a AS b, c, s, t FROM t"),
    ("select", ["* EXCLUDE (c)", "unnest([a, c]) AS c"], "SELECT * EXCLUDE (c), unnest([a, c]) AS c FROM t"),
]


@pytest.mark.parametrize("seed", range(12))
def test_a_chain_of_steps_equals_sql(seed, tmp_path):
    rng = random.Random(seed)
    numbers = {name: [rng.choice([None, *range(9)]) for _ in range(30)] for name in "abc"}
    expected = pa.table({**numbers, "s": [{"x": n} for n in range(30)], "t": [datetime(2020, 1, 1)] * 30})
    pq.write_table(expected, tmp_path / "rows.parquet")
    with context(tmp_path / "ckpt") as ssc:
        stream = ssc.fileStream(tmp_path / "rows.parquet", "parquet")
        for method, arguments, sql in rng.choices(STEPS, k=4):
            stream = getattr(stream.withWatermark("t", 0) if rng.random() < 0.1 else stream, method)(*arguments)
            expected = duckdb.from_arrow(expected).query("t", sql).to_arrow_table()
        column = rng.choice("abc")
        view = stream.select(column).toMemory()
        ssc.processAllAvailable()
    assert sorted(view.toArrow()[column].to_pylist(), key=str) == sorted(expected[column].to_pylist(), key=str)


def test_hidden_columns_never_show_and_odd_names_stay_names(tmp_path):
    name = 'unit "price"; DROP'
    with context(tmp_path) as ssc:
        rows = ssc.tableStream([pa.table({"t": [datetime(2020, 1, 1)], name: [7]})]).withWatermark("t", 0)
        view = rows.withColumn("order", "concat(*COLUMNS(*))").select(name, "order").toMemory()
        ssc.step()
    assert view.toArrow().to_pylist() == [{name: 7, "order": "2020-01-01 00:00:007"}]


def test_a_stream_with_two_readers_is_computed_once(tmp_path, master):
    with context(tmp_path, master) as ssc:
        drawn = ssc.tableStream(sales(3)).select("random() AS r")
        first, second = drawn.toMemory(), drawn.where("r >= 0").toMemory()
        ssc.processAllAvailable()
    assert first.toArrow() == second.toArrow()


def test_where_deletes_the_rows_of_an_updating_stream_that_stop_matching(tmp_path):
    with context(tmp_path) as ssc:
        middling = totals(ssc, 5).where("takings BETWEEN 1 AND 3").select("item", "takings > 0 AS sold")
        view, log = middling.toMemory(), middling.changes().toMemory()
        ssc.processAllAvailable()
    changes = log.toPandas().sort_values(["_batch", "item"])[["_batch", "item", "_deleted"]].values.tolist()
    assert changes == [[1, 0, False], [1, 1, False], [2, 2, False], [3, 0, True], [4, 1, True]]
    assert view.toArrow().to_pylist() == [{"item": 2, "sold": True}]


def test_union_matches_columns_by_name_and_widens_types(tmp_path):
    with context(tmp_path) as ssc:
        left = ssc.tableStream([pa.table({"a": pa.array([1], pa.int8()), "b": ["x"]})])
        view = left.union(ssc.tableStream([pa.table({"B": ["y"], "a": [1.5]})])).toMemory()
        with raises("INCOMPATIBLE_UNION", "has a as text in only one"):
            left.union(left.select("b AS a", "b"))
        ssc.step()
    assert view.toArrow().to_pylist() == [{"a": 1, "b": "x"}, {"a": 1.5, "b": "y"}]


def test_frames_are_never_cast_with_loss(tmp_path):
    big = 2**62 + 1
    with context(tmp_path) as ssc:
        frames = [pd.DataFrame({"n": pd.array([big, None], "Int64")}), pd.DataFrame({"n": []})]
        view = ssc.tableStream(frames).toMemory()
        ssc.processAllAvailable()
        assert view.toPandas()["n"].tolist() == [big, pd.NA]
        frames.append(pd.DataFrame({"n": [1.7]}))
        with raises("SCHEMA_MISMATCH", r"frame 2 of tableStream does not fit.*1\.7"):
            ssc.step()


REFUSED = [
    (lambda s: s.where("prise > 1"), "INVALID_EXPRESSION", r"prise(.|\n)*The columns are: item bigint, price bigint"),
    (lambda s: s.where("price"), "TYPE_MISMATCH", "true or false"),
    (lambda s: s.where("price >"), "PARSE_ERROR", "cannot parse"),
    (lambda s: s.where(lambda row: True), "INVALID_ARGUMENT", "takes SQL text"),
    (lambda s: s.where("true; DROP TABLE t"), "PARSE_ERROR", "cannot parse"),
    (lambda s: s.where("true; SELECT 1"), "PARSE_ERROR", "more than one statement"),
    (lambda s: s.where("true LIMIT 1"), "INVALID_EXPRESSION", "more than that"),
    (lambda s: s.select("DISTINCT item"), "INVALID_EXPRESSION", "more than that"),
    (lambda s: s.select("sum(price)"), "INVALID_EXPRESSION", "Use groupBy"),
    (lambda s: s.where("row_number() OVER () = 1"), "INVALID_EXPRESSION", "cannot use OVER"),
    (lambda s: s.where("price > (SELECT avg(price) FROM _ds_rows)"), "INVALID_EXPRESSION", "cannot read a table"),
    (lambda s: s.select("item", "price AS Item"), "DUPLICATE_COLUMN", "two columns are named"),
    (lambda s: s.withColumn("_ds_time", "1"), "INVALID_NAME", "cannot be a column's name"),
    (lambda s: s.withWatermark("price", "1s"), "TYPE_MISMATCH", "needs a timestamp"),
    (lambda s: s.groupBy().agg("count(*) AS n").foreachBatch(print), "UPDATING_INPUT_UNSUPPORTED", r"call changes\(\)"),
    (
        lambda s: s.groupBy().agg("count(*) AS n").where("n > random()"),
        "UPDATING_INPUT_UNSUPPORTED",
        r"withColumn\(\)",
    ),
]


@pytest.mark.parametrize(("build", "code", "message"), REFUSED)
def test_what_would_go_wrong_is_refused_when_the_job_is_built(tmp_path, build, code, message):
    with context(tmp_path) as ssc, raises(code, message):
        build(ssc.tableStream(sales(1)))
