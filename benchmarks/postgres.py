"""Appending to PostgreSQL: `toDatabase` against a bare COPY of the same rows, in the same batches and the same run.

python -m benchmarks.postgres [--rows 4000000] [--batch 250000] [--rounds 5]

It starts a server of its own on loopback, with default settings, and every round loads a new table with no index.

- Bare COPY: one psycopg connection sends CSV that was made before the clock started, with a COPY and a commit for
  each batch. So it pays for nothing but the server's work.
- dstream: the whole job, from Arrow tables in memory. For each batch it writes a plan, checks the rows, stages them
  durably, commits, reads them back, makes the CSV, and loads it in a transaction with the marker.
"""

import argparse
import io
import os
import shutil
import statistics
import tempfile
import time

import numpy as np
import pyarrow as pa
from pyarrow import csv

from dstream import StreamingContext
from tests.conftest import free_port
from tests.stores import server

COLUMNS = "id bigint, customer text, page text, price double precision, time timestamp"


def make_batches(rows, size):
    rng = np.random.default_rng(1)
    customers, pages = (pa.array([form.format(n) for n in range(50_000)]) for form in ("user-{}", "/shop/items/{}"))
    for start in range(0, rows, size):
        ids = np.arange(start, min(start + size, rows))
        customer, page = (values.take(rng.integers(len(values), size=len(ids))) for values in (customers, pages))
        price, when = rng.integers(100_000, size=len(ids)) / 100, np.datetime64("2026-01-01", "us") + ids * 1001
        yield pa.table({"id": ids, "customer": customer, "page": page, "price": price, "time": when})


def as_csv(table):
    buffer = io.BytesIO()
    csv.write_csv(table, buffer, csv.WriteOptions(include_header=False))
    return buffer.getvalue()


def bare_copy(db, texts):
    started = time.perf_counter()
    for text in texts:
        with db.cursor().copy("COPY events FROM STDIN (FORMAT csv)") as copy:
            copy.write(text)
    return time.perf_counter() - started


def with_dstream(url, batches):
    with tempfile.TemporaryDirectory() as folder, StreamingContext(checkpoint=folder) as ssc:
        ssc.tableStream(batches).toDatabase(url, "events")
        started = time.perf_counter()
        ssc.processAllAvailable()
        return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in (("--rows", 4_000_000), ("--batch", 250_000), ("--rounds", 5)):
        parser.add_argument(name, type=int, default=default)
    args = parser.parse_args()
    batches = list(make_batches(args.rows, args.batch))
    texts, contents = list(map(as_csv, batches)), set()
    initdb = shutil.which("initdb", path=os.pathsep.join([os.environ["PATH"], *server.FOLDERS]))
    with server.running(initdb, free_port()) as postgres, postgres.connect() as db:
        sides = {"bare COPY": lambda: bare_copy(db, texts), "dstream": lambda: with_dstream(postgres.url, batches)}
        seconds = {name: [] for name in sides}
        for _ in range(args.rounds):
            for name, load in sides.items():
                db.execute(f"DROP TABLE IF EXISTS events; CREATE TABLE events ({COLUMNS})")
                db.execute("CHECKPOINT")
                seconds[name].append(load())
                if len(seconds[name]) == 1:
                    contents.add(db.execute("SELECT count(*), sum(hashtext(events::text)) FROM events").fetchone())
    assert [count for count, _ in contents] == [args.rows], "the two tables differ"
    speeds = {name: args.rows / statistics.median(times) for name, times in seconds.items()}
    for name, times in seconds.items():
        print(f"{name:10} {speeds[name]:12,.0f} rows/s  (median of {', '.join(f'{s:.2f}' for s in times)} s)")
    print(f"dstream reaches {speeds['dstream'] / speeds['bare COPY']:.0%} of a bare COPY")


if __name__ == "__main__":
    main()
