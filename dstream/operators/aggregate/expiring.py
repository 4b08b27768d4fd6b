"""An aggregate with no window and a TTL. A key that is forgotten has its row retracted, so later steps stay right.

A summary's timer holds the time of its key's last row, and the timer's clock runs the TTL behind. So a changed TTL
applies to every key at once. The memo names the clock in which every summary has its timer.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.core.columns import EARLIEST, TIME
from dstream.core.matching import Mask, column
from dstream.core.messages import format_time
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.graph.contracts import RequiredColumns, Step
from dstream.graph.rejects import reject_rows
from dstream.operators.aggregate.base import Aggregate
from dstream.operators.aggregate.columns import BAND, END, SLOT
from dstream.operators.aggregate.plan import AggregateSpec
from dstream.operators.aggregate.rows import assign, key_numbers
from dstream.state.layout import BATCH_DUE, EVENT_DUE
from dstream.state.manifest import Manifest
from dstream.state.store import Store


class Expiring(Aggregate):
    """The TTL is in event time if the rows have one, and otherwise in batch time. Finishing the job expires nothing."""

    def __init__(self, plan: AggregateSpec, ttl_us: int) -> None:
        self._ttl_us, self._seen = ttl_us, EVENT_DUE if plan.timed else BATCH_DUE
        super().__init__(plan, None, None, updates=True, spans=plan.timed, timers=[self._seen])

    def needs(self, required: RequiredColumns, side: int) -> RequiredColumns:
        return None if self.plan.timed else self.columns_in_use()

    def clocks(self, step: Step, time_us: int) -> Mapping[str, int]:
        return {self._seen: self._times(step, time_us)[1] - self._ttl_us}

    def memo(self, step: Step) -> Json:
        return self._seen if step.fresh or step.memo == self._seen or self.scans(step) else None

    def scans(self, step: Step) -> bool:
        """Keys from before the TTL count as seen now. In event time, that has to wait for a watermark."""
        return not step.fresh and step.memo != self._seen and self._times(step, 0)[0] > EARLIEST

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> pa.Table:
        if self.plan.timed:
            data = materialize(data)
            if (late := column(data, TIME) + self._ttl_us <= step.watermark.start).any():
                detail = f"its ttl had run out: the watermark was {format_time(step.watermark.start)}"
                reject_rows(task, "late", step.name, detail, data.filter(late))
                data = data.filter(~late)
        if isinstance(data, pa.Table) and not data.num_rows:
            return self.pack()
        summaries, values = self.combiner.summarise(task, data)
        seen = summaries[END] if self.plan.timed else task.batch.time_ms * 1000
        return self.pack(assign(summaries, {self._seen: seen}), *(assign(rows, {SLOT: BAND}) for rows in values))

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        start, end = self._times(step, task.batch.time_ms * 1000)
        due, stamped = store.due(self._seen, end - self._ttl_us), self._stamped(step, store, start)
        if not (inputs[0].num_rows or due.num_rows or stamped.num_rows):
            return self.nothing()
        # A key that expired before this batch's rows came starts from nothing.
        expired = due.filter(column(due, self._seen) <= start - self._ttl_us)
        is_back = self._has_key_in(inputs[0], expired)
        old, new, _, added = self.absorb(store, *self.unpack(task, inputs[0].filter(~is_back)))
        saved = self.saved_values(store, old)
        if is_back.any():
            again = self.absorb(Store(task, self.layout, Manifest()), *self.unpack(task, inputs[0].filter(is_back)))
            new, added = pa.concat_tables([new, again.new]), pa.concat_tables([added, again.added])
        new = self._last_seen(new, stamped, old, inputs[0])
        gone = self.unseen(old, due)
        gone_values = self.saved_values(store, gone, to_delete=True)
        is_live = column(new, self._seen) > end - self._ttl_us
        live, lapsed = new.filter(is_live), new.filter(~is_live)
        output = self.revise(task, pa.concat_tables([old, gone]), live, [saved, gone_values], [saved, added])
        added = added.filter(~self._has_key_in(added, lapsed))
        return output, self.layout.changes(
            put=[self.unseen(pa.concat_tables([new, gone]), stamped), live, added],
            delete=[gone, gone_values, lapsed, self.saved_values(store, lapsed, to_delete=True)],
        )

    def _times(self, step: Step, time_us: int) -> tuple[int, int]:
        """The clock before the batch's rows are taken in, and after."""
        start, end = step.watermark if self.plan.timed else (time_us, time_us)
        return start, start if step.finish else end

    def _stamped(self, step: Step, store: Store, now: int) -> pa.Table:
        """The summaries that were saved with no timer, with one."""
        if not self.scans(step):
            return self.pack()
        state = store.scan()
        state = state.filter(column(state, SLOT) < BAND // 2) if self.layout.subkeys else state
        return assign(state.filter(state[self._seen].is_null()), {self._seen: now})

    def _has_key_in(self, rows: pa.Table, others: pa.Table) -> Mask:
        if not others.num_rows:
            return np.zeros(rows.num_rows, bool)
        ours, theirs = key_numbers(self.keys, rows, others)
        return np.isin(ours, theirs)

    def _last_seen(self, summaries: pa.Table, *tables: pa.Table) -> pa.Table:
        """The summaries, each with the latest timer that its key has in any of the tables."""
        rows = pa.concat_tables(tables)
        rows = rows.filter(rows[self._seen].is_valid())
        own, theirs = key_numbers(self.keys, summaries, rows)
        latest = np.full(summaries.num_rows + rows.num_rows, EARLIEST)
        np.maximum.at(latest, theirs, column(rows, self._seen))
        return assign(summaries, {self._seen: latest[own]})
