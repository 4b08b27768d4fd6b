"""The cost of a batch that changes 1,000 rows under each TPC-H query, against DuckDB running the query again.

    make .venv-tpch/ready && python -m benchmarks.tpch --scales 0.1 1

DuckDB has the tables in memory and every core, and its time leaves out applying the changes. A batch's time includes
its commit, with fsync. The two take turns, and the results are compared.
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
    """The seconds that loading took, and the median milliseconds of a batch and of DuckDB."""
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
    return load_ms / 1000, statistics.median(ours[_WARM_UP:]), statistics.median(theirs[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scales", type=float, nargs="+", default=[0.1, 1])
    parser.add_argument("--queries", type=int, nargs="+", default=range(1, 23))
    parser.add_argument("--batches", type=int, default=20)
    parser.add_argument("--data", type=Path, default=Path("build/tpch"), help="where the tables are generated")
    options = parser.parse_args()
    print(
        "| Query | Scale | Load, s | Batch, ms | DuckDB, ms | DuckDB / batch | Batch / first scale's |\n"
        + "|---" * 7
        + "|"
    )
    for number in options.queries:
        first = None
        for scale in options.scales:
            load_s, ours, theirs = measure(generate(scale, options.data / f"{scale:g}"), number, options.batches)
            first = first or ours
            figures = f"{load_s:.0f} | {ours:.1f} | {theirs:.0f} | {theirs / ours:.1f} | {ours / first:.2f}"
            print(f"| q{number} | {scale:g} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
