"""The public contract suite: over the built-in connectors and the manual's, and against connectors that are broken."""

import ast
import json
import queue
import re
import select
import socket
import threading
import uuid
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from dstream import Sink, Source
from dstream.expr.database import literal, query
from dstream.testing import checkSink, checkSource
from tests.cli.support import dstream

pytestmark = pytest.mark.slow

SCHEMA = "id bigint, text varchar"


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def lines(table):
    return "".join(f"{json.dumps(row)}\n" for row in table.to_pylist())


@pytest.mark.parametrize("format", ["json", *slow("csv", "parquet", "text", "dstream")])
def test_file_sources(format, tmp_path):
    def add(table):
        draft = tmp_path / ".draft"
        writers = {"csv": pyarrow.csv.write_csv, "parquet": pq.write_table}
        writers[format](table, draft) if format in writers else draft.write_text(lines(table))
        draft.rename(tmp_path / uuid.uuid4().hex)

    def stream(ssc):
        if format == "dstream":
            return ssc.textFileStream(tmp_path).map(json.loads).toTable(SCHEMA)
        if format == "text":
            return ssc.fileStream(tmp_path, "text").select("(value ->> 'id')::bigint AS id", "value ->> 'text' AS text")
        return ssc.fileStream(tmp_path, format, SCHEMA)

    checkSource(stream, add)


def test_table_stream():
    tables = []
    checkSource(lambda ssc: ssc.tableStream(tables, SCHEMA), tables.append)


def test_files_on_s3(minio, bucket):
    import s3fs

    files = s3fs.S3FileSystem(**minio, use_listings_cache=False)

    def read():
        return [
            json.loads(line) for name in files.glob(f"{bucket}/out/*.json") for line in files.cat(name).splitlines()
        ]

    files.pipe(f"{bucket}/in/_keep", b"")
    checkSource(
        lambda ssc: ssc.fileStream(f"{bucket}/in", "json", SCHEMA, storageOptions=minio),
        lambda table: files.pipe(f"{bucket}/in/{uuid.uuid4().hex}", lines(table).encode()),
    )
    checkSink(lambda stream: stream.toFiles(f"{bucket}/out", "json", storageOptions=minio), read)


def test_queue_stream():
    """A queue is given whole as the job is built, so a running one is lengthened from within."""
    batches, running = [], []

    def stream(ssc):
        rows = ssc.queueStream(batches)
        running[:] = [(ssc, rows._node.source)]
        return rows.toTable(SCHEMA)

    def add(table):
        [(ssc, source)] = running
        batches.append(table.to_pylist())
        source._datasets.append(ssc.sparkContext.parallelize(batches[-1])._dataset)

    checkSource(stream, add)


def rate_rows(ssc):
    return ssc.rateStream(3).select("value AS id", "timestamp::varchar AS text")


def test_rate_stream():
    checkSource(rate_rows, None)


@pytest.mark.parametrize(("kept", "fault"), [("id <> 4", r"lacks \[\(4,"), ("id < 3", r"lacks \[\(3,")])
def test_a_source_that_skips_or_stops_making_rows_is_caught(kept, fault):
    with pytest.raises(AssertionError, match=fault):
        checkSource(lambda ssc: rate_rows(ssc).where(kept), None)


def test_text_files(tmp_path):
    checkSink(
        lambda stream: stream.toDStream().map(lambda row: json.dumps(row._asdict())).saveAsTextFiles(tmp_path / "out"),
        lambda: [json.loads(line) for path in tmp_path.glob("out-*/part-*") for line in path.read_text().splitlines()],
    )


@pytest.mark.parametrize("upserts", slow(False, True))
def test_memory(upserts):
    views = []
    checkSink(lambda stream: views.append(stream.toMemory()), lambda: views[-1].toArrow(), upserts=upserts)


def test_socket():
    def serve():
        peer = None
        while (text := waiting.get()) is not None:
            while peer is None or select.select([peer], [], [], 0)[0]:  # The job sends nothing, so it has hung up.
                peers.append(peer := server.accept()[0])
            peer.sendall(text.encode())

    waiting, peers = queue.Queue(), []
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        checkSource(
            lambda ssc: ssc.socketTextStream(*server.getsockname()).map(json.loads).toTable(SCHEMA),
            lambda table: waiting.put(lines(table)),
            exactlyOnce=False,
        )
    waiting.put(None)
    for peer in peers:
        peer.close()


@pytest.mark.parametrize("format", slow("parquet", "csv", "json"))
def test_file_sinks(format, tmp_path):
    def read():
        return query(f"FROM read_{format}({literal(f'{tmp_path}/*.{format}')})")

    checkSink(lambda stream: stream.toFiles(tmp_path, format), read)


@pytest.mark.parametrize("upserts", [False, *slow(True)])
@pytest.mark.parametrize("name", ["sqlite", *slow("postgres", "mysql", "delta", "delta_on_s3")])
def test_tables(name, upserts, request):
    place = request.getfixturevalue(name)
    checkSink(place.write, place.read, upserts=upserts, badText="\0" if name == "postgres" else None)


@pytest.mark.parametrize(("name", "upserts"), [("postgres", True), ("mysql", False)])
def test_a_table_whose_constraint_only_the_server_can_check(name, upserts, request):
    place = request.getfixturevalue(name)
    text = "text CHARSET utf8mb4" if name == "mysql" else "text"
    place.sql(f"CREATE TABLE t (id bigint {'UNIQUE' * upserts}, text {text}, CHECK (text <> 'bad'))")
    checkSink(place.write, place.read, upserts=upserts, badText="bad")


