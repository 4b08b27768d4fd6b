"""Notices that the sides of a join or union have changed places, which state that is kept by side cannot follow."""

import itertools
from collections.abc import Mapping, Sequence

from dstream.graph.graph import Graph
from dstream.graph.nodes import Node


class Sides:
    """A side is known by a digest of its code, and the names of the saved steps that feed it. An edit keeps some."""

    def __init__(self, sides: Sequence[Node]) -> None:
        graphs = [Graph([side]) for side in sides]
        self._sides = [(each.lineages[each.outputs[0]], [node for node in each.nodes if node.role]) for each in graphs]

    def to_json(self, names: Mapping[Node, str]) -> list[list[str]]:
        """What to save of each side."""
        return [[code, *(names[node] for node in steps if node in names)] for code, steps in self._sides]

    def are_swapped(self, saved: Sequence[Sequence[str]], names: Mapping[Node, str]) -> bool:
        """Whether two sides are more like each other's saved ones than their own. `names` are those saved then."""
        shared = [[len(set(now) & set(then)) for then in saved] for now in self.to_json(names)]
        pairs = itertools.combinations(range(min(len(shared), len(saved))), 2)
        return any(shared[a][b] + shared[b][a] > shared[a][a] + shared[b][b] for a, b in pairs)
