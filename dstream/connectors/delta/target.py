"""Whether a stream fits a table: the types that Delta has, and what a table asks of those who write to it."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence

import pyarrow as pa

from dstream.connectors.delta.log import Snapshot
from dstream.connectors.staged import Rule, not_null
from dstream.core import codes
from dstream.expr.database import SqlError, describe, literal, quote
from dstream.expr.schemas import find_column, sql_type

FEED_COLUMNS = {"_change_type", "_commit_version", "_commit_timestamp"}

_SIGNED = {pa.uint8(): pa.int16(), pa.uint16(): pa.int32(), pa.uint32(): pa.int64(), pa.uint64(): pa.decimal128(20, 0)}
_KNOWN_FEATURES = {
    *("appendOnly", "changeDataFeed", "checkConstraints", "columnMapping", "deletionVectors", "generatedColumns"),
    *("invariants", "timestampNtz", "v2Checkpoint", "variantType"),
}
_CONSTRAINT = "delta.constraints."
_WORDS = ("and", "or", "not", "in", "is", "null", "between", "true", "false")
_TOKEN = re.compile(
    r"[\s<>=!(),]|-?\d+(?:\.\d+)?\b|'[^'\\]*'(?!')|`(?P<quoted>[\w ]+)`|(?P<word>[^\W\d]\w*)|(?P<other>.)"
)
_MOST_NAME_BYTES = 255


def stored_schema(schema: pa.Schema) -> pa.Schema:
    """The types that hold these columns' values unchanged."""
    return pa.schema([(field.name, _stored(field.type, field.name)) for field in schema])


def in_microseconds(kind: pa.DataType) -> pa.DataType:
    """The same type with no times in nanoseconds, which Delta lacks."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(in_microseconds(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(in_microseconds(kind.key_type), in_microseconds(kind.item_type))
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return kind if (inner := in_microseconds(kind.value_type)) == kind.value_type else pa.list_(inner)
    return pa.timestamp("us", kind.tz) if pa.types.is_timestamp(kind) and kind.unit == "ns" else kind


def partition_columns(schema: pa.Schema, names: Sequence[str]) -> list[str]:
    """The columns of `partitionBy`. `schema` has the stored types."""
    columns = list(dict.fromkeys(find_column(schema, name, "toDelta's partitionBy") for name in names))
    if len(columns) == len(schema):
        raise codes.INVALID_ARGUMENT("toDelta's partitionBy leaves no column for the files.", "Name fewer.")
    for field in map(schema.field, columns):
        if pa.types.is_nested(field.type) or pa.types.is_binary(field.type) or pa.types.is_floating(field.type):
            raise codes.UNSUPPORTED_TYPE(
                f"toDelta cannot partition by {field.name}, which is {sql_type(field.type).lower()}.",
                "Use text, whole numbers, decimals, booleans, dates or timestamps.",
            )
    return columns


def inspect(table: Snapshot, schema: pa.Schema, origin: str, *, upserts: bool) -> list[Rule]:
    """Refuse a table that does not fit, or say which rows it would refuse. `schema` has the stored types."""
    found = {field.name: field for field in _fields(table)}
    partitions, rules = table.metadata["partitionColumns"], []
    if upserts and table.configuration.get("delta.appendOnly") == "true":
        raise codes.INCOMPATIBLE_TARGET(f"{origin} is append-only, and this sink upserts.", "Use another table.")
    if not upserts and (feature := _unknown_feature(table)):
        raise codes.INCOMPATIBLE_TARGET(f"{origin} has {feature}, which toDelta lacks.", "Use another table.")
    for field in schema:
        if (theirs := found.pop(field.name, None)) is None:
            raise codes.INCOMPATIBLE_TARGET(
                f"{origin} has no column {field.name!r} of type {sql_type(field.type).lower()}.",
                "Rename or drop it in the stream, or add it with deltalake's DeltaTable.alter.add_columns().",
            )
        if not _holds(theirs.type, field.type):
            kind = sql_type(theirs.type).lower()
            raise codes.INCOMPATIBLE_TARGET(
                f"column {field.name!r} is {kind} in {origin}, and {sql_type(field.type).lower()} in the stream.",
                f"Cast it in the stream, as in {quote(field.name)}::{kind}.",
            )
        rules += [] if theirs.nullable else [not_null(field.name)]
        rules += _folder_rules(field.name) if field.name in partitions and pa.types.is_string(field.type) else []
    for field in found.values():
        if not _is_generated(field) and (not field.nullable or field.name in partitions):
            raise codes.INCOMPATIBLE_TARGET(
                f"{origin} requires column {field.name!r}, which the stream lacks.", "Add it."
            )
    partition_columns(schema, [name for name in partitions if name in schema.names and len(schema) > len(partitions)])
    return [*rules, *_constraint_rules(table, schema)]


def takes_plain_files(table: Snapshot, schema: pa.Schema) -> bool:
    """Whether the table has nothing that shapes or checks rows as they are written."""
    return not (
        table.configuration.get("delta.columnMapping.mode", "none") != "none"
        or any(name.startswith(_CONSTRAINT) for name in table.configuration)
        or re.search(r'"delta\.(invariants|generation)', table.metadata["schemaString"])
        or any(field.name in schema.names and field.type != schema.field(field.name).type for field in _fields(table))
    )


def completed(table: Snapshot, rows: pa.Table) -> pa.Table:
    """The rows with the table's columns, except those that deltalake is to generate."""
    fields = [field for field in _fields(table) if field.name in rows.column_names or not _is_generated(field)]
    return pa.table(
        {f.name: rows[f.name] if f.name in rows.column_names else pa.nulls(len(rows), f.type) for f in fields}
    )


