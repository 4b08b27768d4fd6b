"""A checkpoint keeps what it promises, stays small, and is never mistaken for a fresh one."""

import shutil
import zlib

import pandas as pd
import pytest

from dstream import Checkpoint
from dstream.state.cache import CACHE
from tests.engine.support import START_MS, as_totals, context, expected_totals, totals
from tests.errors import raises


def run(folder, batches, **settings):
    with context(folder / "ckpt", **settings) as ssc:
        totals(ssc, batches).changes().toFiles(folder / "out")
        ssc.processAllAvailable()
    CACHE.clear()
    return Checkpoint(folder / "ckpt")


def newest(folder):
    return max(folder.iterdir())


def test_every_retained_batch_is_a_whole_snapshot_and_older_ones_are_cleaned(tmp_path):
    checkpoint = run(tmp_path, 32, retain=5)
    assert checkpoint.batches()["batch"].tolist() == list(range(27, 32))
    for batch in range(27, 32):
        assert as_totals(checkpoint.state("takings", batch)) == expected_totals(batch + 1)
    with raises("BATCH_NOT_RETAINED", "batch 26 is not retained: the checkpoint has batches 27 to 31"):
        checkpoint.state("takings", 26)
    assert all(len(list((tmp_path / "ckpt" / name).iterdir())) < 12 for name in ("plans", "commits", "files"))


def test_a_longer_retention_does_not_claim_batches_that_are_gone(tmp_path):
    run(tmp_path, 12, retain=2)
    assert run(tmp_path, 14, retain=100).batches()["batch"].tolist() == [10, 11, 12, 13]


def test_retention_by_duration(tmp_path):
    with context(tmp_path, retain="3s") as ssc:
        totals(ssc, 9).toMemory()
        for _ in range(9):
            ssc.step()
    times = Checkpoint(tmp_path).batches()["time"]
    assert times.tolist() == [pd.Timestamp(START_MS + second * 1000, unit="ms") for second in (5, 6, 7, 8)]


def test_a_commit_is_no_larger_as_the_job_ages(tmp_path):
    sizes = []
    for batches in (21, 120):
        run(tmp_path, batches, retain=3)
        sizes.append(newest(tmp_path / "ckpt/commits").stat().st_size)
    assert sizes[1] < sizes[0] + 200


def rewrite(path, change):
    path.write_bytes(change(path.read_bytes()))


def as_a_later_format(record):
    body = record.partition(b"\n")[2]
    return b"dstream 99 %08x\n" % zlib.crc32(body) + body


DAMAGE = {
    "a truncated commit": (lambda c: rewrite(newest(c / "commits"), lambda data: data[:-9]), "does not match"),
    "an empty commit": (lambda c: newest(c / "commits").write_bytes(b""), "does not match"),
    "a newer format": (lambda c: rewrite(newest(c / "commits"), as_a_later_format), "format 99.*\n.*Upgrade"),
    "no commits": (lambda c: shutil.rmtree(c / "commits"), "is missing"),
    "no log": (lambda c: [shutil.rmtree(c / name) for name in ("commits", "plans", "published")], "is missing"),
    "no newest commit": (lambda c: newest(c / "commits").unlink(), "commits/0000000003 is missing"),
    "no state": (lambda c: shutil.rmtree(c / "files"), "which batch 3 needs, is missing"),
    "no job file": (lambda c: (c / "job").unlink(), "no 'job' file"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_checkpoint_stops_the_start(tmp_path, name):
    run(tmp_path, 4)
    output = sorted((tmp_path / "out").glob("*.parquet"))
    damage, message = DAMAGE[name]
    damage(tmp_path / "ckpt")
    with raises("CHECKPOINT_TOO_NEW" if name == "a newer format" else "CHECKPOINT_CORRUPT", message):
        run(tmp_path, 6)
    assert sorted((tmp_path / "out").glob("*.parquet")) == output


def test_an_old_copy_of_the_checkpoint_does_not_write_batches_again(tmp_path):
    run(tmp_path, 2)
    shutil.copytree(tmp_path / "ckpt", tmp_path / "copy")
    run(tmp_path, 4)
    shutil.rmtree(tmp_path / "ckpt")
    (tmp_path / "copy").rename(tmp_path / "ckpt")
    with raises("STALE_CHECKPOINT"):
        run(tmp_path, 4)


def test_a_checkpoint_can_be_moved(tmp_path):
    run(tmp_path, 3)
    (tmp_path / "ckpt").rename(tmp_path / "moved")
    with context(tmp_path / "moved") as ssc:
        totals(ssc, 5).changes().toFiles(tmp_path / "out")
        ssc.processAllAvailable()
    assert as_totals(Checkpoint(tmp_path / "moved").state("takings")) == expected_totals(5)


def test_the_older_of_two_drivers_stops(tmp_path):
    with context(tmp_path) as older, context(tmp_path) as newer:
        views = [totals(ssc, 5).toMemory() for ssc in (older, newer)]
        older.step()
        newer.step()
        with raises("DRIVER_FENCED"):
            older.step()
        newer.processAllAvailable()
    assert as_totals(views[1].toPandas()) == expected_totals(5)


def test_reading_writes_nothing_and_a_missing_checkpoint_is_named(tmp_path):
    checkpoint = run(tmp_path, 2)
    before = sorted(tmp_path.rglob("*"))
    assert (len(checkpoint.batches()), len(checkpoint.rejected())) == (2, 0)
    with raises("STEP_NOT_FOUND", r"no state named 'other'\.\n  It has: takings"):
        checkpoint.state("other")
    with raises("CHECKPOINT_NOT_FOUND"):
        Checkpoint(tmp_path / "elsewhere")
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.slow
def test_a_job_resumes_on_s3_and_its_keys_stay_out_of_the_checkpoint(master, minio, bucket):
    import s3fs

    for batches in (3, 5):
        with context(f"{bucket}/ckpt", master, options=minio, retain=1, partitions=2) as ssc:
            totals(ssc, batches).changes().toFiles(f"{bucket}/out", storageOptions=minio)
            ssc.processAllAvailable()
        CACHE.clear()
    assert as_totals(Checkpoint(f"{bucket}/ckpt", minio).state("takings")) == expected_totals(5)
    s3 = s3fs.S3FileSystem(**minio, use_listings_cache=False)
    changes = pd.concat(pd.read_parquet(s3.open(name)) for name in s3.glob(f"{bucket}/out/*.parquet"))
    assert (len(changes), as_totals(changes.sort_values("_batch"))) == (1 + 2 + 3 + 1 + 2, expected_totals(5))
    assert not any(minio["secret"].encode() in data for data in s3.cat(s3.find(bucket)).values())


def test_a_checkpoint_that_workers_cannot_see_is_refused(client):
    with context("memory://only-in-the-driver", client) as ssc:
        totals(ssc, 1).toMemory()
        with raises("CLUSTER_MISMATCH", "cannot see the checkpoint"):
            ssc.step()
