"""The steps that reduce each group of rows: aggregates, distinct rows and tops."""

from collections.abc import Sequence

import pyarrow as pa

from dstream.core.columns import visible
from dstream.execution.functions import given
from dstream.expr.calls import bare, reference, respell, rewrite
from dstream.expr.schemas import sql_type
from dstream.expr.syntax import Expression, Tree, is_aggregate
from dstream.expr.trees import cast, expression, filled
from dstream.graph.contracts import Operator
from dstream.graph.graph import digest
from dstream.operators import windows
from dstream.operators.aggregate.base import Aggregate
from dstream.operators.aggregate.counted import Counted
from dstream.operators.aggregate.expiring import Expiring
from dstream.operators.aggregate.panes import Sliding, Tumbling
from dstream.operators.aggregate.recomputed import RecomputedAggregate
from dstream.operators.aggregate.retracting import InvertibleAggregate, inverses
from dstream.operators.aggregate.running import Running
from dstream.operators.aggregate.sessions import Sessions
from dstream.operators.aggregate.trailing import Trailing
from dstream.operators.deduplicate import Distinct, DistinctWithin
from dstream.operators.grouping import Key, bind_keys, bind_orders
from dstream.operators.projection import selecting
from dstream.operators.top_n import TopN
from dstream.planner import nodes
from dstream.planner.lower.changelogs import form_of, keyed
from dstream.planner.lower.steps import UNBOUNDED, Lowered
from dstream.planner.nodes import PlanNode


def aggregate(plan: nodes.Aggregate, rows: Lowered) -> Lowered:
    """The step for a `groupBy`."""
    if plan.input.properties.updates:
        return _retracting(plan, rows, plan.keys, plan.items)
    spec = plan.spec if plan.spec.input.equals(rows.schema) else plan.spec_over(rows.schema)
    bounds, updates, lateness_us = plan.bounds, plan.updates, plan.lateness_us
    operator: Aggregate
    match plan.window:
        case windows.TumblingWindow(text, grid):
            operator = Tumbling(spec, text, bounds, grid, updates=updates, lateness_us=lateness_us)
        case windows.SlidingWindow(text, size_us, every_us):
            operator = Sliding(spec, text, bounds, size_us, every_us, updates=updates, lateness_us=lateness_us)
        case windows.SessionWindow(text, gap_us, reopens):
            operator = Sessions(spec, text, bounds, gap_us, updates=updates, lateness_us=lateness_us, reopens=reopens)
        case windows.CountedWindow(text, count):
            operator = Counted(spec, text, count, updates=updates)
        case windows.TrailingWindow(text, size_us, every_us):
            operator = Trailing(spec, text, size_us, every_us, lateness_us)
        case _:
            operator = Expiring(spec, plan.ttl_us) if plan.ttl_us else Running(spec)
    operator.copies = plan.copies
    keeps = f"a summary{' and the values' if spec.has_values else ''} of each key"
    if plan.ttl_us:
        keeps += " until its TTL"
    elif plan.window is None or isinstance(plan.window, windows.CountedWindow):
        keeps += UNBOUNDED if plan.keys or (spec.has_values and plan.window is None) else ""
    else:
        keeps += " in open windows"
    fingerprint = ", ".join(sorted(f"{output.sql} AS {output.name}" for output in spec.outputs))
    return rows.stateful(plan.label, operator, keeps, fingerprint=fingerprint)


def distinct(plan: nodes.Distinct, rows: Lowered) -> Lowered:
    """The steps for `dropDuplicates`."""
    label, within_us = plan.label, plan.within_us
    if not plan.input.properties.updates:
        keys = pa.schema(map(plan.schema.field, sorted(plan.columns)))
        operator = Distinct(keys) if within_us is None else DistinctWithin(keys, within_us)
        keeps = f"each key{UNBOUNDED if within_us is None else ' until the watermark passes it'}"
        return rows.stateful(label, operator, keeps, schema=rows.schema, fingerprint=given(label, within=within_us))
    columns = {name: expression(reference(name)) for name in plan.schema.names}
    per = bind_keys(plan.schema, [item for name, item in columns.items() if name in plan.columns], label)
    if len(per) == len(columns):
        return _retracting(plan, rows, per, [])
    rank = "rank of " + digest(*columns)
    rows = top(nodes.TopN(plan.input, 1, [(per[0].expression, "ASC")], per, rank, label), rows)
    return rows.project(selecting(rows.schema, list(columns.values()), plan.schema, f"results of {label}"))


def top(plan: nodes.TopN, rows: Lowered) -> Lowered:
    """The step for a top-N."""
    source, n, per, label = plan.input, plan.n, plan.per, plan.label
    rows = keyed(source, rows) if source.properties.updates else rows
    order, form = bind_orders(source.schema, plan.orders, per, label), form_of(source, rows)
    operator = TopN(rows.schema, n, order, per, plan.rank, label, expires=plan.expires, form=form)
    keeps = f"{'every current row' if source.properties.updates else f'{n:,} rows'} of each group"
    bounded = plan.expires or not (per or source.properties.updates)
    return rows.stateful(label, operator, keeps + ("" if bounded else UNBOUNDED))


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
    operator: Operator
    if inverted := inverses(rows.schema, named, label):
        operator = InvertibleAggregate(rows.schema, keys, inverted, label, form_of(source, rows))
        keeps = "a summary of each key" + (UNBOUNDED if keys else "")
    else:
        operator = RecomputedAggregate(rows.schema, keys, named, label, form_of(source, rows))
        keeps = f"every current row{UNBOUNDED}{operator.rereads}"
    result = rows.stateful(label, operator, keeps)
    if named is items and visible(result.schema).equals(plan.schema):
        return result
    pairs = zip([*map(reference, by_text.values()), *values], plan.schema, strict=True)
    shown = [expression(cast(value, sql_type(field.type)), field.name) for value, field in pairs]
    return result.project(selecting(result.schema, shown, plan.schema, f"results of {label}"))


def _is_named_call(item: Expression) -> bool:
    is_cast = item.tree["class"] == "CAST" and not item.tree["try_cast"]
    return bool(item.alias) and is_aggregate(item.tree["child"] if is_cast else item.tree)
