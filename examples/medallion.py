"""Bronze, silver and gold Delta tables, as three jobs. Each reads the table of the one before it.

An order is a line of JSON, and a later line with the same id replaces it:
{"id": 7, "time": "2026-05-01T10:00:00Z", "shop": "North", "amount": 12.5, "status": "paid"}

Start each job once the one before it is running, with a checkpoint of its own:

dstream run examples/medallion.py --checkpoint ckpt/bronze -- bronze lake
dstream run examples/medallion.py --checkpoint ckpt/silver -- silver lake
dstream run examples/medallion.py --checkpoint ckpt/gold -- gold lake
"""

import argparse

from dstream import StreamingContext

ORDER = "id bigint, time timestamptz, shop varchar, amount decimal(12, 2), status varchar"


def bronze(ssc, lake):
    """Every line of the files in `orders`, as it came."""
    lines = ssc.fileStream(f"{lake}/orders", "json", ORDER)
    lines.withColumn("day", "time::date").toDelta(f"{lake}/bronze", partitionBy="day")


def silver(ssc, lake):
    """The latest version of each order, cleaned."""
    lines = ssc.deltaStream(f"{lake}/bronze").where("id IS NOT NULL AND amount >= 0")
    orders = lines.withColumn("shop", "lower(trim(shop))").upsertBy("id", orderBy="time")
    orders.toDelta(f"{lake}/silver")


def gold(ssc, lake):
    """Each shop's revenue by day. An order that is refunded or corrected is retracted from it."""
    paid = ssc.deltaStream(f"{lake}/silver", changes=True).where("status = 'paid'")
    paid.groupBy("day", "shop").agg("count(*) AS orders", "sum(amount) AS revenue").toDelta(f"{lake}/gold")


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (bronze, silver, gold)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("lake", help="the folder that holds orders/ and the three tables")
    parser.add_argument("--interval", default="1s")
    args = parser.parse_args()

    ssc = StreamingContext(batchDuration=args.interval)
    jobs[args.job](ssc, args.lake)
    ssc.start()
    ssc.awaitTermination()
