"""What an expression is resolved against (a `Scope` of `Attribute`s), and what it resolves to (a `Value`)."""

import datetime
import hashlib
import itertools
import re
import zoneinfo
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from dstream.expr.database import literal, quote
from dstream.spark.expressions import tree
from dstream.spark.sql import types as T

STRING, BINARY, BOOLEAN, NULL = T.StringType(), T.BinaryType(), T.BooleanType(), T.NullType()
BYTE, SHORT, INT, LONG = T.ByteType(), T.ShortType(), T.IntegerType(), T.LongType()
FLOAT, DOUBLE = T.FloatType(), T.DoubleType()
DATE, TIMESTAMP, TIMESTAMP_NTZ = T.DateType(), T.TimestampType(), T.TimestampNTZType()

Kind = Literal["scalar", "aggregate", "analytic", "over", "generator", "time_window"]
"""What a planner must do with a value.

aggregate: `sql` is an expression over DuckDB's aggregates. With OVER, `Value.over` gives its SQL.
analytic: a function such as `rank` or `lag`, which needs OVER.
over: a call with its OVER clause. `children` are the function's arguments, the partition and the order.
generator: `sql` is a LIST with an element for each row to make, and `type` is a struct of the columns to make. With one
    column, an element is its value, and with more it is a struct of them. `detail` is true for an outer generator.
time_window: `window` or `session_window`, as `function` says. `children` are its arguments.
"""

_LONGEST_REPEATED = 200


@dataclass(frozen=True)
class Attribute:
    """A column that expressions can read. `sql` reads it, so its stored name may differ from `name`.

    `id` stays the same for as long as steps pass the column on unchanged, so that `df["a"]` finds it after a join.
    `frames` has the ids of the DataFrames that it has passed through. A `hidden` one is found only by its id or with a
    qualifier, as the right key of a join on names is, and a bare star leaves it out.
    """

    name: str
    type: T.DataType
    sql: str
    nullable: bool = True
    qualifier: str | None = None
    id: int = field(default_factory=itertools.count().__next__)
    frames: frozenset[int] = frozenset()
    hidden: bool = False
    metadata: Mapping[str, Any] | None = field(default=None, compare=False)


@dataclass(frozen=True)
class PythonFunction:
    """A function of Arrow arrays that some SQL calls by `name`.

    Before building a step: `ssc.registerFunction(f.name, f.fn, storage.arrow_type(f.returns), vectorized=True)`.
    """

    name: str
    fn: Callable[..., Any] = field(compare=False)
    returns: T.DataType


@dataclass(frozen=True)
class Value(tree.Node):
    """A resolved expression. `sql` has exactly the DuckDB type for `type`, and needs no brackets around it.

    `name` is the name of its column, and `text` is how it reads inside the name of another. `attribute` is set if it is
    a column that is passed on unchanged. `function` is the name of the definition that made it.
    """

    sql: str
    type: T.DataType
    nullable: bool = True
    name: str = ""
    text: str = ""
    children: tuple["Value", ...] = field(default=(), compare=False, repr=False)
    kind: Kind = "scalar"
    function: str = ""
    attribute: Attribute | None = None
    literal: tree.Literal | None = None
    is_constant: bool = False
    aliases: tuple[str, ...] = ()
    metadata: Mapping[str, Any] | None = field(default=None, compare=False)
    python: PythonFunction | None = None
    over: Callable[[str], str] | None = field(default=None, compare=False)
    detail: Any = field(default=None, compare=False)

    def __str__(self) -> str:
        return self.sql

    def walk(self) -> Iterator["Value"]:
        """This value and all that it is made of, outermost first."""
        yield self
        for child in self.children:
            yield from child.walk()

    def find(self, *kinds: Kind) -> list["Value"]:
        """The outermost values of these kinds."""
        return [self] if self.kind in kinds else [found for child in self.children for found in child.find(*kinds)]

    @property
    def python_functions(self) -> list[PythonFunction]:
        """The functions to register before `sql` can run."""
        return list(dict.fromkeys(value.python for value in self.walk() if value.python))

    @property
    def field(self) -> T.StructField:
        """Its column in a schema."""
        return T.StructField(self.name, self.type, self.nullable, dict(self.metadata or {}))


