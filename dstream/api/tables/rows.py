"""The methods of `TableStream` that work on each row alone."""

import functools
from collections.abc import Sequence
from typing import Any, Self

import pyarrow as pa

from dstream.api.tables.base import Shape, TableBase
from dstream.api.tables.lanes import alike_in_source_partitions, has_source_partitions
from dstream.core.columns import DELETED, TIME, visible
from dstream.core.durations import Duration, to_ms, to_us
from dstream.core.errors import JobError
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.execution.unions import union_tables
from dstream.expr.calls import with_results
from dstream.expr.database import SqlError, describe, quote, quote_all
from dstream.expr.pipeline import ROWS
from dstream.expr.schemas import check_names, find_column, format_schema, sql_type
from dstream.expr.syntax import Expression, parse_one
from dstream.graph.event_time import EventTime
from dstream.graph.nodes import Transform
from dstream.operators.changelog import consolidate
from dstream.operators.projection import Projection, filtering, selecting


class RowSteps(TableBase):
    """Expressions are DuckDB's SQL, checked against the schema at once."""

    def where(self, sql: str) -> Self:
        """Keep the rows for which the condition is true. On an updating stream, a row that stops matching is deleted.

        >>> rows(stream(n=[1, 2]).where("n > 1"))
        [{'n': 2}]
        """
        step = filtering(self._shape.schema, with_results(parse_one(sql, "where"), self.columns), f"where({sql})")
        return self._map(step.label, step, self._shape, step.needs)

    def select(self, *sql: str | Sequence[str]) -> Self:
        """Replace the columns by these expressions.

        >>> rows(stream(line=["a b"]).select("unnest(string_split(line, ' ')) AS word"))
        [{'word': 'a'}, {'word': 'b'}]
        """
        if not (texts := listed(*sql)):
            raise JobError("select needs at least one expression.")
        items = [item for text in texts for item in self._column_or_sql(text, "select")]
        return self._project(items, f"select({', '.join(texts)})")

    def withColumn(self, name: str, sql: str) -> Self:
        """Add a column, or replace the one of that name.

        >>> rows(stream(n=[2]).withColumn("twice", "n * 2"))
        [{'n': 2, 'twice': 4}]
        """
        added = parse_one(f"({parse_one(sql, 'withColumn').sql}) AS {quote(name)}", "withColumn")
        items = [added if old.lower() == name.lower() else parse_one(quote(old), "withColumn") for old in self.columns]
        return self._project(items if added in items else [*items, added], f"withColumn({name}, {sql})")

    def union(self, other: Self) -> Self:
        """The rows of both streams. Columns are matched by name, and the watermark is the lesser of the two.

        >>> rows(stream(n=[1]).union(stream(n=[2])))
        [{'n': 1}, {'n': 2}]
        """
        self._require_sibling(other, "union")
        for side in (self, other):
            side._require_appending("union")
        if self._shape.timed != other._shape.timed:
            raise JobError(
                "union has one stream with a watermark and one without.", "Give both one, or only the union."
            )
        sides = alike_in_source_partitions(self, other)
        schema = _common_schema(*(side._shape.schema for side in sides))
        parents = [side._cast(schema)._node for side in sides]
        step = Transform(
            "union", parents, lambda batch, *both: union_tables(both), needs=lambda required, side: required
        )
        same_time = self._shape.time_column == other._shape.time_column
        return self._derive(step, Shape(schema, self._shape.time_column if same_time else None))

    def withWatermark(self, column: str, delay: Duration, idleAfter: Duration | None = None) -> Self:
        """Take `column` as event time, and promise that rows come at most `delay` behind the latest one seen.

        A row with no time, or over a day past the batch's time, is rejected. With `idleAfter`, the watermark follows
        the clock once the stream has had no row for that long.

        >>> clicks = stream(t=pd.to_datetime(["2024-05-01 10:00", None])).withWatermark("t", "5m")
        >>> len(rows(clicks))
        1
        """
        self._require_appending("withWatermark")
        column = find_column(self.schema, column, "withWatermark")
        kind = self.schema.field(column).type
        if not (pa.types.is_timestamp(kind) or pa.types.is_date32(kind)):
            raise JobError(
                f"withWatermark needs a timestamp or a date, and {column} is {sql_type(kind).lower()}.",
                f'Make one first, with withColumn("t", "epoch_ms({column}::bigint)") or "{column}::timestamptz".',
            )
        idle_ms = None if idleAfter is None else to_ms(idleAfter, "idleAfter")
        delay_us = to_us(delay, "the watermark's delay", allow_zero=True)
        zoned = getattr(kind, "tz", None) is not None
        step = EventTime(self._node, column, delay_us, idle_ms, zoned=zoned, by_partition=has_source_partitions(self))
        return self._derive(step, Shape(self.schema.append(pa.field(TIME, pa.int64())), column))

    def changes(self) -> Self:
        """Append each batch's changed rows, with `_batch` and `_deleted` columns. A deleted row has its last values.

        >>> rows(stream(k=["a", "a"]).groupBy("k").agg("count(*) AS n").changes())
        [{'k': 'a', 'n': 2, '_batch': 0, '_deleted': False}]
        """
        schema = pa.schema([*self.schema, ("_batch", pa.int64()), ("_deleted", pa.bool_())])
        check_names(schema.names)
        return self._map("changes", functools.partial(_changes, schema, self._shape.updates), Shape(schema))

    def _project(self, items: list[Expression], label: str) -> Self:
        items = [with_results(item, self.columns) for item in items]
        step = selecting(self._shape.schema, items, label)
        windows = frozenset(filter(None, (_follow(column, items, step) for column in self._shape.window_columns)))
        key = tuple(_follow(column, items, step) for column in self._shape.key)
        timings = {new: timing for old, timing in self._shape.timings.items() if (new := _follow(old, items, step))}
        shape = Shape(step.schema, _follow(self._shape.time_column, items, step), windows, key, timings)
        return self._map(label, step, shape, step.needs)

    def _cast(self, schema: pa.Schema) -> Self:
        if self._shape.schema.equals(schema):
            return self
        casts = ", ".join(f"{quote(field.name)}::{sql_type(field.type)} AS {quote(field.name)}" for field in schema)
        step = Projection("union", f"SELECT {casts} FROM {ROWS}", schema, frozenset(self.columns), frozenset())
        return self._map("cast", step, Shape(schema), step.needs)


