"""The job on Spark Structured Streaming, on two cores. Its Kafka sink is at least once.

It has no limit on a batch and no pause between batches, which is its fastest for both throughput and latency.
"""

import json
import sys

from pyspark.sql import functions as f

from benchmarks.engines.on_spark import LIGHT_CHECKPOINTS, session

order = json.loads(sys.argv[1])
brokers = {"kafka.bootstrap.servers": order["servers"]}
reading = {"subscribe": order["given"], "startingOffsets": "earliest", "kafka.isolation.level": "read_committed"}
fetching = {"kafka.max.poll.records": 10_000, "kafka.fetch.max.wait.ms": 5}
with session({**LIGHT_CHECKPOINTS, "spark.driver.extraClassPath": f"{order['jars']}/*"}) as spark:
    (
        spark.readStream.format("kafka")
        .options(**brokers, **reading, **fetching)
        .load()
        .select(f.from_json(f.col("value").cast("string"), "t bigint, page string").alias("row"))
        .select("row.page", f.timestamp_millis("row.t").alias("t"))
        .withWatermark("t", "0 seconds")
        .groupBy("page", f.window("t", "1 second"))
        .agg(f.count("*").alias("n"))
        .select(f.to_json(f.struct("page", f.unix_millis("window.start").alias("start"), "n")).alias("value"))
        .writeStream.format("kafka")
        .options(**brokers, topic=order["made"], checkpointLocation=order["folder"])
        .start()
        .awaitTermination()
    )
