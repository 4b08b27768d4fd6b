"""`upsertBy`: rows that replace or delete the row of their key, as a changelog.

Where rows are ordered by a value, an older one may come after its key's deletion, and must not bring the key back. So
a deletion is then remembered, as its key and that value. If the value is event time, that lasts only until the
watermark passes it, and a row from before the watermark whose key is unknown is late.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json
from dstream.core.change_events import GONE
from dstream.core.columns import PREFIX, TIME, key_column, visible
from dstream.core.hashing import HASH, Indices, with_hash
from dstream.core.matching import Mask, column, group_rows
from dstream.core.messages import format_time
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.expr.calls import bare
from dstream.expr.database import describe
from dstream.expr.pipeline import ROWS, then
from dstream.expr.syntax import Expression
from dstream.graph.contracts import Operator, Step
from dstream.graph.rejects import reject_rows
from dstream.operators.aggregate.rows import assign, headed, numbered
from dstream.operators.changelog import paired, updating_schema, with_snapshot
from dstream.operators.projection import columns_read
from dstream.state.layout import EVENT_DUE, Layout
from dstream.state.store import Store

_VERSION = "_ds_version"


class UpsertNormalize(Operator):
    """Of a key's rows the greatest by `orders` stands, and of equal ones the last to arrive."""

    snapshots_all = True
    owes_output = False

    def __init__(
        self,
        schema: pa.Schema,
        keys: Sequence[str],
        orders: Sequence[Expression],
        deletion: Expression | None,
        label: str,
        *,
        expires: bool,
    ) -> None:
        self.default_name, self._label, self._expires = f"upsert-{'-'.join(keys)}"[:90], label, expires
        self._columns, self._ordered_by = visible(schema), [bare(order.tree) for order in orders]
        self._versions = [order.column or f"{_VERSION}{at}" for at, order in enumerate(orders)]
        computed = {name: sql for name, sql in zip(self._versions, self._ordered_by, strict=True) if PREFIX in name}
        computed |= {GONE: f"coalesce({deletion.sql}, false)"} if deletion else {}
        self._sql = computed and f"SELECT {', '.join(f'{sql} AS {name}' for name, sql in computed.items())} FROM {ROWS}"
        self._reads = sorted(columns_read([*orders, *filter(None, [deletion])], self._columns.names).union(keys))
        own = [field for field in describe(self._sql, **{ROWS: schema}) if field.name != GONE] if self._sql else []
        own += [pa.field(GONE, pa.bool_()), *[pa.field(EVENT_DUE, pa.int64())] * expires]
        self.layout = Layout(pa.schema([*self._columns, *own]), tuple(keys), widens=True)
        self._key_types = [str(schema.field(key).type) for key in keys]
        self.schema = updating_schema(self._columns, [schema.field(key).type for key in keys])

    def signature(self) -> Json:
        return {"order": self._ordered_by, "keys": ["int64" if kind[:3] == "int" else kind for kind in self._key_types]}

    def incompatibility(self, saved: Json) -> str | None:
        if saved["keys"] != (now := self.signature())["keys"]:
            return f"now has a key of ({', '.join(now['keys'])}), but its saved rows of ({', '.join(saved['keys'])})"
        ours, theirs = (", ".join(each["order"]) or "arrival" for each in (now, saved))
        return None if ours == theirs else f"now orders rows by {ours}, but its saved rows were the latest by {theirs}"

    def view(self) -> Json:
        return {"sql": f"SELECT * FROM state WHERE NOT {GONE}"}

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> pa.Table:
        rows = materialize(data)
        if not rows.num_rows:
            return self.layout.empty.select([*self.layout.schema.names, HASH])
        own: dict[str, Any] = {GONE: pa.repeat(False, rows.num_rows)}
        if self._sql:
            computed = materialize(then(rows.select(self._reads), task, self._label, self._sql))
            own |= zip(computed.column_names, computed.columns, strict=True)
        own |= {EVENT_DUE: column(rows, TIME) + 1} if self._expires else {}
        return with_hash(assign(rows, own).select(self.layout.schema.names).cast(self.layout.schema), self.layout.keys)

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        rows, expired = inputs[0], [store.due(EVENT_DUE, step.watermark.end)] if self._expires else []
        if not rows.num_rows:
            return self.schema.empty_table(), self.layout.changes(delete=expired)
        order, begins = group_rows(rows, self.layout.keys)
        starts = np.flatnonzero(begins)
        found, old = store.get_each(rows.select([*self.layout.keys, HASH]).take(order[starts]))
        if self._expires and (late := self._late(step, rows, numbered(order, begins), found)).any():
            detail = f"its key may have been deleted since: the watermark was {format_time(step.watermark.start)}"
            reject_rows(task, "late", step.name, detail, rows.filter(late))
            output, changes = self.apply(task, step, [rows.filter(~late)], store)
            return output, pa.concat_tables([self.layout.changes(delete=expired), changes])
        both = pa.concat_tables([old, rows])
        latest = self._latest(both, *headed(order, starts, found))
        output, current, deletions, deleted = self._replace(old, found, both.take(latest), latest >= old.num_rows)
        if self._expires:
            current = current.drop_columns([EVENT_DUE])
        return output, self.layout.changes([current, self._remembered(step, deletions)], delete=[*expired, deleted])

    def snapshot(self, task: Task, step: Step, output: Any, store: Store) -> Any:
        rows = store.scan()
        return with_snapshot(output, self._shown(rows.filter(~_is_gone(rows))))

    def _replace(self, old: pa.Table, found: Indices, new: pa.Table, is_new: Mask) -> tuple[pa.Table, ...]:
        """Given each key's latest row: the output, the new rows that stand and that delete, and the deleted ones."""
        is_gone = _is_gone(new)
        stands, falls, deletes = is_new & ~is_gone, is_new[found] & ~_is_gone(old), is_new & is_gone
        # The place among the new rows of each key's row, or a place past their end for a key that has gone.
        places = np.where(stands, np.cumsum(stands) - 1, np.count_nonzero(stands) + np.cumsum(~stands) - 1)
        current = new.filter(stands)
        output = paired(self._shown(old.filter(falls)), self._shown(current), places[found[falls]])
        return output, current, new.filter(deletes), old.filter(deletes[found])

    def _late(self, step: Step, rows: pa.Table, groups: Indices, found: Indices) -> Mask:
        return (column(rows, EVENT_DUE) <= step.watermark.start) & ~np.isin(groups, found)

    def _latest(self, rows: pa.Table, order: Indices, begins: Mask) -> Indices:
        """The row that stands for each key, given each key's rows in order of arrival."""
        ends = np.append(begins[1:], True)
        if self._versions and len(tied := np.flatnonzero(~(begins & ends))):
            ranks = [np.cumsum(begins)[tied], *(rows[name].take(order[tied]) for name in self._versions)]
            names = [str(at) for at in range(len(ranks))]
            by = pc.sort_indices(pa.table(ranks, names), [(name, "ascending", "at_start") for name in names])
            order[tied] = order[tied][by.to_numpy()]
        return order[ends]

    def _remembered(self, step: Step, deletions: pa.Table) -> pa.Table:
        if self._expires:
            deletions = deletions.filter(column(deletions, EVENT_DUE) > step.watermark.end)
        kept = {*self.layout.keys, *self._versions, GONE, EVENT_DUE, HASH}
        deletions = deletions.select([name for name in deletions.column_names if name in kept])
        return deletions if self._versions else deletions[:0]

    def _shown(self, rows: pa.Table) -> pa.Table:
        keys = {key_column(at): rows[key] for at, key in enumerate(self.layout.keys)}
        return assign(rows.select(self._columns.names), keys)


def _is_gone(rows: pa.Table) -> Mask:
    return column(rows, GONE).astype(bool, copy=False)
