"""Watched files as tables of exactly the stream's schema. One that was inferred is saved in each commit."""

import base64
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json
from dstream.connectors import first_input
from dstream.connectors.files.content import Unreadable
from dstream.connectors.files.files import Files
from dstream.connectors.files.reader import ParsedRows, Reader
from dstream.connectors.files.schemas import refuse_outgrown
from dstream.connectors.files.source import FileSource, Share, describe, read_shares
from dstream.core.errors import InputError
from dstream.core.task import Task
from dstream.execution.dataset import Dataset, Leaf
from dstream.execution.formats import TABLES
from dstream.expr.schemas import schema_option
from dstream.formats.csv_records import read_field
from dstream.formats.locale import PLAIN
from dstream.graph.contracts import RequiredColumns
from dstream.graph.rejects import REJECTS

Read = Callable[[Task, Sequence[Share]], pa.Table]


class TableSource(FileSource, first_input.RecordSource):
    """Columns that no step reads are not parsed, and are null."""

    schema: pa.Schema

    def __init__(self, files: Files, max_files: int | None, settle_ms: int | None, file_column: str | None) -> None:
        super().__init__(files, max_files, settle_ms)
        self.schema, self.format = files.options.schema, files.reader_type.format
        self.schema = self.schema.append(pa.field(file_column, pa.string())) if file_column else self.schema
        self._file_column = file_column
        self.allow_all_rejected = files.options.allow_all_rejected

    def signature(self) -> Json:
        options = self._files.options
        inferred = base64.b64encode(options.schema.serialize()).decode() if options.inferred else None
        return {**super().signature(), "inferred": inferred}

    def incompatibility(self, saved: Json) -> str | None:
        if (incompatibility := super().incompatibility(saved)) or not self._files.options.inferred:
            return incompatibility
        before = saved_schema(saved)
        if before is None or before == self._files.options.schema:
            return None
        return f"now infers other columns than it has read; to keep those, pass {schema_option(before)}"

    def read(self, range: Json, columns: RequiredColumns, num_partitions: Callable[[int], int]) -> Dataset:
        partitioned = self._partition(range, num_partitions)
        read = self._reading([share for shares in partitioned for share in shares], columns)
        return Leaf("fileStream", TABLES, partitioned, read, functools.partial(describe, self._files))

    def advance(self, position: Json, range: Json, task: Task) -> Json:
        return first_input.advanced(super().advance(position, range, task), range)

    def _reading(self, batch: Sequence[Share], columns: RequiredColumns) -> Read:
        read = functools.partial(_read, self._files, columns, self._file_column)
        if self._files.options.inferred:
            return functools.partial(_read_inferred, read, self._files, columns, batch)
        return read

    def count_rows(self, range: Json, columns: RequiredColumns, task: Task) -> Iterator[int]:
        [shares] = self._partition(range, lambda size: 1)
        read = self._reading(shares, columns)
        for share in shares:
            if self.format == "parquet":  # A row group may be large, and only a cast rejects a row.
                with self._files.blaming(share.name):
                    own = {(f.name, f.type) for f in self._files.open(share.name, share.entry.span).infer()}
                wanted = {(f.name, f.type) for f in self._files.options.schema if columns is None or f.name in columns}
                yield self._files.options.inferred or wanted <= own
            yield from (read(task, [share._replace(pieces=[piece])]).num_rows for piece in share.pieces)


def saved_schema(signature: Json) -> pa.Schema | None:
    """The inferred schema in a signature, if it has one."""
    encoded = signature.get("inferred")
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded))) if encoded else None


def _read_inferred(
    read: Read, files: Files, columns: RequiredColumns, batch: Sequence[Share], task: Task, shares: Sequence[Share]
) -> pa.Table:
    """Only input that is refused or rejected can have outgrown the schema, so no other is looked at twice."""
    noted = len(task.notes)
    try:
        table = read(task, shares)
    except InputError:
        refuse_outgrown(files, task, shares, batch, columns)
        raise
    if any(channel == REJECTS for channel, _, _ in task.notes[noted:]):
        refuse_outgrown(files, task, shares, batch, columns)
    return table


def _read(
    files: Files, columns: RequiredColumns, file_column: str | None, task: Task, shares: Sequence[Share]
) -> pa.Table:
    schema = files.options.schema
    wanted = pa.schema([field for field in schema if columns is None or field.name in columns])
    closed, tables = files.options.inferred and len(wanted) == len(schema), []
    whole = schema.append(pa.field(file_column, pa.string())) if file_column else schema
    task.origin = describe(files, shares)
    for reader, rows in read_shares(files, task, shares, wanted, closed):
        with files.blaming(reader.content.name):
            arrays = [_column(reader, rows, field, columns is None or field.name in columns) for field in schema]
        if file_column:
            name = os.fsencode(files.watched.short(reader.content.name)).decode(errors="replace")
            arrays.append(pa.repeat(name, rows.count))
        tables.append(pa.table(arrays, schema=whole))
    return pa.concat_tables(tables) if tables else whole.empty_table()


def _column(reader: Reader, rows: ParsedRows, field: pa.Field, wanted: bool) -> pa.Array | pa.ChunkedArray:
    """A value in the file counts before one in a folder's name."""
    own, text = rows.columns.get(field.name), reader.folders.get(field.name.lower())
    if text is None or not wanted or (own is not None and not own.null_count):
        return pa.nulls(rows.count, field.type) if own is None else own
    locale = dataclasses.replace(PLAIN, timezone=reader.options.timezone)
    value, faults = read_field(pa.array([text]), field.type, locale)
    if faults is not None:
        raise Unreadable(
            f"is in a folder whose {field.name} {faults[0]}.", "Give the column another type in schema=..."
        )
    return pa.repeat(value[0], rows.count) if own is None else pc.fill_null(own, value[0])