@dataclass(frozen=True)
class Scope:
    """The columns that names mean, and the session's settings.

    `functions` are those of `spark.udf.register`, by names in lower case. `substitute` is called with each value once
    it is resolved, innermost first, and returns it or another to stand in its place. So a planner can put a column
    where an aggregate, a grouping key, a window or a generator was. `extension` resolves nodes of a planner's own.
    """

    attributes: Sequence[Attribute] = ()
    timezone: str = "UTC"
    ansi: bool = True
    functions: Mapping[str, Any] = field(default_factory=dict)
    substitute: Callable[[Value], Value] | None = None
    extension: Callable[[tree.Node, "Scope"], Value] | None = None
    variables: Mapping[str, Value] = field(default_factory=dict)
    arrow_udfs: bool = True  # spark.sql.execution.pythonUDF.arrow.enabled


def attributes_of(schema: T.StructType, qualifier: str | None = None) -> list[Attribute]:
    """New attributes for a table whose columns are stored under their own names."""
    return [Attribute(f.name, f.dataType, quote(f.name), f.nullable, qualifier, metadata=f.metadata) for f in schema]


def value_of(attribute: Attribute, name: str | None = None) -> Value:
    """The value that reads a column."""
    name = attribute.name if name is None else name
    return Value(
        attribute.sql, attribute.type, attribute.nullable, name, name, attribute=attribute, metadata=attribute.metadata
    )


def variable(*context: object) -> str:
    """A name for a parameter of a DuckDB lambda. It follows from `context` alone, so SQL is the same in every run."""
    return f"_v{hashlib.sha256(' '.join(map(str, context)).encode()).hexdigest()[:8]}"


def let(value: Value | str, body: Callable[[str], str]) -> str:
    """The SQL of `body`, which may repeat its argument freely: what is long, random or Python is evaluated once."""
    sql = str(value)
    name = variable(sql)
    is_repeatable = len(sql) <= _LONGEST_REPEATED and not re.search(r"\b(?:random|uuid|udf_\w+|spark_\w+)\(", sql)
    if is_repeatable or re.search(r"\bOVER \(", inner := body(name)):
        return body(sql)
    return f"list_transform([{sql}], lambda {name}: {inner})[1]"


def fail(condition: str, *message: str) -> str:
    """SQL that fails the query, under the name of Spark's error. Each part of the message is SQL for some text."""
    return f"error(concat({', '.join([literal(f'[{condition}] '), *message])}))"


def local_time(instant: Value | str, zone: str) -> str:
    """SQL for the TIMESTAMP that a zone's clocks show at a TIMESTAMPTZ. In UTC it avoids the slow calendar library."""
    if (offset := _offset_us(zone)) is None:
        return f"timezone({literal(zone)}, {instant})"
    return f"make_timestamp(epoch_us({instant}){f' + {offset}' if offset else ''})"


def instant(local: Value | str, zone: str) -> str:
    """The reverse of `local_time`. Of two instants when the clocks go back, it gives the first, as Java does."""

    def first(time: str) -> str:
        name = literal(zone)
        early = f"make_timestamptz(epoch_us(timezone({name}, {time} - INTERVAL 1 DAY)) + 86400000000)"
        return f"if(timezone({name}, {early}) = {time}, {early}, timezone({name}, {time}))"

    if (offset := _offset_us(zone)) is None:
        return let(local, first)
    return f"make_timestamptz(epoch_us({local}){f' - {offset}' if offset else ''})"


def _offset_us(zone: str) -> int | None:
    """How far ahead of UTC a zone is, if that never changes."""
    found = re.fullmatch(r"(?:Etc/)?(?:UTC|GMT|UT|Z)|(?:UTC|GMT|UT)?([+-])(\d\d?)(?::?(\d\d))?", zone)
    if found is None:
        return None
    return (-1 if found[1] == "-" else 1) * (int(found[2] or 0) * 60 + int(found[3] or 0)) * 60_000_000


def tzinfo(zone: str) -> datetime.tzinfo:
    """A session's time zone, for Python."""
    offset = _offset_us(zone)
    return zoneinfo.ZoneInfo(zone) if offset is None else datetime.timezone(datetime.timedelta(microseconds=offset))
