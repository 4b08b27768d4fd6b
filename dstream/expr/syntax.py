"""Users' SQL expressions, parsed by DuckDB: what they read and call, and their text made safe to embed."""

import copy
import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dstream.core import codes
from dstream.expr import udfs
from dstream.expr.database import CLOCK_WORDS, SqlError, fetch

Tree = dict[str, Any]

_AGGREGATE_MACROS = frozenset(
    [
        "weighted_avg",
        "wavg",
        "geomean",
        "geometric_mean",
        "variant_group_array",
        "json_group_array",
        "json_group_object",
        "json_group_structure",
    ]
)
_SPECIAL_FORMS = ("unlist", "grouping_id", "if", "ifnull")
_CLAUSES = ("where_clause", "having", "qualify", "sample", "modifiers", "group_expressions")


@dataclass(frozen=True)
class Expression:
    """One item of a select list. `text` is as the user wrote it, alias included."""

    text: str
    tree: Tree

    @property
    def alias(self) -> str:
        """The name after `AS`, or nothing."""
        return self.tree.get("alias", "")

    @property
    def sql(self) -> str:
        """The text, ended so that a trailing comment swallows nothing."""
        return f"{self.text}\n"

    @property
    def column(self) -> str | None:
        """The column's name, if the expression is nothing more."""
        names = self.tree.get("column_names", ())
        return names[0] if len(names) == 1 else None

    @property
    def has_star(self) -> bool:
        """Whether it uses `*` or `COLUMNS`."""
        return any(node["class"] == "STAR" for node in walk(self.tree))

    @property
    def is_plain_star(self) -> bool:
        """Whether it is the input's own `*`, which renames nothing. `u.*` gives the fields of a struct instead."""
        tree = self.tree
        return tree["class"] == "STAR" and not (tree["columns"] or tree["rename_list"] or tree["relation_name"])

    @property
    def functions(self) -> set[str]:
        """The functions that it calls."""
        return {node["function_name"].lower() for node in walk(self.tree) if node["class"] == "FUNCTION"}

    @property
    def makes_rows(self) -> bool:
        """Whether it may turn one row into several."""
        return bool(self.functions & {"unnest", "unlist", "generate_subscripts", "regexp_split_to_table"})

    @property
    def varies(self) -> bool:
        """Whether the same row could give another value in another batch."""
        words = {name.lower() for node in walk(self.tree) for name in node.get("column_names", ())}
        return bool(
            self.functions & (_catalog()[1] | CLOCK_WORDS)
            or words & {w for w in CLOCK_WORDS if "time" in w or "_" in w}
        )

    def mentions(self, columns: Sequence[str]) -> set[str]:
        """Those of `columns` that it names. SQL ignores letter case, and parses `x.f()` as a function's path."""
        paths = (
            node.get("column_names") or node.get("qualified_name", {}).get("path", ())[:-1] for node in walk(self.tree)
        )
        words = {name.lower() for path in paths for name in path}
        return {name for name in columns if name.lower() in words}

    def hiding(self, columns: Sequence[str]) -> str:
        """The SQL, with `columns` left out of every `*`."""
        if not columns or not self.has_star:
            return self.sql
        tree = copy.deepcopy(self.tree)
        for node in walk(tree):
            if node["class"] == "STAR" and not (node.get("expr") or node["relation_name"]):
                node["exclude_list"] = [*node["exclude_list"], *columns]
        return unparse(tree)


def parse(text: str, step: str, *, with_over: bool = False) -> list[Expression]:
    """Parse a select list: expressions and nothing else. Each is evaluated on one partition of one batch at a time."""
    if not isinstance(text, str):
        raise codes.INVALID_ARGUMENT(
            f"{step} takes SQL text, not {type(text).__name__}.", 'For example: "price > 10", or "sum(price) AS total".'
        )
    parsed = _serialize(f"SELECT {text}\n")
    if parsed["error"]:
        raise codes.PARSE_ERROR(f"{step} cannot parse {text!r}: {parsed['error_message']}")
    node = parsed["statements"][0]["node"]
    plain = node["type"] == "SELECT_NODE" and node["from_table"]["type"] == "EMPTY"
    plain = plain and node["aggregate_handling"] == "STANDARD_HANDLING" and not any(map(node.get, _CLAUSES))
    if not plain or _serialize(f"SELECT {text}\n, 1")["error"]:
        raise codes.INVALID_EXPRESSION(f"{step} takes SQL expressions, and {text!r} is more than that.")
    trees = node["select_list"]
    for part in (part for tree in trees for part in walk(tree)):
        if part["class"] == "WINDOW" and not with_over:
            raise codes.INVALID_EXPRESSION(
                f"{step} cannot use OVER in {text!r}.",
                "Make it a column first, with withColumn() or select().",
            )
        if part["class"] == "SUBQUERY" and '"BASE_TABLE"' in json.dumps(part):
            raise codes.INVALID_EXPRESSION(f"{step} cannot read a table in {text!r}.", "Use join() with that table.")
    if len(trees) == 1:
        return [Expression(text.strip(), trees[0])]
    return [Expression(unparse(tree), tree) for tree in trees]


