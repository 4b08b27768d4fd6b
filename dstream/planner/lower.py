"""From plan nodes to the steps of a job's graph. This is the only place that picks an operator.

Saved state is recognised by the chain of steps before it, so a plan must always lower to the same labels.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import pyarrow as pa

from dstream.connectors.staged import TransactionalSink
from dstream.core.columns import TIME, hidden, visible
from dstream.core.ordering import inputs_first
from dstream.core.task import Task
from dstream.execution.functions import code_fingerprint, given
from dstream.execution.unions import union_tables
from dstream.expr.calls import bare, reference, respell, rewrite
from dstream.expr.database import json_lines, query, quote, quote_all
from dstream.expr.pipeline import ROWS
from dstream.expr.schemas import sql_type
from dstream.expr.syntax import Expression, Tree, is_aggregate
from dstream.expr.trees import cast, expression, filled
from dstream.graph.contracts import Operator
from dstream.graph.event_time import EventTime
from dstream.graph.graph import digest
from dstream.graph.nodes import Needs, Node, Transform
from dstream.graph.sink import SinkNode
from dstream.graph.source_partitions import SOURCE_PARTITION, NoSourcePartition, per_source_partition
from dstream.graph.stateful import Stateful
from dstream.operators import changelog, windows
from dstream.operators.aggregate.counted import Counted
from dstream.operators.aggregate.panes import Sliding, Tumbling
from dstream.operators.aggregate.retracting import retracting_aggregate
from dstream.operators.aggregate.running import Running
from dstream.operators.aggregate.sessions import Sessions
from dstream.operators.aggregate.trailing import Trailing
from dstream.operators.deduplicate import Distinct, DistinctWithin
from dstream.operators.grouping import Key, bind_keys, bind_orders
from dstream.operators.join.asof import AsofJoin
from dstream.operators.join.interval import IntervalJoin
from dstream.operators.join.nodes import LookupJoin, StaticJoin
from dstream.operators.join.unbounded import UnboundedJoin
from dstream.operators.mapping import Mapping
from dstream.operators.memory import CurrentRows, NewestRows
from dstream.operators.output_buffer import OutputBuffer
from dstream.operators.over import Over
from dstream.operators.process.key_state import Rules
from dstream.operators.process.operator import Process
from dstream.operators.projection import Projection, filtering, selecting
from dstream.operators.top_n import TopN
from dstream.operators.upsert_materialize import UpsertNode
from dstream.planner import nodes
from dstream.planner.nodes import PlanNode
from dstream.planner.validate import upsert_key

_UNBOUNDED = ", without bound"


class Lowered(NamedTuple):
    """A step, and the columns of its output, hidden ones included."""

    node: Node
    schema: pa.Schema

    def map(
        self,
        label: str,
        fn: Callable[[Task, int, Any], Any],
        schema: pa.Schema,
        needs: Needs | None = None,
        fingerprint: str | None = None,
    ) -> "Lowered":
        """Add a narrow step. `fn` gets a table or a pipeline, and is pickled."""
        step = Transform(
            label, [self.node], lambda batch, rows: rows.map(label, fn), fingerprint=fingerprint, needs=needs
        )
        return Lowered(step, schema)

    def project(self, step: Projection, label: str | None = None) -> "Lowered":
        """Add a step of SQL."""
        return self.map(label or step.label, step, step.schema, step.needs)

    def stateful(
        self, label: str, operator: Any, keeps: str, *others: Node, schema: Any = None, fingerprint: str | None = None
    ) -> "Lowered":
        """Add a step that `keeps` something."""
        step = Stateful(label, [self.node, *others], operator, fingerprint=fingerprint)
        step.keeps = keeps
        return Lowered(step, operator.schema if schema is None else schema)


_lowered: WeakKeyDictionary[PlanNode, Lowered] = WeakKeyDictionary()
"""Outputs may be added between batches, and must share the steps that are there. No step may refer to a plan node."""


def lower(plan: PlanNode) -> Lowered:
    """The last step of a plan that has been checked."""
    for node in inputs_first([plan], lambda node: () if node in _lowered else node.inputs):
        if node not in _lowered and not isinstance(node, nodes.Values):
            _lowered[node] = _lower(node, *(_lowered[each] for each in node.inputs if each in _lowered))
    return _lowered[plan]


def _lower(plan: PlanNode, *inputs: Lowered) -> Lowered:
    if isinstance(plan, nodes.Scan):
        return Lowered(plan.node, plan.columns)
    rows, label = inputs[0], plan.label
    match plan:
        case nodes.Query():
            return rows
        case nodes.Filter(_, condition):
            return rows.project(filtering(rows.schema, condition, label))
        case nodes.Project(_, items):
            return rows.project(selecting(rows.schema, items, plan.schema, label))
        case nodes.Watermark(_, column, delay_us, idle_ms):
            step = EventTime(rows.node, column, delay_us, idle_ms, _has_source_partitions(rows))
            return Lowered(step, plan.schema.append(pa.field(TIME, pa.int64())))
        case nodes.Changes():
            return rows.map(label, functools.partial(changelog.as_log, plan.schema), plan.schema)
        case nodes.Union():
            return _updating_union(plan, inputs) if plan.properties.updates else _appending_union(plan, inputs)
        case nodes.Aggregate(source, keys, _, items) if source.properties.updates:
            return _retracting(plan, rows, keys, items)
        case nodes.Aggregate():
            return _aggregate(plan, rows)
        case nodes.Distinct(source) if source.properties.updates:
            columns = [expression(reference(name)) for name in plan.schema.names]
            return _retracting(plan, rows, bind_keys(plan.schema, columns, label), [])
        case nodes.Distinct(_, columns, within_us):
            keys = pa.schema(map(plan.schema.field, sorted(columns)))
            distinct = Distinct(keys) if within_us is None else DistinctWithin(keys, within_us)
            keeps = f"each key{_UNBOUNDED if within_us is None else ' until the watermark passes it'}"
            return rows.stateful(label, distinct, keeps, schema=rows.schema, fingerprint=given(label, within=within_us))
        case nodes.TopN(source, n, orders, per, rank):
            order, form = bind_orders(source.schema, orders, per, label), _form(source, rows)
            top = TopN(rows.schema, n, order, per, rank, label, expires=plan.expires, form=form)
            keeps = f"{'every current row' if source.properties.updates else f'{n:,} rows'} of each group"
            bounded = plan.expires or not (per or source.properties.updates)
            return rows.stateful(label, top, keeps + ("" if bounded else _UNBOUNDED))
        case nodes.Over(_, window, keys, calls):
            over = Over(rows.schema, window, keys, [call.text for call in calls], label)
            return rows.stateful(label, over, "the rows of open windows")
        case nodes.Join():
            return _join(plan, *inputs)
        case nodes.AsofJoin(_, _, spec, within_us, lag_us):
            keeps = (
                f"rows until the watermark passes them{'' if within_us is not None else ', and the last of each key'}"
            )
            return rows.stateful(label, AsofJoin(spec, within_us, lag_us), keeps, inputs[1].node)
        case nodes.Map(_, function, _, inferred, rejecting):
            mapping: Any = Mapping(function, plan.results, inferred, rejecting)
            schema = plan.results.schema
            if _has_source_partitions(rows):
                mapping, schema = functools.partial(per_source_partition, mapping), schema.append(SOURCE_PARTITION)
            return rows.map(label, mapping, schema, fingerprint=code_fingerprint(function.fn))
        case nodes.Process():
            return _process(plan, rows)
        case nodes.Predict(source, column, build):
            schema = rows.schema.insert(len(source.schema), column)
            return Lowered(build(rows.node, schema), schema)
        case nodes.Write():
            return _write(plan, rows)
        case nodes.View(source, max_rows):
            view = CurrentRows(rows.schema) if source.properties.updates else NewestRows(rows.schema, max_rows)
            keeps = "every row" + _UNBOUNDED if max_rows is None else f"{max_rows:,} rows"
            keeps = "the current row of each key" if source.properties.updates else keeps
            return rows.stateful(label, view, keeps, schema=rows.schema)
        case nodes.Export(_, build):
            return Lowered(build(rows.node), rows.schema)
    raise NotImplementedError(type(plan).__name__)


def _has_source_partitions(rows: Lowered) -> bool:
    return SOURCE_PARTITION.name in rows.schema.names


def _form(plan: PlanNode, rows: Lowered) -> str | None:
    """A digest of the steps that make an updating stream's rows, unless its state can give them all again."""
    if not plan.properties.updates or plan.properties.snapshots:
        return None
    steps = inputs_first([rows.node], lambda node: () if isinstance(node, Stateful) else node.parents)
    return digest(*(node.fingerprint for node in steps))


