"""From plan nodes to the steps of a job's graph. This package is the only place that picks an operator.

Saved state is recognised by the chain of steps before it, so a plan must always lower to the same labels.
"""

from weakref import WeakKeyDictionary

import pyarrow as pa

from dstream.connectors.staged import TransactionalSink
from dstream.core.columns import DELETED, PAIR, TIME
from dstream.core.ordering import inputs_first
from dstream.execution.functions import code_fingerprint, given
from dstream.graph.contracts import Operator
from dstream.graph.event_time import EventTime
from dstream.graph.sink import SinkNode
from dstream.graph.source_partitions import SOURCE_PARTITION as SOURCE_PARTITION
from dstream.graph.source_partitions import per_source_partition as per_source_partition
from dstream.operators.change_events import ChangeEventTable
from dstream.operators.mapping import Mapping as Mapping
from dstream.operators.memory import CountedRows, CurrentRows, NewestRows
from dstream.operators.output_buffer import OutputBuffer
from dstream.operators.process.key_state import Rules
from dstream.operators.process.operator import Process
from dstream.operators.projection import filtering as filtering
from dstream.operators.projection import selecting as selecting
from dstream.operators.source_table import SourceTable
from dstream.operators.static_rows import StaticRows
from dstream.operators.upsert_materialize import UpsertNode
from dstream.operators.upsert_normalize import UpsertNormalize
from dstream.planner import nodes
from dstream.planner.lower import groups, joins, row_wise, unions
from dstream.planner.lower.changelogs import form_of, keyed, latest_by_key, logged, signed, with_row_ids
from dstream.planner.lower.over import over
from dstream.planner.lower.steps import UNBOUNDED, Lowered, has_source_partitions
from dstream.planner.lower.structured import structured_step
from dstream.planner.nodes import PlanNode
from dstream.planner.over import StreamOver
from dstream.planner.structured import StructuredNode
from dstream.planner.udf_extraction import extracted
from dstream.planner.udf_joins import extracted_from_join
from dstream.planner.validate import upsert_key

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
    if isinstance(plan, nodes.Static):
        return Lowered(StaticRows(plan.rows), plan.schema.append(pa.field(DELETED, pa.bool_())))
    if (other := extracted_from_join(plan) if isinstance(plan, nodes.Join) else extracted(plan)) is not plan:
        return lower(other)
    rows = inputs[0]
    match plan:
        case nodes.Query():
            return rows
        case nodes.UniqueKey():
            return signed(rows)  # Its hidden key is another one.
        case nodes.Filter() | nodes.Project():
            return row_wise.projection(plan, rows)
        case nodes.Watermark(_, column, delay_us, idle_ms, lateness_us):
            step = EventTime(rows.node, column, delay_us, idle_ms, has_source_partitions(rows), lateness_us)
            return Lowered(step, plan.schema.append(pa.field(TIME, pa.int64())))
        case nodes.ChangeEvents():
            table = ChangeEventTable(rows.schema, plan.keys, plan.label, plan.name, fails=plan.fails)
            deleted = ", and deleted keys for a week" * table.has_positions
            return rows.stateful(plan.label, table, f"the current row of each key{UNBOUNDED}{deleted}")
        case nodes.Upsert():
            return _upsert(plan, rows)
        case nodes.Changelog():
            return Lowered(SourceTable(plan.label, rows.node, rows.schema), rows.schema)
        case nodes.RowIds():
            return with_row_ids(plan, rows)
        case nodes.Changes():
            return logged(plan, rows)
        case nodes.Union():
            return unions.union(plan, inputs)
        case nodes.Aggregate():
            return groups.aggregate(plan, rows)
        case nodes.Distinct():
            return groups.distinct(plan, rows)
        case nodes.TopN():
            return groups.top(plan, rows)
        case nodes.Over() | StreamOver():
            return over(plan, rows)
        case nodes.Join():
            return row_wise.with_udfs(plan, joins.join(plan, *inputs))
        case nodes.AsofJoin():
            return joins.asof_join(plan, *inputs)
        case nodes.Versions():
            return joins.versions(plan, *inputs)
        case nodes.ProcessingTimeJoin():
            return row_wise.with_udfs(plan, joins.processing_time_join(plan, *inputs))
        case nodes.Map():
            return row_wise.mapping(plan, rows)
        case nodes.Process():
            return _process(plan, rows)
        case nodes.Predict(source, column, build):
            schema = rows.schema.insert(len(source.schema), column)
            return Lowered(build(rows.node, schema), schema)
        case StructuredNode():
            return structured_step(plan, *inputs)
        case nodes.Write():
            return _write(plan, rows)
        case nodes.View():
            return _view(plan, rows)
        case nodes.Export(_, build):
            return Lowered(build(rows.node), rows.schema)
    raise NotImplementedError(type(plan).__name__)


