"""The jobs on Bytewax, with recovery on.

It has no batches, so a batch's time is the time between reading that batch's input and reading the next. In `sums` it
takes a snapshot for each file, as the others commit for each; otherwise it takes one a second. It is spared writing
any output until the measurement is over, and so keeps the windows of `ads` as plain keys, which is faster.
"""

import collections
import csv
import itertools
import multiprocessing
import socket
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from operator import add
from pathlib import Path

import bytewax.operators as op
import orjson
import pyarrow as pa
import pyarrow.parquet as pq
from bytewax.dataflow import Dataflow
from bytewax.inputs import FixedPartitionedSource, StatefulSourcePartition
from bytewax.recovery import RecoveryConfig, init_db_dir
from bytewax.run import cli_main
from bytewax.testing import TestingSink

from benchmarks.engines.order import CORES, obey

_CHUNK_BYTES = 8 << 20


class Files(FixedPartitionedSource):
    """Each partition takes an equal share of each batch's files, and notes the time as it comes to them."""

    def __init__(self, order, partitions, read):
        self.batches, self.partitions, self.read, self.marks = order.batched_files(), partitions, read, {}

    def list_parts(self):
        return [str(number) for number in range(self.partitions)]

    def build_part(self, step_id, for_part, resume_state):
        return _Chunks(self._chunks(int(for_part)), resume_state or 0)

    def _chunks(self, number):
        marks = self.marks[number] = [time.perf_counter()]
        for files in self.batches:
            for path in files[number :: self.partitions]:
                yield from self.read(path)
            marks.append(time.perf_counter())


class _Chunks(StatefulSourcePartition):
    def __init__(self, chunks, taken):
        self._chunks, self._taken = itertools.islice(chunks, taken, None), taken

    def next_batch(self):
        chunk = next(self._chunks)
        self._taken += 1
        return chunk

    def snapshot(self):
        return self._taken


def _lines(path):
    with open(path) as file:
        while lines := file.readlines(_CHUNK_BYTES):
            yield lines


def _pairs(path):
    table = pq.read_table(path)
    yield list(zip(map(str, table["k"].to_pylist()), table["v"].to_pylist(), strict=True))


def words(lines, order):
    return op.flat_map_batch("count", lines, lambda chunk: collections.Counter("".join(chunk).split()).items())


def lambdas(lines, order):
    return op.map("pair", op.flat_map("split", lines, str.split), lambda word: (word, 1))


def ads(lines, order):
    with open(order.campaigns) as file:
        owners = dict(csv.reader(file))

    def views(chunk):
        seen = (event for event in map(orjson.loads, chunk) if event["event_type"] == "view")
        return [(f"{event['event_time'] // 10_000} {owners[event['ad_id']]}", 1) for event in seen]

    return op.flat_map_batch("views", lines, views)


def sums(pairs, order):
    return pairs


# The steps, the reader, and the seconds between snapshots.
JOBS = {
    "words": (words, _lines, 1),
    "lambdas": (lambdas, _lines, 1),
    "ads": (ads, _lines, 1),
    "sums": (sums, _pairs, 0),
}


def _process(order, number, addresses):
    """Returns the times of each partition that this process read."""
    (steps, read, snapshot_seconds), processes = JOBS[order.job], len(addresses)
    flow, source, totals = Dataflow("job"), Files(order, processes, read), []
    op.output("out", op.reduce_final("total", steps(op.input("in", flow, source), order), add), TestingSink(totals))
    recovery = {
        "epoch_interval": timedelta(seconds=snapshot_seconds),
        "recovery_config": RecoveryConfig(order.checkpoint),
    }
    cli_main(flow, **recovery, **({"process_id": number, "addresses": addresses} if processes > 1 else {}))
    columns = {"k": [key for key, _ in totals], "n": [total for _, total in totals]}
    if order.job == "ads":
        starts = [int(key.split()[0]) * 10_000 for key in columns["k"]]
        columns["window_start"] = pa.array(starts, pa.timestamp("ms"))
        columns["campaign_id"] = [key.split()[1] for key in columns["k"]]
    if totals:
        pq.write_table(pa.table(columns), f"{order.out}/{number}.parquet")
    return [[(end - start) * 1000 for start, end in itertools.pairwise(marks)] for marks in source.marks.values()]


def _free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def batches(order, processes=1):
    for folder in (order.checkpoint, order.out):
        Path(folder).mkdir()
    init_db_dir(Path(order.checkpoint), processes)
    addresses = [_free_address() for _ in range(processes)]
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        others = [pool.submit(_process, order, number, addresses) for number in range(1, processes)]
        partitions = [*_process(order, 0, addresses), *(times for other in others for times in other.result())]
    order.answer(batches_ms=[statistics.mean(times) for times in zip(*partitions, strict=True)])


def batches_in_processes(order):
    batches(order, CORES)


if __name__ == "__main__":
    obey(batches, batches_in_processes)
