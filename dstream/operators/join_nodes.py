"""The nodes that join a stream with a table, and how each gets its table to the workers."""

from dataclasses import dataclass

import pyarrow as pa

from dstream.core.task import Task
from dstream.dataset.dataset import Dataset
from dstream.dataset.parcels import Parcel
from dstream.graph.batch import Batch
from dstream.graph.contracts import Demand, Watermark
from dstream.graph.nodes import Node
from dstream.operators.pairing import LEFT, Pairing
from dstream.operators.table_join import Index, Indexed, TableJoin


class TableJoinNode(Node):
    """Its first parent is the stream, whose event time and watermark pass through it unchanged."""

    def __init__(self, parents: list[Node], pairing: Pairing) -> None:
        super().__init__(pairing.label, parents, None)
        self.pairing = pairing

    def table(self, batch: Batch) -> Indexed:
        """The table that this batch sees."""
        raise NotImplementedError

    def compute(self, batch: Batch, *inputs: Dataset | None) -> Dataset | None:
        stream = inputs[LEFT]
        return stream and stream.map(self.label, TableJoin(self.pairing, self.table(batch), batch.demands[self]))

    def needs(self, demand: Demand, side: int) -> Demand:
        if demand is None or side != LEFT:
            return None
        return demand.intersection(self.pairing.sides[LEFT].names).union(self.pairing.on[LEFT])

    def watermark(self, batch: Batch) -> Watermark:
        return batch.watermarks[self.parents[LEFT]]


class StaticJoin(TableJoinNode):
    """The table is the program's own. It is indexed here, and each worker is sent the index once."""

    def __init__(self, stream: Node, pairing: Pairing, rows: pa.Table) -> None:
        super().__init__([stream], pairing)
        self._index = Index(rows, pairing)
        self._sent: _Sent | None = None

    def table(self, batch: Batch) -> Indexed:
        if self._sent is None:
            self._sent = _Sent(batch.engine.parcel(self._index))
        return self._sent


@dataclass(frozen=True)
class _Sent:
    parcel: Parcel[Index]

    def index(self, task: Task, pairing: Pairing) -> Index:
        return self.parcel.value
