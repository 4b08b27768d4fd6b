"""A step over an updating stream whose function may give another result each time, as any Python function may.

It calls the function once for each distinct row that is inserted, and keeps the results until the last copy of that row
is retracted. So a retraction removes exactly what its row gave. Flink calls the problem a non-deterministic update.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json
from dstream.core.columns import DELETED, PAIR, TIME, hidden, visible
from dstream.core.hashing import HASH, Indices, with_hash
from dstream.core.matching import column
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.expr.schemas import format_schema
from dstream.graph.contracts import Operator, Step
from dstream.operators.aggregate.columns import HIGH, LOW
from dstream.operators.aggregate.rows import assign
from dstream.operators.changelog import key_columns, pair_up, with_snapshot
from dstream.operators.multiset import COUNT, OTHER_FORM, backfill, digested, netted, weighted, without_retractions
from dstream.state.layout import EVENT_DUE, Layout
from dstream.state.store import Store

ORIGIN = pa.field("_ds_origin", pa.int64())
"""The function gets rows with this last column, and gives each result that of the row which it came from."""

_RESULTS = "_ds_results"


class Memoize(Operator):
    """`fn` is a narrow step that gives rows of `columns`. If it `multiplies`, its rows lose their keys and event time.

    `form` is as for `TopN`. Such rows are forgotten once the watermark passes them, as their windows have closed.
    """

    default_name = "results"
    needs_backfill = True
    owes_output = False

    def __init__(
        self,
        schema: pa.Schema,
        fn: Callable[[Task, int, Any], Any],
        columns: pa.Schema,
        form: str | None,
        *,
        multiplies: bool,
    ) -> None:
        self._given, self._fn, self._columns, self._form = visible(schema), fn, columns, form
        self.snapshots_all, self._expires = form is None, form is not None and TIME in schema.names
        carried = [DELETED] if multiplies else hidden(schema)
        self.schema = pa.schema([*columns, *map(schema.field, carried)])
        self._carried = [name for name in carried if name not in (DELETED, PAIR)]
        self._keys, self._is_paired = key_columns(self.schema), PAIR in carried
        kept = [schema.field(name) for name in hidden(schema) if name in (TIME, *self._carried)]
        self._digested = pa.schema([*self._given, *(field for field in kept if field.name not in self._keys)])
        numbers = [(name, pa.int64()) for name in (HIGH, LOW, COUNT, *[EVENT_DUE] * self._expires)]
        fields = pa.schema([*kept, *numbers, (_RESULTS, pa.list_(pa.struct(columns)))])
        self.layout = Layout(fields, (*self._keys,), (HIGH, LOW)) if self._is_paired else Layout(fields, (HIGH, LOW))
        self.num_partitions = None if self.layout.keys else 1

    def signature(self) -> Json:
        return [format_schema(self._given), format_schema(self._columns), self._form]

    def incompatibility(self, saved: Json) -> str | None:
        return None if saved == self.signature() else OTHER_FORM

    def view(self) -> Json:
        return {"sql": f"SELECT result.* FROM (SELECT unnest({_RESULTS}) AS result FROM state, range({COUNT}))"}

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> pa.Table:
        rows = with_hash(digested(task, step.name, data, self._digested, *self._keys), self.layout.keys)
        return without_retractions(rows) if step.fresh else rows

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        due = store.due(EVENT_DUE, step.watermark.end) if self._expires else self.layout.empty
        if not inputs[0].num_rows:
            return self.schema.empty_table(), self.layout.changes(delete=[due])
        net, names = netted(step, store, inputs[0]), [*self.layout.schema.names, HASH]
        new = np.flatnonzero(net.before == 0)
        order, rows = np.concatenate([net.found, new]), net.rows.take(new)
        rows = assign(rows, {_RESULTS: self._results(task, rows), COUNT: 0})
        rows = assign(rows, {EVENT_DUE: pc.add(rows[TIME], 1)}) if self._expires else rows
        before, after = net.before[order], net.after[order]
        rows = assign(pa.concat_tables([net.saved.select(names), rows.select(names)]), {COUNT: after})
        stays = (after > 0) & (column(rows, EVENT_DUE) > step.watermark.end) if self._expires else after > 0
        changes = self.layout.changes(put=[rows.filter(stays)], delete=[rows.filter(~stays & (before > 0)), due])
        output, weights = self._spread(rows, after - before)
        if self._is_paired:
            return pair_up(output.filter(weights < 0), output.filter(weights > 0)).select(self.schema.names), changes
        return weighted(output, weights).select(self.schema.names), changes

    def snapshot(self, task: Task, step: Step, output: Any, store: Store) -> Any:
        state = store.scan()
        rows, counts = self._spread(state, column(state, COUNT))
        if self._is_paired:
            return with_snapshot(output, rows).select(self.schema.names)
        before = rows.take(np.repeat(np.arange(len(counts)), counts))
        return backfill(task, output.select([*rows.column_names, DELETED]), before).select(self.schema.names)

    def _results(self, task: Task, rows: pa.Table) -> pa.Array:
        """A list for each row."""
        kind, count = self.layout.schema.field(_RESULTS).type, rows.num_rows
        if not count:
            return pa.array([], kind)
        given = rows.select(self._given.names).append_column(ORIGIN, pa.array(np.arange(count)))
        results = materialize(self._fn(task, task.partition, given))
        origins = column(results, ORIGIN.name)
        results = results.select(self._columns.names).cast(self._columns).take(np.argsort(origins, kind="stable"))
        values = pa.StructArray.from_arrays([part.combine_chunks() for part in results.columns], fields=self._columns)
        offsets = np.append(0, np.cumsum(np.bincount(origins, minlength=count)))
        return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values, kind)

    def _spread(self, state: pa.Table, weights: Indices) -> tuple[pa.Table, Indices]:
        """The results in rows of the state, each with the hidden columns and the weight of its row."""
        lists = state[_RESULTS].combine_chunks()
        owners = pc.list_parent_indices(lists).to_numpy()
        columns = [*lists.flatten().flatten(), *(state[name].take(owners) for name in self._carried)]
        return pa.table(columns, names=[*self._columns.names, *self._carried]), weights[owners]
