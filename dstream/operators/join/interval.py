"""The join of two streams within an interval of event time.

Two rules make the finished output equal the one-shot join of the rows that were not rejected:

1. A row is late once the watermark has passed both its own time and the last time that a partner could have.
2. A row waits until every partner that it could have would be late. Only then is it dropped, or called unmatched.

So a row that is taken in finds all of its earlier partners still waiting, and none of them already padded.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.core.columns import TIME
from dstream.core.hashing import HASH
from dstream.core.matching import Mask, column, expand, group_rows, same_keys
from dstream.core.task import Task
from dstream.graph.contracts import Step
from dstream.operators.join.spec import LEFT, RIGHT, JoinSpec
from dstream.operators.join.stream_base import BATCH, Spans, StreamJoin, count_unmatched, of_side, saved
from dstream.state.layout import EVENT_DUE
from dstream.state.store import Store

_MATCHED = "_ds_matched"

ENDLESS_US = 2**59
"""A bound that no time reaches."""

_Paired = tuple[list[pa.Table], list[Mask], list[Mask]]
"""The pairs that have a new row; then for each side, which new rows and which waiting rows are in one of them."""


class IntervalJoin(StreamJoin):
    """A pair is emitted as soon as its second row comes."""

    def __init__(self, spec: JoinSpec, low_us: int, high_us: int, *, has_grace: bool = True) -> None:
        marks = [pa.field(EVENT_DUE, pa.int64()), pa.field(_MATCHED, pa.bool_())]
        super().__init__("join", spec, low_us, high_us, marks)
        self._grace_us = [max(0, self.reach[side][1]) * has_grace for side in (LEFT, RIGHT)]
        self._wait_us = [self.reach[side][1] + self._grace_us[1 - side] for side in (LEFT, RIGHT)]
        timed_by = {"right": [RIGHT], "full": [LEFT, RIGHT]}.get(spec.how, [LEFT])
        self._held_us = max(self._wait_us[side] for side in timed_by)
        if not has_grace:  # Spark's rule, by which a later step may take its time from either side.
            self._held_us = max(wait for wait in self._wait_us if wait < ENDLESS_US) + bool(low_us or high_us)
        self.owes_output = any(map(spec.keeps_unmatched, (LEFT, RIGHT)))

    def signature(self) -> Json:
        return {**super().signature(), "how": self.spec.how}

    def incompatibility(self, saved: Json) -> str | None:
        # Every kind saves the same rows, but these two give later steps another event time.
        if saved["how"] != self.spec.how and {saved["how"], self.spec.how} & {"right", "full"}:
            return f"now has how={self.spec.how!r}, but had how={saved['how']!r}"
        return super().incompatibility(saved)

    def closed_before(self, step: Step, side: int) -> int:
        return step.watermark.start - self._grace_us[side]

    def hold_back(self, watermark: int) -> int:
        return watermark - self._held_us

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        new, keyless = zip(*(self._admit(task, side, inputs[side]) for side in (LEFT, RIGHT)), strict=True)
        old = [self._partners(store, new[1 - side], 1 - side) for side in (LEFT, RIGHT)]
        outputs, matched, met = (self._sift if self.spec.condition else self._pair)(new, old)
        due, puts, deletes = store.due(EVENT_DUE, step.watermark.end), [], []
        for side in (LEFT, RIGHT):
            arrived = _marked(new[side], matched[side])
            found = _marked(old[side].filter(met[side] & ~is_matched(old[side])), True)
            if self.spec.how == "semi" and side == LEFT:
                outputs += [self.output(rows, None) for rows in (found, arrived.filter(matched[side]))]
            touched = pa.concat_tables([self._newest(self.own(of_side(due, side), side), found), arrived])
            closes = self.closes(touched, step)
            closed = touched.filter(closes)
            puts.append(touched.filter(~closes))
            deletes.append(closed.filter(column(closed, BATCH) != task.batch.number))
            alone = pa.concat_tables([closed.filter(~is_matched(closed)), keyless[side]])
            count_unmatched(task, step, alone.num_rows)
            if self.spec.keeps_unmatched(side):
                outputs.append(self.output(alone, None) if side == LEFT else self.output(None, alone))
        return pa.concat_tables([self.schema.empty_table(), *outputs]), self.layout.changes(puts, deletes)

    def due_at(self, rows: pa.Table, side: int) -> Any:
        """When each row of a side has waited long enough."""
        return column(rows, TIME) + self._wait_us[side] + 1

    def closes(self, rows: pa.Table, step: Step) -> Mask:
        """Which rows of state have."""
        return column(rows, EVENT_DUE) <= step.watermark.end

    def _admit(self, task: Task, side: int, rows: pa.Table) -> tuple[pa.Table, pa.Table]:
        due = self.due_at(rows, side)
        return self.admit(task, side, rows, {EVENT_DUE: due, _MATCHED: np.zeros(rows.num_rows, bool)})

    def _partners(self, store: Store, rows: pa.Table, side: int) -> pa.Table:
        """The waiting rows that match any of `rows`. Intervals that overlap are cut, so that each is read once."""
        probe = rows.select([*self.keys, HASH, TIME])
        probe = probe.take(np.lexsort([column(probe, TIME), column(probe, HASH)]))
        sides, (low, high) = self.sought(probe, side)
        later = np.arange(1, probe.num_rows)
        later = later[same_keys(probe, later, probe, later - 1, self.keys)]
        low[later] = np.maximum(low[later], high[later - 1] + 1)
        return self.own(store.get(probe, sides, (low, high)), 1 - side)

    def _pair(self, new: Sequence[pa.Table], old: Sequence[pa.Table]) -> _Paired:
        searches = _searches(new, old)
        outputs, found = [], [self.spans(lefts, rights) for lefts, rights in searches]
        for (lefts, rights), spans in zip(searches, found, strict=True) if self.spec.gives_pairs else ():
            ours, theirs = expand(spans.starts, spans.ends)
            outputs.append(self.output(lefts.take(ours), rights.take(spans.order[theirs])))
        by_new, by_old = found
        matched = [by_new.starts < by_new.ends, _covered(by_new)[: new[RIGHT].num_rows] | _covered(by_old)]
        return outputs, matched, [np.ones(rows.num_rows, bool) for rows in old]

    def _sift(self, new: Sequence[pa.Table], old: Sequence[pa.Table]) -> _Paired:
        """Like `_pair`, where pairs must be tested. Only a join that gives pairs lists those that pass."""
        test, outputs, marks = self.spec.condition, [], []
        assert test is not None
        names = [saved(LEFT, name) for name in test.lefts], [saved(RIGHT, name) for name in test.rights]
        for lefts, rights in _searches(new, old):
            order, starts, ends = self.spans(lefts, rights)
            tested = lefts.select(names[LEFT]), rights.select(names[RIGHT])
            if self.spec.gives_pairs:
                ours, theirs = test.sift(*tested, starts, ends, order)
                marks += [np.bincount(at, minlength=len(rows)) > 0 for at, rows in ((ours, lefts), (theirs, rights))]
                outputs.append(self.output(lefts.take(ours), rights.take(theirs)))
            else:
                found = test.exists(*tested, starts, ends, order)
                order, starts, ends = self.spans(rights, lefts.filter(found), RIGHT)
                ends = np.where(is_matched(rights), starts, ends)  # Their marks are saved already.
                marks += [found, test.mirrored().exists(*tested[::-1], starts, ends, np.flatnonzero(found)[order])]
        new_lefts, all_rights, old_lefts, by_old = marks
        by_new, old_rights = np.split(all_rights, [new[RIGHT].num_rows])
        return outputs, [new_lefts, by_new | by_old], [old_lefts, old_rights]

    def _newest(self, due: pa.Table, found: pa.Table) -> pa.Table:
        """A row that falls due may have found its first partner in this very batch."""
        rows = pa.concat_tables([due, found])
        if not (due.num_rows and found.num_rows):
            return rows
        order, begins = group_rows(rows, self.keys, self.layout.subkeys)
        return rows.take(order[np.roll(begins, -1)])


def _searches(new: Sequence[pa.Table], old: Sequence[pa.Table]) -> list[tuple[pa.Table, pa.Table]]:
    """Left and right rows, among which each pair that has a new row is found once."""
    return [(new[LEFT], pa.concat_tables([new[RIGHT], old[RIGHT]])), (old[LEFT], new[RIGHT])]


def is_matched(rows: pa.Table) -> Mask:
    """Which rows of state have found a partner."""
    return rows[_MATCHED].to_numpy().astype(bool, copy=False)


def _marked(rows: pa.Table, matched: Mask | bool) -> pa.Table:
    values = pa.array(np.broadcast_to(matched, rows.num_rows))
    return rows.set_column(rows.column_names.index(_MATCHED), _MATCHED, values)


def _covered(spans: Spans) -> Mask:
    """Which of the searched rows lie in some span, without listing the pairs."""
    size = len(spans.order)
    depth = np.cumsum(np.bincount(spans.starts, minlength=size + 1) - np.bincount(spans.ends, minlength=size + 1))
    covered = np.empty(size, bool)
    covered[spans.order] = depth[:size] > 0
    return covered
