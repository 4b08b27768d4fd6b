"""Tumbling and sliding windows. Time is cut into panes, each with one summary a key; a window is a run of panes.

A row is late once any window that holds it has closed, since that window's result would lack it.
A pane is due when its first window closes, and goes, with its values, when its last one does. In between, only the
latest such pane of each key stays due, for each further window, so that a slide rewrites none of the others.

Under allowed lateness a window fires first, and closes later. Each pane then has a second timer, for its next window
to fire, and results are worked out only for windows that have fired.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.core.columns import EARLIEST, TIME
from dstream.core.hashing import HASH, Indices
from dstream.core.matching import Mask, column, expand
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.graph.contracts import Step
from dstream.operators.aggregate.base import Absorbed, Aggregate, ended_by
from dstream.operators.aggregate.columns import BAND, END, FIRES, PANE, SLOT, START
from dstream.operators.aggregate.grids import EvenGrid, Grid
from dstream.operators.aggregate.plan import AggregateSpec
from dstream.operators.aggregate.rows import assign, by_key, locate, without_overlap
from dstream.state.layout import EVENT_DUE
from dstream.state.store import Store


class Tumbling(Aggregate):
    """Each pane is a window."""

    closes = True

    def __init__(
        self, plan: AggregateSpec, window: str, bounds: pa.DataType, grid: Grid, *, updates: bool, lateness_us: int = 0
    ) -> None:
        super().__init__(plan, window, bounds, updates=updates, lateness_us=lateness_us)
        self._grid = grid

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> pa.Table:
        rows = materialize(data)
        if not rows.num_rows:
            return self.pack()
        panes = self._grid.starts(column(rows, TIME))
        rows = assign(rows, {PANE: panes})
        if self._first_ends(panes.min(keepdims=True))[0] <= step.watermark.start:
            rows = self.on_time(task, step, rows, self._first_ends(panes) <= step.watermark.start)
        summaries, values = self.combiner.summarise(task, rows)
        starts = column(summaries, PANE)
        due = self._last_ends(starts) if self.updates else self._first_ends(starts)
        return self.pack(
            assign(summaries, {SLOT: starts, START: starts, END: self._grid.ends(starts), EVENT_DUE: due}),
            *(assign(table, {SLOT: column(table, PANE) + BAND}) for table in values),
        )

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        now = step.watermark.end
        due = store.due(EVENT_DUE, now)
        firing = store.due(FIRES, self.firing(step).end) if self.fires else due
        if not (inputs[0].num_rows or due.num_rows or firing.num_rows):
            return self.nothing()
        batch = self.absorb(store, *self.unpack(task, inputs[0]))
        is_due = column(batch.new, EVENT_DUE) <= now
        closing = pa.concat_tables([batch.new.filter(is_due), self.unseen(batch.new, due) if is_due.any() else due])
        earlier = self._earlier(store, closing)
        saved = self.saved_values(store, pa.concat_tables([earlier, closing]), to_delete=True)
        written = batch.new.filter(~is_due)
        if self.fires:
            firing, until = self.unseen(batch.new, firing), self.firing(step).end
            output = self._corrections(task, store, batch, firing, self.fired(step), until)
            written = self._awaiting(pa.concat_tables([written, firing.filter(self._is_needed(firing, now))]), until)
        elif self.updates:
            output = self._revisions(task, store, batch)
        else:
            output = self.finish(task, self._closed_windows(closing, earlier, now), saved, batch.added)
        lasting, added = (rows.filter(self._is_needed(rows, now)) for rows in (closing, batch.added))
        return output, self.layout.changes(
            put=[written, self._postponed(lasting, now), added],
            delete=[rows.filter(~self._is_needed(rows, now)) for rows in (earlier, due, saved)],
        )

    def _is_needed(self, rows: pa.Table, now: int) -> Mask:
        """Which panes or values have a window that is still open."""
        slots = column(rows, SLOT)
        return self._last_ends(np.where(slots > BAND // 2, slots - BAND, slots)) > now

    def _first_ends(self, panes: Indices) -> Indices:
        """When the first window that holds each pane closes."""
        return self._grid.ends(panes)

    def _last_ends(self, panes: Indices) -> Indices:
        return self._grid.ends(panes)

    def _postponed(self, panes: pa.Table, now: int) -> pa.Table:
        """Panes that were due and have windows still open, as they are to be saved."""
        return panes

    def _earlier(self, store: Store, due: pa.Table) -> pa.Table:
        """The other panes of the windows that close."""
        return due[:0]

    def _closed_windows(self, due: pa.Table, earlier: pa.Table, now: int) -> pa.Table:
        """A summary for each window that closes."""
        return due

    def _revisions(self, task: Task, store: Store, batch: Absorbed) -> pa.Table:
        saved = self.saved_values(store, batch.old)
        return self.revise(task, batch.old, batch.new, [saved], [saved, batch.added], batch.partners)

    def _corrections(
        self, task: Task, store: Store, batch: Absorbed, firing: pa.Table, fired: int, until: int
    ) -> pa.Table:
        """Replace the touched windows that end by `fired`, and add the others that end by `until`."""
        old, new = ended_by(batch.old, fired), ended_by(pa.concat_tables([batch.new, firing]), until)
        saved = self.saved_values(store, new)
        return self.revise(task, old, new, [saved], [saved, batch.added])

    def _awaiting(self, panes: pa.Table, fired: int) -> pa.Table:
        """The panes, each with the end of its first window after `fired`, if it has one."""
        starts = column(panes, SLOT)
        is_done = self._last_ends(starts) <= fired
        following = self._first_ends(self._grid.starts(np.where(is_done, starts, np.maximum(starts, fired))))
        return assign(panes, {FIRES: pa.array(following, mask=is_done)})


class Sliding(Tumbling):
    """Windows of `size_us` begin at each multiple of `every_us`."""

    def __init__(
        self,
        plan: AggregateSpec,
        window: str,
        bounds: pa.DataType,
        size_us: int,
        every_us: int,
        *,
        updates: bool,
        lateness_us: int = 0,
    ) -> None:
        grid = EvenGrid(math.gcd(size_us, every_us))
        super().__init__(plan, window, bounds, grid, updates=updates, lateness_us=lateness_us)
        self._size_us, self._every_us = size_us, every_us

    def open_groups(self, step: Step, summaries: pa.Table) -> pa.Table:
        starts = column(summaries, SLOT)
        first = self._first_ends(np.maximum(starts, step.watermark.start))
        return self._summed(self._windows(summaries, first, self._last_ends(starts)), summaries)

    def _first_ends(self, panes: Indices) -> Indices:
        return self._last_ends(panes - self._size_us) + self._every_us

    def _last_ends(self, panes: Indices) -> Indices:
        return panes // self._every_us * self._every_us + self._size_us

    def _postponed(self, panes: pa.Table, now: int) -> pa.Table:
        order, begins = by_key(panes, self.keys, column(panes, SLOT))
        following = self._first_ends(np.full(panes.num_rows, now))
        return assign(panes.take(order), {EVENT_DUE: pa.array(following, mask=~np.roll(begins, -1))})

    def _earlier(self, store: Store, due: pa.Table) -> pa.Table:
        if self.updates:
            return due[:0]
        order, begins = by_key(due, self.keys, column(due, SLOT))
        firsts = due.take(order[begins])
        return store.get(firsts, (column(firsts, EVENT_DUE) - self._size_us, column(firsts, SLOT) - 1))

    def _closed_windows(self, due: pa.Table, earlier: pa.Table, now: int) -> pa.Table:
        last = np.minimum(self._last_ends(column(due, SLOT)), self._last_ends(np.array([now - self._size_us])))
        return self._summed(self._windows(due, column(due, EVENT_DUE), last), pa.concat_tables([earlier, due]))

    def _revisions(self, task: Task, store: Store, batch: Absorbed) -> pa.Table:
        starts = column(batch.new, SLOT)
        windows = self._windows(batch.new, self._first_ends(starts), self._last_ends(starts))
        return self._replace(task, store, batch, batch.new, windows, windows)

    def _corrections(
        self, task: Task, store: Store, batch: Absorbed, firing: pa.Table, fired: int, until: int
    ) -> pa.Table:
        corrected, old = self._ending(batch.new, EARLIEST, fired)
        closing, new = self._ending(pa.concat_tables([batch.new, firing]), fired, until)
        return self._replace(
            task, store, batch, pa.concat_tables([corrected, closing]), old, pa.concat_tables([old, new])
        )

    def _ending(self, panes: pa.Table, after: int, until: int) -> tuple[pa.Table, pa.Table]:
        """The panes that have windows which end in `(after, until]`, and those windows."""
        starts = column(panes, SLOT)
        first = self._first_ends(np.maximum(starts, after))
        last = self._last_ends(np.minimum(starts, until - self._size_us))
        panes = panes.filter(has_any := first <= last)
        return panes, self._windows(panes, first[has_any], last[has_any])

    def _replace(
        self, task: Task, store: Store, batch: Absorbed, panes: pa.Table, old: pa.Table, new: pa.Table
    ) -> pa.Table:
        """The changelog from `old` windows before the batch to `new` ones after it. Each holds one of `panes`."""
        starts = column(panes, SLOT)
        order, begins = by_key(panes, self.keys, starts)
        low, high = (self._first_ends(starts) - self._size_us)[order], self._last_ends(starts)[order] - 1
        before = store.get(panes.take(order), (without_overlap(begins, low, high), high))
        after = pa.concat_tables([batch.new, self.unseen(batch.new, before)])
        saved = self.saved_values(store, before)
        return self.revise(task, self._summed(old, before), self._summed(new, after), [saved], [saved, batch.added])

    def _windows(self, panes: pa.Table, first: Indices, last: Indices) -> pa.Table:
        """A row with the key and bounds of each window that ends between some pane's `first` and `last`."""
        order, begins = by_key(panes, self.keys, column(panes, SLOT))
        first = without_overlap(begins, first[order], last[order], self._every_us)
        size, every = self._size_us, self._every_us
        owners, numbers = expand((first - size) // every, (last[order] - size) // every + 1)
        windows = panes.select([*self.keys, HASH]).take(order[owners])
        return assign(windows, {START: numbers * every, END: numbers * every + size})

    def _summed(self, windows: pa.Table, panes: pa.Table) -> pa.Table:
        """The summaries of those `windows` that hold any of the panes."""
        panes, starts, ends = locate(panes, windows, self.keys, column(windows, START), column(windows, END))
        filled = starts < ends
        summaries = self.merger.cover(panes, starts[filled], ends[filled])
        return assign(summaries, {name: column(windows, name)[filled] for name in (START, END)})
