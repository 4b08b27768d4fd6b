"""The batches that `ssc.remember` keeps in memory, for `DStream.slice`."""

import functools

from dstream.execution.dataset import Dataset, current_scope
from dstream.graph.batch import Batch
from dstream.graph.nodes import Node


class Recent:
    """Keeps nothing until it has a span, since a batch that is kept cannot fuse with the next step."""

    def __init__(self) -> None:
        self.span_ms: int | None = None
        self._kept: dict[Node, dict[int, Dataset]] = {}

    def watch(self, node: Node) -> None:
        """Add a DStream's node."""
        self._kept.setdefault(node, {})
        if self.span_ms is not None:
            node.keeper = functools.partial(self._keep, node)

    def remember(self, span_ms: int) -> None:
        """Keep so much of every stream, whether it is made before or after."""
        self.span_ms = span_ms
        for node in self._kept:
            self.watch(node)

    def batches(self, node: Node) -> list[tuple[int, Dataset]]:
        """A node's batches with their times, oldest first. One that is running is for the driver's thread alone."""
        kept, own = self._kept[node].items(), current_scope.get()
        return [(time_ms, dataset) for time_ms, dataset in kept if dataset.scope is own or not dataset.scope.open]

    def _keep(self, node: Node, batch: Batch, dataset: Dataset) -> None:
        oldest_ms = batch.time_ms - (self.span_ms or 0)
        earlier = {time_ms: kept for time_ms, kept in self._kept[node].items() if time_ms >= oldest_ms}
        self._kept[node] = {**earlier, batch.time_ms: dataset}  # A new dict, as other threads may be reading.
