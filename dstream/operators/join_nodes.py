"""The nodes that join a stream with a table, and how each gets its table to the workers."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass

import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.core.task import Task
from dstream.dataset.dataset import Dataset
from dstream.dataset.engine import Scope
from dstream.dataset.functions import given
from dstream.dataset.parcels import Parcel
from dstream.graph.batch import Batch
from dstream.graph.contracts import Demand, Request, Source, Watermark
from dstream.graph.nodes import Node
from dstream.graph.source import SourceNode
from dstream.operators.pairing import LEFT, RIGHT, Pairing
from dstream.operators.table_join import Index, Indexed, TableJoin
from dstream.state.cache import CACHE

_in_use: dict[tuple[str, str], str] = {}
"""The file that this process last read for each job and table."""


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
        tested = self.pairing.condition.lefts if self.pairing.condition else ()
        return demand.intersection(self.pairing.sides[LEFT].names).union(self.pairing.on[LEFT], tested)

    def watermark(self, batch: Batch) -> Watermark:
        return batch.watermarks[self.parents[LEFT]]


class StaticJoin(TableJoinNode):
    """The table is the program's own. It is indexed here, and each worker is sent the index once."""

    def __init__(self, stream: Node, pairing: Pairing, rows: pa.Table) -> None:
        super().__init__([stream], pairing)
        self._index, self.trait = Index(rows, pairing), given(self.trait, table=rows)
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


class LookupNode(SourceNode):
    """A table that is loaded again from time to time. Its saved value names the snapshot in use."""

    disposable = True  # It can be loaded again.

    def __init__(self, label: str, source: Source, trait: str) -> None:
        super().__init__(label, source)
        self.trait = trait
        self._unplanned: dict[int, Json] = {}

    def snapshot(self, batch: Batch) -> Json:
        """The snapshot that a batch sees."""
        if entry := self.planned(batch):
            return entry["range"]
        return batch.values.get(self) or self._unplanned.get(batch.plan.batch)

    def compute(self, batch: Batch, *inputs: Dataset | None) -> Dataset | None:
        self._unplanned = {}  # A failed attempt's files are deleted.
        if self.snapshot(batch) is None:  # The batch was planned before the job was edited to have this table.
            loaded = self.source.plan(None, Request(batch.task(), 0))
            self._unplanned = {batch.plan.batch: loaded and loaded.range}
        return self.source.read(self.snapshot(batch), None, batch.width)

    def save(self, batch: Batch, scope: Scope) -> Json:
        return self.source.advance(batch.values.get(self), self.snapshot(batch), batch.task())


class LookupJoin(TableJoinNode):
    """The table is a file in the checkpoint. Each worker maps and indexes it once."""

    def __init__(self, stream: Node, pairing: Pairing, lookup: LookupNode) -> None:
        super().__init__([stream, lookup], pairing)
        self._lookup = lookup

    def table(self, batch: Batch) -> Indexed:
        return _Saved(batch.names[self._lookup], self._lookup.snapshot(batch))


@dataclass(frozen=True)
class _Saved:
    name: str
    snapshot: Json

    def index(self, task: Task, pairing: Pairing) -> Index:
        batch, file = task.batch, self.snapshot["file"]
        # The cache would keep an old snapshot's index in memory, and its file on the disk, until it was full.
        if (earlier := _in_use.get((batch.job, self.name), file)) != file:
            CACHE.discard(batch, [earlier])
        _in_use[batch.job, self.name] = file
        return CACHE.read(batch, file, self.snapshot["crc32"], _Snapshot).index(pairing)


class _Snapshot:
    """A mapped file, with an index for each way in which it is joined."""

    def __init__(self, data: pa.Buffer) -> None:
        self._rows, self._lock = pa.ipc.open_file(data).read_all(), threading.Lock()
        self._indexes: dict[Hashable, Index] = {}

    def index(self, pairing: Pairing) -> Index:
        way = (*pairing.on[RIGHT], pairing.key_schema, *pairing.reads, pairing.gives_pairs, not pairing.condition)
        with self._lock:
            if way not in self._indexes:
                self._indexes[way] = Index(self._rows, pairing)
            return self._indexes[way]
