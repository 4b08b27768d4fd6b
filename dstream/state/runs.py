"""A run: one immutable Arrow IPC file of state rows and tombstones, sorted by hash and then subkeys.

For each due column it also holds that column sorted (`<column>_at`) and the row that each such time belongs to
(`<column>_row`), so that what is due is found by binary search.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dstream.core.columns import DELETED
from dstream.core.hashing import SLOTS, Hashes, Indices
from dstream.core.matching import bisect, column, expand, hash_ranges, hashes_of, same_keys
from dstream.core.task import BatchInfo, Task
from dstream.state.cache import CACHE
from dstream.state.layout import Layout
from dstream.state.manifest import RunRef
from dstream.state.pages import worker_memory

Bounds = tuple[NDArray[np.int64], NDArray[np.int64]]

_NEVER = np.iinfo(np.int64).max
_BULK_PARTS = 32
_FEW_CANDIDATES = 16
"""Up to about so many rows for each key, testing them all costs less than searching among them."""
_SMALL_BYTES, _LARGE_BYTES = 16 << 10, 1 << 20


class Run:
    """The rows of one run that lie in its reference's slots."""

    def __init__(self, ref: RunRef, layout: Layout, batch: BatchInfo) -> None:
        self._file: pa.Table = CACHE.read(batch, ref.name, ref.crc32, _parse)
        self._layout, self._ref = layout, ref
        hashes = hashes_of(self._file)
        self._start = int(np.searchsorted(hashes, np.uint64(ref.low << 32))) if ref.low else 0
        self._end = len(hashes) if ref.high == SLOTS else int(np.searchsorted(hashes, np.uint64(ref.high << 32)))
        self._hashes = hashes[self._start : self._end]

    def all(self) -> pa.Table:
        if worker_memory() and self._ref.size > _LARGE_BYTES:
            # A reader of slices of many files would have them all resident, in pages of up to 2 MB for each column.
            return self.take(np.arange(self._start, self._end))
        return self._layout.conform(self._file.slice(self._start, self._end - self._start))

    def find(self, hashes: Hashes, bounds: Sequence[Bounds], last_of: pa.Table | None) -> tuple[Indices, Indices]:
        """Each pair of one of `hashes` and a row that has it, with leading subkeys within its inclusive bounds.

        Only the last of `bounds` may be wider than one value. Given the keys as `last_of`, all but the last row of
        each may be left out.
        """
        asked, starts, ends = hash_ranges(self._hashes, hashes)
        starts, ends = starts + self._start, ends + self._start
        if bounds and last_of is None and (ends - starts).sum() <= _FEW_CANDIDATES * (len(asked) + _FEW_CANDIDATES):
            ranges, found = expand(starts, ends)
            asked = asked[ranges]
            for name, (low, high) in zip(self._layout.subkeys, bounds, strict=False):
                subkeys = column(self._file, name).take(found)
                inside = (low.take(asked) <= subkeys) & (subkeys <= high.take(asked))
                asked, found = asked[inside], found[inside]
            return asked, found
        for name, (low, high) in zip(self._layout.subkeys, bounds, strict=False):
            subkeys = column(self._file, name)
            starts, ends = bisect(subkeys, starts, ends, low[asked]), bisect(subkeys, starts, ends, high[asked] + 1)
            if not (filled := starts < ends).all():
                asked, starts, ends = asked[filled], starts[filled], ends[filled]
        if last_of is not None:  # Where the last row is another key's, of the same hash, the whole range is searched.
            own = same_keys(last_of, asked, self._file, ends - 1, self._layout.keys)
            starts[own] = ends[own] - 1
        ranges, found = expand(starts, ends)
        return asked[ranges], found

    def due(self, clock: str, until: int) -> tuple[pa.Table, RunRef]:
        """The rows that have fallen due since the last call, and the reference with its times moved on."""
        times = column(self._file, f"{clock}_at")
        first, last = np.searchsorted(times, self._ref.due(clock) or 0), np.searchsorted(times, until, "right")
        rows = column(self._file, f"{clock}_row")[first:last]
        following = self._ref.with_due(clock, *_next_times(times, int(last)))
        return self.take(np.sort(rows[(self._start <= rows) & (rows < self._end)])), following

    def take(self, rows: Indices) -> pa.Table:
        """The rows at these places in the file."""
        if self._file.schema.equals(self._layout.stored):
            return self._file.take(rows)
        names = self._file.schema.names
        wanted = [name for name in self._layout.stored.names if name in names]
        return self._layout.conform(self._file.select(wanted).take(rows))


def write_run(task: Task, layout: Layout, rows: pa.Table, layer: int, slots: tuple[int, int]) -> RunRef:
    """Write sorted, distinct rows of the layout's `stored` columns."""
    dead, next_times = sum(chunk.true_count for chunk in rows[DELETED].chunks), {}
    for clock in layout.clocks:
        times = pc.fill_null(rows[clock], _NEVER).to_numpy()
        order = np.argsort(times, kind="stable")
        rows = rows.append_column(f"{clock}_at", pa.array(times[order])).append_column(f"{clock}_row", pa.array(order))
        next_times[clock] = _next_times(times[order], 0)
    data = _serialise(rows.combine_chunks())
    name, crc32 = CACHE.write(task, "arrow", data, _parse, behind=True)
    ref = RunRef(name, layer, *slots, slots[1] - slots[0], rows.num_rows, dead, data.size, crc32, None, None)
    for clock, (due, bulk) in next_times.items():
        ref = ref.with_due(clock, due, bulk)
    return ref


def _next_times(times: NDArray[np.int64], handled: int) -> tuple[int | None, int | None]:
    """A reference's `due` and `bulk`, once the first of its sorted times have been `handled`."""
    places = (handled, handled + len(times) // _BULK_PARTS)
    due, bulk = (int(times[at]) if at < len(times) and times[at] != _NEVER else None for at in places)
    return due, bulk


def _serialise(rows: pa.Table) -> pa.Buffer:
    """Measured first, since a buffer that grew as it was written would take up to three times the memory."""

    def write(sink: pa.NativeFile) -> pa.NativeFile:
        with pa.ipc.new_file(sink, rows.schema) as writer:
            writer.write_table(rows)
        return sink

    if rows.get_total_buffer_size() < _SMALL_BYTES:
        return write(pa.BufferOutputStream()).getvalue()
    data = pa.allocate_buffer(write(pa.MockOutputStream()).size())
    write(pa.FixedSizeBufferWriter(data))
    return data


def _parse(data: pa.Buffer) -> pa.Table:
    return pa.ipc.open_file(data).read_all()
