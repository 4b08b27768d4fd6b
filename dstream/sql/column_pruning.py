"""Which columns of a CTE or a subquery in FROM are ever read, so that its joins need save no others.

This goes by names alone, before anything is bound, so it may count a column as read that is not.
"""

import re
from collections.abc import Collection
from typing import Any

from dstream.expr.syntax import Expression, Tree, is_aggregate, walk
from dstream.expr.trees import column_of, function_of
from dstream.sql.macros import WINDOW_FUNCTIONS
from dstream.sql.validator import ValidatedQuery, parts_of


def columns_used(query: ValidatedQuery) -> dict[int, set[str]]:
    """By the `id` of each SELECT that can do without its other columns, the stems of the names that are read of it."""
    ctes = [entry["value"] for _, entry in query.ctes.values()]
    used: dict[int, set[str] | None] = {id(cte["query_node"]): None for cte in ctes if cte["aliases"]}

    def visit(node: Tree) -> None:
        if node["type"] == "SELECT_NODE":
            if not _can_narrow(node):
                used[id(node)] = None
            names = _names_read(node, used.get(id(node)))
            for item in _tables(node["from_table"]):
                if inner := _query_of(item, query):
                    before = used.get(id(inner), set())
                    is_all = names is None or before is None or item["column_name_alias"]
                    used[id(inner)] = None if is_all else {*(names or ()), *(before or ())}
        for inner in _queries_in([value for key, value in node.items() if key != "cte_map"]):
            visit(inner)

    for node in (query.root, *(cte["query_node"] for cte in reversed(ctes))):
        visit(node)  # All readers of a CTE come before it.
    return {key: names for key, names in used.items() if names is not None}


def narrowed(select: Tree, used: Collection[str]) -> Tree:
    """A SELECT without the items that neither its readers nor its own clauses name. Stars stay."""
    named = {*used, *_words(select)}

    def is_used(item: Tree) -> bool:
        name = item["alias"] or item.get("column_names", [""])[-1]
        return not name or stem(name) in (named if item["alias"] else used)

    return {**select, "select_list": [*filter(is_used, select["select_list"])] or select["select_list"][:1]}


def stem(name: str) -> str:
    """A name without what a subquery adds to tell repeated ones apart."""
    return re.sub(r"(_\d+)+$", "", name.lower())


def _can_narrow(select: Tree) -> bool:
    """Whether its rows are the same with fewer columns, and nothing in it counts their places."""
    items = [Expression("", item) for item in select["select_list"]]
    has_clauses = select["modifiers"] or select["group_sets"] or select["aggregate_handling"] != "STANDARD_HANDLING"
    is_plain = all(_is_plain_star(item.tree) or not (item.has_star or item.makes_rows) for item in items)
    return is_plain and not has_clauses and not any(map(is_aggregate, walk(select["select_list"])))


def _is_plain_star(item: Tree) -> bool:
    changes = ("columns", "expr", "exclude_list", "qualified_exclude_list", "replace_list", "rename_list")
    return item["class"] == "STAR" and not any(item[key] for key in changes)


def _names_read(select: Tree, used: set[str] | None) -> set[str] | None:
    """The stems of what a SELECT may read of its FROM, unless that is everything."""
    has_star = any(node["class"] == "STAR" for node in walk(select["select_list"]))
    if (has_star and used is None) or any(part.get("ref_type") == "NATURAL" for part in parts_of(select["from_table"])):
        return None
    return _words(select) | (used if used and has_star else set())


def _words(select: Tree) -> set[str]:
    keys = ("column_names", "using_columns")
    parts = list(parts_of([value for key, value in select.items() if key != "cte_map"]))
    paths = [part.get(key, ()) for part in parts for key in keys]
    paths += [[part.get("relation_name", ""), *part.get("qualified_name", {}).get("path", ())[:-1]] for part in parts]
    return {stem(name) for path in paths for name in path}


def _tables(item: Tree) -> list[Tree]:
    return [*_tables(item["left"]), *_tables(item["right"])] if item["type"] == "JOIN" else [item]


def _query_of(item: Tree, query: ValidatedQuery) -> Tree | None:
    if item["type"] == "SUBQUERY":
        return item["subquery"]["node"]
    function, arguments = function_of(item.get("function", {"class": ""}))
    name = column_of(arguments[0]) if function in WINDOW_FUNCTIONS else item.get("table_name")
    return query.ctes[name][1]["value"]["query_node"] if name in query.ctes else None


def _queries_in(tree: Any) -> list[Tree]:
    """The outermost queries in a tree."""
    if isinstance(tree, dict) and tree.get("type") in ("SELECT_NODE", "SET_OPERATION_NODE"):
        return [tree]
    children = tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ()
    return [node for child in children for node in _queries_in(child)]
