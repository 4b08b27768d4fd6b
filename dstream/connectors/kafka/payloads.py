"""Messages as rows of the stream's columns, parsed in bulk as a file's records are.

Each message becomes exactly one row or one rejected record. One with no value, a tombstone, is a row of nulls.
In a stream that updates by an `upsert_key`, that row deletes its key.
"""

import base64
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.connectors.files.reader import Options
from dstream.connectors.kafka.debezium import TRUNCATED
from dstream.connectors.kafka.decoders import Decoder
from dstream.connectors.kafka.fetching import HEADERS, TIMESTAMP
from dstream.connectors.kafka.offsets import Span
from dstream.core import codes
from dstream.core.change_events import GONE, LEAVE_KEY_OUT, MESSAGE_KEY
from dstream.core.messages import count
from dstream.core.task import Task
from dstream.expr.database import query
from dstream.formats import json_records
from dstream.formats.csv_records import Dialect, read_field
from dstream.formats.locale import PLAIN, Ambiguous
from dstream.formats.records import (
    MAX_RECORD_BYTES,
    Mask,
    Sieve,
    as_array,
    concat,
    fault_where,
    first_fault,
    mask,
    not_utf8,
    printable,
)
from dstream.graph.contracts import RequiredColumns
from dstream.graph.rejects import Form, reject, warn
from dstream.graph.source import ROWS_IN
from dstream.graph.source_partitions import SOURCE_PARTITION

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
_KEPT_IN_BASE64 = ("avro", "protobuf", "debezium-avro")


class Keys(NamedTuple):
    """How messages' keys become `columns`. One that `is_bare` is a single value, and no record.

    Values may have the `checked` columns too, and must then agree. If it `is_declared`, only `key=` names the columns.
    """

    decoder: Decoder
    columns: pa.Schema
    is_bare: bool = False
    checked: tuple[str, ...] = ()
    is_declared: bool = False

    @property
    def type(self) -> pa.DataType:
        return self.columns.types[0] if self.is_bare else pa.struct(self.columns)

    def read(self, task: Task, keys: pa.Array) -> tuple[pa.Array, pa.Array | None]:
        """A value of that `type` for each key, and their faults."""
        if keys.null_count == len(keys):
            return pa.nulls(len(keys), self.type), None
        absent = mask(keys.is_null())
        structs, faults = self.decoder.read(task, keys.drop_null(), self.columns)
        picks = pa.array(np.cumsum(~absent) - 1, mask=absent)
        return (structs.field(0) if self.is_bare else structs).take(picks), faults and faults.take(picks)


class _Messages(Sieve):
    """A sieve whose records are known by their row, not by their place in a file."""

    def __init__(self, values: pa.Array, rows: Any, *, text: bool) -> None:
        self.records, self._starts, self.malformed = values, rows, []
        if text:
            reason = 'the value is not UTF-8 text. format="bytes" reads any value'
            self.set_aside(fault_where(not_utf8(values), reason))
            self.records = self.records.view(pa.string())

    @property
    def rows(self) -> Any:
        return self._starts


