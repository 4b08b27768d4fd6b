"""The remedies of errors that stop a job which has run. Each test causes the fault, then does as it is told."""

import contextlib
import re
import resource
import shlex
import shutil
import socket
import tempfile
from datetime import datetime

import pandas as pd
import pyarrow as pa
import pytest

from dstream import (
    BatchFailed,
    CheckpointError,
    DStreamError,
    InputError,
    JobError,
    OutputError,
    Source,
    StateMismatch,
    Unavailable,
    tumbling,
)
from dstream.core import launch
from dstream.driver import driver
from dstream.state.cache import CACHE
from tests.cli.support import dstream, write
from tests.engine.support import Store, as_totals, context, expected_totals, totals
from tests.errors import raises
from tests.stores import places

pytestmark = pytest.mark.slow


def run(checkpoint, build, **options):
    with context(checkpoint, retries=0, **options) as ssc:
        built = build(ssc)
        ssc.processAllAvailable()
    return built


def printed(pattern, kind, *arguments, **options):
    """The part of its remedy that `pattern` picks, once a run has failed."""
    with pytest.raises(kind) as raised:
        run(*arguments, **options)
    return re.search(pattern, str(raised.value).partition("\n")[2], re.DOTALL)[1]


def numbers(ssc, count):
    return ssc.tableStream([pa.table({"n": [n]}) for n in range(count)])


@pytest.fixture
def flags(monkeypatch):
    """`flags(text)` stands for a `--reset` on the command line, as a shell would read it."""

    def give(text=""):
        words = shlex.split(text)
        assert set(words[::2]) <= {"--reset"}
        monkeypatch.setattr(launch, "current", launch.LaunchOptions(resets=words[1::2]))

    return give


@pytest.mark.parametrize("error", [ValueError("no"), Unavailable("away")])
@pytest.mark.parametrize("kept", [True, False])
def test_a_failure_says_truly_where_a_restart_goes_on(tmp_path, error, kept):
    seen, checkpoint = [], tmp_path if kept else None

    def call(frame, batch):
        if batch and error:
            raise error
        seen.append(batch)

    def job(ssc):
        numbers(ssc, 2).foreachBatch(call)

    remedy = printed("(.*)", (BatchFailed, Unavailable), checkpoint, job, outage_timeout=0)
    error = None
    run(checkpoint, job)
    assert seen == ([0, 1] if kept else [0, 0, 1])
    assert ("Nothing is lost" in remedy, "begins afresh" in remedy) == (kept, not kept)


