"""The aggregate calls inside users' expressions, in one spelling, so that equal calls are known to be equal."""

import copy
import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dstream.core import codes
from dstream.core.errors import JobError
from dstream.expr.database import fetch
from dstream.expr.syntax import Expression, Tree, is_aggregate, parse_one, unparse, walk

_LOCATION = ("query_location", "query_location_length")


@dataclass(frozen=True)
class AggregateCall:
    """One call of an aggregate, with its parts as SQL. An order is an expression and its direction."""

    expression: Expression
    function: str
    arguments: tuple[str, ...]
    orders: tuple[tuple[str, str], ...]
    condition: str | None
    distinct: bool

    @classmethod
    def of(cls, node: Tree) -> "AggregateCall":
        """Take apart a node for which `is_aggregate` holds."""
        return cls(
            Expression(bare(node), node),
            node["function_name"].lower(),
            tuple(bare(argument["expression"]) for argument in node["arguments"]),
            tuple((bare(order["expression"]), direction(order)) for order in node["order_bys"]["orders"]),
            bare(node["filter"]) if node["filter"] else None,
            node["distinct"],
        )

    @property
    def text(self) -> str:
        """The whole call."""
        return self.expression.text

    @property
    def is_plain(self) -> bool:
        """Whether its parts mean the same once evaluated and saved, as a collation or a named argument would not."""
        tree = self.expression.tree
        named = any(argument["name"] for argument in tree["arguments"])
        return not (named or tree["export_state"] or has(tree, "COLLATE"))

    def ordered_by(self, columns: Sequence[str]) -> str:
        """The call, with `columns` deciding whatever order it leaves open."""
        tree = copy.deepcopy(self.expression.tree)
        tree["order_bys"]["orders"] += [
            {"type": "ASCENDING", "null_order": "ORDER_DEFAULT", "expression": reference(name)} for name in columns
        ]
        return bare(tree)


def parse_orders(text: str, step: str) -> list[tuple[Expression, str]]:
    """Parse an ORDER BY list, in which the default is the greatest first. Nulls come last unless it says otherwise."""
    if not isinstance(text, str):
        raise codes.INVALID_ARGUMENT(
            f"{step} takes SQL text, not {type(text).__name__}.", 'For example: "total DESC, name ASC".'
        )
    try:
        tree = parse_one(f"list(_ds_any ORDER BY {text}\n)", step).tree
    except JobError:
        tree = {}
    if tree.get("function_name") != "list" or tree["filter"] or tree["alias"]:
        raise codes.INVALID_EXPRESSION(
            f"{step} cannot order by {text!r}.", 'Give SQL such as "total" or "total DESC, name ASC".'
        )
    orders = [
        {**order, "type": order["type"].replace("ORDER_DEFAULT", "DESCENDING")} for order in tree["order_bys"]["orders"]
    ]
    return [(Expression(bare(order["expression"]), order["expression"]), direction(order)) for order in orders]


def bare(tree: Tree) -> str:
    """An expression's SQL, without its alias."""
    return _unparse(json.dumps({**_unlocated(tree), "alias": ""}))


def has(tree: Tree, *classes: str) -> bool:
    """Whether an expression holds a node of one of these classes."""
    return any(node["class"] in classes for node in walk(tree))


def reference(*names: str) -> Tree:
    """A node that reads a column."""
    return {"class": "COLUMN_REF", "type": "COLUMN_REF", "alias": "", "column_names": list(names)}


def alike(left: Tree, right: Tree) -> bool:
    """Whether two expressions are the same but for spacing and aliases."""
    return left["class"] == right["class"] and bare(left) == bare(right)


def rewrite(tree: Any, replace: Callable[[Tree], Tree | None]) -> Any:
    """A copy in which `replace` has had its say on each node, outermost first. Subqueries are left as they are."""
    if isinstance(tree, list):
        return [rewrite(item, replace) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if "class" in tree and (replacement := replace(tree)) is not None:
        return {**replacement, "alias": tree.get("alias", "")}
    return {key: value if key == "subquery" else rewrite(value, replace) for key, value in tree.items()}


def respell(tree: Tree, columns: Sequence[str]) -> Tree:
    """Spell columns as the schema does, and write `x.f()` as `f(x)`."""
    spellings = {name.lower(): name for name in columns}

    def replace(node: Tree) -> Tree | None:
        if node["class"] == "COLUMN_REF":
            first, *fields = node["column_names"]
            return reference(spellings.get(first.lower(), first), *fields)
        if (
            node["class"] == "FUNCTION"
            and (path := node["qualified_name"]["path"])[:-1]
            and path[0].lower() in spellings
        ):
            arguments = [{"name": "", "expression": reference(*path[:-1])}, *node["arguments"]]
            unqualified = {"catalog": "", "schema": "", "qualified_name": {"path": path[-1:]}}
            return rewrite({**node, **unqualified, "arguments": arguments}, replace)
        return None

    return rewrite(tree, replace)


def with_results(item: Expression, columns: Sequence[str]) -> Expression:
    """Read an aggregate such as `count(*)` as the column that `agg` has named after it, if there is one."""

    def replace(node: Tree) -> Tree | None:
        if not is_aggregate(node):
            return None
        return next((reference(name) for name in columns if name.lower() == bare(node).lower()), None)

    tree = rewrite(item.tree, replace)
    return item if tree == item.tree else Expression(unparse(tree), tree)


def expand_macro(node: Tree) -> Tree | None:
    """What an aggregate such as `geomean` stands for, if DuckDB defines it by others."""
    if (macro := _macro(node["function_name"].lower())) is None:
        return None
    parameters, body = macro
    given = {item["name"] or name: item["expression"] for name, item in zip(parameters, node["arguments"], strict=True)}
    return rewrite(body, lambda part: given.get(Expression("", part).column))


@functools.lru_cache(maxsize=4096)
def _unparse(tree: str) -> str:
    return unparse(json.loads(tree))


@functools.cache
def _macro(name: str) -> tuple[list[str], Tree] | None:
    found = _macros().get(name)
    return found and (found[0], parse_one(found[1], name).tree)


@functools.cache
def _macros() -> dict[str, tuple[list[str], str]]:
    rows = fetch(
        "SELECT function_name, parameters, macro_definition FROM duckdb_functions() WHERE function_type = 'macro'"
    )
    return {name: (parameters, body) for name, parameters, body in rows}


def direction(order: Tree) -> str:
    """The way of an entry in ORDER BY, and the place of its nulls, as SQL."""
    nulls = "FIRST" if "FIRST" in order["null_order"] else "LAST"
    return f"{'DESC' if order['type'] == 'DESCENDING' else 'ASC'} NULLS {nulls}"


def _unlocated(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _unlocated(value) for key, value in tree.items() if key not in _LOCATION}
    return [_unlocated(item) for item in tree] if isinstance(tree, list) else tree
