"""Aggregates of an updating stream, which is a changelog with retractions. Each gives an updating stream in turn.

Counts, and sums and averages of exact numbers, are what was added less what was retracted, so they keep one summary
a group. Nothing can be taken out of a maximum, nor out of a float without error, so the others keep the current rows.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json
from dstream.core.columns import DELETED, visible
from dstream.core.errors import blame
from dstream.core.hashing import with_hash
from dstream.core.matching import column
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.expr.calls import AggregateCall
from dstream.expr.database import SqlError, describe, query, quote
from dstream.expr.pipeline import ROWS, then
from dstream.expr.queries import column_types
from dstream.expr.syntax import Expression, is_aggregate, parse_one, walk
from dstream.graph.contracts import Operator, RequiredColumns, Step
from dstream.operators.aggregate.columns import DIGEST, HIGH, LOW
from dstream.operators.aggregate.partial_functions import filter_clause
from dstream.operators.aggregate.plan import AggregateSpec
from dstream.operators.aggregate.rows import key_numbers
from dstream.operators.aggregate.running import Running
from dstream.operators.changelog import pair_up, updating_schema, with_snapshot
from dstream.operators.grouping import Key, default_step_name
from dstream.operators.multiset import OTHER_FORM, absent, identified
from dstream.operators.projection import bind
from dstream.operators.top_n import identity_sql
from dstream.state.layout import Layout
from dstream.state.store import Store

_RETRACTED = "row taken back"  # Saved columns are named after this text.


def inverses(schema: pa.Schema, items: Sequence[Expression], label: str) -> list[Expression] | None:
    """The items for an `InvertibleAggregate`, if all of these named calls can be kept by one."""
    nets = [_net(schema, item, label) for item in items]
    if None in nets or _RETRACTED in map(str.lower, schema.names):
        return None
    return [parse_one(f"{net} AS {quote(item.alias)}", label) for net, item in zip(nets, items, strict=True)]


class InvertibleAggregate(Running):
    """A group is forgotten once all of its rows have been retracted."""

    needs_backfill = True

    def __init__(
        self, schema: pa.Schema, keys: Sequence[Key], items: Sequence[Expression], label: str, form: str | None
    ) -> None:
        counts = [parse_one(side, label) for side in _sides("count(*)", None)]
        plan = AggregateSpec(
            visible(schema).append(pa.field(_RETRACTED, pa.bool_())), keys, [*counts, *items], label, tallies=False
        )
        self._added, self._retracted = (plan.outputs.pop(0).partial for _ in counts)
        super().__init__(plan)
        self.default_name, self._form = f"re{self.default_name}", form

    def signature(self) -> Json:
        return {**super().signature(), "form": self._form}

    def incompatibility(self, saved: Json) -> str | None:
        return OTHER_FORM if saved["form"] != self._form else super().incompatibility(saved)

    def needs(self, required: RequiredColumns, side: int) -> RequiredColumns:
        return None

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> pa.Table:
        # A backfill gives each current row as a pair, whose old half this step has never counted.
        sql = f"SELECT *, {DELETED} AS {quote(_RETRACTED)} FROM {ROWS}{f' WHERE NOT {DELETED}' if step.fresh else ''}"
        return super().prepare(task, step, side, then(data, task, self.plan.label, sql))

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        if not inputs[0].num_rows:
            return self.nothing()
        old, new, *_ = self.absorb(store, *self.unpack(task, inputs[0]))
        is_live = pc.or_(pc.not_equal(new[self._added], new[self._retracted]), not self.keys)
        live, gone = new.filter(is_live), new.filter(pc.invert(is_live))
        return self.revise(task, old, live, [], []), self.layout.changes(put=[live], delete=[gone])


class RecomputedAggregate(Operator):
    """A batch reads all the rows of each group that it touches."""

    needs_backfill = snapshots_all = True
    owes_output = False

    def __init__(
        self, schema: pa.Schema, keys: Sequence[Key], items: Sequence[Expression], label: str, form: str | None
    ) -> None:
        self._keys, self._label, self._form = [key.column for key in keys], label, form
        self.default_name, self.num_partitions = default_step_name("regroup", keys), None if keys else 1
        read = sorted(set().union(*(item.mentions(visible(schema).names) for item in items)))
        fields = [*((key.column, key.field.type) for key in keys), *map(schema.field, read)]
        self.layout = Layout(pa.schema([*fields, (HIGH, pa.int64()), (LOW, pa.int64())]), (*self._keys,), (HIGH, LOW))
        kept = [*(key.sql for key in keys), *map(quote, read), DELETED, f"{identity_sql(schema)} AS {DIGEST}"]
        self._kept = f"SELECT {', '.join(kept)} FROM {ROWS}"
        listed = [*(f"{key.column} AS {quote(key.field.name)}" for key in keys), *(item.sql for item in items)]
        self._sql = f"SELECT {', '.join([*listed, *self._keys])} FROM {ROWS} GROUP BY ({', '.join(self._keys)})"
        shown = list(describe(self._sql, **{ROWS: self.layout.schema}))[: len(listed)]
        self.schema = updating_schema(pa.schema(shown), [key.field.type for key in keys])
        self.identity = [key.field.name for key in keys]

    def signature(self) -> Json:
        return self._form

    def incompatibility(self, saved: Json) -> str | None:
        return OTHER_FORM if saved != self._form else None

    def view(self) -> Json:
        return {"sql": f"WITH {ROWS} AS (FROM state) {self._sql}"}

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> pa.Table:
        return self.layout.conform(
            with_hash(identified(materialize(then(data, task, self._label, self._kept))), self._keys)
        )

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        given = inputs[0].drop_columns([DELETED])
        if not (given.num_rows or step.fresh):
            return self.schema.empty_table(), None
        [numbers] = key_numbers(self._keys, given)
        old = store.get(given.take(np.unique(numbers, return_index=True)[1]))
        new, stays = given.filter(pc.invert(inputs[0][DELETED])), absent(given, old, self._keys)
        before, after = (self._results(rows) for rows in (old, pa.concat_tables([old.filter(stays), new])))
        output = pair_up(before[:0] if step.fresh else before, after)
        return output, self.layout.changes(put=[new], delete=[old.filter(~stays)])

    def snapshot(self, task: Task, step: Step, output: Any, store: Store) -> Any:
        return with_snapshot(output, self._results(store.scan()))

    def _results(self, rows: pa.Table) -> pa.Table:
        """Rows are put in one order, so that a result is retracted with the very rounding that it was given with."""
        try:
            found = query(self._sql, **{ROWS: rows.take(np.lexsort([column(rows, LOW), column(rows, HIGH)]))})
        except SqlError as error:
            blame(self._label, error)
        return found.cast(pa.schema(list(self.schema)[: found.num_columns]))


def _net(schema: pa.Schema, item: Expression, label: str) -> str | None:
    """SQL for the item over rows that say whether they are retracted, if it can be had so."""
    call = AggregateCall.of(next(filter(is_aggregate, walk(item.tree))))
    if call.distinct or call.function not in ("count_star", "count", "sum", "avg", "mean"):
        return None
    value = call.arguments[0] if call.arguments else "*"
    count = "({} - {})".format(*_sides(f"count({value})", call.condition))
    if call.function.startswith("count"):
        return count
    [kind] = bind(schema, [parse_one(value, label)], label).types
    if not (pa.types.is_integer(kind) or pa.types.is_decimal(kind)):
        return None
    total = "(coalesce({}, 0) - coalesce({}, 0))".format(*_sides(f"sum({value})", call.condition))
    result = total if call.function == "sum" else f"{total}::DOUBLE / {count}"
    [(_, kind)] = column_types(f"SELECT {item.sql} FROM {ROWS}", **{ROWS: schema})
    return f"(CASE WHEN {count} > 0 THEN {result} END)::{kind}"


def _sides(call: str, condition: str | None) -> list[str]:
    return [call + filter_clause(condition, side) for side in (f"NOT {quote(_RETRACTED)}", quote(_RETRACTED))]
