"""A retraction cancels its row, whatever a function would say of that row now."""

import itertools
import sqlite3

import pyarrow as pa
import pytest

from dstream import Checkpoint
from dstream.testing import setRunOptions
from tests import oracle
from tests.changes import harness
from tests.errors import raises
from tests.udfs.functions import register

RANDOM = [
    "SELECT noise(w) AS n, sum(noise(v)) AS s FROM a JOIN b ON noise(a.k) = noise(b.k) WHERE coin(x) GROUP BY 1",
    "SELECT v, w, noise() AS n FROM a FULL JOIN b ON a.k = b.k AND coin(v, w)",
    "SELECT k, noise(max(v)) AS n FROM a GROUP BY k HAVING coin(count(*))",
    "SELECT id, sum(noise(v)) OVER (PARTITION BY noise(k) ORDER BY noise(x)) AS s FROM a",
    "SELECT id, (SELECT count(*) FROM b WHERE coin(v, w)) FROM a WHERE noise(v) NOT IN (SELECT v + 2 FROM c)",
    "SELECT id FROM a ORDER BY noise(v) LIMIT 2",
    "SELECT u, count(*) AS n FROM (SELECT unnest(upto(noise(v))) AS u FROM a) GROUP BY u",
    "SELECT v FROM a ANTI JOIN many ON a.k = many.k AND coin(v, m)",
    "SELECT DISTINCT u FROM (SELECT uuid()::varchar || now() AS u FROM a) JOIN b ON true",
    lambda a, **_: a.groupBy("noise(k) AS k").agg("noise(median(noise(v))) AS m").top(2, by="noise(m)"),
    lambda a, **_: (
        a.mapPandas(lambda frame: frame.sample(frac=2, replace=True), "v bigint").groupBy("v").agg("count(*)")
    ),
]


def emptied():
    """A batch that inserts every row, two of random changes, and one that deletes every row."""
    made = harness.logs(1, 2)
    for name, log in made.items():
        columns = harness.COLUMNS[name].items()
        rows = [{"id": id, **{column: values[id % len(values)] for column, (values, _) in columns}} for id in range(6)]
        log.insert(0, pa.Table.from_pylist(rows, log[0].schema))
        log.append(pa.Table.from_pylist([{"id": id, "gone": True} for id in range(6)], log[0].schema))
    return made


@pytest.mark.parametrize("query", oracle.slow_after(1, RANDOM))
def test_nothing_is_left_once_every_row_is_deleted(query, tmp_path):
    sizes = []
    for start, partitions in enumerate([2, 1, 3, None]):
        with oracle.context(tmp_path, master="local[1]", partitions=partitions) as ssc:
            tables = {**harness.streams(register(ssc, seed=start), emptied()), **harness.STATIC}
            view = (query(**tables) if callable(query) else ssc.sql(query, **tables)).toMemory()
            ssc.step()
            sizes.append(view.toArrow().num_rows)
    assert any(sizes)
    assert not sizes[-1]
    saved = Checkpoint(tmp_path)
    names = [name for name in saved.steps()["name"] if name.startswith("results")]
    assert names
    assert all(saved.state(name).empty for name in names)


def log(*batches):
    schema = pa.schema({"id": pa.int64(), "v": pa.int64(), "gone": pa.bool_()})
    return [pa.Table.from_pylist([{"id": id, "v": v, "gone": v is None} for id, v in rows], schema) for rows in batches]


def changing(ssc, *batches):
    return ssc.tableStream(log(*batches)).named("log").upsertBy("id", deleteWhen="gone")


def test_a_function_is_called_once_for_each_version_of_a_row():
    seen = []
    with oracle.context() as ssc:
        ssc.registerFunction("ticket", lambda v: seen.append(v) or len(seen), "bigint")
        rows = changing(ssc, [(1, 10)], [(1, 10), (2, 20)], [(1, 11)], [(2, None)])
        view = rows.select("id", "ticket(v) AS t").changes().select("id", "t", "_deleted").toMemory()
        ssc.processAllAvailable()
    assert seen == [10, 20, 11]
    assert view.toPandas().values.tolist() == [[1, 1, False], [2, 2, False], [1, 3, False], [2, 2, True]]


