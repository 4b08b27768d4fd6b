"""The queries' answers from DuckDB alone. Windows and functions are defined afresh, to trust no part of dstream."""

import duckdb

from benchmarks.nexmark.events import side_input
from benchmarks.nexmark.queries import QUERIES

_MACROS = """
    SET TimeZone = 'UTC';
    CREATE MACRO start_of(moment, size) AS time_bucket(size, moment::timestamp, timestamp '1970-01-01');
    CREATE MACRO tumble(source, moment, size) AS TABLE
        SELECT *, start_of(moment, size) AS window_start, window_start + size AS window_end FROM query_table(source);
    CREATE MACRO hop(source, moment, size, step) AS TABLE
        SELECT * EXCLUDE (back), start_of(moment, step) - back * step AS window_start, window_start + size AS window_end
        FROM query_table(source), range((epoch(size) / epoch(step))::int) AS steps(back);
    CREATE MACRO session(source, moment, gap, owner) AS TABLE
        WITH marked AS (
            SELECT *, moment >= lag(moment) OVER (PARTITION BY owner ORDER BY moment) + gap AS opens
            FROM query_table(source)),
        numbered AS (
            SELECT *, count(*) FILTER (opens) OVER (PARTITION BY owner ORDER BY moment) AS nth FROM marked)
        SELECT *, min(moment) OVER whole AS window_start, max(moment) OVER whole + gap AS window_end
        FROM numbered WINDOW whole AS (PARTITION BY owner, nth);
    CREATE MACRO count_char(text, letter) AS length(text) - length(replace(text, letter, ''));
"""


def connect():
    """The caller adds the tables `persons`, `auctions` and `bids`."""
    database = duckdb.connect()
    database.execute(_MACROS).fetchall()
    database.register("side", side_input())
    return database


def answer(database, name):
    return comparable(name, database.sql(QUERIES[name]))


def comparable(name, rows):
    """A relation of a query's result, less what differs from run to run."""
    return rows.aggregate("bidder, sum(n)") if name == "q12" else rows
