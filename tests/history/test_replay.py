"""`dstream replay` of table jobs."""

import shutil
from pathlib import Path

import dask
import pandas as pd
import pytest

from dstream import Checkpoint, StreamingContext
from dstream.history.replay import PastBatch
from tests.errors import raises
from tests.history.conftest import contents

SALES = """
    ssc = StreamingContext()
    sales = ssc.fileStream("in", "csv", "item varchar, price double, t timestamp", maxFilesPerBatch=1)
    totals = sales.groupBy("item").agg("sum(price) AS total").named("totals")
    totals.changes().toFiles("out")
    ssc.start()
    ssc.awaitTermination()
"""
DAYS = ["tea,1,2024-01-01\ncake,2,2024-01-01", "tea,3,2024-01-02", "cake,-4,2024-01-03\ntea,x,2024-01-03"]


def sell(shell, days=DAYS, job=SALES, first=0):
    for number, lines in enumerate(days, first):
        shell.write(f"in/{number}.csv", f"item,price,t\n{lines}\n")
    if job:
        shell.job(job)
    shell.run()


def fail_a_batch(shell):
    shell.job(SALES.replace("ssc.start()", "sales.foreachBatch(lambda *_: 1 / 0); ssc.start()"), "bad.py")
    with dask.config.set({"dstream.retries": 0}), raises("BATCH_FAILED", "division", cause="USER_CODE_FAILED"):
        shell.run(path="bad.py")


def test_an_unchanged_job_gives_its_output_again_and_touches_nothing(shell):
    sell(shell)
    before = contents("ckpt", "out", "in")
    shown = shell.replay("--partitions", 3, first=1, into="again")
    assert "Replayed 2 batches (1-2)" in shown
    assert 'state "totals" the same\nsink "output-out" the same' in shown
    assert pd.read_parquet("again/output-out")[["item", "total"]].values.tolist() == [["tea", 4], ["cake", -2]]
    assert Checkpoint("again/checkpoint").rejected()["record"].tolist() == ["tea,x,2024-01-03"]
    assert contents("ckpt", "out", "in") == before


@pytest.mark.parametrize("how", ['"out", "csv", "item"', pytest.param('"out", "json"', marks=pytest.mark.slow)])
def test_an_edit_shows_the_first_batch_and_the_rows_that_it_changes(shell, how):
    sell(shell, job=SALES.replace('"out"', how))
    shell.edit("sales.groupBy", 'sales.withColumn("price", "abs(price)").groupBy')
    shown = shell.replay(status=1)
    assert "- cake -2.0\n+ cake 6.0" in shown
    assert 'sink "output-out":\n1 row only as committed (-), 1 only in the replay (+)' in shown
    assert shown.endswith("Differences in 1 batch. The first is batch 2.")
    assert "No difference" in shell.replay("--to", 1)
    shutil.rmtree("out")
    assert "The committed rows cannot be read back" in shell.replay(first=2, status=1)


@pytest.mark.slow
def test_state_differs_for_as_long_as_any_key_does(shell):
    sell(shell, [f"{item},2024-01-01" for item in ("tea,1", "tea,-5", "cake,1", "tea,5", "cake,1")])
    shell.edit("sales.groupBy", 'sales.where("abs(price) < 5").groupBy')
    shown = shell.replay(status=1)
    assert 'state "totals" differs in batches 1-2\nsink "output-out" differs in batches 1, 3' in shown


def test_sums_in_another_order_are_no_difference(shell):
    shell.job("""
        import numpy as np
        ssc, rng = StreamingContext(), np.random.default_rng(0)
        frames = [pd.DataFrame({"k": rng.integers(0, 20, 3000), "v": rng.normal(0, 1000, 3000)}) for _ in range(2)]
        ssc.tableStream(frames).groupBy("k").agg("sum(v) AS total", "stddev(v) AS spread").changes().toFiles("out")
        ssc.start()
        ssc.awaitTermination()
    """)
    shell.run(partitions=1)
    assert "No difference" in shell.replay("--partitions", 5, into="again")
    assert set(pd.read_parquet("out")["total"]) != set(pd.read_parquet("again/output-out")["total"])


