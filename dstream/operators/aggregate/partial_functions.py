"""How each aggregate that can be merged is made from plain columns of partial results.

A partial is known by what it computes, so calls share one where they can, and its saved column outlives any edit
that still computes it. A call with no recipe here is answered from saved values instead.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from dstream.core.columns import TIME
from dstream.expr.calls import AggregateCall
from dstream.expr.syntax import Expression
from dstream.operators.aggregate.columns import ROW, saved_as


@dataclass(frozen=True)
class Partial:
    """`start` aggregates input rows, and `merge` aggregates the column itself. Without `merge`, it is added up.

    If `start` is no more than a function of one column or of `*`, `simply` names those two.
    """

    meaning: str
    start: str
    merge: str | None = None
    simply: tuple[str, str] | None = None

    @property
    def column(self) -> str:
        """Its column in the state."""
        return saved_as(self.meaning)


@dataclass(frozen=True)
class Recipe:
    """`final` is the call's value, as SQL over one row of the partials' columns."""

    partials: tuple[Partial, ...]
    final: str


ALIASES = {
    "mean": "avg",
    "countif": "count_if",
    "arbitrary": "first",
    "variance": "var_samp",
    "stddev": "stddev_samp",
    **dict.fromkeys(["argmin", "min_by"], "arg_min"),
    **dict.fromkeys(["argmax", "max_by"], "arg_max"),
}

IDEMPOTENT = frozenset(["min", "max", "bool_and", "bool_or", "bit_and", "bit_or"])
"""DISTINCT makes no difference to these."""

_NUMBERS = ("TINYINT", "SMALLINT", "INTEGER", "BIGINT", "HUGEINT", "FLOAT", "DOUBLE", "DECIMAL", "BOOLEAN")

# For each: the direction of its second argument, and which arguments must not be null.
_EXTREMES = {
    "arg_min": ("ASC", (0, 1)),
    "arg_max": ("DESC", (0, 1)),
    "arg_min_null": ("ASC", (1,)),
    "arg_max_null": ("DESC", (1,)),
    "arg_min_nulls_last": ("ASC", ()),
    "arg_max_nulls_last": ("DESC", ()),
}

# Over `n`, the means `x` and `y`, and the sums of products of deviations `xx`, `xy` and `yy`.
_SPREADS = {
    "var_pop": "{xx} / {n}",
    "var_samp": "{xx} / nullif({n} - 1, 0)",
    "stddev_pop": "sqrt({xx} / {n})",
    "stddev_samp": "sqrt({xx} / nullif({n} - 1, 0))",
}
_RELATIONS = {
    "covar_pop": "{xy} / {n}",
    "covar_samp": "{xy} / nullif({n} - 1, 0)",
    "corr": "{xy} / (sqrt({xx}) * sqrt({yy}))",
    "regr_count": "coalesce({n}, 0)",
    "regr_avgx": "{x}",
    "regr_avgy": "{y}",
    "regr_sxx": "{xx}",
    "regr_sxy": "{xy}",
    "regr_syy": "{yy}",
    "regr_slope": "{xy} / {xx}",
    "regr_intercept": "{y} - {x} * {xy} / nullif({xx}, 0)",
    "regr_r2": "CASE WHEN {xx} = 0 THEN NULL WHEN {yy} = 0 THEN 1 ELSE {xy} * {xy} / ({xx} * {yy}) END",
}


def recipe_for(call: AggregateCall, types: Mapping[str, str], timed: bool) -> Recipe | None:
    """The recipe for a call, given the SQL types of its arguments, if it has one."""
    function, arguments = ALIASES.get(call.function, call.function), call.arguments
    if call.distinct and not (function in IDEMPOTENT and len(arguments) == 1):
        return None
    if function in ("count_star", "count"):
        return _itself(_plain(call, "count", *(arguments or ["*"])))
    if function in ("sum", "avg", "count_if") and is_number(types[arguments[0]]):
        return totalling(function, _plain(call, "count_if" if function == "count_if" else "sum", *arguments), call)
    if function in (*IDEMPOTENT, "bit_xor", "product") and len(arguments) == 1:
        # A hugeint is saved as a decimal, which has no bits.
        cast = "::HUGEINT" if function.startswith("bit_") and types[arguments[0]] == "HUGEINT" else ""
        return _itself(_plain(call, function, *arguments, merge=lambda column: f"{function}({column}{cast})"))
    if function in ("min", "max") and arguments[1].isdigit():
        best = f"'{'ASC' if function == 'min' else 'DESC'}')[:{arguments[1]}]"
        merged = "CASE WHEN count({0}) > 0 THEN list_sort(flatten(list({0})), " + best + " END"
        return _itself(_plain(call, function, *arguments, merge=merged.format))
    if function in ("first", "last", "any_value"):
        required = arguments if function == "any_value" else ()
        return _picking(call, "last" if function == "last" else "first", call.orders, required, timed)
    if function in _EXTREMES and len(arguments) == 2:
        direction, required_at = _EXTREMES[function]
        orders = ((arguments[1], f"{direction} NULLS LAST"), *call.orders)
        return _picking(call, "first", orders, tuple(arguments[at] for at in required_at), timed)
    if function in _SPREADS:
        return _moments(call, {"x": arguments[0]}, _SPREADS[function])
    if function in _RELATIONS:
        return _moments(call, {"x": arguments[1], "y": arguments[0]}, _RELATIONS[function])
    return None


def distinct_recipe(call: AggregateCall, types: Mapping[str, str]) -> Recipe | None:
    """The recipe for a DISTINCT call whose partials start from one member of its set, and take in each member once."""
    function, value = ALIASES.get(call.function, call.function), call.arguments[0]
    suffix = f"(DISTINCT {value}){filter_clause(call.condition)}"
    count = Partial(f"count{suffix}", f"least(count({value}), 1)")
    if function == "count":
        return Recipe((count,), f"coalesce({count.column}, 0)")
    if function in ("sum", "avg") and is_number(types[value]):
        return totalling(function, Partial(f"sum{suffix}", f"list_sum([min({value})])"), count)
    return None


def totalling(function: str, total: Partial, count: Partial | AggregateCall) -> Recipe:
    """A sum, or the average that follows from it."""
    if function != "avg":
        return _itself(total)
    count = _plain(count, "count", *count.arguments) if isinstance(count, AggregateCall) else count
    return Recipe((total, count), f"{total.column}::DOUBLE / {count.column}")


def is_number(kind: str) -> bool:
    """Whether SQL can sum values of this type to a plain number."""
    return kind.removeprefix("U").partition("(")[0] in _NUMBERS and not kind.endswith("]")


def filter_clause(*conditions: str | None) -> str:
    """The FILTER that demands all of the conditions that are given."""
    given = [f"({condition})" for condition in conditions if condition]
    return f" FILTER (WHERE {' AND '.join(given)})" if given else ""


def _itself(partial: Partial) -> Recipe:
    return Recipe((partial,), partial.column)


def _plain(call: AggregateCall, function: str, *arguments: str, merge: Callable[[str], str] | None = None) -> Partial:
    sql = f"{function}({', '.join(arguments)}){filter_clause(call.condition)}"
    given = [Expression("", part["expression"]).column for part in call.expression.tree["arguments"]] or ["*"]
    simply = (function, given[0]) if len(given) == 1 and given[0] and not call.condition else None
    return Partial(sql, sql, merge(saved_as(sql)) if merge else None, simply)


def _picking(
    call: AggregateCall, end: str, orders: tuple[tuple[str, str], ...], required: tuple[str, ...], timed: bool
) -> Recipe:
    """The value at one `end` of an order, saved with its place in that order. Event time, then arrival, breaks ties."""
    orders = (*orders, (TIME, "ASC")) if timed else orders
    wanted = filter_clause(call.condition, *(f"({value}) IS NOT NULL" for value in required))
    ranking = "".join(f"{value} {direction}, " for value, direction in orders) + ROW
    meaning = f"{end}({call.arguments[0]} ORDER BY {ranking}){wanted}"
    fields, column = "".join(f", o{at} := {value}" for at, (value, _) in enumerate(orders)), saved_as(meaning)
    saved_ranking = "".join(f"{column}.o{at} {direction}, " for at, (_, direction) in enumerate(orders)) + ROW
    partial = Partial(
        meaning,
        f"{end}(struct_pack(v := {call.arguments[0]}{fields}) ORDER BY {ranking}){wanted}",
        f"{end}({column} ORDER BY {saved_ranking}){filter_clause(f'{column} IS NOT NULL')}",
    )
    return Recipe((partial,), f"{column}.v")


def _moments(call: AggregateCall, values: dict[str, str], final: str) -> Recipe:
    """Means and deviations from them, merged in pairs. Raw sums of squares would cancel each other's digits."""
    wanted = filter_clause(call.condition, *(f"({value}) IS NOT NULL" for value in values.values()))
    meaning = f"moments({', '.join(values.values())}){filter_clause(call.condition)}"
    column, count = saved_as(meaning), f"count(*){wanted}"
    doubles = {name: f"({value})::DOUBLE" for name, value in values.items()}
    starts, merges = {"n": count}, {"n": "a.n + b.n"}
    for name, value in doubles.items():
        # An average may be off by a rounding, which would give a constant a spread.
        least, greatest = f"min({value}){wanted}", f"max({value}){wanted}"
        starts[name] = f"CASE WHEN {least} = {greatest} THEN {least} ELSE avg({value}){wanted} END"
        merges[name] = f"a.{name} + (b.{name} - a.{name}) * b.n / (a.n + b.n)"
    for one, other in ((one, other) for one in values for other in values if one <= other):
        starts[one + other] = f"covar_pop({doubles[one]}, {doubles[other]}){wanted} * {count}"
        apart = f"(b.{one} - a.{one}) * (b.{other} - a.{other})"
        merges[one + other] = f"a.{one}{other} + b.{one}{other} + {apart} * a.n * b.n / (a.n + b.n)"
    partial = Partial(
        meaning,
        f"CASE WHEN {count} > 0 THEN {_struct(starts)} END",
        f"list_reduce(list({column}){filter_clause(f'{column} IS NOT NULL')}, lambda a, b: {_struct(merges)})",
    )
    return Recipe((partial,), final.format(**{name: f"{column}.{name}" for name in starts}))


def _struct(fields: Mapping[str, str]) -> str:
    return f"struct_pack({', '.join(f'{name} := {value}' for name, value in fields.items())})"
