"""Spark SQL text as the tree that `Column` builds.

`parse_expression(text)` reads one expression, with any alias. For a query, `parse_statement(text)` gives sqlglot's
tree, and `convert(node)` turns any expression of that, or an entry of its ORDER BY, into ours. `convert` asks `other`
about each node first, so that a planner can take subqueries, and give nodes for `Scope.extension`.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from typing import Any

from sqlglot import exp
from sqlglot.errors import ParseError, SqlglotError

from dstream.core import codes
from dstream.spark.errors import PySparkTypeError, analysis, unsupported
from dstream.spark.expressions import dialect, tree
from dstream.spark.expressions import values as V
from dstream.spark.expressions.ddl import parse_type
from dstream.spark.expressions.intervals import parse_interval
from dstream.spark.expressions.literals import decimal_type, literal_of
from dstream.spark.expressions.storage import BITS
from dstream.spark.sql import types as T

Other = Callable[[Any], tree.Node | None]

_OPERATORS: dict[type, str] = {
    exp.And: "and",
    exp.Or: "or",
    exp.Not: "not",
    exp.BitwiseNot: "~",
    exp.RegexpLike: "rlike",
    exp.Mul: "*",
    exp.Div: "/",
    exp.Mod: "%",
    exp.IntDiv: "div",
    exp.NullSafeEQ: "<=>",
    exp.EQ: "=",
    exp.NEQ: "!=",
    exp.LT: "<",
    exp.LTE: "<=",
    exp.GT: ">",
    exp.GTE: ">=",
}
_SUFFIXES = {"Y": V.BYTE, "S": V.SHORT, "L": V.LONG, "F": V.FLOAT, "D": V.DOUBLE, "BD": T.DecimalType()}


def parse_statement(text: str) -> Any:
    """sqlglot's tree for one statement."""
    if not isinstance(text, str):
        raise PySparkTypeError(f"SQL is given as a string, not {type(text).__name__}.")
    try:
        statements = [each for each in dialect.parse(text) if each is not None]
    except SqlglotError as error:
        first = error.errors[0] if isinstance(error, ParseError) and error.errors else {}
        where = f" near {first['highlight']!r}" if first.get("highlight") else ""
        remedy = "If a column is named like a word of SQL, put its name in backquotes."
        raise analysis(codes.PARSE_ERROR, f"This SQL has a syntax error{where}: {text.strip()}", remedy) from None
    if len(statements) != 1:
        raise analysis(codes.PARSE_ERROR, f"This SQL is not one statement or expression: {text!r}")
    return statements[0]


def parse_expression(text: str) -> tree.Node:
    """One expression, with any alias."""
    if not isinstance(text, str):
        raise PySparkTypeError(f"An expression is given as a string, not {type(text).__name__}.")
    select = parse_statement(f"SELECT {text}")
    if not isinstance(select, exp.Select) or len(select.expressions) != 1 or sum(map(bool, select.args.values())) > 1:
        raise analysis(codes.PARSE_ERROR, f"{text!r} is not one expression.", "Give each as its own string.")
    return convert(select.expressions[0])


def convert(node: Any, other: Other | None = None) -> tree.Node:
    """Our tree for one of sqlglot's expressions."""
    return _Converter(other)(node)