@pytest.mark.slow
def test_batches_keep_their_own_times_and_watermarks(shell):
    job = SALES.replace('"item")', '"item", window=tumbling("1d"))').replace(
        ".changes()", '.select("*", "now() AS at")'
    )
    sell(shell, DAYS[:2], job.replace("sales.groupBy", 'sales.withWatermark("t", "0s").groupBy'))
    sell(shell, ["tea,9,2024-01-01"], None, first=2)
    assert Checkpoint("ckpt").rejected()["reason"].tolist() == ["late"]
    shell.edit('"0s"', '"5d"')
    assert "No difference" in shell.replay()
    assert "0 late, where 1 were" in shell.replay("--reset", "watermark-t", status=1)
    shell.edit('"5d"', '"0s"')
    assert "No difference" in shell.replay("--reset", "watermark-t")


@pytest.mark.slow
def test_steps_may_be_named_added_and_moved(shell):
    sell(shell)
    shell.edit("maxFilesPerBatch=1)", 'maxFilesPerBatch=1).named("till")')
    shell.edit('"out"', '"elsewhere"')
    assert "No difference" in shell.replay(first=1)
    shell.edit("ssc.start()", 'sales.groupBy().agg("count(*) AS n").named("count").toMemory()\nssc.start()')
    assert 'state "count":\nthe committed batch has no such step' in shell.replay(first=1, into="more", status=1)
    assert Checkpoint("more/checkpoint").state("count")["n"].tolist() == [2]
    assert not Path("elsewhere").exists()


def test_state_that_does_not_fit_names_the_remedy(shell):
    sell(shell)
    shell.edit('"sum(price) AS total"', '"sum(price) AS total", "max(price) AS top"')
    shown = shell.replay(first=1, into="again", status=1)
    assert "StateMismatch" in shown and "with: --reset totals" in shown
    assert "it has gained top" in shell.replay("--reset", "totals", first=1, into="again", status=1)
    assert Checkpoint("again/checkpoint").state("totals")["total"].tolist() == [-4, 3]
    assert "STEP_NOT_FOUND" in shell.replay("--reset", "total", status=1)


@pytest.mark.parametrize("after_a_failure", [False, True])
def test_a_batch_that_reset_a_step_does_so_again(shell, after_a_failure):
    sell(shell, DAYS[:1])
    shell.write("in/1.csv", f"item,price,t\n{DAYS[1]}\n")
    if after_a_failure:
        fail_a_batch(shell)
    shell.run(resets=["totals"])
    assert Checkpoint("ckpt").state("totals")["total"].tolist() == [3]
    assert "No difference" in shell.replay()
    assert "No difference" in shell.replay(first=1)


def test_a_saved_snapshot_stands_for_its_loader(shell):
    shell.job("""
        def prices():
            print("loading")
            return pd.read_csv("prices.csv")

        ssc = StreamingContext()
        sales = ssc.tableStream([pd.DataFrame({"item": ["tea"]})] * 3)
        sales.join(ssc.table(prices, "1h"), on="item").toFiles("out")
        ssc.start()
        ssc.awaitTermination()
    """)
    shell.write("prices.csv", "item,price\ntea,3\n")
    shell.run()
    shell.write("prices.csv", "item,price\ntea,4\n")
    for first in (0, 2):
        assert "loading" not in shell.replay(first=first)
    shell.edit('"prices.csv")', '"prices.csv").dropna()')
    shown = shell.replay(first=1, status=1)
    assert "has another loader" in shown and "- tea 3\n+ tea 4" in shown


def test_callbacks_are_recorded_and_called_only_if_asked_for(shell):
    sell(shell, job=SALES.replace("ssc.start()", 'sales.foreachBatch(lambda rows, n: print("called", n)); ssc.start()'))
    shown = shell.replay(into="quiet")
    assert "called" not in shown and "not compared" in shown
    assert pd.read_parquet("quiet/foreachBatch")["price"].tolist() == [1, 2, 3, -4]
    assert "called 1\ncalled 2" in shell.replay("--callbacks", first=1)


