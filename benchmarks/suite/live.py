"""The parts that watch a job run by the clock: its pace, its idling, its start, and its latency."""

import compileall
import dataclasses
import json
import os
import sys
import time
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import dstream
from benchmarks.engines.order import OURS
from benchmarks.suite import inputs
from benchmarks.suite.checks import check_job, output, require_same
from benchmarks.suite.home import SEED, files_below
from benchmarks.suite.runs import Run, carry_out, command_for, new_order

INTERVALS_MS = {"threads": 20, "cluster": 100}


def _seconds(home, at_full_scale):
    return max(0.5, at_full_scale * home.scale)


class Pace:
    """Running sums of 1,000 new rows at every tick."""

    engines = OURS

    def inputs(self, engine):
        return []

    def measure(self, home, engine):
        with new_order(home, engine, "pace", interval_ms=INTERVALS_MS[engine], seconds=_seconds(home, 20)) as order:
            figures = carry_out(home, order)
            with duckdb.connect() as database:
                wanted = database.sql(f"SELECT range % 100, sum(range) FROM range({sum(figures['rows'])}) GROUP BY 1")
                require_same(output(database, order.out).aggregate("k, max(n)"), wanted)
        return figures


class Idle:
    """A job that watches the files of `tick`, at the default interval and at the shortest that it must keep."""

    engines = OURS

    def inputs(self, engine):
        return [inputs.TICK]

    def measure(self, home, engine):
        folder, runs = home.input(inputs.TICK), []
        for interval_ms in (1000, INTERVALS_MS[engine]):
            fields = {"job": "sums", "input": str(folder), "interval_ms": interval_ms, "seconds": _seconds(home, 8)}
            with new_order(home, engine, "idle", **fields) as order:
                runs.append(carry_out(home, order))
                check_job(order, files_below(folder))
        return {"runs": runs}


class Start:
    """From starting the process of the `tick` job to seeing its first commit."""

    engines = (*OURS, "spark")

    def inputs(self, engine):
        return [inputs.TICK]

    def measure(self, home, engine):
        compileall.compile_dir(Path(dstream.__file__).parent, quiet=2)  # As pip does, unless the install is editable.
        return {"starts_ms": [self._start_ms(home, engine) for _ in range(max(1, round(3 * home.scale)))]}

    def _start_ms(self, home, engine):
        with new_order(
            home, engine, "batches", job="sums", input=str(home.input(inputs.TICK)), files_per_batch=1
        ) as order:
            if engine == "spark":
                command, commit = command_for(home, order), "0"
            else:
                script = Path(__file__).parents[1] / "engines" / "first_batch.py"
                command = [sys.executable, "-m", "dstream", "run", str(script), "--checkpoint", order.checkpoint]
                command += [*(["--workers", "2"] if engine == "cluster" else []), "--", order.input, order.out]
                commit = "0000000000"
            with Run(command, order) as run:
                return (run.wait_until(Path(order.checkpoint, "commits", commit).exists) - run.began) * 1000


class Latency:
    """From a file's arrival in the input folder until a reader of the output can see all of its rows.

    Files of 1,000 rows arrive at random moments, ten a second, whether or not the engine keeps up.
    """

    engines = (*OURS, "spark")

    def inputs(self, engine):
        return []

    def measure(self, home, engine):
        count = round(10 * _seconds(home, 30))
        with new_order(home, engine, "relay", interval_ms=INTERVALS_MS.get(engine, 0)) as order:
            order = dataclasses.replace(order, input=f"{order.scratch}/in")
            Path(order.input).mkdir()
            for arrival in range(count + 1):
                rows = pa.table({"arrival": np.full(1000, arrival), "v": np.arange(1000)})
                pq.write_table(rows, f"{order.scratch}/{arrival:05}.parquet")
            reader = _Reader(order)
            with Run(command_for(home, order), order) as run:
                arrived = self._feed(run, order, reader, count)
                figures = run.figures()
            with duckdb.connect() as database:
                rows = database.read_parquet(list(reader.seen), filename=True)
                wanted = database.read_parquet(f"{order.input}/*").filter("v % 2 = 0")
                require_same(rows.select("arrival, v"), wanted)
                holders = rows.aggregate("arrival, list(DISTINCT filename)").order("arrival").fetchall()
        waits = [max(map(reader.seen.get, files)) - arrived[arrival] for arrival, files in holders]
        return {**figures, "latencies_ms": [wait * 1000 for wait in waits[1:]]}

    def _feed(self, run, order, reader, count):
        """Returns when each file arrived. The first only shows that the engine is up."""

        def arrive():
            name = f"{len(arrived):05}.parquet"
            arrived.append(time.monotonic())
            os.rename(f"{order.scratch}/{name}", f"{order.input}/{name}")

        arrived = []
        arrive()
        began = run.wait_until(reader.look)
        for due in began + np.random.default_rng(SEED).exponential(0.1, count).cumsum():
            while time.monotonic() < due:
                reader.look()
                time.sleep(0.002)
            arrive()
        run.wait_until(lambda: reader.look() and reader.rows() >= len(arrived) * 500)
        return arrived


class _Reader:
    """Notes when each file of the output is published. Spark publishes one by naming it in a log."""

    def __init__(self, order):
        self.seen, self._out, self._names, self._rows = {}, order.out, set(), {}
        self._log = f"{order.out}/_spark_metadata" if order.engine == "spark" else None

    def look(self):
        """Returns whether anything has ever been published."""
        folder = self._log or self._out
        names = set(os.listdir(folder)) - self._names if os.path.isdir(folder) else set()
        self._names |= names
        now = time.monotonic()
        for name in (name for name in names if not name.startswith(".")):
            for file in self._logged(name) if self._log else [name]:
                self.seen.setdefault(f"{self._out}/{file}", now)
        return bool(self.seen)

    def rows(self):
        """Counts one more file at each call, so that looking never pauses for long."""
        if path := next(iter(self.seen.keys() - self._rows.keys()), None):
            self._rows[path] = pq.read_metadata(path).num_rows
        return sum(self._rows.values())

    def _logged(self, name):
        entries = Path(self._log, name).read_text().splitlines()[1:]
        return [json.loads(entry)["path"].rpartition("/")[2] for entry in entries]
