"""Messages as rows of the stream's columns, parsed in bulk as a file's records are.

Each message becomes exactly one row or one rejected record. One with no value, a tombstone, is a row of nulls.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.connectors.files.reader import Options
from dstream.connectors.kafka.fetching import HEADERS, TIMESTAMP
from dstream.connectors.kafka.offsets import Span
from dstream.core import codes
from dstream.core.messages import count
from dstream.core.task import Task
from dstream.expr.schemas import SchemaLike, parse_schema
from dstream.formats import json_records
from dstream.formats.csv_records import Dialect, read_field
from dstream.formats.locale import PLAIN, Ambiguous
from dstream.formats.records import MAX_RECORD_BYTES, Sieve, as_array, concat, fault_where, mask, not_utf8, printable
from dstream.formats.twin_names import with_distinct_names
from dstream.graph.contracts import RequiredColumns
from dstream.graph.rejects import Form, reject, warn
from dstream.graph.source import ROWS_IN
from dstream.graph.source_partitions import SOURCE_PARTITION

_VALUE_TYPES = {"json": None, "csv": None, "text": pa.string(), "bytes": pa.binary()}
METADATA = {
    "key": pa.string(),
    "rawKey": pa.binary(),
    "topic": pa.string(),
    "partition": pa.int32(),
    "offset": pa.int64(),
    "timestamp": TIMESTAMP,
    "headers": HEADERS,
}
USUAL_METADATA = ("key", "topic", "partition", "offset", "timestamp")
_BLOCK_BYTES = 8 << 20
_KEPT_OF_OVERSIZE = 1 << 10


def payload_schema(format: str, schema: SchemaLike | None) -> pa.Schema:
    """The columns that a message's value gives."""
    if not isinstance(format, str) or format not in _VALUE_TYPES:
        raise codes.INVALID_ARGUMENT(f"kafkaStream has no format {format!r}.", "It reads json, csv, text and bytes.")
    if (kind := _VALUE_TYPES[format]) is None:
        if schema is None:
            raise codes.MISSING_SCHEMA(
                f"kafkaStream needs a schema for {format}, as a topic may be empty or change.",
                'Pass schema="name type, ...". To see some messages first, read them with format="text".',
            )
        return parse_schema(with_distinct_names(schema))
    columns = pa.schema([("value", kind)]) if schema is None else parse_schema(schema)
    if columns.types != [kind]:
        raise codes.INVALID_SCHEMA(
            f"format {format!r} gives the one column value.", "Omit the schema, and use select()."
        )
    return columns


class _Messages(Sieve):
    """A sieve whose records are known by their row, not by their place in a file."""

    def __init__(self, values: pa.Array, rows: Any) -> None:
        self.records, self._starts, self.malformed = values, rows, []
        self.set_aside(fault_where(not_utf8(values), 'the value is not UTF-8 text. format="bytes" reads any value'))
        self.records = self.records.view(pa.string())

    @property
    def rows(self) -> Any:
        return self._starts


