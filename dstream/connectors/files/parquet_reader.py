"""Parquet files. A file is whole once its footer can be read.

An offset is the number of a row group, plus 2**32 for each of that group's rows before it. A piece is whole row groups,
or a part of one that would be too large once decoded.
"""

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.connectors.files.content import SMALL_BYTES, STREAMS, NotWhole, StoredFile, Unreadable
from dstream.connectors.files.ledger import Entry
from dstream.connectors.files.reader import Cut, ParsedRows, Piece, Reader, Room
from dstream.core.task import Task
from dstream.expr.database import SqlError, json_lines
from dstream.expr.schemas import canonical, sql_type
from dstream.formats.inference import for_array
from dstream.formats.records import Offsets, Values, as_array, concat, first_fault, mask, printable, within
from dstream.formats.values import IncompatibleType, convert
from dstream.graph.rejects import Form

_ROW = 1 << 32
_PIECES_IN_GROUP = 16
"""How many times the usual size a piece may have before its row group is split. A later part decodes all before it."""

_STEPS_IN_PIECE, _MOST_STEP_ROWS = 16, 8192
_BUFFER_BYTES = 1 << 20
_SAMPLED_COLUMNS, _SAMPLED_BYTES = 32, 4096
_SAMPLE_CASTS = [pc.CastOptions.safe(kind) for kind in (pa.string(), pa.binary())]

_ROW_LABELS = re.compile(r"__index_level_\d+__")
"""An unnamed index, which pandas saves only if it is not a range: so in some files of a job, and not in others."""

_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}
_DICTIONARY_ROWS, _PREFIXED_ROWS = 1024, 64
_UNEVEN = 4


