"""The job of the second sample: what `job.py` lacks. That is Kafka, tables, users' sinks, and more kinds of file.

The sample was made by this job, so its steps and input must stay as they are. No step is named, so the names that are
derived for steps are frozen too. The job lives in the working folder, under a path that is the same on any Linux.
"""

import contextlib
import gzip
import json
from datetime import datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from dstream import Sink, tumbling
from dstream.testing import openJob
from tests.engine.support import START_MS, context

ROOT = Path("/proc/self/cwd")
BATCHES, COMMITTED = 7, 4
ORDERS = [
    {"id": n, "k": "abc"[n * n % 7 % 3], "v": n * 5 % 11 - 4, "t": datetime(2023, 1, 1) + timedelta(seconds=n)}
    for n in range(4 * BATCHES)
]
SCHEMA = "id bigint, k varchar, v bigint, t timestamp"


class Journal(Sink):
    """Appends each batch's ids to a file, once. Its receipts are tables."""

    name = "journal"

    def publish(self, writer, batch, receipts):
        if not any(line[:2] == [writer, batch] for line in self.lines()):
            with (ROOT / self.name).open("a") as file:
                print(json.dumps([writer, batch, [n for each in receipts for n in self.ids(each)]]), file=file)

    def ids(self, receipt):
        return receipt["id"].to_pylist()

    def lines(self):
        path = ROOT / self.name
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


class OwnReceipts(Journal):
    name = "receipts"

    def stage(self, rows, taskId):
        return {"ids": rows["id"].to_pylist()}

    def ids(self, receipt):
        return receipt["ids"]


class Run:
    """One run of the job. `step(batch)` first brings that batch's input."""

    def __init__(self, ssc, kafka, if_exists):
        self.ssc, self.kafka, self.fails = ssc, kafka, False
        self.lines = lines = ssc.sparkContext.accumulator(0, name="lines")

        orders = ssc.kafkaStream(kafka.servers, "orders", "json", SCHEMA)
        orders.toDatabase(ROOT / "shop.db", "orders", ifExists=if_exists)
        orders.toDelta(ROOT / "orders", ifExists=if_exists)
        orders.toKafka(kafka.servers, "copies", key="k")
        orders.toSink(Journal())
        orders.toSink(OwnReceipts())
        windows = orders.withWatermark("t", "2s").groupBy("k", window=tumbling("10s"))
        windows.agg("sum(v) AS total", emit="updates").toDatabase(ROOT / "shop.db", "windows", ifExists=if_exists)

        growing = ssc.fileStream(ROOT / "in/csv", "csv", settleTime=0)
        small = growing.groupBy("k").agg("sum(v) AS total").where("total < 20")
        small.toDatabase(ROOT / "shop.db", "small", ifExists=if_exists)
        small.toDelta(ROOT / "small", ifExists=if_exists)
        self.view = growing.select("id").toMemory()

        packed = ssc.fileStream(ROOT / "in/gzip", "json", SCHEMA).union(ssc.fileStream(ROOT / "in/parquet", "parquet"))
        packed.toFiles(ROOT / "by-key", "csv", partitionBy="k", ifExists=if_exists)

        text = ssc.textFileStream(ROOT / "in/text").map(lambda line: lines.add(1) or line)
        records = text.union(ssc.binaryRecordsStream(ROOT / "in/binary", 2).map(bytes.decode))
        records.map(lambda id: (int(id),)).toTable("id bigint").toFiles(ROOT / "records", "json", ifExists=if_exists)
        text.foreachRDD(lambda rdd: 1 / (not self.fails))

    def step(self, batch):
        send(self.kafka, batch)
        if batch:
            write_files(batch)
        return self.ssc.step()


def send(kafka, batch):
    for partition in (0, 1):
        rows = ORDERS[4 * batch + partition : 4 * batch + 4 : 2]
        kafka.send("orders", [json.dumps(row, default=str) for row in rows], partition)


def write_files(batch):
    rows = ORDERS[4 * batch : 4 * batch + 4]
    pq.write_table(pa.Table.from_pylist(rows), parquet := pa.BufferOutputStream())
    added = {
        "csv/all.csv": ("id,k,v\n" * (not batch) + "".join("{id},{k},{v}\n".format(**row) for row in rows)).encode(),
        f"gzip/{batch}.json.gz": gzip.compress("".join(f"{json.dumps(row, default=str)}\n" for row in rows).encode()),
        f"parquet/{batch}.parquet": parquet.getvalue().to_pybytes(),
        "text/all.txt": b"".join(b"%d\n" % row["id"] for row in rows),
        f"binary/{batch}.bin": b"".join(b"%02d" % row["id"] for row in rows),
    }
    for name, data in added.items():
        (path := ROOT / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(data)


def make_topics(kafka):
    kafka.topic(2, "orders")
    kafka.topic(1, "copies")


@contextlib.contextmanager
def running(kafka, first_batch, checkpoint="ckpt", **settings):
    with context(ROOT / checkpoint, now_ms=START_MS + 1000 * first_batch, **settings) as ssc:
        run = Run(ssc, kafka, "append" if checkpoint == "savepoint" else "fail")
        openJob(ssc)
        yield run
