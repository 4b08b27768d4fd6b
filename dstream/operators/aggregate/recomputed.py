"""An aggregate of an updating stream that keeps the current rows of each group, as far as its calls read them.

A small group is computed again from those rows. A large one has a summary beside them, if `Totals` can keep one, and
is then read only when it loses a minimum or a maximum. A summary only spares that reading, so any may be missing.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json
from dstream.core.columns import DELETED, PAIR, visible
from dstream.core.errors import blame
from dstream.core.hashing import HASH, Indices, with_hash
from dstream.core.matching import Mask, column, group_rows
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.expr.database import SqlError, describe, query, quote
from dstream.expr.pipeline import ROWS, then
from dstream.expr.syntax import Expression
from dstream.graph.contracts import Operator, RequiredColumns, Step
from dstream.operators.aggregate.columns import DIGEST, GROUP, HIGH, LOW
from dstream.operators.aggregate.rows import assign, key_numbers
from dstream.operators.aggregate.totals import MEMBERS, SUMMARY, Totals
from dstream.operators.changelog import pair_up, updating_schema, with_snapshot
from dstream.operators.grouping import Key, default_step_name
from dstream.operators.multiset import (
    COUNT,
    OTHER_FORM,
    absent,
    identified,
    is_retraction,
    netted,
    row_digest_sql,
    without_retractions,
)
from dstream.operators.top_n import identity_sql
from dstream.state.layout import Layout
from dstream.state.store import Store

_LARGE = 64
"""A group gets a summary at twice so many rows, and loses it below so many."""


class RecomputedAggregate(Operator):
    """A row is known by the digest of its key if the input is paired, and else by that of its values."""

    needs_backfill = snapshots_all = True
    owes_output = False

    def __init__(
        self, schema: pa.Schema, keys: Sequence[Key], items: Sequence[Expression], label: str, form: str | None
    ) -> None:
        self._keys, self._label, self._form = [key.column for key in keys], label, form
        self.default_name, self.num_partitions = default_step_name("regroup", keys), None if keys else 1
        names, self._is_paired = visible(schema).names, PAIR in schema.names
        read = pa.schema(map(schema.field, sorted(set().union(*(item.mentions(names) for item in items)))))
        self._reads = frozenset(read.names).union(*(key.expression.mentions(names) for key in keys))
        self.totals = Totals.of(read.append(pa.field(COUNT, pa.int64())), items)
        optional = [pa.field(COUNT, pa.int64()), *(self.totals.fields if self.totals else ())]
        fields = [*((key.column, key.field.type) for key in keys), *read, (HIGH, pa.int64()), (LOW, pa.int64())]
        self._rows = [*pa.schema(fields).names, COUNT, HASH]
        self.layout = Layout(
            pa.schema([*fields, *optional]), (*self._keys,), (HIGH, LOW), optional=frozenset(f.name for f in optional)
        )
        identity = f"{identity_sql(schema)} AS {DIGEST}" if self._is_paired else row_digest_sql(read)
        kept = [*(key.sql for key in keys), *map(quote, read.names), DELETED, identity]
        self._kept = f"SELECT {', '.join(kept)} FROM {ROWS}"
        listed = [*(f"{key.column} AS {quote(key.field.name)}" for key in keys), *(item.sql for item in items)]
        self._sql = f"SELECT {', '.join([*listed, *self._keys])} FROM {ROWS} GROUP BY ({', '.join(self._keys)})"
        shown = list(describe(self._sql, **{ROWS: self.layout.schema}))[: len(listed)]
        self.schema = updating_schema(pa.schema(shown), [key.field.type for key in keys])
        self._output = pa.schema(list(self.schema)[:-2])

    @property
    def rereads(self) -> str:
        """When it reads a large group again, for `explain()`."""
        if self.totals is None:
            return "; rereads each group that changes"
        return "; rereads a group that loses its min or max" if self.totals.leaders else ""

    def signature(self) -> Json:
        return self._form if self._is_paired else [self._form, self._rows]

    def incompatibility(self, saved: Json) -> str | None:
        return OTHER_FORM if saved != self.signature() else None

    def needs(self, required: RequiredColumns, side: int) -> RequiredColumns:
        return self._reads

    def view(self) -> Json:
        rows = f"SELECT state.* FROM state, range(coalesce({COUNT}, 1)) WHERE {HIGH} > {SUMMARY} AND {HIGH} < {MEMBERS}"
        return {"sql": f"WITH {ROWS} AS ({rows}) {self._sql}"}

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> pa.Table:
        rows = with_hash(identified(materialize(then(data, task, self._label, self._kept))), self._keys)
        rows = self.layout.conform(assign(rows, {COUNT: 1})).select([*self._rows, DELETED])
        return without_retractions(rows) if step.fresh else rows

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        gone, added = self._replaced(step, store, inputs[0])
        if not (gone.num_rows or added.num_rows):
            first = self._results(added) if step.fresh else self._output.empty_table()  # A total has a row even now.
            return pair_up(first[:0], first), None
        changes = pa.concat_tables([assign(gone, {COUNT: -column(gone, COUNT)}), added])
        [groups] = key_numbers(self._keys, changes)
        heads = changes.select([*self._keys, HASH]).take(np.unique(groups, return_index=True)[1])
        heads = assign(heads, {HIGH: SUMMARY, LOW: 0})
        had, saved = store.get_each(heads) if self.totals else (np.zeros(0, np.int64), self.layout.empty)
        had, saved = (had[valid := self.totals.are_in(saved)], saved.filter(valid)) if self.totals else (had, saved)
        summaries, stands, members = self._summaries(saved, had, changes, groups, store)
        is_read, has_summary = np.ones(heads.num_rows, bool), np.zeros(heads.num_rows, bool)
        is_read[had[stands]], has_summary[had] = False, True
        found = store.get(heads.filter(is_read))
        old = self._kept_rows(found)
        rows = pa.concat_tables([old.filter(absent(gone, old, self._keys)), added.filter(is_read[groups[len(gone) :]])])
        own, was, now = key_numbers(self._keys, heads, old, rows)
        was, now = np.argsort(own)[was], np.argsort(own)[now]
        sizes = np.bincount(now, column(rows, COUNT), heads.num_rows)
        large = np.flatnonzero(sizes >= 2 * _LARGE if self.totals else [])
        made, _, founders = self._summaries(self.layout.conform(heads.take(large)), large, rows, now, None)
        before = [self._of_summaries(saved)]
        before += [self._results(old.filter(~has_summary[was]))] if not (step.fresh or has_summary.all()) else []
        after = [self._of_summaries(kept := pa.concat_tables([summaries.filter(stands), made]))]
        after += [self._results(rows.filter(~np.isin(now, large)))] if is_read.sum() > len(large) else []
        put = [added, kept, *(own.filter(column(own, COUNT) > 0) for own in (*members, *founders))]
        delete = [gone, found.filter(~_is_row(found)), *members]
        return pair_up(pa.concat_tables(before), pa.concat_tables(after)), self.layout.changes(put, delete)

    def snapshot(self, task: Task, step: Step, output: Any, store: Store) -> Any:
        state = store.scan()
        summaries = state.filter(self.totals.are_in(state)) if self.totals else state[:0]
        rows = self._kept_rows(state)
        summed, groups = key_numbers(self._keys, summaries, rows)
        others = [self._results(rows.filter(~np.isin(groups, summed)))] if self._keys or not len(summed) else []
        return with_snapshot(output, pa.concat_tables([self._of_summaries(summaries), *others]))

    def _replaced(self, step: Step, store: Store, given: pa.Table) -> tuple[pa.Table, pa.Table]:
        """The saved rows that a batch changes or removes, and the rows that it leaves in their place or adds."""
        if not self._is_paired:
            net = netted(step, store, given)
            return self._kept_rows(net.saved), assign(net.rows, {COUNT: net.after}).filter(net.after > 0)
        order, begins = group_rows(given, self._keys, (HIGH, LOW))
        _, saved = store.get_each(given.take(order[begins]))
        return self._kept_rows(saved), given.filter(~is_retraction(given)).select(self._rows)

    def _kept_rows(self, state: pa.Table) -> pa.Table:
        rows = state.filter(_is_row(state)).select(self._rows)
        return assign(rows, {COUNT: pc.fill_null(rows[COUNT], 1)})

    def _summaries(
        self, saved: pa.Table, of: Indices, rows: pa.Table, groups: Indices, store: Store | None
    ) -> tuple[pa.Table, Mask, list[pa.Table]]:
        """The summaries `of` some rising groups after their `rows`, which of them stand, and the members of those."""
        if not (self.totals and len(of)):
            return self.layout.empty, np.zeros(0, bool), []
        wanted = np.isin(groups, of)
        rows = assign(rows.filter(wanted), {GROUP: np.searchsorted(of, groups[wanted])})
        try:
            fields, sizes, is_lost, members = self.totals.advanced(saved, rows, store)
        except SqlError as error:
            blame(self._label, error)
        summaries = assign(saved, dict(zip(fields.column_names, fields.columns, strict=True)))
        stands, identity = ~is_lost & (sizes >= _LARGE), [*self._keys, HIGH, LOW, HASH, COUNT]
        return (
            self.layout.conform(summaries),
            stands,
            [own.filter(stands[column(own, GROUP)]).select(identity) for own in members],
        )

    def _of_summaries(self, summaries: pa.Table) -> pa.Table:
        if not (self.totals and summaries.num_rows):
            return self._output.empty_table()
        columns = [summaries[name] for name in (*self._keys, *self.totals.results, *self._keys)]
        return pa.table(columns, schema=self._output)

    def _results(self, rows: pa.Table) -> pa.Table:
        """Rows are put in one order, so that a result is retracted with the very rounding that it was given with."""
        order = np.lexsort([column(rows, LOW), column(rows, HIGH)])
        try:
            found = query(self._sql, **{ROWS: rows.take(np.repeat(order, column(rows, COUNT)[order]))})
        except SqlError as error:
            blame(self._label, error)
        return found.cast(self._output)


def _is_row(state: pa.Table) -> Mask:
    return (column(state, HIGH) > SUMMARY) & (column(state, HIGH) < MEMBERS)
