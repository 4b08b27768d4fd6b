"""The job on Quix Streams, exactly once. It has one thread, so two of these processes share the partitions.

Messages are keyed by page, so it need not repartition. It commits every 2 s for throughput, and 100 ms for latency.
"""

import json
import os
import sys

from quixstreams import Application
from quixstreams.dataframe.windows import Count

order = json.loads(sys.argv[1])
app = Application(
    order["servers"],
    consumer_group=order["made"],
    auto_offset_reset="earliest",
    processing_guarantee="exactly-once",
    commit_interval=0.1 if order["live"] else 2,
    consumer_poll_timeout=0.02,
    state_dir=f"{order['folder']}/{os.getpid()}",
    loglevel="WARNING",
)
given = app.topic(order["given"], key_deserializer="str", timestamp_extractor=lambda row, *_: row["t"])
windows = app.dataframe(given).tumbling_window(1000).agg(n=Count()).final(closing_strategy="partition")
rows = windows.apply(lambda row, page, *_: {"page": page, "start": row["start"], "n": row["n"]}, metadata=True)
rows.to_topic(app.topic(order["made"], key_serializer="str"))
app.run()