def test_the_manuals_connectors_in_a_script_on_a_cluster(client, sqlite, tmp_path):
    page = (Path(__file__).parents[2] / "docs/connectors.md").read_text()
    code = ast.parse("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)))
    classes = [ast.unparse(part) for part in code.body if isinstance(part, ast.Import | ast.ImportFrom | ast.ClassDef)]
    job = [
        f"from dstream import StreamingContext\nssc, path = StreamingContext(), {sqlite.url!r}",
        "ssc.sourceStream(Events(path)).toSink(Archive(path))\nssc.processAllAvailable()",
    ]
    (tmp_path / "job.py").write_text("\n".join([*classes, *job]))
    numbers = "WITH RECURSIVE n(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n WHERE id < 60000)"
    sqlite.sql(f"CREATE TABLE events AS {numbers} SELECT id, 'x' AS text FROM n")
    dstream(tmp_path, "run", "job.py", "--checkpoint", "ckpt", "--scheduler", client.scheduler.address)
    assert sqlite.sql("SELECT count(*) AS n, count(DISTINCT id) AS ids FROM archive") == [{"n": 60000, "ids": 60000}]


class Log(Source):
    name, schema = "log", SCHEMA

    def __init__(self, rows):
        self.rows = rows

    def latest(self):
        return len(self.rows)

    def read(self, start, end):
        return pd.DataFrame(self.rows[start:end])


class ReadsPastItsEnd(Log):
    def read(self, start, end):
        return super().read(start, None)


class RereadsItsEdge(Log):
    def read(self, start, end):
        return super().read(max(start - 1, 0), end)


class Consumes(Log):
    def read(self, start, end):
        rows, self.rows[start:end] = [row for row in self.rows[start:end] if row], [None] * (end - start)
        return pd.DataFrame(rows)


class SkipsWhatCameWhileStopped(Log):
    def __init__(self, rows):
        self.rows, self.first = rows, len(rows)

    def read(self, start, end):
        return super().read(max(start, self.first), end)


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        (ReadsPastItsEnd, "a batch that was read again has too many"),
        (RereadsItsEdge, "with new input, the source has too many"),
        (Consumes, "a batch that was read again lacks"),
        (SkipsWhatCameWhileStopped, "while the job was stopped, the source lacks"),
    ],
)
def test_a_broken_source_is_caught(source, fault):
    rows = []
    with pytest.raises(AssertionError, match=fault):
        checkSource(lambda ssc: ssc.sourceStream(source(rows)), lambda table: rows.extend(table.to_pylist()), timeout=0)


@pytest.mark.parametrize(
    ("source", "fault"),
    [(Consumes, "read again lacks"), (RereadsItsEdge, "has too many"), (ReadsPastItsEnd, "too many")],
)
def test_a_source_that_may_lose_rows_must_still_repeat_none_and_keep_its_plans(source, fault):
    rows = []
    with pytest.raises(AssertionError, match=fault):
        checkSource(
            lambda ssc: ssc.sourceStream(source(rows)),
            lambda table: rows.extend(table.to_pylist()),
            exactlyOnce=False,
            timeout=0,
        )


class Shelf(Sink):
    name, upserts = "shelf", True

    def __init__(self, rows, markers):
        self.rows, self.markers = rows, markers

    def publish(self, writer, batch, receipts):
        if self.is_new(batch, self.markers.get(writer, -1)):
            self.markers[writer] = batch
            self.write(pa.concat_tables(receipts).to_pylist())

    def is_new(self, batch, marker):
        return batch > marker

    def write(self, rows):
        self.rows[:] = [row for row in self.rows if not self.key or row["id"] not in {new["id"] for new in rows}]
        self.rows += [row for row in rows if not row.get("_deleted")]


class HasNoMarker(Shelf):
    def is_new(self, batch, marker):
        return True


class KnowsOnlyTheLastBatch(Shelf):
    def is_new(self, batch, marker):
        return batch != marker


class WritesEarly(Shelf):
    def stage(self, rows, taskId):
        self.rows += rows.to_pylist()
        return rows[:0]


class TakesOneReceipt(Shelf):
    def publish(self, writer, batch, receipts):
        super().publish(writer, batch, receipts[:1])


class KeepsRowsInMemory(Shelf):
    def __init__(self, rows, markers):
        self.rows, self.markers, self.waiting = rows, markers, {}

    def stage(self, rows, taskId):
        self.waiting[taskId] = rows
        return taskId

    def publish(self, writer, batch, receipts):
        if found := [self.waiting[receipt] for receipt in receipts if receipt in self.waiting]:
            super().publish(writer, batch, found)


class NeverDeletes(Shelf):
    def write(self, rows):
        super().write([row for row in rows if not row["_deleted"]])


def check_shelf(kind, **options):
    rows, markers = [], {}
    checkSink(lambda stream: stream.toSink(kind(rows, markers)), lambda: rows, **options)


@pytest.mark.parametrize(
    ("sink", "upserts", "fault"),
    [
        (HasNoMarker, False, "after a restart, the destination has too many"),
        (KnowsOnlyTheLastBatch, False, "after an older driver"),
        (KnowsOnlyTheLastBatch, True, "after an older driver"),
        (WritesEarly, False, "before the commit"),
        (TakesOneReceipt, False, "after the first batch, the destination lacks"),
        (KeepsRowsInMemory, False, "after a crash at point .* lacks"),
        (NeverDeletes, True, "has too many"),
    ],
)
def test_a_broken_sink_is_caught(sink, upserts, fault):
    with pytest.raises(AssertionError, match=fault):
        check_shelf(sink, upserts=upserts)


def test_the_sinks_that_those_are_made_from_pass():
    check_shelf(Shelf, upserts=True)
    check_shelf(HasNoMarker, exactlyOnce=False)
