"""Parquet files. A file is whole once its footer can be read.

An offset is the number of a row group, plus 2**32 for each of that group's rows before it. A piece is whole row groups,
or a part of one that would be too large once decoded.
"""

import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.connectors.files.content import SMALL_BYTES, NotWhole, StoredFile, Unreadable
from dstream.connectors.files.ledger import Entry
from dstream.connectors.files.open_streams import STREAMS
from dstream.connectors.files.reader import Cut, ParsedRows, Piece, Reader, Room
from dstream.connectors.files.row_groups import GroupStream, decoded_sizes, open_file
from dstream.core.task import Task
from dstream.expr.database import SqlError, json_lines
from dstream.expr.schemas import sql_type
from dstream.formats.records import Values, as_array, concat, first_fault, mask, printable, within
from dstream.formats.typed_values import IncompatibleType, convert
from dstream.graph.rejects import Form

_ROW = 1 << 32
_PIECES_IN_GROUP = 16
"""How many times the usual size a piece may have before its row group is split. A later part decodes all before it."""

_STEPS_IN_PIECE, _MOST_STEP_ROWS = 16, 8192
_BUFFER_BYTES = 1 << 20
_SAMPLED_COLUMNS, _SAMPLED_BYTES = 32, 4096

_ROW_LABELS = re.compile(r"__index_level_\d+__")
"""An unnamed index, which pandas saves only if it is not a range: so in some files of a job, and not in others."""


