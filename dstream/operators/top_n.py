"""`top`: the best rows of each group, as an updating stream whose key is the group and the rank.

A group's best rows are its front, and a batch ranks only those and its own. Where rows can fall or go, the others
are kept too, behind the front, and each of them ranks after all of it. They are read only to refill a front that has
run short. A front holds about the square root of its group's size, which balances the two costs.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.core.columns import DELETED, PAIR, TIME, visible
from dstream.core.errors import blame
from dstream.core.hashing import HASH, Indices, with_hash
from dstream.core.matching import Mask, column
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.expr.database import SqlError, query, quote, quote_all
from dstream.expr.pipeline import ROWS, then
from dstream.graph.contracts import Operator, Step
from dstream.operators.aggregate.columns import DIGEST, GROUP, HIGH, LOW, ROW, SLOT
from dstream.operators.aggregate.rows import assign, key_numbers, places
from dstream.operators.changelog import key_columns, pair_up, updating_schema, with_snapshot
from dstream.operators.grouping import Key, default_step_name, digest_sql
from dstream.operators.multiset import absent, identified
from dstream.state.layout import EVENT_DUE, Layout
from dstream.state.store import Store

_FRONT, _BEHIND, _COUNTER = 0, 1, -1
"""Slots. A group has a counter only while it has rows behind its front."""

_COUNT = "_ds_behind"
_OF_FORM = ", of the form "


class TopN(Operator):
    """`order` is an ORDER BY list. With `expires`, each group is a window, forgotten once the watermark passes it.

    `form` stands for the steps that made saved rows which cannot be made again. After an edit of those steps, old rows
    would be ranked against new ones.
    """

    owes_output = False

    def __init__(
        self,
        schema: pa.Schema,
        n: int,
        order: str,
        per: Sequence[Key],
        rank: str,
        label: str,
        *,
        expires: bool,
        form: str | None,
    ) -> None:
        self._columns, self._n, self._order, self._per = visible(schema), n, order, list(per)
        self._rank, self._label, self._expires, self._falls = rank, label, expires, PAIR in schema.names
        self.needs_backfill, self.snapshots_all = self._falls, not expires
        self._keys, self._form = [key.column for key in per], form
        self._ranking = f"{order}, {quote_all(self._columns.names)}"  # So that no tie depends on arrival.
        self.default_name, self.num_partitions = default_step_name("top", per), None if per else 1
        numbers = [(name, pa.int64()) for name in (SLOT, HIGH, LOW, _COUNT, EVENT_DUE)]
        fields = [*self._columns, *((key.column, key.field.type) for key in per), *numbers]
        self.layout = Layout(pa.schema(fields), tuple(self._keys), (SLOT, HIGH, LOW))
        shown = self._columns.append(pa.field(rank, pa.int64()))
        self.schema = updating_schema(shown, [*(key.field.type for key in per), pa.int64()])
        listed = [quote_all(self._columns.names), *(key.sql for key in per)]
        listed += [f"{TIME} + 1 AS {EVENT_DUE}"] if expires else []
        if self._falls:
            self._sql = f"SELECT {', '.join(listed)}, {DELETED}, {identity_sql(schema)} AS {DIGEST} FROM {ROWS}"
        elif per:
            best = f"row_number() OVER (PARTITION BY {', '.join(self._keys)} ORDER BY {self._ranking}) <= {n}"
            self._sql = f"SELECT * FROM (SELECT {', '.join(listed)} FROM {ROWS}) QUALIFY {best}"
        else:
            self._sql = f"SELECT {', '.join(listed)} FROM {ROWS} ORDER BY {self._ranking} LIMIT {n}"

    def signature(self) -> Json:
        per = f" per ({', '.join(key.expression.text for key in self._per)})" if self._per else ""
        per += ", until it closes," if self._expires else ""
        rows = f"{'updating' if self._falls else 'appended'} rows of ({', '.join(self._columns.names)})"
        return f"the top {self._n}{per} by {self._order} among {rows}{_OF_FORM + self._form if self._form else ''}"

    def incompatibility(self, saved: Json) -> str | None:
        now, before = (text.partition(_OF_FORM)[0] for text in (self.signature(), saved))
        if now != before:
            return f"now keeps {now}, but its saved state has {before}"
        return None if saved == self.signature() else "has saved rows that were worked out or filtered in another way"

    def view(self) -> Json:
        groups = f"PARTITION BY {', '.join(self._keys)} " if self._keys else ""
        rank = quote(self._rank)
        ranked = f"SELECT *, row_number() OVER ({groups}ORDER BY {self._ranking}) AS {rank} FROM state"
        order = ", ".join([*self._keys, rank])
        return {"sql": f"{ranked} WHERE {SLOT} = {_FRONT} QUALIFY {rank} <= {self._n} ORDER BY {order}"}

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> pa.Table:
        if isinstance(data, pa.Table) and not data.num_rows:
            return self.layout.stored.empty_table()
        rows = materialize(then(data, task, self._label, self._sql))
        if self._falls:
            rows = identified(rows)
        return self.layout.conform(with_hash(assign(rows, {SLOT: _FRONT}), self._keys))

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        due, given = store.due(EVENT_DUE, step.watermark.end), inputs[0].drop_columns([DELETED])
        if not given.num_rows:
            return self.schema.empty_table(), self.layout.changes(delete=[due])
        [numbers] = key_numbers(self._keys, given)
        groups = given.take(np.unique(numbers, return_index=True)[1])
        front = self._slot(store, groups, _FRONT)
        if self._falls:
            new = given.filter(~column(inputs[0], DELETED).astype(bool))
            output, put, delete = self._revise(store, groups, front, given, new)
        else:
            rows = pa.concat_tables([front, assign(given, {HIGH: task.batch.number, LOW: np.arange(given.num_rows)})])
            rows, order, begins = self._ranked(rows)
            was_front, is_best = order < front.num_rows, places(begins) < self._n
            output = pair_up(self._leaders(rows, begins, was_front), self._leaders(rows, begins, is_best))
            put, delete = [rows.filter(is_best & ~was_front)], [rows.filter(was_front & ~is_best)]
        if self._expires:
            put = [rows.filter(column(rows, EVENT_DUE) > step.watermark.end) for rows in put]
        return output, self.layout.changes(put=put, delete=[*delete, due])

    def snapshot(self, task: Task, step: Step, output: Any, store: Store) -> Any:
        state = store.scan()
        front, _, begins = self._ranked(state.filter(column(state, SLOT) == _FRONT))
        return with_snapshot(output, self._leaders(front, begins, np.ones(front.num_rows, bool)))

    def _revise(
        self, store: Store, groups: pa.Table, front: pa.Table, given: pa.Table, new: pa.Table
    ) -> tuple[pa.Table, list[pa.Table], list[pa.Table]]:
        """The output, and the rows to put and to delete, when `new` rows replace all that are `given`."""
        counters, replaced = self._slot(store, groups, _COUNTER), store.get_exact(assign(given, {SLOT: _BEHIND}))
        rows, order, begins = self._ranked(pa.concat_tables([front, new]))
        was_front = order < front.num_rows
        is_live = ~was_front | absent(given, rows, self._keys)
        own, group, counted, taken = key_numbers(self._keys, groups, rows, counters, replaced)
        behind = -np.bincount(taken, minlength=len(own))
        behind[counted] += column(counters, _COUNT)
        # A new row that ranks after the old front may rank after rows behind it too.
        last_of_front = np.full(len(own), -1)
        np.maximum.at(last_of_front, group[was_front], np.flatnonzero(was_front))
        is_sure = is_live & ((np.arange(len(order)) <= last_of_front[group]) | (behind[group] == 0))
        sizes = behind + np.bincount(group[is_live], minlength=len(own))
        capacities = 2 * self._n + np.sqrt(sizes).astype(np.int64)
        is_short = (np.bincount(group[is_sure], minlength=len(own)) < self._n) & (behind > 0)
        before, delete = self._leaders(rows, begins, was_front), [replaced, counters, rows.filter(~is_live)]
        is_saved = was_front
        if is_short.any():
            rest = self._slot(store, groups.filter(is_short[own]), _BEHIND)
            rest = rest.filter(absent(replaced, rest, self._keys))
            rows, order, begins = self._ranked(pa.concat_tables([rows, rest]))
            group = key_numbers(self._keys, groups, rows)[1]
            extended = (np.append(flags, np.ones(rest.num_rows, bool))[order] for flags in (is_live, is_sure, is_saved))
            is_live, is_sure, is_saved = extended
            is_sure |= is_live & is_short[group]
            behind[is_short] = 0
        is_front = is_sure & (_places_among(begins, is_sure) < capacities[group])
        behind += np.bincount(group[is_live & ~is_front], minlength=len(own))
        slots = np.where(is_front, _FRONT, _BEHIND)
        moves = is_live & is_saved & (slots != column(rows, SLOT))
        counts = {SLOT: _COUNTER, HIGH: 0, LOW: 0, _COUNT: behind[own]}
        put = [
            assign(rows, {SLOT: slots}).filter(moves | ~is_saved),
            assign(groups.select([*self._keys, HASH, EVENT_DUE]), counts).filter(behind[own] > 0),
        ]
        return pair_up(before, self._leaders(rows, begins, is_front)), put, [*delete, rows.filter(moves)]

    def _slot(self, store: Store, groups: pa.Table, slot: int) -> pa.Table:
        slots = np.full(groups.num_rows, slot)
        return store.get(groups, (slots, slots))

    def _ranked(self, rows: pa.Table) -> tuple[pa.Table, Indices, Mask]:
        """The rows by group and then best first, where each came from, and which of them begin a group."""
        [groups] = key_numbers(self._keys, rows)
        sql = f"SELECT {ROW} FROM {ROWS} ORDER BY {GROUP}, {self._ranking}, {ROW}"
        try:
            order = column(query(sql, **{ROWS: assign(rows, {GROUP: groups, ROW: np.arange(len(groups))})}), ROW)
        except SqlError as error:
            blame(self._label, error)
        return rows.take(order), order, np.diff(groups[order], prepend=-1) > 0

    def _leaders(self, ranked: pa.Table, begins: Mask, among: Mask) -> pa.Table:
        """The output rows for the first few in each group of those `among` the ranked rows."""
        ranks = _places_among(begins, among) + 1
        chosen = among & (ranks <= self._n)
        rows, rank = ranked.filter(chosen), pa.array(ranks[chosen])
        columns = [*rows.select(self._columns.names).columns, rank, *rows.select(self._keys).columns, rank]
        return pa.table(columns, names=self.schema.names[: len(columns)])


def identity_sql(schema: pa.Schema) -> str:
    """SQL for the `DIGEST` of the key of an updating stream's row."""
    return digest_sql("", [(f"{ROWS}.{name}", schema.field(name).type) for name in key_columns(schema)])


def _places_among(begins: Mask, among: Mask) -> Indices:
    """For each position, how many earlier ones in its stretch are `among` the chosen."""
    earlier: Indices = np.cumsum(among) - among
    return earlier - np.maximum.accumulate(np.where(begins, earlier, 0))
