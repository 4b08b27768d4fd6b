"""Nine of the queries in Spark's dialect, one after another in one process. Each writes Parquet.

Spark cannot aggregate an aggregate that updates, so it has no q4, and cannot rank a stream, so q5 gathers each window.
"""

from benchmarks.engines.on_spark import LIGHT_CHECKPOINTS, session, time_batches
from benchmarks.engines.order import obey
from benchmarks.nexmark.queries import DELAY, QUERIES

_IN_SPARK = {name: QUERIES[name] for name in ("q0", "q1", "q2", "q3")} | {
    "q5": """
        WITH counts AS (
            SELECT window, auction, count(*) AS n FROM bids GROUP BY window(t, '10 seconds', '2 seconds'), auction),
        windows AS (
            SELECT window, max(n) AS most, collect_list(struct(auction, n)) AS rivals FROM counts GROUP BY window)
        SELECT window.start AS window_start, inline(filter(rivals, rival -> rival.n = most)) FROM windows""",
    "q7": """
        WITH highest AS (SELECT window, max(price) AS price FROM bids GROUP BY window(t, '10 seconds')),
        placed AS (
            SELECT window(t, '10 seconds') AS window, auction, bidder, price, unix_micros(t) AS us, extra FROM bids)
        SELECT auction, bidder, price, timestamp_micros(us) AS t, extra
        FROM placed JOIN highest USING (window, price)""",
    "q8": """
        WITH joined AS (SELECT window, id, name FROM persons GROUP BY window(t, '10 seconds'), id, name),
        selling AS (SELECT window, seller AS id FROM auctions GROUP BY window(t, '10 seconds'), seller)
        SELECT id, name, window.start AS window_start FROM joined JOIN selling USING (window, id)""",
    "q11": """
        SELECT bidder, session_window.start AS window_start, session_window.end AS window_end, count(*) AS n
        FROM bids GROUP BY session_window(t, '10 seconds'), bidder""",
    "q12": """
        SELECT bidder, window.start AS window_start, window.end AS window_end, count(*) AS n
        FROM bids_as_processed GROUP BY window(now, '10 seconds'), bidder""",
}


def queries(order):
    with session(LIGHT_CHECKPOINTS | {"spark.sql.parquet.inferTimestampNTZ.enabled": False}) as spark:
        for stream in ("persons", "auctions", "bids"):
            folder = f"{order.input}/{stream}"
            rows = (
                spark.readStream.schema(spark.read.parquet(folder).schema)
                .option("maxFilesPerTrigger", 1)
                .parquet(folder)
            )
            rows.withWatermark("t", DELAY).createTempView(stream)
        rows.selectExpr("bidder", "now() AS now").withWatermark("now", "0 seconds").createTempView("bids_as_processed")
        times = {
            name: time_batches(
                spark.sql(text).writeStream.option("path", f"{order.out}/{name}"), f"{order.checkpoint}/{name}"
            )
            for name, text in _IN_SPARK.items()
        }
        order.answer(queries=times)
        state = spark.read.load(f"{order.checkpoint}/q12", "statestore")
        still_open = state.select("key.bidder", "key.window.start", "key.window.end", "value.*")
        still_open.toDF("bidder", "window_start", "window_end", "n").write.parquet(f"{order.out}/q12/open")


if __name__ == "__main__":
    obey(queries)
