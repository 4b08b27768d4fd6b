"""The steps that work on each row alone, and may call users' Python. Over an updating stream, those keep state."""

import functools
from collections.abc import Sequence
from typing import Any

from dstream.core.columns import TIME
from dstream.execution.functions import code_fingerprint
from dstream.expr.syntax import Expression, udfs_in
from dstream.graph.source_partitions import SOURCE_PARTITION, per_source_partition
from dstream.operators.mapping import Mapping
from dstream.operators.memoize import ORIGIN, Memoize
from dstream.operators.projection import filtering, selecting
from dstream.operators.row_origins import TracedMapping
from dstream.operators.udf_projection import UdfProjection, udf_fingerprint
from dstream.planner import nodes
from dstream.planner.lower.changelogs import form_of, signed
from dstream.planner.lower.steps import UNBOUNDED, Lowered, PartitionStep, has_source_partitions


def projection(plan: nodes.Filter | nodes.Project, rows: Lowered) -> Lowered:
    """A `where` or a `select`."""
    items: Sequence[Expression]
    if isinstance(plan, nodes.Filter):
        items, multiplies = [plan.condition], False
        step_over = functools.partial(filtering, condition=plan.condition, label=plan.label)
    else:
        items, multiplies = plan.items, plan.properties.updates and plan.makes_rows
        step_over = functools.partial(selecting, items=items, output=plan.schema, label=plan.label)
    udfs = udfs_in([item.tree for item in items])
    if plan.properties.updates and (udfs or any(item.varies for item in items)):
        fn = UdfProjection(step_over(plan.input.schema.append(ORIGIN)), udfs)
        return _memoized(plan, rows, fn, udf_fingerprint(plan.label, udfs), multiplies)
    rows = signed(rows) if multiplies else rows
    step = step_over(rows.schema)
    if not udfs:
        return rows.project(step)
    return rows.map(plan.label, UdfProjection(step, udfs), step.schema, step.needs, udf_fingerprint(plan.label, udfs))


def mapping(plan: nodes.Map, rows: Lowered) -> Lowered:
    """A `mapPandas` or a `mapArrow`."""
    arguments, fingerprint = (
        (plan.function, plan.results, plan.inferred, plan.rejecting),
        code_fingerprint(plan.function.fn),
    )
    if plan.properties.updates:
        traced = TracedMapping(*arguments, plan.properties.unique_key)
        return _memoized(plan, rows, traced, fingerprint, not plan.preserves_key)
    fn: Any = Mapping(*arguments)
    schema = plan.results.schema
    if has_source_partitions(rows):
        fn, schema = functools.partial(per_source_partition, fn), schema.append(SOURCE_PARTITION)
    return rows.map(plan.label, fn, schema, fingerprint=fingerprint)


def with_udfs(plan: nodes.Join | nodes.ProcessingTimeJoin, rows: Lowered) -> Lowered:
    """A join's step, which counts as edited once a function that its condition calls is."""
    if (condition := plan.spec.condition) and condition.udfs:
        rows.node.fingerprint = udf_fingerprint(rows.node.fingerprint, condition.udfs)
    return rows


def _memoized(plan: nodes.PlanNode, rows: Lowered, fn: PartitionStep, fingerprint: str, multiplies: bool) -> Lowered:
    form = form_of(plan.inputs[0], rows)
    operator = Memoize(rows.schema, fn, plan.schema, form, multiplies=multiplies)
    is_total = plan.inputs[0].properties.key == ()
    until = " in open windows" if form and TIME in rows.schema.names else "" if is_total else UNBOUNDED
    result = rows.stateful(plan.label, operator, f"the result of every current row{until}", fingerprint=fingerprint)
    result.node.takes_name = form is not None  # Otherwise a backfill replaces its state, so a name is not meant for it.
    return result
