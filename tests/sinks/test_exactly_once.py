"""Whatever happens to the job, readers of its folder see each committed row once, in whole files."""

import itertools
import re
import shutil

import duckdb
import pandas as pd
import pyarrow as pa
import pytest

from dstream.connectors.files.sink.sink import FileSink
from dstream.core.storage import Storage
from tests.errors import raises
from tests.sinks.conftest import Killed, Place

BATCHES = [[1, 2, 3], [], [4]]


def run(ssc):
    with ssc:
        ssc.processAllAvailable()


@pytest.mark.parametrize(("place", "every"), [("local", None), ("local", "1h"), ("s3", None)], indirect=["place"])
@pytest.mark.slow
def test_a_crash_at_any_change_to_the_folder_leaves_each_row_once(place, kill_at, every):
    for count in itertools.count():
        here = Place(f"{place.url}/{count}", place.options, place.scratch / str(count))
        killed = kill_at(here.job(BATCHES, partitions=2, every=every), count, here.storage.root)
        seen = here.numbers()
        assert seen == [1, 2, 3, 4][: len(seen)]
        run(here.job(BATCHES, partitions=2, every=every))
        assert here.numbers() == [1, 2, 3, 4]
        assert not here.staged()
        if not killed:
            break
    assert count == (4 if every else 9)


def test_no_reader_sees_a_batch_that_fails_after_staging(local):
    def fail(frame, batch):
        if batch == 1:
            seen.append((len(local.staged()), pd.read_parquet(local.url)["n"].tolist()))
            raise RuntimeError("no")

    seen = []
    with local.context() as ssc:
        numbers = ssc.tableStream([pd.DataFrame({"n": [1]}), pd.DataFrame({"n": [2]})])
        numbers.toFiles(local.url)
        numbers.foreachBatch(fail)
        with raises("BATCH_FAILED", cause="USER_CODE_FAILED"):
            ssc.processAllAvailable()
    assert seen == [(1, [1])] and not local.staged()
    assert pd.read_parquet(local.url)["n"].tolist() == [1]
    assert duckdb.sql(f"FROM '{local.url}/**/*.parquet'").fetchall() == [(1,)]
    with local.context("reader") as ssc:
        view = ssc.fileStream(local.url, format="parquet").toMemory()
        ssc.processAllAvailable(finish=True)
        assert view.toArrow().to_pydict() == {"n": [1]}


def test_a_move_that_is_cut_between_its_copy_and_its_delete_is_repeated(bucket, minio, tmp_path, monkeypatch):
    place = Place(f"{bucket}/out", minio, tmp_path)

    def die(path):
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(place.storage.fs, "rm_file", die)
        place.job(BATCHES).processAllAvailable()
    assert (place.numbers(), len(place.staged())) == ([1, 2, 3], 1)
    run(place.job(BATCHES))
    assert (place.numbers(), place.staged()) == ([1, 2, 3, 4], [])


def test_an_older_driver_that_publishes_and_cleans_late_changes_nothing(place, monkeypatch):
    calls, publish = [], FileSink.publish
    monkeypatch.setattr(FileSink, "publish", lambda *args: (calls.append(args), publish(*args)))
    run(place.job(BATCHES))
    sink, job, batch, receipts = calls[0]
    place.storage.delete(place.files()[:1])  # Its reader has taken it away.

    def interfere(frame, number):
        assert len(place.staged()) == 1
        publish(sink, job, batch, receipts)
        sink.clean(job, batch)

    with place.context() as ssc:
        numbers = ssc.tableStream([pa.table({"n": pa.array(rows, pa.int64())}) for rows in [*BATCHES, [6]]])
        numbers.toFiles(place.url, storageOptions=place.options)
        numbers.foreachBatch(interfere)
        ssc.processAllAvailable()
    assert place.numbers() == [4, 6]


def test_an_idle_job_writes_no_files(place):
    with place.job([[], [1], []], partitions=3) as ssc:
        for _ in range(5):
            ssc.step()
    assert (len(place.files()), place.numbers()) == (1, [1])


