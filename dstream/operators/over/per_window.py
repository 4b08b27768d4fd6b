"""SQL's `OVER`, where each partition lies within one window: rows wait for it to close, and are then seen together."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json
from dstream.core.columns import TIME, visible
from dstream.core.errors import blame
from dstream.core.hashing import with_hash
from dstream.core.matching import column
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.expr.database import SqlError, describe, query, quote_all
from dstream.expr.pipeline import ROWS
from dstream.graph.contracts import Operator, Step
from dstream.operators.aggregate.rows import assign
from dstream.operators.grouping import Key, default_step_name
from dstream.operators.join.stream_base import BATCH, PLACE
from dstream.operators.lateness import without_closed
from dstream.operators.windows import TumblingWindow
from dstream.state.layout import EVENT_DUE, Layout
from dstream.state.store import Store


class Over(Operator):
    """Adds a column for each of `calls`. All of them are partitioned by the window and by `keys`, which are columns.

    As with an aggregate, a row comes out with its window's last microsecond as its event time.
    """

    def __init__(
        self, schema: pa.Schema, window: TumblingWindow, keys: Sequence[Key], calls: Sequence[str], label: str
    ) -> None:
        self._window, self._label, self.default_name = window, label, default_step_name("over", keys, window.text)
        numbers = [pa.field(name, pa.int64()) for name in (TIME, BATCH, PLACE, EVENT_DUE)]
        columns = visible(schema)
        self.layout = Layout(pa.schema([*columns, *numbers]), (TIME, *(key.field.name for key in keys)), (BATCH, PLACE))
        self._sql = f"SELECT {quote_all(columns.names)}, {', '.join(calls)}, {TIME} FROM {ROWS}"
        self.schema = describe(self._sql, **{ROWS: self.layout.schema})

    def signature(self) -> Json:
        return self._window.text

    def incompatibility(self, saved: Json) -> str | None:
        now = self.signature()
        return None if saved == now else f"now has the window {now}, but its saved rows wait for {saved}"

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> pa.Table:
        rows, grid = materialize(data), self._window.grid
        ends = grid.ends(grid.starts(column(rows, TIME)))
        rows = without_closed(task, step, assign(rows, {EVENT_DUE: ends}), ends)
        return with_hash(assign(rows, {TIME: pc.subtract(rows[EVENT_DUE], 1)}), self.layout.keys)

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        due = store.due(EVENT_DUE, step.watermark.end)
        new = assign(inputs[0], {BATCH: task.batch.number, PLACE: np.arange(inputs[0].num_rows)})
        new = new.select(due.column_names)
        closes = column(new, EVENT_DUE) <= step.watermark.end
        closing = pa.concat_tables([due, new.filter(closes)])
        try:
            output = query(self._sql, task.batch.time_ms, **{ROWS: closing}) if closing.num_rows else None
        except SqlError as error:
            blame(self._label, error)
        changes = self.layout.changes(put=[new.filter(~closes)], delete=[due])
        return self.schema.empty_table() if output is None else output, changes
