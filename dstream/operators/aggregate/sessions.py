"""Session windows. A row at `t` covers `[t, t + gap)`, and a key's rows whose covers overlap are one session.

A session's slot is its end, so rows that come in order find only the session that they extend. Long sessions lie in
a band of their own, so that a row far out of order need not look at all the short ones after it.

A row is late if it would join a session that has closed, or make one that has. To know that, a closed session
leaves its bounds behind for one more gap; after that, any row that could touch it is late on its own account.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.core import codes
from dstream.core.columns import LATEST, TIME
from dstream.core.hashing import HASH
from dstream.core.matching import Mask, column
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.graph.contracts import Step
from dstream.operators.aggregate.base import Aggregate, ended_by
from dstream.operators.aggregate.columns import BAND, END, FIRES, PANE, SLOT, START
from dstream.operators.aggregate.plan import AggregateSpec
from dstream.operators.aggregate.rows import assign, by_key, locate, without_overlap
from dstream.state.layout import EVENT_DUE
from dstream.state.store import Store

_WHOLE = "_ds_whole"
"""Between tasks, an input row that is behind the watermark. Only the state can tell whether it is late."""

_SHORT_GAPS = 32


class Sessions(Aggregate):
    """A session is open while it is due at its end."""

    closes = True

    def __init__(
        self,
        plan: AggregateSpec,
        window: str,
        bounds: pa.DataType,
        gap_us: int,
        *,
        updates: bool,
        lateness_us: int = 0,
        reopens: bool = False,
    ) -> None:
        if any(key.expression.varies for key in plan.keys):  # A row behind the watermark has its key worked out twice.
            raise codes.NONDETERMINISTIC_EXPRESSION(
                f"{plan.label} has a key that varies.", "Make it a column first, with withColumn()."
            )
        super().__init__(plan, window, bounds, updates=updates, lateness_us=lateness_us, spans=True)
        self._gap_us, self._short_us = gap_us, min(gap_us * _SHORT_GAPS, BAND // 16)
        self._trace_us = 0 if reopens else gap_us

    def is_summary(self) -> str:
        return f"{EVENT_DUE} = {END}"

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> pa.Table:
        rows = materialize(data).select(self.plan.input.names)
        behind = column(rows, TIME) < step.watermark.start
        pieces = self._combine(task, rows.filter(~behind) if behind.any() else rows)
        pieces = pieces.append_column(_WHOLE, pa.nulls(pieces.num_rows, pa.struct(self.plan.input)))
        if not behind.any():
            return pieces
        doubtful = rows.filter(behind)
        keyed = self.pack(materialize(self.combiner.keyed(task, doubtful)))
        return pa.concat_tables([pieces, keyed.append_column(_WHOLE, doubtful.to_struct_array())])

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        now = step.watermark.end
        due = store.due(EVENT_DUE, now)
        firing = store.due(FIRES, self.firing(step).end) if self.fires else due
        if not (inputs[0].num_rows or due.num_rows or firing.num_rows):
            return self.nothing()
        fresh, added = self.unpack(task, self._admit(task, step, store, inputs[0]))
        old, new = self._merge(self._near(store, fresh), fresh)
        untouched = self.unseen(old, due)
        ends = column(new, END)
        closing = pa.concat_tables([new.filter(ends <= now), untouched.filter(self._is_open(untouched))])
        closing_values = self.saved_values(store, closing, to_delete=True)
        written = new
        if self.fires:
            firing, until = self.unseen(old, firing), self.firing(step).end
            written, saved = pa.concat_tables([new, firing]), self.saved_values(store, pa.concat_tables([old, firing]))
            output = self.revise(
                task, ended_by(old, self.fired(step)), ended_by(written, until), [saved], [saved, added]
            )
            written = assign(written, {FIRES: pa.array(column(written, END), mask=column(written, END) <= until)})
        elif self.updates:
            saved = self.saved_values(store, old)
            output = self.revise(task, old, new, [saved], [saved, added])
        else:
            output = self.finish(task, closing, closing_values, added)
        traces = closing.select([*self.keys, HASH, SLOT, START, END])
        traces = assign(traces, {EVENT_DUE: column(traces, END) + self._trace_us})
        put = [written.filter(column(written, END) > now), self.pack(traces.filter(column(traces, EVENT_DUE) > now))]
        if added.num_rows:
            times = column(added, SLOT) - BAND
            sessions, found, _ = locate(new, added, self.keys, times + 1, times + 1, by=END)
            put.append(added.filter(column(sessions, END)[found] > now))
        return output, self.layout.changes(put=put, delete=[old, due, closing_values])

    def _combine(self, task: Task, rows: pa.Table) -> pa.Table:
        if not rows.num_rows:
            return self.pack()
        paned = assign(rows, {PANE: column(rows, TIME) // self._gap_us})  # Rows this close are surely one session.
        summaries, values = self.combiner.combine(task, self.combiner.keyed(task, paned, PANE))
        return self.pack(
            assign(summaries, {END: column(summaries, END) + self._gap_us}),
            *(assign(table, {SLOT: column(table, START) + BAND}) for table in values),
        )

    def _admit(self, task: Task, step: Step, store: Store, rows: pa.Table) -> pa.Table:
        """The input as summaries and values alone, once each row that is behind the watermark has been judged."""
        behind, pieces = rows[_WHOLE].is_valid().to_numpy(), rows.drop_columns([_WHOLE])
        if not behind.any():
            return pieces
        whole, mark = pa.Table.from_struct_array(rows[_WHOLE].filter(behind)), step.watermark.start
        times = column(whole, TIME)
        probes = assign(pieces.filter(behind), {START: times, END: times + self._gap_us})
        near, first, last = locate(
            self._near(store, probes), probes, self.keys, times + 1, np.full(len(times), LATEST), by=END
        )
        start, end = (np.where(first < last, np.append(column(near, name), 0)[first], LATEST) for name in (START, END))
        late = (end <= mark) | ((times + self._gap_us <= mark) & (times < start))
        return pa.concat_tables([pieces.filter(~behind), self._combine(task, self.on_time(task, step, whole, late))])

    def _near(self, store: Store, pieces: pa.Table) -> pa.Table:
        """The saved sessions that overlap any of the pieces, and perhaps a few more."""
        order, begins = by_key(pieces, self.keys, column(pieces, START))
        probes = pieces.select([*self.keys, HASH]).take(order)
        low = column(pieces, START)[order] + 1
        high = low + 2 * self._gap_us + self._short_us  # No piece is as long as two gaps.
        firsts = np.flatnonzero(begins)
        lows = np.concatenate([without_overlap(begins, low, high), low[firsts] - BAND])
        highs = np.concatenate([high, np.full(len(firsts), -BAND // 2)])
        return store.get(pa.concat_tables([probes, probes.take(firsts)]), (lows, highs))

    def _merge(self, near: pa.Table, fresh: pa.Table) -> tuple[pa.Table, pa.Table]:
        """The saved sessions that the fresh pieces touch, and the sessions that take their place."""
        if not fresh.num_rows:
            return fresh, fresh
        rows = pa.concat_tables([near, fresh])
        starts, ends = column(rows, START), column(rows, END)
        # With starts and ends each sorted apart, a session begins wherever all that began earlier has ended.
        order, begins = by_key(rows, self.keys, starts)
        ends_in_order = ends[order][np.lexsort([ends[order], np.cumsum(begins)])]
        begins[1:] |= starts[order][1:] >= ends_in_order[:-1]
        sessions = np.cumsum(begins) - 1
        touched = np.bincount(sessions, order >= near.num_rows) > 0
        start, end = starts[order][begins][touched], ends_in_order[np.roll(begins, -1)][touched]
        order, begins, sessions = (array[touched[sessions]] for array in (order, begins, sessions))
        new = self.merger.fold(rows, order[np.lexsort([order, sessions])], begins)
        slots = np.where(end - start > self._short_us, end - BAND, end)
        new = assign(new, {SLOT: slots, START: start, END: end, EVENT_DUE: end})
        return near.take(order[order < near.num_rows]), new

    @staticmethod
    def _is_open(sessions: pa.Table) -> Mask:
        return column(sessions, EVENT_DUE) == column(sessions, END)
