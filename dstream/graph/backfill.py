"""Where an updating input's rows come from, and so whether a step that keeps them can be given them all again."""

from dstream.core.ordering import inputs_first
from dstream.graph.nodes import Node, Transform


class Insertions(Transform):
    """An appending stream as a changelog. Its earlier rows are gone, so no backfill has them."""


class Upstream:
    """The `steps` that make a changelog, back to the nearest `producers`, which are those with state."""

    def __init__(self, last: Node) -> None:
        self.steps = inputs_first([last], lambda node: () if _is_start(node) else node.parents)
        self.producers = [node for node in self.steps if node.role == "state"]
        self.is_complete = all(node.snapshots_all for node in self.steps if _is_start(node))
        """Whether a backfill gives every row that stands."""


def _is_start(node: Node) -> bool:
    return node.role == "state" or isinstance(node, Insertions)
