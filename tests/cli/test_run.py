"""`dstream run` as a user meets it: flags, signals, errors and exit status."""

import json
import os
import signal

import pandas as pd
import pytest

from dstream import Checkpoint
from dstream.cli.main import main
from tests.cli.support import THREADS_AND_WORKERS, await_file, dstream, finish, launch, write

pytestmark = pytest.mark.slow

PARSING = """
    from dataclasses import dataclass

    @dataclass(frozen=True)
    class Sale:
        item: str

    def parse(line):
        item, price = line.split(",")
        return Sale(item), {convert}(price)
"""

SALES = """
    import sys
    from dstream import StreamingContext
    from parsing import parse

    ssc = StreamingContext(checkpoint="from-the-script")
    takings = ssc.textFileStream("in").map(parse).updateStateByKey(lambda new, old: sum(new) + (old or 0))
    takings.foreachRDD(lambda rdd: print(sys.argv[1:], sorted((sale.item, n) for sale, n in rdd.collect())))
    ssc.start()
    ssc.awaitTermination()
"""

GATED = """
    import pathlib, time
    import pyarrow as pa
    from dstream import StreamingContext

    def wait_at_the_gate(table):
        pathlib.Path("waiting").touch()
        while not pathlib.Path("open").exists():
            time.sleep(0.01)
        return table

    ssc = StreamingContext(batchDuration="10ms", checkpoint="ckpt")
    rows = ssc.tableStream([pa.table({"n": [n]}) for n in range(3)])
    rows.mapArrow(wait_at_the_gate, "n bigint").toFiles("out")
    ssc.start()
    ssc.awaitTermination()
"""

TABLES = """
    from dstream import StreamingContext

    ssc = StreamingContext(partitions=3)
    rows = ssc.fileStream("in", "csv", schema="item varchar, price int, note varchar")
    rows.where("price > 0").groupBy("item").agg("sum(price) AS takings").named("takings").changes().toFiles("out")
    ssc.start()
    ssc.awaitTermination()
"""


@THREADS_AND_WORKERS
def test_an_error_in_user_code_is_shown_and_the_mended_job_goes_on(tmp_path, where):
    command = ("run", "jobs/sales.py", "--until-idle", "--checkpoint", "ckpt", *where, "--", "--mine")
    write(tmp_path / "jobs/sales.py", SALES)
    write(tmp_path / "jobs/parsing.py", PARSING.format(convert="int"))
    write(tmp_path / "in/monday.txt", "tea,2\ntea,3\n")
    assert dstream(tmp_path, *command)[0] == "['--mine'] [('tea', 5)]\n"
    write(tmp_path / "in/tuesday.txt", "tea,1\nbun,0.5\n")
    _, messages = dstream(tmp_path, *command, status=1)
    assert 'parsing.py", line 10, in parse\n    return Sale(item), int(price)' in messages
    assert "BatchFailed: batch 1 failed 3 times: step map(parse at parsing.py:8) failed on 'bun,0.5'" in messages
    assert "tuesday.txt" in messages and "site-packages" not in messages and "execution.py" not in messages
    write(tmp_path / "jobs/parsing.py", PARSING.format(convert="float"))
    assert dstream(tmp_path, *command)[0] == "['--mine'] [('bun', 0.5), ('tea', 6.0)]\n"
    assert not (tmp_path / "from-the-script").exists()


def test_sibling_modules_reach_workers_that_cannot_import_them(tmp_path, client):
    write(tmp_path / "sales.py", SALES)
    write(tmp_path / "parsing.py", PARSING.format(convert="int"))
    for day, expected in enumerate(["[('tea', 2)]", "[('tea', 4)]"]):
        write(tmp_path / f"in/{day}.txt", "tea,2\n")
        output, _ = dstream(tmp_path, "run", "sales.py", "--until-idle", "--scheduler", client.scheduler.address)
        assert output == f"[] {expected}\n"


