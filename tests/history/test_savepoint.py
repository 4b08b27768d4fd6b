"""Savepoints, and the jobs that start from them."""

import contextlib
import itertools
import shutil
import sqlite3
from pathlib import Path

import dask
import pandas as pd
import pytest

from dstream import Checkpoint, StreamingContext
from dstream.connectors.databases.sink import DatabaseSink
from dstream.connectors.files.sink.sink import FileSink
from dstream.core.storage import Storage
from dstream.history.savepoint import Copy
from dstream.testing import openJob
from tests.errors import raises
from tests.history.conftest import contents


class Killed(BaseException):
    pass


def kill(*arguments):
    raise Killed


def job(checkpoint, out="out", **options):
    ssc = StreamingContext(checkpoint=checkpoint)
    numbers = ssc.fileStream("in", "csv", "n int", maxFilesPerBatch=1)
    numbers.groupBy().agg("sum(n) AS total").named("total").changes().toFiles(out, **options)
    return ssc


def run(*given, **options):
    with job(*given, **options) as ssc:
        ssc.processAllAvailable()


def totals(folder):
    return sorted(pd.read_parquet(folder)["total"])


@pytest.fixture
def numbers(shell):
    for at, lines in enumerate(["1\nx", "10", "100\ny"]):
        shell.write(f"in/{at}.csv", f"n\n{lines}\n")


def test_a_job_goes_on_from_an_earlier_batch_without_the_original(shell, numbers):
    run("ckpt")
    before = contents("ckpt")
    assert "goes on with batch 2" in shell("savepoint", "ckpt", "copy", "--batch", 1)
    assert contents("ckpt") == before
    shutil.rmtree("ckpt")
    assert Checkpoint("copy").rejected()["record"].tolist() == ["x"]
    assert "too few for a replay" in shell("inspect", "copy")
    with raises("OUTPUT_EXISTS"):
        run("copy")
    run("copy", "new")
    assert (totals("out"), totals("new")) == ([1, 11, 111], [111])
    assert Checkpoint("copy").rejected()["record"].tolist() == ["x", "y"]


def test_published_output_is_never_published_again(shell, numbers, monkeypatch):
    run("ckpt")
    Checkpoint("ckpt").savepoint("copy")
    shell.write("in/3.csv", "n\n1000\n")
    published, publish = [], FileSink.publish
    monkeypatch.setattr(FileSink, "publish", lambda *given: published.append(given[2]) or publish(*given))
    run("copy", ifExists="append")
    assert published == [3] and totals("out") == [1, 11, 111, 1111]
    run("copy")  # The output is its own now.


@pytest.mark.parametrize("old_job_goes_on", [False, True])
def test_output_that_the_old_job_owes_appears_once(shell, numbers, monkeypatch, old_job_goes_on):
    with pytest.raises(Killed), job("ckpt") as ssc, monkeypatch.context() as patch:
        ssc.step()
        patch.setattr(FileSink, "publish", kill)
        patch.setattr("dstream.driver.job.flush", kill)
        try:
            ssc.step()
        finally:
            ssc.stop()
    assert totals("out") == [1]
    Checkpoint("ckpt").savepoint("first").savepoint("copy")
    with raises("SINK_CHANGED", "batch 1"):
        run("copy", "new")
    if old_job_goes_on:
        with job("ckpt") as ssc:
            openJob(ssc)
    run("copy", ifExists="append")
    assert totals("out") == [1, 11, 111]


