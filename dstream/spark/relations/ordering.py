"""Sorts and limits, which work on each batch by itself and leave it in one partition."""

import functools
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from dstream.core import codes
from dstream.operators.process.group_state import GroupCall
from dstream.planner import nodes, structured
from dstream.spark.errors import analysis
from dstream.spark.expressions import tree
from dstream.spark.expressions.coercion import contains
from dstream.spark.expressions.resolver import resolve_order
from dstream.spark.expressions.values import BOOLEAN, Value
from dstream.spark.relations.relation import Query, Relation
from dstream.spark.relations.selection import extend, refuse_within, with_dropped_columns
from dstream.spark.sql import types as T
from dstream.state.layout import BATCH_DUE

NUMBERED = "(SELECT *, row_number() OVER () AS _ds_place FROM t0)"
"""A step's input, with the place in which each row came."""


def sort(relation: Relation, orders: Sequence[tree.Node]) -> Relation:
    """The rows in order. Ties stay as they came."""

    def ordered(given: Relation) -> Relation:
        resolved = [resolve_order(order, given.scope) for order in orders]
        for value, _ in resolved:
            refuse_within(value, "a sort order", "aggregate", "over", "generator")
            if contains(value.type, T.MapType):
                raise analysis(codes.TYPE_MISMATCH, f"Rows cannot be sorted by {value.text}, which holds a map.")
        by = ", ".join([*(f"{value.sql} {way}" for value, way in resolved if not value.is_constant), "_ds_place"])
        sql = f"SELECT * EXCLUDE (_ds_place) FROM {NUMBERED} ORDER BY {by}"
        label = f"orderBy({', '.join(f'{value.text} {way}' for value, way in resolved)})"
        return per_batch(given, "sort", label, sql, values=[value for value, _ in resolved], detail=sql)

    return with_dropped_columns(relation, ordered)


def limit(relation: Relation, count: int) -> Relation:
    """The first rows. Straight after a sort, each partition sends only its own first ones."""
    _check_count(count, "limit")
    if relation.is_streaming:
        return _limit_of_stream(relation, count)
    is_top = relation.kind == "sort"
    source, sql = (relation.inputs[0], relation.detail) if is_top else (relation, "SELECT * FROM t0")
    label = f"{relation.label}.limit({count})" if is_top else f"limit({count})"
    changes: dict[str, Any] = {"attributes": relation.attributes, "values": relation.values if is_top else ()}
    return per_batch(source, "limit", label, f"{sql} LIMIT {count}", combines=True, **changes)


def _limit_of_stream(relation: Relation, count: int) -> Relation:
    """In the complete mode it limits each batch. Otherwise it counts the rows of all batches, under one key."""
    label = f"limit({count})"
    keyed, _ = extend(relation, [Value("true", BOOLEAN, name="limit")], label)

    def plan(query: Query, rows: nodes.PlanNode) -> nodes.PlanNode:
        if query.mode == "complete":
            return structured.PerBatch([rows], f"SELECT * FROM t0 LIMIT {count}", [[]], label, combines=True)
        first = functools.partial(_first_rows, count)
        return structured.MapGroups(rows, rows.schema.names[-1:], first, rows.schema, BATCH_DUE, label)

    return keyed.then("limit", label, plan)


def _first_rows(count: int, call: GroupCall) -> tuple[list[pa.Table], int, None]:
    assert call.rows is not None
    rows = call.rows.slice(0, max(count - (call.value or 0), 0))
    return [rows], (call.value or 0) + rows.num_rows, None


def offset(relation: Relation, count: int) -> Relation:
    """All but the first rows."""
    _check_count(count, "offset")
    return per_batch(relation, "batch only", f"offset({count})", f"SELECT * FROM t0 OFFSET {count}")


def per_batch(
    relation: Relation,
    kind: str,
    label: str,
    sql: str,
    keys: Sequence[str] = (),
    *,
    combines: bool = False,
    **changes: object,
) -> Relation:
    """A query over `t0`, which has all the rows of a batch that agree in the `keys`."""
    return relation.then(
        kind, label, lambda query, rows: structured.PerBatch([rows], sql, [keys], label, combines), **changes
    )


def _check_count(count: int, step: str) -> None:
    if not isinstance(count, int) or not 0 <= count < 2**31:
        raise analysis(codes.INVALID_ARGUMENT, f"{step} takes a whole number from 0 to 2**31 - 1, not {count!r}.")
