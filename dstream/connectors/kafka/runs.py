"""The library's message objects as Arrow columns. Only C code visits each message, and none is kept.

Each call's messages are copied at once, while they are in the processor's cache, and into memory that is soon used
again. Joining those pieces needs fresh memory, which is slow, but does not hold the interpreter's lock.
"""

import operator
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

HEADERS = pa.map_(pa.string(), pa.binary())
TIMESTAMP = pa.timestamp("us", "UTC")

_YEAR_10000_MS = 253_402_300_800_000


class MessageRun:
    """Messages of one partition that came one after another. They become one table at the end of the list `into`."""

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
        """Make the table."""
        columns = {field: pa.concat_arrays(pieces) for field, pieces in self._pieces.items()}
        self.into.append(pa.table({"offset": np.concatenate(self._offsets), **columns}))


def _bytes(values: Iterator[bytes | None]) -> pa.Array:
    return pa.array(list(values), pa.binary())


def _timestamps(values: Iterator[tuple[int, int]]) -> pa.Array:
    ms = np.fromiter(map(operator.itemgetter(1), values), np.int64)
    return pa.array(ms * 1000, TIMESTAMP, mask=(ms < 0) | (ms >= _YEAR_10000_MS))


def _headers(values: Iterator[Any]) -> pa.Array:
    """A name may be repeated, and a map's key may not."""
    return pa.array([dict(pairs or ()) for pairs in values], HEADERS)


_COLUMNS: dict[str, Callable[[Iterator[Any]], pa.Array]] = {
    "value": _bytes,
    "key": _bytes,
    "timestamp": _timestamps,
    "headers": _headers,
}
