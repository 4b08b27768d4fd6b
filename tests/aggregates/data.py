"""Random input, and the one-shot SQL for each kind of window."""

import os
import random
from datetime import datetime, timedelta
from decimal import Decimal

import pyarrow as pa

SEEDS = range(int(os.environ.get("DSTREAM_SEEDS", 1)))
THOROUGH = len(SEEDS) > 1
"""Set the variable for a longer search, which also tries every combination."""

ZERO = datetime(2024, 5, 1)

SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "t": pa.timestamp("us"),
        "k": pa.string(),
        "v": pa.int64(),
        "x": pa.float64(),
        "d": pa.decimal128(8, 2),
        "s": pa.string(),
    }
)

# One aggregate of each way of being answered. `{order}` is the order that dstream gives rows of its own accord.
MERGED = ["count(*) AS n", "sum(v) AS total", "min(s) AS least", "avg(x) AS mean", "last(id{order}) AS latest"]
DISTINCT = ["count(DISTINCT v) AS kinds", "sum(DISTINCT d) FILTER (WHERE v > 0) AS sum_of_kinds"]
KEPT = ["median(v) AS middle", "list(id{order}) AS ids", "list(DISTINCT s ORDER BY s) AS words"]
MIXES = {"merged": MERGED, "distinct": MERGED[:1] + DISTINCT, "all": MERGED + DISTINCT + KEPT}


def events(seed, rows=120, keys=("a", "b", "c", None), step_s=2, disorder_s=15):
    """Rows at whole seconds, so that they tie and fall on the edges of windows. They are up to `disorder_s` behind."""
    rng, clock, made = random.Random(seed), 0, []

    def sometimes(value):
        return None if rng.random() < 0.15 else value

    for number in range(rows):
        clock += rng.randint(0, step_s) + (30 * step_s if rng.random() < 0.02 else 0)
        behind = rng.randint(0, disorder_s) if rng.random() < 0.5 else 0
        made.append(
            {
                "id": number,
                "t": at(clock - behind),
                "k": rng.choice(keys),
                "v": sometimes(rng.randint(-5, 9)),
                "x": sometimes(rng.uniform(0.5, 3)),
                "d": sometimes(Decimal(rng.randint(-9, 9)) / 4),
                "s": sometimes(rng.choice(["tea", "Tea", "jam", "", "é"])),
            }
        )
    return pa.Table.from_pylist(made, SCHEMA)


def at(seconds):
    return ZERO + timedelta(seconds=seconds)


def timed(*seconds, k="a"):
    """A frame of one key's rows at these times, each with its time as its id."""
    return pa.table({"id": seconds, "t": list(map(at, seconds)), "k": [k] * len(seconds)}).cast(
        pa.schema(list(SCHEMA)[:3])
    )


def ours(aggregates):
    return [text.replace("{order}", "") for text in aggregates]


def theirs(aggregates, order="t, id"):
    return ", ".join(aggregates).replace("{order}", f" ORDER BY {order}")


def sliding_sql(size_s, every_s, table="t", time="t"):
    """The rows, once for each of their windows."""
    back = f"unnest(range({size_s // every_s + 1}))"
    start = f"SELECT *, (floor(epoch({time}) / {every_s}) - {back})::bigint * {every_s} AS _start FROM {table}"
    bounds = f"epoch_ms(_start * 1000) AS window_start, epoch_ms((_start + {size_s}) * 1000) AS window_end"
    return f"(SELECT *, {bounds} FROM ({start}) WHERE epoch({time}) < _start + {size_s})"


def session_sql(gap_s, table="t", key="k"):
    gap, each = f"INTERVAL {gap_s} SECOND", f"PARTITION BY {key}"
    begins = f"SELECT *, coalesce(t - lag(t) OVER ({each} ORDER BY t) >= {gap}, true)::int AS _begins FROM {table}"
    numbered = f"SELECT *, sum(_begins) OVER ({each} ORDER BY t) AS _session FROM ({begins})"
    bounds = f"min(t) OVER ({each}, _session) AS window_start, max(t) OVER ({each}, _session) + {gap} AS window_end"
    return f"(SELECT *, {bounds} FROM ({numbered}))"


def counted_sql(rows, order):
    starts = f"SELECT *, (row_number() OVER (PARTITION BY k ORDER BY {order}) - 1) // {rows} * {rows} AS window_start"
    return (
        f"(SELECT *, window_start + count(*) OVER (PARTITION BY k, window_start) AS window_end FROM ({starts} FROM t))"
    )
