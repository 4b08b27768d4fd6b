"""`OVER` in event-time order, over an appending stream. Each row is appended once no later input can change it.

A row is pending until the watermark passes it. DuckDB then sees it after the rows that its key has kept, which are
those that a later frame may read, and those that are held for their successors. All other rows are dropped, and live
on only in their key's summary: how many they were, and the partial results of the running aggregates.

Kept rows need not be neighbours, as the first row of a key shows. No frame that has a bound reaches such a gap, and a
summary is merged only into frames that have none, so every row counts once.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json
from dstream.core.columns import EARLIEST, LATEST, TIME
from dstream.core.hashing import HASH, Indices, with_hash
from dstream.core.matching import Mask, column, group_rows
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.expr.database import quote_all
from dstream.expr.syntax import Expression, Tree
from dstream.expr.trees import filled
from dstream.graph.batch import Batch
from dstream.graph.contracts import Step, Watermark
from dstream.graph.stateful import Stateful, manifest_of
from dstream.operators.aggregate.columns import SLOT
from dstream.operators.aggregate.rows import assign, key_numbers
from dstream.operators.grouping import Key
from dstream.operators.join.stream_base import BATCH, PLACE
from dstream.operators.lateness import without_late
from dstream.operators.over.calls import RANKS, OverOperator, function_name, numbered_call, order_sql, window_sql
from dstream.operators.over.pending import PENDING_ROWS, bundled, pending_field, split
from dstream.operators.over.totals import RunningTotals
from dstream.state.layout import BATCH_DUE, EVENT_DUE, Layout
from dstream.state.store import Store

_NEW, _PENDING, _SUMMARY, _HELD, _EMITTED = range(-1, 4)
"""Slots, of which the first is never saved."""

_HELD_SINCE = BATCH_DUE
"""The event time of a row that waits for successors. As a due column, it lets the driver see the earliest."""

_DROPPED_ROWS, _DROPPED_RANKS = "_ds_dropped_rows", "_ds_dropped_ranks"


@dataclass(frozen=True)
class Reach:
    """Which rows a call reads beside a row and its peers.

    `first`, `last` and `next` are numbers of rows: at the start of the partition, before those that the other bounds
    cover, and after the row. They count only rows in which `present` is not null, if that is given.
    """

    rows_before: int = 0
    us_before: int = 0
    us_after: int = 0
    first: int = 0
    last: int = 0
    next: int = 0
    present: Tree | None = None
    is_running: bool = False
    """Whether it aggregates the partition from its start."""


class OrderedOver(OverOperator):
    """All calls have one order, which begins with event time. `reaches` has that of each call."""

    def __init__(
        self,
        schema: pa.Schema,
        keys: Sequence[Key],
        calls: Sequence[Expression],
        reaches: Sequence[Reach],
        limit: int | None,
        label: str,
    ) -> None:
        super().__init__("ordered-over" if limit is None else "first-row", schema, keys, calls, limit, label)
        self._reaches = dict(zip(self.calls, reaches, strict=True))
        running = {name: self.calls[name] for name, reach in self._reaches.items() if reach.is_running}
        self._totals = RunningTotals(self.columns, running, label)
        self._keeps_all = len(self._totals.specs) < len(running)
        self._ranks = [name for name, call in self.calls.items() if function_name(call) in RANKS]
        self._dense = next((name for name in self._ranks if "dense" in function_name(self.calls[name])), None)
        self._summarises = bool(self._ranks or self._totals.specs) and not self._keeps_all
        self._us_before, self._us_after = (max(getattr(r, way) for r in reaches) for way in ("us_before", "us_after"))
        self._rows_before, self.holds_rows = max(r.rows_before for r in reaches), any(r.next for r in reaches)
        self._orders = [order_sql(order) for order in calls[0].tree["orders"]]
        values: dict[str, Tree] = {}
        for at, (name, reach) in enumerate(self._reaches.items()):
            call = numbered_call(self.calls[name], is_sorted=True)
            values |= self._totals.partials(name, call) if name in self._totals.specs else {name: call}
            values |= {_present(at): filled("x IS NOT NULL", x=reach.present)} if reach.present else {}
        self._sql, self._leaders = window_sql(values), None if limit in (None, 1) else self.leaders_sql()
        self._pending = pending_field(self.columns)
        numbers = [TIME, SLOT, BATCH, PLACE, EVENT_DUE, *[_HELD_SINCE] * self.holds_rows]
        numbers += [_DROPPED_ROWS, _DROPPED_RANKS] * self._summarises
        fields = [*self.columns, *((name, pa.int64()) for name in numbers), self._pending, *self._totals.fields]
        self.layout = Layout(pa.schema(fields), self.keys, (SLOT, BATCH, PLACE))
        self.schema = pa.schema([*self.columns, *self.results, (TIME, pa.int64())])

    @property
    def keeps(self) -> str:
        """What its state holds, for `explain()`."""
        if self._keeps_all:
            return "every row, and rereads each partition that a batch touches, without bound"
        counts = self._rows_before or any(reach.first or reach.last or reach.next for reach in self._reaches.values())
        kept = ["a summary"] * self._summarises + ["the frame"] * bool(counts or self._us_before or self._us_after)
        each = f", and {' and '.join(kept)} of each key" if kept else ""
        lasts = self.keys and (counts or self._summarises)
        return f"rows until the watermark passes them{each}{', without bound' if lasts else ''}"

    def view(self) -> Json:
        names = quote_all(self.columns.names)
        kept = f"SELECT {names}, {TIME} FROM state WHERE {SLOT} > {_SUMMARY}"
        pending = f"SELECT unnest({PENDING_ROWS}, max_depth := 2) FROM state"
        return {"sql": f"SELECT {names} FROM ({kept} UNION ALL {pending}) ORDER BY {TIME}"}

    def clocks(self, step: Step, time_us: int) -> Mapping[str, int]:
        return {EVENT_DUE: step.watermark.end, _HELD_SINCE: LATEST if step.watermark.end == LATEST else EARLIEST}

    def hold_back(self, watermark: int) -> int:
        return watermark - self._us_after

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> pa.Table:
        rows = without_late(task, step, materialize(data)).select([*self.columns.names, TIME])
        rows = with_hash(self.run(self._leaders, rows) if self._leaders and rows.num_rows else rows, self.keys)
        if self.limit != 1:
            return rows
        [groups], times = key_numbers(self.keys, rows), column(rows, TIME)  # A first row is found without a sort.
        earliest = np.full(rows.num_rows, LATEST)
        np.minimum.at(earliest, groups, times)
        return rows.filter(times == earliest[groups])

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        [given], now = inputs, step.watermark.end
        if self.limit is not None:
            given = given.filter(~self._has_leaders(store, given, self.limit))
        due, settles = store.due(EVENT_DUE, now), column(given, TIME) < now
        is_bundle = column(due, SLOT) == _PENDING
        opened = due.filter(is_bundle)
        waited, left = split(opened, self.keys, now)
        pending = pa.concat_tables([left, bundled(given.filter(~settles), self.keys, self._pending)])
        pending = _numbered(task, pending, _PENDING)
        new = self._stored(_numbered(task, pa.concat_tables([waited, given.filter(settles).cast(waited.schema)]), _NEW))
        touched = [given.filter(settles), due, *([store.due(_HELD_SINCE, now)] if now == LATEST else [])]
        keys = pa.concat_tables([rows.select([*self.keys, HASH]) for rows in touched])
        if not keys.num_rows:
            return self.schema.empty_table(), self.layout.changes(put=[pending])
        keys = keys.take(np.unique(key_numbers(self.keys, keys)[0], return_index=True)[1])
        saved = store.get(keys, (np.full(keys.num_rows, _SUMMARY), np.full(keys.num_rows, _EMITTED)))
        is_summary = column(saved, SLOT) == _SUMMARY
        rows = pa.concat_tables([self._stored(saved.filter(~is_summary)), new])
        output, put, delete = self._settle(rows, saved.filter(is_summary), now)
        put += [pending, self._earliest_held(store, keys)]
        return output, self.layout.changes(put=put, delete=[delete, opened])

    def _settle(self, rows: pa.Table, summaries: pa.Table, now: int) -> tuple[pa.Table, list[pa.Table], pa.Table]:
        """The output, and the rows to put and to delete, for all that some keys have before the watermark."""
        order, begins = self._in_order(rows)
        rows, parts = rows.take(order), _Partitions(begins)
        own, summarised = key_numbers(self.keys, rows.take(parts.starts), summaries)
        owners = np.full(parts.count, -1)
        owners[summarised] = np.arange(len(summarised))
        owners = owners[own]
        found = self.evaluate(self._sql, rows, parts.groups)
        counted = [
            (reach, column(found, _present(at)).astype(bool) if reach.present else np.ones(rows.num_rows, bool))
            for at, reach in enumerate(self._reaches.values())
        ]
        times, slots = column(rows, TIME), column(rows, SLOT)
        held = times >= now - self._us_after
        for reach, present in counted:
            if reach.next:
                held |= parts.later(present) < reach.next
        held &= (slots != _EMITTED) & (now != LATEST)
        emits = ~held & (slots != _EMITTED)
        output = self._output(rows.filter(emits), found.filter(emits), summaries, owners[parts.groups[emits]])
        kept = self._kept(parts, times, held, counted, now)
        new_slots, dues = np.where(held, _HELD, _EMITTED), times + 1 + np.where(held, self._us_after, self._us_before)
        dues[dues <= now] = LATEST
        # A held row may have been taken from among those that are due, and so is always written again.
        changed = kept & (held | (new_slots != slots) | (dues != pc.fill_null(rows[EVENT_DUE], LATEST).to_numpy()))
        marks = {
            SLOT: new_slots,
            EVENT_DUE: pa.array(dues, mask=dues == LATEST),
            _HELD_SINCE: pa.array(times, mask=~held),
        }
        put = [assign(rows, marks).filter(changed)]
        if self._summarises and not kept.all():
            put.append(self._summaries(rows, found, parts, kept, summaries, owners))
        identities = rows.select([*self.keys, *self.layout.subkeys, HASH])
        return output, put, identities.filter((slots != _NEW) & ~(kept & (new_slots == slots)))

    def _in_order(self, rows: pa.Table) -> tuple[Indices, Mask]:
        """The order by key and then as the calls have it, and which places in it begin a key.

        Of equal rows, one that was emitted stays before one that was held.
        """
        [groups] = key_numbers(self.keys, rows)
        order, begins = group_rows(pa.table({HASH: groups.view(np.uint64), TIME: rows[TIME]}), (), [TIME])
        if len(tied := np.flatnonzero(~(begins & np.append(begins[1:], True)))):
            ties, places = np.cumsum(begins, dtype=np.int64)[tied], order[tied]
            places = places[np.lexsort([column(rows, SLOT)[places] != _EMITTED, ties])]
            order[tied] = places[self.sort(rows.take(places), ties, self._orders)]
        return order, np.diff(groups[order], prepend=-1) > 0

    def _output(self, rows: pa.Table, found: pa.Table, summaries: pa.Table, owners: Indices) -> pa.Table:
        if not rows.num_rows:
            return self.schema.empty_table()
        values = []
        for name, call in self.calls.items():
            if name in self._totals.specs:
                values.append(self._totals.merged(name, found, summaries, owners))
            elif name in self._ranks and self._summarises:
                dropped = _DROPPED_RANKS if "dense" in function_name(call) else _DROPPED_ROWS
                values.append(column(found, name) + _saved_counts(summaries, dropped, owners))
            else:
                values.append(found[name])
        columns = [*rows.select(self.columns.names).columns, *values, rows[TIME]]
        output = pa.table(columns, names=self.schema.names).cast(self.schema)
        return output if self.limit is None else output.filter(column(output, self._ranks[0]) <= self.limit)

    def _kept(
        self, parts: "_Partitions", times: Indices, held: Mask, counted: Sequence[tuple[Reach, Mask]], now: int
    ) -> Mask:
        """The rows that are held, and those that a held row or a later one may read."""
        if self._keeps_all:
            return np.ones(len(times), bool)
        horizons = np.full(parts.count, now)
        np.minimum.at(horizons, parts.groups[held], times[held])
        near = (times >= horizons[parts.groups] - self._us_before) | (parts.later(~held) < self._rows_before)
        kept = near.copy()
        for reach, present in counted:
            if reach.first:
                kept |= present & (parts.earlier(present) < reach.first)
            if reach.last:
                kept |= present & (parts.later(present & ~near) < reach.last)
        return kept

    def _summaries(
        self, rows: pa.Table, found: pa.Table, parts: "_Partitions", kept: Mask, summaries: pa.Table, owners: Indices
    ) -> pa.Table:
        """The new summary of each key that drops a row."""
        counts = np.bincount(parts.groups[~kept], minlength=parts.count)
        groups = np.flatnonzero(counts)
        own, gone = owners[groups], np.zeros(parts.count, np.int64)
        if self._dense:  # A dense rank is dropped with the last of its peers.
            ranks, left = column(found, self._dense), parts.groups[kept]
            differs = (np.diff(ranks[kept], prepend=0) != 0) | (np.diff(left, prepend=-1) != 0)
            gone = ranks[parts.ends - 1] - np.bincount(left[differs], minlength=parts.count)
        columns = {
            _DROPPED_ROWS: counts[groups] + _saved_counts(summaries, _DROPPED_ROWS, own),
            _DROPPED_RANKS: gone[groups] + _saved_counts(summaries, _DROPPED_RANKS, own),
            **self._totals.summarise(
                summaries.take(own[own >= 0]), groups[own >= 0], rows.filter(~kept), parts.groups[~kept]
            ),
        }
        keys = rows.select([*self.keys, HASH]).take(parts.starts[groups])
        return assign(keys, {SLOT: _SUMMARY, BATCH: 0, PLACE: 0, **columns})

    def _has_leaders(self, store: Store, rows: pa.Table, limit: int) -> Mask:
        """Which rows have a key whose ranks within the limit have all been given."""
        places, summaries = store.get_each(assign(rows, {SLOT: _SUMMARY, BATCH: 0, PLACE: 0}))
        has = np.zeros(rows.num_rows, bool)
        has[places] = column(summaries, _DROPPED_RANKS if self._dense else _DROPPED_ROWS) >= limit
        return has

    def _earliest_held(self, store: Store, touched: pa.Table) -> pa.Table:
        """Pass over the times of rows that have been released. Returns the held rows that must be written again."""
        span_us = 0
        while (first := store.next_due(_HELD_SINCE)) is not None:
            rows = store.due(_HELD_SINCE, first + span_us)
            own, theirs = key_numbers(self.keys, rows, touched)
            if (others := rows.filter(~np.isin(own, theirs))).num_rows:
                return others
            span_us = 16 * span_us + 1_000_000
        return self.layout.empty

    def _stored(self, rows: pa.Table) -> pa.Table:
        """With the columns that a kept row has."""
        rows = rows if EVENT_DUE in rows.column_names else assign(rows, {EVENT_DUE: LATEST})
        return rows.select([*self.columns.names, TIME, *self.layout.subkeys, EVENT_DUE, HASH])


class HoldingNode(Stateful):
    """For rows that wait for successors, however long those take. The output's watermark waits at the earliest."""

    def watermark(self, batch: Batch) -> Watermark:
        manifest, given = manifest_of(batch.values.get(self)), self._step(batch).watermark
        waiting = (manifest.next_due(clock) for clock in (EVENT_DUE, _HELD_SINCE))
        mark = min([given.start, *(due - 1 for due in waiting if due is not None)])
        mark = max(self.operator.hold_back(mark), EARLIEST)
        return Watermark(mark, LATEST if given.end == LATEST else mark)


class _Partitions:
    """Sorted rows, given which of them begin a partition. `groups` has the number of each row's."""

    def __init__(self, begins: Mask) -> None:
        self.groups, self.starts = np.cumsum(begins) - 1, np.flatnonzero(begins)
        self.ends, self.count = np.append(self.starts[1:], len(begins)), len(self.starts)

    def earlier(self, among: Mask) -> Indices:
        """For each row, how many earlier ones of its partition are `among` the chosen."""
        before: Indices = np.cumsum(among) - among
        return before - before[self.starts][self.groups]

    def later(self, among: Mask) -> Indices:
        """The same for later ones."""
        so_far: Indices = np.cumsum(among)
        return so_far[self.ends - 1][self.groups] - so_far


def _numbered(task: Task, rows: pa.Table, slot: int) -> pa.Table:
    return assign(rows, {SLOT: slot, BATCH: task.batch.number, PLACE: np.arange(rows.num_rows)})


def _saved_counts(summaries: pa.Table, name: str, owners: Indices) -> Indices:
    """A column of the summaries at these places, and zero for the place -1."""
    return np.append(column(summaries, name), 0)[owners]


def _present(at: int) -> str:
    return f"_ds_present{at}"
