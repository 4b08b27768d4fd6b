"""What a batch costs in commit bytes and in requests, however wide the job."""

import collections
import threading

import pyarrow as pa
import pytest

from dstream import Checkpoint
from dstream.checkpoint.records import Commit, Pool, Saved
from dstream.core.clock import Clock
from dstream.core.settings import Settings
from dstream.core.storage import Storage
from dstream.core.task import BatchInfo, Task
from dstream.state.cache import CACHE
from dstream.testing import jobOf, setClock
from tests.engine.support import Store, context, eventually, totals
from tests.errors import raises

CHECKPOINT = "sim://store/ckpt"


def test_a_commit_does_not_repeat_the_runs_of_idle_steps(monkeypatch):
    monkeypatch.setattr("dstream.checkpoint.records._LEAST_BYTES", 1000)
    store, sizes = Store(), []

    def run(batches):
        with context(CHECKPOINT, options=store.options, retain=2) as ssc:
            once = ssc.queueStream([[(n, n) for n in range(400)]])
            once.mapWithState(lambda key, values, state: (key, values), numPartitions=24).named(
                "wide"
            ).count().foreachRDD(len_of)
            jobOf(ssc).on_open.append(lambda driver: setattr(driver.cleaner, "every", 1))
            for _ in range(batches):
                sizes.append(len(store.files[f"store/ckpt/commits/{ssc.step().batch:010}"]))
        CACHE.clear()

    def len_of(rdd):
        pass

    run(5)
    run(4)
    assert sizes[0] > 4500 and max(sizes[1:5] + sizes[6:]) < sizes[0] - 3000, sizes
    assert len(Checkpoint(CHECKPOINT, store.options).state("wide")) == 400
    [pool] = [name for name in store.files if name.endswith(".pool")]
    del store.files[pool]
    with raises("CHECKPOINT_CORRUPT", "pool file"):
        run(1)


def test_a_pool_is_not_used_after_a_commit_that_does_not_name_it(tmp_path, monkeypatch):
    """Another driver's commit may have won, and the cleaner then takes the pool for garbage."""
    monkeypatch.setattr("dstream.checkpoint.records._LEAST_BYTES", 1)
    pool, task = Pool(), Task("id", in_batch=BatchInfo("", 0, 0, Storage(tmp_path), Settings()))
    commit = Commit(
        0, 0, 0, 1, 0, False, {"step": Saved("state", "", [], [], None, None, ["run"], False)}, {}, [], [], {}
    )
    pool.pack(commit, None, task)
    first, _ = pool.pack(commit, commit, task)
    assert first.pool in first.files and pool.pack(commit, first, task)[0].pool == first.pool
    assert pool.pack(commit, commit, task)[0].pool not in (None, first.pool)


def test_batches_go_on_while_cleaning_is_stuck_and_sinks_publish_at_once():
    def fault(kind, path):
        if kind == "delete" and "/commits/" in path:
            stuck.set()
            go_on.wait()
        elif kind == "copy":
            both_copying.wait(120)

    store, stuck, go_on, both_copying = Store(fault), threading.Event(), threading.Event(), threading.Barrier(2)
    with context(CHECKPOINT, options=store.options, retain=1) as ssc:
        setClock(ssc, Clock())
        jobOf(ssc).interval_ms = 1
        for name in "ab":
            ssc.tableStream([pa.table({name: [1]})] * 25).toFiles(f"sim://store/{name}", storageOptions=store.options)
        ssc.start()
        try:
            eventually(lambda: stuck.is_set() and jobOf(ssc).totals.batches == 25)
        finally:
            go_on.set()


@pytest.fixture
def requests(monkeypatch):
    """The names of the S3 operations that have been sent."""
    from aiobotocore.client import AioBaseClient

    sent, call = [], AioBaseClient._make_api_call
    monkeypatch.setattr(
        AioBaseClient, "_make_api_call", lambda self, name, given: sent.append(name) or call(self, name, given)
    )
    return sent


def test_the_requests_of_one_small_batch_on_s3(minio, bucket, requests):
    with context(f"{bucket}/ckpt", options=minio) as ssc:
        totals(ssc, 2).changes().toFiles(f"{bucket}/out", storageOptions=minio)
        ssc.step()
        requests.clear()
        ssc.step()
        # Plan, state, staged output, commit and mark; a check after the plan and the commit; and the move.
        assert collections.Counter(requests) == {"PutObject": 5, "GetObject": 2, "CopyObject": 1, "DeleteObject": 1}


def test_many_files_are_published_and_deleted_in_bulk(minio, bucket, requests, monkeypatch):
    monkeypatch.setattr("dstream.core.s3._MOST_KEYS", 8)
    storage, names = Storage(bucket, minio), [f"{n} [*]&<é>" for n in range(20)]
    storage.fs.pipe({storage.path(f"staged/{name}"): name.encode() for name in names[1:]})
    requests.clear()
    storage.publish((f"staged/{name}", f"out/{name}") for name in names)
    assert collections.Counter(requests) == {"CopyObject": 20, "DeleteObjects": 3}
    assert (storage.list("staged"), storage.list("out")) == ([], sorted(names[1:]))
    assert storage.read(f"out/{names[7]}") == names[7].encode()
