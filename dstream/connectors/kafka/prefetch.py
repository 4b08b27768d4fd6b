"""Messages that came after the end of a span, kept for the next batch so that they are not fetched twice.

A broker sends a partition's messages a megabyte at a time, wherever a span ends. A segment of them has every message
between its two offsets, and serves only a span that starts exactly where it does, so a job that has been set back or
forward never meets one. Losing a segment costs a fetch and nothing else.
"""

import threading
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dstream.connectors.kafka.offsets import Span

MOST_BYTES = 64 << 20


class Segment(NamedTuple):
    """Tables in order of `offset`, none of them empty, with all of a partition's messages from some offset to `end`."""

    end: int
    tables: list[pa.Table]

    @property
    def size(self) -> int:
        """The bytes that it keeps in memory."""
        return sum(table.get_total_buffer_size() for table in self.tables)

    def split(self, offset: int) -> tuple[list[pa.Table], list[pa.Table]]:
        """The messages before `offset`, and the others."""
        cuts = [(table, int(np.searchsorted(table["offset"].to_numpy(), offset))) for table in self.tables]
        return [table[:at] for table, at in cuts if at], [table[at:] for table, at in cuts if at < len(table)]


class _Kept(NamedTuple):
    batch: int
    size: int
    segment: Segment


class Prefetch:
    """Shared by a process's tasks that fetch the same fields for one source. It holds `MOST_BYTES` at most."""

    def __init__(self) -> None:
        self._kept: dict[tuple[str, int, int], _Kept] = {}
        self._size, self._lock = 0, threading.Lock()

    @property
    def room_bytes(self) -> int:
        """How much more it would take now."""
        return MOST_BYTES - self._size

    def take(self, spans: list[Span], batch: int) -> list[Segment]:
        """The beginning of each span, which may be nothing. What a batch before the last one left is forgotten."""
        with self._lock:
            found = [self._kept.pop(span[:3], None) for span in spans]
            self._kept = {start: kept for start, kept in self._kept.items() if kept.batch >= batch - 1}
            self._size = sum(kept.size for kept in self._kept.values())
        return [kept.segment if kept else Segment(span.start, []) for span, kept in zip(spans, found, strict=True)]

    def offer(self, span: Span, batch: int, tables: list[pa.Table]) -> None:
        """Keep the messages that follow `span`, if they fit."""
        segment = Segment(tables[-1]["offset"][-1].as_py() + 1, tables)
        with self._lock:
            if (size := segment.size) <= self.room_bytes:
                self._kept[span.topic, span.partition, span.end] = _Kept(batch, size, segment)
                self._size += size
