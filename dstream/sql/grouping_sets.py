"""ROLLUP, CUBE and GROUPING SETS.

Each row is repeated for each set, with nulls for the keys that the set lacks, and one step groups them all. The empty
set has a row even when there is no input, so it is an aggregate of its own.
"""

import dataclasses
from collections.abc import Collection, Sequence

from dstream.expr.calls import bare, reference
from dstream.expr.syntax import Tree, is_aggregate, walk
from dstream.expr.trees import cast, column_of, columns_in, filled
from dstream.graph.graph import digest
from dstream.operators.aggregate.plan import Copies
from dstream.planner import nodes
from dstream.sql.errors import refuse_clock, unsupported
from dstream.sql.grouping import grouped, substituted
from dstream.sql.relations import Column, Relation, fresh, name_for
from dstream.sql.set_operations import union
from dstream.sql.subqueries import Subqueries

MOST_SETS = 4096


def with_own_columns(source: Relation) -> Relation:
    """Copy any column that a table shows under several names, as a set may have one of them and lack another."""
    items, columns, seen = {name: reference(name) for name in source.names}, [], set()
    for column in source.columns:
        if (name := column_of(column.value)) and (column.table, name) in seen:
            items[copy := fresh(name, items)] = column.value
            column = dataclasses.replace(column, value=reference(copy))
        seen.add((column.table, name))
        columns.append(column)
    return source.projected(items).but(columns=columns)


def grouped_by_sets(
    source: Relation, keys: Sequence[Tree], sets: Sequence[Sequence[int]], trees: Sequence[Tree], subqueries: Subqueries
) -> tuple[Relation, list[Tree]]:
    """As `grouped`, for each of the `sets` of places in `keys`. `trees` may call `grouping()`."""
    marks = {bare(node): node for node in walk(list(trees)) if node["type"] == "GROUPING_FUNCTION"}
    if len(sets) < 2 and not marks:
        return grouped(source, keys, trees, subqueries, expires=True)
    if len(sets) > MOST_SETS:
        raise unsupported("GROUP BY", f"it has over {MOST_SETS:,} grouping sets", "List those that you need.")
    by_text = {bare(key): key for key in sorted(keys, key=bare)}
    members = sorted(sorted({bare(keys[at]) for at in places}) for places in sets) if sets[1:] else [[*by_text]]
    if any(key["class"] == "CONSTANT" and any(text not in own for own in members) for text, key in by_text.items()):
        raise unsupported("GROUP BY", "a constant is in only some sets", "Make it a column, in a subquery of FROM.")
    calls = list({bare(node): node for node in walk(list(trees)) if is_aggregate(node)}.values())
    numbers = {number: own for number, own in enumerate(members) if own}
    parts = [_by_keys(source, by_text, numbers, calls, subqueries)] if numbers else []
    kinds = parts[0].kinds(*_values(parts[0])[: len(by_text)]) if parts else []
    for empty in range(len(members) - len(numbers)):  # They sort first.
        total, values = grouped(source, [], calls, subqueries)
        parts.append(_showing(total, [*(cast(filled("NULL"), kind) for kind in kinds), filled(str(empty)), *values]))
    rows = union(parts) if parts[1:] else parts[0]
    values = _values(rows)
    held, number, results = values[: len(by_text)], values[len(by_text)], values[len(by_text) + 1 :]
    masks = {text: [_mask(mark, own) for own in members] for text, mark in marks.items()}
    items, made = {name: reference(name) for name in rows.names}, {}
    for text, mark in marks.items():
        made[text] = reference(name := fresh(name_for(mark), items))
        items[name] = cast(filled(f"{masks[text]}[x + 1]", x=number), "BIGINT")
    rows, held = rows.projected(items).storing(held)
    # The keys are unique together with any selected calls of grouping() that tell the sets apart.
    selected = list(dict.fromkeys(bare(tree) for tree in trees if tree["type"] == "GROUPING_FUNCTION"))
    if rows.updates and len(set(zip(*(masks[text] for text in selected), strict=True))) == len(members):
        key = tuple(str(column_of(value)) for value in [*held, *(made[text] for text in selected)])
        rows = rows.then(nodes.UniqueKey(rows.stream, key))
    replaced = [*by_text.values(), *marks.values(), *calls]
    return rows, substituted(trees, replaced, [*held, *made.values(), *results], "GROUP BY")


def _by_keys(
    source: Relation, keys: dict[str, Tree], sets: dict[int, list[str]], calls: list[Tree], subqueries: Subqueries
) -> Relation:
    """The groups of the numbered sets, with their keys, the number of their set, and the results of the calls."""
    refuse_clock("GROUP BY", list(keys.values()))
    source, trees = subqueries.attached(source, [*keys.values(), *calls])
    values, calls = dict(zip(keys, trees, strict=False)), trees[len(keys) :]
    holders = {text: [number for number, own in sets.items() if text in own] for text in keys}
    optional = [text for text in keys if len(holders[text]) < len(sets)]
    kept = [name for name in source.names if name in columns_in(*trees) or source.stream.properties.timed]
    source, stored = source.storing([values[text] for text in optional], kept)
    # Saved groups are known by this name, so it changes with what the numbers mean.
    number = reference(name := fresh(f"set {digest(str(sets))[:6]}", source.names))
    items = {own: reference(own) for own in source.names}
    source = source.projected({**items, name: filled(f"unnest({list(sets)})" if len(sets) > 1 else str(min(sets)))})
    items[name] = number
    for text, value in zip(optional, stored, strict=True):
        values[text] = reference(own := fresh(f"{name_for(value)} or null", items))
        items[own] = filled(f"CASE WHEN n IN ({str(holders[text])[1:-1]}) THEN x END", n=number, x=value)
    by, copies = [*values.values(), number], Copies(name, min(sets), tuple(kept))
    return _showing(*grouped(source.projected(items), by, [*by, *calls], subqueries, expires=True, copies=copies))


def _mask(mark: Tree, members: Collection[str]) -> int:
    """The value of `grouping(...)` in a set: a bit for each argument, which is 1 if the set lacks that key."""
    return sum((bare(key) not in members) << at for at, key in enumerate(reversed(mark["children"])))


def _showing(rows: Relation, values: Sequence[Tree]) -> Relation:
    return rows.but(columns=[Column("", "", value) for value in values])


def _values(rows: Relation) -> list[Tree]:
    return [column.value for column in rows.columns]
