"""The regular join: of any kind, with no bound in time, between streams that append or update. Its result updates.

Each side is kept as a multiset under the join key. A batch pairs the rows whose counts change with all of their
partners, and a pair's weight is how much the product of the two counts has changed. So nothing is emitted that
stood neither before the batch nor after it. Outer, semi and anti joins also keep how many partners each row has.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.core.columns import DELETED
from dstream.core.hashing import HASH, Indices, with_hash
from dstream.core.matching import column, expand, group_rows
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.expr.schemas import format_schema
from dstream.graph.contracts import Operator, RequiredColumns, Step
from dstream.operators.aggregate.columns import HIGH, LOW
from dstream.operators.aggregate.rows import assign, key_numbers
from dstream.operators.join.spec import LEFT, RIGHT, JoinSpec
from dstream.operators.join.stream_base import SIDE, SIDES, of_side, saved, side_by_side
from dstream.operators.multiset import (
    COUNT,
    OTHER_FORM,
    absent,
    backfill,
    digested,
    netted,
    weighted,
    without_retractions,
)
from dstream.state.layout import Layout
from dstream.state.store import Store

_PAIRS_AT_ONCE = 1 << 20
_MATCHES = "_ds_matches"
"""How many distinct rows of the other side a row is paired with."""


class JoinInput(NamedTuple):
    """Whether a side retracts rows. If it does, `form` is as for `TopN`."""

    updates: bool
    form: str | None


class _Rows(NamedTuple):
    """Rows of one side, with their counts before and after a batch, and their saved `_MATCHES`.

    The first of them are those that have `changed`.
    """

    rows: pa.Table
    before: Indices
    after: Indices
    matches: Indices
    changed: int


class RegularJoin(Operator):
    """An appended row is never retracted, so its batch and place tell it apart, and spare it a digest.

    The right rows of a semi or an anti join always have one, so that those which are alike are kept once.
    """

    needs_backfill = snapshots_all = replaces_inputs = True
    owes_output = False

    def __init__(self, spec: JoinSpec, inputs: Sequence[JoinInput]) -> None:
        self.spec, self._inputs, self.default_name = spec, inputs, f"regular-join-{'-'.join(spec.on[LEFT])}"[:90]
        self.schema = pa.schema([*spec.schema, (DELETED, pa.bool_())])
        self._keys = tuple(spec.key_schema.names)
        self._has_digest = [inputs[LEFT].updates, inputs[RIGHT].updates or not spec.gives_pairs]
        self._counts_matches = [spec.how != "inner" and spec.how != "right", spec.keeps_unmatched(RIGHT)]
        read = {*spec.reads, *spec.on[RIGHT]}
        self._columns = [spec.sides[LEFT], pa.schema(field for field in spec.sides[RIGHT] if field.name in read)]
        own = [[field.with_name(saved(side, field.name)) for field in self._columns[side]] for side in (LEFT, RIGHT)]
        identity = [*spec.key_schema, *(pa.field(name, pa.int64()) for name in (SIDE, HIGH, LOW))]
        counts = [pa.field(name, pa.int64()) for name in (COUNT, *[_MATCHES] * any(self._counts_matches))]
        fields = [*identity, *counts, *own[LEFT], *own[RIGHT]]
        self.layout = Layout(pa.schema(fields), self._keys, (SIDE, HIGH, LOW), widens=True)
        self._own = [pa.schema([*identity, (HASH, pa.uint64()), *fields]) for fields in own]

    def signature(self) -> Json:
        spec, sides = self.spec, zip(self._inputs, self._columns, strict=True)
        return {
            "on": spec.label.partition(" if ")[0] if spec.how == "inner" else spec.label,
            "keys": [format_schema(spec.key_schema), sorted(spec.null_safe)],
            "sides": [
                {**given._asdict(), "columns": {field.name: str(field.type) for field in columns}}
                for given, columns in sides
            ],
        }

    def incompatibility(self, saved: Json) -> str | None:
        now = self.signature()
        if (now["on"], now["keys"]) != (saved["on"], saved["keys"]):
            return f"is now {now['on']} on ({now['keys'][0]}), but its saved rows are those of {saved['on']}"
        for name, ours, theirs in zip(SIDES, now["sides"], saved["sides"], strict=True):
            if (ours["updates"], ours["form"]) != (theirs["updates"], theirs["form"]):
                return OTHER_FORM
            if ours["form"] and ours["columns"] != theirs["columns"]:
                return OTHER_FORM
            for missing in () if ours["updates"] else ours["columns"].keys() - theirs["columns"].keys():
                return f"now keeps {missing} of its {name} side, which its saved rows lack"
        return None

    def view(self) -> Json:
        side = f"CASE {SIDE} WHEN {LEFT} THEN 'left' ELSE 'right' END"
        return {"sql": f"SELECT {side} AS side, state.* FROM state, range({COUNT}) ORDER BY 1"}

    def needs(self, required: RequiredColumns, side: int) -> RequiredColumns:
        return frozenset(self._columns[side].names)

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> pa.Table:
        columns, own = self._columns[side], self._own[side]
        if isinstance(data, pa.Table) and not data.num_rows:
            return own.append(pa.field(DELETED, pa.bool_())).empty_table()
        if self._has_digest[side]:
            rows = digested(task, self.spec.label, data, columns)
        else:
            rows = assign(materialize(data), {HIGH: task.batch.number, LOW: 0})
        if step.fresh or side in step.replaced:
            rows = without_retractions(rows)
        keys = with_hash(self.spec.keys(rows, side), self._keys)
        parts = [*keys.columns[:-1], np.full(rows.num_rows, side), rows[HIGH], rows[LOW], keys[HASH]]
        rows = pa.table([*parts, *rows.select(columns.names).columns], schema=own).append_column(DELETED, rows[DELETED])
        can_match = self.spec.can_match(rows)
        return rows if self.spec.keeps_unmatched(side) or can_match.all() else rows.filter(can_match)

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        if not (step.replaced or any(rows.num_rows for rows in inputs)):
            return self.schema.empty_table(), None
        changed = [self._changed(step, store, side, inputs[side]) for side in (LEFT, RIGHT)]
        sides = [self._with_partners(store, side, changed[side], changed[1 - side]) for side in (LEFT, RIGHT)]
        output, matches = self._join(*sides)
        put, delete = [], []
        for side, given in enumerate(sides):
            rows = assign(given.rows, {COUNT: given.after} | ({_MATCHES: matches[side]} if side in matches else {}))
            differs = (given.before != given.after) | (matches.get(side, given.matches) != given.matches)
            put.append(rows.filter(differs & (given.after > 0)))
            delete.append(rows.filter(given.after == 0))
        return output, self.layout.changes(put, delete)

    def snapshot(self, task: Task, step: Step, output: Any, store: Store) -> Any:
        state, sides = store.scan(), []
        for side in (LEFT, RIGHT):
            rows = of_side(state, side)
            none = np.zeros(rows.num_rows, np.int64)
            sides.append(_Rows(rows.select(self._own[side].names), none, column(rows, COUNT), none, rows.num_rows))
        return backfill(task, output, self._join(*sides)[0].drop_columns([DELETED]))

    def _changed(self, step: Step, store: Store, side: int, rows: pa.Table) -> _Rows:
        if side in step.replaced:
            old = of_side(store.scan(), side)
            rows = pa.concat_tables([rows, weighted(old.select(self._own[side].names), -column(old, COUNT))])
        count = rows.num_rows
        if self._has_digest[side] and count:
            rows, before, after, *_ = netted(step, store, rows)
        else:
            rows = assign(rows.drop_columns([DELETED]), {LOW: np.arange(count)})
            before, after = np.zeros(count, np.int64), np.ones(count, np.int64)
        return _Rows(rows, before, after, np.zeros(rows.num_rows, np.int64), rows.num_rows)

    def _with_partners(self, store: Store, side: int, changed: _Rows, others: _Rows) -> _Rows:
        """A side's changed rows, and then its other rows that share a key with changed rows of the other side."""
        seeks = self.spec.can_match(others.rows)
        if side == LEFT and not self.spec.gives_pairs:  # Another copy of a right row changes nothing.
            seeks &= (others.before > 0) != (others.after > 0)
        if not seeks.any():
            return changed
        keys = others.rows.select([*self._keys, HASH]).filter(seeks)
        order, begins = group_rows(keys, self._keys)
        sides = np.full(np.count_nonzero(begins), side)
        found = store.get(keys.take(order[begins]), (sides, sides))
        if self._has_digest[side] and changed.changed:
            identity = [*self._keys, HIGH, LOW, HASH]
            found = found.filter(absent(changed.rows.select(identity), found.select(identity), self._keys))
        counts = column(found, COUNT)
        matches = column(found, _MATCHES) if self._counts_matches[side] else np.zeros(len(counts), np.int64)
        numbers = (np.concatenate(pair) for pair in zip(changed[1:4], (counts, counts, matches), strict=True))
        before, after, matches = numbers
        rows = pa.concat_tables([changed.rows, found.select(self._own[side].names)])
        return _Rows(rows, before, after, matches, changed.changed)

    def _join(self, left: _Rows, right: _Rows) -> tuple[pa.Table, dict[int, Indices]]:
        """The output, and for each side that counts them, the matches of its rows after the batch."""
        sides, outputs, matches = (left, right), [], {}
        # For each side that counts matches: how many of a row's listed partners stood before, and stand now.
        listed = {at: np.zeros((2, len(sides[at].after)), np.int64) for at in (LEFT, RIGHT) if self._counts_matches[at]}
        for places in self._pairs(left, right):
            if self.spec.gives_pairs:
                ours, theirs = places
                weights = left.after[ours] * right.after[theirs] - left.before[ours] * right.before[theirs]
                lefts, rights = left.rows.take(ours[weights != 0]), right.rows.take(theirs[weights != 0])
                outputs.append(weighted(side_by_side(self.spec, lefts, rights), weights[weights != 0]))
            for side, totals in listed.items():
                for total, counts in zip(totals, (sides[1 - side].before, sides[1 - side].after), strict=True):
                    total += np.bincount(places[side][counts[places[1 - side]] > 0], minlength=len(total))
        for side, (was, now) in listed.items():
            given, is_semi = sides[side], self.spec.how == "semi"
            # A changed row was paired with all of its partners, and any other row only with those that have changed.
            before = np.append(was[: given.changed], given.matches[given.changed :])
            matches[side] = before + now - was
            weights = given.after * ((matches[side] > 0) == is_semi) - given.before * ((before > 0) == is_semi)
            alone = given.rows.filter(weights != 0)
            rows = side_by_side(self.spec, *((alone, None) if side == LEFT else (None, alone)))
            outputs.append(weighted(rows, weights[weights != 0]))
        return pa.concat_tables(outputs), matches

    def _pairs(self, left: _Rows, right: _Rows) -> Iterator[tuple[Indices, Indices]]:
        """The places of the left and the right rows that match, of which at least one has changed, in parts."""
        ours, theirs = key_numbers(self._keys, left.rows, right.rows)
        order = np.argsort(theirs, kind="stable")
        groups = np.bincount(theirs, minlength=ours.max(initial=0) + 1)
        changed = np.bincount(theirs[: right.changed], minlength=len(groups))
        starts = (np.cumsum(groups) - groups)[ours]
        counts = np.append(groups[ours[: left.changed]], changed[ours[left.changed :]]) * self.spec.can_match(left.rows)
        if (test := self.spec.condition) is None:
            lefts, at = expand(starts, starts + counts)
            yield lefts, order[at]
            return
        tested = left.rows.select([saved(LEFT, name) for name in test.lefts])
        rights = right.rows.select([saved(RIGHT, name) for name in test.rights]).combine_chunks()
        # Changed rows go apart, since DuckDB can join by sorting where all left rows have the same candidates.
        edges = [0, left.changed, len(starts)]
        if not self.spec.gives_pairs:  # The pairs are only counted, and may be far more than the rows.
            edges += (np.flatnonzero(np.diff(np.cumsum(counts) // _PAIRS_AT_ONCE)) + 1).tolist()
        for first, end in itertools.pairwise(sorted(edges)):
            some = starts[first:end]
            lefts, met = test.sift(tested[first:end], rights, some, some + counts[first:end], order)
            yield lefts + first, met
