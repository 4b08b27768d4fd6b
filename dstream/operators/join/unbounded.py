"""The join of two streams with no bound in time. A row waits for ever, so none is late and none is unmatched."""

from typing import Any

import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.core.columns import EARLIEST, TIME
from dstream.core.matching import column
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.graph.contracts import Step
from dstream.operators.aggregate.rows import assign
from dstream.operators.join.interval import IntervalJoin, is_matched
from dstream.operators.join.spec import LEFT, JoinSpec
from dstream.operators.join.stream_base import SIDE


class UnboundedJoin(IntervalJoin):
    """An interval join in which all rows are at one time and never fall due. Its output has no event time.

    A semi join forgets a left row once it has been emitted, or each later partner would read it again.
    """

    def __init__(self, spec: JoinSpec) -> None:
        super().__init__(spec, 0, 0)
        self.schema = spec.schema

    def signature(self) -> Json:
        return {**super().signature(), "within_us": None}

    def incompatibility(self, saved: Json) -> str | None:
        if saved["how"] == "semi" != self.spec.how:
            return "now gives pairs, but was a semi join, which has forgotten the rows that it emitted"
        return super().incompatibility(saved)

    def view(self) -> Json:
        return {"sql": f"SELECT * EXCLUDE (time) FROM ({super().view()['sql']})"}

    def closed_before(self, step: Step, side: int) -> int:
        return EARLIEST

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> pa.Table:
        return super().prepare(task, step, side, assign(materialize(data), {TIME: 0}))

    def due_at(self, rows: pa.Table, side: int) -> Any:
        return pa.nulls(rows.num_rows, pa.int64())

    def closes(self, rows: pa.Table, step: Step) -> Any:
        return is_matched(rows) & (column(rows, SIDE) == LEFT) & (self.spec.how == "semi")
