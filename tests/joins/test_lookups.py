"""`ssc.table`: when it is loaded, and which rows a batch sees."""

import functools
import pickle
import types

import pandas as pd
import pytest

from dstream.operators.join import nodes
from dstream.state.cache import CACHE
from dstream.testing import setRunOptions
from tests.errors import raises
from tests.joins.scripts import NOW_MS, at, context

ORDER = pd.DataFrame({"item": ["tea"]})
SCHEMA = "item varchar, price int"


class Prices:
    """A loader whose price is the number of times that it has been called."""

    def __init__(self):
        self.calls = 0

    def __call__(self):
        self.calls += 1
        return pd.DataFrame({"item": ["tea"], "price": [self.calls]})


@pytest.fixture(autouse=True)
def _a_start_that_takes_no_time(monkeypatch):
    """The rows that were loaded to find the schema age by the machine's clock, and a cluster may be slow to start."""
    monkeypatch.setattr("dstream.connectors.snapshots.time", types.SimpleNamespace(monotonic=lambda: 0))


def priced(ssc, loader, batches, refresh="3s", **options):
    return ssc.tableStream([ORDER] * batches).join(ssc.table(loader, refresh, **options), on="item")


def prices_in(view):
    return view.toArrow()["price"].to_pylist()


def test_it_is_loaded_again_at_each_refresh(tmp_path, master):
    with context(tmp_path, master) as ssc:
        view = priced(ssc, Prices(), 7).toMemory()
        assert [ssc.step().rows_in for _ in range(7)] == [{"tables": 1}] * 7
    assert prices_in(view) == [1, 1, 1, 2, 2, 2, 3]


def test_a_restart_keeps_the_snapshot_until_its_refresh(tmp_path):
    loader = Prices()
    for batches, later_ms in [(1, 0), (2, 60_000), (3, 3_700_000)]:
        CACHE.clear()
        with context(tmp_path, now_ms=NOW_MS + later_ms) as ssc:
            view = priced(ssc, loader, batches, "1h", schema=SCHEMA).toMemory()
            ssc.step()
    assert (prices_in(view), loader.calls) == ([1, 1, 2], 2)


def test_every_attempt_at_a_batch_sees_the_same_rows(tmp_path):
    loader, seen = Prices(), []

    def fail_at_first(frame, batch):
        seen.extend(frame["price"])
        if len(seen) <= 3:
            raise OSError("the mail server is down")

    with context(tmp_path) as ssc:
        priced(ssc, loader, 2, refresh=0, schema=SCHEMA).foreachBatch(fail_at_first)
        with raises("BATCH_FAILED", cause="USER_CODE_FAILED"):
            ssc.step()
    with context(tmp_path) as ssc:
        priced(ssc, loader, 2, refresh=0, schema=SCHEMA).foreachBatch(fail_at_first)
        ssc.processAllAvailable()
    assert seen == [1, 1, 1, 1, 2]


def test_a_reset_drops_a_planned_snapshot_that_makes_its_batch_fail(tmp_path):
    versions = [ORDER.assign(price=price) for price in ("3", "free", "1")]

    def run(resets):
        with context(tmp_path, retries=0) as ssc:
            setRunOptions(ssc, reset=resets)
            orders = priced(ssc, versions.pop, 2, refresh=0, schema="item varchar, price varchar")
            view = orders.select("price::int AS price").toMemory()
            ssc.processAllAvailable()
        return prices_in(view)

    for _ in range(2):
        with raises("BATCH_FAILED", "free", cause="USER_CODE_FAILED"):
            run([])
    assert run(["table"]) == [1, 3]


def test_a_table_can_be_added_to_a_batch_that_is_already_planned(tmp_path):
    with context(tmp_path, retries=0) as ssc:
        ssc.tableStream([ORDER]).foreachBatch(lambda frame, batch: frame["price"])
        with raises("BATCH_FAILED", cause="USER_CODE_FAILED"):
            ssc.step()
    with context(tmp_path) as ssc:
        view = priced(ssc, Prices(), 2).toMemory()
        ssc.processAllAvailable()
    assert prices_in(view) == [1, 1]


def test_an_idle_or_finished_job_neither_loads_nor_commits(tmp_path):
    loader = Prices()
    with context(tmp_path) as ssc:
        priced(ssc, loader, 1, refresh=0, schema=SCHEMA).toMemory()
        ssc.step()
        assert ([ssc.step() for _ in range(3)], loader.calls) == ([None] * 3, 1)
        ssc.processAllAvailable(finish=True)
    files = sorted(tmp_path.glob("files/*"))
    with context(tmp_path, now_ms=NOW_MS + 10**8) as ssc:
        view = priced(ssc, loader, 1, refresh=0, schema=SCHEMA).toMemory()
        ssc.processAllAvailable(finish=True)
    assert (prices_in(view), sorted(tmp_path.glob("files/*"))) == ([1], files)