@dataclass(frozen=True)
class Parser:
    """`options.schema` has the payload's columns. Columns that no step reads are not parsed, and are null.

    A format that files lack has a `decoder`, which also gives the `hidden` columns. `key_metadata` decodes the metadata
    `key`, and `key_columns` some of the payload's columns. If it is `strict`, a change that cannot be read stops the
    job, since its key's older row would stand.
    """

    format: str
    options: Options
    metadata: Mapping[str, str]
    decoder: Decoder | None = None
    key_metadata: Keys | None = None
    key_columns: Keys | None = None
    upsert_key: tuple[str, ...] = ()
    hidden: tuple[pa.Field, ...] = ()
    strict: bool = False

    @property
    def schema(self) -> pa.Schema:
        metadata = [(name, self._type(field)) for field, name in self.metadata.items()]
        return pa.schema([*self.options.schema, *metadata, *self.hidden, SOURCE_PARTITION])

    def fields(self, columns: RequiredColumns) -> set[str]:
        """What must be fetched for the columns in use."""
        fields = {"key" if field == "rawKey" else field for field in self._wanted_metadata(columns)}
        return fields | {"key"} if self.upsert_key else fields

    def parse(self, task: Task, tables: list[pa.Table], spans: list[Span], columns: RequiredColumns) -> pa.Table:
        least = _BLOCK_BYTES // 32 if self.format == "bytes" else _BLOCK_BYTES  # With no parsing, a copy is the cost.
        parsed = [self._parse_block(task, block, spans, columns) for block in _blocks(tables, least)]
        return pa.concat_tables(parsed) if parsed else self.schema.empty_table()

    @property
    def _checked(self) -> tuple[str, ...]:
        return self.key_columns.checked if self.key_columns else ()

    def _type(self, field: str) -> pa.DataType:
        if field == "key" and self.key_metadata:
            return self.key_metadata.type
        return pa.binary() if (field, self.format) == ("key", "bytes") else METADATA[field]

    def _wanted_metadata(self, columns: RequiredColumns) -> dict[str, str]:
        return {field: name for field, name in self.metadata.items() if columns is None or name in columns}

    def _parse_block(self, task: Task, block: pa.Table, spans: list[Span], columns: RequiredColumns) -> pa.Table:
        metadata = self._wanted_metadata(columns)
        if self.format == "bytes" and not (self.upsert_key or self.key_metadata):
            found = {self.options.schema.names[0]: as_array(block["value"])}
        else:
            in_key, used = self.key_columns.columns.names if self.key_columns else (), self.options.schema.names
            used = [name for name in used if (columns is None or name in columns) and name not in in_key]
            wanted = [f for f in self.options.schema if f.name in (*used, *self._checked)]
            block, found = self._sift(task, block, spans, pa.schema(wanted), metadata.get("key"))
        for field, name in metadata.items():
            if field in ("topic", "partition"):
                found[name] = _of_spans(block, [getattr(span, field) for span in spans], self._type(field))
            elif name not in found:
                found[name] = block["key" if field == "rawKey" else field].cast(self._type(field))
        if self.upsert_key:
            found[GONE] = pc.coalesce(*filter(None, [found.get(GONE)]), block["value"].is_null())
            found[MESSAGE_KEY] = block["key"]
        schema, numbers = self.schema, [span.source_partition for span in spans]
        found[SOURCE_PARTITION.name] = _of_spans(block, numbers, SOURCE_PARTITION.type)
        arrays = [found[f.name] if f.name in found else pa.nulls(block.num_rows, f.type) for f in schema]
        return pa.table(arrays, schema=schema)

    def _sift(
        self, task: Task, block: pa.Table, spans: list[Span], wanted: pa.Schema, key_name: str | None
    ) -> tuple[pa.Table, dict[str, pa.Array]]:
        """The sound messages, and the columns of their values and decoded keys. The others are rejected."""
        values = as_array(block["value"])
        faults = np.full(len(values), None, object)
        oversize = mask(pc.greater(pc.binary_length(values), MAX_RECORD_BYTES)) & (self.format != "bytes")
        faults[oversize] = f"the value has over {MAX_RECORD_BYTES:,} bytes. Its start is kept"
        tombstones = mask(values.is_null())
        rows, is_text = np.flatnonzero(~(oversize | tombstones)), self.decoder is None and self.format != "bytes"
        sieve = _Messages(values if len(rows) == len(values) else values.take(rows), rows, text=is_text)
        found = self._read(task, sieve, wanted)
        for malformed, _, details in sieve.malformed:
            faults[malformed] = details.to_numpy(zero_copy_only=False)
        places = np.full(len(values), -1)
        places[sieve.rows] = np.arange(len(sieve))
        is_read = (places >= 0) | tombstones
        said = {name: found[name].take(pa.array(places, mask=places < 0)) for name in self._checked}
        keys, has_bad_key = self._read_keys(task, block, key_name, said, faults, is_read)
        if len(sieve) == len(values) and not has_bad_key.any():
            return block, found | keys
        if not (kept := is_read & ~has_bad_key).all():
            is_change = (places >= 0) & self.format.startswith("debezium-")
            stops = (is_change | mask(as_array(block["key"]).is_valid()))[~kept] if self.strict else None
            self._reject(task, block.filter(~kept), pa.array(faults[~kept], pa.string()), spans, int(kept.sum()), stops)
        picks = pa.array(places[kept], mask=tombstones[kept])
        found = {name: column.take(picks) for name, column in found.items()}
        return block.filter(kept), found | {name: column.filter(kept) for name, column in keys.items()}

    def _read_keys(
        self, task: Task, block: pa.Table, name: str | None, said: Mapping[str, pa.Array], faults: Any, is_read: Mask
    ) -> tuple[dict[str, pa.Array], Mask]:
        """The columns that are decoded from keys, and which keys are bad. It adds to the messages' `faults`.

        `said` is what the values have in those columns.
        """
        found, problems = dict[str, pa.Array](), list[pa.Array | None]()
        if name is None and not self.upsert_key:
            return found, np.zeros(block.num_rows, bool)
        keys = as_array(block["key"])
        if self.upsert_key:
            problems.append(fault_where(mask(keys.is_null()), "is missing, and the stream updates by it"))
        if self.key_columns:
            structs, own = self.key_columns.read(task, keys)
            found |= zip(self.key_columns.columns.names, structs.flatten(), strict=True)
            problems.append(own and concat("cannot be read: ", own))
            problems += [_disagreements(column, found[column], values) for column, values in said.items()]
        if name and self.key_metadata:
            found[name], own = self.key_metadata.read(task, keys)
            problems.append(own and concat("cannot be read: ", own))
        elif name and self.format != "bytes":
            problems.append(fault_where(not_utf8(keys), 'is not UTF-8 text. "rawKey" reads any key'))
        if (first := first_fault(problems)) is None:
            return found, np.zeros(block.num_rows, bool)
        bad = mask(first.is_valid())
        faults[bad & is_read] = concat("the key ", first.filter(bad & is_read)).to_numpy(zero_copy_only=False)
        return found, bad

    def _read(self, task: Task, sieve: Sieve, wanted: pa.Schema) -> dict[str, pa.Array]:
        options = self.options
        if self.decoder:
            wanted = pa.schema([*wanted, *(self.hidden if self.format.startswith("debezium-") else ())])
            if not len(sieve):
                return {field.name: pa.nulls(0, field.type) for field in wanted}
            structs, faults = self.decoder.read(task, sieve.records, wanted)
            sieve.set_aside(faults)
            structs = structs if faults is None else structs.filter(faults.is_null())
            return dict(zip(wanted.names, structs.flatten(), strict=True))
        if self.format in ("text", "bytes"):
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
            for name in (name for name in empty if others and name.lower() not in keys and name not in self._checked):
                warn(task, f"Kafka messages lack the key {name}, which is read as null, and have {min(others)}")

    def _reject(
        self, task: Task, messages: pa.Table, faults: pa.Array, spans: list[Span], sound: int, stops: Mask | None
    ) -> None:
        places = _of_spans(messages, [f"{span.topic}[{span.partition}], offset " for span in spans], pa.string())
        origins, values = concat(places, as_array(messages["offset"]).cast(pa.string())), as_array(messages["value"])
        oversize = pc.greater(pc.binary_length(values), MAX_RECORD_BYTES)
        kept = pc.if_else(oversize, pc.binary_slice(values, 0, _KEPT_OF_OVERSIZE), values)
        records = (_base64 if self.format in _KEPT_IN_BASE64 else printable)(pc.fill_null(kept, b""))
        details = pc.replace_substring_regex(pc.fill_null(faults, "the value is blank"), "^the line ", "the value ")
        details = pc.replace_substring(details, "does not have the file's", "does not have the schema's")
        first = f"{origins[0]}: {details[0]}"
        if (at := pc.index(details, TRUNCATED).as_py()) >= 0:
            raise codes.UNSUPPORTED_CHANGE(
                f"{origins[at]}: {TRUNCATED}, and its message does not say which rows went.",
                "Have Debezium take a new snapshot into a new topic, and read that with a new checkpoint. "
                "To empty a table that is captured, use DELETE.",
            )
        if stops is not None and stops.any():
            at = int(stops.argmax())
            is_declared, cause = self.key_columns and self.key_columns.is_declared, details[at].as_py()
            if cause.startswith("the key " if is_declared else "the key disagrees"):
                raise codes.MALFORMED_RECORD(
                    f"{origins[at]}: {details[at]}. The message's key is {messages['key'][at].as_py()[:80]!r}.",
                    f"{LEAVE_KEY_OUT} That suits any key, such as Java's binary integers."
                    if is_declared
                    else "Pass as schema=... the value's columns without that one, so that it comes from the key. "
                    "Or, if you pass keySchema=, leave it out and use a new checkpoint.",
                )
            raise codes.MALFORMED_RECORD(
                f"{origins[at]}: {details[at]}. Without this change, the table would be wrong.",
                "If a column's type is the cause, give it one that fits in schema=..., or leave it out. "
                'To go on without the change, pass onBadRecord="reject".',
            )
        if self.options.fails:
            raise codes.MALFORMED_RECORD(
                f"{first}. The value is: {pc.utf8_slice_codeunits(records[:1], 0, 200)[0]}",
                'Pass onBadRecord="reject" to reject such messages.',
            )
        reject(task, "malformed", origins, details, records, Form("text" if self.decoder else self.format))
        task.note(ROWS_IN, None, len(records))
        if len(records) > sound:
            warn(task, f"rejected {len(records):,} of {count(len(records) + sound, 'message')}. The first is {first}")


def _disagreements(name: str, in_keys: pa.Array, in_values: pa.Array) -> pa.Array | None:
    """A value need not repeat its key, but must not contradict it."""
    if in_values.null_count == len(in_values) or in_keys.equals(in_values):
        return None
    sql = "SELECT if(v IS NOT NULL AND v IS DISTINCT FROM k, left(v::varchar, 80), NULL) FROM t"
    others = as_array(query(sql, t=pa.table({"k": in_keys, "v": in_values}))[0]).cast(pa.string())
    return fault_where(mask(others.is_valid()), concat(f"disagrees with the value, whose {name} is ", others))


def _base64(values: pa.Array) -> pa.Array:
    return pa.array(map(base64.b64encode, values.to_pylist()), pa.string())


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
