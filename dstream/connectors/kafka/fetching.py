"""Spans of offsets as a table of messages, in the order of the spans and then of the offsets.

A span is done once its last offset, a later one or the partition's end has come: never by a count, as offsets have
gaps. No error is read past, since the library may skip the messages that caused it.
Where a backlog follows a span, the rest of the broker's answer for that partition is kept as prefetched messages.
A broker is given up on only if it has sent nothing for the timeout. Aborted messages count, though none is delivered.
"""

import contextlib
import itertools
import operator
import threading
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from operator import countOf
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.connectors.kafka import consumers, offsets
from dstream.connectors.kafka.access import Access
from dstream.connectors.kafka.consumers import PooledConsumer, Prefetch
from dstream.connectors.kafka.offsets import Span
from dstream.core import codes

HEADERS = pa.map_(pa.string(), pa.binary())
TIMESTAMP = pa.timestamp("us", "UTC")

_YEAR_10000_MS = 253_402_300_800_000

_CHUNK_MESSAGES = 600
"""With over 700 alive at once, Python's cycle collector runs over them, which doubles the cost of reading."""

_RUN_BYTES = 1 << 20
_WAIT_S = 0.02
_TURN_S = 0.05
_PERMANENT = ("TOPIC_AUTHORIZATION_FAILED", "_BAD_COMPRESSION", "_BAD_MSG", "_NOT_IMPLEMENTED", "MSG_SIZE_TOO_LARGE")

_turns = threading.Lock()


class MessageRun:
    """Messages of one partition that came one after another. They become one table at the end of the list `into`.

    Only C code visits each message, and none is kept. Each call's messages are copied at once, while they are in the
    processor's cache, and into memory that is soon used again. Joining those pieces needs fresh memory, which is slow,
    but does not hold the interpreter's lock.
    """

    def __init__(self, kind: Any, fields: Collection[str], into: list[pa.Table]) -> None:
        self.into, self.size = into, 0
        self._offsets: list[Any] = []
        self._getters = {field: getattr(kind, field) for field in _COLUMNS if field == "value" or field in fields}
        self._pieces: dict[str, list[pa.Array]] = {field: [] for field in self._getters}

    def add(self, messages: list[Any], offsets: Any) -> int:
        """Returns the bytes that they take."""
        size: int = offsets.nbytes
        self._offsets.append(offsets)
        for field, getter in self._getters.items():
            self._pieces[field].append(piece := _COLUMNS[field](map(getter, messages)))
            size += piece.get_total_buffer_size()
        self.size += size
        return size

    def finish(self) -> None:
        columns = {field: pa.concat_arrays(pieces) for field, pieces in self._pieces.items()}
        self.into.append(pa.table({"offset": np.concatenate(self._offsets), **columns}))


def _bytes(values: Iterator[Any]) -> pa.Array:
    return pa.array(list(values), pa.binary())


def _timestamps(values: Iterator[Any]) -> pa.Array:
    ms = np.fromiter(map(operator.itemgetter(1), values), np.int64)
    return pa.array(ms * 1000, TIMESTAMP, mask=(ms < 0) | (ms >= _YEAR_10000_MS))


def _headers(values: Iterator[Any]) -> pa.Array:
    """A name may be repeated, and a map's key may not."""
    return pa.array([dict(pairs or ()) for pairs in values], HEADERS)


_COLUMNS = {"value": _bytes, "key": _bytes, "timestamp": _timestamps, "headers": _headers}


@dataclass(frozen=True)
class Fetcher:
    """For one batch. Its tables have `span`, `offset` and `value`, and the `fields`: key, timestamp or headers."""

    access: Access
    group: str | None
    topics: str
    batch: int
    fields: frozenset[str]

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
                raise codes.SERVICE_UNAVAILABLE(f"{self.access} could not be read: {self.access.say(error)}") from None


