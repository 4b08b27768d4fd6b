"""A stream's columns in a Delta table: their types, whether an existing table suits them, and their statistics."""

import json
from datetime import timedelta
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dstream.connectors.transactional import Rule, not_null
from dstream.core import codes
from dstream.expr.schemas import sql_type

_SIGNED = {pa.uint8(): pa.int16(), pa.uint16(): pa.int32(), pa.uint32(): pa.int64(), pa.uint64(): pa.decimal128(20, 0)}
_PLAIN_FEATURES = {"appendOnly", "changeDataFeed", "checkConstraints", "deletionVectors", "invariants", "timestampNtz"}


def stored(schema: pa.Schema) -> pa.Schema:
    """The types that hold these columns' values unchanged."""
    return pa.schema([(field.name, _stored(field.type, field.name)) for field in schema])


def inspect(table: Any, schema: pa.Schema, origin: str, *, writes_files: bool) -> list[Rule]:
    """Refuse a table with other columns, or say which rows it would refuse. `schema` has the `stored` types."""
    found, rules = {field.name: field for field in pa.schema(table.schema().to_arrow())}, []
    if writes_files and (feature := _unchecked_feature(table)):
        raise codes.INCOMPATIBLE_TARGET(
            f"{origin} has {feature}, which toDelta does not apply when it appends.", "Use a plain table."
        )
    for field in schema:
        if (theirs := found.pop(field.name, None)) is None or theirs.type != field.type:
            raise codes.INCOMPATIBLE_TARGET(
                f"{origin} has no column {field.name!r} of type {sql_type(field.type).lower()}.",
                "Cast or drop it in the stream, or add it with deltalake's DeltaTable.alter.add_columns().",
            )
        rules += [] if theirs.nullable else [not_null(field.name)]
    for field in (field for field in found.values() if not field.nullable):
        raise codes.INCOMPATIBLE_TARGET(f"{origin} requires column {field.name!r}, which the stream lacks.", "Add it.")
    return rules


def statistics(rows: pa.Table) -> str:
    """What lets a reader skip a file. Times are in milliseconds there, so they are rounded outwards."""
    least, greatest = {}, {}
    for field, column in zip(rows.schema, rows.columns, strict=True):
        if column.null_count < len(column) and (pa.types.is_integer(field.type) or pa.types.is_temporal(field.type)):
            low, high = (bound.as_py() for bound in pc.min_max(column).values())
            if pa.types.is_timestamp(field.type):
                if high.year == 9999:
                    continue
                high += timedelta(microseconds=999)
                low, high = (time.isoformat(timespec="milliseconds").replace("+00:00", "Z") for time in (low, high))
            least[field.name], greatest[field.name] = low, high
    nulls = {field.name: rows[field.name].null_count for field in rows.schema if not pa.types.is_nested(field.type)}
    counts = {"numRecords": rows.num_rows, "nullCount": nulls}
    return json.dumps({**counts, "minValues": least, "maxValues": greatest}, default=str)


def _stored(kind: pa.DataType, name: str) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _stored(field.type, name)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_stored(kind.key_type, name), _stored(kind.item_type, name))
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(pa.field("element", _stored(kind.value_type, name)))
    if pa.types.is_dictionary(kind) or pa.types.is_null(kind):
        return pa.string()
    if pa.types.is_timestamp(kind) and kind.unit != "ns":
        return pa.timestamp("us", kind.tz and "UTC")
    is_unknown = pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType)
    if is_unknown or (pa.types.is_temporal(kind) and not pa.types.is_date32(kind)):
        raise codes.UNSUPPORTED_TYPE(
            f"Delta has no type that holds all of {name}, which has values of type {kind}.",
            f"Cast it first, as in {name}::{'timestamp' if pa.types.is_timestamp(kind) else 'varchar'}.",
        )
    return _SIGNED.get(kind, kind)


def _unchecked_feature(table: Any) -> str | None:
    """deltalake takes finished files on trust, so whatever would have shaped or checked their rows is refused."""
    metadata = table.metadata()
    if metadata.partition_columns:
        return "partition columns"
    if metadata.configuration.get("delta.columnMapping.mode", "none") != "none":
        return "column mapping"
    if any(name.startswith("delta.constraints.") for name in metadata.configuration):
        return "a constraint"
    if any(f'"delta.{word}' in table.schema().to_json() for word in ("invariants", "generation", "identity")):
        return "an invariant or a generated column"
    others = set(table.protocol().writer_features or ()) - _PLAIN_FEATURES
    return f"the feature {min(others)}" if others else None
