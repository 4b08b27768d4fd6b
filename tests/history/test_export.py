"""Rejected rows are exported, mended, and read by the job again."""

import shutil
from datetime import datetime
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dstream import Checkpoint, StreamingContext, tumbling
from dstream.connectors.files.sink.formats import FORMATS

CASES = {
    "csv": ("csv", {}, b'item,n\ntea,1\n"two\nlines",oops\n', "two\nlines"),
    "other order and delimiter": ("csv", {}, b"\xef\xbb\xbfn;item\r\n1;tea\r\noops;cake\r\n", "cake"),
    "no header": ("csv", {"header": False}, b"tea,1\ncake,oops\n", "cake"),
    "lines above": ("csv", {"skipRows": 2}, b"report\nof today\nitem,n\ntea,1\ncake,oops\n", "cake"),
    "encoding": ("csv", {"encoding": "latin-1"}, "item,n\ntea,1\ncafé,oops\n".encode("latin-1"), "café"),
    "json": ("json", {}, b'{"item": "tea", "n": 1}\n{"item": "cake", "n": oops}\n', "cake"),
}


def read(folder, format, schema, checkpoint, **options):
    with StreamingContext(checkpoint=checkpoint) as ssc:
        view = ssc.fileStream(folder, format, schema, **options).toMemory()
        ssc.processAllAvailable()
    return view.toArrow().to_pylist()


@pytest.mark.parametrize(("format", "options", "data", "item"), CASES.values(), ids=CASES)
def test_a_malformed_record_is_mended_and_fed_in(shell, format, options, data, item):
    Path("in/shop=a b").mkdir(parents=True)
    Path("in/shop=a b/1.txt").write_bytes(data)
    source = (
        "in",
        format,
        "item varchar, n int, shop varchar" if options.get("header", True) else "item varchar, n int",
    )
    [sound] = read(*source, "ckpt", **options)
    assert "malformed/in/shop=a b 1" in shell("rejected", "ckpt", "--export", "mend")
    [reason] = pd.read_csv("mend/reasons.csv").to_dict("records")
    assert (reason["record"], reason["batch"]) == (1, 0) and "1.txt, line" in reason["origin"]
    file = Path("mend", reason["file"])
    file.write_bytes(file.read_bytes().replace(b"oops", b"2"))
    shutil.copytree("mend/malformed/in", "in", dirs_exist_ok=True)
    assert read(*source, "ckpt", **options) == [sound, {**sound, "item": item, "n": 2}]
    assert "nothing was written" in shell("rejected", "ckpt", "--export", "next", "--from", 1)
    assert "in use" in shell("rejected", "ckpt", "--export", "mend", status=1)


@pytest.mark.parametrize("format", ["csv", "json", "parquet"])
def test_late_rows_come_in_the_format_of_their_source(shell, format):
    schema = 'item varchar, "a/b" decimal(5, 2), t timestamp, note varchar'
    rows = pa.table({"item": ["tea", 'a "b",\nc'], "a/b": ["1.50", None], "note": [None, "null?"]})
    Path("in").mkdir()
    for number, day in enumerate([5, 1]):
        dated, writer = rows.append_column("t", pa.repeat(datetime(2024, 1, day), 2)), FORMATS[format](rows.schema)
        if format == "parquet":
            pq.write_table(dated.set_column(1, "a/b", dated["a/b"].cast(pa.decimal128(5, 2))), f"in/{number}")
        else:
            Path(f"in/{number}").write_bytes(
                FORMATS[format](dated.schema).encode(type(writer)(dated.schema).render(dated))
            )
        with StreamingContext(checkpoint="ckpt") as ssc:
            timed = ssc.fileStream("in", format, schema).withWatermark("t", "0s")
            timed.groupBy(window=tumbling("1d")).agg("count(*) AS n").named("days").toMemory()
            ssc.processAllAvailable()
    assert Checkpoint("ckpt").exportRejected("mend") == {"late/days": 2}
    assert read("mend/late/days", format, schema, "second") == read("in/1", format, schema, "third")


@pytest.mark.slow
def test_many_records_are_written_a_part_at_a_time(shell, monkeypatch):
    for number in range(6):
        shell.write(f"in/{number}.csv", ("a,b\n" if number % 2 else "b,a\n") + "x,y\n" * 50)
    read("in", "csv", "a int, b int", "ckpt", maxFilesPerBatch=1, allowAllRejected=True)
    assert Checkpoint("ckpt").exportRejected("whole") == {"malformed/in": 300}
    assert sorted(file.read_text()[:3] for file in Path("whole/malformed/in").iterdir()) == ["a,b", "b,a"]
    monkeypatch.setattr("dstream.history.rejected.BUFFER_BYTES", 1)
    assert Checkpoint("ckpt").exportRejected("parts") == {"malformed/in": 300}
    assert len(list(Path("parts/malformed/in").iterdir())) == 6
    assert len(pd.read_csv("parts/reasons.csv")) == 300
