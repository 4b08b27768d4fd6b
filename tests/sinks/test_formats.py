"""Other programs read back exactly what was written, in each format and under any `partitionBy` value."""

import json
import os
from pathlib import Path

import duckdb
import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from dstream import Checkpoint
from dstream.expr.database import query
from tests.errors import raises
from tests.sinks.conftest import Place

SCHEMA = {
    "id": "bigint",
    'a "b", c': "varchar",
    "x": "double",
    "price": "decimal(38, 9)",
    "ok": "boolean",
    "day": "date",
    "t": "timestamp",
    "zoned": "timestamptz",
    "tags": "varchar[]",
    "point": "struct(x int, y varchar)",
    "raw": "blob",
}
ROWS = r"""
    (9223372036854775807, E'é, "q"\r\nnext', '0.1', '12345678901234567890.123456789', true, '2024-02-29',
     '2024-01-01 00:00:00.000001', '2024-01-01 12:00:00+02', ['a,b', NULL], {'x': 1, 'y': ''}, 'a\xFF'),
    (-1, '', 'nan', '-1', false, '0001-01-01', 'infinity', '1969-12-31 23:59:59+00', [], {'x': NULL, 'y': 'z'}, ''),
    (NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL)
"""
AWKWARD = ["", " ", ".", "..", "../../up", "/abs", "a/b", "a%2Fb", "a\\b", "a=b", "a", "A", "NULL", "null", "*?[x]"]
AWKWARD += ["\0", "line\nbreak", "é", "e\u0301", "日本語" * 25, "x" * 253, "x.parquet", "_x", "a+b", "a b", None]


def write(place, table, **options):
    with place.context() as ssc:
        ssc.tableStream([table]).toFiles(place.url, storageOptions=place.options, **options)
        ssc.processAllAvailable()
    return Checkpoint(place.scratch / "ckpt").rejected()


@pytest.mark.parametrize(
    ("format", "reader"),
    [
        ("parquet", "read_parquet('{}/*.parquet')"),
        ("csv", "read_csv('{}/*.csv', columns={}, allow_quoted_nulls=false, strict_mode=false)"),
        ("json", "read_json('{}/*.json', columns={})"),
    ],
)
def test_every_type_is_read_back(local, format, reader):
    casts = ", ".join(f"col{at}::{kind}" for at, kind in enumerate(SCHEMA.values()))
    table = query(f"SELECT {casts} FROM (VALUES {ROWS})").rename_columns(list(SCHEMA))
    write(local, table, format=format)
    spelled = "SELECT COLUMNS(*)::varchar FROM "
    assert query(spelled + reader.format(local.url, SCHEMA)).equals(query(spelled + "t", t=table))


def test_a_csv_row_that_is_one_null_is_not_an_empty_line(local):
    write(local, pa.table({"n": [1, None, 2]}), format="csv")
    [file] = Path(local.url).glob("*.csv")
    assert pd.read_csv(file)["n"].fillna(0).tolist() == [1, 0, 2]


def test_a_text_file_has_one_line_for_each_row_that_fits_on_one(local):
    rejected = write(local, pa.table({"value": ["a", "", None, 'é,"', "two\nlines"]}), format="text")
    [file] = Path(local.url).glob("*.txt")
    assert file.read_bytes() == 'a\n\né,"\n'.encode()
    assert [json.loads(record)["value"] for record in rejected["record"]] == [None, "two\nlines"]
    assert Checkpoint(local.scratch / "ckpt").batches()[["rows_out", "rejected"]].sum().tolist() == [3, 2]


def test_event_time_stays_hidden(local):
    with local.context() as ssc:
        timed = ssc.tableStream([pd.DataFrame({"t": pd.to_datetime(["2020-01-01"])})]).withWatermark("t", 1)
        timed.toFiles(f"{local.url}/now")
        timed.toFiles(f"{local.url}/later", every="1m")
        ssc.processAllAvailable()
    assert [list(pd.read_parquet(f"{local.url}/{name}")) for name in ("now", "later")] == [["t"], ["t"]]