def test_the_watermark_of_the_stream_passes_through(tmp_path):
    with context(tmp_path) as ssc:
        orders = ssc.tableStream([ORDER.assign(t=at(s)) for s in (0, 100)]).withWatermark("t", 0)
        refunds = orders.where("false")
        view = orders.join(ssc.table(Prices(), 0), "item").join(refunds, "item", "anti", within=1).toMemory()
        ssc.processAllAvailable()
        assert view.toArrow()["t"].to_pylist() == [at(0)]


@pytest.mark.parametrize(("changes", "expected"), [(True, 12), (False, 1)])
def test_each_new_content_is_indexed_once_and_old_ones_go(tmp_path, monkeypatch, changes, expected):
    built, index = [], nodes.Index
    monkeypatch.setattr(nodes, "Index", lambda *args: built.append(1) or index(*args))
    CACHE.clear()
    with context(tmp_path, partitions=2, retain=1) as ssc:
        loader = Prices() if changes else lambda: ORDER.assign(price=1)
        priced(ssc, loader, 23, refresh="2s").foreachBatch(lambda frame, batch: None)
        for _ in range(23):
            ssc.step()
        ssc.processAllAvailable(finish=True)
    [file] = tmp_path.glob("files/*")
    assert (len(built), CACHE.size) == (expected, file.stat().st_size)


def test_one_table_serves_joins_on_different_keys(tmp_path):
    with context(tmp_path) as ssc:
        table, orders = ssc.table(Prices(), "1h"), ssc.tableStream([ORDER.assign(paid=1)])
        view = orders.join(table, "item").join(table, {"paid": "price"}).toMemory()
        ssc.step()
    assert view.toArrow().to_pylist() == [{"item": "tea", "paid": 1, "price": 1, "item_right": "tea", "price_right": 1}]


def test_a_loader_that_now_reads_something_else_is_called_at_once(tmp_path):
    for price in (1, 2):
        ORDER.assign(price=price).to_csv(path := tmp_path / f"{price}.csv", index=False)
        with context(tmp_path / "checkpoint") as ssc:
            view = priced(ssc, functools.partial(pd.read_csv, path), price, "1h").toMemory()
            ssc.step()
    assert prices_in(view) == [1, 2]


def test_a_saved_copy_of_the_job_does_not_carry_the_rows_that_it_was_built_with(tmp_path):
    with context(tmp_path) as ssc:
        table = ssc.table(Prices(), "1h")
        table._node = pickle.loads(pickle.dumps(table._node))
        view = ssc.tableStream([ORDER]).join(table, "item").toMemory()
        ssc.step()
    assert prices_in(view) == [2]


@pytest.mark.slow
def test_a_snapshot_on_s3_is_read_back(minio, bucket):
    loader = Prices()
    for batches in (1, 2):
        CACHE.clear()
        with context(None) as ssc:
            ssc.checkpoint(f"{bucket}/checkpoint", minio)
            view = priced(ssc, loader, batches, "1h").toMemory()
            ssc.step()
    assert prices_in(view) == [1, 1]


def test_a_failing_loader_is_retried_and_then_stops_the_job(tmp_path):
    failures = [OSError("timed out")] * 4

    def load():
        if failures:
            raise failures.pop()
        return ORDER.assign(price=5)

    with context(tmp_path) as ssc:
        view = priced(ssc, load, 1, schema=SCHEMA).toMemory()
        with raises(
            "BATCH_FAILED", r"table\(load at test_lookups.py:\d+\) failed: OSError: timed out", cause="USER_CODE_FAILED"
        ):
            ssc.step()
        ssc.step()
    assert prices_in(view) == [5]


@pytest.mark.parametrize(
    ("later", "message"),
    [(ORDER, "no column 'price'"), (ORDER.assign(price=1.5), "'price' holds double"), (None, "not NoneType")],
)
def test_a_snapshot_that_does_not_fit_stops_the_job(tmp_path, later, message):
    versions = [later, ORDER.assign(price=1)]
    with context(tmp_path) as ssc:
        priced(ssc, versions.pop, 2, refresh="1s").toMemory()
        with raises("SCHEMA_MISMATCH", message):
            ssc.step()
            ssc.step()


def test_misuse_is_refused(tmp_path):
    with context(tmp_path / "a") as ssc, context(tmp_path / "b") as other:
        with raises("INVALID_ARGUMENT", "takes a function"):
            ssc.table(ORDER, "1h")
        with raises("CONTEXT_MISMATCH"):
            ssc.tableStream([ORDER]).join(other.table(Prices(), "1h"), "item")
