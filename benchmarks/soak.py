"""Does anything grow with a job's age? python benchmarks/soak.py [--batches 20000]

A job of tiny batches runs on a scheduler and two workers, each a process. It keeps totals for a fixed set of keys,
and windows that open and close, across a shuffle, and now and then uses a new broadcast. Every measure is printed as
the job goes. The exit status is 1 if a result is wrong, or if a measure's last quarter is well above its second.
"""

import argparse
import logging
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
from processes import Processes

from dstream import DaskContext, Source, SparkConf, StreamingContext, tumbling

KEYS, ROWS, SAMPLES = 5000, 50, 40
ALLOWED = {"MB": 1.05, "bytes": 1.25, "files": 1.25, "maps": 2, "ms": 2}
"""By unit. Files come and go in cycles, and a restart's time is noisy."""


class Numbers(Source):
    """Row `n` has the key `n % KEYS`, and is dated `n` seconds into 1970."""

    name, schema, end = "numbers", "k bigint, t timestamp", 0

    def latest(self):
        return self.end

    def read(self, start, end):
        numbers = np.arange(start, end)
        return pa.table({"k": numbers % KEYS, "t": numbers.astype("datetime64[s]")})


def build(sc, checkpoint, source):
    ssc = StreamingContext(sc, checkpoint=checkpoint)
    rows = ssc.sourceStream(source).withWatermark("t", "1s")
    # Each window holds each key twice, so the totals say whether any row was lost or doubled.
    windows = rows.groupBy("k", window=tumbling(f"{2 * KEYS}s")).agg("count(*) AS n")
    return ssc, windows.groupBy("k").agg("sum(n) AS n").toMemory()


def restart_ms(checkpoint, source):
    """Until the first commit, on a copy, so that the job under test keeps its process and its age."""
    with tempfile.TemporaryDirectory() as folder, DaskContext("local[2]") as sc:
        # A file that is cleaned away meanwhile is one that no retained commit needs.
        shutil.copytree(checkpoint, f"{folder}/copy", copy_function=copy_if_there)
        later = Numbers()
        later.end, started = source.end + ROWS, time.process_time()
        with build(sc, f"{folder}/copy", later)[0] as ssc:
            ssc.step()
            return (time.process_time() - started) * 1000


def copy_if_there(source, target):
    try:
        return shutil.copyfile(source, target)
    except FileNotFoundError:
        return None


def sample(members, checkpoint, source):
    measures = {f"{name} MB": process.memory_info().rss / 1e6 for name, process in members.items()}
    mapped = [found.path for process in members.values() for found in process.memory_maps()]
    return measures | {
        "commit bytes": max((checkpoint / "commits").glob("*[0-9]")).stat().st_size,
        "checkpoint files": sum(path.is_file() for path in checkpoint.rglob("*")),
        "state maps": sum(path.startswith(str(checkpoint)) for path in mapped),
        "restart CPU ms": restart_ms(checkpoint, source),
    }


def soak(folder, cluster, batches):
    members = {"driver": psutil.Process(), "scheduler": psutil.Process(cluster.scheduler.pid)}
    members |= {name: psutil.Process(cluster.start_worker(name).pid) for name in ("worker-1", "worker-2")}
    cluster.await_workers("worker-1", "worker-2")
    source, samples = Numbers(), []
    with DaskContext(cluster.address, conf=SparkConf().set("dstream.partitions", "2")) as sc:
        ssc, totals = build(sc, folder / "checkpoint", source)
        with ssc:
            for batch in range(1, batches + 1):
                source.end += ROWS
                ssc.step()
                if batch % 50 == 0:
                    ballast = sc.broadcast(bytes(200_000))
                    assert sc.range(2, numSlices=2).map(lambda _, b=ballast: len(b.value)).sum() == 400_000
                if batch % (batches // SAMPLES) == 0:
                    samples.append(sample(members, folder / "checkpoint", source))
                    if len(samples) == 1:
                        print(f"{'batch':>7}", *samples[0], sep="  ")
                    print(f"{batch:7}", *(f"{v:{len(k)}.1f}" for k, v in samples[-1].items()), sep="  ", flush=True)
            ssc.processAllAvailable(finish=True)
            found = totals.toArrow().sort_by("k")["n"].to_pylist()
    if found != np.bincount(np.arange(source.end) % KEYS).tolist():
        sys.exit("the totals are wrong")
    return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("?")[0])
    parser.add_argument("--batches", type=int, default=20_000)
    batches = parser.parse_args().batches
    if batches < SAMPLES:
        parser.error(f"--batches must be at least {SAMPLES}")
    logging.getLogger("dstream").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder, Processes(folder) as cluster:
        samples = soak(Path(folder), cluster, batches)
    quarter, grown = len(samples) // 4, []
    print("\nThe totals are right. Medians of the second quarter and the last:")
    for name in samples[0]:
        early, late = (
            statistics.median(s[name] for s in part) for part in (samples[quarter:][:quarter], samples[-quarter:])
        )
        grown += [name] if late > max(early, 4) * ALLOWED[name.split()[-1]] else []
        print(f"{name:18}{early:10.1f}{late:10.1f}")
    sys.exit(f"Still growing: {', '.join(grown)}" if grown else 0)


if __name__ == "__main__":
    main()
