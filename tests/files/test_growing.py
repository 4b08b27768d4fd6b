"""Files that are still being written, and last lines without a newline."""

import bz2
import gzip
import io
import lzma
import os
import time
import zipfile
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dstream.connectors.files import waiting
from dstream.driver.planning import BatchRequest, Trigger
from dstream.testing import driverOf
from tests.errors import raises

SCHEMA = "n int, s varchar"


def parquet(table, **options):
    sink = io.BytesIO()
    pq.write_table(table, sink, **options)
    return sink.getvalue()


def zipped(*members):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__MACOSX/._0.csv", "junk")
        for number, data in enumerate(members):
            archive.writestr(f"{number}.csv", data)
    return sink.getvalue()


PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zip": zipped,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("csv", '\ufeffTitle\r\nn,s\r\n1,é\r\n22,"a,\r\n""b"""\r\n'),
        ("json", '\ufeff{"n":1,"s":"é"}\r\n{"n":22,"s":"a,\\r\\n\\"b\\""}\n'),
    ],
)
def test_a_file_written_byte_by_byte_gives_each_row_whole_and_once(bench, format, text):
    ssc = bench.start(format, SCHEMA)
    for byte in text.encode():
        bench.append("a", [byte])
        ssc.step()
    assert bench.rows() == [(1, "é"), (22, 'a,\r\n"b"')]
    assert bench.rejected().empty


@pytest.mark.parametrize(("format", "text"), [("csv", "n,s\n1,a\n2,b"), ("json", '{"n":1,"s":"a"}\n{"n":2,"s":"b"}')])
def test_a_still_file_without_its_last_newline_is_read_whole_in_one_step(bench, format, text):
    bench.write("a", text)
    bench.start(format, SCHEMA).step()
    assert bench.rows() == [(1, "a"), (2, "b")]


def own_time(monkeypatch):
    """The waiting code's own `time` module. Changing the real one would reach the threads of a cluster's client."""
    clock = SimpleNamespace(time=time.time, monotonic=time.monotonic, sleep=lambda seconds: pytest.fail("it slept"))
    monkeypatch.setattr(waiting, "time", clock)
    return clock


@pytest.mark.parametrize(("meanwhile", "lines"), [("", ["one", "tw"]), ("o\n", ["one"])])
def test_a_fresh_file_is_given_time_to_settle(bench, monkeypatch, meanwhile, lines):
    def sleep(seconds):
        waits.append(seconds)
        if meanwhile:
            bench.append("a", meanwhile)

    waits = []
    own_time(monkeypatch).sleep = sleep
    os.utime(bench.write("a", "one\ntw"))
    bench.start("text", settleTime="1h").step()
    assert bench.values() == lines
    assert waits == [pytest.approx(3600, abs=600)]


def test_a_live_job_does_not_wait_out_a_long_settle_time_but_looks_again(bench, monkeypatch, caplog):
    clock = own_time(monkeypatch)
    ssc = bench.start("text", settleTime="1h")
    ssc.step()
    os.utime(bench.write("a", "one\ntwo"))
    tick = BatchRequest(Trigger.TICK, live=True)
    assert driverOf(ssc).run(tick).rows_in == {"files-in": 1}
    assert driverOf(ssc).run(tick) is None
    clock.monotonic = lambda: time.monotonic() + 3600
    driverOf(ssc).run(tick)
    assert bench.values() == ["one", "two"]
    assert "not read to its end" not in caplog.text


@pytest.mark.parametrize(
    ("format", "begun", "rest"),
    [
        ("csv", "n,s\n1,a\n2", ",b\n"),
        ("csv", 'n,s\n1,a\n2,"b', '"\n'),
        ("json", '{"n":1,"s":"a"}\n{"n":2', ',"s":"b"}'),
    ],
)
def test_a_visibly_unfinished_line_is_held_and_said(bench, caplog, format, begun, rest):
    bench.write("a", begun)
    assert bench.read(format, SCHEMA) == [(1, "a")]
    bench.ssc.step()
    assert caplog.text.count("in/a is not read to its end") == 1
    bench.append("a", rest)
    assert bench.read(format, SCHEMA) == [(1, "a"), (2, "b")]


def test_the_last_line_of_a_file_seen_growing_waits_even_after_a_restart(bench):
    bench.write("a", "one\n")
    bench.read("text")
    bench.append("a", "two\nthr")
    assert bench.read("text") == bench.read("text") == [("one",), ("two",)]
    assert bench.read("text", finish=True)[2:] == [("thr",)]


def test_a_recent_file_that_ends_on_a_block_is_taken_to_be_mid_line(bench):
    os.utime(bench.write("a", "one\n".ljust(4096, "x")))
    assert bench.read("text", settleTime=0) == [("one",)]


def test_finishing_rejects_a_line_that_was_never_completed(bench):
    bench.write("a", '{"n":1}\n{"n":')
    assert bench.read("json", "n int") == bench.read("json", "n int", finish=True) == [(1,)]
    assert bench.rejected()["record"].tolist() == ['{"n":']


def test_a_taken_line_may_get_its_newline_but_may_not_grow(bench):
    bench.write("a", "one"), bench.write("b", "tw")
    bench.read("text")
    bench.append("a", "\r\nmore\n"), bench.append("b", "o\n")
    with raises("READ_FAILED", r"(?s)in/b had a last line with no newline.* byte 2.*put a newline"):
        bench.read("text")
    bench.write("b", "tw\no\n")
    assert bench.read("text") == [("one",), ("tw",), ("more",), ("o",)]


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_compressed_file_waits_until_whole_and_is_split_across_batches(bench, caplog, suffix):
    data = PACKERS[suffix](b"n\n" + "\n".join(map(str, range(3000))).encode())
    bench.write(f"a.csv.{suffix}", data[:-3])
    small = {"first_batch_size": 8000, "task_size": 3000}
    assert bench.start("csv", "n int", settings=small).step() is None
    assert "still being written, or is damaged" in caplog.text
    bench.append(f"a.csv.{suffix}", data[-3:])
    assert bench.ssc.step().backlog_bytes
    bench.read("csv", "n int", settings=small)
    assert bench.values() == list(range(3000))


def test_members_appended_to_a_gzip_file_are_followed(bench):
    bench.write("a.gz", gzip.compress(b"one\n"))
    bench.read("text")
    bench.append("a.gz", gzip.compress(b"two\n"))
    assert bench.read("text") == [("one",), ("two",)]


def test_an_archive_of_several_files_is_refused(bench):
    bench.write("a.zip", zipped("a\n", "b\n"))
    with raises("READ_FAILED", r"a\.zip holds 2 files"):
        bench.read("text")


def test_parquet_waits_until_whole_without_holding_up_other_files(bench, caplog):
    data = parquet(pa.table({"n": [1]}))
    bench.write("a", data[:-1]), bench.write("b", parquet(pa.table({"n": [2]})))
    assert bench.read("parquet") == [(2,)]
    assert "in/a is not read to its end" in caplog.text
    with raises("READ_FAILED", "in/a is cut short or damaged"):
        bench.read("parquet", finish=True)
    bench.append("a", data[-1:])
    assert bench.read("parquet", finish=True) == [(2,), (1,)]


def test_a_file_that_goes_away_while_it_waits_is_said(bench, caplog):
    bench.write("a", '{"n":')
    bench.read("json", "n int")
    (bench.folder / "a").unlink()
    bench.ssc.step()
    assert "in/a went away before it could be read to its end" in caplog.text


def test_rows_before_a_held_line_survive_a_plan_that_is_dropped(bench):
    bench.write("a", "n,s\n1,a\n2"), bench.write("b", "other\nheader\n")
    ssc = bench.start("csv", SCHEMA)
    with raises("READ_FAILED", "in/b has no header"):
        ssc.step()
    (bench.folder / "b").unlink()
    ssc.step()
    assert bench.rows() == [(1, "a")]


def test_a_file_that_goes_away_before_its_turn_is_said_once(bench, caplog):
    bench.write("a", "a\n"), bench.write("b", "b\n")
    ssc = bench.start("text", maxFilesPerBatch=1)
    ssc.step()
    (bench.folder / "b").unlink()
    assert ssc.step() is ssc.step() is None
    assert caplog.text.count("in/b went away") == 1
