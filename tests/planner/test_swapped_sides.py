"""State that is kept by side is never given to the other side after an edit."""

from datetime import datetime, timedelta

import pyarrow as pa
import pytest

from dstream import StreamingContext
from tests.errors import raises

VALUES = {"a": [1, 10], "b": [100, 1000], "c": [5, 50]}


def run(checkpoint, batches, build):
    def source(name):
        times = [datetime(2024, 5, 1) + timedelta(seconds=at) for at in range(batches)]
        tables = [pa.table({"k": ["p"], "v": [v], "t": [t]}) for v, t in zip(VALUES[name], times, strict=False)]
        return ssc.tableStream(tables).named(name).withWatermark("t", "1m")

    with StreamingContext(checkpoint=checkpoint) as ssc:
        view = build(ssc, *map(source, VALUES)).toMemory()
        ssc.processAllAvailable()
        return view.toArrow().to_pylist()


JOINS = {
    "unbounded": lambda ssc, left, right: left.join(right, on="k", within="forever"),
    "interval": lambda ssc, left, right: left.join(right, on="k", within="1m"),
    "as of": lambda ssc, left, right: left.asofJoin(right, on="k", within="1m"),
    "sql": lambda ssc, left, right: ssc.sql("SELECT x.v, y.v AS w FROM x JOIN y USING (k)", x=left, y=right),
}
SIDES = {
    "two sources": lambda a, b: (a, b),
    "one source": lambda a, b: (a.where("v < 5"), a.where("v > 0")),
}


@pytest.mark.parametrize("sides", SIDES.values(), ids=SIDES)
@pytest.mark.parametrize("join", JOINS.values(), ids=JOINS)
@pytest.mark.slow
def test_a_join_with_its_sides_swapped_is_refused(join, sides, tmp_path):
    run(tmp_path, 1, lambda ssc, a, b, c: join(ssc, *sides(a, b)))
    with raises("INCOMPATIBLE_STATE", "another order"):
        run(tmp_path, 2, lambda ssc, a, b, c: join(ssc, *reversed(sides(a, b))))
    straight = run(tmp_path / "unbroken", 2, lambda ssc, a, b, c: join(ssc, *sides(a, b)))
    assert sorted(map(str, run(tmp_path, 2, lambda ssc, a, b, c: join(ssc, *sides(a, b))))) == sorted(
        map(str, straight)
    )


def test_a_swap_is_noticed_together_with_an_edit(tmp_path):
    run(tmp_path, 1, lambda ssc, a, b, c: JOINS["sql"](ssc, a, b))
    with raises("INCOMPATIBLE_STATE", "another order"):
        run(tmp_path, 2, lambda ssc, a, b, c: JOINS["sql"](ssc, b.where("v > 0"), a.dropDuplicates("v")))


def test_filters_may_change_places_between_the_sides(tmp_path):
    run(tmp_path, 1, lambda ssc, a, b, c: JOINS["sql"](ssc, a.where("v > 0"), b.where("v > -1")))
    rows = run(tmp_path, 2, lambda ssc, a, b, c: JOINS["sql"](ssc, a.where("v > -1"), b.where("v > 0")))
    assert sorted((row["v"], row["w"]) for row in rows) == [(1, 100), (1, 1000), (10, 100), (10, 1000)]


@pytest.mark.parametrize("order", ["bac", "bca", "acb"])
def test_a_view_of_a_reordered_union_holds_the_current_rows(order, tmp_path):
    def united(order):
        def build(ssc, *streams):
            grouped = dict(zip(VALUES, (each.groupBy("k") for each in streams), strict=True))
            x, y, z = (grouped[name].agg("sum(v) AS n").named(f"sum-{name}") for name in order)
            return x.union(y).union(z)

        return build

    run(tmp_path, 1, united("abc"))
    assert sorted(row["n"] for row in run(tmp_path, 2, united(order))) == sorted(map(sum, VALUES.values()))


def test_an_aggregate_of_a_reordered_union_is_backfilled(tmp_path):
    def least(*streams):
        x, y = (stream.groupBy("k").agg("sum(v) AS n") for stream in streams)
        return x.union(y).groupBy("k").agg("min(n) AS least", "max(n) AS most")

    run(tmp_path, 1, lambda ssc, a, b, c: least(a, b))
    assert run(tmp_path, 2, lambda ssc, a, b, c: least(b, a)) == [{"k": "p", "least": 11, "most": 1100}]
