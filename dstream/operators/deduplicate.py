"""`dropDuplicates`. Rows are judged in order of arrival, each against the rows kept before it.

That rule does not mention batches, so the answer is the same however the input is cut, and no row has to wait.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dstream.checkpoint.records import Json
from dstream.core.columns import PREFIX, TIME
from dstream.core.hashing import HASH, Indices, hashable, with_hash
from dstream.core.matching import Mask, bisect, column, expand, group_rows, match
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.expr.database import quote
from dstream.expr.pipeline import ROWS, then
from dstream.expr.schemas import sql_type
from dstream.graph.contracts import Operator, RequiredColumns, Step
from dstream.operators.grouping import text_sql
from dstream.operators.lateness import without_late
from dstream.state.layout import EVENT_DUE, Layout
from dstream.state.store import Store


class _ByKey(Operator):
    """A column that cannot be hashed, such as a list, is stood in for by a digest, named after it and its type."""

    def __init__(self, columns: pa.Schema) -> None:
        self.default_name, self._columns = f"distinct-{'-'.join(columns.names)}", frozenset(columns.names)
        self._texts = {
            f"{PREFIX}{field.name} {sql_type(field.type).lower()}": text_sql(quote(field.name), field.type)
            for field in columns
            if not hashable(field.type)
        }
        plain = [field for field in columns if hashable(field.type)]
        self._keys = pa.schema([*plain, *((name, pa.binary()) for name in self._texts)])

    def _keyed(self, task: Task, data: Any) -> pa.Table:
        if self._texts:
            digests = ", ".join(f"unhex(sha256({sql})) AS {quote(name)}" for name, sql in self._texts.items())
            data = then(data, task, "dropDuplicates", f"SELECT *, {digests} FROM {ROWS}")
        return with_hash(materialize(data), self._keys.names)

    def _unkeyed(self, rows: pa.Table) -> pa.Table:
        return rows.drop_columns([HASH, *self._texts])


class Distinct(_ByKey):
    """Keeps the first row of each key. Its state is the keys."""

    def __init__(self, columns: pa.Schema) -> None:
        super().__init__(columns)
        self.layout = Layout(self._keys, tuple(self._keys.names))

    def needs(self, required: RequiredColumns, side: int) -> RequiredColumns:
        return None if required is None else required | self._columns

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> pa.Table:
        return self._keyed(task, data)

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        [rows] = inputs
        firsts, keys = self._unseen(rows, store)
        return self._unkeyed(rows.take(np.sort(firsts))), self.layout.changes(put=[keys])

    def _unseen(self, rows: pa.Table, store: Store) -> tuple[Indices, pa.Table]:
        """The first row of each key that the state lacks, and those keys."""
        keys = self.layout.keys
        order, begins = group_rows(rows, keys)
        firsts = order[begins]
        probe = rows.select([*keys, HASH]).take(firsts)
        new = np.ones(len(firsts), bool)
        new[match(store.get(probe), probe, keys)[0]] = False
        return firsts[new], probe.filter(new)


class DistinctUntil(Distinct):
    """Forgets a key once the watermark is `ttl_us` past the time of the row that was kept."""

    owes_output = False

    def __init__(self, columns: pa.Schema, ttl_us: int) -> None:
        super().__init__(columns)
        self.layout, self._ttl_us = Layout(self._keys.append(pa.field(EVENT_DUE, pa.int64())), self.layout.keys), ttl_us

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        [rows], now = inputs, step.watermark.end
        firsts, keys = self._unseen(rows, store)
        due = column(rows, TIME)[firsts] + self._ttl_us
        live = keys.append_column(EVENT_DUE, pa.array(due)).filter(due > now)
        return self._unkeyed(rows.take(np.sort(firsts))), self.layout.changes([live], [store.due(EVENT_DUE, now)])


class DistinctWithin(_ByKey):
    """Keeps a row unless a kept one with its key is at most `within_us` from it. Its state is their keys and times."""

    owes_output = False

    def __init__(self, columns: pa.Schema, within_us: int) -> None:
        super().__init__(columns)
        keys, self._within_us = self._keys, within_us
        self.layout = Layout(
            pa.schema([*keys, (TIME, pa.int64()), (EVENT_DUE, pa.int64())]), tuple(keys.names), (TIME,)
        )

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> pa.Table:
        return self._keyed(task, without_late(task, step, materialize(data)))

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        [rows], identity = inputs, [*self.layout.keys, TIME, HASH]
        kept = rows.take(self._kept(rows.select(identity), store)) if rows.num_rows else rows
        # What is due is judged again, since `within` may have grown since it was written.
        due = store.due(EVENT_DUE, step.watermark.end).select(identity)
        held = pa.concat_tables([due, kept.select(identity)])
        held = held.append_column(EVENT_DUE, pc.add(held[TIME], self._within_us + 1))
        live = held.filter(pc.greater(held[EVENT_DUE], step.watermark.end))
        return self._unkeyed(kept), self.layout.changes(put=[live], delete=[due])

    def view(self) -> Json:
        shown = "time" if "time" not in map(str.lower, self.layout.keys) else "_time"
        return {"sql": f'SELECT *, make_timestamp({TIME}) AS "{shown}" FROM state'}

    def _kept(self, rows: pa.Table, store: Store) -> Indices:
        keys, within = self.layout.keys, self._within_us
        order, owners, times = _by_key_and_time(rows, keys)
        starts, ends = _chains(owners, times, within)
        saved = store.get(rows.take(order[starts]), (times[starts] - within, times[ends - 1] + within))
        if saved.num_rows:
            order, owners, times = _by_key_and_time(pa.concat_tables([rows, saved.select(rows.column_names)]), keys)
            free = ~_near(order >= rows.num_rows, owners, times, within)
            order, owners, times = order[free], owners[free], times[free]
        return np.sort(_first_come(order, owners, times, within))


def _by_key_and_time(rows: pa.Table, keys: Sequence[str]) -> tuple[Indices, Indices, NDArray[np.int64]]:
    """The order of the rows, and in that order a number for each one's key, and its time."""
    order, begins = group_rows(rows, keys)
    owners, times = np.cumsum(begins, dtype=np.int64), column(rows, TIME)[order]
    by_time = np.lexsort([times, owners])
    return order[by_time], owners, times[by_time]


