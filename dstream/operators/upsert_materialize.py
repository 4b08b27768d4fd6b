"""The step before a sink that upserts: a row for each key that changed, with a last column, `_deleted`.

Applying these rows in order leaves the destination equal to the stream's current rows. That must also hold when the
sink is new or reset, the step before it is reset, or the steps before it are edited. Then every current row is given
again, and each key that was written and no longer stands is deleted. So the step keeps the keys that it has written,
except those of windows, whose rows stand for good once they close.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json
from dstream.core.columns import DELETED, PAIR, visible
from dstream.core.hashing import with_hash
from dstream.core.matching import group_rows
from dstream.core.task import Task
from dstream.execution.engine import Scope
from dstream.execution.formats import materialize
from dstream.graph.batch import Batch
from dstream.graph.contracts import IS_DELETED, Operator, Step
from dstream.graph.graph import Graph, digest
from dstream.graph.nodes import Node
from dstream.graph.stateful import Stateful
from dstream.operators.changelog import consolidate, key_columns
from dstream.state.layout import Layout
from dstream.state.store import Store

_IS_NEW = "_ds_new"


class UpsertNode(Stateful):
    """`key` names the visible copy of each hidden key column. `sink` is set once that node exists."""

    sink: Node

    def __init__(self, parent: Node, schema: pa.Schema, key: Sequence[str], destination: str) -> None:
        operator = _Upserts(schema, key, destination)
        super().__init__("upserts", [parent], operator, fingerprint=destination)
        # Unlike a view's, its state must outlive the step that it mirrors: it says what there is to delete.
        self._producers, self.originals, operator.keeps_written = self.originals, (), bool(self.originals)
        self.producers = ()
        self.rewrites_all, self.keeps = operator.keeps_written, "the keys that it has written"
        before, self.schema = Graph([parent]), operator.schema
        self._recipe, self._legacy_recipe = before.lineages[parent], before.legacy_lineages[parent]

    def is_fresh(self, batch: Batch) -> bool:
        saved = batch.values.get(self)
        is_reset = any(node in batch.names and batch.values.get(node) is None for node in (self.sink, *self._producers))
        return saved is None or saved["recipe"] not in (self._recipe, self._legacy_recipe) or is_reset

    def is_due(self, batch: Batch) -> bool:
        return batch.values.get(self) is not None and self.is_fresh(batch)

    def save(self, batch: Batch, scope: Scope) -> Json:
        value = super().save(batch, scope)
        return {**value, "recipe": self._recipe} if self in batch.computed else value


class _Upserts(Operator):
    default_name = "written"
    disposable = needs_backfill = True
    keeps_written = False

    def __init__(self, schema: pa.Schema, key: Sequence[str], destination: str) -> None:
        hidden = key_columns(schema)[: len(key)]  # The place in a top of one is the same in every row.
        self._hidden, self._destination = dict(zip(key, hidden, strict=True)), digest(destination)
        self.layout, self.num_partitions = (
            Layout(pa.schema(map(schema.field, hidden)), tuple(hidden)),
            None if key else 1,
        )
        self.schema = visible(schema).append(pa.field(IS_DELETED, pa.bool_()))

    def signature(self) -> Json:
        return self._destination

    def incompatibility(self, saved: Json) -> str | None:
        return None if saved == self._destination else "writes elsewhere now"

    def view(self) -> Json:
        return {"sql": "SELECT count(*) AS keys FROM state"}

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> pa.Table:
        rows = materialize(data)
        pairs, deleted = rows[PAIR].to_numpy(), rows[DELETED].to_numpy()
        rows = rows.append_column(_IS_NEW, pa.array(~deleted & (step.fresh | ~np.isin(pairs, pairs[deleted]))))
        changes = consolidate(rows)
        if step.fresh:
            gone = changes[:0] if self.keeps_written else changes.filter(changes[DELETED])
            changes = pa.concat_tables([consolidate(rows, fresh=True), gone])
        return with_hash(changes, self.layout.keys)

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        [rows] = inputs
        if not self.keeps_written:
            return self._shown(rows), None
        put, delete, output = rows.filter(rows[_IS_NEW]), rows.filter(rows[DELETED]), self._shown(rows)
        if step.fresh and (written := store.scan()).num_rows:
            both = pa.concat_tables([rows.select(written.column_names), written])
            order, begins = group_rows(both, self.layout.keys)
            delete = both.take(order[begins & (order >= rows.num_rows)])
            gone = delete.append_column(DELETED, pa.repeat(True, delete.num_rows))
            output = pa.concat_tables([output, self._shown(gone)])
        return output, self.layout.changes(put=[put], delete=[delete])

    def _shown(self, rows: pa.Table) -> pa.Table:
        """Columns that `rows` lacks are null. Adding zero turns -0.0 into 0.0, as they are one key."""
        sources, columns = {**self._hidden, IS_DELETED: DELETED}, []
        for field in self.schema:
            name = sources.get(field.name, field.name)
            column = rows[name] if name in rows.column_names else pa.nulls(rows.num_rows, field.type)
            is_float_key = field.name in self._hidden and pa.types.is_floating(field.type)
            columns.append(pc.add(column, pa.scalar(0, field.type)) if is_float_key else column)
        return pa.table(columns, schema=self.schema)
