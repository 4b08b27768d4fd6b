"""Failed attempts leave a bounded amount behind, and deleting it never takes a file that some commit may yet name."""

import errno
import os

import psutil
import pyarrow as pa
import pytest

from dstream import Checkpoint
from tests.engine.support import Store, as_totals, context, expected_totals, totals
from tests.errors import raises
from tests.simulation.jobs import published

CHECKPOINT = "sim://store/ckpt"


class Killed(BaseException):
    pass


def build(ssc, store):
    ssc.tableStream([pa.table({"n": [0]}), pa.table({"n": [1]})]).toFiles(
        "sim://store/raw", storageOptions=store.options
    )
    totals(ssc, 3).changes().toFiles("sim://store/out", storageOptions=store.options)


def run(store, **settings):
    with context(CHECKPOINT, "local[1]", options=store.options, outage_timeout="20s", **settings) as ssc:
        build(ssc, store)
        ssc.processAllAvailable()


def assert_whole(store):
    assert as_totals(Checkpoint(CHECKPOINT, store.options).state("takings")) == expected_totals(3)
    assert len(published(store.files, "out")) == 6 and published(store.files, "raw") == [{"n": 0}, {"n": 1}]


def unpublished(store):
    """The files that attempts at batch 1 have written."""
    return [name for name in store.files if "/0000000001-" in name and not name.endswith("published")]


def no_space():
    return OSError(errno.ENOSPC, "No space left on device")


def on_write(place, error, seen):
    def fault(kind, path):
        if kind in ("overwrite", "create") and place in path and "0000000001" in path:
            seen.append(path)
            raise error

    return fault


@pytest.mark.parametrize("place", ["store/out/", "store/raw/", "ckpt/files/", "commits/"])
def test_retries_and_restarts_on_a_full_disk_leave_one_attempt_at_most(place):
    store, refused, most = Store(), [], 0
    refuse = on_write(place, no_space(), refused)

    def fault(kind, path):
        nonlocal most
        most = max(most, len(unpublished(store)))
        refuse(kind, path)

    store.fault = fault
    for _ in range(3):
        with raises("OUTAGE_TIMEOUT", cause="STORAGE_FULL"):
            run(store)
    is_in_doubt = place == "commits/"  # The first commit's request failed, so its files stay beside a later attempt's.
    assert len(refused) > 20 and most <= 3 + 3 * is_in_doubt and len(unpublished(store)) == 3 * is_in_doubt
    store.fault = lambda kind, path: None
    run(store)
    assert_whole(store)
    assert len([name for name in unpublished(store) if "/ckpt/" in name]) == 1
    assert not [name for name in store.files if "precommits" in name]


def test_drivers_that_are_killed_in_turn_leave_their_first_and_last_attempts():
    killed, counts = [], []
    store = Store(on_write("store/out/", Killed(), killed))
    for _ in range(6):
        with pytest.raises(Killed):
            run(store)
        counts.append(len(unpublished(store)))
    assert len(killed) == 6 and counts[0] > 0 and counts[-1] == counts[1] <= 2 * 2
    store.fault = lambda kind, path: None
    run(store)
    assert_whole(store)
    assert len([name for name in unpublished(store) if "/ckpt/" in name]) == 1


def test_a_job_whose_checkpoint_and_output_share_the_disk_goes_on_once_there_is_room_for_a_batch():
    store, refused, room = Store(), [], 2

    def fault(kind, path):
        nonlocal room
        if kind == "overwrite" and "/0000000001-" in path and len(unpublished(store)) >= room:
            refused.append(path)
            room += 2 * (len(refused) == 5)
            raise no_space()

    store.fault = fault
    run(store)
    assert len(refused) == 5
    assert_whole(store)


