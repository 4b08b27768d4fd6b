"""How many posts held each URL in the last 7 days, and the top 10, kept current in a database.

A post is a line of JSON, such as {"time": "2026-05-01T10:00:00Z", "text": "Read https://example.com/a"}.
The tables are url_counts (url, posts) and top_urls (rank, url, posts). The database is a path, for SQLite,
or a PostgreSQL URL. Posts come from a folder, or from a Kafka topic:

dstream run examples/top_urls.py --checkpoint ckpt -- posts urls.db
dstream run examples/top_urls.py --checkpoint ckpt -- posts postgresql://me@localhost/shop --kafka localhost:9092
"""

import argparse

from dstream import StreamingContext, trailing

POST = "time timestamptz, text varchar"
URL = r'https?://[^\s<>"]*[^\s<>".,;:!?)]'  # The punctuation after a URL is no part of it.


def count_urls(posts, database):
    counts = (
        # When nobody posts, the watermark follows the clock, so old posts still expire.
        posts.withWatermark("time", "10m", idleAfter="5m")
        .select(f"unnest(list_distinct(regexp_extract_all(text, '{URL}'))) AS url")
        .groupBy("url", window=trailing("7 days", every="1h"))
        .agg("count(*) AS posts")
        .named("urls")
    )
    counts.toDatabase(database, "url_counts")
    counts.top(10, by="posts").select("rank", "url", "posts").toDatabase(database, "top_urls")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("posts", help="a folder of files, or with --kafka a topic")
    parser.add_argument("database")
    parser.add_argument("--kafka", metavar="SERVERS")
    args = parser.parse_args()

    ssc = StreamingContext(batchDuration="1s")
    if args.kafka:
        count_urls(ssc.kafkaStream(args.kafka, args.posts, "json", POST), args.database)
    else:
        count_urls(ssc.fileStream(args.posts, "json", POST), args.database)
    ssc.start()
    ssc.awaitTermination()
