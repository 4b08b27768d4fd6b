"""One flipped bit costs only the batches that need its file, and no savepoint passes it on."""

import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

from dstream import Checkpoint
from tests.engine.support import as_totals, context, expected_totals, totals
from tests.errors import raises

pytestmark = pytest.mark.slow

JOB = """
ssc = StreamingContext(DaskContext("local[1]"))
rows = ssc.fileStream("in", "json", maxFilesPerBatch=1)
rows.groupBy("k").agg("sum(v) AS total").named("totals").changes().toFiles(sys.argv[1] if sys.argv[1:] else "out")
ssc.start()
"""


def flip(path, at=None):
    data = bytearray(Path(path).read_bytes())
    data[len(data) // 2 if at is None else at] ^= 4
    Path(path).write_bytes(data)


def feed(shell, number):
    shell.write(f"in/{number}.json", f'{{"k": "a", "v": {10**number}}}\n' + "broken\n" * (number > 0))


@pytest.fixture
def ran(shell):
    """Batches 0 to 4, of which each but the first has rejected a row."""
    shell.job(JOB)
    for number in range(5):
        feed(shell, number)
        shell.run()
    return shell


def total(checkpoint, batch=None):
    return Checkpoint(checkpoint).state("totals", batch)["total"].item()


@pytest.mark.parametrize(
    ("name", "at"),
    [("commits/4", None), ("commits/4", 8), ("commits/3", None), ("plans/4", None), ("plans/2", None), ("plans/0", 0)],
)
def test_every_command_works_on_the_other_batches(ran, name, at):
    folder, number = name.split("/")
    flip(f"ckpt/{folder}/{int(number):010}", at)
    readable = [batch for batch in range(5) if f"commits/{batch}" != name]
    assert Checkpoint("ckpt").batches()["batch"].tolist() == readable
    assert "totals" in Checkpoint("ckpt").steps()["name"].tolist()
    assert "totals" in ran("inspect", "ckpt") and "planned and not committed" not in ran.printed
    assert '"batch": 2' in ran("inspect", "ckpt", "--json", "--since", "2000-01-01")
    assert "Batch 1," in ran("inspect", "ckpt", "--batch", 1)
    assert "111" in ran("state", "ckpt", "totals", "--batch", 2, "--job", "job.py")
    assert "malformed 4 1 4" in ran("rejected", "ckpt")
    assert sum(Checkpoint("ckpt").exportRejected("mend").values()) == 4
    assert "No difference" in ran.replay("--to", 1, first=1)
    for batch in readable:
        ran("savepoint", "ckpt", f"copy-{batch}", "--batch", batch)
        assert total(f"copy-{batch}") == total("ckpt", batch) == int("1" * (batch + 1))
    assert f"{folder}/{int(number):010}" in ran("inspect", "ckpt", "--batch", number, status=1)


def test_the_damaged_batch_is_reported_and_never_taken_for_an_earlier_one(ran, caplog):
    flip("ckpt/commits/0000000004")
    assert "--batch 3" in ran("state", "ckpt", "totals", status=1)
    assert "--batch 3" in ran("savepoint", "ckpt", "copy", status=1) and not Path("copy").exists()
    ran("inspect", "ckpt")
    assert caplog.text.count("commits/0000000004 is damaged") == 1


def test_the_way_on_from_a_damaged_commit_works(ran):
    flip("ckpt/commits/0000000004")
    feed(ran, 5)
    with raises("CHECKPOINT_CORRUPT", "commits/0000000004 is damaged") as stopped:
        ran.run()
    ran(*shlex.split(re.search(r"dstream (savepoint .*)", str(stopped.value))[1]))
    ran.run("new-out", checkpoint="NEW")
    assert sorted(pd.read_parquet("new-out")["total"]) == [11111, 111111]


def test_a_damaged_epoch_file_stops_nothing(ran):
    flip(max(Path("ckpt/epochs").iterdir()))
    feed(ran, 5)
    ran.run()
    assert total("ckpt") == 111111


def test_the_way_on_from_a_damaged_state_file_works(ran):
    for path in Path("ckpt/files").glob("0000000004-*.arrow"):
        flip(path)
    feed(ran, 5)
    Path("ckpt").rename("moved")  # This process has the whole files in its cache.
    with raises("CHECKPOINT_CORRUPT", "is damaged") as stopped:
        ran.run(checkpoint="moved")
    ran(*shlex.split(re.search(r"dstream (savepoint .*)", str(stopped.value))[1]))
    ran.run("new-out", checkpoint="NEW")
    assert sorted(pd.read_parquet("new-out")["total"]) == [11111, 111111]


def test_the_way_on_from_a_damaged_plan_works(ran):
    feed(ran, 5)
    Path("ckpt/plans/0000000005").write_bytes(Path("ckpt/plans/0000000004").read_bytes())
    flip("ckpt/plans/0000000005")
    ran("inspect", "ckpt")
    ran("savepoint", "ckpt", "copy")
    with raises("CHECKPOINT_CORRUPT", r"(?s)plans/0000000005 is damaged.*delete it"):
        ran.run()
    Path("ckpt/plans/0000000005").unlink()
    ran.run()
    ran.run("new-out", checkpoint="copy")
    assert total("ckpt") == total("copy") == 111111 and len(pd.read_parquet("out")) == 6


def test_with_no_commit_left_the_rejected_rows_still_show(ran):
    for path in Path("ckpt/commits").iterdir():
        flip(path)
    assert len(Checkpoint("ckpt").rejected()) == 4
    assert "No earlier batch can be read" in ran("inspect", "ckpt", status=1)


def test_a_damaged_pool_costs_the_batches_that_share_it(tmp_path, monkeypatch):
    monkeypatch.setattr("dstream.checkpoint.records._LEAST_BYTES", 1)
    with context(tmp_path / "ckpt") as ssc:
        totals(ssc, 6).toMemory()
        ssc.tableStream([pd.DataFrame({"n": [1]})]).dropDuplicates().toMemory()
        ssc.processAllAvailable()
    flip(max((tmp_path / "ckpt/files").glob("*.pool")))
    checkpoint = Checkpoint(tmp_path / "ckpt")
    last = checkpoint.batches()["batch"].max()
    assert 0 <= last < 5
    assert as_totals(checkpoint.savepoint(tmp_path / "copy", last).state("takings")) == expected_totals(last + 1)


@pytest.mark.parametrize("retain", [3, "3s"])
def test_a_damaged_older_commit_does_not_stop_the_job_or_its_cleaning(tmp_path, retain, caplog):
    for batches in range(1, 10):
        with context(tmp_path, retain=retain, now_ms=1_700_000_000_000 + 1000 * batches) as ssc:
            totals(ssc, batches).toMemory()
            ssc.processAllAvailable()
        if batches == 4:
            flip(tmp_path / "commits/0000000002")
    assert "batch 2 cannot be read" in caplog.text and not (tmp_path / "commits/0000000002").exists()
    assert as_totals(Checkpoint(tmp_path).state("takings")) == expected_totals(9)


def test_a_savepoint_notices_a_flipped_bit_in_any_file_that_it_copies(tmp_path, monkeypatch):
    monkeypatch.setattr("dstream.graph.window._TOGETHER", 2)
    for number in range(9):
        (tmp_path / "in").mkdir(exist_ok=True)
        (tmp_path / f"in/{number}.json").write_text(f'{{"k": {number}}}\n' + "broken\n" * (number == 0))
    checkpoint, copy = tmp_path / "ckpt", tmp_path / "copy"
    with context(checkpoint) as ssc:
        rows = ssc.fileStream(tmp_path / "in", "json", "k bigint", maxFilesPerBatch=1).dropDuplicates()
        rows.join(ssc.table(lambda: pd.DataFrame({"k": range(9)}), "1h"), "k").toDatabase(tmp_path / "db", "rows")
        ssc.queueStream([[n] for n in range(9)]).window(20).foreachRDD(lambda rdd: None)
        for _ in range(6):
            ssc.step()
        Checkpoint(checkpoint).savepoint(tmp_path / "whole")
        copied = [path.relative_to(tmp_path / "whole") for path in (tmp_path / "whole").glob("[frs]*/*")]
        kinds = {"files.arrow", "files.json", "files.pickle", "files.pickles", "rejected.parquet", "staged.arrow"}
        assert {f"{name.parent}{name.suffix}" for name in copied} == kinds
        for name in copied:
            at = (checkpoint / name).read_bytes().index(b"broken") if name.suffix == ".parquet" else None
            flip(checkpoint / name, at)
            with raises("CHECKPOINT_CORRUPT", f"{name} is damaged"):
                Checkpoint(checkpoint).savepoint(copy)
            assert not list(copy.iterdir())
            flip(checkpoint / name, at)


def test_a_damaged_graph_is_neither_copied_nor_loaded(shell):
    shell.job("""
        def setup():
            open("set up", "a").write("x")
            ssc = StreamingContext()
            ssc.queueStream([[1]]).foreachRDD(lambda rdd: None)
            return ssc
        with StreamingContext.getOrCreate("ckpt", setup) as ssc:
            ssc.step()
    """)
    shell.run()
    shell("savepoint", "ckpt", "whole")
    flip("ckpt/graph", -20)
    shell("savepoint", "ckpt", "copy")
    shell.run()
    assert (Path("whole/graph").exists(), Path("copy/graph").exists(), Path("set up").read_text()) == (
        True,
        False,
        "xx",
    )
