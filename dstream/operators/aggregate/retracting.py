"""Counts, and sums and averages of exact numbers, over an updating stream.

They are what was added less what was retracted, so they keep one summary a group, and no row.
"""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json
from dstream.core.columns import DELETED, visible
from dstream.core.task import Task
from dstream.expr.calls import AggregateCall
from dstream.expr.database import quote
from dstream.expr.pipeline import ROWS, then
from dstream.expr.queries import column_types
from dstream.expr.syntax import Expression, is_aggregate, parse_one, walk
from dstream.graph.contracts import RequiredColumns, Step
from dstream.operators.aggregate.partial_functions import filter_clause
from dstream.operators.aggregate.plan import AggregateSpec
from dstream.operators.aggregate.running import Running
from dstream.operators.grouping import Key
from dstream.operators.multiset import OTHER_FORM
from dstream.operators.projection import bind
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
        if isinstance(data, pa.Table) and not data.num_rows and not step.fresh:
            return self.pack()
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
