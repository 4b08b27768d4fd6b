"""Storage or a scheduler that is away while the job is still being built is waited for, as in a batch."""

import pytest

from benchmarks.processes import Processes
from dstream import StreamingContext
from dstream.core import launch
from dstream.testing import ManualClock, jobOf
from tests.cli import support as command
from tests.engine.support import START_MS, Store, context, totals
from tests.errors import raises

CHECKPOINT = "sim://store/ckpt"


def down_for(clock, minutes, place):
    def fault(kind, path):
        if place in path and clock.now_ms() < START_MS + minutes * 60_000:
            raise ConnectionRefusedError("nobody is listening")

    return fault


@pytest.mark.parametrize("place", ["store/in", "store/in/day", "a.json", "/commits"])
@pytest.mark.parametrize(("minutes", "standby"), [(9, False), (11, False), (30, True)])
def test_inferring_a_schema_waits_as_long_as_a_batch_or_a_standby_would(monkeypatch, place, minutes, standby):
    monkeypatch.setattr(launch, "current", launch.LaunchOptions(standby=standby))
    store = Store()
    store.files["store/in/day/a.json"] = b'{"n": 1}\n'
    with context(CHECKPOINT, options=store.options) as ssc:
        store.fault = down_for(jobOf(ssc).clock, minutes, place)
        if minutes == 11:
            with raises("OUTAGE_TIMEOUT", "10 min: .* nobody is listening", cause="SERVICE_UNAVAILABLE"):
                ssc.fileStream("sim://store/in", "json", storageOptions=store.options)
        else:
            assert ssc.fileStream("sim://store/in", "json", storageOptions=store.options).columns == ["n"]
            assert jobOf(ssc).clock.now_ms() >= START_MS + minutes * 60_000 and jobOf(ssc).waiting is None


def test_a_folder_of_output_that_cannot_be_listed_is_not_taken_for_an_empty_one():
    store = Store()
    store.files["store/out/day=1/theirs.parquet"] = b""
    with context(CHECKPOINT, options=store.options) as ssc, raises("OUTPUT_EXISTS", r"day=1/theirs\.parquet"):
        store.fault = down_for(jobOf(ssc).clock, 1, "store/out/day=1")
        totals(ssc, 1).changes().toFiles("sim://store/out", storageOptions=store.options)
        ssc.step()


def counting(store):
    def setup():
        print("set up")
        ssc = StreamingContext()
        ssc.queueStream([[1], [2]]).foreachRDD(lambda rdd: print(rdd.collect()))
        return ssc

    with StreamingContext.getOrCreate(CHECKPOINT, setup, storageOptions=store.options) as ssc:
        ssc.step()


def test_get_or_create_waits_for_its_checkpoint(monkeypatch, capsys):
    counting(store := Store())
    monkeypatch.setattr("dstream.api.get_or_create.recovery.Clock", lambda: clock)
    store.fault = down_for(clock := ManualClock(START_MS), 5, "/graph")
    counting(store)
    assert capsys.readouterr().out == "set up\n[1]\n[2]\n" and clock.now_ms() > START_MS


def test_get_or_create_loads_no_graph_that_another_build_of_dstream_has_pickled(monkeypatch, capsys):
    counting(store := Store())
    monkeypatch.setattr("dstream.api.get_or_create.recovery._own_checksum", lambda: "another")
    counting(store)
    assert capsys.readouterr().out == "set up\n[1]\nset up\n[2]\n"


JOB = """
from dstream import StreamingContext

ssc = StreamingContext()
ssc.queueStream([[1, 2]]).foreachRDD(lambda rdd: print(rdd.sum()))
ssc.start()
"""


@pytest.mark.slow
def test_the_command_waits_for_a_scheduler_that_comes_later(tmp_path):
    command.write(tmp_path / "job.py", JOB)
    cluster = Processes(tmp_path)
    arguments = ["run", "job.py", "--until-idle", "--checkpoint", "ckpt", "--scheduler", cluster.address]
    settings = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "3s", "DASK_DSTREAM__OUTAGE_TIMEOUT": "1ms"}
    messages = command.finish(command.launch(tmp_path, *arguments, **settings), status=1)[1]
    assert "Unavailable: the start gave up" in messages and "no Dask scheduler answers" in messages

    del settings["DASK_DSTREAM__OUTAGE_TIMEOUT"]
    standby = command.launch(tmp_path, *arguments, "--standby", **settings)
    try:
        assert "the start is waiting: no Dask scheduler answers" in standby.stderr.readline()
        with cluster:
            cluster.start_worker("one")
            assert command.finish(standby)[0].split()[0] == "3"
    finally:
        standby.kill()