class _Fetch:
    """`_next` has the spans that are assigned: those not done, and one that is `_lingering` past its end."""

    def __init__(self, fetcher: Fetcher, lease: PooledConsumer, spans: list[Span]) -> None:
        self._fetcher, self._access, self._kafka = fetcher, fetcher.access, fetcher.access.library()
        self._consumer, self._trouble, self._spans = lease.consumer, lease.trouble, spans
        self._numbers = {(span.topic, span.partition): number for number, span in enumerate(spans)}
        self._one_topic = len({span.topic for span in spans}) == 1
        self._most = max(1, _RUN_BYTES // max(span.message_bytes for span in spans))
        self._runs: list[MessageRun] = []
        self._lingering: int | None = None
        self._prefetch = lease.prefetches.setdefault(fetcher.fields, Prefetch())
        had = self._prefetch.take(spans, fetcher.batch)
        self._next = {number: segment.end for number, segment in enumerate(had) if segment.end < spans[number].end}
        self._empty_to = [segment.end for segment in had]
        self._left = sum(spans[number].end - start for number, start in self._next.items())
        halves = [segment.split(span.end) for segment, span in zip(had, spans, strict=True)]
        self._found, self._beyond = zip(*halves, strict=True)
        self._room_bytes = self._prefetch.room_bytes - sum(table.nbytes for _, rest in halves for table in rest)

    def run(self) -> list[pa.Table]:
        self._consumer.assign([self._kafka.TopicPartition(*self._rest(number)[:3]) for number in self._next])
        deadline = time.monotonic() + self._access.timeout_s
        while before := self._left:
            if self._consume(_WAIT_S):
                with _turn():
                    while self._consume(0):
                        pass
            for run in self._runs:
                run.finish()
            self._runs = []
            if self._left < before or self._trouble.has_received():
                deadline = time.monotonic() + self._access.timeout_s
            elif time.monotonic() > deadline:
                raise self._trouble.silence(f"send {offsets.describe(map(self._rest, self._next))}")
            else:
                self._trouble.check()
        self._stop_lingering()
        for span, tables, empty_to in zip(self._spans, self._beyond, self._empty_to, strict=True):
            end = tables[-1]["offset"][-1].as_py() + 1 if tables else empty_to
            if span.more and end > span.end:
                self._prefetch.offer(span, self._fetcher.batch, end, tables)
        return [
            table.append_column("span", pa.array(np.full(len(table), number, np.int32)))
            for number, tables in enumerate(self._found)
            for table in tables
        ]

    def _consume(self, wait_s: float) -> bool:
        """Whether more may be waiting. The library returns early only once it has as many as it was asked for."""
        wanted = min(_CHUNK_MESSAGES, self._most, self._left if self._lingering is None else _CHUNK_MESSAGES)
        self._sort(messages := self._consumer.consume(wanted, wait_s))
        return len(messages) == wanted and self._left > 0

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
        kind, count = self._kafka.Message, len(messages)
        if count and self._one_topic and countOf(map(kind.partition, messages), messages[0].partition()) == count:
            self._take(messages)
            return
        for _, of_topic in itertools.groupby(messages, kind.topic):
            for _, of_partition in itertools.groupby(of_topic, kind.partition):
                self._take(list(of_partition))

    def _take(self, messages: list[Any]) -> None:
        number = self._numbers[messages[0].topic(), messages[0].partition()]
        if number not in self._next:
            return
        if number != self._lingering:
            self._stop_lingering()
        first, last, kind = messages[0].offset(), messages[-1].offset(), self._kafka.Message
        if last - first == len(messages) - 1:
            at = np.arange(first, last + 1, dtype=np.int64)
        else:
            at = np.fromiter(map(kind.offset, messages), np.int64, len(messages))
        span, start = self._spans[number], self._next[number]
        if is_newer := _is_newer(messages[-1], span):
            self._require_same_log(span, messages)
        keeps = span.more and not is_newer
        if start <= first and last < span.end:
            self._add(number, messages, at, is_prefetch=False)
        else:
            low, high = np.searchsorted(at, [start, max(start, span.end)])
            self._add(number, messages[low:high], at[low:high], is_prefetch=False)
            if keeps and self._room_bytes > 0:
                self._add(number, messages[high:], at[high:], is_prefetch=True)
        self._reach(number, last + 1, linger=keeps and self._room_bytes > 0)

    def _require_same_log(self, span: Span, messages: list[Any]) -> None:
        first = next(message.offset() for message in messages if _is_newer(message, span))
        if first < span.end:
            raise offsets.lost([offsets.truncated(span._replace(start=first))], self._fetcher.batch)

    def _add(self, number: int, messages: list[Any], at: Any, *, is_prefetch: bool) -> None:
        if messages:
            into = (self._beyond if is_prefetch else self._found)[number]
            if not self._runs or self._runs[-1].into is not into or self._runs[-1].size >= _RUN_BYTES:
                self._runs.append(MessageRun(self._kafka.Message, self._fetcher.fields, into))
            size = self._runs[-1].add(messages, at)
            self._room_bytes -= size if is_prefetch else 0

    def _reach(self, number: int, offset: int, *, linger: bool) -> None:
        end, before = self._spans[number].end, self._next[number]
        self._next[number] = reached = max(before, offset)
        self._left -= min(reached, end) - min(before, end)
        if reached >= end and linger:
            self._lingering = number
        elif reached >= end:
            self._unassign(number)

    def _stop_lingering(self) -> None:
        if self._lingering is not None:
            self._unassign(self._lingering)

    def _unassign(self, number: int) -> None:
        """The library drops what it still holds of that partition."""
        del self._next[number]
        self._lingering = None if number == self._lingering else self._lingering
        self._consumer.incremental_unassign([self._kafka.TopicPartition(*self._spans[number][:2])])

    def _rest(self, number: int) -> Span:
        return self._spans[number]._replace(start=self._next[number])

    def _hear(self, event: Any) -> None:
        name, number = event.error().name(), self._numbers.get((event.topic(), event.partition()))
        self._stop_lingering()  # Prefetched messages must have no gap.
        if name == "GROUP_AUTHORIZATION_FAILED" or (number is not None and number not in self._next):
            return  # Reading needs no group, and what lies past a span is a later batch's concern.
        if name == "_PARTITION_EOF" and number is not None:
            self._empty_to[number] = event.offset()  # Or each batch would fetch the rest of an aborted transaction.
            self._reach(number, event.offset(), linger=False)
            return
        if name == "_AUTO_OFFSET_RESET" and number is not None:
            place = self._kafka.TopicPartition(event.topic(), event.partition())
            held = self._consumer.get_watermark_offsets(place, self._access.timeout_s)
            if losses := held and offsets.missing(self._rest(number), *held):
                raise offsets.lost(losses, self._fetcher.batch)
        what = offsets.describe(map(self._rest, self._next if number is None else [number]))
        code = codes.READ_FAILED if name in _PERMANENT else codes.SERVICE_UNAVAILABLE
        raise code(f"{self._access} could not send {what}: {self._access.say(event.error())}")


def _is_newer(message: Any, span: Span) -> bool:
    """Whether it was written under a leader that came after the span was planned."""
    return span.epoch is not None and (message.leader_epoch() or 0) > span.epoch


@contextlib.contextmanager
def _turn() -> Iterator[None]:
    """Threads that all have messages waiting take turns, as handing the interpreter over at each call costs more.

    It is only for speed, so none waits long.
    """
    has_turn = _turns.acquire(timeout=_TURN_S)
    try:
        yield
    finally:
        if has_turn:
            _turns.release()
