"""Calls with `OVER`, run by DuckDB over rows whose partitions and ties have been numbered."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.core.columns import visible
from dstream.core.errors import blame
from dstream.core.hashing import Indices
from dstream.core.matching import column
from dstream.expr.calls import bare, reference
from dstream.expr.database import SqlError, describe, query, quote
from dstream.expr.pipeline import ROWS
from dstream.expr.syntax import Expression, Tree
from dstream.graph.contracts import Operator
from dstream.operators.aggregate.columns import GROUP, ROW
from dstream.operators.aggregate.rows import assign
from dstream.operators.grouping import Key, default_step_name

RANKS = frozenset(["row_number", "rank", "dense_rank", "rank_dense"])
"""A new row never lowers these for another row."""

VALUES = frozenset(["first_value", "last_value", "nth_value"])

_BY_PLACE = frozenset(["row_number", "ntile", "lag", "lead"])
_BY_PEERS = frozenset(["rank", "dense_rank", "rank_dense", "percent_rank", "cume_dist", "fill"])
_LISTS = frozenset(["list", "array_agg", "string_agg", "group_concat", "listagg"])
_TIE = "_ds_tie"


class OverOperator(Operator):
    """Adds a column for each of `calls`, which are named, and partitioned by the columns `keys`.

    With a `limit`, the only call is one of `RANKS`, and the rows whose rank is greater are left out.
    """

    def __init__(
        self,
        kind: str,
        schema: pa.Schema,
        keys: Sequence[Key],
        calls: Sequence[Expression],
        limit: int | None,
        label: str,
    ) -> None:
        self.default_name, self.num_partitions = default_step_name(kind, keys), None if keys else 1
        self.columns, self.keys, self.label = visible(schema), tuple(key.field.name for key in keys), label
        self.calls, self.limit = {call.alias: call.tree for call in calls}, limit
        spellings = [sql for field in self.columns for sql in spelling_sql(quote(field.name), field.type)]
        self._by_value = [*map(quote, self.columns.names), *spellings]
        self.results = result_columns(self.columns, calls)

    def signature(self) -> Json:
        calls = ", ".join(map(bare, self.calls.values())) + ("" if self.limit is None else f" up to {self.limit}")
        return f"{calls} over rows of ({', '.join(self.columns.names)})"

    def incompatibility(self, saved: Json) -> str | None:
        now = self.signature()
        return None if saved == now else f"now computes {now}, but its saved state is for {saved}"

    def leaders_sql(self) -> str:
        """SQL for those of some rows whose rank could be within the limit."""
        [call] = self.calls.values()
        ties = map(reference, self.columns.names) if function_name(call) == "row_number" else ()
        ranked = {**call, "orders": [*call["orders"], *map(ascending, ties)]}
        return f"SELECT * FROM {ROWS} QUALIFY {bare(ranked)} <= {self.limit}"

    def evaluate(self, sql: str, rows: pa.Table, groups: Indices) -> pa.Table:
        """Run what `window_sql` gives. Rows are in the order that breaks their ties, and their results are too."""
        found = self.run(sql, assign(rows.select(self.columns.names), {GROUP: groups, ROW: np.arange(len(groups))}))
        places = np.empty(len(groups), np.int64)
        places[column(found, ROW)] = np.arange(len(groups))
        return found.drop_columns([ROW]).take(places)

    def sort(self, rows: pa.Table, ties: Indices, orders: Sequence[str] = ()) -> Indices:
        """The stable order of rows by `ties`, then `orders`, then their columns, so that arrival does not show."""
        sql = f"SELECT {ROW} FROM {ROWS} ORDER BY {', '.join([_TIE, *orders, *self._by_value, ROW])}"
        return column(
            self.run(sql, assign(rows.select(self.columns.names), {_TIE: ties, ROW: np.arange(len(ties))})), ROW
        )

    def run(self, sql: str, rows: pa.Table) -> pa.Table:
        """A query over rows, whose failure names the step."""
        try:
            return query(sql, **{ROWS: rows})
        except SqlError as error:
            blame(self.label, error)


def result_columns(schema: pa.Schema, calls: Sequence[Expression]) -> pa.Schema:
    """The names and types of the calls."""
    return describe(f"SELECT {', '.join(call.text for call in calls)} FROM {ROWS}", **{ROWS: schema})


def spelling_sql(value: str, kind: pa.DataType) -> list[str]:
    """SQL for whatever tells apart values that are equal but print differently, as 0.0 and -0.0 do."""
    if pa.types.is_floating(kind):
        return [f"{value} = 0 AND signbit({value})"]
    return [f"{value}::VARCHAR"] if pa.types.is_interval(kind) else []


def window_sql(values: Mapping[str, Tree]) -> str:
    """The query for named expressions over rows that have a `GROUP` and a `ROW`."""
    return (
        f"SELECT {', '.join([ROW, *(f'{bare(tree)} AS {quote(name)}' for name, tree in values.items())])} FROM {ROWS}"
    )


def numbered_call(call: Tree, *, is_sorted: bool) -> Tree:
    """A call that is partitioned by `GROUP`, and in which `ROW` breaks any tie that would show in the result.

    If the rows are `is_sorted` by the call's own order, `ROW` stands for all of that.
    """
    function, by_row = function_name(call), [ascending(reference(ROW))]
    total = by_row if is_sorted else [*call["orders"], *by_row]
    call, own = {**call, "partitions": [reference(GROUP)]}, call["arg_orders"]
    minds_order = (function in VALUES | _LISTS | _BY_PLACE or (own and function not in _BY_PEERS)) and not call[
        "distinct"
    ]
    if own and minds_order:
        call["arg_orders"] = [*own, *by_row]
    if function in _BY_PLACE | _BY_PEERS and not own:
        return {**call, "orders": total} if minds_order else call
    if counts_rows(call) and not excludes_peers(call):
        return {**call, "orders": total}
    if own or not minds_order:
        return call
    is_whole = (call["start"], call["end"]) == ("UNBOUNDED_PRECEDING", "UNBOUNDED_FOLLOWING") or not call["orders"]
    if is_whole and not excludes_peers(call):
        return {**call, "orders": total, "start": "UNBOUNDED_PRECEDING", "end": "UNBOUNDED_FOLLOWING"}
    return {**call, "arg_orders": total}  # The frame depends on which rows are peers, so its own order must stay.


def function_name(call: Tree) -> str:
    """In lower case."""
    return call["function_name"].lower()


def counts_rows(call: Tree) -> bool:
    """Whether a bound of the call's frame is a number of rows."""
    return "_ROWS" in call["start"] + call["end"]


def excludes_peers(call: Tree) -> bool:
    """Whether the frame leaves out rows that tie with the current one."""
    return call["exclude_clause"] in ("GROUP", "TIES")


def ascending(value: Tree) -> Tree:
    """An entry of ORDER BY."""
    return {"type": "ASCENDING", "null_order": "ORDER_DEFAULT", "expression": value}


def order_sql(order: Tree) -> str:
    """An entry of ORDER BY as SQL."""
    way = "DESC" if order["type"] == "DESCENDING" else "ASC"
    return f"{bare(order['expression'])} {way} NULLS {'FIRST' if 'FIRST' in order['null_order'] else 'LAST'}"
