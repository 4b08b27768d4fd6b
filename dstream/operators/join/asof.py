"""The join that gives each left row the latest right row at or before its time.

A left row is answered once the right side's watermark has passed it, and a right row behind that watermark is late,
so no answer is ever overtaken. A right row is kept until every left row that it could serve would be late. With no
limit to its age, that is when the watermark passes a later right row of its key.
Of right rows with one key and time only one is kept, chosen by its values, so the order of arrival never shows.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.core.columns import TIME
from dstream.core.hashing import Indices
from dstream.core.matching import Mask, column, group_rows
from dstream.core.task import Task
from dstream.expr.database import query, quote
from dstream.graph.contracts import Step
from dstream.operators.aggregate.rows import assign, key_numbers
from dstream.operators.join.spec import LEFT, RIGHT, JoinSpec
from dstream.operators.join.stream_base import BATCH, PLACE, StreamJoin, count_unmatched, saved
from dstream.state.layout import BATCH_DUE, EVENT_DUE
from dstream.state.store import Store

# The sides fall due by different watermarks, so each takes one of the store's two due columns.
_ANSWER_AT, _DROP_AT = EVENT_DUE, BATCH_DUE

_ANY_AGE_US = 2**59


class AsofJoin(StreamJoin):
    """Every left row gives one output row, with its own event time. A right row must be at least `lag_us` older.

    `more` are further columns of the right rows' state.
    """

    def __init__(self, spec: JoinSpec, within_us: int | None, lag_us: int = 0, more: Sequence[pa.Field] = ()) -> None:
        self._marks = marks = [*(pa.field(due, pa.int64()) for due in (_ANSWER_AT, _DROP_AT)), *more]
        super().__init__("asof", spec, -(_ANY_AGE_US if within_us is None else within_us), -lag_us, marks)
        self._lasting, self._wait_us = within_us is None, lag_us if within_us is None else within_us

    def closed_before(self, step: Step, side: int) -> int:
        return (step.watermark if side == LEFT else step.inputs[RIGHT]).start

    def clocks(self, step: Step, time_us: int) -> Mapping[str, int]:
        return {_ANSWER_AT: step.inputs[RIGHT].end, _DROP_AT: step.watermark.end}

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        now = self.clocks(step, 0)
        (lefts, keyless), rights = self._admit_lefts(task, inputs[LEFT]), self._admit_rights(task, inputs, store)
        waited, ready = (
            self.own(store.due(_ANSWER_AT, now[_ANSWER_AT]), LEFT),
            column(lefts, _ANSWER_AT) <= now[_ANSWER_AT],
        )
        asking = pa.concat_tables([waited, lefts.filter(ready)])
        known = pa.concat_tables([self.own(self._candidates(store, asking), RIGHT), rights])
        order, starts, ends = self.spans(asking, known)
        found = starts < ends
        found[found] = self._matches(asking, known, order[ends[found] - 1], np.flatnonzero(found))
        count_unmatched(task, step, int(np.count_nonzero(~found)) + keyless.num_rows)
        answers = known.take(pa.array(order).take(pa.array(ends - 1, mask=~found)))
        output = pa.concat_tables([self.output(asking, answers), self.output(keyless, None)])
        if self._lasting:
            latest, overtaken = self._overtake(store, rights, now[_DROP_AT])
            puts = [lefts.filter(~ready), rights.filter(column(rights, _DROP_AT) > now[_DROP_AT]), latest]
            return output, self.layout.changes(puts, [waited, overtaken])
        puts = [lefts.filter(~ready), rights.filter(column(rights, _DROP_AT) > now[_DROP_AT])]
        return output, self.layout.changes(puts, [waited, store.due(_DROP_AT, now[_DROP_AT])])

    def _candidates(self, store: Store, asking: pa.Table) -> pa.Table:
        """A right row that has been dropped is too old for any of these left rows, as `get_last` requires."""
        return store.get_last(asking, *self.sought(asking, LEFT))

    def _matches(self, asking: pa.Table, known: pa.Table, places: Indices, asked: Indices) -> Mask:
        """Which of the left rows `asked` match their latest right rows, at `places`."""
        return np.ones(len(asked), bool)

    def _overtake(self, store: Store, rights: pa.Table, now: int) -> tuple[pa.Table, pa.Table]:
        """Of the right rows that the watermark has passed: each key's latest, which is due no more, and the others."""
        due = self.own(store.due(_DROP_AT, now), RIGHT)
        passed = pa.concat_tables([due, rights.filter(column(rights, _DROP_AT) <= now)])
        [numbers] = key_numbers(self.keys, passed)
        order = np.lexsort([column(passed, TIME), numbers])
        latest = passed.take(order[np.diff(numbers[order], append=-1) != 0])
        times, sides = column(latest, TIME), np.full(latest.num_rows, RIGHT)
        overtaken = store.get(latest, (sides, sides), (times - _ANY_AGE_US, times - 1))
        return assign(latest, {_DROP_AT: pa.nulls(latest.num_rows, pa.int64())}), overtaken

    def _admit_lefts(self, task: Task, rows: pa.Table) -> tuple[pa.Table, pa.Table]:
        marks = {field.name: pa.nulls(rows.num_rows, field.type) for field in self._marks}
        return self.admit(task, LEFT, rows, marks | {_ANSWER_AT: column(rows, TIME) + 1})

    def _with_saved(self, task: Task, rows: pa.Table, store: Store) -> pa.Table:
        """New right rows as rows of state, after the saved ones that have their keys and times."""
        marks = {_ANSWER_AT: pa.nulls(rows.num_rows, pa.int64()), _DROP_AT: column(rows, TIME) + self._wait_us + 1}
        rows, _ = self.admit(
            task, RIGHT, rows, marks | dict.fromkeys((BATCH, PLACE), np.zeros(rows.num_rows, np.int64))
        )
        return pa.concat_tables([self.own(store.get_exact(rows), RIGHT), rows])

    def _admit_rights(self, task: Task, inputs: Sequence[pa.Table], store: Store) -> pa.Table:
        """For each key and time among the right rows, the one to keep: the greatest, column by column, new or saved."""
        rows = self._with_saved(task, inputs[RIGHT], store)
        order, begins = group_rows(rows, self.keys, [TIME])
        if begins.all():
            return rows
        alone = begins & np.roll(begins, -1)
        names = [saved(RIGHT, name) for name in self.spec.sides[RIGHT].names]
        tied = rows.select(names).take(order[~alone])
        tied = tied.append_column("tie", [np.cumsum(begins)[~alone]]).append_column("place", [order[~alone]])
        greatest = ", ".join(f"{quote(name)} DESC NULLS LAST" for name in names)
        winners = query(f"SELECT DISTINCT ON (tie) place FROM t ORDER BY tie, {greatest}", t=tied)
        return rows.take(np.concatenate([order[alone], column(winners, "place")]))
