"""The table of functions, which `F.name(...)` and SQL text share. Put definitions in any module of `spark.builtins`.

A template has `{0}`, `{1}`... for the SQL of the arguments, and `{all}` for all of them:

    define("upper ucase", [STRING], STRING, "upper({0})")

A builder gets an `Invocation`, and returns `call.result(sql, type)`:

    @builder("element_at", [one_of(ARRAY, MAP), ANY])
    def _element_at(call): ...

A parameter is a Spark type, to which the argument is cast where Spark would, or a `Family` such as `NUMERIC`. SQL must
have exactly the DuckDB type of its Spark type (`storage.sql_type`), and be safe to use without brackets. `values` has
`let` (to use an argument twice), `fail`, `variable`, `local_time` and `instant`. The public function is then
`def upper(col): return call("upper", col)`, with `call` from `sql.column`.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dstream.core import codes
from dstream.spark import builtins
from dstream.spark.errors import AnalysisException, analysis
from dstream.spark.expressions import tree
from dstream.spark.expressions import values as V
from dstream.spark.expressions.casts import cast
from dstream.spark.expressions.coercion import can_coerce, common_type
from dstream.spark.expressions.ddl import type_ddl
from dstream.spark.expressions.evaluation import constant_value
from dstream.spark.expressions.literals import literal_of
from dstream.spark.expressions.templates import fill, listed
from dstream.spark.expressions.values import Kind, PythonFunction, Scope, Value
from dstream.spark.sql import types as T


@dataclass(frozen=True)
class Family:
    """The types that a parameter takes as they are, and those to which any other is cast, the first that can be."""

    name: str
    classes: tuple[type[T.DataType], ...]
    fallbacks: tuple[T.DataType, ...] = ()


Parameter = T.DataType | Family

ANY = Family("any type", (T.DataType,))
NUMERIC = Family("a number", (T.NumericType,), (V.DOUBLE,))
INTEGRAL = Family("a whole number", (T.IntegralType,))
ANY_TIMESTAMP = Family("a timestamp", (T.TimestampType, T.TimestampNTZType), (V.TIMESTAMP,))
ARRAY = Family("an array", (T.ArrayType,))
MAP = Family("a map", (T.MapType,))
STRUCT = Family("a struct", (T.StructType,))
LAMBDA = Family("a lambda", ())
"""Its argument is a placeholder, until `Invocation.apply` resolves the body."""


def one_of(*choices: Parameter) -> Family:
    """A parameter that takes any of several."""
    families = [c if isinstance(c, Family) else Family(type_ddl(c), (type(c),), (c,)) for c in choices]
    classes, fallbacks = (sum((getattr(f, part) for f in families), ()) for part in ("classes", "fallbacks"))
    return Family(" or ".join(family.name for family in families), classes, fallbacks)


@dataclass
class Invocation:
    """One call, as a builder sees it. `args` are resolved and coerced, and `call[0]` is the first of them."""

    node: tree.Call
    args: list[Value]
    scope: Scope
    resolver: Callable[[tree.Node, Scope], Value]
    used: list[Value] = field(default_factory=list)
    has_over: bool = False

    def __getitem__(self, at: int) -> Value:
        return self.args[at]

    def __len__(self) -> int:
        return len(self.args)

    @property
    def name(self) -> str:
        """The name by which it was called, in lower case."""
        return self.node.name.lower()

    def result(self, sql: str, type: T.DataType, nullable: bool | None = None, **more: Any) -> Value:
        """The call's value. By default it is nullable if an argument is. `name=` replaces the default name."""
        return Value(sql, type, any(arg.nullable for arg in self.args) if nullable is None else nullable, **more)

    def constant(self, at: int) -> Any:
        """The Python value of an argument that must not depend on the row."""
        if not self.args[at].is_constant:
            cause = f"Argument {at + 1} of {self.name} must be a constant, and {self.args[at].text} is not."
            raise analysis(codes.UNSUPPORTED_FEATURE, cause)
        return constant_value(self.args[at])

    def cast(self, value: Value, to: T.DataType, *, safe: bool = False) -> Value:
        """Spark's cast."""
        return self._keep(cast(value, to, self.scope, safe=safe))

    def coerce(self, value: Value, wanted: Parameter) -> Value:
        """An argument as a parameter wants it, if Spark would cast it unasked."""
        if isinstance(wanted, Family) and (isinstance(value.type, wanted.classes) or wanted is LAMBDA):
            return value
        for kind in wanted.fallbacks if isinstance(wanted, Family) else (wanted,):
            if can_coerce(value.type, kind, self.scope.ansi):
                return self.cast(value, kind)
        if wanted is INTEGRAL and value.type == V.NULL:
            return self.cast(value, V.INT)
        needs = wanted.name if isinstance(wanted, Family) else type_ddl(wanted)
        raise self.mismatch(f"it needs {needs}, and {value.text} is {type_ddl(value.type)}")

    def unify(self, values: Sequence[Value]) -> list[Value]:
        """The values, cast to the type in which they meet."""
        kind = common_type([value.type for value in values], self.scope.ansi)
        if kind is None:
            raise self.mismatch(f"{' and '.join(dict.fromkeys(type_ddl(v.type) for v in values))} have no common type")
        return [self.cast(value, kind) for value in values]

    def invoke(self, name: str, *args: Any) -> Value:
        """Another function or operator of the table, on values, nodes or Python constants."""
        nodes = tuple(arg if isinstance(arg, tree.Node) else literal_of(arg) for arg in args)
        return self._keep(self.resolver(tree.Call(name, nodes), replace(self.scope, substitute=None)))

    def parameters(self, at: int) -> list[str]:
        """A DuckDB name for each parameter of the lambda that is this argument."""
        node = self._lambda(at)
        return [f"_p{len(self.scope.variables)}_{index}" for index in range(len(node.parameters))]

    def apply(self, at: int, *given: Value) -> Value:
        """The body of a lambda, whose parameters are the first so many of these: `Value(sql, type, nullable)`."""
        node = self._lambda(at)
        if len(node.parameters) > len(given):
            raise self.mismatch(f"its lambda has {len(node.parameters)} parameters, and gets {len(given)} values")
        shown = "namedlambdavariable()"
        bound = {n.lower(): replace(v, name=n, text=shown) for n, v in zip(node.parameters, given, strict=False)}
        variables = {**self.scope.variables, f"\0{len(self.scope.variables)}": given[0], **bound}
        body = self.resolver(node.body, replace(self.scope, variables=variables))
        self.args[at] = replace(body, text=f"lambdafunction({', '.join([body.text, *[shown] * len(bound)])})")
        return body

    def python(self, name: str, fn: Callable[..., Any], returns: T.DataType, *args: Value | str) -> str:
        """SQL that calls a Python function of Arrow arrays, for what SQL cannot do. One `name` means one function."""
        function = PythonFunction(f"spark_{name}{V.variable(returns.simpleString())}", fn, returns)
        return self._keep(Value(f"{function.name}({', '.join(map(str, args))})", returns, python=function)).sql

    def aggregate(self, function: str, *args: Value | str, where: str | None = None, order: str = "") -> str:
        """SQL for one of DuckDB's aggregates or window functions, with the call's DISTINCT and FILTER, and any OVER."""
        conditions = [where] if where else []
        if self.node.filter is not None:
            conditions.append(self.coerce(self._keep(self.resolver(self.node.filter, self.scope)), V.BOOLEAN).sql)
        inside = f"{'DISTINCT ' * self.node.distinct}{', '.join(map(str, args))}{order and f' ORDER BY {order}'}"
        return f"{function}({inside}){f' FILTER (WHERE {_all(conditions)})' if conditions else ''}{OVER_MARK}"

    def mismatch(self, why: str) -> AnalysisException:
        """The error for arguments of the wrong types."""
        shown = f"{self.name}({', '.join(arg.text for arg in self.args)})"
        return analysis(codes.TYPE_MISMATCH, f"{shown} cannot be resolved: {why}.", "Cast to a type that fits.")

    def _keep(self, value: Value) -> Value:
        self.used.append(value)
        return value

    def _lambda(self, at: int) -> tree.Lambda:
        node = self.args[at].detail if self.args[at].function == "lambda" else self.node.args[at]
        if not isinstance(node, tree.Lambda):
            raise self.mismatch(f"argument {at + 1} must be a lambda")
        return node


