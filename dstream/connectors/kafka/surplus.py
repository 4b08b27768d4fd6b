"""Messages that came after the end of a span, kept for the next batch so that they are not fetched twice.

A broker sends a partition's messages a megabyte at a time, wherever a span ends. A stretch of them has every message
between its two offsets, and serves only a span that starts exactly where it does, so a job that has been set back or
forward never meets one. Losing a stretch costs a fetch and nothing else.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dstream.connectors.kafka.offsets import Span

MOST_BYTES = 32 << 20


class Stretch(NamedTuple):
    """Tables in order of `offset`, none of them empty, with all of a partition's messages from some offset to `end`."""

    end: int
    tables: list[pa.Table]

    def split(self, offset: int) -> tuple[list[pa.Table], list[pa.Table]]:
        """The messages before `offset`, and the others."""
        cuts = [(table, int(np.searchsorted(table["offset"].to_numpy(), offset))) for table in self.tables]
        return [table[:at] for table, at in cuts if at], [table[at:] for table, at in cuts if at < len(table)]


class Surplus:
    """One consumer's, and so used by one task at a time. It holds about `MOST_BYTES` at most."""

    def __init__(self) -> None:
        self._stretches: dict[tuple[str, int, int], tuple[int, Stretch]] = {}
        self._fields: frozenset[str] = frozenset()
        self.room_bytes = MOST_BYTES

    def worth(self, spans: Iterable[Span]) -> tuple[int, int]:
        """Greatest for the consumer that has most of these spans, and then least of what other tasks may want."""
        return sum(span[:3] in self._stretches for span in spans), -len(self._stretches)

    def take(self, spans: list[Span], batch: int, fields: frozenset[str]) -> list[Stretch]:
        """The beginning of each span, which may be nothing. What the last batch did not leave is forgotten."""
        if fields != self._fields:
            self._fields, self._stretches = fields, {}
        found = [self._stretches.pop(span[:3], (batch, Stretch(span.start, [])))[1] for span in spans]
        self._stretches = {start: kept for start, kept in self._stretches.items() if kept[0] >= batch - 1}
        self.room_bytes = MOST_BYTES
        for _, stretch in self._stretches.values():
            self.charge(stretch.tables)
        return found

    def charge(self, tables: Iterable[pa.Table]) -> None:
        """Count tables that are going to be kept."""
        self.room_bytes -= sum(table.get_total_buffer_size() for table in tables)

    def keep(self, span: Span, batch: int, stretch: Stretch) -> None:
        """What follows `span`."""
        self._stretches[span.topic, span.partition, span.end] = batch, stretch
