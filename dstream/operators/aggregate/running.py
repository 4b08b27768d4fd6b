"""An aggregate with no window: a summary for each key, for ever."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from dstream.core.task import Task
from dstream.graph.contracts import RequiredColumns, Step
from dstream.operators.aggregate.base import Aggregate
from dstream.operators.aggregate.columns import BAND, SLOT
from dstream.operators.aggregate.plan import AggregateSpec
from dstream.operators.aggregate.rows import assign
from dstream.state.store import Store


class Running(Aggregate):
    """As in SQL, a total has its row even before any input has come."""

    def __init__(self, plan: AggregateSpec) -> None:
        super().__init__(plan, None, None, updates=True)

    def clocks(self, step: Step, time_us: int) -> Mapping[str, int]:
        return {}  # Saved rows may have the timers of a TTL that has been removed.

    def needs(self, required: RequiredColumns, side: int) -> RequiredColumns:
        return self.columns_in_use()

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> pa.Table:
        if isinstance(data, pa.Table) and not data.num_rows and not step.fresh:
            return self.pack()
        summaries, values = self.combiner.summarise(task, data, even_empty=step.fresh)
        return self.pack(summaries, *(assign(rows, {SLOT: BAND}) for rows in values))

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        if not inputs[0].num_rows:
            return self.nothing()
        old, new, partners, added = self.absorb(store, *self.unpack(task, inputs[0]))
        saved = self.saved_values(store, old)
        return self.revise(task, old, new, [saved], [saved, added], partners), self.layout.changes(put=[new, added])
