"""A table's columns: their Arrow types, their names in the files, and whether older files can be read as them."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.core import codes

_TYPES = {
    "byte": pa.int8(),
    "short": pa.int16(),
    "integer": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "boolean": pa.bool_(),
    "void": pa.null(),
    "string": pa.string(),
    "binary": pa.binary(),
    "date": pa.date32(),
    "timestamp": pa.timestamp("us", "UTC"),
    "timestamp_ntz": pa.timestamp("us"),
}
_WIDER = {
    "byte": ("short", "integer", "long"),
    "short": ("integer", "long"),
    "integer": ("long",),
    "float": ("double",),
}
_READER_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "typeWidening-preview", "v2Checkpoint"),
    *("vacuumProtocolCheck", "variantType", "variantType-preview"),  # A column of variants is refused by its type.
}

Leaves = Mapping[str, list[str]]
"""The physical path and the Delta type of each column, or of each part of a nested one."""


class Columns(NamedTuple):
    """`physical` is `logical` under the names that the files have, which differ under column mapping."""

    logical: pa.Schema
    physical: pa.Schema
    leaves: Leaves
    is_partitioned: bool

    @classmethod
    def of(cls, metadata: Json, origin: str) -> "Columns":
        """From a `metaData` action."""
        mode = (metadata.get("configuration") or {}).get("delta.columnMapping.mode", "none")
        if mode not in ("none", "name"):
            raise codes.UNSUPPORTED_FEATURE(
                f"{origin} has column mapping by {mode}, and deltaStream reads only column mapping by name."
            )
        tree, is_mapped = json.loads(metadata["schemaString"]), mode == "name"
        leaves = {name[1:]: [path[1:], kind] for name, path, kind in _leaves(tree, "", "", is_mapped)}
        for name, (_, kind) in leaves.items():
            if kind not in _TYPES and not kind.startswith("decimal"):
                raise codes.UNSUPPORTED_TYPE(f"{origin} has {name} of type {kind}, which a stream cannot hold.")
        logical, physical = (pa.schema(list(_arrow(tree, by_physical))) for by_physical in (False, is_mapped))
        return cls(logical, physical, leaves, bool(metadata.get("partitionColumns")))


def check_protocol(protocol: Json, origin: str) -> None:
    """Refuse a table that can be read right only with a feature that is missing here."""
    unknown = sorted(set(protocol.get("readerFeatures") or ()) - _READER_FEATURES)
    if unknown or protocol["minReaderVersion"] > 3:
        needed = f"the reader feature {unknown[0]}" if unknown else f"reader version {protocol['minReaderVersion']}"
        raise codes.UNSUPPORTED_FEATURE(f"{origin} needs {needed}, which deltaStream lacks.")


def difference(old: Leaves, new: Leaves) -> str | None:
    """How a schema has changed, if it has, worded to follow the table's name."""
    added, dropped = ([name for name in ours if name not in theirs] for ours, theirs in ((new, old), (old, new)))
    changes = [
        *(f"gained the column {name}" for name in added),
        *(f"lost the column {name}" for name in dropped),
        *(_replaced(name, old[name], new[name]) for name in new if name in old and old[name] != new[name]),
    ]
    return " and ".join(changes[:3]) or None


def conflict(old: Leaves, new: Leaves) -> str | None:
    """The change for which files that were written under the `old` schema cannot be read under the `new` one."""
    for name, (path, kind) in old.items():
        if name in new and (new[name][0] != path or new[name][1] not in (kind, *_WIDER.get(kind, ()))):
            return _replaced(name, old[name], new[name])
    return None


def _replaced(name: str, old: list[str], new: list[str]) -> str:
    return f"replaced the column {name}" if old[1] == new[1] else f"changed {name} from {old[1]} to {new[1]}"


def _name(field: Json, by_physical: bool) -> str:
    return field["metadata"]["delta.columnMapping.physicalName"] if by_physical else field["name"]


def _leaves(kind: Json, name: str, path: str, is_mapped: bool) -> Iterator[tuple[str, str, str]]:
    if isinstance(kind, str):
        yield name, path, kind
        return
    for field in kind.get("fields", ()):
        yield from _leaves(field["type"], f"{name}.{field['name']}", f"{path}.{_name(field, is_mapped)}", is_mapped)
    for part in (part for part in ("element", "key", "value") if f"{part}Type" in kind):
        yield from _leaves(kind[f"{part}Type"], f"{name}.{part}", f"{path}.{part}", is_mapped)


def _arrow(kind: Json, by_physical: bool) -> pa.DataType:
    if isinstance(kind, str):
        return _TYPES.get(kind) or pa.decimal128(*map(int, re.findall(r"\d+", kind)))
    if kind["type"] == "array":
        return pa.list_(_arrow(kind["elementType"], by_physical))
    if kind["type"] == "map":
        return pa.map_(_arrow(kind["keyType"], by_physical), _arrow(kind["valueType"], by_physical))
    return pa.struct([(_name(field, by_physical), _arrow(field["type"], by_physical)) for field in kind["fields"]])
