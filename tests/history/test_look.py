"""`dstream inspect`, `state` and `rejected`."""

import json
import os
import shutil
import sys
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from dstream import Checkpoint, StreamingContext
from dstream.history.states import SavedState
from dstream.testing import ManualClock, setClock
from dstream.ui.frames import format_table
from tests.errors import raises
from tests.history.conftest import contents


def count_keys(frames):
    with StreamingContext(checkpoint="ckpt") as ssc:
        setClock(ssc, ManualClock(86_400_000))
        ssc.tableStream(frames).groupBy("k").agg("count(*) AS n").named("counts").changes().toFiles("out")
        while ssc.step():
            pass


def test_inspect_finds_batches_by_time(shell):
    with dask.config.set({"dstream.retain": 25}):
        count_keys([pd.DataFrame({"k": [n]}) for n in range(30)])
    before = contents("ckpt")
    shown = shell("inspect", "ckpt")
    assert "retains batches 5 to 29. A replay can begin at 6." in shown
    assert "\n10 1970-01-02 00:00:10 0 1 1 0\n" in shown and "\n9 " not in shown and "20 of 25 batches" in shown
    since = json.loads(shell("inspect", "ckpt", "--json", "--since", "1970-01-02 01:00:07+01:00", "--limit", 2))
    assert [batch["batch"] for batch in since["batches"]] == [7, 8]
    assert 'source "tables" read 1 row of tables of k' in shell("inspect", "ckpt", "--batch", 7)
    assert "is not retained" in shell("inspect", "ckpt", "--batch", 4, status=1)
    assert "is not a time" in shell("inspect", "ckpt", "--since", "last night", status=2)
    assert contents("ckpt") == before


def test_large_state_is_read_a_slice_at_a_time(shell, monkeypatch):
    count_keys([pd.DataFrame({"k": range(3000)}), pd.DataFrame({"k": [5, 2999]})])
    assert shell("state", "ckpt", "counts", "--limit", 2).startswith("k n\n0 1\n1 1\n")
    sizes, rows = [], SavedState.rows
    monkeypatch.setattr("dstream.history.states.SLICE_BYTES", 10_000)
    monkeypatch.setattr(SavedState, "rows", lambda *a, **k: sizes.append(len(found := rows(*a, **k))) or found)
    assert shell("state", "ckpt", "counts", "--limit", 2).startswith("k n\n0 1\n1 1\n3,000 rows; these are the first 2")
    assert max(sizes) < 600
    assert shell("state", "ckpt", "counts", "--where", "n > 1") == "k n\n5 2\n2999 2\n2 rows"
    assert shell("state", "ckpt", "counts", "--where", "n > 1", "--batch", 0) == "k n\n0 rows"
    assert sum(json.loads(line)["n"] for line in shell("state", "ckpt", "counts", "--json").splitlines()) == 3002
    assert Checkpoint("ckpt").state("counts")["k"].tolist() == list(range(3000))
    assert "The columns are: k, n" in shell("state", "ckpt", "counts", "--where", "m > 1", status=1)
    assert "It has: counts" in shell("state", "ckpt", "count", status=1)


def test_output_fits_a_terminal_and_sends_it_nothing(shell, monkeypatch):
    shell.write(f"{'long' * 30}/a.csv", f"k,n\n\x1b[2J{'x' * 500},1\n漢{'字' * 90},2\n\x1b[2J{'y' * 500},z\n")
    with StreamingContext(checkpoint="ckpt") as ssc:
        rows = ssc.fileStream("long" * 30, "csv", "k varchar, n int")
        rows.groupBy("k").agg("sum(n) * 1000000000000 AS n").named("sums").toMemory()
        ssc.processAllAvailable()
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr(shutil, "get_terminal_size", lambda: os.terminal_size((80, 24)))
    for command, lines in {"inspect ckpt": 1, "rejected ckpt": 3, "state ckpt sums": 1}.items():
        shell(*command.split())
        assert "\x1b" not in shell.printed
        assert max(len(line) + line.count("字") for line in shell.printed.splitlines()) <= 80 * lines
    assert "2000000000000" in shell.printed


def test_a_table_shows_times_that_python_cannot_hold():
    shown = format_table(pa.table({"t": pa.array([2**60], pa.timestamp("us"))}))
    assert shown.split() == ["t", *str(np.datetime64(2**60, "us")).split("T")]


def test_the_newest_rejected_rows_are_found_without_the_others(shell):
    for number in range(4):
        shell.write(f"in/{number}.csv", "n\n" + "".join(f"x{number}{line}\n" for line in range(5)))
    with StreamingContext(checkpoint="ckpt") as ssc:
        ssc.fileStream("in", "csv", "n int", maxFilesPerBatch=1, allowAllRejected=True).toMemory()
        ssc.processAllAvailable()
    shown = shell("rejected", "ckpt", "--limit", 1, "--to", 2)
    assert "2.csv, line 6" in shown and "x24" in shown and "x23" not in shown and "malformed 15 0 2" in shown
    assert len(shell("rejected", "ckpt", "--json", "--from", 3).splitlines()) == 5
    assert shell("rejected", "ckpt", "--reason", "late") == "No rejected rows."
    min(Path("ckpt/rejected").iterdir()).write_bytes(b"torn")
    assert Checkpoint("ckpt").rejected(limit=6)["record"].tolist() == ["x24", "x30", "x31", "x32", "x33", "x34"]
    assert "is damaged" in shell("rejected", "ckpt", status=1)


@pytest.mark.slow
def test_a_batch_that_is_cleaned_while_it_is_read_is_not_called_damage(shell, monkeypatch):
    with dask.config.set({"dstream.retain": 2}), StreamingContext(checkpoint="ckpt") as ssc:
        frames = [pd.DataFrame({"k": [1]})] * 30
        ssc.tableStream(frames).groupBy("k").agg("count(*) AS n").named("counts").toMemory()
        ssc.step()
        rows = SavedState.rows

        def later(*given, **how):
            ssc.processAllAvailable()
            return rows(*given, **how)

        monkeypatch.setattr(SavedState, "rows", later)
        with raises("BATCH_CLEANED", "batch 0"):
            Checkpoint("ckpt").state("counts")
