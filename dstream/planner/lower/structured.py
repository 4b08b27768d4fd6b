"""The steps of the nodes in `planner.structured`."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dstream.core import codes
from dstream.core.columns import DELETED, TIME, visible
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.expr import udfs
from dstream.graph.global_watermark import GlobalWatermark, NoWatermark
from dstream.graph.nodes import Transform
from dstream.graph.stateful import Stateful
from dstream.operators.aggregate.base import Aggregate
from dstream.operators.batch_query import BatchQuery
from dstream.operators.deduplicate import DistinctUntil
from dstream.operators.process.group_state import GroupsWithState
from dstream.planner import structured
from dstream.planner.lower.steps import Lowered, has_source_partitions

_TIME = pa.field(TIME, pa.int64())


def structured_step(plan: structured.StructuredNode, *inputs: Lowered) -> Lowered:
    """The last step of such a node."""
    rows = inputs[0]
    untimed = pa.schema(field for field in rows.schema if field.name != TIME)
    match plan:
        case structured.GlobalWatermark(_, column, delay_us, group):
            step = GlobalWatermark(rows.node, column, delay_us, has_source_partitions(rows), group)
            return Lowered(step, plan.schema.append(_TIME))
        case structured.AssignTime(_, time, label):
            return Lowered(time.step(label, rows.node), untimed.append(_TIME))
        case structured.Untimed():
            return Lowered(NoWatermark(plan.label, rows.node), untimed)
        case structured.Deduplicate(_, columns, ttl_us):
            operator = DistinctUntil(pa.schema(map(plan.schema.field, sorted(columns))), ttl_us)
            return rows.stateful(plan.label, operator, "each key until the watermark passes it", schema=rows.schema)
        case structured.MapGroups(source, keys, fn, schema, clock, label):
            groups = GroupsWithState(label, pa.schema(map(source.schema.field, keys)), fn, schema, clock)
            return rows.stateful(label, groups, "the value of each key until it is removed")
        case structured.Emit():
            return _emit(plan, rows)
        case structured.PerBatch(tables, sql, keys, label, combines):
            called = {function.name: udfs.in_scope()[function.name] for function in udfs.signatures(sql)}
            query = BatchQuery(label, sql, [table.schema.names for table in tables], keys, combines, called)
            return Lowered(Transform(label, [each.node for each in inputs], query.compute), plan.schema)
    raise NotImplementedError(type(plan).__name__)


def _emit(plan: structured.Emit, rows: Lowered) -> Lowered:
    if plan.complete:
        if not (isinstance(rows.node, Stateful) and isinstance(rows.node.operator, Aggregate)):
            raise codes.UNSUPPORTED_FEATURE(f"{plan.input.label} needs Python for its result, in the complete mode.")
        rows.node.always_snapshots = True
    return rows.map(plan.label, _insertions, plan.schema)


def _insertions(task: Task, index: int, data: Any) -> pa.Table:
    rows = materialize(data)
    return rows.select(visible(rows.schema).names).filter(pc.invert(rows[DELETED]))
