"""The Nexmark queries. `ssc.sql` and one-shot DuckDB are given the same text."""

DELAY = "4 seconds"
LONGEST_AUCTION_SECONDS = 20

QUERIES = {
    # Every bid, unchanged.
    "q0": "SELECT auction, bidder, price, t, extra FROM bids",
    # Prices in another currency.
    "q1": "SELECT auction, bidder, price * 0.908 AS euros, t, extra FROM bids",
    # The bids on a few auctions.
    "q2": "SELECT auction, price FROM bids WHERE auction % 123 = 0",
    # Who in three states is selling in one category? The join has no bound in time.
    "q3": """
        SELECT p.name, p.city, p.state, a.id
        FROM auctions a JOIN persons p ON a.seller = p.id
        WHERE a.category = 10 AND p.state IN ('OR', 'ID', 'CA')""",
    # The mean winning price in each category. The last condition follows from the one before, and bounds the state.
    "q4": f"""
        WITH won AS (
            SELECT a.id, a.category, max(b.price) AS price
            FROM auctions a JOIN bids b
              ON b.auction = a.id AND b.t BETWEEN a.t AND a.expires
             AND b.t <= a.t + INTERVAL {LONGEST_AUCTION_SECONDS} SECOND
            GROUP BY a.id, a.category)
        SELECT category, round(avg(price), 2) AS mean FROM won GROUP BY category""",
    # Every two seconds, the auctions with most bids in the last ten.
    "q5": """
        SELECT window_start, auction, count(*) AS n
        FROM hop(bids, t, INTERVAL 10 SECOND, INTERVAL 2 SECOND)
        GROUP BY window_start, window_end, auction
        QUALIFY rank() OVER (PARTITION BY window_start ORDER BY count(*) DESC) = 1""",
    # The highest bids of each ten seconds.
    "q7": """
        WITH highest AS (
            SELECT window_start, window_end, max(price) AS price
            FROM tumble(bids, t, INTERVAL 10 SECOND) GROUP BY window_start, window_end)
        SELECT b.auction, b.bidder, b.price, b.t, b.extra
        FROM bids b JOIN highest h ON b.price = h.price AND b.t >= h.window_start AND b.t < h.window_end""",
    # People who open an auction in the same ten seconds in which they joined.
    "q8": """
        WITH joined AS (
            SELECT id, name, window_start, window_end FROM tumble(persons, t, INTERVAL 10 SECOND) GROUP BY ALL),
        selling AS (
            SELECT seller, window_start, window_end FROM tumble(auctions, t, INTERVAL 10 SECOND) GROUP BY ALL)
        SELECT j.id, j.name, j.window_start
        FROM joined j JOIN selling s ON j.id = s.seller AND j.window_start = s.window_start""",
    # The number of bids in each of a bidder's sessions.
    "q11": """
        SELECT bidder, window_start, window_end, count(*) AS n
        FROM session(bids, t, INTERVAL 10 SECOND, bidder) GROUP BY bidder, window_start, window_end""",
    # The number of a bidder's bids in each ten seconds of processing time.
    "q12": """
        SELECT bidder, window_start, window_end, count(*) AS n
        FROM tumble(bids, now(), INTERVAL 10 SECOND) GROUP BY bidder, window_start, window_end""",
}

# The queries whose rows change, with the column that identifies a row.
UPDATING = {"q4": "category"}
