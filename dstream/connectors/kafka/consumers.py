"""The consumers that a process keeps between batches, since connecting and logging in cost more than a small batch.

A consumer serves one task at a time, and is kept only if that task went well. Those that are kept are bounded in
number, and closed when their job stops, or some time after it has died.
"""

import atexit
import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from dstream.connectors.kafka.access import Access, Trouble
from dstream.connectors.kafka.prefetch import Prefetch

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

TUNING = {
    # A range is known to be there, and a fetch that waits for more holds up the next one on its connection.
    "fetch.wait.max.ms": 5,
    # A fetch that goes out before a range is seen to end is thrown away, so the queue is refilled late, and at once.
    "queued.max.messages.kbytes": 4096,
    "fetch.queue.backoff.ms": 1,
    "queued.min.messages": 2000,
}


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
    return PooledConsumer(access.connect(access.library().Consumer, trouble, settings), trouble, set(), Prefetches())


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


def kept_count() -> int:
    """How many consumers this process keeps."""
    return len(_kept)


def close_unused() -> None:
    """Close the consumers that no batch has used for a long time."""
    _close(lambda kept: time.monotonic() - kept.since_s >= KEPT_S)


def _reap() -> None:
    while _reaping.is_set():
        time.sleep(KEPT_S / 10)
        close_unused()
        with _lock:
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
