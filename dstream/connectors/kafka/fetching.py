"""Spans of offsets as a table of messages, in the order of the spans and then of the offsets.

A span is done once its last offset, a later one or the partition's end has come: never by a count, as offsets have
gaps. No error is read past, since the library may skip the messages that caused it.
"""

import itertools
import operator
import time
from collections.abc import Callable, Collection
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

_CHUNK_MESSAGES = 600
"""With more alive at once, Python's cycle collector runs over them, which doubles the cost of reading."""

_RUN_BYTES = 1 << 20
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


class _Run:
    """Messages of one span that came one after another. Only C code visits each one."""

    def __init__(self, kind: Any, number: int, fields: Collection[str]) -> None:
        self.number, self.count = number, 0
        self._offsets: list[Any] = []
        self._getters = {field: getattr(kind, field) for field in _COLUMNS if field == "value" or field in fields}
        self._values: dict[str, list[Any]] = {field: [] for field in self._getters}

    def add(self, messages: list[Any], at: Any) -> None:
        self._offsets.append(at)
        self.count += len(messages)
        for field, getter in self._getters.items():
            found = map(getter, messages)
            self._values[field] += map(operator.itemgetter(1), found) if field == "timestamp" else found

    def table(self) -> pa.Table:
        places = {"span": np.full(self.count, self.number, np.int32), "offset": np.concatenate(self._offsets)}
        return pa.table({**places, **{field: _COLUMNS[field](values) for field, values in self._values.items()}})


class _Fetch:
    def __init__(self, fetcher: Fetcher, lease: Lease, spans: list[Span]) -> None:
        self._fetcher, self._access, self._kafka = fetcher, fetcher.access, fetcher.access.library()
        self._consumer, self._trouble, self._spans = lease.consumer, lease.trouble, spans
        self._numbers = {(span.topic, span.partition): number for number, span in enumerate(spans)}
        self._one_topic = len({span.topic for span in spans}) == 1
        self._most = max(1, _RUN_BYTES // max(span.message_bytes for span in spans))
        self._next = {number: span.start for number, span in enumerate(spans)}
        self._left = sum(span.end - span.start for span in spans)
        self._run: _Run | None = None
        self._found: list[list[pa.Table]] = [[] for _ in spans]

    def run(self) -> list[pa.Table]:
        self._consumer.assign([self._kafka.TopicPartition(*span[:3]) for span in self._spans])
        deadline = time.monotonic() + self._access.timeout_s
        while before := self._left:
            # The call returns early only once it has as many messages as it was asked for.
            self._sort(self._consumer.consume(min(_CHUNK_MESSAGES, self._most, before), _WAIT_S))
            if self._left < before:
                deadline = time.monotonic() + self._access.timeout_s
            elif time.monotonic() > deadline:
                raise self._trouble.silence(f"send {offsets.describe(map(self._rest, self._next))}")
            else:
                self._trouble.check()
        self._end_run()
        return [table for tables in self._found for table in tables]

    def _sort(self, messages: list[Any]) -> None:
        """In order, since an error counts unless its span was done before it."""
        start = 0
        if any(map(error_of := self._kafka.Message.error, messages)):
            for at in itertools.compress(itertools.count(), map(error_of, messages)):
                self._part(messages[start:at])
                self._hear(messages[at])
                start = at + 1
        self._part(messages[start:] if start else messages)

    def _part(self, messages: list[Any]) -> None:
        kind = self._kafka.Message
        if self._one_topic and len(set(map(kind.partition, messages))) == 1:
            self._take(messages)
            return
        for _, of_topic in itertools.groupby(messages, kind.topic):
            for _, of_partition in itertools.groupby(of_topic, kind.partition):
                self._take(list(of_partition))

    def _take(self, messages: list[Any]) -> None:
        number = self._numbers[messages[0].topic(), messages[0].partition()]
        if number not in self._next:
            return
        first, last, kind = messages[0].offset(), messages[-1].offset(), self._kafka.Message
        if last - first == len(messages) - 1:
            at = np.arange(first, last + 1, dtype=np.int64)
        else:
            at = np.fromiter(map(kind.offset, messages), np.int64, len(messages))
        if first < self._next[number] or last >= self._spans[number].end:
            wanted = slice(*np.searchsorted(at, [self._next[number], self._spans[number].end]))
            messages, at = messages[wanted], at[wanted]
        if messages:
            if self._run is None or self._run.number != number or self._run.count >= self._most:
                self._end_run()
                self._run = _Run(kind, number, self._fetcher.fields)
            self._run.add(messages, at)
        self._reach(number, last + 1)

    def _end_run(self) -> None:
        if self._run:
            self._found[self._run.number].append(self._run.table())

    def _reach(self, number: int, offset: int) -> None:
        span, before = self._spans[number], self._next[number]
        self._next[number] = reached = min(max(before, offset), span.end)
        self._left -= reached - before
        if reached == span.end:
            del self._next[number]
            self._consumer.incremental_unassign([self._kafka.TopicPartition(span.topic, span.partition)])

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


def _bytes(values: list[bytes | None]) -> pa.Array:
    return pa.array(values, pa.binary())


def _timestamps(values: list[int]) -> pa.Array:
    ms = np.array(values, np.int64)
    return pa.array(ms * 1000, TIMESTAMP, mask=(ms < 0) | (ms >= _YEAR_10000_MS))


def _headers(values: list[Any]) -> pa.Array:
    return pa.array(
        [dict(pairs or ()) for pairs in values], HEADERS
    )  # A name may be repeated, and a map's key may not.


_COLUMNS: dict[str, Callable[[list[Any]], pa.Array]] = {
    "value": _bytes,
    "key": _bytes,
    "timestamp": _timestamps,
    "headers": _headers,
}
