"""Storage that is away, full, silent or refusing: the job goes on by itself, or stops with the cause."""

import errno
import itertools
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from dstream import Checkpoint, Unavailable
from dstream.core.clock import Clock
from dstream.core.storage import Storage
from dstream.testing import jobOf, setClock
from tests.cli.support import finish, launch, write
from tests.conftest import free_port
from tests.engine.support import START_MS, Store, as_totals, context, eventually, expected_totals, sales, totals
from tests.errors import raises
from tests.simulation.disk import Disk
from tests.simulation.jobs import published

CHECKPOINT = "sim://store/ckpt"


def build(ssc, store):
    totals(ssc, 3).changes().toFiles("sim://store/out", storageOptions=store.options)


def assert_whole(store):
    assert as_totals(Checkpoint(CHECKPOINT, store.options).state("takings")) == expected_totals(3)
    changes = sorted((row["_batch"], row["item"]) for row in published(store.files, "out"))
    assert changes == [(batch, item) for batch in range(3) for item in range(batch + 1)]


def failing(error, when=lambda kind, path: True):
    def fault(kind, path):
        if when(kind, path):
            raise error

    return fault


@pytest.mark.parametrize(
    "place", ["/job", "/epochs/", "/opened", "/plans/", ".arrow", ".staged", "/commits/", "/part-"]
)
def test_an_outage_that_begins_at_any_write_is_waited_out_and_uses_up_no_retry(place, caplog):
    store, began = Store(), []
    with context(CHECKPOINT, options=store.options, retries=0) as ssc:
        clock = jobOf(ssc).clock

        def is_down(kind, path):
            if kind != "read" and place in path and not began:
                began.append(clock.now_ms())
            return began and clock.now_ms() < began[0] + 100_000

        store.fault = failing(ConnectionRefusedError("nobody is listening"), is_down)
        build(ssc, store)
        ssc.processAllAvailable()
        assert jobOf(ssc).waiting is None
    assert_whole(store)
    assert 100_000 <= clock.now_ms() - began[0] <= 105_000
    assert caplog.text.count("is not available: ConnectionRefusedError: nobody is listening") == 4
    assert "has gone on, after waiting for" in caplog.text


def test_an_outage_past_the_timeout_stops_the_job_with_its_cause_and_loses_nothing():
    store = Store()
    with context(CHECKPOINT, options=store.options, outage_timeout="2m") as ssc:
        build(ssc, store)
        ssc.step()
        store.fault = failing(TimeoutError("no reply"))
        with raises("OUTAGE_TIMEOUT", r"(?s)batch 1 gave up .* 2 min: sim://store/ckpt .*no reply.*outage-time"):
            ssc.step()
    store.fault = lambda kind, path: None
    with context(CHECKPOINT, options=store.options) as ssc:
        build(ssc, store)
        ssc.processAllAvailable()
    assert_whole(store)


def test_a_refusal_stops_the_job_at_once_with_the_remedy():
    store = Store(failing(PermissionError("Access Denied"), lambda kind, path: path.endswith(".staged")))
    with context(CHECKPOINT, options=store.options) as ssc:
        build(ssc, store)
        with raises("PERMISSION_DENIED", r"sim://store/out denies access.*\n.*Check the credentials"):
            ssc.step()
        assert jobOf(ssc).clock.now_ms() == START_MS


def test_a_full_disk_is_waited_for_and_keeps_no_part_of_a_file(tmp_path, monkeypatch, caplog):
    fsync, calls, leftovers = os.fsync, itertools.count(), []

    def when_full(descriptor):
        if os.path.isfile(f"/dev/fd/{descriptor}") and next(calls) % 7 == 6 and len(leftovers) < 3:
            leftovers.append(os.fstat(descriptor).st_ino)
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", when_full)
    with context(tmp_path, retries=0) as ssc:
        view = totals(ssc, 9).toMemory()
        ssc.processAllAvailable()
    assert as_totals(view.toPandas()) == expected_totals(9)
    assert len(leftovers) == 3 and f"{tmp_path} is full" in caplog.text
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: when_full(descriptor) or failing(OSError(errno.ENOSPC, ""))(0, 0)
    )
    with raises("STORAGE_FULL"):
        Storage(tmp_path).write("files/part", b"rows")
    assert not (tmp_path / "files/part").exists()


def test_a_storage_error_in_a_lazy_source_is_not_blamed_on_the_step_that_pulls_its_rows(caplog):
    def in_a_task(kind, path):
        return path.endswith("a.txt") and "store/ckpt/plans/0000000000" in store.files and next(left, 0)

    store, left, seen = Store(failing(ConnectionResetError("reset"), in_a_task)), iter([1] * 4), []
    store.files["store/in/a.txt"] = b"one\ntwo\n"
    with context(CHECKPOINT, options=store.options, retries=0) as ssc:
        lines = ssc.textFileStream("sim://store/in", storageOptions=store.options)
        lines.map(str.upper).foreachRDD(lambda rdd: seen.extend(rdd.collect()))
        ssc.processAllAvailable(finish=True)
    assert seen == ["ONE", "TWO"] and next(left, 0) == 0
    assert "sim://store/in is not available" in caplog.text and "step map" not in caplog.text


