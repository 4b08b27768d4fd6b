"""Rewrites a query with parameters into one that gives its rows for all their values at once, each with its keys.

If the parameters are used only in equalities of WHERE, the other sides of those are the keys. Otherwise the query also
reads a domain, which has a row for each distinct value of the parameters (Neumann and Kemper, "Unnesting Arbitrary
Queries"). A rewrite goes one level deep: what is nested reads the domain's columns as its own outer query's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dstream.expr.calls import bare, has, reference, rewrite
from dstream.expr.syntax import Expression, Tree, is_aggregate, parse_query, select_node, walk
from dstream.expr.trees import columns_in, conjunction, conjuncts, filled, readings, whole_number
from dstream.sql.conditions import factored
from dstream.sql.errors import unsupported
from dstream.sql.subqueries.scopes import parameters_in, with_name
from dstream.sql.tables import subquery

KEY = "outer key"
"""The domain's column that tells its rows apart, and how the names of a rewritten query's keys begin."""

_AFTER_GROUPING = ("select_list", "having", "qualify", "modifiers")
_UNGROUPED: Tree = {"group_sets": [], "aggregate_handling": "STANDARD_HANDLING", "having": None}


@dataclass(frozen=True)
class Domain:
    """`name` is what FROM reads it by. It has `KEY` and the `parameters`, of which the `groupable` can be keys."""

    name: str
    parameters: Sequence[str]
    groupable: Sequence[str]


def named_table(name: str) -> Tree:
    """The item of FROM that reads this name."""
    return {**parse_query("FROM t", "sql")["from_table"], "table_name": name, "alias": name}


def cross_joined(left: Tree, right: Tree) -> Tree:
    """Two items of FROM as one. `left` is joined first, so that each part of `right` can read it."""
    if right["type"] == "EMPTY":
        return left
    if (
        right["type"] == "JOIN"
        and right["join_type"] in ("INNER", "LEFT", "SEMI", "ANTI")
        and right["ref_type"] != "ASOF"
    ):
        return {**right, "left": cross_joined(left, right["left"])}
    return {**parse_query("FROM a, b", "sql")["from_table"], "left": left, "right": right}


def modifier(query: Tree, kind: str) -> Tree:
    """A query's DISTINCT, ORDER or LIMIT, or nothing."""
    return next((found for found in query["modifiers"] if found["type"] == f"{kind}_MODIFIER"), {})


def without_order(query: Tree, *, for_existence: bool) -> Tree:
    """The query without the modifiers that cannot change which rows it has, or else whether it has any."""
    limit = modifier(query, "LIMIT")
    count = whole_number(limit["limit"]) if limit and limit["limit"] and not limit["offset"] else None
    keeps_all = not limit or (count and limit["limit_type"] == "ROW_COUNT" and (for_existence or is_total(query)))
    if not (keeps_all and query["modifiers"]):
        return query
    if for_existence:
        return {**query, "modifiers": []}
    distinct = modifier(query, "DISTINCT")
    return query if distinct.get("distinct_on_targets") else {**query, "modifiers": [distinct] if distinct else []}


def is_plain(query: Tree) -> bool:
    """Whether a query gives one row for each row of its FROM that meets its WHERE, which can be tested alone."""
    if query["type"] != "SELECT_NODE":
        return False
    items = query["select_list"]
    has_clauses = any(query[key] for key in ("modifiers", "group_sets", "having", "qualify"))
    uses_aliases = {item["alias"].lower() for item in items} & set(map(str.lower, columns_in(query["where_clause"])))
    is_grouped = query["aggregate_handling"] != "STANDARD_HANDLING" or any(map(is_aggregate, walk(items)))
    return _is_row_wise(items) and not (has_clauses or uses_aliases or is_grouped)


def is_total(query: Tree) -> bool:
    """Whether a query aggregates with no keys, and so makes one row even of none."""
    if query["type"] != "SELECT_NODE" or query["group_expressions"]:
        return False
    if query["aggregate_handling"] != "STANDARD_HANDLING":
        return all(_aggregates(item) or not _reads_columns(item) for item in query["select_list"])
    return bool(query["group_sets"] or query["having"] or _aggregates([query[key] for key in _AFTER_GROUPING]))


def split_total(query: Tree) -> tuple[Tree, Tree]:
    """A total as a query of its aggregates alone, and a query of the rest, which reads those by their aliases."""
    calls = _aggregates([query[key] for key in _AFTER_GROUPING]) or [filled("count(*)")]
    named = {bare(call): {**call, "alias": f"aggregate {at}"} for at, call in enumerate(calls)}
    rest = {
        key: rewrite(query[key], lambda node: reference(named[bare(node)]["alias"]) if is_aggregate(node) else None)
        for key in _AFTER_GROUPING
    }
    items = [*map(with_name, query["select_list"], rest["select_list"])]
    inner = select_node(select_list=[*named.values()], **{key: query[key] for key in ("from_table", "where_clause")})
    return inner, {**query, **rest, **_UNGROUPED, "select_list": items, "where_clause": rest["having"]}


