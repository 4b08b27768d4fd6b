"""Spans of offsets as a table of messages, in the order of the spans and then of the offsets.

A span is done once its last offset, a later one or the partition's end has come: never by a count, as offsets have
gaps. No error is read past, since the library may skip the messages that caused it.
"""

import itertools
import operator
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.connectors.kafka import consumers, offsets
from dstream.connectors.kafka.access import Access
from dstream.connectors.kafka.consumers import Lease
from dstream.connectors.kafka.offsets import Span
from dstream.core.errors import InputError, Unavailable

HEADERS = pa.map_(pa.string(), pa.binary())
TIMESTAMP = pa.timestamp("us", "UTC")

_CHUNK_MESSAGES = 10_000
_CHUNK_BYTES = 8 << 20
_WAIT_S = 0.02
_YEAR_10000_MS = 253_402_300_800_000
_PERMANENT = ("TOPIC_AUTHORIZATION_FAILED", "_BAD_COMPRESSION", "_BAD_MSG", "_NOT_IMPLEMENTED", "MSG_SIZE_TOO_LARGE")


@dataclass(frozen=True)
class Fetcher:
    """For one batch. Its tables have `span`, `offset` and `value`, and the `fields`: key, timestamp or headers."""

    access: Access
    group: str | None
    topics: str
    batch: int
    fields: Collection[str] = ()

    def fetch(self, spans: list[Span]) -> list[pa.Table]:
        """Tables that each hold messages of one span. No two spans may be of one partition."""
        kafka = self.access.library()
        with consumers.borrow(self.access, self.group, self.topics) as lease:
            for topic in {span.topic for span in spans} - lease.known:
                self.access.introduce(lease.consumer, topic)
                lease.known.add(topic)
            try:
                return _Fetch(self, lease, spans).run()
            except kafka.KafkaException as error:
                raise Unavailable(f"{self.access} could not be read: {self.access.say(error)}") from None


class _Fetch:
    def __init__(self, fetcher: Fetcher, lease: Lease, spans: list[Span]) -> None:
        self._fetcher, self._access, self._kafka = fetcher, fetcher.access, fetcher.access.library()
        self._consumer, self._trouble, self._spans = lease.consumer, lease.trouble, spans
        self._numbers = {(span.topic, span.partition): number for number, span in enumerate(spans)}
        self._topics = {topic: number for number, topic in enumerate({span.topic for span in spans})}
        self._next = {number: span.start for number, span in enumerate(spans)}
        self._found: list[list[pa.Table]] = [[] for _ in spans]

    def run(self) -> list[pa.Table]:
        self._consumer.assign([self._kafka.TopicPartition(*span[:3]) for span in self._spans])
        most = max(1, min(_CHUNK_MESSAGES, _CHUNK_BYTES // max(span.message_bytes for span in self._spans)))
        deadline = time.monotonic() + self._access.timeout_s
        while self._next:
            before = dict(self._next)
            # The call returns early only once it has as many messages as it was asked for.
            wanted = min(most, sum(self._spans[number].end - at for number, at in before.items()))
            messages = self._consumer.consume(wanted, _WAIT_S)
            errors = list(map(self._kafka.Message.error, messages))
            self._take(list(itertools.compress(messages, map(operator.not_, errors))) if any(errors) else messages)
            for event in itertools.compress(messages, errors):
                self._hear(event)
            if done := [self._spans[number] for number in before if number not in self._next]:
                self._consumer.incremental_unassign([self._kafka.TopicPartition(*span[:2]) for span in done])
            if self._next != before:
                deadline = time.monotonic() + self._access.timeout_s
            elif time.monotonic() > deadline:
                raise self._trouble.silence(f"send {offsets.describe(map(self._rest, self._next))}")
            else:
                self._trouble.check()
        return [table for tables in self._found for table in tables]

    def _take(self, messages: list[Any]) -> None:
        """Messages come in runs, each from one partition. Only C code visits each one."""
        if not messages:
            return
        kind, count = self._kafka.Message, len(messages)
        places, at = (_integers(map(field, messages), count) for field in (kind.partition, kind.offset))
        if len(self._topics) > 1:
            places += _integers(map(self._topics.__getitem__, map(kind.topic, messages)), count) << 32
        table = pa.table({"offset": at, **dict(self._columns(messages))})
        for first, last in itertools.pairwise([0, *(np.flatnonzero(np.diff(places)) + 1), count]):
            number = self._numbers[messages[first].topic(), messages[first].partition()]
            if number in self._next:
                start, end = first + np.searchsorted(at[first:last], [self._next[number], self._spans[number].end])
                if end > start:
                    numbers = pa.array(np.full(end - start, number, np.int32))
                    self._found[number].append(table.slice(start, end - start).append_column("span", numbers))
                self._reach(number, int(at[last - 1]) + 1)

    def _columns(self, messages: list[Any]) -> Iterator[tuple[str, pa.Array]]:
        kind, fields = self._kafka.Message, self._fetcher.fields
        yield "value", pa.array(list(map(kind.value, messages)), pa.binary())
        if "key" in fields:
            yield "key", pa.array(list(map(kind.key, messages)), pa.binary())
        if "timestamp" in fields:
            ms = _integers(map(operator.itemgetter(1), map(kind.timestamp, messages)), len(messages))
            yield "timestamp", pa.array(ms * 1000, TIMESTAMP, mask=(ms < 0) | (ms >= _YEAR_10000_MS))
        if "headers" in fields:  # A name may be repeated, and a map's key may not.
            yield "headers", pa.array([dict(pairs or ()) for pairs in map(kind.headers, messages)], HEADERS)

    def _reach(self, number: int, offset: int) -> None:
        if offset >= self._spans[number].end:
            del self._next[number]
        else:
            self._next[number] = max(self._next[number], offset)

    def _rest(self, number: int) -> Span:
        return self._spans[number]._replace(start=self._next[number])

    def _hear(self, event: Any) -> None:
        name, number = event.error().name(), self._numbers.get((event.topic(), event.partition()))
        if name == "GROUP_AUTHORIZATION_FAILED" or (number is not None and number not in self._next):
            return  # Reading needs no group, and what lies past a span is a later batch's concern.
        if name == "_PARTITION_EOF" and number is not None:
            self._reach(number, event.offset())
            return
        if name == "_AUTO_OFFSET_RESET" and number is not None:
            place = self._kafka.TopicPartition(event.topic(), event.partition())
            held = self._consumer.get_watermark_offsets(place, self._access.timeout_s)
            if losses := held and offsets.missing(self._rest(number), *held):
                raise offsets.lost(losses, self._fetcher.batch)
        what = offsets.describe(map(self._rest, self._next if number is None else [number]))
        kind = InputError if name in _PERMANENT else Unavailable
        raise kind(f"{self._access} could not send {what}: {self._access.say(event.error())}")


def _integers(values: Iterable[int], count: int) -> Any:
    return np.fromiter(values, np.int64, count)