@pytest.mark.parametrize(
    ("number", "where"), [(signal.SIGTERM, ()), pytest.param(signal.SIGINT, ("--workers", "1"), marks=pytest.mark.slow)]
)
def test_a_signal_lets_the_batch_commit(tmp_path, number, where):
    write(tmp_path / "job.py", GATED)
    process = launch(tmp_path, "run", "job.py", *where)
    await_file(process, tmp_path / "waiting")
    os.killpg(process.pid, number)  # As a terminal does.
    assert any("finishing this batch" in line for line in process.stderr)
    (tmp_path / "open").touch()
    finish(process)
    assert pd.read_parquet(tmp_path / "out")["n"].tolist() == [0]


def test_a_second_signal_stops_at_once_and_loses_nothing(tmp_path):
    write(tmp_path / "job.py", GATED)
    process = launch(tmp_path, "run", "job.py")
    await_file(process, tmp_path / "waiting")
    process.send_signal(signal.SIGINT)
    assert any("finishing this batch" in line for line in process.stderr)
    process.send_signal(signal.SIGINT)
    finish(process, 130)
    assert Checkpoint(tmp_path / "ckpt").batches().empty
    (tmp_path / "open").touch()
    dstream(tmp_path, "run", "job.py", "--until-idle")
    assert pd.read_parquet(tmp_path / "out")["n"].tolist() == [0, 1, 2]


def test_explain_runs_nothing_and_flags_beat_the_script_which_beats_conf(tmp_path):
    write(tmp_path / "job.py", TABLES)
    write(tmp_path / "conf.yaml", "dstream:\n  partitions: 5\n")
    output, _ = dstream(tmp_path, "explain", "job.py", "--conf", "conf.yaml", "--checkpoint", "ckpt")
    assert "parses item, price]" in output and 'state "takings"' in output
    assert ".  <-" not in output
    stages = output.partition("Stages of a batch with 3 partitions\n")[2].splitlines()
    assert len(stages) == 2
    assert "where(price > 0) -> prepare takings -> shuffle into 3" in stages[0] and "after 1" in stages[1]
    assert "with 4 partitions" in dstream(tmp_path, "explain", "job.py", "--partitions", "4")[0]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["conf.yaml", "job.py"]


def test_a_checkpoint_can_be_looked_into(tmp_path, capsys):
    write(tmp_path / "job.py", TABLES)
    write(tmp_path / "conf.yaml", "dstream.checkpoint: ckpt\n")
    write(tmp_path / "in/sales.csv", "item,price,note\ntea,2,\ntea,\x1b[2J,\ntea,3,\n")
    _, messages = dstream(tmp_path, "run", "job.py", "--conf", "conf.yaml", "--until-idle")
    assert messages.endswith("1 batch: 3 rows in, 1 out, 1 rejected (1 malformed)\n")

    def shown(*arguments, status=0):
        assert main([arguments[0], str(tmp_path / "ckpt"), *map(str, arguments[1:])]) == status
        return capsys.readouterr().out

    assert json.loads(shown("inspect", "--json"))["batches"][0]["rows_in"] == 3
    assert "takings" in shown("inspect")
    assert shown("state", "takings").split() == ["item", "takings", "tea", "5", "1", "row"]
    assert r"tea,\x1b[2J," in shown("rejected")
    shown("rejected", "--export", tmp_path / "export")
    [exported] = (tmp_path / "export/malformed/in").iterdir()
    assert exported.read_text() == "item,price,note\ntea,\x1b[2J,\n"
    shown("rejected", "--export", tmp_path / "export", status=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "there is no job file absent.py"),
        (["job.py", "--workers", "0"], "at least 1"),
        (["job.py", "--mine"], "go after --"),
        (["job.py", "--conf", "conf.yaml"], "dstream.retian is not a setting"),
    ],
)
def test_wrong_usage_exits_with_2(tmp_path, arguments, message):
    write(tmp_path / "job.py", TABLES)
    write(tmp_path / "conf.yaml", "dstream:\n  retian: 5\n")
    assert message in dstream(tmp_path, "run", *arguments, status=2)[1]


def test_a_job_that_is_refused_points_at_its_line(tmp_path):
    write(tmp_path / "job.py", TABLES.replace("price > 0", "prise > 0"))
    _, messages = dstream(tmp_path, "run", "job.py", status=1)
    assert 'job.py", line 6' in messages and "\nJobError: where(prise > 0)" in messages
    assert "projection.py" not in messages
