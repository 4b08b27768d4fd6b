"""Departure delays for each New York airport and hour.

python examples/flight_data.py flights
dstream run examples/flight_delays.py --checkpoint ckpt --finish -- flights delays
"""

import sys

import pandas as pd

from dstream import StreamingContext, tumbling

flights, delays = sys.argv[1:3]

ssc = StreamingContext(batchDuration="1s")
(
    ssc.fileStream(flights, "csv", schema="origin varchar, dep_delay int, time_hour timestamptz", maxFilesPerBatch=1)
    .withWatermark("time_hour", "1h")
    .groupBy("origin", window=tumbling("1h"))
    .agg(
        "count(*) AS flights",
        "count(*) - count(dep_delay) AS cancelled",
        "avg(dep_delay) AS mean_delay",
        "max(dep_delay) AS worst_delay",
    )
    .named("delays")
    .toFiles(delays)
)
ssc.start()
ssc.awaitTermination()

hours = pd.read_parquet(delays)
hours["hour in New York"] = hours["window_start"].dt.tz_convert("America/New_York").dt.hour
hours["left"] = hours["flights"] - hours["cancelled"]
hours["minutes"] = hours["mean_delay"] * hours["left"]
totals = hours.groupby(["hour in New York", "origin"])[["minutes", "left"]].sum().query("left > 0")
print(f"Mean departure delay in minutes, from {len(hours):,} airport-hours and {hours['flights'].sum():,} flights")
print((totals["minutes"] / totals["left"]).unstack().round(1).to_string(na_rep=""))
