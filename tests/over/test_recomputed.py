"""Any other OVER is an updating result, which equals DuckDB's after every batch."""

import sqlite3
from collections import Counter

import pyarrow as pa
import pytest

from dstream import Checkpoint
from tests import oracle
from tests.changes.harness import check_sql
from tests.over.running import each_batch, events

LATEST = "(SELECT DISTINCT ON (id % 12) id % 12 AS id, k, g, v, x, tags FROM a ORDER BY a.id % 12, a.id DESC)"
QUERIES = [
    f"SELECT id, rank() OVER (PARTITION BY k ORDER BY v DESC) AS r, sum(x) OVER (PARTITION BY g) AS s FROM {LATEST}",
    "SELECT k, g, sum(v) AS s, sum(v) * 100 / sum(sum(v)) OVER (PARTITION BY k) AS share FROM a GROUP BY k, g",
    "SELECT id, ntile(3) OVER (ORDER BY v, id) AS n, percent_rank() OVER (ORDER BY x) AS p,"
    " cume_dist() OVER () AS c FROM a",
    "SELECT k, id FROM a QUALIFY rank() OVER (PARTITION BY k ORDER BY v DESC) <= 3",
    "FROM (SELECT id, dense_rank() OVER (ORDER BY x) AS r FROM a) WHERE r = 2",
    f"SELECT k, v FROM {LATEST} QUALIFY rank() OVER (PARTITION BY k ORDER BY v) <= 2",
    f"SELECT tags, row_number() OVER (PARTITION BY g ORDER BY tags) AS n FROM (SELECT g, tags FROM {LATEST})",
    "SELECT id, lag(v) OVER w AS a, sum(x) OVER (w ROWS 2 PRECEDING) AS b, list(id) OVER (w ROWS 1 PRECEDING) AS c"
    " FROM a WINDOW w AS (PARTITION BY k ORDER BY t DESC, id)",
    "SELECT id, sum(v) OVER (ORDER BY g GROUPS 1 PRECEDING EXCLUDE TIES) AS a,"
    " median(x) OVER (PARTITION BY v % 2) AS b,"
    " count(*) OVER (ORDER BY v RANGE BETWEEN 1 PRECEDING AND 2 FOLLOWING) AS c FROM a",
    f"SELECT r, count(*) n FROM (SELECT dense_rank() OVER (PARTITION BY g ORDER BY x) AS r FROM {LATEST}) GROUP BY r",
    "SELECT id, last_value(id) OVER (PARTITION BY k ORDER BY id"
    " ROWS BETWEEN 1 PRECEDING AND UNBOUNDED FOLLOWING) AS l,"
    " first_value(v ORDER BY id) OVER (PARTITION BY k) AS f, count(*) OVER (PARTITION BY x) AS n FROM a",
    """SELECT k, g, rank() OVER (PARTITION BY grouping(k) + grouping(g), CASE WHEN grouping(g) = 0 THEN k END
    ORDER BY sum(v) DESC) AS r, avg(sum(d)) OVER (PARTITION BY k) AS mean FROM a GROUP BY ROLLUP (k, g)""",
]


@pytest.mark.parametrize("text", oracle.slow_after(2, QUERIES))
def test_the_result_is_duckdbs_after_every_batch(text, tmp_path):
    def build(ssc, stream):
        return [ssc.sql(text, a=stream)]

    for seen in each_batch(build, events(len(text), 50), len(text), tmp_path, batches=5):
        wanted = oracle.sql(text, a=seen.accepted)
        assert seen.outputs[0].schema.types == wanted.schema.types
        oracle.assert_same(seen.outputs[0], wanted)


TIES = """SELECT id, row_number() OVER o AS n, lag(id) OVER o AS l, last_value(id) OVER o AS e,
    list(id) OVER (PARTITION BY k) AS ids, sum(x * id / 7) OVER (o ROWS 9 PRECEDING) AS s
    FROM a WINDOW o AS (PARTITION BY k ORDER BY g)"""


def test_a_retraction_is_exactly_a_row_that_was_emitted_and_ties_do_not_follow_arrival(tmp_path):
    table, results = events(5, 40), []
    for seed, rows in enumerate([table, table.sort_by([("id", "descending")])]):

        def build(ssc, stream):
            result = ssc.sql(TIES, a=stream)
            return [result, result.changes()]

        *_, seen = each_batch(build, rows, seed, tmp_path / str(seed), batches=4, restarts=0.6)
        standing, log = Counter(), seen.outputs[1].sort_by([("_batch", "ascending"), ("_deleted", "descending")])
        for row in log.to_pylist():
            is_deleted, _ = row.pop("_deleted"), row.pop("_batch")
            standing[repr(row)] += -1 if is_deleted else 1
            assert standing[repr(row)] >= 0
        assert +standing == Counter(map(repr, seen.outputs[0].to_pylist())) and len(standing) > len(table)
        results.append(seen.outputs[0])
    oracle.assert_same(*results)


