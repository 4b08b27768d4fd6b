"""UNION, EXCEPT and INTERSECT. The last two count each row's copies on either side, so nulls match as in GROUP BY."""

import functools
from collections.abc import Sequence

from dstream.expr.calls import bare, has, reference
from dstream.expr.queries import column_types
from dstream.expr.syntax import Tree, select_node
from dstream.expr.trees import cast, column_of, filled
from dstream.planner import nodes
from dstream.planner.nodes import PlanNode
from dstream.planner.validate import checked
from dstream.sql.grouping import distinct, grouped
from dstream.sql.relations import Column, Relation, name_for, told_apart
from dstream.sql.subqueries import Subqueries
from dstream.sql.tables import subquery

_COPIES = {"EXCEPT": "ours - theirs", "INTERSECT": "least(ours, theirs)"}
_KEPT = {
    ("EXCEPT", False): "theirs = 0",
    ("EXCEPT", True): "ours > theirs",
    **dict.fromkeys([("INTERSECT", False), ("INTERSECT", True)], "ours > 0 AND theirs > 0"),
}


def combined(node: Tree, parts: list[Relation], subqueries: Subqueries) -> Relation:
    """The result of a set operation, given those of its queries."""
    kind, keeps_copies = node["setop_type"], node["setop_all"]
    if not kind.startswith("UNION"):
        return functools.reduce(functools.partial(_compared, kind, keeps_copies, subqueries), parts)
    result = union(parts, by_name=kind != "UNION")
    if keeps_copies:
        return result
    return _showing(result.columns, *distinct(result, [column.value for column in result.columns], subqueries))


def as_select(node: Tree) -> Tree:
    """A set operation with ORDER BY or LIMIT, as a SELECT of its result that has them."""

    def placed(order: Tree) -> Tree:
        position = None if node["setop_type"] == "UNION_BY_NAME" else _position(node, order["expression"])
        return {**order, "expression": filled(str(position))} if position else order

    modifiers = [{**m, "orders": [*map(placed, m["orders"])]} if "orders" in m else m for m in node["modifiers"]]
    return select_node(from_table=subquery({**node, "modifiers": []}), modifiers=modifiers)


def union(parts: list[Relation], *, by_name: bool = False) -> Relation:
    """All rows of the parts, in the types that they have in common."""
    places = [
        {column.name.lower() if by_name else at: column for at, column in enumerate(part.columns)} for part in parts
    ]
    first = {place: next(own[place] for own in places if place in own) for own in places for place in own}
    values = [[own[place].value if place in own else filled("NULL") for place in first] for own in places]
    found = [part.kinds(*own) for part, own in zip(parts, values, strict=True)]
    branches = (f"SELECT {', '.join(f'NULL::{kind}' for kind in own)}" for own in found)
    kinds = [kind for _, kind in column_types(" UNION ALL ".join(branches))]
    names = told_apart(name_for(column.value) for column in first.values())
    parts = [
        part.projected({n: v if was == k else cast(v, k) for n, v, was, k in zip(names, own, old, kinds, strict=True)})
        for part, own, old in zip(parts, values, found, strict=True)
    ]
    rows = _united([part.but(rows=nodes.as_stream(part.rows)).stream for part in parts])
    columns = [Column("", column.name, reference(name)) for name, column in zip(names, first.values(), strict=True)]
    return Relation(rows, columns, parts[0].casts)


def _united(parts: list[PlanNode]) -> PlanNode:
    """In halves, so that many parts make a shallow graph."""
    half = len(parts) // 2
    return checked(nodes.Union(_united(parts[:half]), _united(parts[half:]))) if half else parts[0]


def _compared(kind: str, keeps_copies: bool, subqueries: Subqueries, left: Relation, right: Relation) -> Relation:
    sides = [
        side.but(columns=[*side.columns, Column("", "", filled(is_left))])
        for side, is_left in ((left, "true"), (right, "false"))
    ]
    both = union(sides)
    *values, is_left = (column.value for column in both.columns)
    counts = [filled(f"count(*) FILTER ({test})", x=is_left) for test in ("x", "NOT x")]
    rows, (*values, ours, theirs) = grouped(both, values, [*values, *counts], subqueries)
    rows = rows.where([filled(_KEPT[kind, keeps_copies], ours=ours, theirs=theirs)])
    if keeps_copies:
        copies = filled(f"unnest(range({_COPIES[kind]}))", ours=ours, theirs=theirs)
        rows, (*values, _) = rows.storing([*values, copies], keep=())
    return _showing(left.columns, rows, values)


def _showing(columns: Sequence[Column], rows: Relation, values: list[Tree]) -> Relation:
    return rows.but(columns=[Column("", old.name, new) for old, new in zip(columns, values, strict=True)])


def _position(node: Tree, value: Tree) -> int | None:
    """Which column ORDER BY means, if it is not a name of the result, and is an item of one of the select lists."""
    lists, name = [select["select_list"] for select in _selects(node)], (column_of(value) or "").lower()
    if (
        value["class"] == "CONSTANT"
        or any(has(item, "STAR") for items in lists for item in items)
        or (name and name in map(_name, lists[0]))
    ):
        return None
    places = (
        at
        for items in lists
        for at, item in enumerate(items, 1)
        if (name and name == _name(item)) or bare(item).lower() == bare(value).lower()
    )
    return next(places, None)


def _name(item: Tree) -> str:
    return (item["alias"] or item.get("column_names", [""])[-1]).lower()


def _selects(node: Tree) -> list[Tree]:
    return [node] if node["type"] == "SELECT_NODE" else [one for child in node["children"] for one in _selects(child)]
