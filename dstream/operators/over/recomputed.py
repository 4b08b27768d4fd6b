"""Any `OVER`, as an updating stream: DuckDB runs over each partition that a batch touches, and what differs is emitted.

Each row is saved with the results that it was emitted with, so its retraction has exactly those, whatever the rounding.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.core.columns import DELETED
from dstream.core.hashing import HASH, Indices, hashable, with_hash
from dstream.core.matching import Mask, column, same_keys
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.expr.database import query
from dstream.expr.syntax import Expression
from dstream.graph.contracts import Step
from dstream.operators.aggregate.rows import assign, key_numbers
from dstream.operators.grouping import Key
from dstream.operators.join.stream_base import BATCH, PLACE
from dstream.operators.multiset import OTHER_FORM, backfill, is_retraction, unknown_retraction, without_retractions
from dstream.operators.over.calls import OverOperator, numbered_call, spelling_sql, window_sql
from dstream.state.layout import Layout
from dstream.state.store import Store


class RecomputedOver(OverOperator):
    """Its input appends, or is unpaired, as its output is. `form` is as for `TopN`."""

    snapshots_all = True
    owes_output = False

    def __init__(
        self,
        schema: pa.Schema,
        keys: Sequence[Key],
        calls: Sequence[Expression],
        limit: int | None,
        label: str,
        form: str | None,
    ) -> None:
        super().__init__("recomputed-over", schema, keys, calls, limit, label)
        self.needs_backfill, self._form = DELETED in schema.names, form
        self._shown = pa.schema([*self.columns, *self.results])
        self.schema = self._shown.append(pa.field(DELETED, pa.bool_()))
        self.layout = Layout(
            pa.schema([*self._shown, (BATCH, pa.int64()), (PLACE, pa.int64())]), self.keys, (BATCH, PLACE)
        )
        self._sql = window_sql({name: numbered_call(call, is_sorted=False) for name, call in self.calls.items()})
        self._leaders = None if limit is None else self.leaders_sql()

    @property
    def keeps(self) -> str:
        """What its state holds, for `explain()`."""
        if self.limit is not None:
            return f"the rows of each partition that rank up to {self.limit:,}, without bound"
        return "every current row, and rereads each partition that a batch touches, without bound"

    def signature(self) -> Json:
        return [super().signature(), self._form]

    def incompatibility(self, saved: Json) -> str | None:
        if saved[0] != (now := super().signature()):
            return f"now computes {now}, but its saved state is for {saved[0]}"
        return None if saved[1] == self._form else OTHER_FORM

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> pa.Table:
        rows = materialize(data)
        if not self.needs_backfill:
            rows = self.run(self._leaders, rows) if self._leaders and rows.num_rows else rows
            rows = assign(rows, {DELETED: np.zeros(rows.num_rows, bool)})
        elif step.fresh:
            rows = without_retractions(rows)
        return with_hash(rows.select([*self.columns.names, DELETED]), self.keys)

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        [given] = inputs
        if not given.num_rows:
            return self.schema.empty_table(), None
        old = store.get(given.take(np.unique(key_numbers(self.keys, given)[0], return_index=True)[1]))
        retracts = np.append(np.zeros(old.num_rows, bool), is_retraction(given))
        given = assign(given, {BATCH: task.batch.number, PLACE: np.arange(given.num_rows)})
        names = [*self.columns.names, BATCH, PLACE, HASH]
        rows = pa.concat_tables([old.select(names), given.select(names)])
        [groups] = key_numbers(self.keys, rows)
        order = self.sort(rows, groups)
        order = order[_standing(step, rows.select(self.columns.names), order, retracts)]
        rows = rows.take(order)
        found = self.evaluate(self._sql, rows, groups[order])
        rows = assign(rows, dict(zip(found.column_names, found.columns, strict=True)))
        stands = np.ones(len(order), bool) if self.limit is None else column(found, found.column_names[0]) <= self.limit
        was_saved = np.flatnonzero(order < old.num_rows)
        same = was_saved[_equal(found, was_saved, old, order[was_saved])]
        is_new, is_retracted, is_gone = stands.copy(), np.ones(old.num_rows, bool), np.ones(old.num_rows, bool)
        is_new[same] = is_retracted[order[same]] = is_gone[order[was_saved[stands[was_saved]]]] = False
        new = rows.filter(is_new)
        return self._changes(old.filter(is_retracted), new), self.layout.changes(
            put=[new], delete=[old.filter(is_gone)]
        )

    def snapshot(self, task: Task, step: Step, output: Any, store: Store) -> Any:
        return backfill(task, output, store.scan().select(self._shown.names))

    def _changes(self, retracted: pa.Table, inserted: pa.Table) -> pa.Table:
        both = pa.concat_tables([rows.select(self._shown.names) for rows in (retracted, inserted)])
        return assign(both, {DELETED: np.arange(both.num_rows) < retracted.num_rows})


def _standing(step: Step, rows: pa.Table, order: Indices, retracts: Mask) -> Mask:
    """Which places of `order`, in which equal rows are neighbours, hold a row that no retraction cancels.

    Of equal rows the last are cancelled, so a row that is retracted and inserted again stays as it was saved.
    """
    if not retracts.any():
        return np.ones(len(order), bool)
    begins = np.append(True, ~_equal(rows, order[1:], rows, order[:-1]))
    runs, inserts = np.cumsum(begins) - 1, ~retracts[order]
    before: Indices = np.cumsum(inserts) - inserts
    weights = np.bincount(runs, np.where(inserts, 1, -1))
    if (weights < 0).any():
        raise unknown_retraction(step)
    standing: Mask = inserts & (before - before[begins][runs] < weights[runs])
    return standing


def _equal(left: pa.Table, left_rows: Indices, right: pa.Table, right_rows: Indices) -> Mask:
    """Whether each pair of rows agrees in the columns of `left`."""
    same = same_keys(left, left_rows, right, right_rows, [field.name for field in left.schema if hashable(field.type)])
    for field in left.schema if len(left_rows) else ():
        ours, theirs = ([name] * (not hashable(field.type)) + spelling_sql(name, field.type) for name in "ab")
        if tests := [f"({a}) IS NOT DISTINCT FROM ({b})" for a, b in zip(ours, theirs, strict=True)]:
            pairs = pa.table({"a": left[field.name].take(left_rows), "b": right[field.name].take(right_rows)})
            same &= query(f"SELECT {' AND '.join(tests)} FROM t", t=pairs)[0].to_numpy()
    return same
