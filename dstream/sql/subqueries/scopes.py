"""Which names in a subquery are the outer query's. Each becomes a parameter, so that the subquery stands alone."""

import functools
from collections.abc import Mapping
from typing import Any

from dstream.core.columns import PREFIX
from dstream.expr.calls import bare, has, reference, rewrite
from dstream.expr.database import CLOCK_WORDS, SqlError
from dstream.expr.syntax import Tree, is_aggregate, parse_query, select_node, walk
from dstream.expr.trees import columns_in, filled, function_of, varies
from dstream.graph.graph import digest
from dstream.planner.nodes import PlanNode
from dstream.sql.binder import Names, plain_call
from dstream.sql.errors import unsupported
from dstream.sql.macros import WINDOW_FUNCTIONS
from dstream.sql.relations import Column, Relation, told_apart
from dstream.sql.tables import StaticTables, subquery
from dstream.sql.validator import ValidatedQuery

_PARAMETER = f"{PREFIX}outer_"
_CLAUSES = ("where_clause", "group_expressions", "having", "qualify", "modifiers")

_Scope = dict[tuple[str, ...], Tree | None]
"""How the names in scope begin, in lower case: `(column,)`, `(table, column)`, or `(table, "")` for a whole row.

Each has its FROM, unless it is an alias or a lambda's parameter.
"""


def parameters_in(tree: Any) -> set[str]:
    """The parameters that a part of a subquery reads."""
    return {name for name in columns_in(tree) if name.startswith(_PARAMETER)}


def parameter_for(value: Tree) -> str:
    """The name that stands for a bound expression of the outer query."""
    return _PARAMETER + digest(bare(value))


def with_name(item: Tree, changed: Tree) -> Tree:
    """An item of a select list that has been changed, under the name that it had."""
    return changed if changed == item or item["class"] == "STAR" else {**changed, "alias": _name(item)}


class Scopes:
    """The names of the columns of any item of FROM, found without planning it. `made` are what rewrites read."""

    def __init__(self, validated: ValidatedQuery, inputs: Mapping[str, PlanNode], made: Mapping[str, Relation]) -> None:
        self._ctes, self._made = validated.ctes, made
        self._empty = StaticTables(validated, {name: given.schema.empty_table() for name, given in inputs.items()})
        self._named = {name: given.schema.names for name, given in inputs.items()}

    def closed(self, query: Tree, outer: Names) -> tuple[Tree, dict[str, Tree]]:
        """The query with parameters in place of what it reads of the `outer` one, and the bound value of each."""
        closer = _Closer(self, outer)
        closed = closer.query(query, {})
        return (closed, dict(sorted(closer.values.items()))) if closer.values else (query, {})

    def is_lateral(self, join: Tree) -> bool:
        """Whether the right side of a join reads the left."""
        if join["right"]["type"] == "BASE_TABLE":
            return False
        left, value = self.columns(join["left"]), filled("NULL")
        columns = [Column(table, name, value, starred=False) for table, name in left]
        columns += [Column("", name, value) for name in {name for _, name in left}]
        return bool(self.closed(select_node(from_table=join["right"]), Names(columns, lambda node, _: node))[1])

    def columns(self, item: Tree) -> list[tuple[str, str]]:
        """The table and the name of each column, in lower case."""
        if item["type"] == "JOIN":
            is_filter = item["join_type"] in ("SEMI", "ANTI")
            return self.columns(item["left"]) + ([] if is_filter else self.columns(item["right"]))
        if item["type"] == "EMPTY":
            return []
        table, given = item["alias"] or item.get("function", {}).get("function_name", ""), item.get("column_name_alias")
        if item["type"] == "BASE_TABLE":
            names = self._of_named(item["table_name"])
        elif item["type"] == "SUBQUERY":
            names = self._of_query(item["subquery"]["node"])
        else:
            names = self.described(select_node(from_table=item)) or [table]
        return [(table.lower(), name.lower()) for name in told_apart([*(given or ()), *names[len(given or ()) :]])]

    def _of_named(self, name: str) -> list[str]:
        if name in self._made:
            return [column.name for column in self._made[name].columns]
        if name not in self._named:
            cte = self._ctes[name][1]["value"]
            self._named[name] = [*cte["aliases"], *self._of_query(cte["query_node"])[len(cte["aliases"]) :]]
        return self._named[name]

    def _of_query(self, node: Tree) -> list[str]:
        if node["type"] != "SELECT_NODE":
            children = node["children"] if node["setop_type"] == "UNION_BY_NAME" else node["children"][:1]
            return [name for child in children for name in self._of_query(child)]
        names = []
        for item in node["select_list"]:
            if not (starred := self._starred(item, node) if item["class"] == "STAR" else [_name(item)]):
                return self.described(node)
            names += starred
        return names

    def _starred(self, star: Tree, select: Tree) -> list[str]:
        """What a star stands for, unless it takes more than the names of tables to say."""
        if star["columns"] or star["expr"]:
            return []
        gone = {("", name.lower()) for name in star["exclude_list"]} | set(map(_pair, star["qualified_exclude_list"]))
        renames = {_pair(entry["key"]): entry["value"] for entry in star["rename_list"]}
        return [
            renames.get((table, name)) or renames.get(("", name), name)
            for table, name in self.columns(select["from_table"])
            if star["relation_name"].lower() in ("", table) and not gone & {(table, name), ("", name)}
        ]

    def described(self, node: Tree) -> list[str]:
        """DuckDB's names, which it gives only if the query reads nothing of an outer one."""
        try:
            return [name for name, _ in self._empty.types(node)]
        except SqlError:
            return []


