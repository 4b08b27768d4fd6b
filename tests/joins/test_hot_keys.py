"""A key with many rows on both sides: a join holds no more of its pairs than it gives."""

import collections
import random
import tracemalloc

import duckdb
import numpy as np
import pyarrow as pa
import pytest

from dstream import Checkpoint
from dstream.operators.join import condition
from tests.joins.scripts import context

NEAR = " AND r.t BETWEEN l.t - INTERVAL {0} SECOND AND l.t + INTERVAL {0} SECOND"
ROWS = 1500


def table(keys, values, seconds):
    return pa.table({"id": range(len(keys)), "k": keys, "v": values, "t": pa.array(seconds, pa.timestamp("s"))})


def joined(ssc, text, lefts, rights, kind):
    left = ssc.tableStream(lefts).withWatermark("t", "1h")
    if kind == "stream":
        right = ssc.tableStream(rights).withWatermark("t", "1h")
    else:
        right = pa.concat_tables(rights) if kind == "table" else ssc.table(lambda: pa.concat_tables(rights), "1h")
    return ssc.sql(text, l=left, r=right).toMemory()


def assert_as_one_shot(view, text, lefts, rights):
    with duckdb.connect() as database:
        database.register("l", pa.concat_tables(lefts))
        database.register("r", pa.concat_tables(rights))
        wanted = collections.Counter(database.sql(text).fetchall())
    assert collections.Counter(tuple(row.values()) for row in view.toArrow().to_pylist()) == wanted


@pytest.mark.parametrize(
    ("kind", "join"),
    [
        *(
            (kind, f"{how} JOIN r ON l.k = r.k AND l.v > r.v")
            for kind in ("table", "lookup")
            for how in ("SEMI", "ANTI")
        ),
        *(("stream", f"{how} JOIN r ON l.k = r.k AND l.v > r.v{NEAR.format(9000)}") for how in ("SEMI", "ANTI")),
        ("stream", "SEMI JOIN r ON l.k = r.k AND l.v > r.v"),
        ("stream", f"WHERE NOT EXISTS (FROM r WHERE l.k = r.k AND l.v <> r.v{NEAR.format(600)})"),
        *(("stream", f"{how} JOIN r ON l.k = r.k AND l.v + r.v = 9{NEAR.format(9000)}") for how in ("INNER", "FULL")),
        ("table", "LEFT JOIN r ON l.k = r.k AND l.v + r.v = 9"),
    ],
)
@pytest.mark.slow
def test_memory_does_not_follow_the_pairs(tmp_path, monkeypatch, kind, join):
    """The pairs' row numbers alone would take 36 MB. One other key keeps the rows from all having the same partners."""
    monkeypatch.setattr(condition, "_PAIRS_PER_QUERY", 1 << 16)
    rows, text = [table(np.arange(ROWS) == 0, np.arange(ROWS), np.arange(ROWS))], f"SELECT l.id FROM l {join}"
    with context(tmp_path, partitions=1) as ssc:
        view = joined(ssc, text, rows, rows, kind)
        tracemalloc.start()
        try:
            ssc.processAllAvailable(finish=True)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 12 << 20
    assert_as_one_shot(view, text, rows, rows)


def test_long_values_are_tested_a_few_at_a_time(tmp_path, monkeypatch):
    sizes, query = [], condition.query

    def measured(sql, **tables):
        sizes.append(sum(given.nbytes for given in tables.values()))
        return query(sql, **tables)

    monkeypatch.setattr(condition, "query", measured)
    rows = [table(np.arange(200) == 0, [f"{n:1000}" for n in range(200)], np.zeros(200, int))]
    text = "SELECT l.id, r.id AS other FROM l JOIN r ON l.k = r.k AND contains(l.v, r.v)"
    with context(tmp_path, partitions=1) as ssc:
        view = joined(ssc, text, rows, rows, "table")
        ssc.processAllAvailable()
    assert max(sizes) < 40 << 20
    assert_as_one_shot(view, text, rows, rows)


@pytest.mark.parametrize("seed", range(6))
def test_rows_that_stop_at_their_first_partner_give_the_same_rows_and_counts(tmp_path, monkeypatch, seed):
    dice, how = random.Random(seed), ("SEMI", "ANTI")[seed % 2]
    monkeypatch.setattr(condition, "_PAIRS_PER_QUERY", dice.choice([7, 30]))
    lefts, rights = (
        [
            table(dice.choices([0, 0, 0, 1], k=15), dice.choices(range(20), k=15), dice.sample(range(60), 15))
            for _ in "ab"
        ]
        for _ in "lr"
    )
    on = f"l.k = r.k AND l.v > r.v + 8{NEAR.format(dice.choice([10, 100]))}"
    unmatched = []
    for text in (f"SELECT l.id FROM l {kind} JOIN r ON {on}" for kind in (how, "INNER")):
        with context(tmp_path / str(len(unmatched))) as ssc:
            view = joined(ssc, text, lefts, rights, "stream")
            ssc.processAllAvailable(finish=True)
        assert_as_one_shot(view, text, lefts, rights)
        unmatched.append(Checkpoint(tmp_path / str(len(unmatched))).batches()["unmatched"].sum())
    assert unmatched[0] == unmatched[1] > 0