def test_a_failure_does_not_promise_what_a_socket_sends_meanwhile(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server, context(tmp_path, retries=0) as ssc:
        ssc.socketTextStream(*server.getsockname()).foreachRDD(lambda rdd: 1 / 0)
        with raises("BATCH_FAILED", "socket cannot be read again", cause="USER_CODE_FAILED") as raised:
            ssc.step()
    assert "Nothing is lost" not in str(raised.value)


def many_keys(ssc, batches):
    return ssc.tableStream([pa.table({"k": range(5000)})] * batches).groupBy("k").agg("count(*) AS n").toMemory()


@pytest.mark.parametrize("replaced", [False, True])
def test_a_temporary_folder_that_has_gone_is_no_fault_of_a_remote_checkpoint(tmp_path, monkeypatch, replaced):
    options, folder = Store().options, tmp_path / "tmp"
    run("sim://ckpt", lambda ssc: many_keys(ssc, 1), options=options)
    CACHE.clear()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    if replaced:
        folder.touch()
        with raises("STORAGE_REFUSED", r"(?s)temporary folder .*/tmp .*Make it a folder") as raised:
            run("sim://ckpt", lambda ssc: many_keys(ssc, 2), options=options)
        assert not re.search("damaged|--replan", str(raised.value))
        folder.unlink()
    view = run("sim://ckpt", lambda ssc: many_keys(ssc, 2), options=options)
    assert set(view.toPandas()["n"]) == {2} and folder.is_dir()


def test_damaged_state_is_restored_from_a_copy_and_no_input_is_offered_up(tmp_path):
    run(tmp_path / "ckpt", lambda ssc: totals(ssc, 1).toMemory())
    shutil.copytree(tmp_path / "ckpt", tmp_path / "copy")
    for path in (tmp_path / "ckpt/files").iterdir():
        path.write_bytes(path.read_bytes()[::-1])
    CACHE.clear()
    assert "--replan" not in printed(
        "(Restore that file.*)", CheckpointError, tmp_path / "ckpt", lambda ssc: totals(ssc, 2).toMemory()
    )
    shutil.copytree(tmp_path / "copy/files", tmp_path / "ckpt/files", dirs_exist_ok=True)
    assert as_totals(run(tmp_path / "ckpt", lambda ssc: totals(ssc, 2).toMemory()).toPandas()) == expected_totals(2)


@contextlib.contextmanager
def no_more_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("kind", ["sqlite", "delta", "files", "checkpoint"])
def test_too_many_open_files_asks_for_a_higher_limit_and_never_for_a_reset(tmp_path, monkeypatch, kind):
    place = places.Delta(str(tmp_path / "out")) if kind == "delta" else places.Sqlite(str(tmp_path / "out"))
    name = "run_batch" if kind == "checkpoint" else "publish"
    real = getattr(driver, name)

    def starved(*arguments):
        with no_more_files():
            return real(*arguments)

    with context(tmp_path / "ckpt", retries=0) as ssc:
        counts = numbers(ssc, 2).groupBy("n").agg("count(*) AS c")
        counts.changes().toFiles(place.url) if kind == "files" else place.write(counts)
        ssc.step()
        with monkeypatch.context() as patch, pytest.raises(DStreamError, match="ulimit -n") as raised:
            patch.setattr(driver, name, starved)
            ssc.step()
        assert not re.search("--re|damaged", str(raised.value))
        ssc.step()
    assert len(pd.read_parquet(place.url) if kind == "files" else place.read()) == 2


def test_the_printed_statements_make_tables_fit(tmp_path):
    database, statements = places.Sqlite(str(tmp_path / "out.db")), []

    def job(ssc):
        for table in "ab":
            database.write(numbers(ssc, 2).named(table).groupBy("n").agg("count(*) AS c"), table)

    for table in "ab":
        database.sql(f"CREATE TABLE {table} (n bigint)")
    for _ in range(4):
        statements.append(printed("[Rr]un: (.*)", OutputError, tmp_path / "ckpt", job))
        database.sql(statements[-1])
    run(tmp_path / "ckpt", job)
    assert sorted(statement.split()[0] for statement in statements) == ["ALTER", "ALTER", "CREATE", "CREATE"]
    assert places.bag(database.read("a")) == places.bag(database.read("b")) == places.bag([(0, 1), (1, 1)])


@pytest.mark.parametrize("windowed", [False, True])
def test_giving_up_a_refused_batch_costs_no_other_row(tmp_path, flags, windowed):
    database = places.Sqlite(str(tmp_path / "out.db"))

    def job(count):
        frames = [pa.table({"t": [datetime(2020, 1, day)], "k": [day]}) for day in range(1, count + 1)]
        window, options = (tumbling("1h"), {"emit": "updates"}) if windowed else (None, {})
        return lambda ssc: database.write(
            ssc.tableStream(frames).withWatermark("t", 0).groupBy("k", window=window).agg("count(*) AS n", **options)
        )

    run(tmp_path / "ckpt", job(3))
    database.sql("CREATE TRIGGER no BEFORE INSERT ON t BEGIN SELECT raise(ABORT, 'no'); END")
    remedy = printed("(.*)", OutputError, tmp_path / "ckpt", job(4))
    database.sql("DROP TRIGGER no")
    if "Or empty the table" in remedy:
        database.sql("DELETE FROM t")
    flags(re.search("--reset .*", remedy)[0])
    run(tmp_path / "ckpt", job(5))
    assert {row["k"] for row in database.read()} >= {1, 2, 3, 5}


@pytest.mark.parametrize("follow", ["run it once more", "reset"])
def test_a_sink_that_may_owe_a_batch_can_be_removed(tmp_path, flags, follow):
    def job(count, *names):
        return lambda ssc: [rows.toFiles(tmp_path / name) for rows in [numbers(ssc, count)] for name in names]

    run(tmp_path / "ckpt", job(1, "kept", "old one"))
    shutil.rmtree(tmp_path / "ckpt/published")  # As a crash would have left it.
    reset = printed("once more with it.*(--reset .*)", StateMismatch, tmp_path / "ckpt", job(2, "kept"))
    flags(reset) if follow == "reset" else run(tmp_path / "ckpt", job(1, "kept", "old one"))
    run(tmp_path / "ckpt", job(2, "kept"))
    assert sorted(pd.read_parquet(tmp_path / "kept")["n"]) == [0, 1]


def test_staged_rows_that_are_lost_can_be_given_up(tmp_path, flags):
    database = places.Sqlite(str(tmp_path / "out.db"))
    run(tmp_path / "ckpt", lambda ssc: database.write(numbers(ssc, 1)))
    database.sql("CREATE TRIGGER no BEFORE INSERT ON t WHEN new.n = 1 BEGIN SELECT raise(ABORT, 'no'); END")
    printed("(The batch is kept)", OutputError, tmp_path / "ckpt", lambda ssc: database.write(numbers(ssc, 2)))
    shutil.rmtree(tmp_path / "ckpt/staged")
    flags(printed("(--reset .*)", CheckpointError, tmp_path / "ckpt", lambda ssc: database.write(numbers(ssc, 3))))
    run(tmp_path / "ckpt", lambda ssc: database.write(numbers(ssc, 3)))
    assert places.bag(database.read()) == places.bag([(0,), (2,)])


def test_an_old_copy_of_a_checkpoint_goes_on_once_the_later_output_is_deleted(tmp_path):
    def job(count):
        return lambda ssc: numbers(ssc, count).toFiles(tmp_path / "out")

    run(tmp_path / "ckpt", job(1))
    shutil.copytree(tmp_path / "ckpt", tmp_path / "copy")
    early = set((tmp_path / "out").glob("*.parquet"))
    run(tmp_path / "ckpt", job(3))
    shutil.rmtree(printed("from batch 1 on, and (.*)", OutputError, tmp_path / "copy", job(3)))
    for path in set((tmp_path / "out").glob("*.parquet")) - early:
        path.unlink()
    run(tmp_path / "copy", job(3))
    assert sorted(pd.read_parquet(tmp_path / "out")["n"]) == [0, 1, 2]


def test_an_edited_step_is_found_by_the_printed_name(tmp_path):
    def twins(ssc, count, conditions, names=(None, None)):
        rows = numbers(ssc, count)
        steps = [rows.where(condition).groupBy().agg("count(*) AS c") for condition in conditions]
        return [(step.named(name) if name else step).toMemory() for step, name in zip(steps, names, strict=True)]

    run(tmp_path, lambda ssc: twins(ssc, 3, ["n < 1", "n >= 1"]))
    name = printed(r'\.named\("(.*?)"\)', StateMismatch, tmp_path, lambda ssc: twins(ssc, 4, ["n > 0", "n <= 0"]))
    views = run(tmp_path, lambda ssc: twins(ssc, 4, ["n > 0", "n <= 0"], [None, name]))
    assert [view.toPandas()["c"].item() for view in views] == [3, 1]


def test_a_source_that_was_emptied_starts_afresh(tmp_path, flags):
    class Counter(Source):
        name, schema = "counter", "n bigint"

        def __init__(self, end):
            self.end = end

        def latest(self):
            return self.end

        def read(self, start, end):
            return pa.table({"n": range(start, end)})

    run(tmp_path, lambda ssc: ssc.sourceStream(Counter(3)).toMemory())
    reset = printed("(--reset) NAME", InputError, tmp_path, lambda ssc: ssc.sourceStream(Counter(1)).toMemory())
    with context(tmp_path) as ssc:
        ssc.sourceStream(Counter(1)).toMemory()
        flags(f"{reset} {shlex.quote(re.search('source .(.*?).[];]', ssc.explain())[1])}")
    assert run(tmp_path, lambda ssc: ssc.sourceStream(Counter(1)).toMemory()).toPandas()["n"].tolist() == [0, 1, 2, 0]


@pytest.mark.parametrize("kind", ["frames", "queue"])
def test_a_list_of_batches_goes_on_once_it_is_given_whole(tmp_path, kind):
    def job(*batches):
        if kind == "queue":
            return lambda ssc: ssc.queueStream([[(n,)] for n in batches]).toTable("n int").toMemory()
        return lambda ssc: ssc.tableStream([pa.table({"n": [n]}) for n in batches]).toMemory()

    run(tmp_path, job(0, 1))
    printed("(Give the same) .* again, followed by", InputError, tmp_path, job(0))
    assert run(tmp_path, job(0, 1, 2)).toPandas()["n"].tolist() == [0, 1, 2]


def test_a_finished_job_runs_again_with_a_new_checkpoint_and_output(tmp_path):
    with context(tmp_path / "ckpt") as ssc:
        numbers(ssc, 1).toFiles(tmp_path / "out")
        ssc.processAllAvailable(finish=True)
    printed(
        "(a new checkpoint and output)",
        JobError,
        tmp_path / "ckpt",
        lambda ssc: numbers(ssc, 2).toFiles(tmp_path / "out"),
    )
    run(tmp_path / "ckpt-2", lambda ssc: numbers(ssc, 2).toFiles(tmp_path / "out-2"))
    assert sorted(pd.read_parquet(tmp_path / "out-2")["n"]) == [0, 1]


def test_a_bad_record_that_stopped_the_job_is_set_aside_by_the_printed_option(tmp_path):
    def job(how):
        return lambda ssc: ssc.fileStream(tmp_path / "in", "json", "n int", onBadRecord=how).toMemory()

    write(tmp_path / "in/a.json", '{"n": 1}\n{"n": "x"}\n{"n": 3}\n')
    how = printed('onBadRecord="(.*?)"', InputError, tmp_path / "ckpt", job("fail"))
    assert run(tmp_path / "ckpt", job(how)).toPandas()["n"].tolist() == [1, 3]


def test_a_delta_table_takes_a_new_column_once_it_is_added(tmp_path):
    from deltalake import Field

    delta = places.Delta(str(tmp_path / "out"))

    def wider(ssc):
        delta.write(numbers(ssc, 2).withColumn("m", "n * 2"))

    run(tmp_path / "ckpt", lambda ssc: delta.write(numbers(ssc, 1)))
    method = printed(r"DeltaTable\.alter\.(\w+)", OutputError, tmp_path / "ckpt", wider)
    getattr(delta.table().alter, method)(Field("m", "long"))
    run(tmp_path / "ckpt", wider)
    assert places.bag(delta.read()) == places.bag([(0, None), (1, 2)])


def test_the_printed_commands_work_in_a_shell(tmp_path):
    script = """
        import sys
        import pandas as pd
        from dstream import StreamingContext

        output, key, count = sys.argv[1:]
        ssc = StreamingContext(checkpoint="ckpt")
        rows = ssc.tableStream([pd.DataFrame({"a": [1], "b": [2]})] * int(count))
        rows.groupBy(key).agg("count(*) AS n").named("my totals").changes().select("n").toFiles(output)
        ssc.processAllAvailable()
    """
    write(tmp_path / "job.py", script)
    dstream(tmp_path, "run", "job.py", "--", "old", "a", 1)
    for arguments, pattern in ((("new", "a", 2), "--accept-sink-change .*"), (("new", "b", 3), "--reset .*")):
        _, said = dstream(tmp_path, "run", "job.py", "--", *arguments, status=1)
        dstream(tmp_path, "run", "job.py", *shlex.split(re.search(pattern, said)[0]), "--", *arguments)
    assert sorted(pd.read_parquet(tmp_path / "new")["n"]) == [1, 2]


def test_a_checkpoint_that_is_removed_under_a_job_is_not_called_damaged(tmp_path):
    with context(tmp_path / "ckpt") as ssc:
        view = totals(ssc, 1).toMemory()
        ssc.step()
        (tmp_path / "ckpt").rename(tmp_path / "copy")
        CACHE.clear()
        with raises("CHECKPOINT_NOT_FOUND", r"(?s)was removed while the job ran.*Restore it"):
            view.toPandas()
        (tmp_path / "copy").rename(tmp_path / "ckpt")
        assert as_totals(view.toPandas()) == expected_totals(1)
