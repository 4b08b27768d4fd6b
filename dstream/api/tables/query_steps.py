"""The steps that a query is planned into, made from `TableStream`'s own, and from those that only SQL can ask for."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dstream.api.context_base import ContextBase
from dstream.api.tables.base import Shape
from dstream.api.tables.lookups import LookupTable
from dstream.api.tables.stream import TableStream
from dstream.core.columns import PREFIX, TIME
from dstream.core.errors import JobError
from dstream.core.frames import to_arrow
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.execution.unions import union_tables
from dstream.expr.database import json_lines, query, quote, quote_all
from dstream.expr.pipeline import ROWS
from dstream.expr.schemas import canonical, conform
from dstream.expr.syntax import parse_one
from dstream.graph.contracts import Operator
from dstream.graph.nodes import Node, Transform
from dstream.graph.stateful import Stateful
from dstream.operators.aggregate.retracting import retracting_aggregate
from dstream.operators.changelog import as_side, concat_pairs, united_schema
from dstream.operators.grouping import bind_keys
from dstream.operators.join.asof import AsofJoin
from dstream.operators.join.interval import IntervalJoin
from dstream.operators.join.nodes import LookupJoin, StaticJoin
from dstream.operators.join.spec import RIGHT, JoinSpec, KeyPairs
from dstream.operators.join.stream_base import StreamJoin, format_bounds
from dstream.operators.join.unbounded import UnboundedJoin
from dstream.operators.over import Over
from dstream.operators.projection import Projection
from dstream.operators.timing import Timing
from dstream.operators.windows import TumblingWindow, Window
from dstream.sql.compiler import Input, compile_query
from dstream.sql.errors import translating
from dstream.sql.flow import Lookup, Match
from dstream.sql.validator import folded, validate


def planned(ssc: ContextBase, text: str, given: Mapping[str, Any]) -> TableStream:
    """What `ssc.sql` returns."""
    inputs = {folded(name): value for name, value in given.items()}
    if len(inputs) < len(given) or any(name.startswith(PREFIX) for name in inputs):
        raise JobError(f"sql was given names that differ only in letter case, or one that begins with {PREFIX}.")
    with translating(text):
        validated = validate(text, inputs)
        read = {name: _input(ssc, name, inputs[name]) for name in sorted(validated.inputs)}
        steps, timings = compile_query(text, validated, read)
    assert isinstance(steps, Steps)
    stream, shape = steps.stream, steps.stream._shape
    time_column = next((name for name, timing in timings.items() if timing == Timing(0, 0) or timing.nanoseconds), None)
    windows = shape.window_columns | {name for name, timing in timings.items() if timing.closed and timing.is_exact}
    shape = dataclasses.replace(shape, time_column=time_column, window_columns=windows, timings=timings)
    return stream._derive(stream._node, shape)


def _input(ssc: ContextBase, name: str, value: Any) -> Input:
    if not isinstance(value, TableStream | LookupTable):
        table = to_arrow(value, f"sql's {name}, unless it is a TableStream,")
        # Arrow shares a frame's memory, and the frame may change later.
        return conform(table, canonical(table.schema)).take(np.arange(table.num_rows))
    if value._job is not ssc._job:
        raise JobError(f"sql was given {name}, which belongs to another context.")
    return Steps(value) if isinstance(value, TableStream) else Lookup(value, value.schema)


@dataclass(frozen=True)
class Steps:
    """A `Flow`, which see. `saving` is the query's latest step that keeps state."""

    stream: TableStream
    saving: Node | None = None

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return self.stream.schema

    @property
    def updates(self) -> bool:
        return self.stream._shape.updates

    @property
    def timings(self) -> Mapping[str, Timing]:
        shape = self.stream._shape
        if shape.time_column is None or not shape.timed:
            return shape.timings
        is_fine = getattr(self.schema.field(shape.time_column).type, "unit", None) == "ns"
        return {shape.time_column: Timing(0, int(is_fine), nanoseconds=is_fine), **shape.timings}

    def where(self, condition: str) -> Self:
        return self._then(self.stream.where(condition))

    def select(self, items: Sequence[str]) -> Self:
        return self._then(
            self.stream._project([parse_one(item, "sql") for item in items], f"select({', '.join(items)})")
        )

    def by_clock(self, column: str) -> Self:
        return self._then(self.stream.withColumn(column, "now()").withWatermark(column, 0, idleAfter="1ms"))

    def union(self, other: Self) -> Self:
        if self.updates:
            return type(self)(_united_updates(self.stream, other.stream))
        is_timed = self.stream._shape.timed and other.stream._shape.timed
        ours, theirs = (side.stream if is_timed else _untimed(side.stream) for side in (self, other))
        return type(self)(ours.union(theirs))

    def aggregate(self, keys: Sequence[str], window: Window | None, calls: Sequence[str]) -> Self:
        stream = self.stream
        if not self.updates:
            return self._saved(stream.groupBy(keys, window=window).agg(calls))
        label, schema = f"groupBy({', '.join(keys)}).agg({', '.join(calls)})", stream._shape.schema
        items = [parse_one(call, "sql") for call in calls]
        operator = retracting_aggregate(
            schema, bind_keys(schema, stream._items(keys, "sql"), label), items, label, stream._form()
        )
        return self._stateful(label, operator, Shape(operator.schema, key=tuple(operator.identity)))

    def distinct(self, columns: Sequence[str]) -> Self:
        return self._saved(self.stream.dropDuplicates(columns))

    def top(self, n: int, orders: Sequence[str], per: Sequence[str], rank: str) -> Self:
        best = self.stream.top(n, orders, per, rank=rank)
        if n == 1:  # The group alone tells the rows apart, so a sink that upserts does not need the place.
            best = best._derive(best._node, dataclasses.replace(best._shape, key=best._shape.key[:-1]))
        return self._saved(best)

    def over(self, window: TumblingWindow, keys: Sequence[str], calls: Sequence[str]) -> Self:
        label, schema = f"over({', '.join([*keys, window.text])}: {', '.join(calls)})", self.stream._shape.schema
        operator = Over(schema, window, bind_keys(schema, self.stream._items(keys, "sql"), label), calls, label)
        return self._stateful(label, operator, Shape(operator.schema))

    def join(self, other: "Self | pa.Table | Lookup", match: Match) -> Self:
        step = "join" if match.lag_us is None else "asofJoin"
        spec = JoinSpec(step, self.schema, other.schema, KeyPairs(match.on), match.how, match.names, match.condition)
        if isinstance(other, Lookup):
            return self._then(self.stream._joined(LookupJoin(self.stream._node, spec, other.table._node)))
        if isinstance(other, pa.Table):
            node = StaticJoin(self.stream._node, spec, other)
            if self.updates:
                node.fingerprint += _table_fingerprint(spec, other)
            return self._then(self.stream._joined(node))
        operator: StreamJoin
        if match.lag_us is not None:
            operator, reach = AsofJoin(spec, None, match.lag_us), "at any age"
        elif match.bounds:
            operator, reach = IntervalJoin(spec, *match.bounds), f"within {format_bounds(*match.bounds)}"
        else:
            operator, reach = UnboundedJoin(spec), "at any time, keeping every row"
        return self._stateful(f"{spec.label} {reach}", operator, Shape(operator.schema), other.stream._node)

    def named(self, name: str) -> None:
        if self.saving is not None and self.saving.given_name is None:
            self.saving.give_name(name)

    def _then(self, stream: TableStream) -> Self:
        return type(self)(stream, self.saving)

    def _saved(self, stream: TableStream) -> Self:
        return type(self)(stream, stream._node)

    def _stateful(self, label: str, operator: Operator, shape: Shape, *others: Node) -> Self:
        return self._saved(self.stream._derive(Stateful(label, [self.stream._node, *others], operator), shape))


