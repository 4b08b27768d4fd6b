"""A logical plan as text."""

from collections.abc import Sequence

from dstream.core.ordering import inputs_first
from dstream.planner import nodes
from dstream.planner.nodes import PlanNode

_ENDS = (nodes.Write, nodes.View, nodes.Export, nodes.Values, nodes.Lookup)


def plan_lines(outputs: Sequence[PlanNode]) -> list[str]:
    """A line for each node, inputs first, with its change mode, key and event time."""
    numbers = {node: number for number, node in enumerate(inputs_first(outputs, lambda node: node.inputs), 1)}
    lines = []
    for node, number in numbers.items():
        known, inputs = node.properties, ", ".join(str(numbers[each]) for each in node.inputs)
        facts = ["updating" if known.updates else "appending"]
        facts += [f"key ({', '.join(map(str, known.key))})"] if known.key and all(known.key) else []
        facts += [f"event time {known.time_column or 'of its windows or source'}"] if known.timed else []
        notes = "" if isinstance(node, _ENDS) else f"  [{'; '.join(facts)}]"
        lines.append(f"{number}. {type(node).__name__}: {node.label}{inputs and f' <- {inputs}'}{notes}")
    return lines
