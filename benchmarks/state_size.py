"""Does a batch cost more over more state? python benchmarks/state_size.py [--keys 100000 10000000] [--steps join ...]

For each stateful step and each number of keys, this fills the state with one row a key, then times batches of 10,000
rows whose keys are drawn evenly from all of them. A time runs from planning to the durable commit. Every key's result
is checked against NumPy's, and the exit status is 1 if one differs.
"""

import argparse
import logging
import statistics
import sys
import tempfile
import time

import numpy as np
import pyarrow as pa

from dstream import DaskContext, StreamingContext, session

BATCH_ROWS, FILL_ROWS, WARM_UP = 10_000, 1_000_000, 10
NEW_KEYS = 1_000
"""Of a batch for dropDuplicates, which would otherwise write nothing."""

SCHEMA = "k bigint, t timestamp"
STEPS = {
    "aggregate": lambda filled, timed: filled.groupBy("k").agg("count(*) AS n").changes(),
    "session": lambda filled, timed: filled.groupBy("k", window=session("1 day")).agg("count(*) AS n"),
    "join": lambda filled, timed: filled.join(timed, on="k", within="1 day").select("k", "1 AS n"),
    "dropDuplicates": lambda filled, timed: filled.dropDuplicates("k").select("k", "1 AS n"),
}


def rows(keys, second):
    return pa.table({"k": keys, "t": np.full(len(keys), np.datetime64("2024-01-01", "us") + second * 1_000_000)})


def draw_batches(step, keys, count):
    """The keys of each timed batch."""
    random = np.random.default_rng(0)
    batches = [random.choice(keys, BATCH_ROWS, replace=False) for _ in range(count)]
    for number, batch in enumerate(batches if step == "dropDuplicates" else ()):
        batch[:NEW_KEYS] = keys + number * NEW_KEYS + np.arange(NEW_KEYS)
    return batches


def expected(step, keys, batches):
    """For each key, its count, its number of pairs, or the number of times that it passes."""
    counts = np.bincount(np.concatenate(batches), minlength=keys)
    return {"join": counts, "dropDuplicates": np.ones_like(counts)}.get(step, counts + 1)


def measure(step, keys, count):
    """The milliseconds of each batch after the warm-up."""
    batches, times = draw_batches(step, keys, WARM_UP + count), []
    wanted = expected(step, keys, batches)
    got = np.zeros_like(wanted)

    def tally(frame, batch):
        combine = np.maximum if step == "aggregate" else np.add  # An aggregate's changes are running totals.
        combine.at(got, frame["k"].to_numpy(np.int64), frame["n"].to_numpy(np.int64))

    first = [rows(np.arange(start, min(start + FILL_ROWS, keys)), 0) for start in range(0, keys, FILL_ROWS)]
    second = []
    with (
        tempfile.TemporaryDirectory() as checkpoint,
        DaskContext("local[2]") as sc,
        StreamingContext(sc, checkpoint=checkpoint) as ssc,
    ):
        streams = (ssc.tableStream(frames, SCHEMA).withWatermark("t", "1m") for frames in (first, second))
        STEPS[step](*streams).foreachBatch(tally)
        ssc.processAllAvailable()
        for number, batch in enumerate(batches, 1):
            (second if step == "join" else first).append(rows(batch, number))
            start = time.perf_counter()
            ssc.step()
            times.append((time.perf_counter() - start) * 1000)
        ssc.processAllAvailable(finish=step == "session")
    if wrong := np.count_nonzero(got != wanted):
        sys.exit(f"{step} over {keys:,} keys: {wrong:,} keys have a wrong result")
    return times[WARM_UP:]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("?")[0])
    parser.add_argument("--keys", type=int, nargs="+", default=[100_000, 10_000_000], help="the sizes of state")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--batches", type=int, default=30, help="how many batches to time at each size")
    options = parser.parse_args()
    if min(options.keys) < BATCH_ROWS or options.batches < 1:
        parser.error(f"--keys must be at least {BATCH_ROWS}, and --batches at least 1")
    sizes = sorted(options.keys if len(options.keys) > 1 else {100_000, *options.keys})
    logging.getLogger("dstream").setLevel(logging.WARNING)
    print(f"Median (and mean) milliseconds for a batch of {BATCH_ROWS:,} rows, and the ratio of the medians")
    print(f"{'':16}" + "".join(f"{f'{keys:,} keys':>20}" for keys in sizes) + f"{'ratio':>8}")
    for step in options.steps:
        runs = [measure(step, keys, options.batches) for keys in sizes]
        cells = "".join(f"{f'{statistics.median(ms):.1f} ({statistics.mean(ms):.1f})':>20}" for ms in runs)
        print(f"{step:16}{cells}{statistics.median(runs[-1]) / statistics.median(runs[0]):8.2f}", flush=True)


if __name__ == "__main__":
    main()
