"""State for rows that have no unique key: each distinct row once, known by a digest, with the sum of its weights.

In a changelog a row's weight is 1, or -1 if it is marked `DELETED`, and a row that is there twice comes twice.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json
from dstream.core import codes
from dstream.core.columns import DELETED, key_column, visible
from dstream.core.errors import JobError
from dstream.core.hashing import Indices, with_hash
from dstream.core.matching import Mask, column, expand, group_rows
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.expr.database import literal, quote
from dstream.expr.pipeline import ROWS, then
from dstream.expr.schemas import format_schema
from dstream.graph.contracts import Operator, Step
from dstream.graph.graph import digest
from dstream.graph.names import reset_command
from dstream.operators.aggregate.columns import DIGEST, HIGH, LOW
from dstream.operators.aggregate.rows import assign, numbered
from dstream.operators.changelog import paired, updating_schema, with_snapshot
from dstream.operators.grouping import digest_words, text_sql
from dstream.state.layout import Layout
from dstream.state.store import Store

COUNT = "_ds_count"
"""In state, how many times a row stands."""

OTHER_FORM = "has saved state from rows that were worked out or filtered in another way"


class Netted(NamedTuple):
    """The distinct `rows` of a batch whose counts change, with those counts `before` and `after` it.

    `saved` has the state's own version of those at the places `found`.
    """

    rows: pa.Table
    before: Indices
    after: Indices
    found: Indices
    saved: pa.Table

    def changes(self, layout: Layout) -> pa.Table:
        """What to write, if the state is no more than these rows and their counts."""
        rows = assign(self.rows, {COUNT: self.after})
        return layout.changes(put=[rows.filter(self.after > 0)], delete=[rows.filter(self.after == 0)])


def row_digest_sql(columns: Sequence[pa.Field]) -> str:
    """SQL for a row's `DIGEST`. Values that group together but print differently, as 0.0 and -0.0 do, are apart."""
    columns = sorted(columns, key=lambda field: field.name)
    parts = [literal(digest(*(field.name for field in columns))[:6]), *map(_as_text, columns)]
    return f"""sha256(concat({", ',', ".join(parts)})) AS {DIGEST}"""


def _as_text(field: pa.Field) -> str:
    """Null is empty here. A number or a time is never empty and has no comma, so only other values need a length."""
    if pa.types.is_primitive(field.type) or pa.types.is_decimal(field.type):
        return f"{quote(field.name)}::VARCHAR"
    text = text_sql(quote(field.name), field.type)
    return f"strlen({text}) || ':' || {text}"


def identified(rows: pa.Table) -> pa.Table:
    """Rows with their `DIGEST` as the two numbers `HIGH` and `LOW` instead."""
    return assign(rows, dict(zip((HIGH, LOW), digest_words(rows[DIGEST]), strict=True))).drop_columns([DIGEST])


def digested(task: Task, label: str, data: Any, columns: pa.Schema, *more: str) -> pa.Table:
    """A changelog's `columns` and `DELETED`, with `more` items of SQL, and the digest of those columns."""
    listed = [*map(quote, columns.names), *more, DELETED, row_digest_sql(columns)]
    return identified(materialize(then(data, task, label, f"SELECT {', '.join(listed)} FROM {ROWS}")))


def without_retractions(rows: pa.Table) -> pa.Table:
    """What a step takes of a backfill. It has never had the rows that are retracted there."""
    return rows.filter(~is_retraction(rows))


def is_retraction(rows: pa.Table) -> Mask:
    """Which rows of a changelog have the weight -1."""
    return column(rows, DELETED).astype(bool, copy=False)


def consolidated(rows: pa.Table, keys: Sequence[str], subkeys: Sequence[str] = ()) -> tuple[pa.Table, Indices]:
    """One of each group of rows whose weights do not cancel, without `DELETED`, and the sums of those weights."""
    order, begins = group_rows(rows, keys, subkeys)
    starts, signs = np.flatnonzero(begins), 1 - 2 * is_retraction(rows).astype(np.int64)
    weights = np.add.reduceat(signs[order], starts) if len(starts) else signs
    return rows.drop_columns([DELETED]).take(order[starts[weights != 0]]), weights[weights != 0]


