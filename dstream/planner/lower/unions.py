"""The steps of a union."""

import functools
from collections.abc import Sequence

import pyarrow as pa

from dstream.core.columns import PAIR, TIME, visible
from dstream.execution.unions import union_tables
from dstream.expr.database import quote, quote_all
from dstream.expr.pipeline import ROWS
from dstream.expr.schemas import sql_type
from dstream.graph.nodes import Transform
from dstream.graph.source_partitions import SOURCE_PARTITION, NoSourcePartition
from dstream.operators import changelog
from dstream.operators.projection import Projection
from dstream.planner import nodes
from dstream.planner.lower.changelogs import signed
from dstream.planner.lower.steps import Lowered, has_source_partitions, with_hidden


def union(plan: nodes.Union, sides: Sequence[Lowered]) -> Lowered:
    """Paired sides stay paired, under a key that says which side a row is from."""
    if not plan.properties.updates:
        return _appending_union(plan, sides)
    if plan.properties.snapshots and all(PAIR in rows.schema.names for rows in sides):
        return _paired_union(plan, sides)
    return _concatenated(plan, [signed(rows) for rows in sides])


def _cast(rows: Lowered, schema: pa.Schema) -> Lowered:
    if rows.schema.equals(schema):
        return rows
    casts = ", ".join(f"{quote(field.name)}::{sql_type(field.type)} AS {quote(field.name)}" for field in schema)
    reads = frozenset(visible(rows.schema).names)
    return rows.project(Projection("union", f"SELECT {casts} FROM {ROWS}", schema, reads, frozenset()), "cast")


def _appending_union(plan: nodes.Union, sides: Sequence[Lowered]) -> Lowered:
    by_partition, alike = any(map(has_source_partitions, sides)), []
    for rows in sides:
        if TIME in rows.schema.names and not plan.properties.timed:
            schema = rows.schema.remove(rows.schema.get_field_index(TIME))
            sql, passes = f"SELECT {quote_all(schema.names)} FROM {ROWS}", frozenset(visible(schema).names)
            rows = rows.project(Projection("union", sql, schema, frozenset(), passes), "drop event time")
        if by_partition and not has_source_partitions(rows):
            rows = Lowered(NoSourcePartition(rows.node), rows.schema.append(SOURCE_PARTITION))
        alike.append(rows)
    return _concatenated(plan, alike)


def _concatenated(plan: nodes.Union, sides: Sequence[Lowered]) -> Lowered:
    schema = with_hidden(plan.schema, sides[0])
    parents = [_cast(rows, schema).node for rows in sides]
    return Lowered(
        Transform("union", parents, lambda batch, *both: union_tables(both), needs=lambda need, _: need), schema
    )


def _paired_union(plan: nodes.Union, sides: Sequence[Lowered]) -> Lowered:
    left, right = (_cast(rows, with_hidden(plan.schema, rows)) for rows in sides)
    schema, shares_keys = changelog.united_schema(left.schema, right.schema)
    # Steps that save a digest of the key are backfilled if it is made in another way than they saved it.
    fingerprint = "key by side, in shared columns" if shares_keys else None
    parents = [
        rows.map("key by side", functools.partial(changelog.as_side, schema, is_right), schema, None, fingerprint).node
        for rows, is_right in ((left, False), (right, True))
    ]
    return Lowered(Transform("union", parents, lambda batch, *both: union_tables(both, changelog.concat_pairs)), schema)
