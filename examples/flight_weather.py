"""Each flight out of New York with the weather at its departure, and what bad weather costs in delay.

python examples/flight_data.py flights
dstream run examples/flight_weather.py --checkpoint ckpt --finish -- flights joined
"""

import sys

import pandas as pd
from flight_data import data_file

from dstream import StreamingContext

folder, joined = sys.argv[1:3]

ssc = StreamingContext(batchDuration="1s")
flights = (
    ssc.fileStream(
        folder,
        "csv",
        schema="carrier varchar, flight int, origin varchar, dep_delay int, minute int, time_hour timestamptz",
        maxFilesPerBatch=3,
    )
    .select("carrier", "flight", "origin", "dep_delay", "time_hour + to_minutes(minute) AS scheduled")
    .withWatermark("scheduled", "1h")
)
weather = (
    ssc.fileStream(
        data_file("weather.csv"), "csv", schema="origin varchar, precip double, visib double, time_hour timestamptz"
    )
    .select("origin", "precip", "visib", "time_hour AS observed")
    .withWatermark("observed", "1h")
)
flights.asofJoin(weather, on="origin", within="3h").named("weather").toFiles(joined)
ssc.start()
ssc.awaitTermination()

rows = pd.read_parquet(joined)
rows["weather"] = "clear"
rows.loc[rows["visib"] < 3, "weather"] = "under 3 miles of sight"
rows.loc[rows["precip"] > 0, "weather"] = "rain or snow"
rows.loc[rows["observed"].isna(), "weather"] = "no report"
summary = rows.groupby("weather")["dep_delay"].agg(flights="size", minutes="mean")
print(f"Mean departure delay of {len(rows):,} flights, by the last report before each was due to leave")
print(summary.sort_values("minutes").round(1).to_string())