@pytest.mark.parametrize("published", [False, True])
def test_a_database_gets_the_last_batch_once(shell, monkeypatch, published):
    def build(ssc, **options):
        ssc.tableStream([pd.DataFrame({"n": [n]}) for n in range(3)]).toDatabase("shop.db", "numbers", **options)

    with StreamingContext(checkpoint="ckpt") as old:
        build(old)
        old.step()
        with monkeypatch.context() as patch:
            if not published:
                patch.setattr(DatabaseSink, "publish", lambda *given: None)
            old.step()
            assert "may not have written this batch" in shell("savepoint", "ckpt", "copy")
    with raises("OUTPUT_EXISTS"), StreamingContext(checkpoint="copy") as ssc:
        build(ssc)
        ssc.step()
    with StreamingContext(checkpoint="copy") as ssc:
        build(ssc, ifExists="append")
        ssc.processAllAvailable()
    with contextlib.closing(sqlite3.connect("shop.db")) as db:
        assert db.execute("SELECT n FROM numbers").fetchall() == [(0,), (1,), (2,)]


def test_get_or_create_does_not_set_up_again(shell):
    def setup():
        print("setting up")
        ssc = StreamingContext()
        ssc.queueStream([[1], [2]]).foreachRDD(lambda rdd: print(rdd.collect()))
        return ssc

    with StreamingContext.getOrCreate("ckpt", setup) as ssc:
        ssc.step()
    shell("savepoint", "ckpt", "copy")
    with StreamingContext.getOrCreate("copy", setup) as ssc:
        ssc.step()
    assert shell.capsys.readouterr().out == "[2]\n"


def test_input_that_only_a_pending_plan_has_is_kept(shell):
    def build(ssc, price, fn):
        prices = ssc.table(lambda: pd.DataFrame({"item": ["tea"], "price": price}), "0s")
        ssc.tableStream([pd.DataFrame({"item": ["tea"]})] * 2).join(prices, on="item").foreachBatch(fn)

    with pytest.raises(Killed), StreamingContext(checkpoint="ckpt") as ssc:
        build(ssc, price := [1], lambda rows, batch: batch and kill())
        ssc.step()
        price[0] = 2
        ssc.step()
    Checkpoint("ckpt").savepoint("copy")
    seen = []
    with StreamingContext(checkpoint="copy") as ssc:
        build(ssc, [3], lambda rows, batch: seen.extend(rows["price"]))
        ssc.step()
    assert seen == [2]


def test_a_copy_that_is_cut_short_is_no_checkpoint(shell, numbers, monkeypatch):
    run("ckpt")
    for writes in itertools.count(1):
        left = itertools.count(writes, -1)

        def mortal(method, left=left):
            return lambda *given: method(*given) if next(left) > 0 else kill()

        with monkeypatch.context() as patch:
            for name in ("write", "create", "delete"):
                patch.setattr(Storage, name, mortal(getattr(Storage, name)))
            try:
                Checkpoint("ckpt").savepoint(f"copy-{writes}")
                break
            except Killed:
                pass
        with raises("CHECKPOINT_CORRUPT", "partly copied"):
            run(f"copy-{writes}", "new")
    assert writes > 5 and not Path("new").exists()


def test_a_destination_in_use_is_refused(shell, numbers):
    run("ckpt")
    shell("savepoint", "ckpt", "copy")
    before = contents(".")
    for place in ("copy", "in", "in/0.csv"):
        assert "is in use" in shell("savepoint", "ckpt", place, status=1)
    assert "inside the checkpoint" in shell("savepoint", "ckpt", "ckpt/files/x", status=1)
    assert "not retained" in shell("savepoint", "ckpt", "other", "--batch", 3, status=1)
    assert contents(".") == before


@pytest.mark.parametrize("batch", [None, 1])
@pytest.mark.slow
def test_beside_a_job_that_cleans_what_is_being_copied(shell, monkeypatch, batch):
    for number in range(25):
        shell.write(f"in/{number}.csv", "n\n1\n")
    with dask.config.set({"dstream.retain": 2}), job("ckpt") as ssc:
        ssc.step(), ssc.step()
        add = Copy.add
        monkeypatch.setattr(Copy, "add", lambda *given: ssc.processAllAvailable() or add(*given))
        if batch is not None:
            assert "is running, and has deleted batch 1" in shell("savepoint", "ckpt", "copy", "--batch", 1, status=1)
        assert Checkpoint("ckpt").savepoint("copy").state("total")["total"].tolist() == [25]
