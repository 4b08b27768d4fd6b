"""Parquet files. An offset counts row groups, and a file is whole once its footer can be read."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.connectors.files.content import SMALL_BYTES, NotWhole, StoredFile, Unreadable
from dstream.connectors.files.ledger import Entry
from dstream.connectors.files.reader import Cut, Piece, Reader, Room, Rows
from dstream.core.task import Task
from dstream.graph.rejects import Form
from dstream.kernel.database import SqlError, json_lines
from dstream.kernel.records import Values, as_array, concat, first_fault, mask, printable, within
from dstream.kernel.schemas import sql_type
from dstream.kernel.typed_values import Misfit, convert

MAX_ROW_GROUP_BYTES = 4 << 30

_ROW_LABELS = re.compile(r"__index_level_\d+__")
"""An unnamed index, which pandas saves only if it is not a range: so in some files of a job, and not in others."""


class ParquetReader(Reader):
    """A malformed record is a row with a value that its column's type cannot hold."""

    format = "parquet"
    grows = False

    def infer(self) -> list[pa.Field]:
        with self._file() as file:
            return [field for field in file.schema_arrow if not _ROW_LABELS.fullmatch(field.name)]

    def cut(self, entry: Entry | None, room: Room) -> Cut:
        with self._file() as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            # Repeated values take next to no room until they are decoded.
            sizes = [max(group.total_byte_size, group.num_rows * group.num_columns, 1) for group in groups]
        if max(sizes, default=0) > MAX_ROW_GROUP_BYTES:
            raise Unreadable(
                f"has a row group of {max(sizes):,} bytes, and the limit is {MAX_ROW_GROUP_BYTES:,}.",
                "Write it again with smaller row groups.",
            )
        cut, taken = Cut(len(sizes)), 0
        for at in range(entry.offset if entry else 0, len(sizes)):
            if taken and taken + sizes[at] > room.budget:
                cut.left = sum(sizes[at:])
                break
            joins = cut.pieces and cut.pieces[-1].size + sizes[at] <= room.piece_bytes
            last = cut.pieces.pop() if joins else Piece(at, at, 0)
            cut.pieces.append(Piece(last.start, at + 1, last.size + sizes[at]))
            taken += sizes[at]
        return cut

    def read(self, task: Task, piece: Piece, wanted: pa.Schema, closed: bool) -> Rows:
        groups = range(piece.start, piece.end)
        with self._file() as file:
            own = self._match(task, file.schema_arrow.names, wanted, closed)
            table = file.read_row_groups(groups, list(own.values()), use_threads=False)
            counts = [file.metadata.row_group(at).num_rows for at in groups]
            chunks = {name: self._convert(table[own[name]], wanted.field(name), closed) for name in own}
            columns = {name: pa.chunked_array([v.array for v in chunks[name]], wanted.field(name).type) for name in own}
            faults = first_fault(_faults(name, values) for name, values in chunks.items())
            if faults is None:
                return Rows(sum(counts), columns)
            bad = mask(faults.is_valid())
            records = _as_json(file.read_row_groups(groups, use_threads=False).filter(bad))
            before = sum(file.metadata.row_group(at).num_rows for at in range(piece.start))
        origins = concat(f"{self.content.label}, row ", pa.array(np.flatnonzero(bad) + before + 1).cast(pa.string()))
        self._reject(task, origins, faults.filter(bad), records, faults.null_count)
        return Rows(faults.null_count, {name: column.filter(~bad) for name, column in columns.items()})

    def _form(self) -> Form:
        return super()._form()._replace(format="json")

    def _match(self, task: Task, names: list[str], wanted: pa.Schema, closed: bool) -> dict[str, str]:
        """The file's own name for each wanted column that it has."""
        own = {}
        for column in wanted.names:
            alike = [name for name in names if name == column] or [n for n in names if n.lower() == column.lower()]
            if len(alike) > 1:
                raise Unreadable(f"has {len(alike)} columns named {column!r}.", "Write it again with one.")
            if alike:
                own[column] = alike[0]
        known = {name.lower() for name in self.options.schema.names}
        others = [name for name in names if name.lower() not in known and not _ROW_LABELS.fullmatch(name)]
        self._check_columns(task, wanted, own, others, closed)
        return own

    def _convert(self, column: pa.ChunkedArray, field: pa.Field, closed: bool) -> list[Values]:
        try:
            return [convert(chunk, field.type, closed) for chunk in column.chunks]
        except Misfit:
            raise Unreadable(
                f"holds {field.name} as {column.type}, which is not read as {sql_type(field.type).lower()}.",
                "Give the column its type in schema=..., and cast it in select() if need be.",
            ) from None

    @contextlib.contextmanager
    def _file(self) -> Iterator[Any]:
        import pyarrow.parquet as pq

        content, stored = self.content, StoredFile(self.content)
        storage, small = content.watched.storage, content.size <= SMALL_BYTES
        with contextlib.ExitStack() as stack:
            source = pa.BufferReader(content.raw(0, content.size)) if small else stored
            if storage.local and not small:
                source = stack.enter_context(pa.OSFile(storage.path(content.name)))
            try:
                yield pq.ParquetFile(source, coerce_int96_timestamp_unit="us", page_checksum_verification=True)
            except (pa.ArrowException, OSError, SqlError) as error:
                stored.raise_failure()
                if isinstance(error, MemoryError) or getattr(error, "errno", None):
                    raise
                raise NotWhole(str(error).strip()) from None


def _faults(name: str, chunks: list[Values]) -> pa.Array | None:
    if all(values.faults is None for values in chunks):
        return None
    faults = (
        within(f"column {name}: ", values).faults or pa.nulls(len(values.array), pa.string()) for values in chunks
    )
    return pa.concat_arrays(list(faults))


def _as_json(rows: pa.Table) -> pa.Array:
    columns = [column.combine_chunks() for column in rows.columns]
    texts = (pa.types.is_string, pa.types.is_large_string)
    columns = [printable(c.cast(pa.binary())) if any(is_text(c.type) for is_text in texts) else c for c in columns]
    return as_array(json_lines(pa.table(columns, rows.column_names)))
