"""The cost of a batch that changes 1,000 rows under each TPC-H query, against DuckDB running the query again.

    make .venv-tpch/ready && python -m benchmarks.tpch --scales 0.1 1

DuckDB has its data in memory and every core, and is timed in two ways. Over tables, it has already applied the changes,
which is not counted. Over logs, it has the job's own input, and finds each key's latest row first. A batch's time
includes its commit, with fsync. The results are compared.
"""

import argparse
import math
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.tpch.tables import Tables, generate
from dstream import StreamingContext
from tests.oracle import assert_same

_LOADED_AT_ONCE = 500_000
_WARM_UP = 5


def timed(call):
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1000


def measure(folder, number, batches):
    """The seconds that loading took, and the milliseconds of a batch, of DuckDB over tables, and of it over logs."""
    tables, ours, theirs = Tables(folder, number), [], []
    with tempfile.TemporaryDirectory() as checkpoint, StreamingContext(checkpoint=checkpoint) as ssc:
        view, load_ms = tables.stream(ssc).toMemory(), 0
        pieces = math.ceil(max(map(len, tables.rows.values())) / _LOADED_AT_ONCE)
        for piece in range(pieces):
            tables.load(piece, pieces)
            load_ms += timed(ssc.step)
        tables.database.execute("CHECKPOINT")
        for batch in range(_WARM_UP + batches):
            tables.change(tables.by_size(1000))
            ours.append(timed(ssc.step))
            theirs += [timed(tables.answer)] if batch % 5 == 0 else []
        assert_same(view.toArrow(), tables.answer())
        with tables.logged() as logs:
            over_logs = timed(lambda: tables.answer(logs))
    return load_ms / 1000, statistics.median(ours[_WARM_UP:]), statistics.median(theirs[1:]), over_logs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scales", type=float, nargs="+", default=[0.1, 1])
    parser.add_argument("--queries", type=int, nargs="+", default=range(1, 23))
    parser.add_argument("--batches", type=int, default=20)
    parser.add_argument("--data", type=Path, default=Path("build/tpch"), help="where the tables are generated")
    options = parser.parse_args()
    print("| Query | Scale | Load, s | Batch, ms | Growth | DuckDB over tables, ms | DuckDB over logs, ms |")
    print("|---" * 7 + "|")
    for number in options.queries:
        first = None
        for scale in options.scales:
            load_s, ours, *theirs = measure(generate(scale, options.data / f"{scale:g}"), number, options.batches)
            first = first or ours
            peers = " | ".join(f"{time_ms:,.0f} ({time_ms / ours:.1f}x)" for time_ms in theirs)
            print(f"| q{number} | {scale:g} | {load_s:.0f} | {ours:.0f} | {ours / first:.2f}x | {peers} |", flush=True)


if __name__ == "__main__":
    main()
