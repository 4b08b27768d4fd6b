"""Operator fusion: a table partition that is still a query, so that neighbouring SQL steps run as one."""

from dataclasses import dataclass

import pyarrow as pa

from dstream.core.errors import blame
from dstream.core.task import Task
from dstream.expr.database import SqlError, query

ROWS = "_ds_rows"
"""What a step's SQL calls its input."""

_MAX_STEPS = 50


@dataclass(frozen=True)
class Pipeline:
    """A table, and the named queries to apply to it in turn."""

    table: pa.Table
    steps: tuple[tuple[str, str], ...]
    task: Task

    def to_table(self) -> pa.Table:
        """Run the steps."""
        try:
            return self._run(self.steps)
        except SqlError as error:
            blame(self._culprit(), error, origin=self.task.origin)

    def _run(self, steps: tuple[tuple[str, str], ...]) -> pa.Table:
        sql = steps[0][1]
        for _, following in steps[1:]:
            sql = f"WITH {ROWS} AS NOT MATERIALIZED ({sql}) {following}"
        return query(sql, self.task.time_ms, **{ROWS: self.table})

    def _culprit(self) -> str:
        for count in range(1, len(self.steps)):
            try:
                self._run(self.steps[:count])
            except SqlError:
                return self.steps[count - 1][0]
        return self.steps[-1][0]


def then(data: "pa.Table | Pipeline", task: Task, step: str, sql: str) -> Pipeline:
    """Add a step, which is one `SELECT` from `ROWS`, to a partition. Nothing runs yet."""
    if isinstance(data, Pipeline) and len(data.steps) < _MAX_STEPS:
        return Pipeline(data.table, (*data.steps, (step, sql)), task)
    return Pipeline(data.to_table() if isinstance(data, Pipeline) else data, ((step, sql),), task)
