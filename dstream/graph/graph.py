"""A whole job: the nodes that its outputs reach, parents first, and what follows from their shape alone."""

import functools
import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

from dstream.core.ordering import inputs_first
from dstream.core.sources import script
from dstream.execution.dataset import Dataset, made_by
from dstream.execution.functions import legacy_of
from dstream.graph.batch import Batch
from dstream.graph.captured import Captures
from dstream.graph.contracts import RequiredColumns
from dstream.graph.nodes import Node
from dstream.graph.source import SourceNode

N = TypeVar("N", bound=Node)


class Graph:
    """`sources` and `lineages` say, for each node, what it reads and what has been done to that on the way."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        self.outputs, self.script = list(outputs), script()
        self.nodes = inputs_first(outputs, lambda node: node.parents)
        self.sources: dict[Node, frozenset[SourceNode]] = {}
        for node in self.nodes:
            own = frozenset([node] if isinstance(node, SourceNode) else [])
            self.sources[node] = own.union(*(self.sources[parent] for parent in node.parents))
        self.lineages, self.legacy_lineages = self._lineages(str), self._lineages(legacy_of)
        self.required_columns = self._required_columns()
        readers = Counter(parent for node in self.nodes for parent in node.parents)
        self._shared = {node for node, count in readers.items() if count > 1 or node.keeper}
        self._shared.update(parent for node in self.nodes if node.eager for parent in node.parents)
        second: set[Node] = set()
        for node in self.nodes:
            if node.reads_rejected or not second.isdisjoint(node.parents):
                second.add(node)
                self._shared.update(parent for parent in node.parents if parent not in second)
        self.phases = [phase for phase in (set(self.nodes) - second, second) if phase]
        """The nodes that run together. Those that read the rejected rows run after the others."""

    def of_kind(self, kind: type[N]) -> list[N]:
        """The nodes of one class."""
        return [node for node in self.nodes if isinstance(node, kind)]

    @functools.cached_property
    def captures(self) -> Captures:
        """The values that the saved steps' functions use, as they are when this is first asked for."""
        twins = defaultdict(list)
        for node in self.nodes:
            if node.role:
                twins[node.role, node.default_name, self.lineages[node]].append(node)
        return Captures(twins.values())

    @property
    def ticks(self) -> bool:
        """Whether the job has DStream steps, which run at every tick, with input or without."""
        return any(node.period_ms is not None for node in self.nodes)

    @property
    def bridges(self) -> bool:
        """Whether a table feeds a DStream step. Every batch must then be a tick, or its rows would not get across."""
        return any(node.period_ms and parent.period_ms is None for node in self.nodes for parent in node.parents)

    def set_watermarks(self, batch: Batch) -> None:
        """Carry the plan's watermarks down the graph."""
        for node in self.nodes:
            batch.watermarks[node] = node.watermark(batch)

    def build(
        self, batch: Batch, compute: Callable[..., Dataset | None] | None = None, phase: set[Node] | None = None
    ) -> None:
        """Fill in the batch's datasets, by each node's own `compute` unless given `compute(node, *inputs)`.

        A `phase` limits that to its nodes. Nothing runs, except the actions that users' `transform` functions call.
        """
        for position, node in enumerate(self.nodes):
            if phase is not None and node not in phase:
                continue
            inputs = [batch.computed.get(parent) for parent in node.parents]
            with made_by(position):
                dataset = compute(node, *inputs) if compute else node.compute(batch, *inputs)
            if dataset is None:
                continue
            if node in self._shared:
                # A step of its own, since the dataset may be the user's, and outlive the batch.
                dataset = dataset.map("", lambda task, index, data: data, keeps_keys=True).persist()
            if node in self._shared or node in self.outputs:
                batch.forced.append(dataset)
            batch.computed[node] = dataset
            if node.keeper and not compute:
                node.keeper(batch, dataset)

    def _lineages(self, text_of: Callable[[str], str]) -> dict[Node, str]:
        lineages: dict[Node, str] = {}
        for node in self.nodes:
            lineages[node] = digest(text_of(node.fingerprint), *(lineages[parent] for parent in node.parents))
        return lineages

    def _required_columns(self) -> dict[Node, RequiredColumns]:
        """Projection pushdown, or column pruning."""
        required_columns: dict[Node, RequiredColumns] = dict.fromkeys(self.outputs)
        for node in reversed(self.nodes):
            for side, parent in enumerate(node.parents):
                wanted, before = node.needs(required_columns[node], side), required_columns.get(parent, frozenset())
                required_columns[parent] = None if wanted is None or before is None else wanted | before
        return required_columns


def digest(*texts: str) -> str:
    """A short stand-in for texts that may be long or private."""
    return hashlib.sha256(repr(texts).encode()).hexdigest()[:12]
