"""The time of a batch on dstream, against the same batch as one DuckDB query, and on Spark if it is given.

    python benchmarks/throughput/run.py [--spark PYTHON_WITH_PYSPARK] [WORKLOAD ...]

Each figure is the median over the second half of the batches. dstream's output is checked before anything is printed.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb
from workloads import ADS, WORKLOADS, generate

from dstream import DaskContext, StreamingContext, tumbling


def timed(work, items):
    times = []
    for item in items:
        began = time.perf_counter()
        work(item)
        times.append((time.perf_counter() - began) * 1000)
    return times


def on_dstream(name, workload, folder, cores):
    with DaskContext(f"local[{cores}]") as sc, StreamingContext(sc, checkpoint=folder / "checkpoint") as ssc:
        schema = "ad varchar, action varchar, ms bigint" if name == "clicks" else None
        rows = ssc.fileStream(folder / "in", workload.format, schema, maxFilesPerBatch=workload.files_per_batch)
        if name == "clicks":
            views = rows.where("action = 'view'").select("ad", "epoch_ms(ms) AS t")
            views = views.join(duckdb.sql(ADS).to_arrow_table(), on="ad").withWatermark("t", "1s")
            result = views.groupBy("campaign", window=tumbling("10s")).agg("count(*) AS n")
        elif name == "words":
            result = rows.select("unnest(string_split(value, ' ')) AS k").groupBy("k").agg("count(*) AS n").changes()
        else:
            result = rows.groupBy("k").agg("sum(v) AS n").changes()
        result.toFiles(folder / "out")
        times = timed(lambda _: ssc.step(), range(workload.batches))
        if ssc.step() is not None and name != "clicks":
            sys.exit(f"{name}: the timed batches left some input")
        ssc.processAllAvailable(finish=True)
    return times


def on_duckdb(name, workload, folder, cores):
    """Checks dstream's output too."""
    database, size = duckdb.connect(config={"threads": cores}), workload.files_per_batch
    database.execute(f"CREATE TABLE ads AS {ADS}").fetchall()
    files = sorted(map(str, (folder / "in").iterdir()))
    got = (
        "epoch(window_start), campaign, n FROM out" if name == "clicks" else "k, arg_max(n, _batch) FROM out GROUP BY k"
    )
    database.read_parquet(f"{folder}/out/*.parquet").create_view("out")
    expected = sorted(database.execute(workload.answer, {"files": files}).fetchall())
    if sorted(database.execute(f"SELECT {got}").fetchall()) != expected:
        sys.exit(f"{name}: dstream's output differs from the one-shot query")
    batches = [{"files": files[first : first + size]} for first in range(0, len(files), size)]
    return timed(lambda batch: database.sql(workload.answer, params=batch).to_arrow_table(), batches)


def on_spark(python, name, workload, folder, cores):
    script = Path(__file__).with_name("on_spark.py")
    command = [python, script, name, folder, str(workload.files_per_batch), str(cores)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--spark", metavar="PYTHON", help="an interpreter that has pyspark; it needs Java 17")
    parser.add_argument("--cores", type=int, default=2)
    options = parser.parse_args()
    for name in options.workloads or WORKLOADS:
        with tempfile.TemporaryDirectory() as scratch:
            given = (name, WORKLOADS[name], Path(scratch), options.cores)
            generate(WORKLOADS[name], Path(scratch, "in"))
            runs = {"dstream": on_dstream(*given), "one-shot DuckDB": on_duckdb(*given)}
            runs |= {"Spark": on_spark(options.spark, *given)} if options.spark else {}
        medians = {engine: statistics.median(times[len(times) // 2 :]) for engine, times in runs.items()}
        print(f"{name}:", ", ".join(f"{e} {ms:,.0f} ms ({ms / medians['dstream']:.2f}x)" for e, ms in medians.items()))


if __name__ == "__main__":
    main()
