"""An as-of join with a versioned table: an `upsertBy` in order of event time, and the row steps that follow it.

A changelog has only what stands after each batch, so the join reads the log itself, through copies of those steps.
"""

import dataclasses
import functools

from dstream.core import codes
from dstream.expr.calls import bare
from dstream.expr.syntax import parse_one
from dstream.expr.trees import expression, filled
from dstream.operators.join.spec import RIGHT, JoinSpec
from dstream.planner import nodes
from dstream.planner.nodes import PlanNode
from dstream.planner.validate import checked

_AS_IT_STANDS = "To match rows as they stand, call lookupJoin(), or in SQL, JOIN ... FOR SYSTEM_TIME AS OF PROCTIME()."


def asof_join(left: PlanNode, right: PlanNode, spec: JoinSpec, within_us: int | None, lag_us: int = 0) -> PlanNode:
    """The join with an appending stream or a versioned table."""
    if not right.properties.updates:
        return checked(nodes.AsofJoin(left, right, spec, within_us, lag_us))
    upsert, _ = _steps(right)
    key = right.properties.key or ()
    if not set(key) <= set(spec.on[RIGHT]):
        raise codes.UNSUPPORTED_JOIN(
            f"an as-of join finds a version by the whole key of its upsertBy ({', '.join(upsert.keys)}), "
            f"and this one matches on {', '.join(spec.on[RIGHT])}.",
            f"Keep the key's columns unchanged, and match on them all, with values of their types. {_AS_IT_STANDS}",
        )
    log = nodes.Versions(upsert.input, upsert)
    orders = [expression(order.tree, f"orderBy {at}") for at, order in enumerate(upsert.orders)]
    label = f"order by {', '.join(bare(order.tree) for order in orders)}"
    ordered = checked(nodes.Project(log, [parse_one("*", "asofJoin"), *orders], label))
    keys = {str(name): old for name, old in zip(key, upsert.keys, strict=True)}
    return checked(nodes.AsofJoin(left, versions(right, log), spec, within_us, lag_us, ordered, keys))


def versions(table: PlanNode, log: PlanNode | None = None) -> PlanNode:
    """Every row that has stood in a versioned table, as an appending stream with event time."""
    upsert, steps = _steps(table)
    log = log or upsert.input
    if deletion := upsert.deletion:
        stays = expression(filled("NOT coalesce(x, false)", x=deletion.tree))
        log = checked(nodes.Filter(log, stays, f"where({stays.text})"))
    return functools.reduce(_after, steps, log)


def _after(rows: PlanNode, step: PlanNode) -> PlanNode:
    return dataclasses.replace(step, **{"left" if isinstance(step, nodes.Join) else "input": rows})  # type: ignore[type-var]


def _steps(table: PlanNode) -> tuple[nodes.Upsert, list[PlanNode]]:
    steps: list[PlanNode] = []
    while _is_row_step(table):
        steps, table = [table, *steps], table.inputs[0]
    if not isinstance(table, nodes.Upsert):
        raise codes.UPDATING_INPUT_UNSUPPORTED(
            f"an as-of join needs to know when each right row stood, and {table.label} updates with no event time.",
            f"Join an appending stream, or an upsertBy followed only by where and select. {_AS_IT_STANDS}",
        )
    if not table.by_event_time:
        raise codes.MISSING_WATERMARK(
            f"an as-of join needs to know when each right row stood, and {table.label} is not in order of event time.",
            f'Write withWatermark("t", "10s").upsertBy(..., orderBy="t"). {_AS_IT_STANDS}',
        )
    return table, steps


def _is_row_step(node: PlanNode) -> bool:
    """Whether it gives at most one row for a row, from that row alone."""
    if isinstance(node, nodes.Join):
        return node.has_table and not node.multiplies
    return not node.makes_rows if isinstance(node, nodes.Project) else isinstance(node, nodes.Filter | nodes.Query)
