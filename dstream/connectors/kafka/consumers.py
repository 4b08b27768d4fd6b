"""What a process keeps between batches: consumers, which cost more to connect than a small batch, and prefetches.

A consumer serves one task at a time, and is kept only if that task went well. Those that are kept are bounded in
number, and closed when their job stops, or some time after it has died.

Messages that came after the end of a span are kept for the next batch, so that they are not fetched twice.
A broker sends a partition's messages a megabyte at a time, wherever a span ends. A segment of them has every message
between its two offsets, and serves only a span that starts exactly where it does, so a job that has been set back or
forward never meets one. Losing a segment costs a fetch and nothing else.
"""

import atexit
import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dstream.connectors.kafka.access import Access, Trouble
from dstream.connectors.kafka.offsets import Span

FIXED = {
    "isolation.level": "read_committed",
    "auto.offset.reset": "error",
    "enable.auto.commit": "false",
    "enable.auto.offset.store": "false",
    "enable.partition.eof": "true",
}
REFUSED = {"group.id": "Pass it as group=...", "auto.commit.enable": "To show offsets to other tools, pass group=..."}

MOST_KEPT = 32
KEPT_S = 300.0
MOST_BYTES = 64 << 20

TUNING = {
    # A range is known to be there, and a fetch that waits for more holds up the next one on its connection.
    "fetch.wait.max.ms": 5,
    # A fetch that goes out before a range is seen to end is thrown away, so the queue is refilled late, and at once.
    "queued.max.messages.kbytes": 4096,
    "fetch.queue.backoff.ms": 1,
    "queued.min.messages": 2000,
}


class Segment(NamedTuple):
    """Tables in order of `offset`, none of them empty, with all of a partition's messages from some offset to `end`."""

    end: int
    tables: list[pa.Table]
    batch: int = 0
    size: int = 0

    def split(self, offset: int) -> tuple[list[pa.Table], list[pa.Table]]:
        """The messages before `offset`, and the others."""
        cuts = [(table, int(np.searchsorted(table["offset"].to_numpy(), offset))) for table in self.tables]
        return [table[:at] for table, at in cuts if at], [table[at:] for table, at in cuts if at < len(table)]


class Prefetch:
    """Shared by a process's tasks that fetch the same fields for one source. It holds `MOST_BYTES` at most."""

    def __init__(self) -> None:
        self._kept: dict[tuple[Any, ...], Segment] = {}
        self._size, self._lock = 0, threading.Lock()

    @property
    def room_bytes(self) -> int:
        """How much more it would take now."""
        return MOST_BYTES - self._size

    def take(self, spans: list[Span], batch: int) -> list[Segment]:
        """The beginning of each span, which may be nothing. What a batch before the last one left is forgotten."""
        with self._lock:
            found = [self._kept.pop((*span[:3], span.epoch), Segment(span.start, [])) for span in spans]
            self._kept = {start: kept for start, kept in self._kept.items() if kept.batch >= batch - 1}
            self._size = sum(kept.size for kept in self._kept.values())
        return found

    def offer(self, span: Span, batch: int, end: int, tables: list[pa.Table]) -> None:
        """Keep the messages that follow `span`, up to `end`, if they fit. A new leader may have others there."""
        size = sum(table.get_total_buffer_size() for table in tables)
        with self._lock:
            if size <= self.room_bytes:
                self._kept[span.topic, span.partition, span.end, span.epoch] = Segment(end, tables, batch, size)
                self._size += size


class Prefetches(dict[frozenset[str], Prefetch]):
    """A class of its own, since a plain dict cannot be referred to weakly."""


class PooledConsumer(NamedTuple):
    """A consumer, what has gone wrong with its connections, and the topics that it has looked up.

    `prefetches`, by fields, are shared with the other consumers of its source, and go when the last of them does.
    """

    consumer: Any
    trouble: Trouble
    known: set[str]
    prefetches: Prefetches


class _Kept(NamedTuple):
    owner: str
    topics: str
    lease: PooledConsumer
    since_s: float


_kept: list[_Kept] = []
_prefetches = weakref.WeakValueDictionary[tuple[str, str], Prefetches]()
_lock = threading.Lock()
_reaping = threading.Event()


def connect(access: Access, group: str | None) -> PooledConsumer:
    """A new consumer. It never joins its group, though the library wants one named."""
    trouble = Trouble(access)
    settings = {**TUNING, "group.id": group or "dstream"}
    consumer = access.connect(access.library().Consumer, trouble, settings, trouble.watching())
    return PooledConsumer(consumer, trouble, set(), Prefetches())


@contextlib.contextmanager
def borrow(access: Access, group: str | None, topics: str) -> Iterator[PooledConsumer]:
    """`topics` has their ids and partition counts, so that no consumer is used on what it knew of an older topic."""
    with _lock:
        shared = _prefetches.setdefault((access.name, topics), Prefetches())
        found = next((kept for kept in reversed(_kept) if kept[:2] == (access.name, topics)), None)
        if found:
            _kept.remove(found)
    lease = found.lease if found else connect(access, group)._replace(prefetches=shared)
    try:
        yield lease
    except BaseException:
        lease.consumer.close()
        raise
    lease.trouble.forget()
    with _lock:
        _kept.append(_Kept(access.name, topics, lease, time.monotonic()))
        oldest = _kept[:-MOST_KEPT]
        if not _reaping.is_set():
            _reaping.set()
            threading.Thread(target=_reap, name="dstream-kafka-consumers", daemon=True).start()
    _close(oldest.__contains__)


def release(owner: str) -> None:
    """Close this process's consumers for one source."""
    _close(lambda kept: kept.owner == owner)


def close_unused() -> None:
    """Close the consumers that no batch has used for a long time."""
    _close(lambda kept: time.monotonic() - kept.since_s >= KEPT_S)


def _reap() -> None:
    while _reaping.is_set():
        time.sleep(KEPT_S / 10)
        close_unused()
        with _lock:
            for kept in _kept:
                with contextlib.suppress(Exception):  # Its next task meets whatever it was.
                    kept.lease.consumer.poll(0)  # Or its statistics would pile up.
            if not _kept:
                _reaping.clear()
                return


def _close(chosen: Callable[[_Kept], bool]) -> None:
    with _lock:
        closing = list(filter(chosen, _kept))
        _kept[:] = [kept for kept in _kept if kept not in closing]
    for kept in closing:
        kept.lease.consumer.close()


atexit.register(_close, lambda kept: True)
