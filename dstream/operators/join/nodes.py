"""The nodes that join a stream with a table, and how each gets its table to the workers."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass

import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.core.task import Task
from dstream.execution.broadcast import BroadcastValue
from dstream.execution.dataset import Dataset
from dstream.execution.engine import Scope
from dstream.execution.functions import given
from dstream.graph.batch import Batch
from dstream.graph.contracts import EngineSource, Request, RequiredColumns, Watermark
from dstream.graph.nodes import Node
from dstream.graph.source import SourceNode
from dstream.operators.join.spec import LEFT, RIGHT, JoinSpec
from dstream.operators.join.table import Index, Indexed, TableJoin
from dstream.state.cache import CACHE

_in_use: dict[tuple[str, str], str] = {}
"""The file that this process last read for each job and table."""


class TableJoinNode(Node):
    """Its first parent is the stream, whose event time and watermark pass through it unchanged."""

    def __init__(self, parents: list[Node], spec: JoinSpec) -> None:
        super().__init__(spec.label, parents, None)
        self.spec = spec

    def table(self, batch: Batch) -> Indexed:
        """The table that this batch sees."""
        raise NotImplementedError

    def compute(self, batch: Batch, *inputs: Dataset | None) -> Dataset | None:
        stream = inputs[LEFT]
        return stream and stream.map(self.label, TableJoin(self.spec, self.table(batch), batch.required_columns[self]))

    def needs(self, required: RequiredColumns, side: int) -> RequiredColumns:
        return self.spec.left_needs(required) if side == LEFT else None

    def watermark(self, batch: Batch) -> Watermark:
        return batch.watermarks[self.parents[LEFT]]


class StaticJoin(TableJoinNode):
    """The table is the program's own. It is indexed here, and each worker is sent the index once."""

    def __init__(self, stream: Node, spec: JoinSpec, rows: pa.Table) -> None:
        super().__init__([stream], spec)
        self._index, self.fingerprint = Index(rows, spec), given(self.fingerprint, table=rows)
        self._sent: _Sent | None = None

    def table(self, batch: Batch) -> Indexed:
        if self._sent is None:
            self._sent = _Sent(batch.engine.broadcast_value(self._index))
        return self._sent


@dataclass(frozen=True)
class _Sent:
    broadcast_value: BroadcastValue[Index]

    def index(self, task: Task, spec: JoinSpec) -> Index:
        return self.broadcast_value.value


class LookupNode(SourceNode):
    """A table that is loaded again from time to time. Its saved value names the snapshot in use."""

    disposable = True  # It can be loaded again.

    def __init__(self, label: str, source: EngineSource, fingerprint: str) -> None:
        super().__init__(label, source)
        self.fingerprint = fingerprint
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
        return self.source.read(self.snapshot(batch), None, batch.num_partitions)

    def save(self, batch: Batch, scope: Scope) -> Json:
        return self.source.advance(batch.values.get(self), self.snapshot(batch), batch.task())


class LookupJoin(TableJoinNode):
    """The table is a file in the checkpoint. Each worker maps and indexes it once."""

    def __init__(self, stream: Node, spec: JoinSpec, lookup: LookupNode) -> None:
        super().__init__([stream, lookup], spec)
        self._lookup = lookup

    def table(self, batch: Batch) -> Indexed:
        return _Saved(batch.names[self._lookup], self._lookup.snapshot(batch))


@dataclass(frozen=True)
class _Saved:
    name: str
    snapshot: Json

    def index(self, task: Task, spec: JoinSpec) -> Index:
        batch, file = task.batch, self.snapshot["file"]
        # The cache would keep an old snapshot's index in memory, and its file on the disk, until it was full.
        if (earlier := _in_use.get((batch.job, self.name), file)) != file:
            CACHE.discard(batch, [earlier])
        _in_use[batch.job, self.name] = file
        return CACHE.read(batch, file, self.snapshot["crc32"], _Snapshot).index(spec)


class _Snapshot:
    """A mapped file, with an index for each way in which it is joined."""

    def __init__(self, data: pa.Buffer) -> None:
        self._rows, self._lock = pa.ipc.open_file(data).read_all(), threading.Lock()
        self._indexes: dict[Hashable, Index] = {}

    def index(self, spec: JoinSpec) -> Index:
        way = (*spec.on[RIGHT], spec.key_schema, *spec.reads, spec.gives_pairs, not spec.condition)
        with self._lock:
            if way not in self._indexes:
                self._indexes[way] = Index(self._rows, spec)
            return self._indexes[way]
