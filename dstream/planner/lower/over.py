"""The steps for `OVER`."""

from dstream.graph.stateful import Stateful
from dstream.operators.over.ordered import HoldingNode, OrderedOver
from dstream.operators.over.per_window import Over
from dstream.operators.over.recomputed import RecomputedOver
from dstream.planner import nodes
from dstream.planner.lower.changelogs import form_of, signed
from dstream.planner.lower.steps import Lowered
from dstream.planner.over import StreamOver


def over(plan: nodes.Over | StreamOver, rows: Lowered) -> Lowered:
    """The step that adds a node's calls."""
    source, keys, calls, label = plan.input, plan.keys, plan.calls, plan.label
    if isinstance(plan, nodes.Over):
        per_window = Over(rows.schema, plan.window, keys, [call.text for call in calls], label)
        return rows.stateful(label, per_window, "the rows of open windows")
    if not plan.appends:
        rows = signed(rows) if source.properties.updates else rows
        recomputed = RecomputedOver(rows.schema, keys, calls, plan.limit, label, form_of(source, rows))
        return rows.stateful(label, recomputed, recomputed.keeps)
    ordered = OrderedOver(rows.schema, keys, calls, plan.reaches, plan.limit, label)
    step = (HoldingNode if ordered.holds_rows else Stateful)(label, [rows.node], ordered)
    step.keeps = ordered.keeps
    return Lowered(step, ordered.schema)