class _Converter:
    def __init__(self, other: Other | None) -> None:
        self._other = other

    def __call__(self, node: Any) -> tree.Node:
        if self._other and (found := self._other(node)) is not None:
            return found
        converted = _constant(node) or self._reference(node) or self._predicate(node) or self._function(node)
        if converted is None:
            raise unsupported(f"the SQL {node.sql('spark')}")
        return tree.Call("not", (converted,)) if node.args.get("negate") else converted

    def _call(self, name: str, *args: Any) -> tree.Call:
        return tree.Call(name, tuple(a if isinstance(a, tree.Node) else self(a) for a in args if a is not None))

    def _reference(self, node: Any) -> tree.Node | None:
        match node:
            case exp.Paren():
                return self(node.this)
            case exp.Star() if not any(node.args.values()):
                return tree.Star()
            case exp.Identifier():
                return tree.Name((node.name,))
            case exp.Column() if isinstance(node.this, exp.Identifier) or self(node.this):
                parts = tuple(part.name for part in node.parts)
                return tree.Star(parts[:-1]) if node.is_star else tree.Name(parts)
            case exp.Dot() if isinstance(node.expression, exp.Identifier | exp.Star):
                whole, name = self(node.this), node.expression.name
                if isinstance(whole, tree.Name):
                    return tree.Star(whole.parts) if node.expression.is_star else tree.Name((*whole.parts, name))
                return None if node.expression.is_star else self._call("[]", whole, literal_of(name))
            case exp.Bracket() if len(node.expressions) == 1:
                return self._call("[]", node.this, *node.expressions)
            case exp.Alias():
                return tree.Alias(self(node.this), (node.alias,))
            case exp.Aliases():
                return tree.Alias(self(node.this), tuple(name.name for name in node.expressions))
            case exp.Ordered():
                return tree.SortOrder(self(node.this), not node.args.get("desc"), bool(node.args.get("nulls_first")))
            case exp.Lambda():
                return tree.Lambda(tuple(name.name for name in node.expressions), self(node.this))
        return None

    def _predicate(self, node: Any) -> tree.Node | None:
        match node:
            case exp.Is() if isinstance(node.expression, exp.Null):
                return self._call("isnull", node.this)
            case exp.Is():
                return self._call("<=>", node.this, node.expression)
            case exp.NullSafeNEQ():
                return self._call("not", self._call("<=>", node.this, node.expression))
            case exp.In() if node.expressions:
                return self._call("in", node.this, *node.expressions)
            case exp.Between():
                return self._call("between", node.this, node.args["low"], node.args["high"])
            case exp.Escape() if isinstance(node.this, exp.Like | exp.ILike):
                like = self._call(node.this.key, node.this.this, node.this.expression, node.expression)
                return self._call("not", like) if node.this.args.get("negate") else like
            case exp.Like() | exp.ILike() if not isinstance(node.expression, exp.Any | exp.All):
                return self._call(node.key, node.this, node.expression)
            case exp.Like() if isinstance(patterns := node.expression.this, exp.Tuple | exp.Paren):
                return self._call(f"like{node.expression.key}", node.this, *(patterns.expressions or [patterns]))
            case exp.Case():
                args = []
                for branch in node.args["ifs"]:
                    args += [self._call("=", node.this, branch.this) if node.this else branch.this, branch.args["true"]]
                return self._call("when", *args, node.args.get("default"))
        return None

    def _function(self, node: Any) -> tree.Node | None:
        match node:
            case _ if type(node) in _OPERATORS:
                return self._call(_OPERATORS[type(node)], node.this, node.args.get("expression"))
            case exp.Neg():
                return self._call("unary-", node.this)
            case exp.Cast():
                return tree.Cast(self(node.this), _type(node.to), isinstance(node, exp.TryCast))
            case exp.Tuple():
                names = (
                    literal_of(
                        item.output_name if not isinstance(item, exp.Literal) and item.output_name else f"col{at}"
                    )
                    for at, item in enumerate(node.expressions, 1)
                )
                pairs = zip(names, (item.unalias() for item in node.expressions), strict=True)
                return self._call("named_struct", *(part for pair in pairs for part in pair))
            case exp.Anonymous():
                return self._anonymous(node)
            case exp.Filter() | exp.IgnoreNulls() | exp.RespectNulls() if isinstance(
                call := self(node.this), tree.Call
            ):
                if isinstance(node, exp.Filter):
                    return replace(call, filter=self(node.expression.this))
                return replace(call, ignore_nulls=isinstance(node, exp.IgnoreNulls))
            case exp.Window() if not node.args.get("alias"):
                keys = tuple(map(self, node.args.get("partition_by") or ()))
                orders: Any = tuple(map(self, node.args["order"].expressions if node.args.get("order") else ()))
                return tree.Over(self(node.this), keys, orders, _frame(node.args.get("spec")))
        return None

    def _anonymous(self, node: Any) -> tree.Node:
        args = node.expressions
        if args and isinstance(args[-1], exp.IgnoreNulls):
            return replace(self._call(node.name, *args[:-1], args[-1].this), ignore_nulls=True)
        if args and isinstance(args[0], exp.Distinct):
            return replace(self._call(node.name, *args[0].expressions, *args[1:]), distinct=True)
        return self._call(node.name, *args)


def _type(node: Any) -> T.DataType:
    """In a cast, Spark takes CHAR and VARCHAR for STRING."""
    return parse_type(re.sub(r"(?i)^(?:var)?char \( \d+ \)$", "string", node.meta["text"]))


def _constant(node: Any, sign: str = "") -> tree.Node | None:
    match node:
        case exp.Literal() if node.is_number:
            return _number(sign + node.name)
        case exp.Cast() if isinstance(node.this, exp.Literal) and _suffix(node) in _SUFFIXES:
            return _number(sign + node.this.name, _SUFFIXES[_suffix(node)])
        case _ if sign:
            return None
        case exp.Neg():
            return _constant(node.this, "-")
        case exp.Literal() | exp.RawString():
            return literal_of(node.name)
        case exp.Concat():
            return literal_of("".join(part.name for part in node.expressions))
        case exp.HexString():
            return literal_of(bytes.fromhex("0" * (len(node.name) % 2) + node.name))
        case exp.Null() | exp.Boolean():
            return literal_of(node.this)
        case exp.Interval():
            return parse_interval(node.name)
        case exp.Cast() if node.args.get("action") == "literal":
            return tree.Call("typed_literal", (tree.Cast(literal_of(node.this.name), _type(node.to), safe=True),))
    return None


def _suffix(cast: Any) -> str:
    """sqlglot reads `1L` as a cast to the type `L`, and `1BD` as one to a type that it makes itself."""
    return cast.to.meta.get("text", "BD").upper()


def _number(text: str, kind: T.DataType | None = None) -> tree.Node:
    number = Decimal(text)
    if kind in (V.FLOAT, V.DOUBLE) or (kind is None and "e" in text.lower()):
        return tree.Literal(float(number), kind or V.DOUBLE)
    if isinstance(kind, T.IntegralType):
        half = 1 << BITS[type(kind)] - 1
        if "." in text or not -half <= number < half:
            raise analysis(codes.PARSE_ERROR, f"{text} is not in the range of {kind.simpleString()}.")
        return tree.Literal(int(number), kind)
    if kind is None and "." not in text and -(2**63) <= number < 2**63:
        return literal_of(int(number))
    if decimal_type(number).precision > 38:
        raise analysis(codes.PARSE_ERROR, f"{text} has more than the 38 digits of a decimal.")
    return literal_of(number)


def _frame(spec: Any) -> tree.Frame | None:
    def bound(which: str) -> int | None:
        amount = spec.args.get(which) or "CURRENT ROW"
        if isinstance(amount, str):
            return None if amount.upper() == "UNBOUNDED" else 0
        if not amount.is_int:
            raise unsupported(f"the frame bound {amount.sql('spark')}", "Order by a number, and give a whole number.")
        return int(amount.name) * (-1 if spec.args[f"{which}_side"].upper() == "PRECEDING" else 1)

    return spec and tree.Frame(spec.args["kind"].upper(), bound("start"), bound("end"))
