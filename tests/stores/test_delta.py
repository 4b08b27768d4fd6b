"""What is particular to Delta Lake."""

import math
import os
import pickle
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
import s3fs

from dstream.testing import jobOf
from tests.errors import raises
from tests.stores.places import bag, context, run

VALUES = {
    "255::utinyint": 255,
    "18446744073709551615::ubigint": Decimal(2**64 - 1),
    "1.25": Decimal("1.25"),
    "'-inf'::double": -math.inf,
    "'a' || chr(0)": "a\0",
    "'b'::enum('a', 'b')": "b",
    "'ab'::blob": b"ab",
    "date '0001-01-01'": date(1, 1, 1),
    "timestamp '9999-12-31 23:59:59.999999'": datetime.max,
    "'2024-05-01 10:00:01'::timestamp_s": datetime(2024, 5, 1, 10, 0, 1),
    "timestamptz '2024-05-01 10:00:00+02'": datetime(2024, 5, 1, 8, tzinfo=UTC),
    "[{a: 200::utinyint, b: map {'k': [true]}}]": [{"a": 200, "b": [("k", [True])]}],
    "NULL": None,
}


@pytest.mark.parametrize("merges", [False, True])
def test_every_type_comes_back_unchanged(delta, merges, tmp_path):
    def job(rows):
        rows = rows.groupBy("n").agg("count(*)") if merges else rows
        delta.write(rows.select("n", *(f"if(n = 1, {sql}, NULL) AS c{at}" for at, sql in enumerate(VALUES))))

    for batches in (1, 2):
        run(tmp_path, [{"n": [1]}, {"n": [2]}][:batches], job)
    full, empty = (list(row.values())[1:] for row in sorted(delta.read(), key=lambda row: row["n"]))
    assert (full, set(empty)) == (list(VALUES.values()), {None})


@pytest.mark.parametrize("sql", ["interval 1 day", "[time '10:00']"])
def test_a_type_that_delta_lacks_is_refused(delta, sql, tmp_path):
    with context(tmp_path) as ssc, raises("UNSUPPORTED_TYPE", "Cast it first"):
        delta.write(ssc.tableStream([], "n int").select(f"{sql} AS x"))


def test_statistics_skip_other_files_and_hide_no_row(delta, tmp_path):
    times = [datetime(2024, 1, day, microsecond=1500) for day in (1, 2)]
    run(tmp_path, [{"n": [n], "t": [time]} for n, time in enumerate(times)], delta.write)
    assert len(delta.table().file_uris(file_pruning_predicate="n = 1")) == 1
    assert delta.read(where=f"t = '{times[1]}'") == [{"n": 1, "t": times[1]}]


def test_a_merge_that_changes_nothing_still_moves_the_marker(delta, tmp_path):
    with context(tmp_path) as ssc:
        rows = ssc.tableStream([pa.table({"k": [k]}) for k in (math.nan, 1.0, math.nan, 2.0)])
        delta.write(rows.groupBy("k").agg("count(*) AS n").where("n = 1"))
        ssc.step(), ssc.step()
        delta.table().delete("k <> 1")
        ssc.processAllAvailable()
    assert bag(delta.read()) == bag([(1.0, 1), (2.0, 1)])


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda make: make([("n", pa.int32())]), "'n' is integer in .* and bigint in the stream"),
        (lambda make: make([("n", pa.int64()), pa.field("m", pa.int64(), False)]), "requires column 'm'"),
        (lambda make: make([("n", pa.int64()), ("p", pa.int64())], partition_by="p"), "requires column 'p'"),
    ],
)
def test_an_unsuitable_table_stops_the_start(delta, prepare, message, tmp_path):
    from deltalake import DeltaTable

    prepare(lambda fields, **options: DeltaTable.create(f"{delta.url}/t", pa.schema(fields), **options))
    with raises("INCOMPATIBLE_TARGET", message):
        run(tmp_path, [{"n": [1]}], delta.write)


def test_a_folder_of_other_files_is_not_made_a_table(delta, tmp_path):
    (tmp_path / "delta/t").mkdir(parents=True)
    (tmp_path / "delta/t/mine.parquet").touch()
    with raises("OUTPUT_EXISTS", "not a Delta table"):
        run(tmp_path, [{"n": [1]}], lambda rows: delta.write(rows, ifExists="append"))


def test_a_file_that_went_before_it_was_published_is_never_named(delta, tmp_path):
    def job(rows):
        delta.write(rows)
        rows.foreachBatch(lambda frame, batch: next((tmp_path / "delta/t").glob("*.parquet")).unlink())

    with raises("OUTPUT_MISSING"):
        run(tmp_path, [{"n": [1]}], job)
    assert delta.read() == []


def test_a_local_merge_is_synced_before_the_job_goes_on(delta, tmp_path, monkeypatch):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    run(tmp_path, [{"k": [1]}], lambda rows: delta.write(rows.groupBy("k").agg("count(*) AS n")))
    written = list((tmp_path / "delta").rglob("*"))
    assert len(written) == 7
    assert {path.stat().st_ino for path in written} <= synced


def test_compaction_beside_a_running_job_changes_nothing(delta, tmp_path):
    with context(tmp_path) as ssc:
        delta.write(ssc.tableStream([pa.table({"n": [n]}) for n in range(3)]))
        ssc.step(), ssc.step()
        delta.table().optimize.compact()
        delta.table().create_checkpoint()
        ssc.step()
    run(tmp_path, [{"n": [n]} for n in range(3)], delta.write)
    assert bag(delta.read()) == bag([(0,), (1,), (2,)])


@pytest.mark.slow
def test_on_s3_only_workers_that_write_files_get_the_keys(delta_on_s3, client, tmp_path):
    with context(tmp_path, client) as ssc:
        rows = ssc.tableStream([pa.table({"k": [1, 1]})])
        delta_on_s3.write(rows, "rows")
        delta_on_s3.write(rows.groupBy("k").agg("count(*) AS n"))
        ssc.step()
        assert [b"testsecret" in pickle.dumps(node.sink) for node in jobOf(ssc).outputs] == [True, False]
    assert (len(delta_on_s3.read("rows")), delta_on_s3.read()) == (2, [{"k": 1, "n": 2}])
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"testsecret" in path.read_bytes()]


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"])
def test_an_s3_server_may_be_named_in_the_environment(delta_on_s3, minio, tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, minio["endpoint_url"])
    s3fs.S3FileSystem.clear_instance_cache()
    with context(tmp_path) as ssc:
        keys = {"key": minio["key"], "secret": minio["secret"]}
        ssc.tableStream([pa.table({"k": [1]})]).toDelta(f"{delta_on_s3.url}/rows", storageOptions=keys)
        ssc.step()
    assert delta_on_s3.read("rows") == [{"k": 1}]


@pytest.mark.slow
def test_an_s3_server_that_is_away_is_an_outage(delta_on_s3, tmp_path):
    from tests.conftest import free_port

    with context(tmp_path) as ssc:
        delta_on_s3.write(ssc.tableStream([], "n int"))
    sink = jobOf(ssc).outputs[0].sink
    sink._options["aws_endpoint_url"] = f"http://127.0.0.1:{free_port()}"
    with raises("SERVICE_UNAVAILABLE"):
        sink.open("job", 0, resumed=False)