def is_one_row(rest: Tree) -> bool:
    """Whether the rest of a total is only expressions of its aggregates."""
    return _is_row_wise(rest["select_list"]) and not any(rest[key] for key in ("where_clause", "qualify", "modifiers"))


def split_where(query: Tree) -> tuple[Tree, list[Tree]]:
    """A SELECT without those conditions of its WHERE that read parameters, and those."""
    conditions = factored(conjuncts(query["where_clause"]))
    own = [condition for condition in conditions if not parameters_in(condition)]
    return {**query, "where_clause": conjunction(own) if own else None}, [*filter(parameters_in, conditions)]


def by_equalities(query: Tree) -> tuple[Tree, list[Tree], list[Tree]] | None:
    """The rewritten query, what each of its keys must equal, and conditions on the parameters alone, if those do."""
    if query["type"] != "SELECT_NODE" or len(query["group_sets"]) > 1:
        return None
    rest, conditions = split_where(query)
    if parameters_in(rest) or has({"": conditions}, "SUBQUERY"):
        return None
    keys, values, tests = [], [], []
    for condition in conditions:
        sides = [(x, y) for x, sign, y in readings(condition) if sign == "=" and not parameters_in(x)]
        if not _reads_columns(condition):
            tests.append(condition)
        elif sides and not _reads_columns(sides[0][1]):
            keys.append(sides[0][0])
            values.append(sides[0][1])
        else:
            return None
    return _keyed(rest, keys), values, tests


def by_domain(query: Tree, domain: Domain, *, has_empty_groups: bool = True) -> Tree:
    """The rewritten query, with one key. Without `has_empty_groups`, a total has no row where it has no input."""
    if query["type"] != "SELECT_NODE" and not query["modifiers"]:
        return {**query, "children": [by_domain(child, domain) for child in query["children"]]}
    if query["type"] != "SELECT_NODE":
        query = select_node(from_table=subquery({**query, "modifiers": []}), modifiers=query["modifiers"])
    if has_empty_groups and is_total(query):
        aggregates, rest = split_total(query)
        query = {**rest, "from_table": subquery(aggregates)}
    if query["group_expressions"] and [] in query["group_sets"]:
        raise unsupported(
            "ROLLUP, CUBE or an empty grouping set in a correlated subquery",
            "its grand total would be missing where no row matches",
            "Write the grand total as another part of a UNION ALL.",
        )
    hidden = [KEY, *domain.parameters]
    items = [
        {**item, "exclude_list": [*item["exclude_list"], *hidden]} if item["class"] == "STAR" else item
        for item in query["select_list"]
    ]
    table = cross_joined(named_table(domain.name), query["from_table"])
    later = parameters_in([query[key] for key in _AFTER_GROUPING])
    also = [reference(name) for name in domain.groupable if name in later]
    return _keyed({**query, "select_list": items, "from_table": table}, [reference(KEY)], also)


def _keyed(query: Tree, keys: list[Tree], also: Sequence[Tree] = ()) -> Tree:
    """A SELECT in which each clause works on the rows of each key apart. It groups by `also` too, if it groups."""
    if not keys:
        return query

    def partitioned(node: Tree) -> Tree | None:
        return {**node, "partitions": [*node["partitions"], *keys]} if node["class"] == "WINDOW" else None

    changed = {key: rewrite(query[key], partitioned) for key in _AFTER_GROUPING}
    listed = [{**key, "alias": f"{KEY} {at}"} for at, key in enumerate(keys)]
    changed["select_list"] = [*map(with_name, query["select_list"], changed["select_list"]), *listed]
    names = [reference(item["alias"]) for item in listed]
    for part in changed["modifiers"]:
        if part.get("distinct_on_targets"):
            part["distinct_on_targets"] += names
        if part["type"] == "LIMIT_MODIFIER":
            part["keys"] = len(keys)  # The limit is for each value of that many last columns.
    if query["aggregate_handling"] == "STANDARD_HANDLING" and (query["group_sets"] or is_total(query)):
        changed["group_expressions"] = [*query["group_expressions"], *keys, *also]
        places = range(len(query["group_expressions"]), len(changed["group_expressions"]))
        changed["group_sets"] = [[*own, *places] for own in query["group_sets"] or [[]]]
    return {**query, **changed}


def _aggregates(tree: Any) -> list[Tree]:
    """The calls of aggregates, but for those in subqueries."""
    if isinstance(tree, list):
        return [call for part in tree for call in _aggregates(part)]
    if not isinstance(tree, dict):
        return []
    is_call = "class" in tree and is_aggregate(tree)
    return [tree] if is_call else _aggregates([part for key, part in tree.items() if key != "subquery"])


def _is_row_wise(items: list[Tree]) -> bool:
    return not any(has(item, "WINDOW", "SUBQUERY") or Expression("", item).makes_rows for item in items)


def _reads_columns(tree: Tree) -> bool:
    return any(node["class"] == "COLUMN_REF" and not parameters_in(node) for node in walk(tree))