def listed(*arguments: Any) -> list[Any]:
    """Arguments that may come one by one or in lists, as one list."""
    lists = (given if isinstance(given, list | tuple) else [given] for given in arguments if given is not None)
    return [item for given in lists for item in given]


def _follow(column: str | None, items: list[Expression], step: Projection) -> str | None:
    """The output column that is the input's `column`, untouched."""
    for item in items if column else ():
        if item.column and item.column.lower() == str(column).lower():
            return item.alias or column
    stars = [item.tree for item in items if item.is_plain_star and not item.tree["qualified_exclude_list"]]
    changed = ([*star["exclude_list"], *(part["key"] for part in star["replace_list"])] for star in stars)
    starred = any(str(column).lower() not in map(str.lower, names) for names in changed)
    return column if starred and column in step.passes else None


def _common_schema(left: pa.Schema, right: pa.Schema) -> pa.Schema:
    """The types that SQL's own UNION gives, except that it would turn numbers into text."""
    both = f"The streams have ({format_schema(visible(left))}) and ({format_schema(visible(right))})."
    theirs = {field.name.lower(): field.type for field in right}
    if {name.lower() for name in left.names} != set(theirs):
        raise JobError("union needs the same columns in both streams.", both)
    for field in left:
        kinds = [kind for kind in (field.type, theirs[field.name.lower()]) if not pa.types.is_null(kind)]
        if len(set(map(pa.types.is_string, kinds))) > 1:
            raise JobError(f"union has {field.name} as text in only one stream.", both)
    try:
        names = quote_all(left.names)
        return describe(f"SELECT {names} FROM l UNION ALL SELECT {names} FROM r", l=left, r=right)
    except SqlError as error:
        raise JobError(f"union: {error}", both) from None


def _changes(schema: pa.Schema, updates: bool, task: Task, index: int, data: Any) -> pa.Table:
    rows = consolidate(materialize(data)) if updates else materialize(data)
    deleted = rows[DELETED] if updates else pa.repeat(False, rows.num_rows)
    columns = [*(rows[name] for name in schema.names[:-2]), pa.repeat(task.batch.number, rows.num_rows), deleted]
    return pa.table(columns, schema=schema)
