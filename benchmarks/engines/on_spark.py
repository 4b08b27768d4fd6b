"""The jobs on Spark Structured Streaming, and `lambdas` on PySpark's DStreams.

Spark checkpoints, but is spared writing running totals, which its file sink cannot take. They are read from its state
for the check, once the measurement is over.
"""

import contextlib
import os
import sys
import time
from operator import add

from pyspark.sql import SparkSession
from pyspark.sql import functions as f
from pyspark.streaming import StreamingContext

from benchmarks.engines.order import CORES, await_dismissal, obey

SETTINGS = {
    "spark.sql.shuffle.partitions": CORES,
    "spark.driver.memory": "10g",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": False,
    "spark.ui.showConsoleProgress": False,
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.streaming.numRecentProgressUpdates": 1000,
}
_OPTIONS, _CLASSES = "spark.sql.streaming", "org.apache.spark.sql.execution.streaming"
# By default Spark starts many more subprocesses for each file of a local checkpoint, and writes a checksum beside it.
LIGHT_CHECKPOINTS = {
    f"{_OPTIONS}.checkpointFileManagerClass": f"{_CLASSES}.checkpointing.FileSystemBasedCheckpointFileManager",
    f"{_OPTIONS}.checkpoint.fileChecksum.enabled": False,
}
# Far faster than the default store at millions of keys, and slower at thousands.
ROCKSDB = {
    f"{_OPTIONS}.stateStore.providerClass": f"{_CLASSES}.state.RocksDBStateStoreProvider",
    f"{_OPTIONS}.stateStore.rocksdb.changelogCheckpointing.enabled": True,
    f"{_OPTIONS}.stateStore.rocksdb.trackTotalNumberOfRows": False,
}


@contextlib.contextmanager
def session(settings=LIGHT_CHECKPOINTS):
    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    with SparkSession.builder.master(f"local[{CORES}]").config(map=SETTINGS | settings).getOrCreate() as spark:
        spark.sparkContext.setLogLevel("ERROR")
        yield spark


def time_batches(writer, checkpoint):
    """Spark's own times for the batches that had input."""
    query = writer.option("checkpointLocation", checkpoint).trigger(availableNow=True).start()
    query.awaitTermination()
    return [batch["durationMs"]["triggerExecution"] for batch in query.recentProgress if batch["numInputRows"]]


def batches(order, settings=LIGHT_CHECKPOINTS):
    with session(settings) as spark:
        reader = spark.readStream.option("maxFilesPerTrigger", order.files_per_batch)
        {"words": _words, "ads": _ads, "lambdas": _lambdas, "sums": _sums}[order.job](spark, reader, order)


def batches_on_rocksdb(order):
    batches(order, LIGHT_CHECKPOINTS | ROCKSDB)


def batches_with_stock_checkpoints(order):
    batches(order, {})


def relay(order):
    """With no trigger, Spark begins a batch as soon as it has ended the last."""
    with session() as spark:
        rows = spark.readStream.schema("arrival long, v long").parquet(order.input).where("v % 2 = 0")
        query = rows.writeStream.option("checkpointLocation", order.checkpoint).start(order.out, "parquet")
        await_dismissal()
        order.answer()
        query.stop()


def _words(spark, reader, order):
    _totals(spark, reader.text(order.input).selectExpr("explode(split(value, ' ')) AS k").groupBy("k").count(), order)


def _sums(spark, reader, order):
    _totals(spark, reader.schema("k long, v long").parquet(order.input).groupBy("k").sum("v"), order)


def _totals(spark, totals, order):
    order.answer(batches_ms=time_batches(totals.writeStream.outputMode("update").format("noop"), order.checkpoint))
    spark.read.load(order.checkpoint, "statestore").select("key.k", "value.*").toDF("k", "n").write.parquet(order.out)


def _ads(spark, reader, order):
    events = reader.json(order.input, "ad_id string, event_type string, event_time long")
    views = events.where("event_type = 'view'").selectExpr("ad_id", "timestamp_millis(event_time) AS t")
    owned = views.join(f.broadcast(spark.read.csv(order.campaigns, header=True)), "ad_id")
    counts = owned.withWatermark("t", "1 second").groupBy(f.window("t", "10 seconds"), "campaign_id").count()
    named = counts.selectExpr("window.start AS window_start", "campaign_id", "count AS n")
    order.answer(batches_ms=time_batches(named.writeStream.option("path", order.out), order.checkpoint))
    # Spark cannot finish a stream, so the last window is still in its state.
    still_open = spark.read.load(order.checkpoint, "statestore").select(
        "key.window.start", "key.campaign_id", "value.*"
    )
    still_open.toDF(*named.columns).write.parquet(f"{order.out}/open")


def _lambdas(spark, reader, order):
    times, ends, results = [], [0], []

    def note(due, rdd):
        """A batch begins when it is due, or when the one before it ends."""
        if results:
            return
        rdd.count()
        ends.append(time.time())
        times.append((ends[-1] - max(ends[-2], due.timestamp())) * 1000)
        if len(times) == order.batches:
            order.answer(batches_ms=times)
            results.append(rdd.collect())

    ssc = StreamingContext(spark.sparkContext, 1)
    ssc.checkpoint(order.checkpoint)
    lines = ssc.queueStream([ssc.sparkContext.textFile(",".join(files), CORES) for files in order.batched_files()])
    counts = lines.flatMap(lambda line: line.split(" ")).map(lambda word: (word, 1)).reduceByKey(add, CORES)
    counts.updateStateByKey(lambda new, total: sum(new) + (total or 0), CORES).foreachRDD(note)
    ssc.start()
    while not results:
        ssc.awaitTerminationOrTimeout(1)
    ssc.stop(stopSparkContext=False)
    spark.createDataFrame(results[0], "k string, n long").write.parquet(order.out)


if __name__ == "__main__":
    obey(batches, batches_on_rocksdb, batches_with_stock_checkpoints, relay)
