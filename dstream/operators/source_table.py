"""The step after a source that marks its own retractions: a copy of the table that those changes add up to.

It nets each batch, so that no row comes out which stood only between two versions of that batch. And it backfills the
steps that are added or edited later, which the source could not do once its old files have gone.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.core import codes
from dstream.core.hashing import with_hash
from dstream.core.matching import column
from dstream.core.task import Task
from dstream.execution.dataset import Dataset
from dstream.graph.batch import Batch
from dstream.graph.contracts import Step
from dstream.graph.names import reset_command
from dstream.graph.nodes import Node
from dstream.graph.stateful import Stateful
from dstream.operators.multiset import COUNT, Multiset, backfill, digested, netted, weighted
from dstream.state.store import Store


class SourceTable(Stateful):
    """Its state holds what the source has read, so the two start afresh together."""

    takes_name = False

    def __init__(self, label: str, source: Node, schema: pa.Schema) -> None:
        operator = _CurrentRows(schema, None)
        operator.default_name = f"rows-{source.default_name}"
        super().__init__(label, [source], operator)
        self.originals, self.disposable, self.keeps = [source], True, "every current row, without bound"

    def compute(self, batch: Batch, *inputs: Dataset | None) -> Dataset | None:
        [source] = self.parents
        if self.is_fresh(batch) and batch.values.get(source) is not None:
            raise codes.INCOMPATIBLE_STATE(
                f'step "{batch.names[self]}" starts afresh, and would lack the rows that its source has read.',
                f"Read them again with: {reset_command(batch.names[source])}",
            )
        return super().compute(batch, *inputs)


class _CurrentRows(Multiset):
    needs_backfill = False
    snapshots_all = True

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> pa.Table:
        return with_hash(digested(task, step.name, data, self.columns), self.layout.keys)

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        net = netted(step, store, inputs[0])
        return weighted(net.rows.select(self.columns.names), net.after - net.before), net.changes(self.layout)

    def snapshot(self, task: Task, step: Step, output: Any, store: Store) -> Any:
        rows = store.scan()
        copies = np.repeat(np.arange(rows.num_rows), column(rows, COUNT))
        return backfill(task, output, rows.select(self.columns.names).take(copies))
