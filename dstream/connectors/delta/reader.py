"""Reads parts of a table's Parquet files, on a worker.

A part is a range of a file's bytes, and stands for the same share of its rows. So a plan can cut a file anywhere, with
no need to open it.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.connectors.delta.columns import Columns
from dstream.connectors.delta.deletion_vectors import deleted_rows
from dstream.connectors.delta.log import DataFile
from dstream.core import codes
from dstream.core.columns import DELETED
from dstream.core.storage import Storage
from dstream.graph.contracts import RequiredColumns

ADDED, REMOVED, FEED, FEED_ADDED, FEED_REMOVED = "added", "removed", "feed", "feed added", "feed removed"
"""What a file's rows are. Those of a file of the change feed say so themselves, and may be taken a kind at a time."""

_CHANGE_TYPE = "_change_type"
_RETRACTIONS = ("delete", "update_preimage")
_FETCH_WHOLE_BYTES = 4 << 20
_AT_ONCE = 16


class Part(NamedTuple):
    """The rows from `start` to `end`. Of those, a task takes the row groups that begin within its `share`."""

    file: DataFile
    kind: str
    start: int
    end: int
    share: tuple[int, int]


class Reader(NamedTuple):
    """Gives rows of `schema`, in which the columns that are not `required` are null. It may end with `DELETED`."""

    storage: Storage
    columns: Columns
    schema: pa.Schema
    required: RequiredColumns

    def read(self, parts: Sequence[Part]) -> pa.Table:
        """Raises `FileNotFoundError`, with the name of a data file, if that or its deletion vector has gone."""
        if self.storage.local or len(parts) < 2:
            return pa.concat_tables([self.schema.empty_table(), *map(self._read, parts)])
        with ThreadPoolExecutor(_AT_ONCE, "dstream-delta") as pool:
            return pa.concat_tables(pool.map(self._read, parts))

    def _read(self, part: Part) -> pa.Table:
        try:
            with self._open(part.file) as source:
                return self._shaped(part, self._rows(part, source))
        except FileNotFoundError:
            raise FileNotFoundError(part.file.path) from None
        except (ValueError, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
            raise codes.READ_FAILED(
                f"{self.storage.url}/{part.file.path} cannot be read: {error}", "Restore it from a backup."
            ) from None

    @contextlib.contextmanager
    def _open(self, file: DataFile) -> Iterator[Any]:
        storage, path = self.storage, self.storage.path(file.path)
        if not storage.local and file.size <= _FETCH_WHOLE_BYTES:
            yield pa.BufferReader(storage.read(file.path))
            return
        with storage.guard(), pa.OSFile(path) if storage.local else storage.fs.open(path, cache_type="none") as source:
            yield source

    def _rows(self, part: Part, source: Any) -> pa.Table:
        import pyarrow.parquet as pq

        file = pq.ParquetFile(source, coerce_int96_timestamp_unit="us", pre_buffer=not self.storage.local)
        footer, pairs = file.metadata, zip(self.schema, self.columns.physical, strict=False)
        first, last, low, high = (footer.num_rows * at // part.file.size for at in (part.start, part.end, *part.share))
        edges = [0, *itertools.accumulate(footer.row_group(at).num_rows for at in range(footer.num_row_groups))]
        spans = [(max(start, first), min(end, last)) for start, end in itertools.pairwise(edges)]
        groups = [at for at, (start, end) in enumerate(spans) if start < end and low <= start < high]
        if not groups:
            return pa.table({_CHANGE_TYPE: pa.array([], pa.string())})
        wanted = {_CHANGE_TYPE, *(stored.name.lower() for field, stored in pairs if self._needs(field))}
        names = [name for name in file.schema_arrow.names if name.lower() in wanted]
        start, end = spans[groups[0]][0], spans[groups[-1]][1]
        rows = file.read_row_groups(groups, names, use_threads=False) if names else _no_columns(edges[-1])
        rows = rows.slice(start - edges[groups[0]], end - start)
        if part.file.deletion_vector:
            deleted, keep = deleted_rows(self.storage, part.file.deletion_vector), np.ones(end - start, bool)
            keep[deleted[(start <= deleted) & (deleted < end)] - start] = False
            rows = rows.filter(keep)
        return rows

    def _shaped(self, part: Part, rows: pa.Table) -> pa.Table:
        found, partition = {name.lower(): name for name in rows.column_names}, part.file.partition or {}
        arrays, count = [], rows.num_rows
        for field, logical, stored in zip(self.schema, self.columns.logical, self.columns.physical, strict=False):
            if self._needs(field) and stored.name in partition:
                arrays.append(pa.repeat(_partition_value(partition[stored.name], field.type), count))
            elif self._needs(field) and stored.name.lower() in found:
                chunks = rows[found[stored.name.lower()]].cast(stored.type).chunks
                arrays.append(pa.chunked_array([chunk.view(logical.type) for chunk in chunks], logical.type))
            else:
                arrays.append(pa.nulls(count, field.type))
        if DELETED not in self.schema.names:
            return pa.table(arrays, schema=self.schema)
        if part.kind in (ADDED, REMOVED):
            return pa.table([*arrays, pa.repeat(part.kind == REMOVED, count)], schema=self.schema)
        retracts = pc.is_in(rows[_CHANGE_TYPE].cast(pa.string()), pa.array(_RETRACTIONS))
        changes = pa.table([*arrays, retracts], schema=self.schema)
        return changes if part.kind == FEED else changes.filter(pc.equal(retracts, part.kind == FEED_REMOVED))

    def _needs(self, field: pa.Field) -> bool:
        return self.required is None or field.name in self.required


def _no_columns(count: int) -> pa.Table:
    return pa.table({"": pa.nulls(count)})


def _partition_value(text: str | None, kind: pa.DataType) -> pa.Scalar:
    """Empty text is null, whatever the type."""
    if text and pa.types.is_timestamp(kind):
        time = datetime.fromisoformat(text)
        return pa.scalar(time if time.tzinfo else time.replace(tzinfo=UTC), kind)
    return pa.scalar(text or None, pa.string()).cast(kind)
