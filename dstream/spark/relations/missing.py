"""`fillna`, `dropna` and `replace`."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dstream.spark.errors import PySparkTypeError, PySparkValueError
from dstream.spark.expressions import tree
from dstream.spark.expressions.literals import literal_of
from dstream.spark.expressions.resolver import resolve
from dstream.spark.expressions.values import BOOLEAN, DOUBLE, FLOAT, STRING, Value, value_of
from dstream.spark.relations.relation import Relation
from dstream.spark.relations.selection import select, where
from dstream.spark.sql import types as T


def fill(relation: Relation, value: Any, subset: Sequence[str] | None) -> Relation:
    """Put a value in place of null and NaN, in the columns that it suits. A dict has a value for each column."""
    if isinstance(value, dict):
        chosen = [(column, each) for name, each in value.items() for column in _columns(relation, [name])]
    else:
        value = float(value) if type(value) is int else value
        chosen = [(column, value) for column in _columns(relation, subset) if _suits(value, column.type)]
    changed = {
        column.sql: tree.Call("coalesce", (_without_nan(column), _constant(each, column, relation)))
        for column, each in chosen
    }
    return _with(relation, changed, "fillna")


def drop(relation: Relation, how: str, least: int | None, subset: Sequence[str] | None) -> Relation:
    """Keep the rows with enough values that are neither null nor NaN."""
    if how not in ("any", "all"):
        raise PySparkValueError(f'how is "any" or "all", not {how!r}.')
    columns = _columns(relation, subset)
    least = (len(columns) if how == "any" else 1) if least is None else int(least)
    present = [f"({resolve(_without_nan(column), relation.scope)} IS NOT NULL)::INTEGER" for column in columns]
    text = f"atleastnnonnulls({', '.join([str(least), *(column.text for column in columns)])})"
    return where(relation, Value(f"({' + '.join(['0', *present])} >= {least})", BOOLEAN, False, text, text))


def substitute(relation: Relation, replacements: Mapping[Any, Any], subset: Sequence[str] | None) -> Relation:
    """Put other values in place of some, in the columns that they suit."""
    values = [*replacements, *(each for each in replacements.values() if each is not None)]
    if not any(all(_suits(each, kind) for each in values) for kind in (BOOLEAN, STRING, DOUBLE)):
        raise PySparkValueError("replace takes values of one kind: numbers, strings or booleans.")

    def replaced(column: Value) -> tree.Node:
        pairs = replacements.items()
        branches = [(tree.Call("=", (column, literal_of(old))), _constant(new, column, relation)) for old, new in pairs]
        return tree.Call("when", (*itertools.chain(*branches), column))

    chosen = (column for column in _columns(relation, subset) if values and _suits(values[0], column.type))
    return _with(relation, {column.sql: replaced(column) for column in chosen}, "replace")


def _columns(relation: Relation, names: Sequence[str] | None) -> list[Value]:
    if names is None:
        return list(map(value_of, relation.shown))
    return [resolve(tree.parse_name(name), relation.scope) for name in ([names] if isinstance(names, str) else names)]


def _suits(value: Any, kind: T.DataType) -> bool:
    if not isinstance(value, str | int | float):
        raise PySparkTypeError(f"A replacement is a number, a string or a boolean, not {value!r}.")
    wanted = T.BooleanType if isinstance(value, bool) else T.StringType if isinstance(value, str) else T.NumericType
    return isinstance(kind, wanted)


def _constant(value: Any, column: Value, relation: Relation) -> Value:
    nullable = value is None or (isinstance(value, float) and isinstance(column.type, T.IntegralType))
    return replace(resolve(tree.Cast(literal_of(value), column.type), relation.scope), nullable=nullable)


def _without_nan(column: Value) -> Value:
    if column.type not in (FLOAT, DOUBLE):
        return column
    return Value(f"if(isnan({column}), NULL, {column})", column.type, children=(column,))


def _with(relation: Relation, changed: Mapping[str, tree.Node], label: str) -> Relation:
    columns = map(value_of, relation.shown)
    return select(relation, [tree.Alias(changed[c.sql], (c.name,)) if c.sql in changed else c for c in columns], label)
