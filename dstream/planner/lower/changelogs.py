"""The steps between the forms of a stream: appended rows, a changelog, and a changelog that is paired by key."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.core.columns import DELETED, PAIR, hidden, key_column, visible
from dstream.core.hashing import HASH, with_hash
from dstream.core.matching import group_rows
from dstream.core.task import Task
from dstream.execution.dataset import Dataset
from dstream.execution.formats import materialize
from dstream.expr.database import quote_all
from dstream.expr.pipeline import ROWS, then
from dstream.graph.backfill import Insertions, Upstream
from dstream.graph.contracts import IS_DELETED, RequiredColumns
from dstream.graph.graph import digest
from dstream.graph.nodes import Transform
from dstream.operators import changelog
from dstream.operators.aggregate.columns import HIGH, LOW
from dstream.operators.aggregate.rows import assign
from dstream.operators.multiset import RowIds, consolidated, digested, is_retraction, weighted
from dstream.operators.projection import Projection
from dstream.planner import nodes
from dstream.planner.lower.steps import UNBOUNDED, Lowered, PartitionStep, with_hidden
from dstream.planner.nodes import PlanNode


def signed(rows: Lowered) -> Lowered:
    """Any stream as a changelog with no key or event time."""
    columns = visible(rows.schema)
    schema, updates = columns.append(pa.field(DELETED, pa.bool_())), DELETED in rows.schema.names
    if rows.schema.equals(schema):
        return rows
    label = "retractions" if updates else "insertions"
    fn = functools.partial(_signed, label, columns.names, updates)
    step = (Transform if updates else Insertions)(
        label, [rows.node], lambda batch, data: data.map(label, fn), needs=lambda required, side: required
    )
    return Lowered(step, schema)


def keyed(plan: PlanNode, rows: Lowered) -> Lowered:
    """An updating stream as a paired one. Only one with no unique key needs state for that."""
    if PAIR in rows.schema.names:
        return rows
    if (key := plan.properties.unique_key) is None:
        return _numbered(plan, rows)
    schema = changelog.updating_schema(plan.schema, [plan.schema.field(name).type for name in key])
    return _shuffled("pair by key", rows, functools.partial(_with_key, key), _paired, schema, frozenset(key))


def with_row_ids(plan: nodes.RowIds, rows: Lowered) -> Lowered:
    """A paired stream whose key is a new column."""
    rows = _numbered(plan.input, signed(rows))
    schema = with_hidden(plan.schema, rows)
    listed = [quote_all(plan.input.schema.names), f"{key_column(0)} AS {plan.column}", *hidden(schema)]
    sql, columns = f"SELECT {', '.join(listed)} FROM {ROWS}", frozenset(plan.input.schema.names)
    return rows.project(Projection(plan.label, sql, schema, frozenset(), columns))


def latest_by_key(rows: Lowered, key: Sequence[str]) -> Lowered:
    """Appended rows as a sink's upserts: each key's last row of the batch. The destination holds the earlier ones."""
    schema = visible(rows.schema).append(pa.field(IS_DELETED, pa.bool_()))
    before, after = functools.partial(_with_plain_key, key), functools.partial(_latest, key, schema)
    return _shuffled("latest by key", rows, before, after, schema, None)


def logged(plan: nodes.Changes, rows: Lowered) -> Lowered:
    """A batch's changes as appended rows. With no key, those are the rows whose insertions and retractions differ."""
    source = plan.input
    if source.properties.unique_key is not None:
        rows = keyed(source, rows)
    elif source.properties.updates and PAIR not in rows.schema.names:
        digests = functools.partial(_with_digest, source.schema)
        rows = _shuffled("consolidate", rows, digests, functools.partial(_net, source.schema), rows.schema, None)
    return rows.map(plan.label, functools.partial(changelog.as_log, plan.schema), plan.schema)


def form_of(plan: PlanNode, rows: Lowered) -> str | None:
    """A digest of the steps that make an updating stream's rows, unless its state can give them all again."""
    if not plan.properties.updates or (upstream := Upstream(rows.node)).is_complete:
        return None
    return digest(*(node.fingerprint for node in upstream.steps))


def _numbered(plan: PlanNode, rows: Lowered) -> Lowered:
    return rows.stateful("number equal rows", RowIds(rows.schema, form_of(plan, rows)), "every current row" + UNBOUNDED)


def _shuffled(
    label: str, rows: Lowered, before: PartitionStep, after: PartitionStep, schema: pa.Schema, reads: RequiredColumns
) -> Lowered:
    """A step with no state that hash-partitions what `before` gives. It `reads` some columns, and passes all on."""

    def compute(batch: object, data: Dataset) -> Dataset:
        return data.map(label, before).shuffle(label, data.num_partitions).map(label, after)

    def needs(required: RequiredColumns, side: int) -> RequiredColumns:
        return None if required is None or reads is None else required | reads

    return Lowered(Transform(label, [rows.node], compute, needs=needs), schema)


def _signed(label: str, names: Sequence[str], updates: bool, task: Task, index: int, data: Any) -> Any:
    if isinstance(data, pa.Table):
        return data.select([*names, DELETED]) if updates else changelog.inserted(data.select(names))
    return then(data, task, label, f"SELECT {quote_all(names)}, {'' if updates else 'false AS '}{DELETED} FROM {ROWS}")


def _with_key(key: Sequence[str], task: Task, index: int, data: Any) -> pa.Table:
    rows = materialize(data)
    return with_hash(assign(rows, {key_column(at): rows[name] for at, name in enumerate(key)}), key)


def _with_plain_key(key: Sequence[str], task: Task, index: int, data: Any) -> pa.Table:
    """Adding zero turns -0.0 into 0.0, as they are one key."""
    rows = materialize(data)
    floats = (field for field in map(rows.schema.field, key) if pa.types.is_floating(field.type))
    return with_hash(assign(rows, {f.name: pc.add(rows[f.name], pa.scalar(0, f.type)) for f in floats}), key)


def _latest(key: Sequence[str], schema: pa.Schema, task: Task, index: int, data: pa.Table) -> pa.Table:
    order, begins = group_rows(data, key)
    rows = data.select(schema.names[:-1]).take(order[np.roll(begins, -1)])
    return rows.append_column(IS_DELETED, pa.repeat(False, rows.num_rows))


def _paired(task: Task, index: int, data: pa.Table) -> pa.Table:
    retracts, rows = is_retraction(data), data.drop_columns([DELETED, HASH])
    return changelog.pair_up(rows.filter(retracts), rows.filter(~retracts))


def _with_digest(columns: pa.Schema, task: Task, index: int, data: Any) -> pa.Table:
    return with_hash(digested(task, "changes", data, columns), (HIGH, LOW))


def _net(columns: pa.Schema, task: Task, index: int, data: pa.Table) -> pa.Table:
    rows, weights = consolidated(data, (HIGH, LOW))
    return weighted(rows.select(columns.names), weights).sort_by([(DELETED, "descending")])
