"""A schema is inferred once, and a column that comes, goes or changes is never passed over in silence."""

import ast
import json
import re
from datetime import UTC, date, datetime
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest

from dstream import StreamingContext
from dstream.expr.schemas import parse_schema
from tests.errors import raises
from tests.files.test_growing import parquet


def file_of(format, **columns):
    rows = pa.table(columns).to_pylist()
    if format == "csv":
        lines = [columns, *(("" if value is None else str(value) for value in row.values()) for row in rows)]
        return "".join(",".join(line) + "\n" for line in lines)
    return parquet(pa.table(columns)) if format == "parquet" else "".join(json.dumps(row) + "\n" for row in rows)


def test_csv_types_are_the_narrowest_that_change_no_value(bench, caplog):
    bench.write("1", "i,x,zip,id,b,t,z,mixed\n1,1,01234,1,true,2024-01-05,2024-01-05 10:00+02,1\n")
    bench.write(
        "2",
        f"I,x,zip,id,b,t,z,mixed,new\nNA,1.5,1,{2**64},,2024-01-05 10:00,,2,8:30\n,,,,,,,3,\n,,,,,,,4,\n"
        + ",,,,,,,n.a.,\n,,,,,,,tbd,\n",
    )
    bench.start("csv")
    assert bench.stream.schema == parse_schema(
        "i bigint, x double, zip varchar, id decimal(38, 0), b boolean, t timestamp, z timestamptz, mixed varchar, "
        "new time"
    )
    assert "mixed is mostly numbers, but is read as text" in caplog.text


def test_json_types_are_inferred_at_any_depth_and_past_bad_lines(bench):
    first = {"n": 1, "code": "7", "at": "2024-01-05T10:00:00Z", "user": {"tags": [], "Age": 1}, "any": 1}
    second = {"N": 1.5, "user": {"tags": ["a"], "age": 2}, "any": "a", "by": {f"k{n}": n for n in range(300)}}
    bench.write("a", f"{json.dumps(first)}\nnonsense\n{json.dumps(second)}\n")
    assert len(bench.read("json")) == 2
    assert bench.stream.schema == parse_schema(
        'n double, code varchar, "at" timestamptz, "user" struct(tags varchar[], Age bigint), "any" varchar, '
        '"by" map(varchar, bigint)'
    )


@pytest.mark.parametrize("format", ["csv", "json", "parquet"])
def test_the_schema_is_inferred_once_and_a_value_that_does_not_fit_stops_the_job(bench, format):
    bench.write("1", file_of(format, n=[1]))
    bench.read(format)
    (bench.folder / "1").unlink()
    bench.write("2", file_of(format, n=[2.0, 2.5]))
    with raises("SCHEMA_MISMATCH", "n needs double, not bigint"):
        bench.read(format)
    assert bench.stream.schema == parse_schema("n bigint")
    assert bench.read(format, "n bigint") == [(1,), (2,)]
    assert "2.5" in bench.rejected()["record"].item()


@pytest.mark.parametrize("format", ["csv", "json"])
def test_a_column_that_starts_all_null_is_said_and_loses_nothing(bench, caplog, format):
    bench.write("1", file_of(format, n=[1], late=[None]))
    bench.read(format)
    assert "no value shows the type of late" in caplog.text
    bench.write("2", file_of(format, n=[2], late=[1.5]))
    assert bench.read(format) == [(1, None), (2, "1.5")]


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_a_column_that_appears_later_stops_the_job_until_the_user_chooses(bench, format):
    bench.write("1", file_of(format, n=[1]))
    bench.read(format)
    bench.write("2", file_of(format, n=[2], extra=["x"]))
    with raises("SCHEMA_MISMATCH", r"""(?s)in/2 has outgrown.*'extra' is new.*schema="n bigint"\s"""):
        bench.read(format)
    assert bench.read(format, "n bigint") == [(1,), (2,)]


