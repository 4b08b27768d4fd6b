"""The events of an auction site: one in 50 is a new person, three are new auctions, and the rest are bids.

Half of all bids go to one hot auction, and three in four bids and auctions come from a hot bidder or seller; these
move on as people and auctions are added. Others are drawn from the recent ones. An event never names a person or an
auction that is yet to come, but a tenth of the events arrive up to three seconds late, so it may arrive before them.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.nexmark.queries import LONGEST_AUCTION_SECONDS, SIDE_KEYS

STREAMS = ("persons", "auctions", "bids")
START_MS, BATCHES, BATCH_SECONDS = 1_700_006_380_000, 10, 10  # Midnight comes after two batches.
_LATE_MS = 3000
_ROUND, _AUCTIONS_A_ROUND = 50, 3
_HOT_FOR, _RECENT_PERSONS, _RECENT_AUCTIONS = 100, 1000, 100
_NAMES = [f"{first} {last}" for first in ("Ana", "Bo", "Cem", "Dara", "Eli") for last in ("Ito", "Khan", "Lund", "Mor")]
_CITIES = ["Boise", "Eugene", "Fresno", "Laramie", "Spokane", "Tucson"]
_STATES = ["ID", "OR", "CA", "WY", "WA", "AZ"]
_HOT_CHANNELS, _CHANNELS = ["Apple", "Google", "Facebook", "Baidu"], 10_000


def generate(random, batches, events_a_batch):
    """For each stream, a table for each batch. No event is behind a watermark that lags by the queries' `DELAY`."""
    number = np.arange(batches * events_a_batch)
    batch_ms = BATCH_SECONDS * 1000
    time_ms = number * batch_ms // events_a_batch
    lateness_ms = random.integers(_LATE_MS, size=len(number)) * (random.random(len(number)) < 0.1)
    arrival_ms = np.minimum(time_ms + lateness_ms, batches * batch_ms - 1)
    rounds, place = np.divmod(number, _ROUND)
    kinds = (place > 0).astype(int) + (place > _AUCTIONS_A_ROUND)
    streams = {}
    for kind, (name, make) in enumerate(zip(STREAMS, (_persons, _auctions, _bids), strict=True)):
        chosen = kinds == kind
        order = np.argsort(arrival_ms[chosen], kind="stable")
        rows = pa.table(make(random, rounds[chosen], (START_MS + time_ms[chosen]).astype("datetime64[ms]")))
        edges = np.searchsorted(arrival_ms[chosen][order], np.arange(1, batches) * batch_ms)
        streams[name] = [rows.take(positions) for positions in np.split(order, edges)]
    return streams


def side_input():
    """The table that bids are joined with in q13."""
    keys = np.arange(SIDE_KEYS)
    return pa.table({"key": keys, "value": pa.array(keys).cast(pa.string())})


def write(folder, random, scale):
    """A folder for each stream, with a file for each batch."""
    for name, tables in generate(random, BATCHES, max(1000, round(200_000 * scale))).items():
        (folder / name).mkdir()
        for number, table in enumerate(tables):
            pq.write_table(table, folder / name / f"{number:04}.parquet")


def _persons(random, rounds, times):
    home = random.integers(len(_CITIES), size=len(rounds))
    return {
        "id": rounds,
        "name": pa.array(_NAMES).take(random.integers(len(_NAMES), size=len(rounds))),
        "email": pc.binary_join_element_wise(_letters(random, len(rounds), 8), "example.com", "@"),
        "city": pa.array(_CITIES).take(home),
        "state": pa.array(_STATES).take(home),
        "t": _micros(times),
        "extra": _letters(random, len(rounds), 140),
    }


def _auctions(random, rounds, times):
    count, opening = len(rounds), _prices(random, len(rounds))
    lengths = random.integers(1, LONGEST_AUCTION_SECONDS * 1000, count, endpoint=True).astype("timedelta64[ms]")
    return {
        "id": np.arange(count),
        "item": _letters(random, count, 20),
        "description": _letters(random, count, 100),
        "opening": opening,
        "reserve": opening + _prices(random, count),
        "t": _micros(times),
        "expires": _micros(times + lengths),
        "seller": _skewed(random, rounds, 0.75, _RECENT_PERSONS),
        "category": random.integers(10, 15, count),
        "extra": _letters(random, count, 320),
    }


def _bids(random, rounds, times):
    """Half come through a hot channel. Most addresses of the others name the channel's id."""
    count = len(rounds)
    is_hot, numbers = random.random(count) < 0.5, random.integers(_CHANNELS, size=count)
    ids, folders = pa.array(numbers).cast(pa.string()), [_letters(random, count, 5) for _ in range(3)]
    others = pc.binary_join_element_wise("channel", ids, "-")
    query = pc.if_else(is_hot | (numbers % 10 == 0), "", pc.binary_join_element_wise("&channel_id", ids, "="))
    page = pc.binary_join_element_wise("item.htm?query=1", query, "")
    return {
        "auction": _skewed(random, (rounds + 1) * _AUCTIONS_A_ROUND - 1, 0.5, _RECENT_AUCTIONS),
        "bidder": _skewed(random, rounds, 0.75, _RECENT_PERSONS),
        "price": _prices(random, count),
        "channel": pc.if_else(is_hot, pa.array(_HOT_CHANNELS).take(numbers % len(_HOT_CHANNELS)), others),
        "url": pc.binary_join_element_wise("https://example.com", *folders, page, "/"),
        "t": _micros(times),
        "extra": _letters(random, count, 68),
    }


def _skewed(random, newest, hot_share, recent):
    """An id for each event, given the newest that there was at the time."""
    others = newest - random.integers(np.minimum(newest + 1, recent))
    return np.where(random.random(len(newest)) < hot_share, newest // _HOT_FOR * _HOT_FOR, others)


def _prices(random, count):
    """In cents, spread evenly over six orders of magnitude."""
    return (10 ** random.uniform(2, 8, count)).astype(np.int64)


def _micros(times):
    return times.astype("datetime64[us]")


def _letters(random, count, length):
    codes = random.integers(ord("a"), ord("z"), count * length, np.uint8, endpoint=True)
    return pa.array(codes.view(f"S{length}")).cast(pa.string())
