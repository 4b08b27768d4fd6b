"""Windows of so many rows of a key. Their bounds are row numbers, which count from 0.

With a watermark, rows wait until it has passed them and are counted in order of event time; otherwise they are
counted as they come. Each key has a counter for ever, and a summary while its latest window is part full.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.core.columns import TIME
from dstream.core.hashing import HASH, Indices, with_hash
from dstream.core.matching import column
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.graph.contracts import RequiredColumns, Step
from dstream.operators.aggregate.base import Aggregate
from dstream.operators.aggregate.columns import BAND, END, HIGH, LOW, PANE, SLOT, START, saved_as
from dstream.operators.aggregate.plan import AggregateSpec
from dstream.operators.aggregate.rows import assign, by_key, key_numbers, places
from dstream.state.layout import EVENT_DUE
from dstream.state.store import Store

_COUNTER, _WAITING = -BAND, -2 * BAND
"""The slots of a key's counter, whose `END` is its count of rows, and of the rows that wait for the watermark."""


class Counted(Aggregate):
    """A summary's `END` is the number of the next row, so a window that the job's finish cuts short shows it."""

    def __init__(self, plan: AggregateSpec, window: str, rows: int, *, updates: bool) -> None:
        self._rows = rows
        self._waiting = {name: saved_as(f"waiting {name}") for name in [*sorted(plan.reads), TIME] if plan.timed}
        more = {saved: (f"with {name}", plan.input.field(name).type) for name, saved in self._waiting.items()}
        super().__init__(plan, f"{window} by time" if plan.timed else window, pa.int64(), updates=updates, more=more)

    def needs(self, required: RequiredColumns, side: int) -> RequiredColumns:
        return None if self.plan.timed else self.columns_in_use()

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> pa.Table:
        if self.plan.timed:
            data = materialize(data)
            data = self.on_time(task, step, data, column(data, TIME) < step.watermark.start)
        return with_hash(materialize(self.combiner.keyed(task, data)), self.keys)

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        rows, waiting, released = self._release(task, step, store, inputs[0])
        if not rows.num_rows and not step.finish:
            return self.nothing()[0], self.layout.changes(put=[waiting])
        rows, counters = self._number(store, rows)
        fresh, values = self._combine(task, rows)
        old, new, partners, added = self.absorb(store, fresh, values)
        counts = self._counts(counters, new)
        new = assign(new, {END: np.minimum(column(new, START) + self._rows, counts)})
        is_closed = (column(new, END) - column(new, START) == self._rows) | step.finish
        closing = new.filter(is_closed)
        if step.finish:
            state = store.scan()
            closing = pa.concat_tables([new, self.unseen(new, state.filter(abs(column(state, SLOT)) < BAND // 2))])
        closing_values = self.saved_values(store, closing, to_delete=True)
        if self.updates:
            saved = self.saved_values(store, old)
            output = self.revise(task, old, new, [saved], [saved, added], partners)
        else:
            output = self.finish(task, closing, closing_values, added)
        is_open = (column(added, SLOT) - BAND + self._rows > self._counts(counters, added)) & (not step.finish)
        put = [waiting, counters, new.filter(~is_closed), added.filter(is_open)]
        return output, self.layout.changes(put=put, delete=[released, store.get_exact(closing), closing_values])

    def _release(self, task: Task, step: Step, store: Store, rows: pa.Table) -> tuple[pa.Table, pa.Table, pa.Table]:
        """The rows to count now, in order; the state rows of those that must wait; and of those that have waited."""
        if not self.plan.timed:
            return rows, self.pack(), self.pack()
        due, names = store.due(EVENT_DUE, step.watermark.end), self._waiting
        due = due.take(np.lexsort([column(due, LOW), column(due, HIGH)]))
        waited = pa.table([due[names.get(name, name)] for name in rows.column_names], schema=rows.schema)
        waits = column(rows, TIME) >= step.watermark.end
        waiting, ready = rows.filter(waits), pa.concat_tables([waited, rows.filter(~waits)])
        place = {SLOT: _WAITING, HIGH: task.batch.number, LOW: np.arange(waiting.num_rows)}
        waiting = assign(waiting, {**place, EVENT_DUE: column(waiting, TIME) + 1})
        waiting = waiting.rename_columns([names.get(name, name) for name in waiting.column_names])
        return ready.take(np.argsort(column(ready, TIME), kind="stable")), self.pack(waiting), due

    def _number(self, store: Store, rows: pa.Table) -> tuple[pa.Table, pa.Table]:
        """The rows with their windows, and the counters of their keys afterwards."""
        order, begins = by_key(rows, self.keys)
        rows = rows.take(order)
        counters = self.pack(assign(rows.filter(begins).select([*self.keys, HASH]), {SLOT: _COUNTER}))
        numbers = self._counts(store.get_exact(counters), counters)[np.cumsum(begins) - 1] + places(begins)
        counters = assign(counters, {END: numbers[np.roll(begins, -1)] + 1})
        return assign(rows, {PANE: numbers // self._rows * self._rows}), counters

    def _combine(self, task: Task, rows: pa.Table) -> tuple[pa.Table, pa.Table]:
        summaries, values = self.combiner.combine(task, rows)
        placed = [assign(table, {SLOT: column(table, PANE) + BAND}) for table in values]
        return self.unpack(task, self.pack(assign(summaries, {SLOT: summaries[PANE], START: summaries[PANE]}), *placed))

    def _counts(self, counters: pa.Table, rows: pa.Table) -> Indices:
        """The count of each row's key; 0 for a key with no counter."""
        ours, theirs = key_numbers(self.keys, counters, rows)
        counts = np.zeros(len(ours) + len(theirs), np.int64)
        counts[ours] = column(counters, END)
        return counts[theirs]
