"""Can state outgrow the workers' memory? python benchmarks/large_state.py [--memory 500MB] [--times 3]

Two workers run under nannies, with Dask's own memory limits in force. One window gathers a kilobyte for each key until
its state is `--times` their combined limit. Later batches update keys from all over it, and then the watermark closes
it, so that all of it is read at once. The exit status is 1 if any key's result is wrong or any worker was restarted.
"""

import argparse
import logging
import math
import sys
import tempfile
import time

import numpy as np
import pyarrow as pa
from dask.utils import parse_bytes
from processes import Processes

from dstream import DaskContext, Source, SparkConf, StreamingContext, tumbling
from dstream.graph.stateful import Stateful, manifest_of
from dstream.testing import driverOf

TEXT, ROW_BYTES = "repeat(md5(k::varchar), 32)", 1024
PIECE_ROWS, PIECES, UPDATES, STRIDE = 8_000, 2, 20, 7919


class Keys(Source):
    """Positions are pieces, of which a batch has one for each worker. The last has one row, of a later day."""

    name, schema, end = "keys", "k bigint, t timestamp", 0

    def __init__(self, filling):
        self.filling = filling

    def latest(self):
        return self.end

    def split(self, start, end):
        return range(start + 1, end)

    def keys(self, piece):
        numbers = np.arange(piece * PIECE_ROWS, (piece + 1) * PIECE_ROWS)
        return numbers if piece < self.filling else numbers * STRIDE % (self.filling * PIECE_ROWS)

    def read(self, start, end):
        keys, day = (self.keys(start), 0) if start < self.filling + UPDATES else ([0], 5)
        return pa.table({"k": keys, "t": np.full(len(keys), day, "datetime64[D]").astype("datetime64[us]")})


def run(address, checkpoint, filling):
    """The bytes of state, the most that a worker was seen to use, and the number of keys with a wrong result."""
    source, counts, peak = Keys(filling), np.zeros(filling * PIECE_ROWS, np.int64), 0

    def tally(frame, batch):
        np.add.at(counts, frame["k"].to_numpy(np.int64), frame["n"].to_numpy(np.int64))

    with (
        DaskContext(address, conf=SparkConf().set("dstream.retain", "2")) as sc,
        StreamingContext(sc, checkpoint=checkpoint) as ssc,
    ):
        rows = ssc.sourceStream(source).withWatermark("t", "1m").select("k", "t", f"{TEXT} AS text")
        days = rows.groupBy("k", window=tumbling("1 day")).agg("count(*) AS n", "max(text) AS text")
        days.where(f"text = {TEXT}").select("k", "n").foreachBatch(tally)
        for source.end in range(PIECES, filling + UPDATES + 1, PIECES):
            ssc.step()
            peak = max(peak, *(worker.used_bytes for worker in sc.engine.executor.workers()))
        size = sum(manifest_of(v).size for node, v in driverOf(ssc).values.items() if isinstance(node, Stateful))
        source.end += 1
        ssc.processAllAvailable()
    wanted = np.bincount(np.concatenate([source.keys(piece) for piece in range(filling + UPDATES)]))
    return size, peak, np.count_nonzero(counts != wanted)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("?")[0])
    parser.add_argument("--memory", default="500MB", help="each worker's limit")
    parser.add_argument("--times", type=float, default=3, help="the state's size, in combined limits")
    options = parser.parse_args()
    logging.getLogger("dstream").setLevel(logging.WARNING)
    limit, started = parse_bytes(options.memory), time.perf_counter()
    filling = PIECES * math.ceil(options.times * 2 * limit / ROW_BYTES / PIECE_ROWS / PIECES)
    with tempfile.TemporaryDirectory() as folder, Processes(folder) as cluster:
        names = ["one", "two"]
        for name in names:
            cluster.start_worker(name, memory=options.memory, nanny=True)
        cluster.await_workers(*names)
        size, peak, wrong = run(cluster.address, f"{folder}/checkpoint", filling)
        pauses, restarts = (sum(cluster.log(n).count(text) for n in names) for text in ("Pausing", "Restarting worker"))
    print(f"state            {size / 1e6:,.0f} MB, {size / 2 / limit:.1f} times the workers' combined limit")
    print(f"largest worker   {peak / 1e6:,.0f} MB between batches; {pauses} pauses, {restarts} restarts")
    print(f"keys             {filling * PIECE_ROWS:,}, of which {wrong:,} are wrong")
    print(f"elapsed          {time.perf_counter() - started:.0f} s")
    sys.exit(bool(wrong or restarts))


if __name__ == "__main__":
    main()
