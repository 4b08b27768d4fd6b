"""Millions of tiny lines, which compress to almost nothing, are read in bounded memory."""

import gzip
import subprocess
import sys

import pytest

from dstream.formats import records

JOB = """
import sys
from dstream import Checkpoint, DaskContext, StreamingContext

folder, format, width = sys.argv[1:]
with StreamingContext(DaskContext("local[2]"), checkpoint=f"{folder}/checkpoint") as ssc:
    rows = ssc.fileStream(f"{folder}/in", format, ", ".join(f"c{n} bigint" for n in range(int(width))))
    rows.toFiles(f"{folder}/out", "parquet")
    ssc.processAllAvailable()
# Unlike getrusage, this does not start from the size of the parent process.
peak_kb = next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(Checkpoint(f"{folder}/checkpoint").batches()["rows_in"].sum(), peak_kb)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
@pytest.mark.parametrize(
    ("format", "line", "lines", "width"),
    [("json", b"{\n", 8_000_000, 2), ("csv", b"x\n", 8_000_000, 2), ("json", b"{}\n", 600_000, 200)],
    ids=["malformed json", "malformed csv", "wide schema"],
)
def test_memory_stays_under_a_gigabyte(bench, tmp_path, format, line, lines, width):
    first = b'{"c0":1}\n' if format == "json" else b"c0,c1\n1,1\n"
    bench.write("a.gz", gzip.compress(first + line * lines))
    output = subprocess.check_output([sys.executable, "-c", JOB, tmp_path, format, str(width)])
    rows_in, peak_kb = map(int, output.split())
    assert rows_in == lines + 1
    assert peak_kb < 1e6


@pytest.mark.parametrize(("format", "head", "line"), [("json", "", "{}\n"), ("csv", "c0\n", "1\n")])
def test_a_batch_of_rows_that_are_wide_once_decoded_has_fewer_of_them(bench, format, head, line):
    bench.write("a", head + line * 10_000)
    schema = ", ".join(f"c{n} int" for n in range(100))
    progress = bench.start(format, schema, settings={"first_batch_size": 400_000}).step()
    assert 900 < progress.rows_in["files-in"] < 1100


def test_lines_that_are_rejected_in_blocks_keep_their_numbers(bench, monkeypatch):
    monkeypatch.setattr(records, "BLOCK_RECORDS", 3)
    path = bench.write("a", "n\n" + "1\nx\n" * 10)
    assert bench.read("csv", "n int") == [(1,)] * 10
    assert set(bench.rejected()["origin"]) == {f"{path}, line {n}" for n in range(3, 22, 2)}
