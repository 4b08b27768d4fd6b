"""An Avro schema as a tree of types, each of which knows the Arrow type that it is read as."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow as pa

from dstream.core import codes
from dstream.core.errors import DStreamError
from dstream.formats import logical_types
from dstream.formats.logical_types import Logical

SCALARS = {
    "null": pa.string(),
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "bytes": pa.binary(),
    "string": pa.string(),
    "fixed": pa.binary(),
    "enum": pa.string(),
}
PROMOTIONS = {
    "int": ("long", "float", "double"),
    "long": ("float", "double"),
    "float": ("double",),
    "string": ("bytes",),
    "bytes": ("string",),
}
_NAMED = ("record", "fixed", "enum")


class Field(NamedTuple):
    """Of a record; or a branch of a union, which is named after its type. A `default` is as the schema spells it."""

    name: str
    type: "Type"
    aliases: tuple[str, ...] = ()
    default: Any = None


@dataclass(frozen=True, eq=False)
class Type:
    """The `kind` is Avro's word for it, or "column" for a scalar that is known only by its Arrow type."""

    kind: str
    arrow: pa.DataType
    name: str = ""
    fields: tuple[Field, ...] = ()
    items: "Type | None" = None
    symbols: tuple[str, ...] = ()
    default_symbol: str | None = None
    size: int = 0
    logical: Logical | None = None

    @property
    def members(self) -> list[Field]:
        """The branches of a union, other than null."""
        return [field for field in self.fields if field.type.kind != "null"]

    @property
    def plain(self) -> "Type":
        """For a union whose values all fit one of its branches, that branch. Every column can hold null."""
        return (self.kind == "union" and _widest(self.members)) or self


def parse(texts: Sequence[str]) -> Type:
    """The last of these schemas. Those before it define the names that it refers to."""
    known: dict[str, Type | None] = {}
    try:
        return [_parse(json.loads(text), "", known) for text in texts][-1]
    except DStreamError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise codes.INVALID_SCHEMA(f"cannot read the Avro schema: {cause}.") from None


def record(fields: Sequence[Field], name: str = "") -> Type:
    """A record of these fields."""
    return Type("record", pa.struct([(field.name, field.type.arrow) for field in fields]), name, tuple(fields))


def of_column(kind: pa.DataType) -> Type:
    """What reads any schema whose values fit a column of this type."""
    if pa.types.is_struct(kind):
        return record([Field(field.name, of_column(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return Type("map", pa.map_(pa.string(), (items := of_column(kind.item_type)).arrow), items=items)
    if pa.types.is_nested(kind):
        return Type("array", pa.list_((items := of_column(kind.value_type)).arrow), items=items)
    return Type("column", kind)


def _parse(node: Any, namespace: str, known: dict[str, Type | None]) -> Type:
    if isinstance(node, list):
        branches = [_parse(branch, namespace, known) for branch in node]
        union = Type("union", pa.null(), fields=tuple(Field(one.name or one.kind, one) for one in branches))
        return replace(union, arrow=(_widest(union.members) or record(union.members)).arrow)
    node = {"type": node} if isinstance(node, str) else node
    if not isinstance(kind := node["type"], str):
        return _parse(kind, namespace, known)
    if kind in ("array", "map"):
        items = _parse(node["items" if kind == "array" else "values"], namespace, known)
        return Type(kind, pa.list_(items.arrow) if kind == "array" else pa.map_(pa.string(), items.arrow), items=items)
    if kind not in _NAMED:
        return _annotated(Type(kind, SCALARS[kind]), node) if kind in SCALARS else _defined(kind, namespace, known)
    space, _, name = node["name"].rpartition(".")
    space = space or node.get("namespace", namespace) or ""
    known[full_name := f"{space}.{name}"] = None
    if kind == "record":
        found = record([_field(field, space, known) for field in node["fields"]], name)
    elif kind == "enum":
        found = Type(kind, pa.string(), name, symbols=tuple(node["symbols"]), default_symbol=node.get("default"))
    else:
        found = Type(kind, pa.binary(), name, size=abs(int(node["size"])))
    known[full_name] = found = _annotated(found, node)
    return found


def _field(node: Any, namespace: str, known: dict[str, Type | None]) -> Field:
    kind = _parse(node["type"], namespace, known)
    return Field(node["name"], kind, tuple(node.get("aliases", ())), node.get("default"))


def _defined(name: str, namespace: str, known: dict[str, Type | None]) -> Type:
    spellings = [name] if "." in name else [f"{namespace}.{name}", f".{name}"]
    if not (found := [known[spelling] for spelling in spellings if spelling in known]):
        raise ValueError(f"it does not define the type {name}")
    if found[0] is None:
        raise codes.UNSUPPORTED_TYPE(
            f"the Avro record {name} contains itself, which no column can.",
            'Read the messages with format="bytes", and decode them with mapArrow.',
        )
    return found[0]


def _annotated(plain: Type, node: Any) -> Type:
    """Kafka Connect's name for a type says more than Avro's."""
    given = {**node.get("connect.parameters", {}), **node}
    precision = given.get("connect.decimal.precision", given.get("precision"))
    for name in filter(None, (node.get("connect.name"), node.get("logicalType"))):
        if logical := logical_types.find(name, plain.arrow, precision and int(precision), int(given.get("scale", 0))):
            return replace(plain, arrow=logical.type, logical=logical)
    return plain


def _widest(members: Sequence[Field]) -> Type | None:
    kinds = {member.type.kind: member.type for member in members if not member.type.logical}
    if len(members) == 2 and kinds.keys() in ({"int", "long"}, {"float", "double"}):
        return kinds.get("long") or kinds["double"]
    return None if len(members) > 1 else members[0].type if members else Type("null", SCALARS["null"])
