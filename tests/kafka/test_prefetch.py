"""Messages that are kept from one batch for the next: from the mock cluster, and from a consumer that is scripted."""

import gc
import itertools
import random

import pytest
from confluent_kafka import KafkaError, Message

from dstream import Checkpoint
from dstream.connectors.kafka import consumers, fetching
from dstream.connectors.kafka.access import Access, Trouble
from dstream.connectors.kafka.offsets import Span
from dstream.core.errors import InputError
from tests.kafka.jobs import collect, job


class Scripted:
    """It sends runs of any length from any partition. Like the library, it reports a damaged offset and goes on."""

    def __init__(self, dice, logs, damaged):
        self.dice, self.logs, self.damaged, self.at, self.sent = dice, logs, damaged, {}, 0

    def list_topics(self, topic, timeout):
        pass

    def close(self):
        pass

    def assign(self, places):
        assert not self.at, "a partition was left assigned"
        self.at = {(place.topic, place.partition): place.offset for place in places}

    def incremental_unassign(self, places):
        for place in places:
            del self.at[place.topic, place.partition]

    def consume(self, wanted, timeout):
        found = []
        while len(found) < wanted and self.dice.random() < 0.8:
            place = self.dice.choice(sorted(self.at))
            found += itertools.islice(self.rest(place), min(self.dice.randint(1, 40), wanted - len(found)))
        self.sent += len(found)
        return found

    def rest(self, place):
        for offset in (offset for offset in self.logs[place] if offset >= self.at[place]):
            self.at[place] = offset + 1
            error = KafkaError(KafkaError._BAD_MSG) if (*place, offset) == self.damaged else None
            yield Message(*place, offset, value=value_at(place, offset), key=b"k", error=error)
        self.at[place] = LOG_END
        yield Message(*place, LOG_END, error=KafkaError(KafkaError._PARTITION_EOF))


LOG_END = 200


def value_at(place, offset):
    return f"{place} {offset}".encode()


@pytest.mark.parametrize("seed", range(30))
def test_each_batch_gets_just_its_spans_and_an_error_stops_the_batch_that_holds_it(seed, monkeypatch):
    dice, access = random.Random(seed), Access("kafkaStream", "127.0.0.1:1", None, "1m", {}, {})
    places = [(topic, partition) for topic in dice.choice(["a", "ab"]) for partition in range(3)]
    logs = {place: sorted(dice.sample(range(LOG_END), dice.choice([20, 150, LOG_END]))) for place in places}
    damaged = (*places[1], dice.choice(logs[places[1]])) if seed % 2 else None
    lease = consumers.PooledConsumer(Scripted(dice, logs, damaged), Trouble(access), set(), consumers.Prefetches())
    monkeypatch.setattr(consumers, "connect", lambda *given: lease)
    monkeypatch.setattr(consumers, "MOST_BYTES", dice.choice([500, 10**6]))
    monkeypatch.setattr(fetching, "_CHUNK_MESSAGES", dice.choice([1, 7, 500]))
    starts = dict.fromkeys(places, 0)
    try:
        for batch in itertools.count():
            ends = {place: min(start + dice.randint(1, 45), LOG_END) for place, start in starts.items()}
            spans = [Span(*p, starts[p], ends[p], more=ends[p] < LOG_END) for p in places if starts[p] < LOG_END]
            if not spans:
                assert not damaged
                return
            fields = frozenset(["key"] if batch == 3 else [])
            fetcher = fetching.Fetcher(access, None, "topics", batch, fields)
            try:
                rows = [row for table in fetcher.fetch(spans) for row in table.to_pylist()]
            except InputError:
                # An error that comes in a gap at the end of a span may have hidden messages of that span.
                assert damaged and not [at for at in logs[places[1]] if ends[places[1]] - 1 <= at < damaged[2]]
                return
            assert all(kept.room_bytes >= 0 for one in consumers._prefetches.values() for kept in one.values())
            assert not damaged or damaged[2] >= ends[places[1]]
            assert rows == [
                {"offset": at, "value": value_at(span[:2], at), "span": number, **dict.fromkeys(fields, b"k")}
                for number, span in enumerate(spans)
                for at in logs[span[:2]]
                if span.start <= at < span.end
            ]
            # Now and then a job goes on from elsewhere, as when a batch is run again.
            starts = starts if dice.random() < 0.1 else ends
    finally:
        consumers.release(access.name)


def work_off(kafka, topic, folder, monkeypatch, master="local[1]"):
    """The rows of a backlog, and how many times a partition was asked of the broker."""
    asked, run = [], fetching._Fetch.run
    with monkeypatch.context() as patch, job(folder, master, batch_bytes=6000) as ssc:
        patch.setattr(fetching._Fetch, "run", lambda self: asked.extend(self._next) or run(self))
        rows = collect(ssc.kafkaStream(kafka.servers, topic, "json", "n bigint", metadata=["partition", "offset"]))
        ssc.processAllAvailable()
    return sorted((row["partition"], row["offset"], row["n"]) for row in rows), len(asked)


def backlog(kafka):
    topic = kafka.topic(4)
    for partition in range(4):
        kafka.send(topic, [{"n": n * partition} if n % 50 else b"\xff" for n in range(300)], partition)
    return topic, [(partition, n, n * partition) for partition in range(4) for n in range(300) if n % 50]


def test_a_backlog_is_not_fetched_again_for_each_batch(kafka, tmp_path, monkeypatch):
    (topic, wanted), others = backlog(kafka), set(consumers._prefetches)
    rows, asked = work_off(kafka, topic, tmp_path / "kept", monkeypatch)
    monkeypatch.setattr(consumers, "MOST_BYTES", 0)
    plain_rows, plain_asked = work_off(kafka, topic, tmp_path / "plain", monkeypatch)
    assert rows == plain_rows == wanted
    assert len(Checkpoint(tmp_path / "kept").rejected()) == 24
    assert asked < 0.75 * plain_asked
    gc.collect()
    assert set(consumers._prefetches) <= others


@pytest.mark.slow
def test_a_backlog_on_a_cluster(kafka, client, tmp_path, monkeypatch):
    topic, wanted = backlog(kafka)
    assert work_off(kafka, topic, tmp_path, monkeypatch, client)[0] == wanted
