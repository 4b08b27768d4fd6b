"""Whole jobs as users write them, in which the rows pass through most kinds of step."""

import random
from datetime import timedelta

import pandas as pd
import pyarrow as pa
import pytest

from dstream import Checkpoint, session, tumbling
from tests.aggregates.data import SEEDS, events
from tests.errors import raises
from tests.oracle import assert_same, context, cut, run, sql

SESSIONS = """
    WITH joined AS (SELECT t.*, paid, g FROM t LEFT JOIN payments p
        ON t.id = p.id AND paid BETWEEN t AND t + INTERVAL 10 SECOND LEFT JOIN regions USING (k)),
    marked AS (SELECT *, coalesce(t - lag(t) OVER (PARTITION BY k ORDER BY t) >= INTERVAL 9 SECOND, true) AS begins
        FROM joined),
    numbered AS (SELECT *, sum(begins::int) OVER (PARTITION BY k ORDER BY t) AS number FROM marked)
    SELECT min(t) AS window_start, max(t) + INTERVAL 9 SECOND AS window_end, k, g, sum(v * 2) AS total, count(paid) AS n
    FROM numbered GROUP BY k, g, number"""


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("emit", [None, pytest.param("updates", marks=pytest.mark.slow)])
def test_files_to_files_with_a_restart_after_every_batch(seed, emit, tmp_path):
    rng, table = random.Random(seed), events(seed, rows=60).select(["id", "t", "k", "v"])
    paid = [{"id": row["id"], "paid": row["t"] + timedelta(seconds=rng.randint(0, 13))} for row in table.to_pylist()]
    payments = pa.Table.from_pylist(rng.choices(paid, k=40)).sort_by("paid")
    regions = pd.DataFrame({"k": pd.Categorical(["a", "b"]), "g": ["north/1", "south"]})
    pieces = zip([table[:20], *cut(table[20:], 2, rng)], [payments[:9], *cut(payments[9:], 2, rng)], strict=True)
    for folder in "csv", "json", "parquet":
        (tmp_path / folder).mkdir()
    for number, (rows, settled) in enumerate(pieces):
        frame = rows.to_pandas().astype({"v": "Int64"})
        frame[::2].to_csv(tmp_path / f"csv/{number}", index=False)
        frame.to_json(tmp_path / f"json/{number}", orient="records", lines=True, date_format="iso")
        settled.to_pandas().to_parquet(tmp_path / f"parquet/{number}")
        with context(tmp_path / "checkpoint", partitions=rng.randint(1, 3)) as ssc:
            some, every, later = (ssc.fileStream(tmp_path / name, name) for name in ("csv", "json", "parquet"))
            (
                some.union(every)
                .withWatermark("t", "20s")
                .dropDuplicates("id", within="1m")
                .join(later.withWatermark("paid", 0), on="id", how="left", within=(0, "10s"))
                .join(regions, on="k", how="left")
                .mapPandas(lambda frame: frame.assign(twice=frame["v"] * 2))
                .groupBy("k", "g", window=session("9s"))
                .agg("sum(twice) AS total", "count(paid) AS n", emit=emit)
                .top(2, by=["total", "window_start"], per="g")
                .changes()
                .toFiles(tmp_path / "out", "csv", partitionBy="g")
            )
            ssc.processAllAvailable(finish=number == 2)
    with context() as ssc:
        log = ssc.fileStream(tmp_path / "out", "csv").toMemory()
        ssc.step()
        last = "row_number() OVER (PARTITION BY g, rank ORDER BY _batch DESC) = 1 AND NOT _deleted"
        got = sql(f"SELECT window_start, window_end, k, g, total, n, rank FROM log QUALIFY {last}", log=log.toArrow())
    rank = "row_number() OVER (PARTITION BY g ORDER BY total DESC, window_start DESC, window_end, k) AS rank"
    wanted = sql(f"SELECT *, {rank} FROM ({SESSIONS}) QUALIFY rank <= 2", t=table, payments=payments, regions=regions)
    assert_same(got, wanted)
    assert Checkpoint(tmp_path / "checkpoint").rejected().empty


def test_a_result_with_no_alias_is_known_by_its_aggregate():
    with context() as ssc:
        rows = ssc.tableStream([pa.table({"k": [*"aabbc"], "v": [1, 2, 3, 4, 9]})]).select(["k", "v"])
        totals = rows.groupBy(["k"]).agg(["count(*)", "sum(v)"]).where("COUNT(*) > 1")
        view = totals.top(1, by="sum(v) DESC").select("k", "sum(v) / count(*) AS mean").toMemory()
        ssc.step()
        assert view.toArrow().to_pylist() == [{"k": "b", "mean": 3.5}]


def test_frames_may_be_in_different_time_zones():
    noon = pd.to_datetime(["2024-01-01 12:00"])
    with context() as ssc:
        frames = [pd.DataFrame({"t": noon.tz_localize(zone)}) for zone in ("Europe/Oslo", "UTC")]
        view = ssc.tableStream(frames).select("hour(t) AS h").toMemory()
        ssc.processAllAvailable()
        assert view.toArrow()["h"].to_pylist() == [11, 12]


@pytest.mark.parametrize(
    ("items", "key"),
    [
        (["k AS j"], "j"),
        (["* EXCLUDE (n)"], "k"),
        (["* EXCLUDE (K)", "upper(k) AS k"], None),
        (["* REPLACE (upper(k) AS K)"], None),
    ],
)
def test_a_key_is_followed_through_a_select_only_while_it_is_untouched(items, key):
    with context() as ssc:
        totals = ssc.tableStream([pa.table({"k": ["a"]})]).groupBy("k").agg("count(*) AS n")
        assert totals.select(*items)._plan.properties.key == (key,)


def test_windows_chain_through_a_function(tmp_path):
    def build(ssc, t):
        tens = t.withWatermark("t", "20s").groupBy("k", window=tumbling("10s")).agg("count(*) AS n")
        squared = tens.mapPandas(lambda frame: frame.assign(n=frame["n"] ** 2))
        return squared.groupBy(window=tumbling("20s")).agg("sum(n) AS n").select("window_start", "n")

    result = run(build, 0, tmp_path, t=events(0, rows=60))
    tens = "SELECT time_bucket(INTERVAL 10 SECOND, t) AS ten, k, count(*) AS n FROM t GROUP BY ALL"
    result.check(
        f"SELECT time_bucket(INTERVAL 20 SECOND, ten) AS window_start, sum(n * n) AS n FROM ({tens}) GROUP BY 1"
    )
    assert not result.rejected


def test_the_marks_of_changes_keep_their_names_in_python_rows():
    with context() as ssc:
        found, totals = [], ssc.tableStream([pa.table({"k": ["a"]})]).groupBy("k").agg("count(*) AS n")
        marks = totals.changes().toDStream().map(lambda row: (row.n, row._batch, row._deleted))
        marks.foreachRDD(lambda rdd: found.extend(rdd.collect()))
        ssc.step()
    assert found == [(1, 0, False)]


@pytest.mark.parametrize("value", ["n::uhugeint", "['10:00:00+02'::timetz]", "{'a': n::bit}", "union_value(a := n)"])
def test_a_type_that_would_change_between_steps_is_refused(value):
    with context() as ssc:
        rows = ssc.tableStream([pa.table({"n": [1]})])
        with raises("UNSUPPORTED_TYPE"):
            rows.withColumn("x", value)
        assert rows.select(f"({value})::varchar AS x", "{'BIT': n} AS y").columns == ["x", "y"]
