"""A Delta table that deltalake writes and reads, and a job that follows it."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from deltalake import DeltaTable, QueryBuilder, write_deltalake

from dstream import DaskContext, StreamingContext
from tests.stores.places import bag

FEED = {"delta.enableChangeDataFeed": "true"}


@dataclass
class Table:
    path: Path
    folder: Path

    @property
    def delta(self):
        return DeltaTable(self.path)

    def append(self, options=None, **columns):
        write_deltalake(self.path, pa.table(columns), **{"mode": "append", **(options or {})})

    def rows(self, sql="SELECT * FROM t"):
        return pa.table(QueryBuilder().register("t", self.delta).execute(sql).read_all()).to_pylist()

    def entry(self, version):
        return self.path / "_delta_log" / f"{version:020}.json"

    def actions(self, version, kind):
        return [line[kind] for line in map(json.loads, self.entry(version).read_text().splitlines()) if kind in line]

    def commit(self, *actions):
        """For what deltalake cannot write."""
        self.entry(self.delta.version() + 1).write_text("\n".join(map(json.dumps, actions)))

    def context(self, batch_bytes=None, **options):
        conf = {"dstream.max-batch-size": str(batch_bytes)} if batch_bytes else {}
        return StreamingContext(DaskContext("local[2]", conf=conf), checkpoint=self.folder / "ckpt", **options)

    @contextlib.contextmanager
    def job(self, batch_bytes=None, partitions=None, **options):
        with self.context(batch_bytes, partitions=partitions) as ssc:
            yield ssc, ssc.deltaStream(self.path, **options).toMemory()

    def follow(self, **options):
        """All that the job has read, after one more run."""
        with self.job(**options) as (ssc, view):
            ssc.processAllAvailable()
            return view.toArrow().to_pylist()


def numbers(rows):
    return sorted(row["n"] for row in rows)


def same(view, rows):
    return bag(view.toArrow().to_pylist()) == bag(rows)
