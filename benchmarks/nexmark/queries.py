"""The Nexmark queries, numbered as in Flink's suite. `ssc.sql` and one-shot DuckDB are given the same text."""

DELAY = "4 seconds"
LONGEST_AUCTION_SECONDS, SIDE_KEYS = 20, 10_000

# Each auction with the bids made while it was open. The last condition follows from the others, and bounds the state.
_OFFERS = f"""auctions a JOIN bids b
    ON b.auction = a.id AND b.t BETWEEN a.t AND a.expires AND b.t <= a.t + INTERVAL {LONGEST_AUCTION_SECONDS} SECOND"""
_WINS = "row_number() OVER (PARTITION BY a.id ORDER BY b.price DESC, b.t, b.bidder) = 1"
_BANDS = {"low": "price < 10000", "middle": "price BETWEEN 10000 AND 999999", "high": "price >= 1000000"}


def _by_band(name, count):
    """A count of all bids, and then of those in each band of prices."""
    banded = (f"{count} FILTER ({test}) AS {band}_{name}" for band, test in _BANDS.items())
    return ", ".join([f"{count} AS {name}", *banded])


_BIDS = _by_band("bids", "count(*)")
_COUNTS = f"{_BIDS}, {_by_band('bidders', 'count(DISTINCT bidder)')}, {_by_band('auctions', 'count(DISTINCT auction)')}"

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
    # The mean winning price in each category.
    "q4": f"""
        WITH won AS (SELECT a.id, a.category, max(b.price) AS price FROM {_OFFERS} GROUP BY a.id, a.category)
        SELECT category, round(avg(price), 2) AS mean FROM won GROUP BY category""",
    # Every two seconds, the auctions with most bids in the last ten.
    "q5": """
        SELECT window_start, auction, count(*) AS n
        FROM hop(bids, t, INTERVAL 10 SECOND, INTERVAL 2 SECOND)
        GROUP BY window_start, window_end, auction
        QUALIFY rank() OVER (PARTITION BY window_start ORDER BY count(*) DESC) = 1""",
    # For each sale, the seller's mean winning price over that auction and the nine that ended before it.
    "q6": f"""
        WITH won AS (SELECT a.id, a.seller, a.expires, b.price FROM {_OFFERS} QUALIFY {_WINS})
        SELECT id, seller,
            round(avg(price) OVER (PARTITION BY seller ORDER BY expires, id ROWS 9 PRECEDING), 2) AS mean
        FROM won""",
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
    # Each auction with its winning bid, which is the highest, and of equal ones the first.
    "q9": f"""
        SELECT a.*, b.bidder, b.price, b.t AS bid_t, b.extra AS bid_extra FROM {_OFFERS} QUALIFY {_WINS}""",
    # Every bid, for a folder for each day and minute.
    "q10": """
        SELECT auction, bidder, price, t, extra, t::date AS day, strftime(t, '%Hh%M') AS minute FROM bids""",
    # The number of bids in each of a bidder's sessions.
    "q11": """
        SELECT bidder, window_start, window_end, count(*) AS n
        FROM session(bids, t, INTERVAL 10 SECOND, bidder) GROUP BY bidder, window_start, window_end""",
    # The number of a bidder's bids in each ten seconds of processing time.
    "q12": """
        SELECT bidder, window_start, window_end, count(*) AS n
        FROM tumble(bids, now(), INTERVAL 10 SECOND) GROUP BY bidder, window_start, window_end""",
    # Bids with a value from a side input.
    "q13": f"""
        SELECT b.auction, b.bidder, b.price, b.t, s.value FROM bids b JOIN side s ON b.auction % {SIDE_KEYS} = s.key""",
    # Large bids, with the part of the day, and a count that a Python function makes.
    "q14": """
        SELECT auction, bidder, price * 0.908 AS euros,
            CASE WHEN hour(t) BETWEEN 8 AND 18 THEN 'day' WHEN hour(t) NOT BETWEEN 7 AND 19 THEN 'night'
                ELSE 'twilight' END AS period,
            t, extra, count_char(extra, 'c') AS cs
        FROM bids WHERE price * 0.908 > 1000000 AND price * 0.908 < 50000000""",
    # Each day's bids, distinct bidders and distinct auctions.
    "q15": f"SELECT t::date AS day, {_COUNTS} FROM bids GROUP BY day",
    # The same for each channel, with the minute of its last bid.
    "q16": f"""
        SELECT channel, t::date AS day, max(strftime(t, '%H:%M')) AS minute, {_COUNTS}
        FROM bids GROUP BY channel, day""",
    # Each auction's bids and prices in a day.
    "q17": f"""
        SELECT auction, t::date AS day, {_BIDS},
            min(price) AS least, max(price) AS most, round(avg(price), 2) AS mean, sum(price) AS total
        FROM bids GROUP BY auction, day""",
    # Each bidder's last bid on each auction.
    "q18": """
        FROM bids QUALIFY row_number() OVER (PARTITION BY bidder, auction ORDER BY t DESC, price DESC) = 1""",
    # Each auction's ten highest bids.
    "q19": """
        SELECT *, row_number() OVER (PARTITION BY auction ORDER BY price DESC, t, bidder) AS place
        FROM bids QUALIFY place <= 10""",
    # The bids in one category, each with its auction. The join has no bound in time.
    "q20": """
        SELECT b.*, a.item, a.description, a.opening, a.reserve, a.t AS opened, a.expires, a.seller, a.category,
            a.extra AS auction_extra
        FROM bids b JOIN auctions a ON b.auction = a.id WHERE a.category = 10""",
    # The id of a bid's channel, from the channel's name or else from the address.
    "q21": """
        SELECT auction, bidder, price, channel,
            CASE lower(channel) WHEN 'apple' THEN '0' WHEN 'google' THEN '1' WHEN 'facebook' THEN '2'
                WHEN 'baidu' THEN '3' ELSE regexp_extract(url, '[?&]channel_id=([^&]*)', 1) END AS channel_id
        FROM bids WHERE channel_id <> ''""",
    # The three folders in a bid's address.
    "q22": """
        SELECT auction, bidder, price, channel,
            split_part(url, '/', 4) AS dir1, split_part(url, '/', 5) AS dir2, split_part(url, '/', 6) AS dir3
        FROM bids""",
}

# The queries whose rows change, with the columns that identify a row.
UPDATING = {
    "q4": "category",
    "q6": "id",
    "q9": "id",
    "q15": "day",
    "q16": "channel, day",
    "q17": "auction, day",
    "q18": "bidder, auction",
    "q19": "auction, place",
}
PARTITIONED = {"q10": ["day", "minute"]}
