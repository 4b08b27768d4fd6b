"""The node that reads a source's planned range, and saves its position."""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

from dstream.checkpoint.records import Json
from dstream.core import codes
from dstream.core.task import Task
from dstream.execution.dataset import Dataset, from_partitions
from dstream.execution.engine import Scope
from dstream.execution.formats import ROWS, TABLES, materialize
from dstream.graph.batch import Batch
from dstream.graph.contracts import EngineSource
from dstream.graph.nodes import Node

ROWS_IN = "rows in"
"""The channel that counts input. A source does not know its name, and notes rejected records under `None`."""

READ = "read"
"""The channel on which tasks tell a source, by its origin, what they have read. The task of its `advance` has those."""


class SourceNode(Node):
    """Its saved value is the source's position: its offsets, in Spark's terms.

    A `bounded` source has ended whenever it has read all that there is.
    """

    role = "source"

    def __init__(self, label: str, source: EngineSource, period_ms: int | None = None, bounded: bool = False) -> None:
        if not isinstance(bounded, bool):
            raise codes.INVALID_ARGUMENT(f"bounded is True or False, not {bounded!r}.")
        super().__init__(label, (), period_ms, fingerprint=source.origin)
        self.source, self.default_name, self.origin = source, source.default_name, source.origin
        self.bounded = bounded

    def planned(self, batch: Batch) -> Json:
        """Its entry in the plan, if it has input. The plan may be from before the job was edited."""
        entry = batch.plan.inputs.get(batch.names[self])
        return entry if entry and entry["origin"] == self.origin else None

    def compute(self, batch: Batch, *inputs: Dataset | None) -> Dataset | None:
        if not batch.runs(self):
            return None
        schema = self.source.schema
        if (entry := self.planned(batch)) is None:
            return from_partitions(self.label, *((ROWS, []) if schema is None else (TABLES, [schema.empty_table()])))
        dataset = self.source.read(entry["range"], batch.required_columns[self], batch.num_partitions)
        count = functools.partial(_count_rows if schema is None else _count_table, batch.names[self])
        return dataset.map("", count, keeps_keys=True)

    def save(self, batch: Batch, scope: Scope) -> Json:
        position, entry = batch.values.get(self), self.planned(batch)
        if entry is None:
            return position
        task = batch.task()
        task.notes = [(READ, self.origin, value) for value in scope.notes(READ).get(self.origin, ())]
        return self.source.advance(position, entry["range"], task)

    def files(self, value: Json) -> list[str]:
        return [] if value is None else self.source.files(value)

    def signature(self) -> Json:
        return self.source.signature()

    def incompatibility(self, saved: Json) -> str | None:
        return self.source.incompatibility(saved)


def _count_table(name: str, task: Task, index: int, data: Any) -> Any:
    table = materialize(data)
    _claim_counts(name, task)
    task.note(ROWS_IN, name, table.num_rows)
    return table


def _count_rows(name: str, task: Task, index: int, rows: Iterable[Any]) -> Iterator[Any]:
    counter = itertools.count()
    task.note(ROWS_IN, name, counter.__next__)
    yield from map(operator.itemgetter(0), zip(rows, counter, strict=False))
    _claim_counts(name, task)


def _claim_counts(name: str, task: Task) -> None:
    task.notes[:] = [(ROWS_IN, name, n[2]) if n[:2] == (ROWS_IN, None) else n for n in task.notes]