OVER_MARK = "\0"
"""Where OVER goes in an aggregate's SQL. No SQL has this character otherwise."""

Build = Callable[[Invocation], Value]


@dataclass(frozen=True)
class Definition:
    """A function of the table.

    The last `optional` parameters may be left out, and `defaults` are Python values for the last ones, which show in
    the name. With `variadic` the last parameter repeats. `display` is a template for the default name, with `{name}`
    too. `nullable` overrides the builder's. A function that is not `foldable` is no constant though its arguments are.
    """

    parameters: Sequence[Parameter]
    build: Build
    optional: int = 0
    defaults: tuple[Any, ...] = ()
    variadic: bool = False
    display: str | None = None
    nullable: bool | None = None
    kind: Kind = "scalar"
    foldable: bool = True


_TABLE: dict[str, Definition] = {}


def builder(names: str, parameters: Sequence[Parameter], **options: Any) -> Callable[[Build], Build]:
    """Define a function, under each of some names that spaces part. The options are those of `Definition`."""

    def add(build: Build) -> Build:
        for name in names.split():
            assert name not in _TABLE, f"{name} is defined twice"
            _TABLE[name] = Definition(parameters, build, **options)
        return build

    return add


def define(names: str, parameters: Sequence[Parameter], returns: T.DataType | int, sql: str, **options: Any) -> None:
    """Define a function by a template. `returns` is a type, or the position of the argument whose type it has."""

    def build(call: Invocation) -> Value:
        kind = call[returns].type if isinstance(returns, int) else returns
        return call.result(fill(sql, *call.args, all=listed(call.args)), kind)

    builder(names, parameters, **options)(build)


@functools.cache
def table() -> dict[str, Definition]:
    """Every definition, by its name in lower case."""
    for module in pkgutil.iter_modules(builtins.__path__):
        importlib.import_module(f"{builtins.__name__}.{module.name}")
    return _TABLE


def _all(conditions: Sequence[str]) -> str:
    return " AND ".join(conditions)
