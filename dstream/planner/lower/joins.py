"""The steps of joins."""

from dstream.operators.join.asof import AsofJoin
from dstream.operators.join.interval import IntervalJoin
from dstream.operators.join.nodes import LookupJoin, StaticJoin
from dstream.operators.join.regular import JoinInput, RegularJoin
from dstream.operators.join.unbounded import UnboundedJoin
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
        return left.stateful(label, IntervalJoin(spec, *plan.bounds), keeps, right.node)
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


def asof_join(plan: nodes.AsofJoin, left: Lowered, right: Lowered) -> Lowered:
    """The step that finds the latest right row."""
    keeps = f"rows until the watermark passes them{'' if plan.within_us is not None else ', and the last of each key'}"
    return left.stateful(plan.label, AsofJoin(plan.spec, plan.within_us, plan.lag_us), keeps, right.node)
