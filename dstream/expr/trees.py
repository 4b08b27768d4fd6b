"""Making and taking apart the trees of expressions. No tree is changed in place, so trees may share their parts."""

import functools
from collections.abc import Mapping

from dstream.expr.calls import bare, reference, rewrite
from dstream.expr.database import quote
from dstream.expr.syntax import Expression, Tree, parse_one, walk

_FLIPPED = {"<": ">", "<=": ">=", "=": "=", ">=": "<=", ">": "<"}
_SIGNS = {
    "COMPARE_LESSTHAN": "<",
    "COMPARE_LESSTHANOREQUALTO": "<=",
    "COMPARE_EQUAL": "=",
    "COMPARE_GREATERTHANOREQUALTO": ">=",
    "COMPARE_GREATERTHAN": ">",
}


def filled(sql: str, /, **parts: Tree) -> Tree:
    """The expression `sql`, with trees in place of the columns that `parts` names.

    >>> from dstream.expr.calls import bare
    >>> bare(filled("x * 2", x=filled("a + b")))
    '((a + b) * 2)'
    """
    return rewrite(_parsed(sql), lambda node: parts.get(column_of(node) or ""))


def expression(tree: Tree, alias: str = "") -> Expression:
    """A tree as an item of a select list."""
    return Expression(f"{bare(tree)} AS {quote(alias)}" if alias else bare(tree), {**tree, "alias": alias})


def cast(tree: Tree, kind: str) -> Tree:
    """`tree` as a value of that SQL type."""
    return {**_parsed(f"NULL::{kind}"), "child": {**tree, "alias": ""}}


def column_of(tree: Tree) -> str | None:
    """The name of the column, if the expression is nothing more."""
    return Expression("", tree).column


def columns_in(*trees: Tree) -> set[str]:
    """The unqualified names that the expressions read."""
    return {name for node in walk(list(trees)) if (name := column_of(node))}


def renamed(tree: Tree, names: Mapping[str, str]) -> Tree:
    """The expression over columns that have been given new names."""
    return rewrite(tree, lambda node: reference(names[name]) if (name := column_of(node) or "") in names else None)


def varies(tree: Tree) -> bool:
    """Whether it calls a function that could give one row another value in another batch."""
    calls = [{**node, "arguments": []} for node in walk(tree) if node["class"] == "FUNCTION"]
    return any(Expression("", call).varies for call in calls)


def function_of(tree: Tree) -> tuple[str, list[Tree]]:
    """A call's function and arguments. Anything else has neither."""
    if tree["class"] not in ("FUNCTION", "WINDOW"):
        return "", []
    return tree["function_name"].lower(), [argument["expression"] for argument in tree["arguments"]]


def whole_number(tree: Tree) -> int | None:
    """The value of an integer constant."""
    is_integer = tree["class"] == "CONSTANT" and tree["literal"]["kind"] == "INTEGER"
    return int(tree["literal"]["text"].replace("_", "")) if is_integer else None


def conjuncts(tree: Tree | None) -> list[Tree]:
    """The conditions that must all hold. `BETWEEN` counts as two, unless its value varies."""
    if tree is None:
        return []
    if tree["type"] == "CONJUNCTION_AND":
        return [part for child in tree["children"] for part in conjuncts(child)]
    if tree["class"] == "BETWEEN" and not varies(tree):
        return [filled(sql, x=tree["input"], y=tree[end]) for sql, end in (("x >= y", "lower"), ("x <= y", "upper"))]
    return [tree]


def conjunction(trees: list[Tree]) -> Tree:
    """The condition that all of these hold. Their order stays, as one may guard the next from failing."""
    return trees[0] if len(trees) == 1 else {**_parsed("a AND b"), "children": trees}


def readings(tree: Tree) -> list[tuple[Tree, str, Tree]]:
    """A comparison as `(one side, sign, other side)`, read from either end. Anything else has no reading."""
    if tree["class"] != "COMPARISON" or (sign := _SIGNS.get(tree["type"])) is None:
        return []
    return [(tree["left"], sign, tree["right"]), (tree["right"], _FLIPPED[sign], tree["left"])]


@functools.lru_cache(maxsize=1024)
def _parsed(sql: str) -> Tree:
    return parse_one(sql, "sql").tree