def _chains(owners: Indices, times: NDArray[np.int64], within: int) -> tuple[Indices, Indices]:
    """The stretches in which each row is near the one before. No row bears on those of another stretch."""
    breaks = np.flatnonzero((np.diff(owners) != 0) | (np.diff(times) > within)) + 1
    return np.append(0, breaks), np.append(breaks, len(times))


def _near(marked: Mask, owners: Indices, times: NDArray[np.int64], within: int) -> Mask:
    """Which rows are near a marked one, of which there is at least one."""
    places, passed = np.flatnonzero(marked), np.cumsum(marked)
    before, after = places[np.maximum(passed - 1, 0)], places[np.minimum(passed, len(places) - 1)]
    return np.any([(owners[at] == owners) & (np.abs(times[at] - times) <= within) for at in (before, after)], axis=0)


def _first_come(arrivals: Indices, owners: Indices, times: NDArray[np.int64], within: int) -> Indices:
    """The arrivals that are kept. Each round keeps the first of every chain, and drops the rows near it."""
    kept = [arrivals[:0]]
    while count := len(arrivals):
        starts, ends = _chains(owners, times, within)
        firsts = np.minimum.reduceat(arrivals, starts)
        free = ~_near(arrivals == np.repeat(firsts, ends - starts), owners, times, within)
        kept.append(firsts)
        arrivals, owners, times = arrivals[free], owners[free], times[free]
        if 8 * len(arrivals) > 7 * count:  # Only long chains are left, and more rounds would take quadratic time.
            kept.append(_one_by_one(arrivals, owners, times, within))
            break
    return np.concatenate(kept)


def _one_by_one(arrivals: Indices, owners: Indices, times: NDArray[np.int64], within: int) -> Indices:
    """The same, in a step for each row that is kept. Along a chain, each choice depends on the one before."""
    starts, ends = _chains(owners, times, within)
    chains, _ = expand(starts, ends)
    lows, highs = (bisect(times, starts[chains], ends[chains], times + reach) for reach in (-within, within + 1))
    in_turn = np.argsort(arrivals)
    turns, settled, kept = np.argsort(in_turn), bytearray(len(arrivals)), []
    marks, turn = np.frombuffer(settled, np.uint8), 0
    while (turn := settled.find(0, turn)) >= 0:
        kept.append(at := in_turn[turn])
        marks[turns[lows[at] : highs[at]]] = 1
    return arrivals[kept]
