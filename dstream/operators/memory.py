"""The state behind `toMemory()`. It is kept in the checkpoint, so a view is as whole after a restart as before."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json
from dstream.core.columns import DELETED, visible
from dstream.core.hashing import hashable, with_hash
from dstream.core.matching import column
from dstream.core.task import Task
from dstream.execution.formats import ROWS, materialize
from dstream.expr.database import query
from dstream.graph.contracts import Operator, Step
from dstream.graph.sink import ROWS_OUT
from dstream.operators.changelog import consolidate, key_columns
from dstream.operators.multiset import COUNT, Multiset, netted, weighted
from dstream.state.layout import Layout
from dstream.state.store import Store

_NUMBER, _COUNT = "_ds_number", "_ds_count"


class Memory(Operator):
    """What both kinds of view share."""

    default_name = "memory"
    format = ROWS
    disposable = True

    def signature(self) -> Json:
        return [name for name in visible(self.layout.schema).names if name not in self.layout.optional]

    def incompatibility(self, saved: Json) -> str | None:
        return None if saved == self.signature() else "has other columns now"

    def shown(self, state: pa.Table) -> pa.Table:
        """The view's rows, in order, from all of its state."""
        raise NotImplementedError


class NewestRows(Memory):
    """The rows of an appending stream, or the last `limit`, numbered in order of arrival.

    Row -1 holds their count, and row -2 how many of them have been dropped. A view without row -2 has never had another
    limit than the one in its signature.
    """

    num_partitions = 1

    def __init__(self, schema: pa.Schema, limit: int | None) -> None:
        columns = pa.schema([*visible(schema), (_NUMBER, pa.int64()), (_COUNT, pa.int64())])
        self.layout = Layout(columns, (), (_NUMBER,), widens=True)
        self._limit = self._saved_limit = limit

    def signature(self) -> Json:
        return [self._limit, *super().signature()]

    def resume(self, saved: Json) -> None:
        self._saved_limit = saved[0] if isinstance(saved[0], int) else None

    def incompatibility(self, saved: Json) -> str | None:
        return None if set(saved[1:]) <= set(self.layout.schema.names) else "has other columns now"

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        rows = materialize(inputs[0])
        if rows.num_rows:
            task.note(ROWS_OUT, step.name, rows.num_rows)
        elif self._limit == self._saved_limit:
            return [], None
        counters = pa.table({_NUMBER: [-2, -1]})
        saved = store.get_exact(counters)
        counts = dict(zip(saved[_NUMBER].to_pylist(), saved[_COUNT].to_pylist(), strict=True))
        before = counts.get(-1, 0)
        after, was_first = before + rows.num_rows, counts.get(-2, _surplus(before, self._saved_limit))
        first = max(was_first, _surplus(after, self._limit))
        kept = rows.append_column(_NUMBER, pa.array(np.arange(before, after))).slice(max(0, first - before))
        dropped = pa.table({_NUMBER: np.arange(was_first, min(before, first))})
        return [], self.layout.changes(put=[kept, counters.append_column(_COUNT, [[first, after]])], delete=[dropped])

    def shown(self, state: pa.Table) -> pa.Table:
        rows = state.filter(pc.greater_equal(state[_NUMBER], 0))
        return rows.slice(_surplus(rows.num_rows, self._limit))

    def view(self) -> Json:
        return {"sql": f"SELECT * EXCLUDE ({_NUMBER}, {_COUNT}) FROM state WHERE {_NUMBER} >= 0"}


class CurrentRows(Memory):
    """The current row for each key of an updating stream. Saved rows may lack the columns that only `sort` it."""

    needs_backfill = True

    def __init__(self, schema: pa.Schema, sort: frozenset[str]) -> None:
        keys = key_columns(schema)
        self.layout = Layout(pa.schema([*visible(schema), *map(schema.field, keys)]), tuple(keys), optional=sort)

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> pa.Table:
        return with_hash(consolidate(materialize(data), fresh=step.fresh), self.layout.keys)

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        [rows] = inputs
        task.note(ROWS_OUT, step.name, rows.num_rows)
        return [], self.layout.changes(put=[rows.filter(pc.invert(rows[DELETED]))], delete=[rows.filter(rows[DELETED])])

    def shown(self, state: pa.Table) -> pa.Table:
        keys = [(key, "ascending") for key in self.layout.keys if not pa.types.is_null(state[key].type)]
        return state.sort_by(keys) if keys else state


class CountedRows(Multiset, Memory):
    """The current rows of an updating stream that has no unique key."""

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        net = netted(step, store, inputs[0])
        task.note(ROWS_OUT, step.name, int(np.abs(net.after - net.before).sum()))
        return [], net.changes(self.layout)

    def shown(self, state: pa.Table) -> pa.Table:
        rows = weighted(state, column(state, COUNT))
        keys = [field.name for field in self.columns if hashable(field.type) and not pa.types.is_null(field.type)]
        return rows.sort_by([(key, "ascending") for key in keys]) if keys else rows


def in_order(rows: pa.Table, order: str) -> pa.Table:
    """A view's rows by an ORDER BY list. Ties stay as they were."""
    numbered = rows.select(visible(rows.schema).names).append_column(_NUMBER, pa.array(np.arange(rows.num_rows)))
    return rows.take(query(f"SELECT {_NUMBER} FROM t ORDER BY {order}, {_NUMBER}", t=numbered)[0])


def _surplus(count: int, limit: int | None) -> int:
    return 0 if limit is None else max(0, count - limit)