def parse_one(text: str, step: str, *, with_over: bool = False) -> Expression:
    """Parse exactly one expression."""
    expressions = parse(text, step, with_over=with_over)
    if len(expressions) != 1:
        raise codes.INVALID_EXPRESSION(f"{step} takes one expression, and {text!r} is {len(expressions)}.")
    return expressions[0]


def parse_query(text: str, step: str) -> Tree:
    """Parse one whole query. Nothing is bound, so nothing that it names is opened."""
    parsed = _serialize(text)
    if parsed["error"]:
        cause = parsed["error_message"]
        cause = "it is not a SELECT, or has a PIVOT" if cause.startswith("Only SELECT") else cause
        raise codes.PARSE_ERROR(f"{step} cannot parse the query: {cause}", "It takes one SELECT statement.")
    return parsed["statements"][0]["node"]


def select_node(**clauses: Any) -> Tree:
    """The query `SELECT *`, with these parts of its tree replaced."""
    return {**_star_query()["statements"][0]["node"], **clauses}


def unparse(tree: Tree) -> str:
    """An expression's canonical SQL, with its alias."""
    return unparse_query(select_node(select_list=[tree])).removeprefix("SELECT ")


def unparse_query(node: Tree) -> str:
    """A query's canonical SQL."""
    parsed = _star_query()
    statements = {**parsed, "statements": [{**parsed["statements"][0], "node": node}]}
    return fetch("SELECT json_deserialize_sql(?)", [json.dumps(statements)])[0][0]


def walk(tree: Any) -> Iterator[Tree]:
    """Every expression node in a tree, outermost first."""
    stack = [tree]
    while stack:
        item = stack.pop()
        if isinstance(item, dict):
            if "class" in item:
                yield item
            stack.extend(reversed(item.values()))
        elif isinstance(item, list):
            stack.extend(reversed(item))


def is_aggregate(node: Tree) -> bool:
    """Whether an expression node is a call of an aggregate."""
    return node["class"] == "FUNCTION" and node["function_name"].lower() in _catalog()[0]


def udfs_in(tree: Any) -> udfs.Udfs:
    """The Python functions in scope that a tree, or a list of trees, calls."""
    if not (known := udfs.in_scope()):
        return {}
    called = {node["function_name"].lower() for node in walk(tree) if node["class"] == "FUNCTION"}
    return {name: known[name] for name in sorted(called & known.keys())}


def is_builtin(name: str) -> bool:
    """Whether a word in lower case already means something before a bracket, or as the clock."""
    parsed = _serialize(f"SELECT {name}(x)")
    if parsed["error"] or parsed["statements"][0]["node"]["select_list"][0].get("function_name") != name:
        return True
    return name in CLOCK_WORDS or name in _SPECIAL_FORMS or name in _function_names()


def _serialize(sql: str) -> Tree:
    try:
        parsed = json.loads(fetch("SELECT json_serialize_sql(?)", [sql])[0][0])
    except (SqlError, RecursionError) as error:
        return {"error": True, "error_message": str(error)}
    if not parsed["error"] and len(parsed["statements"]) != 1:
        return {"error": True, "error_message": f"it is {'more than one' if parsed['statements'] else 'no'} statement"}
    return parsed


@functools.cache
def _star_query() -> Tree:
    return _serialize("SELECT *")


@functools.cache
def _function_names() -> frozenset[str]:
    rows = fetch("SELECT DISTINCT lower(function_name) FROM duckdb_functions() WHERE function_type <> 'pragma'")
    return frozenset(name for (name,) in rows)


@functools.cache
def _catalog() -> tuple[frozenset[str], frozenset[str]]:
    """The names of the aggregates, and of the functions that are not deterministic."""
    rows = fetch("SELECT DISTINCT function_name, function_type = 'aggregate', stability FROM duckdb_functions()")
    aggregates = frozenset(name for name, aggregate, _ in rows if aggregate) | _AGGREGATE_MACROS
    return aggregates, frozenset(name for name, _, stability in rows if stability == "VOLATILE") - {"error"}
