"""One workload on Spark Structured Streaming, which prints each batch's milliseconds. `run.py` calls it.

Spark checkpoints, as dstream does, but is spared writing the running totals.
"""

import json
import os
import sys

from pyspark.sql import SparkSession
from pyspark.sql import functions as f

name, folder, files_per_batch, cores = sys.argv[1:]
os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
settings = {"spark.ui.enabled": "false", "spark.sql.shuffle.partitions": cores, "spark.driver.memory": "4g"}
spark = SparkSession.builder.master(f"local[{cores}]").config(map=settings).getOrCreate()
reader = spark.readStream.option("maxFilesPerTrigger", files_per_batch)

if name == "clicks":
    ads = spark.sql("SELECT md5(concat('a', id)) AS ad, id DIV 10 AS campaign FROM range(1000)")
    views = reader.json(f"{folder}/in", "ad string, action string, ms long").where("action = 'view'")
    timed = (
        views.selectExpr("ad", "timestamp_millis(ms) AS t").join(f.broadcast(ads), "ad").withWatermark("t", "1 second")
    )
    counts = timed.groupBy(f.window("t", "10 seconds"), "campaign").count()
    writer = counts.writeStream.format("parquet").option("path", f"{folder}/spark-out")
else:
    if name == "words":
        totals = reader.text(f"{folder}/in").selectExpr("explode(split(value, ' ')) AS k").groupBy("k").count()
    else:
        totals = reader.schema("k long, v long").parquet(f"{folder}/in").groupBy("k").sum("v")
    writer = totals.writeStream.outputMode("update").format("noop")

query = writer.option("checkpointLocation", f"{folder}/spark-checkpoint").trigger(availableNow=True).start()
query.awaitTermination()
print(json.dumps([batch["durationMs"]["triggerExecution"] for batch in query.recentProgress if batch["numInputRows"]]))