def _united_updates(left: TableStream, right: TableStream) -> TableStream:
    """No visible column tells the sides apart, so the key is lost."""
    if left._form() or right._form():
        raise JobError(
            "one of its parts updates rows within windows, and cannot give them all again after an edit.",
            "Unite first, and aggregate after.",
        )
    schema = united_schema(left._shape.schema, right._shape.schema)
    sides = [
        side._map("key by side", functools.partial(_as_side, schema, is_right), Shape(schema))._node
        for side, is_right in ((left, False), (right, True))
    ]
    step = Transform("union", sides, lambda batch, *both: union_tables(both, concat_pairs))
    return left._derive(step, Shape(schema, key=(None,)))


def _as_side(schema: pa.Schema, is_right: bool, task: Task, index: int, data: Any) -> pa.Table:
    return as_side(schema, is_right, materialize(data))


def _untimed(stream: TableStream) -> TableStream:
    if not stream._shape.timed:
        return stream
    schema = pa.schema(field for field in stream._shape.schema if field.name != TIME)
    sql = f"SELECT {quote_all(schema.names)} FROM {ROWS}"
    step = Projection("union", sql, schema, frozenset(), frozenset(stream.columns))
    return stream._map("drop event time", step, Shape(schema), step.needs)


def _table_fingerprint(spec: JoinSpec, table: pa.Table) -> str:
    """A digest of the table, so that the steps after an updating stream are rebuilt if a restart brings another."""
    keys = quote_all(spec.on[RIGHT])
    present = " AND ".join(f"{quote(name)} IS NOT NULL" for name in spec.on[RIGHT])
    if spec.gives_pairs and query(f"SELECT 1 FROM t WHERE {present} GROUP BY {keys} HAVING count(*) > 1", t=table):
        raise JobError(
            "the stream updates its rows, each by its key, and the table has several rows that one could match.",
            "Join before GROUP BY or LIMIT, or give the table one row for each key.",
        )
    lines = json_lines(table, strict=False)  # Checkpoints hold this digest, so its spelling cannot change.
    return str(query("SELECT sum(md5_number_lower(line)) FROM t", t=pa.table({"line": lines}))[0][0])
