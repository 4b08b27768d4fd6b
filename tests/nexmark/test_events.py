import numpy as np
import pyarrow as pa
import pytest

from benchmarks.nexmark import events, one_shot
from benchmarks.nexmark.queries import DELAY, LONGEST_AUCTION_SECONDS


def generate(seed):
    return events.generate(np.random.default_rng(seed), 5, 4000)


@pytest.fixture(scope="module")
def ask():
    with one_shot.connect() as database:
        for name, tables in generate(1).items():
            numbered = (rows.append_column("batch", pa.repeat(n, len(rows))) for n, rows in enumerate(tables))
            database.register(name, pa.concat_tables(numbered))
        yield lambda query: database.sql(query).fetchall()[0][0]


def test_a_seed_gives_the_same_events():
    assert generate(1) == generate(1) != generate(2)


def test_the_streams_are_in_proportion(ask):
    assert [ask(f"SELECT count(*) FROM {name}") for name in events.STREAMS] == [400, 1200, 18_400]


def test_some_keys_are_hot(ask):
    assert 0.48 < ask("SELECT avg((auction % 100 = 0)::int) FROM bids") < 0.55
    assert 0.73 < ask("SELECT avg((bidder % 100 = 0)::int) FROM bids") < 0.8


def test_an_event_names_only_what_exists_by_then(ask):
    assert ask("SELECT count(*) FROM bids b JOIN auctions a ON b.auction = a.id AND a.t <= b.t") == 18_400
    assert ask("SELECT count(*) FROM bids b JOIN persons p ON b.bidder = p.id AND p.t <= b.t") == 18_400
    assert ask("SELECT count(*) FROM auctions a JOIN persons p ON a.seller = p.id AND p.t <= a.t") == 1200
    assert ask("SELECT max(epoch(expires - t)) FROM auctions") <= LONGEST_AUCTION_SECONDS


@pytest.mark.parametrize("name", events.STREAMS)
def test_events_cross_batches_out_of_order_but_within_the_delay(ask, name):
    newest = f"(SELECT max(t) FROM {name} earlier WHERE earlier.batch < later.batch)"
    assert 0 < ask(f"SELECT max(epoch({newest} - t)) FROM {name} later") < ask(f"SELECT epoch(interval '{DELAY}')")
