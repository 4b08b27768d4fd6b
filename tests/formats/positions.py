"""A job that stops in the middle of files of each kind.

The sample was made by this job, so its sources must stay as they are. The sample holds the input too, since other
releases of zlib and Arrow would write other bytes.
"""

import contextlib
import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq

from tests.engine.support import START_MS, context
from tests.formats.archives import ROOT

COMMITTED, MTIME = 3, 1_600_000_000
ROWS = {"text": 600, "csv": 600, "json": 600, "gzip": 600, "parquet": 600, "large": 600, "many": 66, "growing": 40}
ROWS |= {"inferred": 600, "lines": 600}
SCHEMA = "id bigint, note varchar"
SMALL_BATCHES = {"first-batch-size": "16kB", "max-batch-size": "16kB", "task-size": "4kB"}


def note(source, id):
    """The text of a row. The large file has over 1 MiB in its first row, so more than that has been read."""
    return f"{source} {id} é " + "x" * (200 if source != "large" else 5_000 if id else 1_200_000)


def _rows(source, ids=None):
    return [{"id": id, "note": note(source, id)} for id in ids or range(ROWS[source])]


def _lines(source, ids=None, form="{id},{note}\n"):
    return "".join(form.format(**row) for row in _rows(source, ids)).encode()


def _json(source, ids=None):
    return "".join(f"{json.dumps(row)}\n" for row in _rows(source, ids)).encode()


GROWN = _lines("growing")
WRITTEN = len(_lines("growing", range(20))) + 9
"""How much of the growing file is in the sample. That ends in the middle of a line."""


def first_input():
    parquet = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(_rows("parquet")), parquet, 20, use_dictionary=False, compression="none")
    return {
        "in/text/all.txt": _lines("text"),
        "in/lines/all.txt": _lines("lines"),
        "in/csv/all.csv": b"note;id\r\n" + _lines("csv", form='"{note}";{id}\r\n'),
        "in/json/all.json": _json("json"),
        "in/gzip/all.json.gz": gzip.compress(_json("gzip"), mtime=0),
        "in/parquet/all.parquet": parquet.getvalue().to_pybytes(),
        "in/large/all.json": _json("large"),
        "in/inferred/all.csv": b"id,note\n" + _lines("inferred"),
        "in/growing/app.log": b"",
        **{f"in/many/{n}.json": _json("many", [2 * n, 2 * n + 1]) for n in range(ROWS["many"] // 2)},
    }


class Run:
    def __init__(self, ssc):
        self.ssc, self.fails = ssc, False
        fields = ("split_part(value, ',', 1)::bigint AS id", "split_part(value, ',', 2) AS note")
        lines = ssc.textFileStream(ROOT / "in/lines").map(lambda line: (line,)).toTable("value varchar")
        streams = {
            **{name: ssc.fileStream(ROOT / "in" / name, "text").select(*fields) for name in ("text", "growing")},
            **{name: ssc.fileStream(ROOT / "in" / name, "json", SCHEMA) for name in ("json", "gzip", "large")},
            "csv": ssc.fileStream(ROOT / "in/csv", "csv", SCHEMA),
            "inferred": ssc.fileStream(ROOT / "in/inferred", "csv"),
            "parquet": ssc.fileStream(ROOT / "in/parquet", "parquet"),
            "many": ssc.fileStream(ROOT / "in/many", "json", maxFilesPerBatch=9),
            "lines": lines.select(*fields),
        }
        for name, stream in streams.items():
            stream.changes().toFiles(ROOT / "out" / name)
        streams["json"].foreachBatch(lambda frame, batch: 1 / (not self.fails))


@contextlib.contextmanager
def running(first_batch, **settings):
    with context(ROOT / "ckpt", now_ms=START_MS + 1000 * first_batch, **settings) as ssc:
        yield Run(ssc)