def netted(step: Step, store: Store, rows: pa.Table) -> Netted:
    """Add a changelog, with the layout's keys and subkeys and `HASH`, to the saved counts."""
    rows, weights = consolidated(rows, store.layout.keys, store.layout.subkeys)
    (found, saved), before = store.get_each(rows), np.zeros(rows.num_rows, np.int64)
    before[found] = column(saved, COUNT)
    if (before + weights < 0).any():
        raise unknown_retraction(step)
    return Netted(rows, before, before + weights, found, saved)


def unknown_retraction(step: Step) -> JobError:
    """The error for a row that is retracted more often than it was inserted."""
    return codes.NONDETERMINISTIC_EXPRESSION(
        f'step "{step.name}" got the retraction of a row that it never had, '
        "so an expression before it has given two values for one row.",
        f"Compute its state again with: {reset_command(step.name)}",
    )


def weighted(rows: pa.Table, weights: Indices) -> pa.Table:
    """The changelog in which each row has its weight."""
    copies = np.repeat(np.arange(len(weights)), np.abs(weights))
    once = len(copies) == len(weights) and weights.all()
    return (rows if once else rows.take(copies)).append_column(DELETED, pa.array(weights[copies] < 0))


def absent(known: pa.Table, rows: pa.Table, keys: Sequence[str]) -> Mask:
    """Which rows have keys and a digest that none of `known` has."""
    order, begins = group_rows(pa.concat_tables([known, rows]), keys, (HIGH, LOW))
    numbers = numbered(order, begins)
    return order[begins][numbers[known.num_rows :]] >= known.num_rows


def backfill(task: Task, changes: pa.Table, before: pa.Table) -> pa.Table:
    """A batch's `changes` as a snapshot: every row that stood `before` is retracted, and every one now inserted."""
    columns = before.schema
    both = pa.concat_tables([weighted(before, np.ones(before.num_rows, np.int64)), changes])
    rows, counts = consolidated(with_hash(digested(task, "backfill", both, columns), (HIGH, LOW)), (HIGH, LOW))
    after = weighted(rows.select(columns.names), counts).cast(changes.schema)
    return pa.concat_tables([weighted(before, np.full(before.num_rows, -1)), after])


class Multiset(Operator):
    """Keeps every current row of its input. `form` is as for `TopN`."""

    needs_backfill = True

    def __init__(self, schema: pa.Schema, form: str | None) -> None:
        self.columns, self._form = visible(schema), form
        numbers = [(name, pa.int64()) for name in (HIGH, LOW, COUNT)]
        self.layout = Layout(pa.schema([*self.columns, *numbers]), (HIGH, LOW))

    def signature(self) -> Json:
        return [format_schema(self.columns), self._form]

    def incompatibility(self, saved: Json) -> str | None:
        return None if saved == self.signature() else OTHER_FORM

    def view(self) -> Json:
        return {"sql": f"SELECT state.* FROM state, range({COUNT})"}

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> pa.Table:
        rows = with_hash(digested(task, step.name, data, self.columns), self.layout.keys)
        return without_retractions(rows) if step.fresh else rows


class RowIds(Multiset):
    """Gives a stream a unique key: each row's digest, and a number that tells its copies apart."""

    default_name = "rowids"
    snapshots_all = True

    def __init__(self, schema: pa.Schema, form: str | None) -> None:
        super().__init__(schema, form)
        self.schema = updating_schema(self.columns, [pa.string()])

    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        net = netted(step, store, inputs[0])
        gone, added = self._copies(net.rows, net.after, net.before), self._copies(net.rows, net.before, net.after)
        return paired(gone, added, added.num_rows + np.arange(gone.num_rows)), net.changes(self.layout)

    def snapshot(self, task: Task, step: Step, output: Any, store: Store) -> Any:
        rows = store.scan()
        return with_snapshot(output, self._copies(rows, np.zeros(rows.num_rows, np.int64), column(rows, COUNT)))

    def _copies(self, rows: pa.Table, starts: Indices, ends: Indices) -> pa.Table:
        owners, numbers = expand(starts, ends)
        rows = rows.take(owners)
        parts = [part.cast(pa.string()) for part in (rows[HIGH], rows[LOW], pa.array(numbers))]
        return rows.select(self.columns.names).append_column(key_column(0), pc.binary_join_element_wise(*parts, "."))
