"""A query over each batch by itself, which keeps no state. A bounded job is one batch, so it needs no other."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.core.errors import blame
from dstream.core.task import Task
from dstream.execution.dataset import Dataset, Narrow
from dstream.execution.formats import TABLES, Buckets, materialize
from dstream.expr import udfs
from dstream.expr.database import SqlError, query
from dstream.graph.batch import Batch


@dataclass(frozen=True)
class BatchQuery:
    """`sql` reads the `columns` of its inputs as `t0`, `t1`...

    Each input is first hash-partitioned by its `keys`, which are SQL, or gathered in one partition if it has none.
    With `combines`, the query is also run before that, as a top-N can be.
    """

    label: str
    sql: str
    columns: Sequence[Sequence[str]]
    keys: Sequence[Sequence[str]]
    combines: bool
    functions: udfs.Udfs

    def compute(self, batch: Batch, *inputs: Dataset) -> Dataset:
        """The batch's result."""
        most = max(rows.num_partitions for rows in inputs)
        count = min(most, batch.engine.executor.num_partitions) if most > 1 and all(self.keys) else 1
        if self.combines and most > 1:
            inputs = (inputs[0].map(self.label, self._run),)
        if most > 1:
            splits = (functools.partial(self._split, side, count) for side in range(len(inputs)))
            inputs = tuple(rows.shuffle(self.label, count, split) for rows, split in zip(inputs, splits, strict=True))
        return Narrow(self.label, count, TABLES, inputs, self._run)

    def _split(self, side: int, count: int, task: Task, index: int, data: Any) -> Sequence[pa.Table]:
        rows = self._read(side, data)
        if count == 1:
            return [rows]
        hashes = self._query(task, f"SELECT hash({', '.join(self.keys[side])}) FROM t", t=rows)[0].to_numpy()
        return Buckets.of(rows, (hashes % count).astype(np.int64), count)

    def _run(self, task: Task, index: int, *inputs: Any) -> pa.Table:
        return self._query(task, self.sql, **{f"t{side}": self._read(side, data) for side, data in enumerate(inputs)})

    def _read(self, side: int, data: Any) -> pa.Table:
        return materialize(data).select(self.columns[side])

    def _query(self, task: Task, sql: str, **tables: pa.Table) -> pa.Table:
        try:
            with udfs.scope(self.functions, self.label, task.origin):
                return query(sql, task.time_ms, **tables)
        except SqlError as error:
            blame(self.label, error)
