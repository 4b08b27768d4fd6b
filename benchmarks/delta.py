"""Delta Lake: reading and writing against deltalake and DuckDB alone, and the cost of a batch as a table ages.

python -m benchmarks.delta speed [--rows 2000000]
python -m benchmarks.delta append [--batches 10000]
python -m benchmarks.delta upsert [--batches 10000]

Times are seconds of this process's CPU, on all its threads. `speed` gives the least of three rounds of a whole job,
from its start to its stop. The other two write batches of 100 rows, and upsert over 1,000 keys.
"""

import argparse
import tempfile
import time
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
from deltalake import DeltaTable, write_deltalake

from dstream import StreamingContext

TOTALS = "SELECT shop, sum(price) AS revenue FROM t GROUP BY shop"


def orders(ids):
    rng = np.random.default_rng(ids[0])
    shops = pa.array([f"shop {n}" for n in range(100)]).take(rng.integers(100, size=len(ids)))
    return pa.table({"id": ids, "shop": shops, "price": rng.random(len(ids)), "day": ids % 10})


def measure(run, prepare):
    """The least time, and each shop's revenue in the run's result or else in its table."""
    times = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            if prepare:
                prepare(f"{folder}/t")
            start = time.process_time()
            result = run(f"{folder}/t")
            times.append(time.process_time() - start)
            result = result or query(f"{folder}/t")
    return min(times), [revenue for _, revenue in sorted(result)]


def query(path):
    return duckdb.connect().register("t", DeltaTable(path).to_pyarrow_dataset()).sql(TOTALS).fetchall()


def job(build):
    def run(path):
        with StreamingContext(checkpoint=f"{path}-ckpt") as ssc:
            view = build(ssc, path)
            ssc.processAllAvailable()
            return view and [tuple(row.values()) for row in view.toArrow().to_pylist()]

    return run


def speed(count):
    rows = orders(np.arange(count))
    some = rows[: count // 100].set_column(2, "price", pa.repeat(1.0, count // 100))
    feed = {"delta.enableChangeDataFeed": "true"}

    def fill(path):
        write_deltalake(path, rows, configuration=feed)

    def merge(path):
        merger = DeltaTable(path).merge(some, "s.id = t.id", "s", "t")
        merger.when_matched_update_all().when_not_matched_insert_all().execute()

    def write(table, **options):
        return job(lambda ssc, path: ssc.tableStream([table]).toDelta(path, ifExists="append", **options))

    def read(changes):
        return job(lambda ssc, path: ssc.sql(TOTALS, t=ssc.deltaStream(path, changes)).toMemory())

    for name, ours, theirs, prepare in [
        ("append", write(rows), lambda path: write_deltalake(path, rows), None),
        ("10 partitions", write(rows, partitionBy="day"), lambda p: write_deltalake(p, rows, partition_by="day"), None),
        ("upsert 1%", write(some, key="id"), merge, fill),
        ("read and sum", read(False), query, fill),
        ("with changes", read(True), query, fill),
    ]:
        (own, found), (alone, expected) = measure(ours, prepare), measure(theirs, prepare)
        np.testing.assert_allclose(found, expected)
        print(f"{count:>9,} rows  {name:14} {own:6.3f}  alone {alone:6.3f}")


def trend(batches, key):
    frames, every = [], batches // 10
    with tempfile.TemporaryDirectory() as folder, StreamingContext(checkpoint=f"{folder}/ckpt") as ssc:
        ssc.tableStream(frames, orders(np.arange(1)).schema).toDelta(f"{folder}/t", key=key)
        spent = 0
        for batch in range(1, batches + 1):
            ids = np.arange(100 * batch, 100 * batch + 100)
            frames.append(orders(ids % 1000 if key else ids))
            start = time.process_time()
            ssc.step()
            spent += time.process_time() - start
            if batch % every == 0:
                table, each_ms = DeltaTable(f"{folder}/t"), 1000 * spent / every
                assert table.count() == min(100 * batch, 1000 if key else 100 * batch)
                files, on_disk = len(table.file_uris()), len(list(Path(folder).glob("t/**/*.parquet")))
                print(f"{batch:>7,} batches  {each_ms:5.1f} ms each  {files} files, {on_disk:,} on disk")
                spent = 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["speed", "append", "upsert"])
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--batches", type=int, default=10_000)
    args = parser.parse_args()
    if args.part == "speed":
        speed(1000), speed(args.rows)
    else:
        trend(args.batches, "id" if args.part == "upsert" else None)
