"""The job that the chaos run keeps alive. The S3 server and its keys come from the environment."""

import sys

from dstream import StreamingContext, tumbling

if __name__ == "__main__":
    bucket = sys.argv[1]
    ssc = StreamingContext(batchDuration="200ms")
    schema = "id bigint, shop int, customer int, price bigint, t timestamp"
    orders = ssc.fileStream(f"{bucket}/in", "json", schema, maxFilesPerBatch=2).withWatermark("t", "1m")
    orders = orders.dropDuplicates("id")
    orders.toFiles(f"{bucket}/orders")
    minutes = orders.groupBy("shop", window=tumbling("1m"))
    minutes.agg("sum(price) AS takings", "count(DISTINCT customer) AS customers").toFiles(f"{bucket}/minutes")
    orders.groupBy("customer").agg("sum(price) AS spent").changes().toFiles(f"{bucket}/spent")
    ssc.start()
    ssc.awaitTermination()