def _cast(rows: Lowered, schema: pa.Schema) -> Lowered:
    if rows.schema.equals(schema):
        return rows
    casts = ", ".join(f"{quote(field.name)}::{sql_type(field.type)} AS {quote(field.name)}" for field in schema)
    reads = frozenset(visible(rows.schema).names)
    return rows.project(Projection("union", f"SELECT {casts} FROM {ROWS}", schema, reads, frozenset()), "cast")


def _appending_union(plan: nodes.Union, sides: Sequence[Lowered]) -> Lowered:
    by_partition, alike = any(map(_has_source_partitions, sides)), []
    for rows in sides:
        if TIME in rows.schema.names and not plan.properties.timed:
            schema = rows.schema.remove(rows.schema.get_field_index(TIME))
            sql, passes = f"SELECT {quote_all(schema.names)} FROM {ROWS}", frozenset(visible(schema).names)
            rows = rows.project(Projection("union", sql, schema, frozenset(), passes), "drop event time")
        if by_partition and not _has_source_partitions(rows):
            rows = Lowered(NoSourcePartition(rows.node), rows.schema.append(SOURCE_PARTITION))
        alike.append(rows)
    schema = _with_hidden(plan.schema, alike[0])
    parents = [_cast(rows, schema).node for rows in alike]
    return Lowered(
        Transform("union", parents, lambda batch, *both: union_tables(both), needs=lambda need, _: need), schema
    )