@pytest.mark.parametrize(
    "line",
    [
        'shutil.rmtree("out", ignore_errors=True)',
        'shutil.rmtree("ckpt")',
        'open("out/x", "w")',
        'os.rename("out", "o")',
    ],
)
def test_a_script_cannot_clear_what_it_once_wrote(shell, line):
    sell(shell, DAYS[:1])
    before = contents("ckpt", "out")
    shell.edit("ssc = ", f"import os, shutil\n{line}\nssc = ")
    assert "the script was stopped from changing" in shell.replay(status=1)
    assert contents("ckpt", "out") == before


def test_what_cannot_be_replayed_is_refused_before_anything_is_written(shell):
    with dask.config.set({"dstream.retain": 2}):
        sell(shell)
    before = contents(".")
    assert "can replay batches 2 to 2" in shell.replay(first=1, status=1)
    assert "can replay batches 2 to 2" in shell.replay("--to", 3, first=2, status=1)
    assert "is before" in shell.replay("--to", 1, first=2, status=2)
    assert "there is no checkpoint" in shell.replay(checkpoint="nowhere", status=1)
    for into, why in {"ckpt/r": "inside the checkpoint", "in/r": "uses", "out/r": "uses", "job.py": "in use"}.items():
        assert why in shell.replay(first=2, into=into, status=1)
    assert contents(".") == before


def test_input_that_is_elsewhere_or_gone_is_an_error(shell):
    sell(shell)
    Path("in/1.csv").unlink()
    shown = shell.replay(status=1)
    assert "1.csv has vanished" in shown and "--replan" not in shown
    shell.edit('"in"', '"other"')
    assert "which this job does not read" in shell.replay(status=1)


def test_input_that_a_batch_gave_up_is_not_asked_for(shell):
    sell(shell, DAYS[:1])
    shell.write("in/1.csv", f"item,price,t\n{DAYS[1]}\n")
    fail_a_batch(shell)
    Path("in/1.csv").unlink()
    shell.run(replans=[("files-in", 1)])
    assert "No difference" in shell.replay()
    assert "nothing was written" in shell("rejected", "ckpt", "--export", "mend")


@pytest.mark.slow
def test_a_job_that_began_at_a_savepoint_is_replayed_across_it(shell):
    sell(shell)
    shell("savepoint", "ckpt", "copy", "--batch", 0)
    shell.edit('"out"', '"new"')
    shell.run(checkpoint="copy")
    assert "No difference" in shell.replay(checkpoint="copy")


def test_a_script_cannot_hide_the_outcome(shell):
    sell(shell, DAYS[:1])
    shell.edit("ssc.start()", "try:\n    ssc.start()\nexcept BaseException:\n    sys.exit(0)")
    shell.edit("sales.groupBy", 'sales.where("price > 1").groupBy')
    assert "The first is batch 0" in shell.replay(status=1)
    shell.edit("ssc = ", "sys.exit(0)\nssc = ")
    assert "before it started a job" in shell.replay(status=1)


@pytest.mark.slow
def test_beside_a_running_job_that_cleans(shell, monkeypatch):
    shell.job("""
        def build(ssc):
            frames = [pd.DataFrame({"k": [n % 3]}) for n in range(40)]
            ssc.tableStream(frames).groupBy("k").agg("count(*) AS n").changes().toFiles("out")

        if __name__ == "__main__":
            build(ssc := StreamingContext())
            ssc.start()
    """)
    exec(Path("job.py").read_text(), job := {"__name__": "live"})
    with dask.config.set({"dstream.retain": 4}), StreamingContext(checkpoint="ckpt") as live:
        job["build"](live)
        for _ in range(4):
            live.step()
        assert "No difference" in shell.replay(first=1)
        assert live.step().batch == 4  # It has not been superseded.
        replanned = PastBatch.replanned

        def meanwhile(*arguments):
            with monkeypatch.context() as patch:
                patch.setattr("dstream.cli.script._guarded", [])
                for _ in range(20):
                    live.step()
            return replanned(*arguments)

        monkeypatch.setattr(PastBatch, "replanned", meanwhile)
        assert "BATCH_CLEANED" in shell.replay(first=2, status=1)


def test_a_job_started_from_a_replay_never_gets_its_receipts(shell):
    sell(shell, DAYS[:2])
    shell.replay(into="again")
    before = contents("out")
    with raises("OUTPUT_EXISTS"):
        shell.run(checkpoint="again/checkpoint")
    assert contents("out") == before
