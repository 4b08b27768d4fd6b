"""`Relation`: one step of a DataFrame, as a recipe that can be built any number of times."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from dstream.core.columns import PREFIX
from dstream.core.ordering import inputs_first
from dstream.expr.calls import reference
from dstream.expr.database import quote
from dstream.expr.syntax import Expression, parse_one
from dstream.graph.global_watermark import WatermarkGroup
from dstream.planner.nodes import PlanNode
from dstream.spark.expressions.storage import arrow_type
from dstream.spark.expressions.values import Attribute, PythonFunction, Scope, Value
from dstream.spark.sql import types as T

if TYPE_CHECKING:
    from dstream.api.context import StreamingContext
    from dstream.spark.sql.session import SparkSession

DELAY = "spark.watermarkDelayMs"
"""The key in a column's metadata that marks it as event time."""

_LONGEST_NAME = 100
_ids = itertools.count()


@dataclass(frozen=True)
class Query:
    """What a streaming relation is built for. A bounded job has no context."""

    ssc: "StreamingContext | None" = None
    mode: str = "append"
    watermarks: WatermarkGroup = field(default_factory=WatermarkGroup)


@dataclass(frozen=True, eq=False)
class Relation:
    """`plan(query, *plans of the inputs)` gives a node whose columns are the attributes, under their stored names.

    `kind` and `detail` are what the rules of output modes read. `values` are the expressions that it evaluates.
    The batch inputs of a streaming relation come as `nodes.Values`.
    """

    session: "SparkSession"
    kind: str
    label: str
    attributes: Sequence[Attribute]
    plan: Callable[..., PlanNode]
    inputs: tuple["Relation", ...] = ()
    values: Sequence[Value] = ()
    detail: Any = None
    id: int = field(default_factory=_ids.__next__, init=False)
    is_streaming: bool = field(init=False)

    def __post_init__(self) -> None:
        attributes = tuple(replace(each, frames=each.frames | {self.id}) for each in self.attributes)
        is_streaming = self.kind == "stream" or any(each.is_streaming for each in self.inputs)
        vars(self).update(attributes=attributes, is_streaming=is_streaming)

    @property
    def shown(self) -> list[Attribute]:
        """The columns that users see."""
        return [each for each in self.attributes if not each.hidden]

    @property
    def schema(self) -> T.StructType:
        """Their names and types."""
        return T.StructType([T.StructField(a.name, a.type, a.nullable, dict(a.metadata or {})) for a in self.shown])

    @property
    def scope(self) -> Scope:
        """What expressions over it are resolved against."""
        return self.session._scope(self.attributes)

    @property
    def python_functions(self) -> list[PythonFunction]:
        """Those that its own expressions call."""
        return [function for value in self.values for function in value.python_functions]

    def then(self, kind: str, label: str, plan: Callable[..., PlanNode], **changes: Any) -> "Relation":
        """A step after this one. By default it has the same columns."""
        return Relation(self.session, kind, label, changes.pop("attributes", self.attributes), plan, (self,), **changes)

    def with_attributes(self, attributes: Sequence[Attribute]) -> "Relation":
        """The same stored columns, under other names or qualifiers."""
        return self.then("alias", "alias", lambda query, rows: rows, attributes=attributes)

    def lineage(self) -> list["Relation"]:
        """All that it is made from, inputs first, and then itself."""
        return inputs_first([self], lambda relation: relation.inputs)


def stored(attribute: Attribute) -> str:
    """The name of its column in a plan node."""
    return attribute.sql[1:-1].replace('""', '"')


def stored_schema(attributes: Iterable[Attribute]) -> pa.Schema:
    """The columns of a plan node."""
    return pa.schema([(stored(each), arrow_type(each.type)) for each in attributes])


def stored_apart(attributes: Iterable[Attribute], others: Iterable[Attribute] = ()) -> list[Attribute]:
    """Each under a stored name that no other has. That is its own if it can be, and is the same in every run."""
    taken, result = {stored(each).lower() for each in others}, []
    for each in attributes:
        base = each.name[:_LONGEST_NAME].replace("\0", "")
        base = base if base and not base.lower().startswith(PREFIX) else f"column{base}"
        names = itertools.chain([base], (f"{base}_{number}" for number in itertools.count(2)))
        taken.add((name := next(name for name in names if name.lower() not in taken)).lower())
        result.append(replace(each, sql=quote(name)))
    return result


def attribute_for(value: Value) -> Attribute:
    """The column that a value makes, which has no stored name yet. One that is passed on keeps its identity."""
    if value.attribute is not None and not value.aliases:
        return replace(value.attribute, name=value.name, hidden=False)
    return Attribute(value.name, value.type, "", value.nullable, metadata=value.metadata)


def new_attributes(schema: T.StructType) -> list[Attribute]:
    """The columns of a new table."""
    return stored_apart(Attribute(f.name, f.dataType, "", f.nullable, metadata=f.metadata) for f in schema)


def delay_of(column: Attribute | Value) -> int | None:
    """The delay of its watermark in microseconds, if it is event time."""
    return int(column.metadata[DELAY]) * 1000 if column.metadata and DELAY in column.metadata else None


@functools.lru_cache(maxsize=4096)
def item(sql: str, name: str = "") -> Expression:
    """DuckDB SQL as an expression of a plan node, which makes the column `name`."""
    if name and sql == quote(name):
        return Expression(sql, reference(name))
    return parse_one(f"{sql} AS {quote(name)}" if name else sql, "select")
