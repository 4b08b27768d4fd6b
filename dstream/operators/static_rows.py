"""A table that never changes as an updating stream, for a union or for the side of a join that keeps unmatched rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.core.task import Task
from dstream.execution.dataset import Dataset, from_partitions
from dstream.execution.formats import TABLES, materialize
from dstream.expr.database import json_lines, query
from dstream.graph.batch import Batch
from dstream.graph.contracts import Operator, Step
from dstream.graph.nodes import Transform
from dstream.graph.stateful import Stateful
from dstream.operators.multiset import weighted
from dstream.state.layout import Layout
from dstream.state.store import Store


class StaticRows(Stateful):
    """Gives its rows once, and again for a backfill. Another table at a restart is an edit of the step."""

    def __init__(self, rows: pa.Table) -> None:
        super().__init__("table", [Transform("table", [], self._rows_due)], _Insert(), None, table_digest(rows))
        self._rows = rows

    def is_due(self, batch: Batch) -> bool:
        return self.is_fresh(batch) or super().is_due(batch)

    def _rows_due(self, batch: Batch) -> Dataset:
        return from_partitions("table", TABLES, [self._rows if self.is_due(batch) else self._rows.schema.empty_table()])


class _Insert(Operator):
    default_name, layout, num_partitions = "table", Layout(pa.schema([]), ()), 1
    disposable = snapshots_all = True

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        rows = materialize(inputs[0])
        signs = [1] if step.fresh else [-1, 1]
        return pa.concat_tables(weighted(rows, np.full(rows.num_rows, sign)) for sign in signs), None


def table_digest(rows: pa.Table) -> str:
    """A text that changes with the table's rows, and not with their order."""
    lines = pa.table({"line": json_lines(rows, strict=False)})
    return str(query("SELECT sum(md5_number_lower(line)) FROM t", t=lines)[0][0])