def widened(table: Snapshot, rows: pa.Table) -> pa.Table:
    """The rows in their stored types, or in the table's where those are wider."""
    ours = stored_schema(rows.schema)
    wider = {f.name: f.type for f in _fields(table) if f.name in ours.names and _holds(f.type, ours.field(f.name).type)}
    return rows.cast(ours).cast(pa.schema([(field.name, wider.get(field.name, field.type)) for field in ours]))


def _holds(wide: pa.DataType, narrow: pa.DataType) -> bool:
    """Whether a stored type has every value of another."""
    is_whole = pa.types.is_integer(narrow)
    if pa.types.is_decimal(wide) and is_whole:
        return wide.precision - wide.scale >= len(str(2 ** (narrow.bit_width - 1)))
    if pa.types.is_decimal(wide) and pa.types.is_decimal(narrow):
        return wide.scale >= narrow.scale and wide.precision - wide.scale >= narrow.precision - narrow.scale
    if (pa.types.is_integer(wide) and is_whole) or (
        pa.types.is_floating(wide) and (is_whole or narrow == pa.float32())
    ):
        return wide == narrow or wide.bit_width > narrow.bit_width
    return wide == narrow


def _fields(table: Snapshot) -> pa.Schema:
    from deltalake import Schema

    return pa.schema(Schema.from_json(table.metadata["schemaString"]).to_arrow())


def _is_generated(field: pa.Field) -> bool:
    return b"delta.generationExpression" in (field.metadata or ())


def _unknown_feature(table: Snapshot) -> str | None:
    fields = json.loads(table.metadata["schemaString"])["fields"]
    if any("delta.identity.start" in field["metadata"] for field in fields):
        return "an identity column"
    others = set(table.protocol.get("writerFeatures") or ()) - _KNOWN_FEATURES - {"identityColumns"}
    return f"the feature {min(others)}" if others else None


def _folder_rules(name: str) -> list[Rule]:
    too_long = f"strlen(url_encode({literal(name)})) + 1 + strlen(url_encode({quote(name)})) > {_MOST_NAME_BYTES}"
    return [
        Rule([name], f"{quote(name)} = ''", f"{name} is empty, which Delta reads as null in a partition column"),
        Rule([name], too_long, f"{name} is too long for the name of a partition's folder"),
    ]


def _constraint_rules(table: Snapshot, schema: pa.Schema) -> Iterator[Rule]:
    """Those for plain comparisons, which mean the same in Spark's SQL and DuckDB's. Null breaks a constraint."""
    known = {name.lower(): name for name in schema.names}
    for name, text in ((name, text) for name, text in table.configuration.items() if name.startswith(_CONSTRAINT)):
        tokens = list(_TOKEN.finditer(text))
        named = {at: (token["quoted"] or token["word"] or "").lower() for at, token in enumerate(tokens)}
        named = {at: word for at, word in named.items() if word and tokens[at][0].lower() not in _WORDS}
        if any(token["other"] for token in tokens) or not known.keys() >= set(named.values()):
            continue
        condition = "".join(f"t.{quote(known[named[at]])}" if at in named else own[0] for at, own in enumerate(tokens))
        with contextlib.suppress(SqlError):
            describe(f"SELECT ({condition}) IS NOT TRUE FROM t", t=schema)
            why = f"it breaks the constraint {name.removeprefix(_CONSTRAINT)}, {text}"
            yield Rule([known[word] for word in named.values()], f"({condition}) IS NOT TRUE", why)


def _stored(kind: pa.DataType, name: str) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _stored(field.type, name)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_stored(kind.key_type, name), _stored(kind.item_type, name))
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(pa.field("element", _stored(kind.value_type, name)))
    if pa.types.is_dictionary(kind) or pa.types.is_null(kind):
        return pa.string()
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz and "UTC")
    is_unknown = pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType)
    if is_unknown or (pa.types.is_temporal(kind) and not pa.types.is_date32(kind)):
        raise codes.UNSUPPORTED_TYPE(
            f"Delta has no type that holds all of {name}, which has values of type {kind}.",
            f"Cast it first, as in {name}::varchar.",
        )
    return _SIGNED.get(kind, kind)
