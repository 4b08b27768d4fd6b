"""The state behind `toMemory()`. It is kept in the checkpoint, so a view is as whole after a restart as before."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json
from dstream.core.columns import DELETED, visible
from dstream.core.hashing import with_hash
from dstream.core.task import Task
from dstream.dataset.formats import ROWS, settle
from dstream.graph.contracts import Operator, Step
from dstream.graph.sink import ROWS_OUT
from dstream.operators.updates import consolidate, key_columns
from dstream.state.layout import Layout
from dstream.state.store import Store

_NUMBER, _COUNT = "_ds_number", "_ds_count"


class Memory(Operator):
    """What both kinds of view share."""

    base = "memory"
    format = ROWS
    disposable = True

    def signature(self) -> Json:
        return visible(self.layout.schema).names

    def misfit(self, saved: Json) -> str | None:
        return None if saved == self.signature() else "has other columns now"

    def shown(self, state: pa.Table) -> pa.Table:
        """The view's rows, in order, from all of its state."""
        raise NotImplementedError


class NewestRows(Memory):
    """The last `limit` rows of an appending stream, numbered in order of arrival. Row -1 holds their count."""

    width = 1

    def __init__(self, schema: pa.Schema, limit: int) -> None:
        self.layout = Layout(pa.schema([*visible(schema), (_NUMBER, pa.int64()), (_COUNT, pa.int64())]), (), (_NUMBER,))
        self._limit = limit

    def signature(self) -> Json:
        return [self._limit, *super().signature()]

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        rows = settle(inputs[0])
        if not rows.num_rows:
            return [], None
        task.note(ROWS_OUT, step.name, rows.num_rows)
        counter = pa.table({_NUMBER: [-1]})
        before = sum(store.get_exact(counter)[_COUNT].to_pylist())
        after = before + rows.num_rows
        kept = rows.append_column(_NUMBER, pa.array(np.arange(before, after))).slice(
            max(0, rows.num_rows - self._limit)
        )
        dropped = pa.table({_NUMBER: np.arange(max(0, before - self._limit), min(before, after - self._limit))})
        return [], self.layout.changes(put=[kept, counter.append_column(_COUNT, [[after]])], delete=[dropped])

    def shown(self, state: pa.Table) -> pa.Table:
        return state.filter(pc.greater_equal(state[_NUMBER], 0))

    def view(self) -> Json:
        return {"sql": f"SELECT * EXCLUDE ({_NUMBER}, {_COUNT}) FROM state WHERE {_NUMBER} >= 0"}


class CurrentRows(Memory):
    """The current row for each key of an updating stream."""

    mirrors = True

    def __init__(self, schema: pa.Schema) -> None:
        keys = key_columns(schema)
        self.layout = Layout(pa.schema([*visible(schema), *map(schema.field, keys)]), tuple(keys))

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> pa.Table:
        return with_hash(consolidate(settle(data), fresh=step.fresh), self.layout.keys)

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        [rows] = inputs
        task.note(ROWS_OUT, step.name, rows.num_rows)
        return [], self.layout.changes(put=[rows.filter(pc.invert(rows[DELETED]))], delete=[rows.filter(rows[DELETED])])

    def shown(self, state: pa.Table) -> pa.Table:
        keys = [(key, "ascending") for key in self.layout.keys if not pa.types.is_null(state[key].type)]
        return state.sort_by(keys) if keys else state
