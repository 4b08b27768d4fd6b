"""A trailing window: for each key, one result over the panes that the watermark has not yet left behind.

Each key has a total beside its panes. New rows are merged into both, and only when a pane expires is the total
made again from the others. Values have no pane: each is due when it expires, and a member when its last row does.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.core.columns import TIME
from dstream.core.hashing import Indices
from dstream.core.matching import column, group_rows
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.graph.contracts import Step
from dstream.operators.aggregate.base import Aggregate
from dstream.operators.aggregate.columns import BAND, HIGH, LOW, PANE, SLOT
from dstream.operators.aggregate.plan import AggregateSpec
from dstream.operators.aggregate.rows import assign, key_numbers
from dstream.state.layout import EVENT_DUE
from dstream.state.store import Store

_TOTAL = -BAND


class Trailing(Aggregate):
    """A pane's slot is the time at which it expires. Finishing the job expires nothing, so the last results stand.

    Allowed lateness keeps no row in the window any longer.
    """

    def __init__(self, plan: AggregateSpec, window: str, size_us: int, every_us: int, lateness_us: int = 0) -> None:
        super().__init__(plan, window, None, updates=True, lateness_us=lateness_us)
        self._size_us, self._every_us = size_us, every_us

    def clocks(self, step: Step, time_us: int) -> Mapping[str, int]:
        return {EVENT_DUE: self.firing(step).end}

    def is_summary(self) -> str:
        return f"{SLOT} = {_TOTAL}"

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> pa.Table:
        rows = materialize(data)
        if not rows.num_rows:
            return self.pack()
        expiries = (column(rows, TIME) // self._every_us + 1) * self._every_us + self._size_us
        rows = self.on_time(task, step, assign(rows, {PANE: expiries}), expiries <= self.firing(step).start)
        summaries, values = self.combiner.summarise(task, rows)
        return self.pack(
            assign(summaries, {SLOT: summaries[PANE], EVENT_DUE: summaries[PANE]}),
            *(assign(table, {SLOT: BAND, EVENT_DUE: table[PANE]}) for table in values),
        )

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        now = self.firing(step).start if step.finish else self.firing(step).end
        due = store.due(EVENT_DUE, now)
        fresh, values = self.unpack(task, _after(inputs[0], now))
        if not fresh.num_rows and not due.num_rows:
            return self.nothing()
        panes = self.absorb(store, fresh, values[:0]).new
        written, arrived = self._renew(store, values, now)
        old = store.get_exact(self._as_totals(pa.concat_tables([fresh, due])))
        totals, expiring = key_numbers(self.keys, old, due)
        fallen = old.filter(np.isin(totals, expiring))
        remaining = store.get(fallen, _slots(fallen, now + 1, BAND if self.plan.is_tallied else BAND // 2))
        parts = [self.unseen(fallen, old), _after(remaining, now), fresh, arrived]
        rows = pa.concat_tables(parts)
        new = self._as_totals(self.merger.fold(rows, *group_rows(rows, self.keys)))
        saved = self.saved_values(store, old)
        output = self.revise(task, old, new, [saved], [_after(saved, now), arrived])
        return output, self.layout.changes(put=[panes, new, written], delete=[due, fallen])

    def _renew(self, store: Store, values: pa.Table, now: int) -> tuple[pa.Table, pa.Table]:
        """The values to write, each with its latest expiry, and those of them that are not counted yet."""
        if not self.plan.sets:
            return values, values
        known = _after(store.get_exact(values), now)
        both = pa.concat_tables([known, values])
        written = self.unseen(known[:0], both.take(np.argsort(-column(both, EVENT_DUE), kind="stable")))
        return written, self.unseen(known, written)

    def _as_totals(self, rows: pa.Table) -> pa.Table:
        subkeys = {name: value for name, value in ((SLOT, _TOTAL), (HIGH, 0), (LOW, 0)) if name in self.layout.subkeys}
        return assign(rows, {**subkeys, EVENT_DUE: pa.nulls(rows.num_rows, pa.int64())})


def _after(rows: pa.Table, now: int) -> pa.Table:
    return rows.filter(column(rows, EVENT_DUE) > now)


def _slots(rows: pa.Table, low: int, high: int) -> tuple[Indices, Indices]:
    return np.full(rows.num_rows, max(low, -BAND // 2)), np.full(rows.num_rows, high)
