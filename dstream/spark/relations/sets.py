"""Unions, the other set operations, and the removal of duplicates."""

from collections.abc import Sequence
from dataclasses import replace

from dstream.core import codes
from dstream.graph.global_watermark import TimeColumn
from dstream.planner import nodes, structured
from dstream.spark.errors import analysis, unsupported
from dstream.spark.expressions import tree
from dstream.spark.expressions.casts import cast
from dstream.spark.expressions.coercion import common_type, contains, parts_of
from dstream.spark.expressions.resolver import resolve
from dstream.spark.expressions.values import NULL, Attribute, Value, value_of
from dstream.spark.relations.ordering import NUMBERED, per_batch
from dstream.spark.relations.relation import Query, Relation, delay_of, stored, stored_apart
from dstream.spark.relations.selection import project
from dstream.spark.relations.time_windows import time_path, under_one_watermark
from dstream.spark.sql import types as T


def union(left: Relation, right: Relation) -> Relation:
    """The rows of both, whose columns are matched by position."""
    sides, attributes = _aligned(left, right, "union")
    sides = under_one_watermark(*sides)
    return Relation(left.session, "union", "union", attributes, lambda query, *both: nodes.Union(*both), sides)


def union_by_name(left: Relation, right: Relation, allows_missing: bool) -> Relation:
    """The same, by name. A column that one side lacks may be null there."""
    ours, theirs = ({each.name.lower(): each for each in side.shown} for side in (left, right))
    if len(ours) < len(left.shown) or len(theirs) < len(right.shown):
        raise analysis(codes.DUPLICATE_COLUMN, "unionByName needs columns whose names differ.")
    if not allows_missing and (odd := sorted(ours.keys() ^ theirs.keys())):
        cause = f"Only one side of unionByName has {', '.join(odd)}."
        raise analysis(codes.INCOMPATIBLE_UNION, cause, "Pass allowMissingColumns=True to fill the other with nulls.")
    for name in (name for name in ours if name in theirs and _fields(ours[name].type) != _fields(theirs[name].type)):
        raise unsupported(f"unionByName of structs whose fields differ, as those of {name} do")

    def ordered(side: Relation, own: dict[str, Attribute]) -> Relation:
        null, every = tree.Literal(None, NULL), {**theirs, **ours}
        listed = [value_of(own[n]) if n in own else tree.Alias(null, (every[n].name,)) for n in {**ours, **theirs}]
        return project(side, [resolve(node, side.scope) for node in listed], "unionByName")

    return union(ordered(left, ours), ordered(right, theirs))


def set_operation(left: Relation, right: Relation, operator: str) -> Relation:
    """`INTERSECT` or `EXCEPT`, perhaps with `ALL`."""
    label = operator.lower()
    sides, attributes = _aligned(left, right, label)
    _check_comparable(attributes, label)
    for at, (ours, theirs) in enumerate(zip(left.shown, right.shown, strict=True)):
        attributes[at] = replace(attributes[at], nullable=ours.nullable and (theirs.nullable or "except" in label))
    sql, keys = f"SELECT * FROM t0 {operator} SELECT * FROM t1", [[each.sql for each in attributes]] * 2
    return Relation(
        left.session,
        "batch only",
        label,
        attributes,
        lambda _, *both: structured.PerBatch(both, sql, keys, label),
        sides,
    )


def drop_duplicates(relation: Relation, names: Sequence[str] | None, *, within_watermark: bool = False) -> Relation:
    """The first row for each value of some columns, by default all."""
    keys = relation.shown if names is None else [each for name in names for each in _named(relation, name)]
    keys = list({each.sql: each for each in keys}.values())
    label, by = f"dropDuplicates({', '.join(each.name for each in keys)})", [each.sql for each in keys] or ["true"]
    _check_comparable(keys, "dropDuplicates")
    if not relation.is_streaming:
        if within_watermark:
            raise analysis(codes.UNSUPPORTED_QUERY, "dropDuplicatesWithinWatermark needs a streaming DataFrame.")
        first = f"_ds_place = min(_ds_place) OVER (PARTITION BY {', '.join(by)})"
        sql = f"SELECT * EXCLUDE (_ds_place) FROM {NUMBERED} QUALIFY {first} ORDER BY _ds_place"
        return per_batch(relation, "distinct", label, sql, by, combines=True)
    time = next((each for each in (*keys, *relation.attributes) if delay_of(each) is not None), None)
    expires = within_watermark or (time is not None and time in keys)

    def plan(query: Query, rows: nodes.PlanNode) -> nodes.PlanNode:
        if time is None and within_watermark:
            raise analysis(codes.MISSING_WATERMARK, "dropDuplicatesWithinWatermark needs withWatermark before it.")
        if time is not None:
            rows = structured.AssignTime(rows, TimeColumn(time_path(time), 0, 0, keeps_nulls=True), label)
        columns = list(map(stored, keys))
        if time is None or not expires:
            return nodes.Distinct(rows, columns)
        return structured.Deduplicate(rows, columns, (delay_of(time) or 0) if within_watermark else 0)

    return relation.then("deduplicate", label, plan, detail=expires)


def _named(relation: Relation, name: str) -> list[Attribute]:
    if found := [each for each in relation.shown if each.name.lower() == name.lower()]:
        return found
    names = ", ".join(each.name for each in relation.shown)
    raise analysis(codes.COLUMN_NOT_FOUND, f"There is no column {name!r}.", f"The columns are: {names}.")


def _fields(kind: T.DataType) -> list[object]:
    names = [name.lower() for name in kind.names] if isinstance(kind, T.StructType) else []
    return [*names, *filter(None, map(_fields, parts_of(kind)))]


def _check_comparable(columns: Sequence[Attribute], step: str) -> None:
    for each in (each for each in columns if contains(each.type, T.MapType)):
        raise analysis(codes.UNSUPPORTED_TYPE, f"{step} cannot compare {each.name}, which holds a map.")


def _aligned(left: Relation, right: Relation, step: str) -> tuple[tuple[Relation, ...], list[Attribute]]:
    """Both sides with the left one's names and with common types, and those columns."""
    if len(left.shown) != len(right.shown):
        cause = f"{step} needs the same number of columns on both sides, not {len(left.shown)} and {len(right.shown)}."
        raise analysis(codes.INCOMPATIBLE_UNION, cause)
    scope, attributes = left.scope, []
    for ours, theirs in zip(left.shown, right.shown, strict=True):
        kind = common_type([ours.type, theirs.type], scope.ansi)
        if kind is None and len(parts_of(ours.type)) == len(parts_of(theirs.type)) > 0:
            kind = ours.type if parts_of(ours.type) == parts_of(theirs.type) else None
        if kind is None:
            both = f"{ours.type.simpleString()} on one side and {theirs.type.simpleString()} on the other"
            raise analysis(codes.INCOMPATIBLE_UNION, f"{step} has {ours.name} as {both}.", "Cast them to one type.")
        attributes.append(replace(ours, type=kind, nullable=ours.nullable or theirs.nullable))
    attributes = stored_apart(attributes)

    def converted(side: Relation) -> list[Value]:
        return [cast(value_of(old), new.type, scope) for old, new in zip(side.shown, attributes, strict=True)]

    return tuple(project(side, converted(side), step, attributes) for side in (left, right)), attributes
