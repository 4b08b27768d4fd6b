"""The processing-time temporal join, or lookup join: each left row is matched once, with the right rows that stand.

Only the right side is kept, as a multiset under the join key. A batch applies all of its changes to that, and then
joins its left rows as it would with a static table.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.core.columns import TIME
from dstream.core.hashing import HASH, with_hash
from dstream.core.matching import column, group_rows
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.expr.schemas import format_schema
from dstream.graph.batch import Batch
from dstream.graph.contracts import Operator, RequiredColumns, Step, Watermark
from dstream.graph.nodes import Node
from dstream.graph.stateful import Stateful
from dstream.operators.aggregate.columns import HIGH, LOW
from dstream.operators.aggregate.rows import assign
from dstream.operators.join.spec import LEFT, RIGHT, JoinSpec
from dstream.operators.join.table import Index, TableJoin
from dstream.operators.multiset import COUNT, OTHER_FORM, absent, digested, netted, without_retractions
from dstream.state.layout import Layout
from dstream.state.store import Store


class ProcessingTimeStep(Stateful):
    """The left side's watermark passes through it, as no row waits for the right side."""

    @property
    def watermark_parents(self) -> Sequence[Node]:
        return [self.parents[LEFT]]

    def watermark(self, batch: Batch) -> Watermark:
        return batch.watermarks[self.parents[LEFT]]


@dataclass(frozen=True)
class _Current:
    rows: pa.Table

    def index(self, task: Task, spec: JoinSpec) -> Index:
        return Index(self.rows, spec)


class ProcessingTimeJoin(Operator):
    """Left rows keep their event time, if they are `timed`. `form` is as for `TopN`."""

    needs_backfill = True
    owes_output = False

    def __init__(self, spec: JoinSpec, timed: bool, form: str | None) -> None:
        self.spec, self._form, self.default_name = spec, form, f"lookup-join-{'-'.join(spec.on[LEFT])}"[:90]
        self.schema = pa.schema([*spec.schema, *[(TIME, pa.int64())] * timed])
        self._keys, self._lefts = tuple(spec.key_schema.names), [*spec.sides[LEFT].names, *[TIME] * timed]
        read = {*spec.reads, *spec.on[RIGHT]}
        self._columns = pa.schema(field for field in spec.sides[RIGHT] if field.name in read)
        numbers = [(name, pa.int64()) for name in (HIGH, LOW, COUNT)]
        self.layout = Layout(pa.schema([*spec.key_schema, *self._columns, *numbers]), self._keys, (HIGH, LOW))

    def signature(self) -> Json:
        return [self.spec.on[RIGHT], format_schema(self.spec.key_schema), format_schema(self._columns), self._form]

    def incompatibility(self, saved: Json) -> str | None:
        return None if saved == self.signature() else OTHER_FORM

    def view(self) -> Json:
        return {"sql": f"SELECT state.* FROM state, range({COUNT})"}

    def needs(self, required: RequiredColumns, side: int) -> RequiredColumns:
        return frozenset(self._columns.names) if side == RIGHT else self.spec.left_needs(required)

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> pa.Table:
        if side == LEFT:
            rows = materialize(data).select(self._lefts)
        elif isinstance(data, pa.Table) and not data.num_rows:
            return self.layout.empty.drop_columns([COUNT])
        else:
            rows = digested(task, self.spec.label, data, self._columns)
            rows = without_retractions(rows) if step.fresh else rows
        keys = with_hash(self.spec.keys(rows, side), self._keys)
        rows = assign(rows, dict(zip(keys.column_names, keys.columns, strict=True)))
        if side == LEFT:
            return rows
        stored = self.layout.empty.drop_columns([COUNT]).schema
        return rows.select(stored.names).cast(stored).filter(self.spec.can_match(rows))

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        lefts, changes = inputs[LEFT], None
        order, begins = group_rows(lefts, self._keys)
        current = store.get(lefts.select([*self._keys, HASH]).take(order[begins]))
        if inputs[RIGHT].num_rows:
            net, identity = netted(step, store, inputs[RIGHT]), [*self._keys, HIGH, LOW, HASH]
            untouched = current.filter(absent(net.rows.select(identity), current.select(identity), self._keys))
            current = pa.concat_tables([untouched, assign(net.rows, {COUNT: net.after}).select(current.column_names)])
            changes = net.changes(self.layout)
        rights = current.select(self._columns.names).take(np.repeat(np.arange(len(current)), column(current, COUNT)))
        return TableJoin(self.spec, _Current(rights), None)(task, 0, lefts.select(self._lefts)), changes
