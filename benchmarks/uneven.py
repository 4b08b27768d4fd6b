"""How near the ideal are batches when one of two workers is slower? python benchmarks/uneven.py [--slowdown 3]

Both the reading stage and the stateful stage sleep in proportion to their rows, longer on the slow worker, so the
figures do not depend on free cores. The ideal is that work divided by the workers' combined speed, with no overhead.
The even split is the same job with each stage in two halves, one on each worker. Results are checked, and the exit
status is 1 if the median batch takes over 1.25 times the ideal.
"""

import argparse
import logging
import os
import statistics
import sys
import tempfile
import time

import numpy as np
from processes import Processes

from dstream import DaskContext, SparkConf, StreamingContext
from dstream.execution.cluster.executor import Cluster
from dstream.execution.cluster.placement import Placement

ROWS, FILES, WARM_UP = 24_000, 24, 6


class Unlearning(Placement):
    """Takes all workers to be alike for ever."""

    def learn(self, shape, timings):
        pass


def work(seconds, frame):
    time.sleep(seconds * len(frame) / ROWS * float(os.environ["SLOWDOWN"]))
    return frame


def measure(address, folder, seconds, batches, even):
    executor, times, seen = Cluster(address), [], []
    if even:
        executor._placement = Unlearning()
    os.makedirs(f"{folder}/in")
    with (
        DaskContext(executor, conf=SparkConf().set("dstream.task-size", "10kB")) as sc,
        StreamingContext(sc, checkpoint=f"{folder}/checkpoint") as ssc,
    ):
        rows = ssc.fileStream(f"{folder}/in", "csv", "k bigint").mapArrow(lambda f: work(seconds / 2, f), "k bigint")
        counts = rows.groupBy("k").agg("count(*) AS n").changes().select("k", "n")
        slowed = counts.mapArrow(lambda frame: work(seconds / 2, frame), "k bigint, n bigint")
        slowed.foreachBatch(lambda frame, batch: seen.append((len(frame), set(frame["n"]))))
        for batch in range(WARM_UP + batches):
            for at, keys in enumerate(np.split(np.arange(ROWS), FILES)):
                with open(f"{folder}/in/{batch}-{at}.csv", "w") as file:
                    file.write("k\n" + "".join(f"{key:06}\n" for key in keys))
            started = time.perf_counter()
            ssc.step()
            times.append(time.perf_counter() - started)
        speeds = sorted(worker.speed for worker in executor.workers())
    if seen != [(ROWS, {batch + 1}) for batch in range(WARM_UP + batches)]:
        sys.exit("the counts are wrong")
    return statistics.median(times[WARM_UP:]), speeds[-1] / speeds[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("?")[0])
    parser.add_argument("--slowdown", type=float, default=3)
    parser.add_argument("--seconds", type=float, default=4, help="the work in a batch, on the fast worker alone")
    parser.add_argument("--batches", type=int, default=7, help=f"how many to time, after {WARM_UP} that are not")
    options = parser.parse_args()
    logging.getLogger("dstream").setLevel(logging.WARNING)
    ideal = options.seconds / (1 + 1 / options.slowdown)
    with tempfile.TemporaryDirectory() as folder, Processes(folder) as cluster:
        cluster.start_worker("fast", env={"SLOWDOWN": "1"})
        cluster.start_worker("slow", env={"SLOWDOWN": str(options.slowdown)})
        cluster.await_workers("fast", "slow")
        placed, ratio = measure(cluster.address, f"{folder}/placed", options.seconds, options.batches, even=False)
        print(f"ideal            {ideal:6.2f} s")
        print(f"placed by speed  {placed:6.2f} s  {placed / ideal:.2f}x  (measured slowdown {ratio:.1f})", flush=True)
        even, _ = measure(cluster.address, f"{folder}/even", options.seconds, options.batches, even=True)
        print(f"even split       {even:6.2f} s  {even / ideal:.2f}x")
    sys.exit(placed > 1.25 * ideal)


if __name__ == "__main__":
    main()
