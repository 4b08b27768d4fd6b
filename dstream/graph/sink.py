"""The nodes that end a job: a sink, whose output is exactly-once, and a callback, which is at-least-once."""

import functools
from collections.abc import Callable
from typing import Any

from dstream.checkpoint.records import Json
from dstream.core.task import Task
from dstream.execution.dataset import Dataset
from dstream.execution.engine import Scope
from dstream.execution.formats import ROWS, TABLES, materialize
from dstream.graph.batch import Batch
from dstream.graph.contracts import EngineSink
from dstream.graph.nodes import Node
from dstream.graph.row_fingerprints import combined, digest_of, output_of

ROWS_OUT = "rows out"
_RECEIPT = "receipt"
_KEPT = "kept receipts"
_DIGEST = "digest"


class SinkNode(Node):
    """Its saved value is the batch's receipts."""

    role = "sink"

    def __init__(self, label: str, parent: Node, sink: EngineSink) -> None:
        super().__init__(label, [parent], parent.period_ms, fingerprint=sink.origin)
        self.sink, self.default_name, self.origin = sink, sink.default_name, sink.origin

    def compute(self, batch: Batch, *inputs: Dataset | None) -> Dataset | None:
        [dataset] = inputs
        if dataset is None:
            return None
        stage = functools.partial(_stage, self.sink, batch.names[self], dataset.format is TABLES)
        return dataset.map(self.label, stage, ROWS)

    def pre_commit(self, batch: Batch, scope: Scope) -> None:
        """Once its tasks have run: let the sink reject, on the driver, some of the rows that they staged."""
        if receipts := scope.notes(_RECEIPT).get(name := batch.names[self]):
            kept, dropped = self.sink.pre_commit(task := batch.task(), receipts)
            scope.own_notes += [*task.notes, (_KEPT, name, kept), (ROWS_OUT, name, -dropped)]

    def save(self, batch: Batch, scope: Scope) -> Json:
        return scope.notes(_KEPT).get(batch.names[self], [[]])[-1]

    def signature(self) -> Json:
        return self.sink.signature()

    def incompatibility(self, saved: Json) -> str | None:
        return self.sink.incompatibility(saved)


class Callback(Node):
    """Calls `fn(batch, dataset)` on the driver, before the commit. It may return the number of rows that it took."""

    eager = True

    def __init__(self, label: str, parent: Node, fn: Callable[[Batch, Dataset], int | None]) -> None:
        super().__init__(label, [parent], parent.period_ms)
        self.fn = fn

    def compute(self, batch: Batch, *inputs: Dataset | None) -> None:
        return None


def digests(scope: Scope) -> dict[str, Json]:
    """Once a batch's tasks have run: a digest of the rows of each sink that had any."""
    return {name: combined(parts) for name, parts in scope.notes(_DIGEST).items()}


def _stage(sink: EngineSink, name: str, is_table: bool, task: Task, index: int, data: Any) -> list[Any]:
    rows = materialize(data) if is_table else list(data)
    if len(rows):
        task.note(_DIGEST, name, digest_of(output_of(rows)))  # First, since a sink may change Python rows.
        task.note(_RECEIPT, name, sink.stage(rows, task))
        task.note(ROWS_OUT, name, len(rows))
    return []
