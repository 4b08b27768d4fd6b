"""The immutable tree that a `Column` holds, and that SQL text is parsed into. It knows nothing of any schema.

Operators are calls too: `Call("+", (a, b))`, `Call("and", ...)`, `Call("[]", (value, key))`. Nodes compare by value.
"""

import dataclasses
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from dstream.core import codes
from dstream.spark.errors import analysis
from dstream.spark.sql.types import DataType


@dataclass(frozen=True)
class Node:
    """An expression. A resolved `Value` is one too, so it can stand in a tree."""


@dataclass(frozen=True)
class Literal(Node):
    """A constant. `literals.literal_of(value)` finds the type of a Python value."""

    value: Any
    type: DataType


@dataclass(frozen=True)
class Name(Node):
    """A column, with any qualifier before it and any nested fields after it."""

    parts: tuple[str, ...]


@dataclass(frozen=True)
class Bound(Node):
    """The column of one DataFrame, as `df["a"]` gives it: the attribute that has this `id`.

    `frame` identifies that DataFrame, and decides between the sides of a self-join (see `Attribute.frames`).
    """

    id: int
    name: str
    frame: int | None = None


@dataclass(frozen=True)
class Star(Node):
    """Every column, or with `parts`, those of a qualifier or the fields of a struct."""

    parts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Call(Node):
    """An operator or function of the table. The last three are for aggregates and window functions."""

    name: str
    args: tuple[Node, ...] = ()
    distinct: bool = False
    filter: Node | None = None
    ignore_nulls: bool = False


@dataclass(frozen=True)
class PythonCall(Node):
    """A call of a user's function, which is a `sql.udf.UserDefinedFunction`."""

    function: Any
    args: tuple[Node, ...]
    keywords: tuple[str, ...] = ()


@dataclass(frozen=True)
class Cast(Node):
    """CAST, or TRY_CAST if `safe`."""

    child: Node
    type: DataType
    safe: bool = False


@dataclass(frozen=True)
class Alias(Node):
    """A named expression. Only a generator takes several names."""

    child: Node
    names: tuple[str, ...]
    metadata: dict[str, Any] | None = field(default=None, compare=False)


@dataclass(frozen=True)
class SortOrder(Node):
    """An entry of ORDER BY."""

    child: Node
    ascending: bool = True
    nulls_first: bool = True


@dataclass(frozen=True)
class Lambda(Node):
    """The function that a higher-order function takes. The body reads a parameter as a `Name`."""

    parameters: tuple[str, ...]
    body: Node


@dataclass(frozen=True)
class Frame:
    """ROWS or RANGE BETWEEN. A bound is an offset from the current row, below zero if before it, or None for no end."""

    unit: str
    start: Any
    end: Any
    is_signed: bool = field(default=False, compare=False)  # Then its name says -1 FOLLOWING for 1 PRECEDING.


@dataclass(frozen=True)
class Over(Node):
    """An aggregate or a window function, with OVER."""

    child: Node
    partition: tuple[Node, ...] = ()
    order: tuple[SortOrder, ...] = ()
    frame: Frame | None = None


_PART = r"`(?:[^`]|``)*`|[^.`]+"


def parse_name(text: str) -> Name | Star:
    """What `col(text)` means: dots part it, except between backquotes."""
    if not re.fullmatch(rf"(?:{_PART})(?:\.(?:{_PART}))*|", text):
        raise analysis(codes.INVALID_NAME, f"{text!r} is not a column name.", "Put a name with dots in backquotes.")
    found = re.findall(_PART, text) or [""]
    parts = tuple(part[1:-1].replace("``", "`") if part.startswith("`") else part for part in found)
    return Star(parts[:-1]) if found[-1] == "*" else Name(parts)


def walk(node: Node) -> Iterator[Node]:
    """Every node of a tree, outermost first."""
    yield node
    for part in vars(node).values():
        for child in part if isinstance(part, tuple) else (part,):
            if isinstance(child, Node):
                yield from walk(child)


def rewrite(node: Node, replace: Callable[[Node], Node | None]) -> Node:
    """A copy with the nodes for which `replace` gives another, outermost first."""

    def visit(part: Any) -> Any:
        if type(part) is tuple:
            return tuple(map(visit, part))
        return rewrite(part, replace) if isinstance(part, Node) else part

    return replace(node) or dataclasses.replace(node, **{name: visit(part) for name, part in vars(node).items()})


def describe(node: Node) -> str:
    """A tree as text, for messages."""
    match node:
        case Literal():
            return "NULL" if node.value is None else str(node.value)
        case Name():
            return ".".join(node.parts)
        case Star():
            return ".".join([*node.parts, "*"])
        case Bound():
            return node.name
        case Call():
            return f"{node.name}({', '.join(map(describe, node.args))})"
        case Alias():
            return f"{describe(node.child)} AS {', '.join(node.names)}"
        case Cast():
            return f"CAST({describe(node.child)} AS {node.type.simpleString().upper()})"
    return type(node).__name__
