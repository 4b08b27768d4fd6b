"""Appending to a database: `toDatabase` against a bare bulk load of the same rows, in the same batches and run.

python -m benchmarks.databases postgres|mariadb [--rows 4000000] [--batch 250000] [--rounds 5]

It starts a server of its own on loopback, and every round loads a new table with no index. CPU time is that of this
process and of the server together.

- Bare: one connection sends CSV that was made before the clock started, with `COPY` or `LOAD DATA LOCAL` and a commit
  for each batch. So it pays for nothing but the server's work.
- dstream: the whole job, from Arrow tables in memory. For each batch it writes a plan, checks the rows, stages them
  durably, commits, reads them back, turns them into text, and loads that in a transaction with the marker.
- dstream, CHECK: the same into a table with a constraint on one column, which the server is asked about before each
  commit.
"""

import argparse
import contextlib
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
from pyarrow import csv

from dstream import StreamingContext
from tests.conftest import free_port
from tests.stores import mysql_server, server

COLUMNS = "id bigint, customer text, page text, price double precision, time {time}"


def make_batches(rows, size):
    rng = np.random.default_rng(1)
    customers, pages = (pa.array([form.format(n) for n in range(50_000)]) for form in ("user-{}", "/shop/items/{}"))
    for start in range(0, rows, size):
        ids = np.arange(start, min(start + size, rows))
        customer, page = (values.take(rng.integers(len(values), size=len(ids))) for values in (customers, pages))
        price, when = rng.integers(100_000, size=len(ids)) / 100, np.datetime64("2026-01-01", "us") + ids * 1001
        yield pa.table({"id": ids, "customer": customer, "page": page, "price": price, "time": when})


def find(program, folders):
    return shutil.which(program, path=os.pathsep.join([os.environ["PATH"], *folders]))


@contextlib.contextmanager
def postgres():
    """The server, its URL, a cursor, the table's columns, SQL for a row's hash, and the bare load of a file."""
    with server.running(find("initdb", server.FOLDERS), free_port()) as running, running.connect() as db:

        def load(path):
            with db.cursor().copy("COPY events FROM STDIN (FORMAT csv)") as copy:
                copy.write(path.read_bytes())

        yield running, running.url, db.cursor(), COLUMNS.format(time="timestamp"), "hashtext", load


@contextlib.contextmanager
def mariadb():
    """As `postgres`."""
    program, settings = (
        find(mysql_server.PROGRAM, mysql_server.FOLDERS),
        ["local-infile", "character-set-server=utf8mb4"],
    )
    with mysql_server.running(program, free_port(), *settings) as running:
        cursor = mysql_server.connect(running.port, local_infile=True).cursor()
        cursor.execute("CREATE DATABASE shop")
        cursor.execute("USE shop")

        def load(path):
            statement = "LOAD DATA LOCAL INFILE %s INTO TABLE events FIELDS TERMINATED BY ',' ENCLOSED BY %s"
            cursor.execute(statement, (str(path), '"'))

        yield running, f"{running.url}/shop", cursor, COLUMNS.format(time="datetime(6)"), "crc32", load


def measured(work, running):
    """The seconds that it takes, and the CPU seconds."""

    def clocks():
        main, cpu = psutil.Process(running.process.pid), time.process_time()
        for process in [main, *main.children()]:
            with contextlib.suppress(psutil.NoSuchProcess):
                cpu += sum(process.cpu_times()[:4])
        return np.array([time.perf_counter(), cpu])

    started = clocks()
    work()
    return clocks() - started


def with_dstream(url, batches, running):
    with tempfile.TemporaryDirectory() as folder, StreamingContext(checkpoint=folder) as ssc:
        ssc.tableStream(batches).toDatabase(url, "events")
        return measured(ssc.processAllAvailable, running)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("server", choices=["postgres", "mariadb"])
    for name, default in (("--rows", 4_000_000), ("--batch", 250_000), ("--rounds", 5)):
        parser.add_argument(name, type=int, default=default)
    args = parser.parse_args()
    batches, contents = list(make_batches(args.rows, args.batch)), set()
    sides = {"bare": "", "dstream": "", "dstream, CHECK": ", CHECK (price >= 0)"}
    times = {name: [] for name in sides}
    started = postgres() if args.server == "postgres" else mariadb()
    with tempfile.TemporaryDirectory() as folder, started as (running, url, db, columns, hashed, load):
        files = [Path(folder, f"{number}.csv") for number in range(len(batches))]
        for batch, path in zip(batches, files, strict=True):
            csv.write_csv(batch, path, csv.WriteOptions(include_header=False))
        for _ in range(args.rounds):
            for name, constraint in sides.items():
                db.execute("DROP TABLE IF EXISTS events")
                db.execute(f"CREATE TABLE events ({columns}{constraint})")
                if name == "bare":
                    times[name].append(measured(lambda: list(map(load, files)), running))
                else:
                    times[name].append(with_dstream(url, batches, running))
                if len(times[name]) == 1:
                    db.execute(f"SELECT count(*), sum({hashed}(concat(id, customer, page, price, time))) FROM events")
                    contents.add(db.fetchone())
    assert [count for count, _ in contents] == [args.rows], "the tables differ"
    for name, rounds in times.items():
        seconds, cpu = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name:15} {args.rows / seconds:10,.0f} rows/s {args.rows / cpu:10,.0f} rows per CPU second")


if __name__ == "__main__":
    main()