def test_a_fresh_checkpoint_refuses_old_output_unless_told_to_append(place):
    run(place.job([[1]]))
    before = place.everything()
    with raises("OUTPUT_EXISTS", r"(?s)did not write, such as part-.*ifExists"):
        run(place.job([[2]], checkpoint="fresh"))
    assert place.everything() == before
    run(place.job([[2]], checkpoint="fresh", ifExists="append"))
    run(place.job([[1], [3]]))
    assert sorted(place.numbers()) == [1, 2, 3]


def test_only_what_readers_would_see_counts_as_old_output(place):
    for name in ("_SUCCESS", ".DS_Store", "_temporary/0/part-0.parquet.crc", "k=1/.keep"):
        place.storage.write(name, b"x")
    run(place.job([[1]]))
    place.storage.write("deep/k=1/j=2/data.csv", b"x")
    with raises("OUTPUT_EXISTS", r"such as k=1/j=2/data\.csv"):
        run(Place(f"{place.url}/deep", place.options, place.scratch).job([[1]], checkpoint="other"))


def test_a_checkpoint_restored_from_an_old_copy_is_refused(place):
    batches = [[n] for n in range(12)]  # The last one cleans.
    run(place.job(batches[:1]))
    shutil.copytree(place.scratch / "ckpt", place.scratch / "copy")
    run(place.job(batches))
    with raises("STALE_CHECKPOINT", "up to batch 11, but the checkpoint would go on from batch 1"):
        run(place.job(batches, checkpoint="copy", ifExists="append"))
    assert place.numbers() == list(range(12))


def test_a_restart_lists_the_same_little_at_any_age(local, monkeypatch):
    batches = [[n] for n in range(25)]
    run(local.job(batches))
    listed, real = [], Storage.list

    def spy(storage, folder=""):
        names = real(storage, folder)
        listed.extend(names if storage.root == local.storage.root else ())
        return names

    with monkeypatch.context() as patch:
        patch.setattr(Storage, "list", spy)
        patch.setattr(local.storage.fs, "walk", None)
        run(local.job(batches))
    assert 0 < len(listed) < 15
    assert all(re.fullmatch(r"part-[0-9a-f]+-\d{10}-\d{5}-[\w-]+\.parquet", name) for name in local.files())
    assert local.numbers() == list(range(25))


def test_two_sinks_of_one_job_share_a_folder(place):
    for count in (1, 2):
        with place.context(partitions=2) as ssc:
            numbers = ssc.tableStream([pd.DataFrame({"n": [1, 2]}), pd.DataFrame({"n": [3]})][:count])
            numbers.toFiles(place.url, storageOptions=place.options)
            numbers.select("-n AS n").toFiles(place.url, storageOptions=place.options)
            ssc.processAllAvailable()
    assert sorted(place.numbers()) == [-3, -2, -1, 1, 2, 3]


def test_keys_to_the_storage_reach_no_checkpoint(bucket, minio, tmp_path):
    run(Place(f"{bucket}/out", minio, tmp_path).job([[1]], every="1m"))
    saved = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert bucket.encode() in saved
    assert minio["secret"].encode() not in saved


def test_a_folder_that_workers_cannot_see_stops_the_job_and_loses_nothing(local):
    with local.job([[1], [2]]) as ssc:
        ssc.step()
        shutil.rmtree(local.url)
        with raises("OUTPUT_MISSING", "every worker shares"):
            ssc.step()
    run(local.job([[1], [2]]))
    assert local.numbers() == [2]


def test_a_path_that_is_a_file_is_refused(local):
    (local.scratch / "out").write_text("mine")
    with raises("WRITE_FAILED", "cannot be used as a folder"):
        run(local.job([[1]]))
    assert (local.scratch / "out").read_text() == "mine"


def test_another_layout_in_the_same_folder_is_refused(local):
    def job(**options):
        ssc = local.context()
        ssc.tableStream([pd.DataFrame({"k": ["a"], "n": [1]})]).toFiles(local.url, **options)
        return ssc

    run(job(partitionBy="k"))
    with raises("INCOMPATIBLE_STATE", "another partitionBy"):
        run(job())


def test_an_updating_stream_is_refused(local):
    with local.context() as ssc, raises("UPDATING_INPUT_UNSUPPORTED", r"changes\(\)"):
        ssc.tableStream([pd.DataFrame({"k": ["a"]})]).groupBy("k").agg("count(*) AS n").toFiles(local.url)