def _updating_union(plan: nodes.Union, sides: Sequence[Lowered]) -> Lowered:
    left, right = (_cast(rows, _with_hidden(plan.schema, rows)) for rows in sides)
    schema, shares_keys = changelog.united_schema(left.schema, right.schema)
    # Steps that save a digest of the key are backfilled if it is made in another way than they saved it.
    fingerprint = "key by side, in shared columns" if shares_keys else None
    parents = [
        rows.map("key by side", functools.partial(changelog.as_side, schema, is_right), schema, None, fingerprint).node
        for rows, is_right in ((left, False), (right, True))
    ]
    return Lowered(Transform("union", parents, lambda batch, *both: union_tables(both, changelog.concat_pairs)), schema)


def _with_hidden(columns: pa.Schema, rows: Lowered) -> pa.Schema:
    return pa.schema([*columns, *map(rows.schema.field, hidden(rows.schema))])


def _aggregate(plan: nodes.Aggregate, rows: Lowered) -> Lowered:
    spec = plan.spec if plan.spec.input.equals(rows.schema) else plan.spec_over(rows.schema)
    bounds, updates = plan.bounds, plan.updates
    operator: Operator
    match plan.window:
        case windows.TumblingWindow(text, grid):
            operator = Tumbling(spec, text, bounds, grid, updates=updates)
        case windows.SlidingWindow(text, size_us, every_us):
            operator = Sliding(spec, text, bounds, size_us, every_us, updates=updates)
        case windows.SessionWindow(text, gap_us):
            operator = Sessions(spec, text, bounds, gap_us, updates=updates)
        case windows.CountedWindow(text, count):
            operator = Counted(spec, text, count, updates=updates)
        case windows.TrailingWindow(text, size_us, every_us):
            operator = Trailing(spec, text, size_us, every_us)
        case _:
            operator = Running(spec)
    keeps = f"a summary{' and the values' if spec.has_values else ''} of each key"
    if plan.window is None or isinstance(plan.window, windows.CountedWindow):
        keeps += _UNBOUNDED if plan.keys or (spec.has_values and plan.window is None) else ""
    else:
        keeps += " in open windows"
    fingerprint = ", ".join(sorted(f"{output.sql} AS {output.name}" for output in spec.outputs))
    return rows.stateful(plan.label, operator, keeps, fingerprint=fingerprint)