def test_only_the_rows_that_differ_are_emitted_and_only_leaders_are_kept(tmp_path):
    batches = [pa.table({"k": ["a"] * 5 + ["b"], "v": [9, 8, 8, 2, 1, 5]}), pa.table({"k": ["a", "a"], "v": [3, 1]})]
    with oracle.context(tmp_path) as ssc:
        rows, call = ssc.tableStream(batches), "rank() OVER (PARTITION BY k ORDER BY v DESC)"
        log = rows.withColumn("r", call).changes().where("_batch = 1").select("v", "r", "_deleted").toMemory()
        ssc.sql(f"FROM a QUALIFY {call} <= 2", a=rows).named("leaders").toMemory()
        ssc.processAllAvailable()
        assert ssc.explain().count("rereads each partition") == 1
    assert sorted(map(tuple, log.toPandas().values)) == sorted(
        [(2, 4, True), (1, 5, True), (3, 4, False), (2, 5, False), (1, 6, False), (1, 6, False)]
    )
    assert sorted(Checkpoint(tmp_path).state("leaders")["v"]) == [5, 8, 8, 9]


def test_a_sink_upserts_by_the_inputs_key_or_by_the_row_number(tmp_path):
    texts = {
        "moved": f"SELECT id, count(*) OVER (PARTITION BY k) AS n FROM {LATEST}",
        "placed": "SELECT id, g, row_number() OVER (PARTITION BY g ORDER BY id) AS n FROM a WHERE g IS NOT NULL",
    }
    table = events(3, 40)
    with oracle.context(tmp_path / "ckpt", partitions=2) as ssc:
        rows = ssc.tableStream([table[:15], table[15:30], table[30:]])
        for name, text in texts.items():
            ssc.sql(text, a=rows).toDatabase(tmp_path / "out.db", name)
        ssc.processAllAvailable()
    database = sqlite3.connect(tmp_path / "out.db")
    for name, text in texts.items():
        wanted = [tuple(row.values()) for row in oracle.sql(text, a=table).to_pylist()]
        assert sorted(database.execute(f"SELECT * FROM {name}")) == sorted(wanted)
    database.close()


def test_it_is_backfilled_when_added_and_backfills_the_steps_after_it(tmp_path):
    table = events(4, 45)
    counts = "SELECT k, g, count(*) AS n FROM a GROUP BY k, g"
    ranks = "SELECT k, rank() OVER (PARTITION BY g ORDER BY n) AS r FROM counts"
    totals = "SELECT r, count(*) AS n FROM ranks GROUP BY r"
    for runs in (1, 2, 3):
        with oracle.context(tmp_path, partitions=runs) as ssc:
            streams, tables = {"a": ssc.tableStream([table[:15], table[15:30], table[30:]])}, {"a": table[: 15 * runs]}
            for name, text in [("counts", counts), ("ranks", ranks), ("totals", totals)][:runs]:
                streams[name], tables[name] = ssc.sql(text, **streams), oracle.sql(text, **tables)
            view = streams[name].toMemory()
            ssc.step()
            oracle.assert_same(view.toArrow(), tables[name])


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        "SELECT id, rank() OVER (PARTITION BY k ORDER BY v) AS r, sum(v) OVER (ORDER BY id) AS s FROM a",
        "SELECT k, w, row_number() OVER (PARTITION BY k ORDER BY w) AS n FROM a JOIN b USING (k)",
        "SELECT k, count(*) OVER (PARTITION BY k) AS n FROM (SELECT k FROM a UNION ALL SELECT k FROM e)",
        "SELECT k, n, w FROM (SELECT k, count(*) OVER (PARTITION BY n) AS n FROM e) LEFT JOIN b USING (k)",
    ],
)
def test_rows_that_are_deleted_or_repeated(text, tmp_path):
    for seed in range(2):
        check_sql(text, seed, tmp_path)


def test_zeros_that_differ_in_sign_are_told_apart(tmp_path):
    batches = [pa.table({"id": [1, 2], "x": [0.0, -0.0]}), pa.table({"id": [1], "x": [-0.0]})]
    with oracle.context(tmp_path) as ssc:
        rows = ssc.tableStream(batches).upsertBy("id").select("x").withColumn("n", "count(*) OVER ()")
        view = rows.select("x::varchar AS x", "n").toMemory()
        ssc.processAllAvailable()
    assert view.toPandas().values.tolist() == [["-0.0", 2]] * 2