@pytest.mark.parametrize("is_retry", [False, True], ids=["first attempt", "retry"])
@pytest.mark.parametrize("where", ["commits/", "ckpt/commits/"], ids=["at its first write", "at its commit"])
def test_an_older_driver_that_wakes_never_commits_deleted_files(is_retry, where):
    """It is paused as it commits. A newer driver fails at the batch again and again, and then the older one wakes."""
    store, paused, failed = Store(), [], []

    def pause(kind, path):
        if is_retry and not failed:
            on_write("store/out/", no_space(), failed)(kind, path)
        if kind in ("overwrite", "create") and f"{where}0000000001" in path:
            paused.append(path)
            store.fault = on_write("store/out/", no_space(), [])
            with raises("OUTAGE_TIMEOUT", cause="STORAGE_FULL"):
                run(store)
            store.fault = lambda kind, path: None

    store.fault = pause
    with raises("DRIVER_FENCED"):
        run(store)
    assert len(paused) == 1 and ("store/ckpt/commits/0000000001" in store.files) == ("precommits" not in paused[0])
    run(store)
    assert_whole(store)


def test_an_older_driver_that_wakes_deletes_nothing_of_a_newer_one():
    store, failed, paused = Store(), [], []

    def pause(kind, path):
        if not failed:
            on_write("store/out/", no_space(), failed)(kind, path)
        elif path.endswith("ckpt/files"):
            paused.append(path)
            store.fault = lambda kind, path: None
            run(store)

    store.fault = pause
    with raises("DRIVER_FENCED"):
        run(store)
    assert paused
    assert_whole(store)


def test_a_lookup_table_is_not_saved_again_and_again_while_the_plan_is_refused():
    store, refused = Store(), []
    store.fault = on_write("plans/", no_space(), refused)
    with context(CHECKPOINT, options=store.options, outage_timeout="20s") as ssc:
        prices = ssc.table(lambda: pa.table({"n": [0, 1], "load": [os.urandom(8)] * 2}), "1ms")
        view = ssc.tableStream([pa.table({"n": [n]}) for n in range(2)]).join(prices, "n").toMemory()
        with raises("OUTAGE_TIMEOUT", cause="STORAGE_FULL"):
            ssc.processAllAvailable()
        assert len(refused) > 5 and len(unpublished(store)) == 1
        store.fault = lambda kind, path: None
        ssc.processAllAvailable()
        assert view.toArrow()["n"].to_pylist() == [0, 1]


def test_a_table_that_was_added_to_a_planned_batch_survives_a_retry(tmp_path):
    def job(ssc, failures, joins):
        def fail(*_):
            if failures:
                raise failures.pop()

        rows = ssc.tableStream([pa.table({"n": [1]})])
        rows = rows.join(ssc.table(lambda: pa.table({"n": [1]}), "1h"), "n") if joins else rows
        rows.foreachBatch(fail)
        return rows.toMemory()

    with context(tmp_path, retries=0) as ssc:
        job(ssc, [ValueError()], False)
        with raises("BATCH_FAILED", cause="USER_CODE_FAILED"):
            ssc.step()
    with context(tmp_path) as ssc:
        view = job(ssc, [ValueError()], True)
        ssc.step()
        assert view.toArrow().num_rows == 1


@pytest.mark.skipif(not psutil.LINUX, reason="reads each process's mappings")
@pytest.mark.parametrize("sink", ["toFiles", "toDelta", "toDatabase"])
@pytest.mark.slow
def test_a_failing_batch_leaves_no_file_on_disk_or_mapped(tmp_path, master, sink):
    def fail(*_):
        during.append(files())
        raise ValueError

    def files():
        return sorted(path for path in tmp_path.rglob("*0000000000-*") if path.is_file())

    during, target = [], [f"sqlite:///{tmp_path}/db", "rows"] if sink == "toDatabase" else [tmp_path / "out"]
    with context(tmp_path / "ckpt", master, partitions=1) as ssc:
        rows = ssc.tableStream([pa.table({"n": range(20_000)})]).dropDuplicates()
        getattr(rows, sink)(*target)
        rows.foreachBatch(fail)
        with raises("BATCH_FAILED", "3 times", cause="USER_CODE_FAILED"):
            ssc.step()
        assert [len(each) for each in during] == [2, 2, 2] and not files()
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        assert not [m.path for process in processes for m in process.memory_maps() if f"{tmp_path}/ckpt" in m.path]