class _Closer:
    """A CTE that reads the outer query is written out where it is used, as a CTE is compiled on its own."""

    def __init__(self, scopes: Scopes, outer: Names) -> None:
        self._scopes, self._outer = scopes, outer
        self._inlined: dict[str, Tree] = {}
        self.values: dict[str, Tree] = {}

    def query(self, node: Tree, scope: _Scope) -> Tree:
        for entry in node["cte_map"]["map"]:
            if parameters_in(body := self.query(entry["value"]["query_node"], scope)):
                self._inlined[entry["key"]] = select_node(from_table=subquery(body, "", entry["value"]["aliases"]))
        node = {**node, "cte_map": {"map": [cte for cte in node["cte_map"]["map"] if cte["key"] not in self._inlined]}}
        if node["type"] != "SELECT_NODE":
            return {**node, "children": [self.query(child, scope) for child in node["children"]]}
        table, items = self._item(node["from_table"], scope), []
        scope = scope | self._scope(node["from_table"])
        for item in node["select_list"]:
            items.append(with_name(item, changed) if parameters_in(changed := self._values(item, scope)) else item)
            scope.setdefault((item["alias"].lower(),))
        clauses = {key: self._values(node[key], scope) for key in _CLAUSES}
        return {**node, **clauses, "from_table": table, "select_list": items}

    def _scope(self, item: Tree) -> _Scope:
        columns = self._scopes.columns(item)
        return {path: item for table, name in columns for path in ((name,), (table, name), (table, ""))}

    def _item(self, item: Tree, scope: _Scope) -> Tree:
        match item["type"]:
            case "JOIN":
                beside = scope | self._scope(item["left"])
                left, right = self._item(item["left"], scope), self._item(item["right"], beside)
                condition = self._values(item["condition"], beside | self._scope(item["right"]))
                return {**item, "left": left, "right": right, "condition": condition}
            case "BASE_TABLE" if item["table_name"] in self._inlined:
                return subquery(self._inlined[item["table_name"]], item["alias"], item["column_name_alias"])
            case "SUBQUERY":
                return {**item, "subquery": {**item["subquery"], "node": self.query(item["subquery"]["node"], scope)}}
            case "EXPRESSION_LIST" if parameters_in(rows := self._values(item["values"], scope)):
                named = [[{**value, "alias": f"col{at}"} for at, value in enumerate(row)] for row in rows]
                parts = [select_node(select_list=row) for row in named]
                union = {**parse_query("SELECT 1 UNION ALL SELECT 1", "sql"), "children": parts}
                return subquery(union if parts[1:] else parts[0], item["alias"])
            case "TABLE_FUNCTION" if (function := function_of(item["function"])[0]) not in WINDOW_FUNCTIONS:
                call = self._values(item["function"], scope)
                if parameters_in(call) and function != "unnest" and item["with_ordinality"] == "WITHOUT_ORDINALITY":
                    rows = select_node(select_list=[{**filled("unnest(x)", x=call), "alias": function}])
                    return subquery(rows, item["alias"] or function, item["column_name_alias"])
                return {**item, "function": call}
        return item

    def _values(self, tree: Any, scope: _Scope) -> Any:
        return rewrite(tree, functools.partial(self._value, scope))

    def _value(self, scope: _Scope, node: Tree) -> Tree | None:
        match node["class"]:
            case "COLUMN_REF":
                return self._parameter(node) if self._is_outer(node, scope) else node
            case "SUBQUERY":
                inner = {**node["subquery"], "node": self.query(node["subquery"]["node"], scope)}
                return {**node, "child": self._values(node["child"], scope), "subquery": inner}
            case "LAMBDA" if node["syntax_type"] == "LAMBDA_KEYWORD":
                own: _Scope = {(name.lower(),): None for name in columns_in(node["lhs"])}
                return {**node, "expr": self._values(node["expr"], scope | own)}
            case "FUNCTION" | "WINDOW":
                call = plain_call(node)
                if is_aggregate(call) and not has(call, "SUBQUERY"):
                    columns = [part for part in walk(call) if part["class"] == "COLUMN_REF"]
                    if columns and all(self._is_outer(column, scope) for column in columns):
                        return self._parameter(call)  # It sums up the outer query's rows.
                return {key: self._values(value, scope) for key, value in call.items()}
        return None

    def _is_outer(self, column: Tree, scope: _Scope) -> bool:
        path = (*map(str.lower, column["column_names"]), "")
        if path[:2] in scope or (path[0] in CLOCK_WORDS and not self._outer.column(path)):
            return False
        if path[:1] not in scope:
            return self._outer.knows(column)
        # With a column `n` here and a table `n` outside, `n.k` is that table's unless the column has such a field.
        item, is_table = scope[path[:1]], self._outer.has_qualified(path)
        return is_table and not (item and self._scopes.described(select_node(select_list=[column], from_table=item)))

    def _parameter(self, node: Tree) -> Tree:
        if varies(value := self._outer.bind(node)):
            raise unsupported(
                f"{bare(node)} in a subquery",
                "its value would depend on the batch",
                "Select it in a CTE, so that each row has it as a column.",
            )
        self.values[name := parameter_for(value)] = value
        return reference(name)


def _name(item: Tree) -> str:
    return item["alias"] or (item["column_names"][-1] if item["class"] == "COLUMN_REF" else bare(item))


def _pair(entry: Tree) -> tuple[str, str]:
    return entry["table"].lower(), entry["column"].lower()
