"""Parquet is cut by what it decodes to, within a row group if need be."""

import random

import pyarrow as pa
import pytest

from tests.files.test_growing import parquet

ROWS, LONG = 3000, "x" * 1000
COLUMNS = {
    "repeated": ([LONG] * ROWS, {}),
    "long only at the end": (["a"] * (ROWS - 300) + [LONG * 10] * 300, {}),
    "in lists": ([[LONG, None, "a"]] * ROWS, {}),
    "in structs": ([{"n": 1, "s": LONG}] * ROWS, {}),
    "compressed": ([LONG] * ROWS, {"use_dictionary": False, "compression": "zstd"}),
    "by prefix": ([LONG] * ROWS, {"use_dictionary": False, "column_encoding": {"s": "DELTA_BYTE_ARRAY"}}),
    "equal numbers": ([[0] * 125] * ROWS, {}),
}
SMALL = {"task_size": 10_000, "first_batch_size": 400_000, "max_batch_size": 400_000}


@pytest.mark.parametrize("kind", COLUMNS)
@pytest.mark.slow
def test_no_batch_decodes_to_much_more_than_its_limit(bench, kind):
    values, options = COLUMNS[kind]
    table, batches = pa.table({"n": range(ROWS), "s": values}), []
    bench.write("a", data := parquet(table, **options))
    assert len(data) < 100_000 < 3_000_000 < table.nbytes
    for _ in range(30):  # Each batch in a run of its own.
        stream = bench.context(**SMALL).fileStream(bench.folder, "parquet")
        stream.mapArrow(lambda part: batches.append(part) or part, stream.schema).where("false").toMemory()
        if not bench.ssc.step():
            break
    assert max(part.nbytes for part in batches) < 500_000
    assert pa.concat_tables(batches).sort_by("n").to_pylist() == table.to_pylist()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.slow
def test_rows_and_rejections_do_not_depend_on_where_groups_are_split(bench, seed):
    rng = random.Random(seed)
    numbers = [n + 0.5 * (rng.random() < 0.01) for n in range(1500)]
    table = pa.table({"n": numbers, "s": [rng.choice(["a", LONG, None]) for _ in numbers]})
    bench.write("a", parquet(table, row_group_size=rng.randrange(50, 2000)))
    settings = {"task_size": rng.randrange(500, 5000), "first_batch_size": rng.randrange(10_000, 200_000)}
    assert bench.read("parquet", "n int, s varchar", settings=settings) == [
        tuple(row.values()) for row in table.to_pylist() if row["n"] % 1 == 0
    ]
    rows = [int(origin.rpartition(" ")[2]) for origin in bench.rejected()["origin"]]
    assert sorted(rows) == [at for at, n in enumerate(numbers, 1) if n % 1]


def test_rows_of_a_split_group_are_counted_when_no_column_is_read(bench):
    bench.write("a", parquet(pa.table({"s": [LONG] * ROWS})))
    assert bench.read("parquet", settings=SMALL, then=lambda s: s.groupBy().agg("count(*)")) == [(ROWS,)]
