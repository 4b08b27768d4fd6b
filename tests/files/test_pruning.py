"""Leaving a column unparsed never changes another's values, however the SQL comes to name it."""

import json

import pyarrow as pa
import pytest

from tests.oracle import sql

ROWS = [{"n": 1, "s": "a", "u": {"x": -4, "u": 5}, "l": [1, 2]}, {"n": 2, "s": "b", "u": {"x": 9, "u": 6}, "l": [3]}]


@pytest.mark.parametrize(
    "items",
    [
        "s.upper() AS x",
        "U.x.abs().sqrt() AS x",
        "u.*",
        "*, u.* EXCLUDE (u)",
        "unnest(u)",
        "* RENAME (s AS x)",
        "* EXCLUDE (u), n AS u, N + 1 AS x",
        "n + 1 AS m, m * 2 AS x",
        "[item + n FOR item IN l] AS x",
        "(SELECT item FROM unnest(l) t(item) ORDER BY item LIMIT 1) AS x",
        "COLUMNS('^n$') AS x",
        "#2 AS x",
    ],
)
def test_one_column_of_a_select_is_what_sql_gives(bench, items):
    bench.write("a", "".join(json.dumps(row) + "\n" for row in ROWS))
    bench.read("json", then=lambda rows: rows.select(items).select("x"))
    assert bench.values() == sql(f"SELECT {items} FROM t", t=pa.Table.from_pylist(ROWS))["x"].to_pylist()


def test_a_column_that_only_a_condition_calls_a_method_of_is_parsed(bench):
    bench.write("a", "n,s\n1,a\n2,b\n")
    assert bench.read("csv", then=lambda rows: rows.where("S.starts_with('b')").select("n")) == [(2,)]


def test_a_struct_can_be_spread_under_a_watermark(bench):
    bench.write("a", '{"t": "2024-01-01", "u": {"x": 1}}\n')
    assert bench.read("json", then=lambda rows: rows.withWatermark("t", 0).select("u.*")) == [(1,)]
