"""`deltaStream(changes=True)` against the table itself, under random writes."""

import random
from collections import Counter

import pyarrow as pa
import pytest

from tests.delta.tables import FEED, Table, numbers, same
from tests.errors import raises
from tests.stores.places import bag

slow = pytest.mark.slow
TOTALS = "SELECT p, count(*) AS c, max(n) AS top FROM t GROUP BY p"


def write_at_random(table, rng):
    delta, n = table.delta, rng.randrange(8)
    rows = {"n": rng.choices(range(8), k=5), "p": rng.choices(["a", "b", None], k=5)}
    rows["p"] = pa.array(rows["p"], pa.string())
    merge = lambda: delta.merge(pa.table({"n": [n], "p": ["a"]}), "s.n = t.n", "s", "t")  # noqa: E731
    rng.choice(
        [
            lambda: table.append(**rows),
            lambda: table.append(**rows),
            lambda: table.append({"mode": "overwrite"}, **rows),
            lambda: delta.delete(f"n = {n}"),
            lambda: delta.delete("p = 'b'"),
            lambda: delta.update({"n": "n + 1"}, predicate=f"n < {n}"),
            lambda: merge().when_matched_update_all().when_not_matched_insert_all().execute(),
            lambda: merge().when_matched_delete().execute(),
            lambda: delta.optimize.compact(),
            lambda: delta.version() and delta.restore(rng.randrange(delta.version())),
            lambda: delta.alter.set_table_properties(FEED),
        ]
    )()


@slow
@pytest.mark.parametrize("seed", range(4))
def test_the_stream_equals_the_table_and_a_step_added_later_is_backfilled(table, seed):
    rng = random.Random(seed)
    options = {"partition_by": "p" if seed % 2 else None, "configuration": FEED if seed < 2 else None}
    table.append(options, n=[1, 1, 2], p=["a", "a", "b"])
    for run in range(4):
        with table.context(rng.choice([None, 900]), partitions=rng.randint(1, 3)) as ssc:
            rows = ssc.deltaStream(table.path, changes=True)
            view, totals = rows.toMemory(), ssc.sql(TOTALS, t=rows).toMemory() if run else None
            for _ in range(2):
                for _ in range(rng.randint(1, 4)):
                    write_at_random(table, rng)
                ssc.processAllAvailable()
                assert same(view, table.rows())
                assert not totals or same(totals, table.rows(TOTALS))


@pytest.mark.parametrize("properties", [None, FEED])
def test_a_row_that_came_and_went_within_a_batch_is_never_seen(table, properties):
    table.append({"configuration": properties}, text=["1", "2"])
    with table.context() as ssc:
        rows = ssc.deltaStream(table.path, changes=True).select("text::int AS n")
        log = rows.changes().select("n", "_deleted").toMemory()
        ssc.processAllAvailable()
        table.append(text=["bad"])
        table.delta.update({"text": "'3'"}, predicate="text <> '1'")
        ssc.processAllAvailable()
        assert same(log, [(1, False), (2, False), (2, True), (3, False), (3, False)])


@slow
@pytest.mark.parametrize("properties", [None, FEED])
def test_a_split_commit_never_shows_two_versions_of_a_row(table, properties):
    table.append({"configuration": properties}, n=range(300), v=[0] * 300)
    table.follow(changes=True)
    table.delta.update({"v": "1"})
    sizes = []
    while not sizes or sizes[-1] < 300:
        with table.job(batch_bytes=2000, changes=True) as (ssc, view):
            assert ssc.step()
            seen = view.toArrow().to_pylist()
        assert max(Counter(numbers(seen)).values(), default=1) == 1
        sizes.append(len(seen))
    assert len(sizes) > 2
    assert bag(seen) == bag(table.rows())


def test_a_starting_version_is_that_of_the_snapshot(table):
    table.append(n=[1, 2]), table.append(n=[3])
    table.delta.delete("n = 1")
    with table.job(batch_bytes=100_000, changes=True, startingVersion=1) as (ssc, view):
        ssc.processAllAvailable()
        assert same(view, [(2,), (3,)])


@slow
def test_after_a_new_column_a_reset_corrects_the_next_table(table, reset):
    out = Table(table.folder / "out", table.folder)

    def run():
        with table.context() as ssc:
            ssc.deltaStream(table.path, changes=True).named("in").groupBy("n").agg("count(*) AS c").toDelta(out.path)
            ssc.processAllAvailable()

    table.append(n=[1, 2])
    run()
    table.append({"schema_mode": "merge"}, n=[2], m=[0])
    table.delta.delete("n = 1")
    with raises("INCOMPATIBLE_STATE", "(?s)gained the column m.*--reset in"):
        run()
    reset("in")
    run()
    assert out.rows() == [{"n": 2, "c": 2}]


@slow
def test_the_copy_of_the_table_cannot_be_reset_without_its_source(table, reset):
    table.append(n=[1])
    table.follow(changes=True)
    table.append(n=[2])
    reset("rows-from-t")
    with raises("INCOMPATIBLE_STATE", "--reset from-t"):
        table.follow(changes=True)
    reset("from-t")
    assert numbers(table.follow(changes=True)) == [1, 2]