class ParquetReader(Reader):
    """A malformed record is a row with a value that its column's type cannot hold."""

    format = "parquet"
    grows = False
    _in_memory: Any = None

    def infer(self) -> list[pa.Field]:
        with self._file() as (file, _):
            return [field for field in file.schema_arrow if not _ROW_LABELS.fullmatch(field.name)]

    def widen(self, task: Task, piece: Piece | None, wanted: pa.Schema, closed: bool) -> list[pa.Field]:
        """The columns are read with the types that the file gives them."""
        known = {field.name.lower(): field for field in wanted}
        own = [field for field in self.infer() if closed or field.name.lower() in known]
        if piece is None or not own:
            return []
        schema = canonical(pa.schema(own))
        fields = [field for field in schema if field.name.lower() not in known]
        for name, column in self.read(task, piece, schema, False).columns.items():
            if field := known.get(name.lower()):
                fields += [field.with_type(for_array(field.type, part, closed)) for part in column.chunks]
        return fields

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
                rows += [b"\0".join(cells)[:_SAMPLED_BYTES] for cells in zip(*texts, strict=True)]
                if len(rows) >= count or not texts:
                    break
            return rows[:count]

    def _pieces(self, file: Any, source: Any, offset: int, piece_bytes: int) -> Iterator[Piece]:
        first, begun = offset % _ROW, offset // _ROW
        for group in range(first, file.num_row_groups):
            rows, sizes = _decoded_sizes(source, file, group, piece_bytes)
            low = begun if group == first else 0
            done, total = np.interp(low, rows, sizes) if low else 0, sizes[-1]
            parts = math.ceil((total - done) / (_PIECES_IN_GROUP * piece_bytes))
            ends = np.interp(np.linspace(done, total, parts + 1)[1:-1], sizes, rows) if parts > 1 else ()
            for high in sorted({math.ceil(row) for row in ends} - {low, rows[-1]}):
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
            own = _open_file(stored, metadata=file.metadata, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            step = max(min((high - low) // _STEPS_IN_PIECE, _MOST_STEP_ROWS), 1)
            stream = _GroupStream(stored, own.iter_batches(step, [group], columns, use_threads=False))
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
        """The open file, and its source. A small one is in memory, and is opened only once."""
        content, stored = self.content, StoredFile(self.content)
        storage, small = content.watched.storage, content.size <= SMALL_BYTES
        with contextlib.ExitStack() as stack:
            source = pa.BufferReader(content.raw(0, content.size)) if small else stored
            if storage.local and not small:
                source = stack.enter_context(pa.OSFile(content.watched.path(content.place)))
            try:
                if small:
                    self._in_memory = self._in_memory or _open_file(source, pre_buffer=False)
                yield self._in_memory or _open_file(source, **options), source
            except (pa.ArrowException, OSError, SqlError) as error:
                stored.raise_failure()
                if isinstance(error, MemoryError) or getattr(error, "errno", None):
                    raise
                raise NotWhole(str(error).strip()) from None


def _row_number(file: Any, offset: int) -> int:
    return sum(file.metadata.row_group(at).num_rows for at in range(offset % _ROW)) + offset // _ROW


def _as_bytes(column: pa.Array) -> list[bytes] | None:
    for cast in _SAMPLE_CASTS:
        with contextlib.suppress(pa.ArrowException):
            return [cell or b"" for cell in pc.call_function("cast", [column], cast).view(pa.binary()).to_pylist()]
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


def _open_file(source: Any, **options: Any) -> Any:
    import pyarrow.parquet as pq

    return pq.ParquetFile(source, coerce_int96_timestamp_unit="us", page_checksum_verification=True, **options)


def _decoded_sizes(source: Any, file: Any, group: int, enough: int) -> tuple[Offsets, Offsets]:
    """Rising row numbers, from 0 to the group's count, and about how many bytes all rows before each decode to.

    The footer gives only the encoded size, and a value that repeats takes next to no room until it is decoded.
    So text is looked at unless the group could not exceed `enough` bytes.
    """
    meta = file.metadata.row_group(group)
    columns = [meta.column(at) for at in range(meta.num_columns)]
    widths = (file.schema.column(at).length or _WIDTHS.get(c.physical_type, 8) for at, c in enumerate(columns))
    least = sum(max(c.total_uncompressed_size, c.num_values * w) for c, w in zip(columns, widths, strict=True))
    ends, sizes = np.array([0, meta.num_rows]), np.array([0, max(least, 1)])
    texts = [c for c in columns if c.physical_type == "BYTE_ARRAY"]
    shared = [c for c in texts if c.has_dictionary_page or "DELTA_BYTE_ARRAY" in c.encodings]
    if sum(c.num_values * c.total_uncompressed_size for c in shared) <= enough:
        return ends, sizes
    coded = [c.path_in_schema for c in shared if "DELTA_BYTE_ARRAY" not in c.encodings]
    probe = _open_file(
        source, metadata=file.metadata, read_dictionary=coded, buffer_size=_BUFFER_BYTES, pre_buffer=False
    )
    step = _DICTIONARY_ROWS if len(coded) == len(shared) else _PREFIXED_ROWS
    step = max(1, min(step, meta.num_rows * _BUFFER_BYTES // least))
    batches = probe.iter_batches(step, [group], [c.path_in_schema for c in shared], use_threads=False)
    stored, rows = sum(c.total_uncompressed_size for c in shared), []
    for batch in batches:
        dictionaries: list[pa.Array] = []
        rows.append(np.sum([_text_bytes(array, dictionaries) for array in batch.columns], axis=0))
        longest = sum(pc.max(pc.binary_length(values)).as_py() or 0 for values in dictionaries)
        typical = max(rows[0].mean(), least / meta.num_rows)
        # The first rows come with each whole dictionary. If no value in those is far longer, they stand for the rest.
        if len(rows) == 1 and len(coded) == len(shared) and longest <= _UNEVEN * typical:
            return ends, np.array([0, least + max(round(rows[0].mean() * meta.num_rows) - stored, 0)])
    each = np.concatenate([[0], *rows]) + (least - stored) / meta.num_rows
    return np.arange(meta.num_rows + 1), np.maximum(np.cumsum(each) - each[0], np.arange(meta.num_rows + 1)).astype(int)


def _text_bytes(array: pa.Array, dictionaries: list[pa.Array]) -> Offsets:
    """For each row, at any depth. It adds the dictionaries that it meets to the list."""
    if isinstance(array, pa.ExtensionArray):
        return _text_bytes(array.storage, dictionaries)
    if pa.types.is_struct(array.type):
        return sum((_text_bytes(part, dictionaries) for part in array.flatten()), np.zeros(len(array), int))
    if pa.types.is_map(array.type):
        array = array.cast(pa.list_(array.type.field(0)))
    if pa.types.is_nested(array.type):
        sizes = _text_bytes(array.flatten(), dictionaries)
        counts = pc.fill_null(pc.list_value_length(array), 0).to_numpy()
        return np.bincount(np.repeat(np.arange(len(array)), counts), sizes, len(array)).astype(int)
    if pa.types.is_dictionary(array.type):
        dictionaries.append(values := array.dictionary.cast(pa.large_binary()))
        lengths = pc.binary_length(values).take(array.indices)
    elif pa.types.is_decimal(array.type):
        return np.zeros(len(array), int)
    else:
        lengths = pc.binary_length(array.cast(pa.large_binary()))
    return pc.fill_null(lengths, 0).to_numpy()


@dataclass
class _GroupStream:
    """A row group that is decoded a few rows at a time. `held` is what has been decoded from the row `start` on."""

    stored: StoredFile
    batches: Iterator[pa.RecordBatch]
    start: int = 0
    held: list[pa.RecordBatch] = field(default_factory=list)

    def read(self, start: int, end: int) -> list[pa.RecordBatch]:
        """These rows. It goes on from `end`."""
        taken = []
        while self.start < end:
            try:
                batch = self.held.pop() if self.held else next(self.batches)
            finally:
                self.stored.raise_failure()
            wanted = batch[: end - self.start]
            if len(wanted) < len(batch):
                self.held.append(batch[len(wanted) :])
            if self.start + len(wanted) > start:
                taken.append(wanted[max(start - self.start, 0) :])
            self.start += len(wanted)
        return taken
