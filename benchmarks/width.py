"""Does a shuffle's cost stay near linear in its partitions? python benchmarks/width.py [--partitions 1 16 64 256]

Each batch has P reading tasks and P stateful ones, and 1,000 rows for each, so nearly all of its cost is overhead.
Costs are CPU milliseconds of real scheduler and worker processes, which do not depend on free cores as the elapsed
time does. "sent" is the most that any task is sent beside its inputs, and "back" the most that one returns.
"""

import argparse
import logging
import pickle
import statistics
import sys
import tempfile
import time

import numpy as np
import psutil
import pyarrow as pa
from processes import Processes

from dstream import DaskContext, Source, SparkConf, StreamingContext
from dstream.execution.cluster.executor import Cluster
from dstream.testing import driverOf, jobOf

ROWS, WARM_UP = 1000, 2


class Keys(Source):
    """Each batch has every key once."""

    name, schema, end = "keys", "k bigint", 0

    def __init__(self, partitions):
        self.partitions = partitions

    def latest(self):
        return self.end

    def split(self, start, end):
        return range(start + 1, end)

    def read(self, start, end):
        return pa.table({"k": np.arange(start * ROWS, end * ROWS) % (self.partitions * ROWS)})


class Weighing(Cluster):
    """Notes the sizes in the last graph that had a stateful task."""

    sizes = (0, 0, 0)

    def run(self, graph, fetch, hold):
        results, handles = super().run(graph, fetch, hold)
        if any(key[0] == "dstream-state" for key in graph) or not self.sizes[0]:
            sent = max(sum(len(part) for part in task.args if type(part) is bytes) for task in graph.values())
            back = max(
                len(pickle.dumps(r)) for key, r in zip(fetch, results, strict=True) if key[0] != "dstream-ledger"
            )
            self.sizes = (len(graph), sent, back)
        return results, handles


def cpu_ms(processes):
    return np.array([1000 * sum(process.cpu_times()[:2]) for process in processes])


def measure(address, processes, partitions, batches):
    source, executor, costs, elapsed = Keys(partitions), Weighing(address), [], []
    conf = SparkConf().set("dstream.partitions", str(partitions)).set("dstream.task-size", "8kB")
    with (
        tempfile.TemporaryDirectory() as folder,
        DaskContext(executor, conf=conf) as sc,
        StreamingContext(sc, checkpoint=f"{folder}/checkpoint") as ssc,
    ):
        counts = ssc.sourceStream(source).groupBy("k").agg("count(*) AS n").changes()
        counts.where("k = 0 AND n < 0").toFiles(f"{folder}/out")
        for _ in range(WARM_UP + batches):
            source.end += partitions
            before, started = cpu_ms(processes), time.perf_counter()
            ssc.step()
            costs.append(cpu_ms(processes) - before)
            elapsed.append(1000 * (time.perf_counter() - started))
        [node] = (node for node in driverOf(ssc).names if node.role == "state")
        if jobOf(ssc).read_state(node).num_rows != partitions * ROWS:
            sys.exit("the state has the wrong number of keys")
    driver, scheduler, *workers = np.mean(costs[WARM_UP:], axis=0)
    return (*executor.sizes, driver, scheduler, sum(workers), statistics.median(elapsed[WARM_UP:]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("?")[0])
    parser.add_argument("--partitions", type=int, nargs="+", default=[1, 16, 32, 64, 128, 256])
    options = parser.parse_args()
    logging.getLogger("dstream").setLevel(logging.WARNING)
    heads = ["P", "tasks", "sent B", "back B", "driver", "scheduler", "workers", "elapsed", "CPU / P"]
    print("".join(f"{head:>10}" for head in heads))
    with tempfile.TemporaryDirectory() as folder, Processes(folder) as cluster:
        started = [cluster.scheduler, cluster.start_worker("one"), cluster.start_worker("two")]
        processes = [psutil.Process(), *(psutil.Process(process.pid) for process in started)]
        cluster.await_workers("one", "two")
        for partitions in options.partitions:
            row = measure(cluster.address, processes, partitions, max(3, 48 // partitions))
            print("".join(f"{value:10.0f}" for value in (partitions, *row)), end="")
            print(f"{sum(row[3:6]) / partitions:10.1f}", flush=True)


if __name__ == "__main__":
    main()
