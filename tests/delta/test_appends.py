"""`deltaStream`: a snapshot and then appends, and what it says when it cannot go on."""

import re
import shutil
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import WriterProperties

from dstream import tumbling
from tests.cli.support import dstream
from tests.delta.tables import numbers, same
from tests.errors import raises
from tests.stores.places import Delta

slow = pytest.mark.slow


def reset_in(error):
    return re.search(r"--reset (\S+)", str(error.value))[1]


def test_a_snapshot_then_appends_and_nothing_for_a_compaction(table):
    table.append(n=[1, 2]), table.append(n=[3])
    table.delta.delete("n = 1")
    with table.job() as (ssc, view):
        ssc.processAllAvailable()
        table.append(n=[4])
        assert table.delta.optimize.compact()["numFilesRemoved"] == 3
        table.append(n=[5])
        ssc.processAllAvailable()
        assert same(view, table.rows())
        assert ssc.step() is None
    table.append(n=[6])
    assert numbers(table.follow()) == [2, 3, 4, 5, 6]


@slow
@pytest.mark.parametrize("group_rows", [70, 10_000])
def test_a_large_snapshot_or_commit_is_split_through_restarts(table, group_rows):
    options = {"writer_properties": WriterProperties(max_row_group_size=group_rows)}
    table.append(options, n=range(1000))
    sizes = []
    for run in range(100):
        with table.job(batch_bytes=3000, partitions=1 + run % 3) as (ssc, view):
            if not (progress := ssc.step()):
                assert numbers(view.toArrow().to_pylist()) == list(range(2000))
                break
            sizes.append(progress.input_bytes)
        if run == 0:
            table.append(options, n=range(1000, 2000))
            table.delta.optimize.compact()
    assert 4 <= len(sizes) < 20
    assert max(sizes) <= 3010


@slow
@pytest.mark.parametrize(("start", "expected"), [(0, [1, 2, 3]), (1, [2, 3]), (2, [3]), ("latest", [3])])
def test_a_starting_version_counts_only_for_a_new_job(table, start, expected):
    table.append(n=[1]), table.append(n=[2])
    table.follow(startingVersion=start)
    table.append(n=[3])
    assert numbers(table.follow(startingVersion=start)) == expected


def test_bad_arguments_are_refused(table):
    with raises("PATH_NOT_FOUND"):
        table.follow()
    table.append(n=[1])
    for options in ({"startingVersion": -1}, {"changes": "yes"}, {"changes": True, "skipChangeCommits": True}):
        with raises("INVALID_ARGUMENT"):
            table.follow(**options)
    with raises("OFFSET_OUT_OF_RANGE"):
        table.follow(startingVersion=2)


def test_partition_columns_and_nested_values_are_read_as_deltalake_reads_them(table):
    keys = {
        "s": ["a b%2F/é=", None],
        "d": [date(2024, 1, 2), None],
        "t": [datetime(2024, 1, 2, 3, 4, 5, 6, UTC), None],
        "local": [datetime(2024, 1, 2, 3), None],
        "b": [True, False],
        "m": [Decimal("1.50"), None],
    }
    maps = pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int8()))
    table.append({"partition_by": list(keys)}, **keys, n=[1, 2], l=[[{"x": b"1"}], []], map=maps)
    assert sorted(table.follow(), key=lambda row: row["n"]) == table.rows("SELECT * FROM t ORDER BY n")


@pytest.mark.parametrize(("column", "read"), [("n", [["n"]]), ("p", [])])
def test_only_the_columns_that_are_needed_are_read(table, column, read, monkeypatch):
    table.append({"partition_by": "p"}, n=[1, 1], wide=["x", "y"], p=[1, 1])
    asked, real = [], pq.ParquetFile.read_row_groups
    spy = lambda file, groups, names, **options: asked.append(names) or real(file, groups, names, **options)  # noqa: E731
    monkeypatch.setattr(pq.ParquetFile, "read_row_groups", spy)
    with table.context() as ssc:
        view = ssc.deltaStream(table.path).groupBy().agg(f"sum({column}) AS total").toMemory()
        ssc.processAllAvailable()
        assert (same(view, [(2,)]), asked) == (True, read)


def test_history_is_not_late_whatever_the_order_of_its_files(table):
    for day in (3, 1, 2):
        table.append(t=[datetime(2024, 1, day)] * 2)
    with table.context(batch_bytes=700) as ssc:
        days = ssc.deltaStream(table.path).withWatermark("t", "1s").groupBy(window=tumbling("1d"))
        view = days.agg("count(*) AS n").select("n").toMemory()
        ssc.processAllAvailable(finish=True)
        assert same(view, [(2,)] * 3)
    assert len(list((table.folder / "ckpt/commits").iterdir())) > 3


@slow
@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda table: table.delta.delete("n = 1"), "DELETE"),
        (lambda table: table.delta.update({"n": "n + 10"}), "UPDATE"),
        (lambda table: table.append({"mode": "overwrite"}, n=[9]), "WRITE"),
        (lambda table: table.delta.restore(0), "RESTORE"),
    ],
)
def test_a_change_stops_the_job_and_both_remedies_work(table, change, name):
    table.append(n=[1, 2])
    table.follow()
    table.append(n=[3]), change(table), table.append(n=[4])
    with raises("TABLE_CHANGED", f"(?s)version 2 .*{name}.*changes=True"):
        table.follow()
    with raises("INCOMPATIBLE_STATE", "changes=True"):
        table.follow(changes=True)
    assert numbers(table.follow(skipChangeCommits=True)) == [1, 2, 3, 4]
    shutil.rmtree(table.folder / "ckpt")
    assert numbers(table.follow(changes=True)) == numbers(table.rows())