def test_any_value_gets_a_folder_of_its_own_inside_the_output(place):
    table = pa.table({"n": range(len(AWKWARD)), "k": AWKWARD})
    assert write(place, table, partitionBy="K").empty
    assert [name.count("/") for name in place.files()] == [1] * len(AWKWARD)
    assert sorted(os.listdir(place.scratch)) == (["ckpt", "out"] if place.storage.local else ["ckpt"])
    dataset = pyarrow.dataset.dataset(place.storage.root, filesystem=place.storage.fs, partitioning="hive")
    assert dataset.to_table().sort_by("n").equals(table)
    if place.storage.local:
        assert duckdb.sql(f"FROM '{place.url}/**/*.parquet' ORDER BY n").fetchall() == list(enumerate(AWKWARD))
        assert all(path.is_file() for path in Path(place.url).rglob("*.parquet"))


def test_a_value_that_no_folder_can_stand_for_is_rejected_whole(place):
    unfit = ["x" * 254, "x" * 100_000 + "1", "x" * 100_000 + "2", "/" * 90, "__HIVE_DEFAULT_PARTITION__"]
    rejected = write(place, pa.table({"n": range(6), "k": [*unfit, "fits"]}), partitionBy="k")
    assert place.numbers() == [5]
    assert [json.loads(record)["k"] for record in rejected["record"]] == unfit


def test_folders_that_are_too_long_together_are_rejected(place):
    values = ["x" * 250, "y"]
    rejected = write(place, pa.table({"n": [0, 1], **dict.fromkeys("abcd", values)}), partitionBy=list("abcd"))
    assert (place.numbers(), len(rejected)) == ([1], 1)


@pytest.mark.parametrize("format", ["parquet", "csv", "json"])
def test_several_typed_columns_make_nested_folders(local, format):
    table = query(
        "SELECT i AS n, DATE '2024-01-01' + (i % 2)::int AS day, nullif(i % 3, 0) AS k, "
        "TIMESTAMP '2024-01-01 10:30:00' AS t FROM range(40) r(i)"
    )
    write(local, table, format=format, partitionBy=["day", "k", "t"])
    assert len(list(Path(local.url).glob(f"day=2024-01-0?/k=*/t=*/*.{format}"))) == 6
    assert query(f"SELECT n, day, k, t::timestamp AS t FROM '{local.url}/**/*.{format}' ORDER BY n").equals(table)


class CaseFolding(MemoryFileSystem):
    """Like a Mac's disk."""

    protocol = "folding"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("folding://").lower())


def test_values_that_differ_in_case_stay_apart_where_names_do_not(tmp_path):
    fsspec.register_implementation("folding", CaseFolding, clobber=True)
    place = Place(f"folding://{tmp_path}/out", None, tmp_path)
    write(place, pa.table({"n": [0, 1], "k": ["a", "A"]}), partitionBy="k")
    assert [name.partition("/")[0] for name in place.files()] == ["k=%41", "k=a"]


@pytest.mark.parametrize(
    ("columns", "options", "code", "message"),
    [
        ("n", {"format": "orc"}, "INVALID_ARGUMENT", "parquet, csv, json, text"),
        ("n", {"format": "text"}, "INVALID_SCHEMA", "one varchar column"),
        ("n", {"ifExists": "overwrite"}, "INVALID_ARGUMENT", "ifExists must be"),
        ("n", {"every": "soon"}, "INVALID_DURATION", "not a duration"),
        ("to_days(n::int) AS span", {}, "UNSUPPORTED_TYPE", "span interval"),
        ("n", {"partitionBy": "k"}, "COLUMN_NOT_FOUND", "no column 'k'"),
        ("n", {"partitionBy": 3}, "INVALID_ARGUMENT", "name or a list"),
        ("n", {"partitionBy": "n"}, "INVALID_ARGUMENT", "leaves none"),
        ("n, n AS k", {"partitionBy": ["k", "K"]}, "INVALID_ARGUMENT", "twice"),
        ("n, [n] AS k", {"partitionBy": "k"}, "UNSUPPORTED_TYPE", "partitionBy cannot use"),
        ("n, n AS _k", {"partitionBy": "_k"}, "INVALID_NAME", "skip or misread"),
        ('n, n AS "../k"', {"partitionBy": "../k"}, "INVALID_NAME", "skip or misread"),
    ],
)
def test_what_cannot_be_written_is_refused_when_the_job_is_built(local, columns, options, code, message):
    with local.context() as ssc, raises(code, message):
        ssc.tableStream([pd.DataFrame({"n": [1]})]).select(columns).toFiles(local.url, **options)
    assert not os.path.exists(local.url)
