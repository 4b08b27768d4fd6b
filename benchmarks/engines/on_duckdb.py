"""The limit: each batch as one DuckDB query, with no state, checkpoint or output. It is the oracle too."""

import duckdb

from benchmarks.engines.order import CORES, obey, timed_ms

QUERIES = {
    "words": """
        WITH lines AS (FROM read_csv($files, auto_detect = false, columns = {line: 'varchar'}, delim = '|', quote = ''))
        SELECT k, count(*) AS n FROM (SELECT unnest(string_split(line, ' ')) AS k FROM lines) GROUP BY k""",
    "ads": """
        SELECT epoch_ms(event_time // 10000 * 10000) AS window_start, campaign_id, count(*) AS n
        FROM read_ndjson($files, columns = {ad_id: 'varchar', event_type: 'varchar', event_time: 'bigint'})
        JOIN campaigns USING (ad_id) WHERE event_type = 'view' GROUP BY ALL""",
    "sums": "SELECT k, sum(v)::bigint AS n FROM read_parquet($files) GROUP BY k",
}
QUERIES["lambdas"] = QUERIES["words"]


def connect(order):
    database = duckdb.connect(config={"threads": CORES})
    database.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false").fetchall()
    if order.job == "ads":
        database.read_csv(order.campaigns, header=True, all_varchar=True).create("campaigns")
    return database


def batches(order):
    def query(files):
        database.execute(QUERIES[order.job], {"files": files}).to_arrow_table()

    with connect(order) as database:
        order.answer(batches_ms=[timed_ms(query, files) for files in order.batched_files()])


if __name__ == "__main__":
    obey(batches)