def test_the_results_of_a_failed_attempt_are_not_kept():
    tickets, failed = itertools.count(1), []

    def fail_once(frame, batch):
        if not failed:
            failed.append(batch)
            raise ValueError("first attempt")

    with oracle.context(conf={"dstream.retries": 1}) as ssc:
        ssc.registerFunction("ticket", lambda v: next(tickets), "bigint")
        counts = changing(ssc, [(1, 10)], [(1, None)]).groupBy("ticket(v) AS t").agg("count(*) AS n").changes()
        counts.foreachBatch(fail_once)
        view = counts.select("t", "_deleted").toMemory()
        ssc.processAllAvailable()
    assert failed == [0]
    assert view.toPandas().values.tolist() == [[2, False], [2, True]]


def test_an_edited_function_is_applied_to_every_current_row(tmp_path):
    def run(fn, *batches):
        with oracle.context(tmp_path / "ckpt") as ssc:
            ssc.registerFunction("f", fn, "bigint")
            totals = changing(ssc, *batches).groupBy().agg("sum(f(v)) AS total")
            totals.toDatabase(str(tmp_path / "out.db"), "totals")
            ssc.processAllAvailable()
        db = sqlite3.connect(tmp_path / "out.db")
        [(total,)] = db.execute("SELECT total FROM totals")
        db.close()
        return total

    first = [(1, 1), (2, 2)]
    assert run(lambda v: v * 10, first) == 30
    assert run(lambda v: v * 100, first, [(3, 3)]) == 600


def test_a_reset_reaches_a_named_step_after_the_function(tmp_path):
    def run(*resets):
        with oracle.context(tmp_path) as ssc:
            setRunOptions(ssc, reset=resets)
            rows = changing(register(ssc), [(1, 1)], [(2, 2)]).named("rows")
            view = rows.groupBy().agg("sum(twice(v)) AS total").named("total").toMemory()
            ssc.step()
        return view.toArrow()["total"].to_pylist()

    assert run() == [2]
    assert run("rows") == [4]


def test_a_varying_condition_is_tested_once_as_a_column():
    with oracle.context() as ssc:
        rows = changing(ssc, [(1, 1), (2, 2)], [(2, None)])
        with raises("UPDATING_INPUT_UNSUPPORTED", r"withColumn\(\)"):
            rows.where("random() < 2")
        view = rows.withColumn("r", "random()").where("r < 2").select("id").toMemory()
        ssc.processAllAvailable()
    assert view.toArrow()["id"].to_pylist() == [1]


def test_a_name_is_for_the_aggregate_before_the_function(tmp_path):
    with oracle.context(tmp_path) as ssc:
        register(ssc).tableStream(log([(1, 5)])).groupBy("id").agg("twice(sum(v)) AS s").named("sums").toMemory()
        ssc.step()
        assert "the result of every current row, without bound" in ssc.explain()
    assert Checkpoint(tmp_path).state("sums").values.tolist() == [[1, 5]]
    assert Checkpoint(tmp_path).state("results").values.tolist() == [[1, 10]]


@pytest.mark.parametrize(
    ("method", "fn", "calls"),
    [
        ("mapPandas", lambda frame: frame[frame["v"] > 0][["v"]], 1),
        ("mapArrow", lambda table: table.drop_columns(["gone"]), 1),
        ("mapArrow", lambda table: pa.table({"v": [7] * len(table)}), 4),
    ],
)
def test_a_map_is_called_for_each_row_only_if_its_result_does_not_show_the_rows(method, fn, calls):
    seen = []
    with oracle.context(partitions=1) as ssc:
        rows = changing(ssc, [(1, 0), (2, 1), (3, 1)])
        getattr(rows, method)(lambda given: seen.append(given) or fn(given), "v bigint").toMemory()
        ssc.step()
    assert len(seen) == calls


@pytest.mark.parametrize(
    ("fn", "cause"), [(lambda f: f.assign(id=9), "was not given"), (lambda f: f.loc[[0, 0]], "comes twice")]
)
def test_a_preserved_key_is_checked(fn, cause):
    with oracle.context() as ssc:
        rows = changing(ssc, [(1, 0)])
        with raises("MISSING_UPSERT_KEY", "lacks .id bigint"):
            rows.mapPandas(fn, "v bigint", preservesKey=True)
        rows.mapPandas(fn, "id bigint", preservesKey=True).toMemory()
        with raises("BATCH_FAILED", cause, cause="USER_CODE_FAILED"):
            ssc.step()
