"""Runs a query as a stream and in plain DuckDB, over seeded rows with nulls, ties and times on the edges of windows.

The streams are `a`, `b` and `c`, of which `c` has no watermark. `dim` has one row for a key, and `many` has several.
No row is late, so the whole input counts.
"""

import random
from datetime import datetime, timedelta
from decimal import Decimal

import duckdb
import pyarrow as pa
import pytest

from dstream.sql import MACROS
from tests import oracle

STREAMS = ("a", "b", "c")
DELAY_S = 3

_database = duckdb.connect(config={"threads": 1})
_database.execute(f"SET TimeZone = 'UTC'; {MACROS}")


def inputs(seed, *, sizes=(24,), zone=None, step_s=1):
    """The tables. `b` has each time once, so that an as-of join has one answer."""
    rng = random.Random(seed)
    start = rng.choice([datetime(2024, 2, 29, 23, 59, 40), datetime(1969, 12, 31, 23, 59, 45)])

    def column(count, values, kind):
        return pa.array([rng.choice([*values, *values, None]) for _ in range(count)], kind)

    def times(count, steps):
        seconds = [0]
        for _ in range(count):
            seconds.append(seconds[-1] + rng.choice(steps))
        arriving = sorted(seconds[1:], key=lambda second: second + rng.uniform(0, DELAY_S))
        return pa.array([start + timedelta(seconds=second * step_s) for second in arriving], pa.timestamp("us", zone))

    def table(count, first_id, **columns):
        columns = {name: column(count, *spec) if isinstance(spec, tuple) else spec for name, spec in columns.items()}
        return pa.table({"id": pa.array(range(first_id, first_id + count), pa.int64()), **columns})

    keys, small = (["p", "q", "Q", "r"], pa.string()), [-1, 0, 1, 2, 3]
    in_a, in_b, in_c, in_many = (rng.choice(sizes) for _ in range(4))
    return {
        "a": table(
            in_a,
            0,
            k=keys,
            v=(small, pa.int64()),
            x=([-0.5, 0.0, 1.0, 2.25], pa.float64()),
            t=times(in_a, [0, 0, 1, 1, 2, 5]),
            tags=([[], [1], [2, None, 2]], pa.list_(pa.int64())),
            s=([{"f": 1, "g": "p"}, {"f": None, "g": "z"}], pa.struct({"f": pa.int32(), "g": pa.string()})),
        ),
        "b": table(in_b, 100, k=keys, w=(small, pa.int32()), t=times(in_b, [1, 1, 2, 3])),
        "c": table(
            in_c // 2, 200, K=keys, v=(small, pa.int16()), d=([Decimal("1.50"), Decimal(2)], pa.decimal128(6, 2))
        ),
        "dim": pa.table({"k": ["p", "q", "z", None], "label": ["P", None, "Z", "none"], "n": [1, 2, None, 0]}),
        "many": table(in_many // 4, 300, k=keys, m=(small, pa.int64())),
    }


def one_shot(text, tables):
    """What DuckDB gives, with repeated names told apart as it does for a subquery."""
    for name, table in tables.items():
        _database.register(name, table)
    return _database.sql(text).query("result", "FROM result").to_arrow_table()


def streamed(text, tables, seed, folder, *, delay_s=DELAY_S, updates=None, **options):
    """The oracle's result for the query, over random batches, restarts and partitions."""

    def build(ssc, **streams):
        timed = {name: rows.withWatermark("t", delay_s) if name != "c" else rows for name, rows in streams.items()}
        stream = ssc.sql(text, **{**tables, **timed})
        assert updates in (None, repr(stream).startswith("<updating")), stream
        return stream

    read = {name: tables[name] for name in STREAMS}
    return oracle.run(build, seed, folder, **{"batches": 4, "restarts": 0.2, **options}, **read)


def compare(text, tables, seed, folder, **options):
    """Assert that the names, the types and the rows are DuckDB's."""
    result, wanted = streamed(text, tables, seed, folder, **options), one_shot(text, tables)
    assert not result.rejected
    assert result.output.schema.types == wanted.schema.types
    oracle.assert_same(result.output, wanted)
    return result


def places(queries, quick):
    """The place of each query as a test's parameter. All but the `quick` ones are slow."""
    return [pytest.param(at, marks=() if at in quick else pytest.mark.slow) for at in range(len(queries))]
