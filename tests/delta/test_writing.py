"""`toDelta` into partitioned and existing tables, and how it keeps a table in order."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from deltalake import DeltaTable, Field, Schema

from dstream import Checkpoint
from dstream.connectors.delta import sink
from tests.delta.tables import FEED, Table, numbers, same
from tests.errors import raises
from tests.stores.places import bag, run

slow = pytest.mark.slow


def write(table, tables, **options):
    run(table.folder / "writer", tables, lambda rows: rows.toDelta(table.path, **options))


def rejected(table):
    return len(Checkpoint(table.folder / "writer/ckpt").rejected())


@pytest.mark.parametrize("key", [None, pytest.param("n", marks=slow)])
def test_partition_values_come_back_unchanged(table, key):
    keys = {
        "a s": ["a b%2F/é=+", "..", None],
        "d": [date(1, 1, 2), None, None],
        "t": [datetime(2024, 1, 2, 3, 4, 5, 6, UTC), None, None],
        "local": [datetime(2024, 1, 2, 3), None, None],
        "b": [True, False, None],
        "m": [Decimal("0.00000001"), Decimal(15), None],
    }
    rows = pa.table({"n": [1, 2, 3], **keys})
    write(table, [rows], partitionBy=list(keys), key=key)
    assert table.delta.metadata().partition_columns == list(keys)
    assert bag(table.rows()) == bag(table.follow()) == bag(rows.to_pylist())


@slow
@pytest.mark.parametrize("key", [None, "n"])
@pytest.mark.parametrize("properties", [None, FEED, {"delta.columnMapping.mode": "name"}])
def test_an_existing_table_keeps_its_own_layout(table, properties, key):
    table.append({"partition_by": "p", "configuration": properties}, other=["x"], p=["a"], n=[1])
    table.follow(changes=True)
    write(table, [{"n": [1, 2], "p": ["b", "c"]}], key=key, ifExists="append")
    first = [("x", "b", 1)] if key else [("x", "a", 1), (None, "b", 1)]
    assert bag(table.rows()) == bag(table.follow(changes=True)) == bag([*first, (None, "c", 2)])


@slow
@pytest.mark.parametrize("key", [None, "n"])
def test_rows_that_a_table_cannot_take_are_rejected(table, key):
    table.append({"partition_by": "p"}, n=[9], p=["a"])
    table.delta.alter.add_constraint({"big": "n > 5 AND p NOT IN ('f(x)', 'z')"})
    write(
        table, [{"n": [6, 1, None, 7, 8, 10], "p": ["b", "b", "b", "", "é" * 50, "f(x)"]}], key=key, ifExists="append"
    )
    assert (numbers(table.rows()), rejected(table)) == ([6, 9], 5)


@slow
def test_any_other_constraint_stops_the_job_until_the_table_is_fixed(table):
    frames = [pa.table({"n": [n]}) for n in (2, 4, 5)]
    with table.context() as ssc:
        ssc.tableStream(frames).toDelta(table.path)
        ssc.step()
        table.delta.alter.add_constraint({"even": "n % 2 = 0"})
        with raises("WRITE_FAILED", "batch 2"):
            ssc.processAllAvailable()
    assert numbers(table.rows()) == [2, 4]
    table.delta.alter.drop_constraint("even")
    run(table.folder, frames, lambda rows: rows.toDelta(table.path))
    assert numbers(table.rows()) == [2, 4, 5]


@slow
def test_a_generated_partition_column_is_filled_in(table):
    twice = Field("twice", "long", metadata={"delta.generationExpression": "n * 2"})
    DeltaTable.create(table.path, Schema([Field("n", "long"), twice]), partition_by="twice")
    write(table, [{"n": [1]}, {"n": [2]}])
    assert bag(table.rows()) == bag([(1, 2), (2, 4)])


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"partitionBy": "x"}, "UNSUPPORTED_TYPE"),
        ({"partitionBy": ["n", "x"]}, "INVALID_ARGUMENT"),
        ({"partitionBy": "n"}, "INCOMPATIBLE_TARGET"),
        ({"key": "n"}, "INCOMPATIBLE_TARGET"),
    ],
)
def test_options_that_do_not_fit_are_refused(table, options, code):
    table.append({"configuration": {"delta.appendOnly": "true"}}, n=[1], x=[0.5])
    with raises(code):
        write(table, [{"n": [2], "x": [0.5]}], ifExists="append", **options)


@pytest.mark.parametrize("key", [None, "t"])
def test_nanoseconds_are_kept_to_the_microsecond(table, key):
    times = pa.array([1001, 1002], pa.timestamp("ns"))
    write(table, [{"t": times, "l": pa.ListArray.from_arrays([0, 1, 2], times)}], key=key)
    time = datetime(1970, 1, 1, microsecond=1)
    assert table.rows() == [{"t": time, "l": [time]}] * (1 if key else 2)


@slow
@pytest.mark.parametrize("key", [None, "n"])
def test_small_files_are_compacted_and_a_reader_sees_nothing_of_it(table, key, monkeypatch):
    monkeypatch.setattr(sink, "_COMPACTION_BATCHES", 10)
    monkeypatch.setattr(sink, "_CHECKPOINT_BATCHES", 20)
    frames = [{"n": [2 * n, 2 * n + 1], "p": ["a b", None]} for n in range(23)]
    write(table, frames[:1], partitionBy="p", key=key)
    table.follow()
    for batches in (10, 11, 23):
        write(table, frames[:batches], key=key)
    assert len(table.delta.file_uris()) == 6
    assert len(list(table.path.glob("_delta_log/*.checkpoint.parquet"))) == (2 if key else 1)
    assert numbers(table.follow()) == numbers(table.rows()) == list(range(46))
    write(table, frames, key=key)
    assert len(table.rows()) == 46


@slow
def test_a_compaction_that_fails_does_not_stop_the_job(table, monkeypatch, caplog):
    monkeypatch.setattr(sink, "_COMPACTION_BATCHES", 9)
    frames = [{"n": [n]} for n in range(11)]
    write(table, frames[:1])
    next(table.path.glob("*.parquet")).write_bytes(b"damaged")
    write(table, frames)
    assert "was not compacted" in caplog.text
    assert len(table.delta.file_uris()) == 11


@slow
@pytest.mark.parametrize("columns", [("k", "c"), ("c",), ("k", "c AS _change_type")])
def test_the_next_job_follows_a_table_of_an_updating_stream(table, columns):
    frames = []
    writer = Table(table.path, table.folder / "writer")
    with writer.context() as first:
        counts = first.tableStream(frames, "k bigint").groupBy("k").agg("count(*) AS c")
        counts.where("c <> 3").select(*columns).toDelta(table.path)
        first.processAllAvailable()
        with table.job(changes=True) as (second, view):
            for keys in ([1, 2, None], [1, None], [1, 2], [1, None, 2]):
                frames.append(pa.table({"k": keys}))
                first.processAllAvailable(), second.processAllAvailable()
                assert same(view, table.rows())
    assert len(table.rows()) == 1
