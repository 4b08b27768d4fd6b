"""Branches of a stream that are united again, however often, cost no more than the steps that they add."""

import collections
import random

import pyarrow as pa
import pytest

from dstream.planner.lower import lower
from tests.engine.support import context

LEVELS = 12


def split_and_unite(rows, levels):
    for divisor in range(2, 2 + levels):
        rows = rows.where(f"k % {divisor} = 0").union(rows.where(f"k % {divisor} <> 0"))
    return rows


def split_and_unite_in_sql(first, levels):
    parts = (
        f"t{n + 1} AS (FROM t{n} WHERE v % {n + 2} = 0 UNION ALL FROM t{n} WHERE v % {n + 2} <> 0)" for n in levels
    )
    return f"WITH t0 AS ({first}), {', '.join(parts)}"


def most_tasks(ssc):
    return max(
        int(line.partition("(")[2].split()[0]) for line in ssc.explain().splitlines() if line.startswith("  stage")
    )


@pytest.mark.parametrize("partitions", [1, 3])
def test_a_table_stream_keeps_its_partitions(tmp_path, partitions):
    with context(tmp_path / "ckpt", partitions=partitions) as ssc:
        rows = split_and_unite(ssc.tableStream([pa.table({"k": range(100)})]), LEVELS)
        rows.toFiles(tmp_path / "out")
        view = rows.toMemory()
        assert most_tasks(ssc) == partitions
        ssc.step()
        assert sorted(view.toArrow()["k"].to_pylist()) == list(range(100))
    assert len(list((tmp_path / "out").glob("*.parquet"))) <= partitions


def test_no_walk_of_the_plan_follows_every_path(tmp_path):
    """There are 2**40 of them."""
    with context(tmp_path) as ssc:
        rows = ssc.tableStream([pa.table({"k": range(100), "t": pa.array(range(100), pa.timestamp("s"))})])
        rows = split_and_unite(split_and_unite(rows, 20).withWatermark("t", "1s"), 20)
        view = rows.groupBy().agg("count(*) AS n").toMemory()
        assert most_tasks(ssc) == 2 and rows._repr_html_()
        ssc.step()
        assert view.toArrow().to_pylist() == [{"n": 100}]


def test_branches_with_other_input_between_them_stay_bounded(tmp_path):
    with context(tmp_path, partitions=1) as ssc:
        rows, other = ssc.tableStream([pa.table({"k": range(100)})]), ssc.tableStream([pa.table({"k": [100]})])
        for divisor in range(2, 2 + LEVELS):
            rows = rows.where(f"k % {divisor} = 0").union(other).union(rows.where(f"k % {divisor} <> 0"))
        view = rows.toMemory()
        assert most_tasks(ssc) <= 8
        ssc.step()
        assert sorted(view.toArrow()["k"].to_pylist()) == [*range(100), *[100] * LEVELS]


def test_a_query_keeps_its_partitions(tmp_path):
    with context(tmp_path, partitions=2) as ssc:
        text = f"{split_and_unite_in_sql('FROM s', range(LEVELS))} FROM t{LEVELS}"
        view = ssc.sql(text, s=ssc.tableStream([pa.table({"v": range(100)})])).toMemory()
        assert most_tasks(ssc) == 2
        ssc.step()
        assert sorted(view.toArrow()["v"].to_pylist()) == list(range(100))


@pytest.mark.parametrize("levels", [1, LEVELS])
def test_updating_rows_may_move_between_the_branches(tmp_path, levels):
    dice, counts = random.Random(levels), collections.Counter()
    batches = [dice.choices(range(12), k=20) for _ in range(3)]
    with context(tmp_path, partitions=2) as ssc:
        text = split_and_unite_in_sql("SELECT k, count(*) AS v FROM s GROUP BY k", range(levels))
        rows = ssc.sql(f"{text} FROM t{levels}", s=ssc.tableStream([pa.table({"k": keys}) for keys in batches]))
        view = rows.toMemory()
        assert most_tasks(ssc) == 2 and len(lower(rows._plan).schema) < 200
        for keys in batches:
            ssc.step()
            counts.update(keys)
            assert sorted((row["k"], row["v"]) for row in view.toArrow().to_pylist()) == sorted(counts.items())


@pytest.mark.parametrize("by_context", [False, True])
def test_a_dstream_keeps_the_order_of_pyspark_in_few_partitions(tmp_path, by_context):
    seen, wanted = [], list(range(100))
    with context(tmp_path) as ssc:
        rows = ssc.queueStream([ssc.sparkContext.parallelize(wanted, 2)])
        for divisor in range(2, 2 + LEVELS):
            sides = rows.filter(lambda n, d=divisor: n % d == 0), rows.filter(lambda n, d=divisor: n % d)
            rows = ssc.union(*sides) if by_context else sides[0].union(sides[1])
            wanted.sort(key=lambda n, d=divisor: n % d != 0)
        rows.foreachRDD(lambda rdd: seen.extend(rdd.glom().collect()))
        assert most_tasks(ssc) <= 8
        ssc.step()
    assert len(seen) <= 8 and [n for part in seen for n in part] == wanted


def test_a_plain_split_of_a_dstream_and_any_union_of_rdds_keep_every_partition(tmp_path):
    seen = []
    with context(tmp_path) as ssc:
        rdd = ssc.sparkContext.parallelize([1, 2, 3, 4], 2)
        rows = ssc.queueStream([rdd])
        rows.filter(lambda n: n % 2).union(rows.filter(lambda n: n % 2 == 0)).glom().foreachRDD(
            lambda parts: seen.extend(parts.collect())
        )
        ssc.step()
        for _ in range(4):
            rdd = rdd.union(rdd)
        assert (seen, rdd.getNumPartitions()) == ([[1], [3], [2], [4]], 32)
