"""Whether an engine's output is the one-shot query's answer."""

import duckdb

from benchmarks.engines import on_duckdb
from benchmarks.suite.runs import RunFailed


def require_same(got, wanted):
    """Two relations must have the same rows, as text and in any order, and at least one."""
    digest = "SELECT count(*), sum(hash(concat_ws('|', UNPACK(COLUMNS(*)::varchar)))) FROM rows"
    (count, total), (wanted_count, wanted_total) = (rows.query("rows", digest).fetchall()[0] for rows in (got, wanted))
    if not wanted_count:
        raise RunFailed("the one-shot query has no rows, so nothing was checked")
    if (count, total) != (wanted_count, wanted_total):
        raise RunFailed(f"WRONG RESULT: its {count:,} rows are not the {wanted_count:,} of the one-shot query")


def require_batches(order, times):
    if len(times) != order.batches:
        raise RunFailed(f"it ran {len(times)} batches, not {order.batches}")


def output(database, folder):
    try:
        return database.read_parquet(f"{folder}/**/*.parquet", hive_partitioning=True)
    except duckdb.IOException as error:
        raise RunFailed(f"WRONG RESULT: {error}") from None


def check_job(order, files, copies=1):
    """The job was given `files`, `copies` times over. Totals only rise, so a key's greatest is its last."""
    with on_duckdb.connect(order) as database:
        rows = output(database, order.out)
        if order.job == "ads":
            got = rows.select("window_start::timestamp, campaign_id, n")
        else:
            got = rows.aggregate("k, max(n)")
        wanted = database.sql(on_duckdb.QUERIES[order.job], params={"files": list(map(str, files))})
        require_same(got, wanted.select(f"* REPLACE (n * {copies} AS n)"))
