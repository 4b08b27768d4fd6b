"""The job on dstream, on two threads, exactly once. It commits every 500 ms for throughput, and 100 ms for latency."""

import json
import sys

from dstream import DaskContext, StreamingContext, tumbling

order = json.loads(sys.argv[1])
ssc = StreamingContext(DaskContext("local[2]"), "100ms" if order["live"] else "500ms", checkpoint=order["folder"])
(
    ssc.kafkaStream(order["servers"], order["given"], **order["reading"])
    .select("page, epoch_ms(t) AS t")
    .withWatermark("t", "0s")
    .groupBy("page", window=tumbling("1s"))
    .agg("count(*) AS n")
    .select("page, epoch_ms(window_start) AS start, n")
    .toKafka(order["servers"], order["made"])
)
ssc.start()
ssc.awaitTermination()
