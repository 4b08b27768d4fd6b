"""What PySpark's answers cannot show: other partitions and executors, rejected rows, and actions inside a batch."""

import json

import pandas as pd
import pytest

from dstream import StreamingContext
from dstream.spark import SparkContext, sql
from dstream.spark.errors import AnalysisException
from dstream.spark.sql import functions as F
from tests.spark.frames import cases_batch, cases_streams
from tests.spark.frames.harness import Kit
from tests.spark.frames.test_frames import RECORDED

SHUFFLED = [
    *("agg", "agg by expression", "agg of no rows", "distinct", "dropDuplicates", "set operations", "over"),
    *("join outer", "join anti", "join and choose sides", "sort by list in order", "session_window", "applyInPandas"),
    *("registered udf", "write partitions", "stream state"),
]


@pytest.mark.slow
def test_results_do_not_depend_on_partitions_or_on_the_executor(master, spark, tmp_path):
    with sql.SparkSession(SparkContext(master)) as own:
        kit = Kit(own, sql, tmp_path)
        kit.define(cases_batch, cases_streams)
        for name in ("df", "other", "timed"):
            frame = kit.names[name]
            kit.names[name] = own.sparkContext.parallelize(frame.collect(), 3).toDF(frame.schema)
            kit.names[name].createOrReplaceTempView(name)
        assert kit.names["df"].rdd.getNumPartitions() == 3
        assert {name: kit.outcome(name) for name in SHUFFLED} == {name: RECORDED[name] for name in SHUFFLED}


@pytest.mark.parametrize(
    ("query", "reasons"),
    [
        ("marked().groupBy(F.window('t', '10 seconds')).count()", {"x": "late", "z": "no time"}),
        pytest.param("marked().dropDuplicates(['k'])", {"x": "late"}, marks=pytest.mark.slow),
        pytest.param(
            "marked().join(marked(), ['k', 't']).select('k')", {"x": "late", "z": "no time"}, marks=pytest.mark.slow
        ),
    ],
)
def test_a_row_that_spark_drops_is_rejected(kit, spark, query, reasons):
    with StreamingContext(spark.sparkContext) as ssc:
        eval(query, kit.names)._stream(ssc, "append").toMemory()
        rejected = ssc.rejectedStream().toMemory()
        for at, rows in enumerate([[{"k": "y", "s": 60}], [{"k": "x", "s": 5}, {"k": "z"}]]):
            kit.file("".join(json.dumps(row) + "\n" for row in rows), f"a/{at}.json")
            ssc.processAllAvailable()
        found = rejected.toPandas()
    assert {
        next(iter(json.loads(record).values())): reason
        for record, reason in zip(found.record, found.reason, strict=True)
    } == reasons


def test_a_key_times_out_by_the_clock_of_its_batches(kit, spark):
    def wait(key, frames, state):
        if not state.hasTimedOut:
            state.setTimeoutDuration(2500)
        yield pd.DataFrame({"ms": [state.getCurrentProcessingTimeMs()], "over": [state.hasTimedOut]})

    groups = kit.events().groupBy("k")
    frame = groups.applyInPandasWithState(wait, "ms long, over boolean", "n int", "append", "ProcessingTimeTimeout")
    kit.file('{"k": "x"}\n', "a/0.json")
    with StreamingContext(spark.sparkContext, "1s") as ssc:
        view = frame._stream(ssc, "append").toMemory()
        for _ in range(6):
            ssc.step()
        calls = view.toPandas()
    assert (list(calls.ms - calls.ms[0]), list(calls.over)) == ([0, 3000], [False, True])


def test_a_spark_cluster_as_master_is_ignored(monkeypatch):
    monkeypatch.setattr(sql.SparkSession, "_active", None)
    monkeypatch.setattr(SparkContext, "_active", [])
    with (
        sql.SparkSession.builder.master("spark://127.0.0.1:1")
        .config("spark.jars.packages", "a:b:1")
        .getOrCreate() as own
    ):
        assert own.range(3).count() == 3


def test_actions_run_inside_foreach_rdd(spark):
    seen = []

    def summarise(rdd):
        rdd.toDF(["word", "n"]).createOrReplaceTempView("words")
        seen.append(spark.sql("SELECT word, sum(n) FROM words GROUP BY word ORDER BY 1").collect())

    with StreamingContext(spark.sparkContext) as ssc:
        ssc.queueStream([["a", "b", "a"], ["c"]]).map(lambda word: (word, 1)).foreachRDD(summarise)
        ssc.processAllAvailable()
    assert seen == [[("a", 2), ("b", 1)], [("c", 1)]]


def test_a_cached_frame_is_computed_once(spark):
    calls = spark.sparkContext.accumulator(0)
    frame = spark.sparkContext.range(3).map(lambda n: calls.add(1) or (n,)).toDF("n bigint").cache()
    assert (frame.count(), frame.agg(F.sum("n")).first()[0], calls.value) == (3, 3, 3)


def test_a_failed_overwrite_leaves_the_old_files(kit, spark):
    spark.range(2).write.json(kit.path())
    with pytest.raises(Exception, match="DIVIDE_BY_ZERO"):
        spark.range(0, 4, 1, 2).select(1 / (F.col("id") - 3)).write.json(kit.path(), "overwrite")
    assert kit.written() == {".": ['{"id":0}', '{"id":1}']}


@pytest.mark.parametrize(
    ("action", "missing"),
    [
        ("spark.read.option('lineSepp', 'x').text(kit.file('a'))", "lineSepp"),
        ("df.write.format('mongodb').save()", "mongodb"),
        ("df.write.jdbc('jdbc:oracle:thin:@db', 't')", "JDBC URL"),
        ("sql('SELECT k FROM df GROUP BY ROLLUP (k)')", "ROLLUP"),
        ("spark.conf.set('spark.sql.caseSensitive', True)", "caseSensitive"),
    ],
)
def test_what_is_missing_is_named(kit, action, missing):
    with pytest.raises(AnalysisException, match=missing) as raised:
        eval(action, kit.names)
    assert raised.value.code == "UNSUPPORTED_FEATURE"