def test_a_json_key_that_appears_later_stops_the_job_once_it_has_a_value(bench):
    bench.write("1", '{"n":1,"s":{"a":1}}\n')
    bench.read("json")
    bench.write("2", '{"n":2,"extra":null}\n')
    assert [n for n, _ in bench.read("json")] == [1, 2]
    bench.write("3", '{"n":3,"extra":"x"}\n{"n":4,"s":{"b":1}}\n')
    with raises("SCHEMA_MISMATCH", r'schema="n bigint, s struct\(a bigint, b bigint\), extra varchar"'):
        bench.read("json")


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_a_missing_column_is_said_and_one_that_may_be_renamed_stops_the_job(bench, caplog, format):
    bench.write("1", file_of(format, n=[1]))
    assert bench.read(format, "n int, price int") == [(1, None)]
    assert "in/1 has no column price" in caplog.text
    bench.write("2", file_of(format, n=[2], cost=[5]))
    with raises("READ_FAILED", r"(?s)no column 'price', but has 'cost'.*allowMissingColumns"):
        bench.read(format, "n int, price int")
    assert bench.read(format, "n int, price int", allowMissingColumns=True)[1:] == [(2, None)]


def test_a_json_key_that_may_be_renamed_is_said(bench, caplog):
    bench.write("1", '{"n":1,"cost":5}\n')
    assert bench.read("json", "n int, price int") == [(1, None)]
    assert "lack the key price, which is read as null, and have keys that the schema lacks, such as cost" in caplog.text


@pytest.mark.parametrize("format", ["csv", "json", "parquet"])
def test_awkward_names_stay_names(bench, format):
    names = ["a.b", "a/b~", "it's", "*", "0", "é"]
    bench.write("it's [a]*", file_of(format, **{name: [at] for at, name in enumerate(names)}))
    assert bench.read(format, **({"header": True} if format == "csv" else {})) == [(0, 1, 2, 3, 4, 5)]
    assert bench.stream.columns == names


@pytest.mark.parametrize("format", ["csv", "json", "parquet"])
def test_what_to_files_writes_is_read_back(bench, format):
    columns = {
        "s": ['a,"b"\nc', "", None],
        "x": [1.234, None, -1e300],
        "d": pa.array([Decimal("1.10"), None, Decimal("12345678901234567890.01")], pa.decimal128(30, 2)),
        "t": [datetime(2024, 1, 5, 1, 2, 3, 4, UTC), None, None],
        "l": [[{"a": "x, y"}], [], None],
        "n": [1, 2, 3],
        "city": ["a/b c", None, "NA"],
        "day": [date(2024, 1, day) for day in (1, 2, 3)],
    }
    with StreamingContext() as ssc:
        written = ssc.tableStream([pa.table(columns)])
        written.toFiles(bench.folder, format, partitionBy=["day", "city"])
        ssc.processAllAvailable()
    assert bench.read(format, written.schema) == list(zip(*pa.table(columns).to_pydict().values(), strict=True))
    inferred = bench.context().fileStream(bench.folder, format).schema
    assert [inferred.field(name).type for name in ("day", "city")] == [pa.date32(), pa.string()]


def test_a_folder_value_that_does_not_fit_stops_the_job(bench):
    bench.write("k=x/a", "n\n1\n")
    with raises("READ_FAILED", 'folder whose k "x" does not fit integer'):
        bench.read("csv", "n int, k int")


def test_a_row_of_nulls_that_to_files_wrote_is_read_back(bench):
    with StreamingContext() as ssc:
        ssc.tableStream([pa.table({"s": ["", None, "a"], "n": ["1", None, "2"]})]).toFiles(bench.folder, "csv")
        ssc.processAllAvailable()
    assert bench.read("csv", "s varchar, n int") == [("", 1), (None, None), ("a", 2)]


def test_a_reserved_word_can_name_a_column_or_a_field():
    schema = parse_schema(
        "at timestamp with time zone, End double precision, u struct(order int, \"a, from b\" int), e enum('x, to y')"
    )
    assert schema.names == ["at", "End", "u", "e"]
    assert schema.field("u").type.names == ["order", "a, from b"]


def test_the_schema_that_an_error_offers_can_be_pasted(bench):
    bench.write("1", "Order ID,end\n1,2\n")
    bench.read("csv")
    bench.write("2", "Order ID,end,new\n3,4,5\n")
    with raises("SCHEMA_MISMATCH") as raised:
        bench.read("csv")
    offered = ast.literal_eval(re.search(r'schema=(".*")', str(raised.value))[1])
    assert bench.read("csv", offered)[-1] == (3, 4, 5)


def test_the_unnamed_index_of_a_pandas_frame_is_no_column(bench):
    frame = pd.DataFrame({"n": [1, 2, 3, 4]})
    for name in "12":
        bench.write(name, frame[frame["n"] != 2].to_parquet())
        bench.read("parquet")
    assert bench.rows() == [(1,), (3,), (4,)] * 2