@dataclass(frozen=True)
class Parser:
    """`options.schema` has the payload's columns. Columns that no step reads are not parsed, and are null."""

    format: str
    options: Options
    metadata: Mapping[str, str]

    @property
    def schema(self) -> pa.Schema:
        metadata = [(name, self._type(field)) for field, name in self.metadata.items()]
        return pa.schema([*self.options.schema, *metadata, SOURCE_PARTITION])

    def fields(self, columns: RequiredColumns) -> set[str]:
        """What must be fetched for the columns in use."""
        return {"key" if field == "rawKey" else field for field in self._wanted_metadata(columns)}

    def parse(self, task: Task, tables: list[pa.Table], spans: list[Span], columns: RequiredColumns) -> pa.Table:
        least = _BLOCK_BYTES // 32 if self.format == "bytes" else _BLOCK_BYTES  # With no parsing, a copy is the cost.
        parsed = [self._parse_block(task, block, spans, columns) for block in _blocks(tables, least)]
        return pa.concat_tables(parsed) if parsed else self.schema.empty_table()

    def _type(self, field: str) -> pa.DataType:
        return pa.binary() if (field, self.format) == ("key", "bytes") else METADATA[field]

    def _wanted_metadata(self, columns: RequiredColumns) -> dict[str, str]:
        return {field: name for field, name in self.metadata.items() if columns is None or name in columns}

    def _parse_block(self, task: Task, block: pa.Table, spans: list[Span], columns: RequiredColumns) -> pa.Table:
        metadata, values = self._wanted_metadata(columns), as_array(block["value"])
        if self.format == "bytes":
            found = {self.options.schema.names[0]: values}
        else:
            wanted = pa.schema([field for field in self.options.schema if columns is None or field.name in columns])
            block, found = self._sift(task, block, spans, wanted, text_keys="key" in metadata)
        for field, name in metadata.items():
            if field in ("topic", "partition"):
                found[name] = _of_spans(block, [getattr(span, field) for span in spans], self._type(field))
            else:
                found[name] = block["key" if field == "rawKey" else field].cast(self._type(field))
        schema, numbers = self.schema, [span.source_partition for span in spans]
        found[SOURCE_PARTITION.name] = _of_spans(block, numbers, SOURCE_PARTITION.type)
        arrays = [found[f.name] if f.name in found else pa.nulls(block.num_rows, f.type) for f in schema]
        return pa.table(arrays, schema=schema)

    def _sift(
        self, task: Task, block: pa.Table, spans: list[Span], wanted: pa.Schema, *, text_keys: bool
    ) -> tuple[pa.Table, dict[str, pa.Array]]:
        """The sound messages, and their payloads' columns. The others are rejected."""
        values = as_array(block["value"])
        faults = np.full(len(values), None, object)
        unfit = mask(pc.greater(pc.binary_length(values), MAX_RECORD_BYTES)).copy()
        faults[unfit] = f"the value has over {MAX_RECORD_BYTES:,} bytes. Its start is kept"
        if text_keys:
            faults[bad_keys := not_utf8(as_array(block["key"]))] = 'the key is not UTF-8 text. "rawKey" reads any key'
            unfit |= bad_keys
        tombstones = mask(values.is_null()) & ~unfit
        rows = np.flatnonzero(~(unfit | tombstones))
        sieve = _Messages(values if len(rows) == len(values) else values.take(rows), rows)
        found = self._read(task, sieve, wanted)
        if len(sieve) == len(values):
            return block, found
        places = np.full(len(values), -1)
        places[sieve.rows] = np.arange(len(sieve))
        kept = (places >= 0) | tombstones
        for malformed, _, details in sieve.malformed:
            faults[malformed] = details.to_numpy(zero_copy_only=False)
        if not kept.all():
            self._reject(task, block.filter(~kept), pa.array(faults[~kept], pa.string()), spans, int(kept.sum()))
        picks = pa.array(places[kept], mask=tombstones[kept])
        return block.filter(kept), {name: column.take(picks) for name, column in found.items()}

    def _read(self, task: Task, sieve: Sieve, wanted: pa.Schema) -> dict[str, pa.Array]:
        options = self.options
        if self.format == "text":
            return dict.fromkeys(wanted.names, sieve.records)
        # No sample decides how values are spelled, or a message could be read differently in another batch.
        locale = options.locale(PLAIN.sample, json=self.format == "json")
        try:
            if self.format == "json":
                found = json_records.read_records(sieve, wanted, locale, closed=False, names=options.schema.names)
                self._warn_of_other_keys(task, sieve, found)
                return found
            sieve.records = pc.if_else(pc.ends_with(sieve.records, "\n"), sieve.records, concat(sieve.records, "\n"))
            dialect, places = Dialect(options.delimiter or ",", len(options.schema)), options.schema.get_field_index
            texts = dialect.split(sieve, list(map(places, wanted.names)), options.null_values)
            return sieve.finish({f.name: read_field(t, f.type, locale) for f, t in zip(wanted, texts, strict=True)})
        except Ambiguous as error:
            raise codes.READ_FAILED(f"{task.origin}: {error.args[0]}", error.args[1]) from None

    def _warn_of_other_keys(self, task: Task, sieve: Sieve, found: Mapping[str, pa.Array]) -> None:
        if empty := [name for name, column in found.items() if column.null_count == len(column) > 0]:
            keys = {key.lower() for key in json_records.keys_of(sieve.records[:100])}
            others = keys - set(map(str.lower, self.options.schema.names))
            for name in (name for name in empty if others and name.lower() not in keys):
                warn(task, f"Kafka messages lack the key {name}, which is read as null, and have {min(others)}")

    def _reject(self, task: Task, messages: pa.Table, faults: pa.Array, spans: list[Span], sound: int) -> None:
        places = _of_spans(messages, [f"{span.topic}[{span.partition}], offset " for span in spans], pa.string())
        origins, values = concat(places, as_array(messages["offset"]).cast(pa.string())), as_array(messages["value"])
        oversize = pc.greater(pc.binary_length(values), MAX_RECORD_BYTES)
        kept = pc.if_else(oversize, pc.binary_slice(values, 0, _KEPT_OF_OVERSIZE), values)
        records = printable(pc.fill_null(kept, b""))
        details = pc.replace_substring_regex(pc.fill_null(faults, "the value is blank"), "^the line ", "the value ")
        details = pc.replace_substring(details, "does not have the file's", "does not have the schema's")
        first = f"{origins[0]}: {details[0]}"
        if self.options.fails:
            raise codes.MALFORMED_RECORD(
                f"{first}. The value is: {pc.utf8_slice_codeunits(records[:1], 0, 200)[0]}",
                'Pass onBadRecord="reject" to reject such messages.',
            )
        reject(task, "malformed", origins, details, records, Form(self.format))
        task.note(ROWS_IN, None, len(records))
        if len(records) > sound:
            warn(task, f"rejected {len(records):,} of {count(len(records) + sound, 'message')}. The first is {first}")


def _of_spans(messages: pa.Table, values: list[Any], kind: pa.DataType) -> pa.Array:
    return pa.array(values, kind).take(as_array(messages["span"]))


def _blocks(tables: list[pa.Table], least_bytes: int) -> Iterator[pa.Table]:
    """Tables joined into blocks that are large enough to parse quickly. Each is let go as it is used."""
    tables.reverse()
    while tables:
        block, size = [], 0
        while tables and size <= least_bytes:
            block.append(tables.pop())
            size += block[-1].nbytes
        yield pa.concat_tables(block).combine_chunks()