def _upsert(plan: nodes.Upsert, rows: Lowered) -> Lowered:
    remembers = bool(plan.orders and plan.deletion)
    expires = remembers and plan.by_event_time
    operator = UpsertNormalize(rows.schema, plan.keys, plan.orders, plan.deletion, plan.label, expires=expires)
    deleted = ", and deleted keys until the watermark passes them" if expires else ", and deleted keys" * remembers
    return rows.stateful(plan.label, operator, f"the current row of each key{UNBOUNDED}{deleted}")


def _view(plan: nodes.View, rows: Lowered) -> Lowered:
    source, max_rows = plan.input, plan.max_rows
    view: Operator
    if not source.properties.updates:
        view = NewestRows(rows.schema, max_rows)
        keeps = "every row" + UNBOUNDED if max_rows is None else f"{max_rows:,} rows"
    elif PAIR in rows.schema.names or source.properties.unique_key is not None:
        rows = keyed(source, rows)
        view, keeps = CurrentRows(rows.schema, plan.sort_columns), "the current row of each key"
    else:
        view, keeps = CountedRows(rows.schema, form_of(source, rows)), "every current row" + UNBOUNDED
    return rows.stateful(plan.label, view, keeps, schema=rows.schema)


def _process(plan: nodes.Process, rows: Lowered) -> Lowered:
    source, processor, ttl_us = plan.input.properties, plan.processor, plan.ttl_us
    times = [field for field in source.schema if pa.types.is_timestamp(field.type)]
    zone = next((field.type.tz for field in times if source.time_column in (field.name, None)), None)
    operator = Process(
        plan.label, rows.schema, list(plan.keys), Rules(processor, source.timed, zone, ttl_us), plan.results
    )
    fingerprint = given(code_fingerprint(type(processor)), processor=processor, ttl=ttl_us)
    keeps = f"the value and timers of each key{UNBOUNDED if ttl_us is None else ' until its TTL'}"
    return rows.stateful(plan.label, operator, keeps, schema=plan.results.schema, fingerprint=fingerprint)


def _write(plan: nodes.Write, rows: Lowered) -> Lowered:
    """Of an updating stream, the sink gets a row for each changed key, with `_deleted` last."""
    sink, upserts = plan.sink, None
    if (key := upsert_key(plan.input, plan.label)) is not None:
        rows = keyed(plan.input, rows)
        upserts = UpsertNode(rows.node, rows.schema, key, sink.origin)
        rows = Lowered(upserts, upserts.schema)
        if isinstance(sink, TransactionalSink):
            sink.rewrites_all = upserts.rewrites_all
    elif isinstance(sink, TransactionalSink) and sink.key is not None:
        rows = latest_by_key(rows, sink.key)
    if plan.every_ms is not None:
        buffer = OutputBuffer(plan.schema, plan.every_ms, sink.default_name.partition("-")[2])
        rows = rows.stateful(
            "every", buffer, "rows until they are written", schema=plan.schema, fingerprint=sink.origin
        )
    step = SinkNode(plan.label, (rows.map("", plan.screen, rows.schema) if plan.screen else rows).node, sink)
    if upserts:
        upserts.sink = step
    return Lowered(step, rows.schema)
