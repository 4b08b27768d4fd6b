"""Runs a job over tables cut at random, across random restarts, to compare it with one-shot SQL.

    result = run(lambda ssc, t: t.groupBy("k").agg("count(*) AS n"), seed, tmp_path, t=table)
    result.check("SELECT k, count(*) AS n FROM t GROUP BY k")

A job that may reject rows needs a column `id`, unique across its inputs, that is still there where they are rejected.
"""

import contextlib
import itertools
import json
import math
import random
import re
import tempfile
from dataclasses import dataclass
from decimal import Decimal

import duckdb
import pyarrow.compute as pc
import pytest

from dstream import Checkpoint, DaskContext, StreamingContext
from dstream.sql import MACROS
from dstream.testing import ManualClock, setClock

NOW_MS = 1_900_000_000_000
"""When every job here starts: March 2030."""

_database = duckdb.connect(config={"threads": 1})
_database.execute("SET GLOBAL TimeZone = 'UTC'")


@dataclass
class Result:
    """`outputs` has a table for each stream that the job returned. `accepted` is the input without the rejected."""

    outputs: list
    inputs: dict
    checkpoint: Checkpoint

    @property
    def output(self):
        [only] = self.outputs
        return only

    @property
    def rejected(self):
        """The checkpoint's rejected rows, each a dict whose `record` is parsed."""
        return [{**row, "record": json.loads(row["record"])} for row in self.checkpoint.rejected().to_dict("records")]

    @property
    def accepted(self):
        if not (ids := [row["record"]["id"] for row in self.rejected]):
            return self.inputs
        return {name: table.filter(~pc.field("id").isin(ids)) for name, table in self.inputs.items()}

    def check(self, *queries, **tables):
        """Assert that each output is what its query gives over the accepted rows, and over any further `tables`."""
        accepted = self.accepted
        for output, query in zip(self.outputs, queries, strict=True):
            assert_same(output, sql(query, **accepted, **tables))


@contextlib.contextmanager
def context(checkpoint=None, *, master="local[2]", partitions=None, now_ms=NOW_MS, conf=None):
    """A context on a manual clock, in which a failed batch is not tried again."""
    sc = DaskContext(master, conf={"dstream.retries": 0, **(conf or {})})
    try:
        with StreamingContext(sc, checkpoint=checkpoint, partitions=partitions) as ssc:
            setClock(ssc, ManualClock(now_ms))
            yield ssc
    finally:
        sc.stop()


def run(build, seed, folder, *, master="local[2]", batches=6, restarts=0.3, finish=True, **tables):
    """Run `build(ssc, **streams)`, which returns a stream or a list of them, over the named Arrow tables.

    Each table is cut into `batches` pieces, some of them empty. After a batch the job is restarted with probability
    `restarts`, and each start draws a new partition count.
    """
    rng, checkpoint = random.Random(seed), tempfile.mkdtemp(dir=folder)
    frames = {name: cut(table, batches, rng) for name, table in tables.items()}
    stops = [done for done in range(1, batches + 1) if rng.random() < restarts]
    for done, stop in itertools.pairwise([0, *stops, None]):
        partitions = rng.choice([None, 1, 2, 3])
        with context(checkpoint, master=master, partitions=partitions, now_ms=NOW_MS + done * 1000) as ssc:
            streams = {name: ssc.tableStream(frames[name], tables[name].schema).named(name) for name in tables}
            built = build(ssc, **streams)
            views = [stream.toMemory() for stream in (built if isinstance(built, list) else [built])]
            if stop is None:
                ssc.processAllAvailable(finish=finish)
                return Result([view.toArrow() for view in views], tables, Checkpoint(checkpoint))
            for _ in range(stop - done):
                ssc.step()


def slow_after(count, cases):
    """Parameters for a test, of which only the first few run by default."""
    spread = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*case, marks=[pytest.mark.slow] * (at >= count)) for at, case in enumerate(spread)]


def cut(table, pieces, rng):
    """The table's rows, in order, in so many tables."""
    edges = [0, *sorted(rng.randint(0, len(table)) for _ in range(pieces - 1)), len(table)]
    return [table.slice(start, end - start) for start, end in itertools.pairwise(edges)]


def sql(query, /, **tables):
    """One-shot DuckDB, on a database that dstream has not set up."""
    with _database.cursor() as cursor:
        for name, table in tables.items():
            cursor.register(name, table)
        if re.search(r"\b(tumble|hop|session)\(", query):
            cursor.execute(MACROS)
        return cursor.sql(query).to_arrow_table()


def assert_same(got, wanted):
    """The same columns and the same rows, in any order. Floats may differ by rounding."""
    assert got.column_names == wanted.column_names
    ours, theirs = (sorted(table.to_pylist(), key=_sort_key) for table in (got, wanted))
    for mine, other in zip(ours, theirs, strict=False):
        differing = {name: (mine[name], other[name]) for name in mine if not _close(mine[name], other[name])}
        assert not differing, f"(got, wanted) {differing} in {mine}; {len(ours)} rows for {len(theirs)}"
    assert len(ours) == len(theirs), f"{len(ours)} rows for {len(theirs)}"


def _sort_key(row):
    """Exact values come first, so that rounding seldom decides the order."""
    exact = ["" if isinstance(value, float | list | dict) or value is None else str(value) for value in row.values()]
    return exact, [f"{value + 0.0:.6g}" if isinstance(value, float) else str(value) for value in row.values()]


def _close(ours, theirs):
    if isinstance(ours, float) and isinstance(theirs, float | int | Decimal):
        return math.isclose(ours, theirs, rel_tol=1e-9, abs_tol=1e-9) or (math.isnan(ours) and math.isnan(theirs))
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return _close(list(ours.items()), list(theirs.items()))
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(_close, ours, theirs))
    return ours == theirs
