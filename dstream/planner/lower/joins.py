"""The steps of joins."""

import functools

import pyarrow as pa

from dstream.core.columns import TIME
from dstream.execution.dataset import Dataset
from dstream.execution.unions import union_tables
from dstream.graph.backfill import Insertions, Upstream
from dstream.graph.graph import digest
from dstream.operators.join.asof import AsofJoin
from dstream.operators.join.interval import IntervalJoin
from dstream.operators.join.nodes import LookupJoin, StaticJoin
from dstream.operators.join.processing_time import ProcessingTimeJoin, ProcessingTimeStep
from dstream.operators.join.regular import JoinInput, RegularJoin
from dstream.operators.join.unbounded import UnboundedJoin
from dstream.operators.join.versioned import ARRIVAL, VersionedJoin, VersionsStep, earlier_versions, numbered_log
from dstream.operators.static_rows import table_digest
from dstream.planner import nodes
from dstream.planner.lower.changelogs import form_of, signed
from dstream.planner.lower.steps import UNBOUNDED, Lowered, with_hidden


def join(plan: nodes.Join, left: Lowered, right: Lowered | None = None) -> Lowered:
    """With a table, within an interval, appending with no bound in time, or else regular."""
    spec, label = plan.spec, plan.label
    if isinstance(plan.right, nodes.Lookup):
        return Lowered(LookupJoin(left.node, spec, plan.right.node), with_hidden(plan.schema, left))
    if isinstance(plan.right, nodes.Values):
        left = signed(left) if plan.properties.updates and plan.multiplies else left
        step = StaticJoin(left.node, spec, plan.right.rows)
        if plan.properties.updates:  # The steps that follow are backfilled if a restart brings another table.
            step.fingerprint += table_digest(plan.right.rows)
        return Lowered(step, with_hidden(plan.schema, left))
    assert right is not None
    if plan.bounds:
        keeps = "rows until the watermark passes them"
        return left.stateful(label, IntervalJoin(spec, *plan.bounds, has_grace=plan.has_grace), keeps, right.node)
    cross = "; a cross join, which rereads one whole side for each change to the other" * plan.is_cross
    if not plan.is_regular:
        keeps = "every row" if spec.gives_pairs else "distinct right rows and unmatched left rows"
        return left.stateful(label, UnboundedJoin(spec), keeps + UNBOUNDED + cross, right.node)
    left, right = signed(left), signed(right)
    sides = ((plan.left, left), (plan.right, right))
    inputs = [JoinInput(side.properties.updates, form_of(side, rows)) for side, rows in sides]
    rereads = "; rereads all rows with the key of a changed row" if spec.condition else ""
    return left.stateful(
        label, RegularJoin(spec, inputs), f"every current row{UNBOUNDED}{cross or rereads}", right.node
    )


def asof_join(plan: nodes.AsofJoin, left: Lowered, right: Lowered, log: Lowered | None = None) -> Lowered:
    """The step that finds the latest right row, or the version that stood."""
    keeps = f"rows until the watermark passes them{'' if plan.within_us is not None else ', and the last of each key'}"
    if not (log and plan.log and plan.keys):
        return left.stateful(plan.label, AsofJoin(plan.spec, plan.within_us, plan.lag_us), keeps, right.node)
    orders = pa.schema(list(plan.log.schema)[len(plan.log.input.schema) :])
    form = digest(*(node.fingerprint for node in Upstream(right.node).steps))
    operator = VersionedJoin(plan.spec, plan.within_us, plan.lag_us, plan.keys, orders, form)
    return _appended("events", left).stateful(plan.label, operator, keeps, right.node, log.node)


def versions(plan: nodes.Versions, log: Lowered, table: Lowered) -> Lowered:
    """A numbered log, with the rows that the table retracts. In a backfill, those are all that stood."""
    names, label = plan.schema.names, plan.label
    fns = (
        functools.partial(numbered_log, names),
        functools.partial(earlier_versions, names, str(plan.properties.time_column)),
    )

    def compute(batch: object, *both: Dataset) -> Dataset:
        return union_tables([data.map(label, fn) for data, fn in zip(both, fns, strict=True)])

    schema = pa.schema([*plan.schema, (TIME, pa.int64()), (ARRIVAL, pa.int64())])
    return Lowered(VersionsStep(label, [_appended("log", log).node, table.node], compute), schema)


def processing_time_join(plan: nodes.ProcessingTimeJoin, left: Lowered, right: Lowered) -> Lowered:
    """The step that keeps the right side, and looks left rows up in it."""
    events, right = _appended("events", left).node, signed(right)
    events.snapshots_all = True  # None is kept, so a backfill of the right side restores all of the state.
    operator = ProcessingTimeJoin(plan.spec, plan.properties.timed, form_of(plan.right, right))
    step = ProcessingTimeStep(plan.label, [events, right.node], operator)
    step.keeps = f"every current right row{UNBOUNDED}"
    return Lowered(step, operator.schema)


def _appended(label: str, rows: Lowered) -> Lowered:
    """An appending input of a step that needs a backfill, which must not reach the steps before it."""
    step = Insertions(label, [rows.node], lambda batch, data: data, needs=lambda required, side: required)
    return Lowered(step, rows.schema)