def vacuumed(table):
    table.append(n=[3])
    table.delta.optimize.compact()
    table.delta.vacuum(0, dry_run=False, enforce_retention_duration=False)


def cleaned(table):
    table.append(n=[3]), table.append(n=[4])
    table.delta.create_checkpoint()
    for version in range(3):
        table.entry(version).unlink()


def replaced(table):
    shutil.rmtree(table.path)
    for n in (5, 6, 7):
        table.append(n=[n])


def set_back(table):
    table.entry(1).unlink()


def set_back_and_written(table):
    set_back(table), table.append(n=[8]), table.append(n=[9])


@slow
@pytest.mark.parametrize("changes", [False, True])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (vacuumed, "VACUUM"),
        (cleaned, "cleaned"),
        (replaced, "replaced"),
        (set_back, "backup"),
        (set_back_and_written, "backup"),
    ],
)
def test_lost_history_is_named_and_the_remedy_works(table, fault, message, changes, reset):
    table.append(n=[1]), table.append(n=[2])
    with table.job(changes=changes) as (ssc, _):
        ssc.processAllAvailable()
        fault(table)
        with raises("HISTORY_MISSING", message):
            ssc.processAllAvailable()
    with raises("HISTORY_MISSING", message) as error:
        table.follow(changes=changes)
    assert "--replan" not in str(error.value)
    reset(reset_in(error))
    table.follow(changes=changes, startingVersion=None if changes else "latest")
    reset()
    table.append(n=[10])
    assert numbers(table.follow(changes=changes)) == (numbers(table.rows()) if changes else [1, 2, 10])


@slow
def test_a_new_column_stops_the_job_until_it_is_started_again(table):
    table.append(n=[1], s=[{"a": 1}])
    with table.context() as ssc:
        ssc.deltaStream(table.path).toFiles(table.folder / "out", "json")
        ssc.processAllAvailable()
        table.append(n=[2], s=[{"a": 2}])
        table.append({"schema_mode": "merge"}, n=[3], s=[{"a": 3, "b": 4}], m=[5])
        with raises("SCHEMA_MISMATCH", "(?s)gained the column s.b.*Start the job again"):
            ssc.processAllAvailable()
    with table.context() as ssc:
        (rows := ssc.deltaStream(table.path)).toFiles(table.folder / "out", "json")
        view = rows.toMemory()
        ssc.processAllAvailable()
        assert view.toArrow().to_pylist() == [{"n": 3, "s": {"a": 3, "b": 4}, "m": 5}]
    shutil.rmtree(table.folder / "ckpt")
    assert sorted(table.follow(), key=lambda row: row["n"]) == table.rows("SELECT * FROM t ORDER BY n")


def test_old_files_are_never_read_as_another_type(table):
    table.append(n=[1])
    table.append({"mode": "overwrite", "schema_mode": "overwrite"}, n=["a"])
    with raises("SCHEMA_MISMATCH", "changed n from long to string"):
        table.follow(startingVersion=0)


@slow
def test_a_replay_gives_the_same_batches(table):
    (table.folder / "job.py").write_text(
        "from dstream import StreamingContext\n"
        "ssc = StreamingContext()\n"
        "ssc.deltaStream('t', changes=True).changes().toFiles('changes')\n"
        "ssc.deltaStream('t', skipChangeCommits=True).toFiles('appends')\n"
        "ssc.start()\n"
    )
    for n in (1, 3):
        table.append(n=[n, n + 1])
        table.delta.delete(f"n = {n - 1}")
        dstream(table.folder, "run", "job.py", "--checkpoint", "ckpt", "--until-idle")
    table.append(n=[9])
    table.delta.optimize.compact()
    shown, _ = dstream(
        table.folder, "replay", "job.py", "--checkpoint", "ckpt", "--from", 0, "--into", "again", "--diff"
    )
    assert shown.endswith("No difference.\n")


@slow
def test_the_file_source_names_this_one(table):
    table.append(n=[1])
    with raises("READ_FAILED", "deltaStream") as error, table.context() as ssc:
        ssc.fileStream(table.path, "parquet")
    with table.context() as ssc:
        view = ssc.deltaStream(re.search(r"deltaStream\('(.*)'\)", str(error.value))[1]).toMemory()
        ssc.processAllAvailable()
        assert same(view, [(1,)])


@slow
def test_on_s3_with_workers(minio, bucket, client, tmp_path):
    from tests.stores.places import context

    place, frames = Delta(bucket, minio), [pa.table({"k": [k % 3 for k in range(n, n + 4)]}) for n in range(3)]
    for batches in (1, 3):
        with context(tmp_path / "first", client) as ssc:
            rows = ssc.tableStream(frames[:batches]).withColumn("p", "'a %/' || k")
            place.write(rows, "rows", partitionBy="p")
            place.write(rows.groupBy("k").agg("count(*) AS n"), "counts")
            ssc.processAllAvailable()
        with context(tmp_path / "second", client) as ssc:
            views = {
                name: ssc.deltaStream(f"{bucket}/{name}", name == "counts", storageOptions=minio).toMemory()
                for name in ("rows", "counts")
            }
            ssc.processAllAvailable()
            assert all(same(view, place.read(name)) for name, view in views.items())
    assert len(place.read("rows")) == 12
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"testsecret" in path.read_bytes()]