def _retracting(plan: PlanNode, rows: Lowered, keys: Sequence[Key], items: Sequence[Expression]) -> Lowered:
    """The operators take calls that are named. Whatever else the items do, a projection does after them."""
    source, label, calls = plan.inputs[0], plan.label, {}
    by_text = {key.expression.text: key.field.name for key in keys}

    def column(node: Tree) -> Tree | None:
        if is_aggregate(node):
            calls[bare(node)] = expression(node, bare(node))
            return reference(bare(node))
        name = None if node["class"] in ("CONSTANT", "TYPE") else by_text.get(bare(node))
        return reference(name) if name else None

    if items and all(map(_is_named_call, items)):
        named, values = items, [reference(item.alias) for item in items]
    else:
        values = [rewrite(respell(item.tree, source.schema.names), column) for item in items]
        named = list(calls.values()) or [expression(filled("count(*)"), "count of rows")]
    operator = retracting_aggregate(rows.schema, keys, named, label, _form(source, rows))
    keeps = "a summary of each key" if isinstance(operator, Running) else "every current row"
    result = rows.stateful(label, operator, keeps + (_UNBOUNDED if keys or not isinstance(operator, Running) else ""))
    if named is items and visible(result.schema).equals(plan.schema):
        return result
    pairs = zip([*map(reference, by_text.values()), *values], plan.schema, strict=True)
    shown = [expression(cast(value, sql_type(field.type)), field.name) for value, field in pairs]
    return result.project(selecting(result.schema, shown, plan.schema, f"results of {label}"))


def _is_named_call(item: Expression) -> bool:
    is_cast = item.tree["class"] == "CAST" and not item.tree["try_cast"]
    return bool(item.alias) and is_aggregate(item.tree["child"] if is_cast else item.tree)


def _join(plan: nodes.Join, left: Lowered, right: Lowered | None = None) -> Lowered:
    spec, label = plan.spec, plan.label
    if isinstance(plan.right, nodes.Lookup):
        return Lowered(LookupJoin(left.node, spec, plan.right.node), _with_hidden(plan.schema, left))
    if isinstance(plan.right, nodes.Values):
        step = StaticJoin(left.node, spec, plan.right.rows)
        if plan.properties.updates:  # The steps that follow are backfilled if a restart brings another table.
            lines = pa.table({"line": json_lines(plan.right.rows, strict=False)})
            step.fingerprint += str(query("SELECT sum(md5_number_lower(line)) FROM t", t=lines)[0][0])
        return Lowered(step, _with_hidden(plan.schema, left))
    assert right is not None
    if plan.bounds:
        return left.stateful(
            label, IntervalJoin(spec, *plan.bounds), "rows until the watermark passes them", right.node
        )
    keeps = "every row" if spec.gives_pairs else "distinct right rows and unmatched left rows"
    return left.stateful(label, UnboundedJoin(spec), keeps + _UNBOUNDED, right.node)


def _process(plan: nodes.Process, rows: Lowered) -> Lowered:
    source, processor, ttl_us = plan.input.properties, plan.processor, plan.ttl_us
    times = [field for field in source.schema if pa.types.is_timestamp(field.type)]
    zone = next((field.type.tz for field in times if source.time_column in (field.name, None)), None)
    operator = Process(
        plan.label, rows.schema, list(plan.keys), Rules(processor, source.timed, zone, ttl_us), plan.results
    )
    fingerprint = given(code_fingerprint(type(processor)), processor=processor, ttl=ttl_us)
    keeps = f"the value and timers of each key{_UNBOUNDED if ttl_us is None else ' until its TTL'}"
    return rows.stateful(plan.label, operator, keeps, schema=plan.results.schema, fingerprint=fingerprint)


def _write(plan: nodes.Write, rows: Lowered) -> Lowered:
    """Of an updating stream, the sink gets a row for each changed key, with `_deleted` last."""
    sink, upserts = plan.sink, None
    if (key := upsert_key(plan.input, plan.label)) is not None:
        upserts = UpsertNode(rows.node, rows.schema, key, sink.origin)
        rows = Lowered(upserts, upserts.schema)
        if isinstance(sink, TransactionalSink):
            sink.rewrites_all = upserts.rewrites_all
    if plan.every_ms is not None:
        buffer = OutputBuffer(plan.schema, plan.every_ms, sink.default_name.partition("-")[2])
        rows = rows.stateful(
            "every", buffer, "rows until they are written", schema=plan.schema, fingerprint=sink.origin
        )
    step = SinkNode(plan.label, (rows.map("", plan.screen, rows.schema) if plan.screen else rows).node, sink)
    if upserts:
        upserts.sink = step
    return Lowered(step, rows.schema)
