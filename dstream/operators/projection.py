"""`where` and `select` as SQL that is checked when the job is built, and that carries hidden columns along."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from dstream.core import codes
from dstream.core.columns import hidden, visible
from dstream.core.task import Task
from dstream.expr.database import SqlError, describe, query, quote
from dstream.expr.pipeline import ROWS, then
from dstream.expr.schemas import format_schema
from dstream.expr.syntax import Expression
from dstream.graph.contracts import RequiredColumns

_LOSSY_TYPE = re.compile(r"\b(UHUGEINT|BIGNUM|BIT|VARIANT|TIME WITH TIME ZONE)(?=$|[,)\[])|\bUNION(?=\()")
"""Arrow has no such type, and would get another value or DuckDB's own bytes."""


@dataclass(frozen=True)
class Projection:
    """One SQL step. It always `reads` some columns, and `passes` others on untouched, to be read only if demanded."""

    label: str
    sql: str
    schema: pa.Schema
    reads: frozenset[str]
    passes: frozenset[str]

    def __call__(self, task: Task, index: int, data: Any) -> Any:
        if isinstance(data, pa.Table) and not data.num_rows:
            return self.schema.empty_table()
        return then(data, task, self.label, self.sql)

    def needs(self, required: RequiredColumns, side: int) -> RequiredColumns:
        """The input columns behind the demanded output columns."""
        return self.reads | (self.passes if required is None else self.passes & required)


def filtering(schema: pa.Schema, condition: Expression, label: str) -> Projection:
    """Keep the rows for which `condition` is true."""
    sql = f"SELECT * FROM {ROWS} WHERE {condition.hiding(hidden(schema))}"
    _describe(sql, schema, label)
    columns = visible(schema).names
    return Projection(label, sql, schema, columns_read([condition], columns), frozenset(columns))


def selecting(schema: pa.Schema, items: Sequence[Expression], output: pa.Schema, label: str) -> Projection:
    """Replace the visible columns by `items`, which give the columns `output`."""
    carried, columns = hidden(schema), visible(schema).names
    listed = ", ".join([*(item.hiding(carried) for item in items), *map(quote, carried)])
    sql, result = f"SELECT {listed} FROM {ROWS}", pa.schema([*output, *map(schema.field, carried)])
    if _describe(sql, schema, label).types != result.types:
        raise codes.INVALID_EXPRESSION(
            f"{label} has a COLUMNS pattern that is too broad.", "List the columns, or use COLUMNS(*)."
        )
    plain, passed = [item for item in items if _is_plain(item)], passed_through(items, visible(schema), output)
    replacements = [part for item in plain if item.has_star for part in item.tree["replace_list"]]
    computed = [item for item in items if item not in plain] + [Expression("", part["value"]) for part in replacements]
    return Projection(
        label, sql, result, columns_read(computed, columns) | (columns_read(plain, columns) - passed), passed
    )


def passed_through(items: Sequence[Expression], given: pa.Schema, output: pa.Schema) -> frozenset[str]:
    """The columns that a select list hands on under their own names."""
    return columns_read([item for item in items if _is_plain(item)], given.names) & set(output.names)


def _is_plain(item: Expression) -> bool:
    return bool(item.column and not item.alias) or item.is_plain_star


def bind(schema: pa.Schema, items: Sequence[Expression], label: str) -> pa.Schema:
    """The names and types of `items` over the visible columns, or an error that lists those."""
    return _describe(f"SELECT {', '.join(item.sql for item in items)} FROM {ROWS}", visible(schema), label)


def _describe(sql: str, schema: pa.Schema, label: str) -> pa.Schema:
    try:
        return describe(sql, **{ROWS: schema})
    except SqlError as error:
        raise codes.INVALID_EXPRESSION(
            f"{label}: {error}", f"The columns are: {format_schema(visible(schema))}"
        ) from None


def check_types(schema: pa.Schema, items: Sequence[Expression], label: str) -> None:
    """Refuse items of a type that Arrow lacks."""
    sql = f"SELECT column_name, column_type FROM (DESCRIBE SELECT {', '.join(item.sql for item in items)} FROM {ROWS})"
    for name, kind in zip(*query(sql, **{ROWS: visible(schema).empty_table()}).to_pydict().values(), strict=True):
        if lossy := _LOSSY_TYPE.search(kind):
            raise codes.UNSUPPORTED_TYPE(
                f"{label} gives {name} the type {lossy[0].lower()}, which a stream cannot hold without loss.",
                "Cast it to another type, such as varchar.",
            )


def columns_read(items: Sequence[Expression], columns: Sequence[str]) -> frozenset[str]:
    """Those of `columns` that the items may read."""
    if any(item.has_star or item.mentions([ROWS]) or "POSITIONAL_REFERENCE" in str(item.tree) for item in items):
        return frozenset(columns)
    return frozenset(name for item in items for name in item.mentions(columns))