class ParquetReader(Reader):
    """A malformed record is a row with a value that its column's type cannot hold."""

    format = "parquet"
    grows = False

    def infer(self) -> list[pa.Field]:
        with self._file() as (file, _):
            return [field for field in file.schema_arrow if not _ROW_LABELS.fullmatch(field.name)]

    def cut(self, entry: Entry | None, room: Room) -> Cut:
        with self._file() as (file, source):
            cut, taken = Cut(file.num_row_groups), 0
            for piece in self._pieces(file, source, entry.offset if entry else 0, room.piece_bytes):
                if taken and taken + piece.size > room.budget:
                    before, first = _row_number(file, piece.start), _row_number(file, cut.pieces[0].start)
                    cut.left = max(taken * (file.metadata.num_rows - before) // max(before - first, 1), piece.size)
                    break
                taken += piece.size
                last = cut.pieces[-1] if cut.pieces else None
                if last and max(last.start, last.end, piece.end) < _ROW and last.size + piece.size <= room.piece_bytes:
                    piece = Piece(cut.pieces.pop().start, piece.end, last.size + piece.size)
                cut.pieces.append(piece)
        return cut

    def read(self, task: Task, piece: Piece, wanted: pa.Schema, closed: bool) -> ParsedRows:
        with self._file() as (file, _):
            own = self._match(task, file.schema_arrow.names, wanted, closed)
            table = self._decode(file, piece, list(own.values())) if own else {}
            chunks = {name: self._convert(table[own[name]], wanted.field(name), closed) for name in own}
            columns = {name: pa.chunked_array([v.array for v in chunks[name]], wanted.field(name).type) for name in own}
            faults = first_fault(_faults(name, values) for name, values in chunks.items())
            if faults is None:
                return ParsedRows(_row_number(file, piece.end) - _row_number(file, piece.start), columns)
            bad = mask(faults.is_valid())
            records = _as_json(self._decode(file, piece, None).filter(bad))
            before = _row_number(file, piece.start)
        origins = concat(f"{self.content.label}, row ", pa.array(np.flatnonzero(bad) + before + 1).cast(pa.string()))
        self._reject(task, origins, faults.filter(bad), records, faults.null_count)
        return ParsedRows(faults.null_count, {name: column.filter(~bad) for name, column in columns.items()})

    def first_rows(self, count: int) -> list[bytes]:
        with self._file(buffer_size=_BUFFER_BYTES, pre_buffer=False) as (file, _):
            names = [field.name for field in file.schema_arrow if not pa.types.is_nested(field.type)]
            names = [name for name in names if not _ROW_LABELS.fullmatch(name)][:_SAMPLED_COLUMNS]
            rows: list[bytes] = []
            for batch in file.iter_batches(min(count, 64), columns=names or None, use_threads=False):
                texts = [text for column in batch.columns if (text := _as_bytes(column)) is not None]
                joined = (
                    pc.binary_join_element_wise(*texts, b"\0", null_handling="replace").to_pylist() if texts else []
                )
                rows += [row[:_SAMPLED_BYTES] for row in joined]
                if len(rows) >= count or not texts:
                    break
            return rows[:count]

    def _pieces(self, file: Any, source: Any, offset: int, piece_bytes: int) -> Iterator[Piece]:
        first, begun = offset % _ROW, offset // _ROW
        for group in range(first, file.num_row_groups):
            rows, sizes = decoded_sizes(source, file, group, piece_bytes)
            low = begun if group == first else 0
            done, total = np.interp(low, rows, sizes) if low else 0, sizes[-1]
            goals = np.linspace(done, total, math.ceil((total - done) / (_PIECES_IN_GROUP * piece_bytes)) + 1)[1:-1]
            for high in sorted({math.ceil(row) for row in np.interp(goals, sizes, rows)} - {low, rows[-1]}):
                size = np.interp(high, rows, sizes) - done
                yield Piece(group + low * _ROW, group + high * _ROW, math.ceil(size))
                low, done = high, done + size
            yield Piece(group + low * _ROW, group + 1, max(math.ceil(total - done), 1))

    def _decode(self, file: Any, piece: Piece, columns: list[str] | None) -> pa.Table:
        if max(piece.start, piece.end) < _ROW:
            return file.read_row_groups(range(piece.start % _ROW, piece.end % _ROW), columns, use_threads=False)
        group, low = piece.start % _ROW, piece.start // _ROW
        high = piece.end // _ROW or file.metadata.row_group(group).num_rows
        identity = self.content.identity, group, repr(columns)
        if not (stream := STREAMS.take(identity, low)):
            stored = StoredFile(self.content)
            own = open_file(stored, metadata=file.metadata, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            step = max(min((high - low) // _STEPS_IN_PIECE, _MOST_STEP_ROWS), 1)
            stream = GroupStream(stored, own.iter_batches(step, [group], columns, use_threads=False))
        table = pa.Table.from_batches(stream.read(low, high))
        if piece.end >= _ROW:
            STREAMS.keep(identity, stream, piece.size // _STEPS_IN_PIECE + table.num_columns * _BUFFER_BYTES)
        return table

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
        except IncompatibleType:
            raise Unreadable(
                f"holds {field.name} as {column.type}, which is not read as {sql_type(field.type).lower()}.",
                "Give the column its type in schema=..., and cast it in select() if need be.",
            ) from None

    @contextlib.contextmanager
    def _file(self, **options: Any) -> Iterator[tuple[Any, Any]]:
        """The open file, and its source."""
        content, stored = self.content, StoredFile(self.content)
        storage, small = content.watched.storage, content.size <= SMALL_BYTES
        with contextlib.ExitStack() as stack:
            source = pa.BufferReader(content.raw(0, content.size)) if small else stored
            if storage.local and not small:
                source = stack.enter_context(pa.OSFile(content.watched.path(content.place)))
            try:
                yield open_file(source, **options), source
            except (pa.ArrowException, OSError, SqlError) as error:
                stored.raise_failure()
                if isinstance(error, MemoryError) or getattr(error, "errno", None):
                    raise
                raise NotWhole(str(error).strip()) from None


def _row_number(file: Any, offset: int) -> int:
    return sum(file.metadata.row_group(at).num_rows for at in range(offset % _ROW)) + offset // _ROW


def _as_bytes(column: pa.Array) -> pa.Array | None:
    for kind in (pa.string(), pa.binary()):
        with contextlib.suppress(pa.ArrowException):
            return column.cast(kind).cast(pa.binary())
    return None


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