def test_a_function_can_ask_the_job_to_wait_but_its_own_errors_get_only_the_retries(tmp_path, master):
    marks = str(tmp_path)

    def call(table):
        if (calls := len(os.listdir(marks))) < 6:
            open(f"{marks}/{calls}", "w").close()
            raise Unavailable("the model server is restarting")
        return table

    with context(tmp_path / "ckpt", master, retries=0) as ssc:
        view = ssc.tableStream(sales(1)).mapArrow(call, "item bigint").toMemory()
        ssc.step()
        assert len(view.toPandas()) == 1
        ssc.queueStream([[1]]).foreachRDD(lambda rdd: failing(ConnectionError())(0, 0))
        with raises("BATCH_FAILED", "failed 1 time", cause="USER_CODE_FAILED"):
            ssc.step()


def test_a_stop_ends_the_wait_and_says_what_was_left_undone():
    class Held(Clock):
        """Time passes at once for the first six waits, and then only a stop ends one."""

        waits = itertools.count()

        def wait(self, ms, interrupt):
            if jobOf(ssc).waiting and next(self.waits) >= 6:
                held.set()
                interrupt.wait()

    store, held = (
        Store(failing(ConnectionError("down"), lambda kind, path: "/plans/" in path and kind == "create")),
        threading.Event(),
    )
    with raises("OUTAGE_TIMEOUT", r"was stopped when batch 0 had waited .*down", cause="SERVICE_UNAVAILABLE"):  # noqa: SIM117
        with context(CHECKPOINT, options=store.options) as ssc:
            setClock(ssc, Held())
            build(ssc, store)
            ssc.start()
            held.wait()
            assert jobOf(ssc).waiting == "sim://store/ckpt is not available: ConnectionError: down"


def test_a_request_that_hangs_is_reported_while_it_does(monkeypatch, caplog):
    for module in ("retry", "failover"):
        monkeypatch.setattr(f"dstream.driver.{module}.STALL_MS", 20)
    answer = threading.Event()
    store = Store(lambda kind, path: kind == "create" and "/commits/" in path and answer.wait())
    with context(CHECKPOINT, options=store.options) as ssc, ThreadPoolExecutor(1) as pool:
        setClock(ssc, Clock())
        build(ssc, store)
        done = pool.submit(ssc.processAllAvailable)
        try:
            eventually(lambda: "so far: sim://store/ckpt has not answered for" in caplog.text)
            eventually(lambda: "has not answered" in (jobOf(ssc).waiting or ""))
        finally:
            answer.set()
        done.result()
    assert_whole(store)


def test_a_store_that_lets_a_file_be_created_twice_is_refused(monkeypatch):
    pipe_file, store = Disk.pipe_file, Store()
    monkeypatch.setattr(Disk, "pipe_file", lambda self, path, value, mode="": pipe_file(self, path, value))
    with context(CHECKPOINT, options=store.options) as ssc, raises("UNSUPPORTED_STORAGE", "created twice"):
        build(ssc, store)
        ssc.step()
    assert not any("/plans/" in name for name in store.files)


def test_a_folder_without_hard_links_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(
        os, "link", lambda old, new: failing(OSError(errno.EPERM, "Not permitted", old, None, new))(0, 0)
    )
    with raises("UNSUPPORTED_STORAGE", "has no hard links"):
        Storage(tmp_path).create("job", b"")


def test_the_answers_of_a_real_s3_server_are_told_apart(minio, bucket):
    with raises("PERMISSION_DENIED") as refusal:
        Storage(bucket, {**minio, "secret": "not-the-secret"}).list("files")
    assert "denies access" in str(pickle.loads(pickle.dumps(refusal.value)))
    with raises("BUCKET_NOT_FOUND"):
        Storage(f"{bucket}-absent/ckpt", minio).create("job", b"")
    nobody = {
        "endpoint_url": f"http://127.0.0.1:{free_port()}",
        "config_kwargs": {"retries": {"total_max_attempts": 1}},
    }
    closed = pickle.loads(pickle.dumps(Storage(bucket, {**minio, **nobody})))
    assert closed.fs.retries == 1
    for request in (closed.exists, closed.list, closed.find, lambda name: closed.publish([(name, "b"), ("c", "d")])):
        with raises("SERVICE_UNAVAILABLE", "Could not connect"):
            request("a")


@pytest.mark.slow
def test_a_signal_during_an_outage_stops_the_command(tmp_path):
    write(
        tmp_path / "job.py",
        """
        from dstream import StreamingContext, Unavailable

        def call(rdd):
            raise Unavailable("the database is down")

        ssc = StreamingContext(batchDuration="10ms")
        ssc.queueStream([[1]]).foreachRDD(call)
        ssc.start()
        ssc.awaitTermination()
        """,
    )
    process = launch(tmp_path, "run", "job.py", "--checkpoint", "ckpt")
    assert "is waiting, for up to 10 min: the database is down" in process.stderr.readline()
    process.send_signal(signal.SIGTERM)
    assert "the job was stopped when batch 0 had waited" in finish(process, status=1)[1]
