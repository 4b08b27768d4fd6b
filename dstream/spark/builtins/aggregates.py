"""Aggregates and window functions. Each is made of DuckDB aggregates that a stream can merge, where there are such."""

from dataclasses import replace

from dstream.core import codes
from dstream.spark.errors import analysis, unsupported
from dstream.spark.expressions.coercion import contains
from dstream.spark.expressions.definitions import ANY, INTEGRAL, NUMERIC, OVER_MARK, Family, Invocation, builder
from dstream.spark.expressions.ordering import sort_key
from dstream.spark.expressions.storage import sql_type
from dstream.spark.expressions.templates import fill, listed
from dstream.spark.expressions.values import BOOLEAN, DOUBLE, INT, LONG, Value
from dstream.spark.sql import types as T

_SO_FAR = "ROWS BETWEEN UNBOUNDED PRECEDING AND CURRENT ROW"
_BOOLEAN = Family("a boolean", (T.BooleanType,), (BOOLEAN,))
_MEASURE = Family("a number or a time", (T.NumericType, T.DatetimeType), (DOUBLE,))


def _ordered(call: Invocation, value: Value) -> str:
    if contains(value.type, T.MapType):
        raise call.mismatch("maps cannot be compared")
    return sort_key(value.sql, value.type)


@builder("count", [ANY], variadic=True, kind="aggregate", nullable=False)
def _count(call: Invocation) -> Value:
    if len(call) == 1:
        is_every_row = call[0].literal and not call[0].nullable and not call.node.distinct
        return call.result(call.aggregate("count", "*" if is_every_row else call[0]), LONG)
    row = listed([f"f{at} := {arg}" for at, arg in enumerate(call.args)])
    is_whole = " AND ".join(f"{arg} IS NOT NULL" for arg in call.args)
    return call.result(call.aggregate("count", f"struct_pack({row})", where=is_whole), LONG)


@builder("count_if", [_BOOLEAN], kind="aggregate", nullable=False)
def _count_if(call: Invocation) -> Value:
    return call.result(call.aggregate("count", f"nullif({call[0]}, FALSE)"), LONG)


@builder("approx_count_distinct", [ANY, DOUBLE], optional=1, kind="aggregate", nullable=False, display="{name}({0})")
def _approx_count_distinct(call: Invocation) -> Value:
    """The exact count, which is within any error that is allowed."""
    exact = replace(call, node=replace(call.node, distinct=True))
    return call.result(exact.aggregate("count", call[0]), LONG)


@builder("sum try_sum", [NUMERIC], kind="aggregate", nullable=True)
def _sum(call: Invocation) -> Value:
    given = call[0].type
    if not isinstance(given, T.IntegralType | T.DecimalType):
        return call.result(call.aggregate("sum", call.cast(call[0], DOUBLE)), DOUBLE)
    kind = T.DecimalType(min(given.precision + 10, 38), given.scale) if isinstance(given, T.DecimalType) else LONG
    total, is_safe = call.aggregate("sum", call[0]), call.name == "try_sum" or not call.scope.ansi
    if kind == LONG and is_safe and call.name == "sum":
        total = f"(({total} + {2**63}) % {2**64} + {2**64}) % {2**64} - {2**63}"
    return call.result(f"{'TRY_' * is_safe}CAST({total} AS {sql_type(kind)})", kind)


@builder("avg mean", [NUMERIC], kind="aggregate", nullable=True)
def _avg(call: Invocation) -> Value:
    if not isinstance(given := call[0].type, T.DecimalType):
        is_exact = isinstance(given, T.IntegralType) and given != LONG
        return call.result(call.aggregate("avg", call[0] if is_exact else call.cast(call[0], DOUBLE)), DOUBLE)
    kind = T.DecimalType(min(given.precision + 4, 38), min(given.scale + 4, 38))
    # DuckDB divides decimals as doubles, so this divides their digits, and rounds half away from zero.
    digits = f"CAST(replace(CAST({call.aggregate('sum', call[0])} AS VARCHAR), '.', '') AS HUGEINT)"
    quotient = f"({{0}} * {2 * 10 ** (kind.scale - given.scale)} + sign({{0}}) * {{1}}) // (2 * nullif({{1}}, 0))"
    scaled = quotient.format(digits, call.aggregate("count", call[0]))
    unit = f"CAST('0.{1:0{kind.scale}}' AS DECIMAL({kind.scale},{kind.scale}))"
    return call.result(f"CAST(CAST({scaled} AS DECIMAL(38,0)) * {unit} AS {sql_type(kind)})", kind)


@builder("min max", [ANY], kind="aggregate", nullable=True)
def _extreme(call: Invocation) -> Value:
    key = _ordered(call, call[0])
    sql = call.aggregate(call.name, key) if key == call[0].sql else call.aggregate(f"arg_{call.name}", call[0], key)
    return call.result(sql, call[0].type)


@builder("min_by max_by", [ANY, ANY], kind="aggregate", nullable=True)
def _extreme_by(call: Invocation) -> Value:
    return call.result(call.aggregate(f"arg_{call.name[:3]}_null", call[0], _ordered(call, call[1])), call[0].type)


@builder("first first_value any_value last last_value", [ANY, BOOLEAN], optional=1, kind="aggregate", nullable=True)
def _first(call: Invocation) -> Value:
    skips_nulls = call.node.ignore_nulls or (len(call) > 1 and call.constant(1))
    function = "last" if call.name.startswith("last") else "first"
    if skips_nulls and call.has_over:
        sql = call.aggregate(function, f"{call[0]} IGNORE NULLS")
    else:
        sql = call.aggregate(function, call[0], where=f"{call[0]} IS NOT NULL" if skips_nulls else None)
    return call.result(sql, call[0].type, name=f"{call.name}({call[0].text})")


@builder("collect_list array_agg collect_set", [ANY], kind="aggregate", nullable=False)
def _collect(call: Invocation) -> Value:
    kind, is_set = T.ArrayType(call[0].type, False), call.name == "collect_set"
    if is_set:
        _ordered(call, call[0])
    items = call.aggregate("list", call[0], where=f"{call[0]} IS NOT NULL")
    sql = f"coalesce({f'list_sort(list_distinct({items}))' if is_set else items}, CAST([] AS {sql_type(kind)}))"
    return call.result(sql, kind, name=f"collect_list({call[0].text})" if call.name == "array_agg" else "")


@builder("bool_and every bool_or some any", [_BOOLEAN], kind="aggregate", nullable=True)
def _logical(call: Invocation) -> Value:
    return call.result(
        call.aggregate("bool_and" if call.name in ("bool_and", "every") else "bool_or", call[0]), BOOLEAN
    )


@builder("bit_and bit_or bit_xor", [INTEGRAL], kind="aggregate", nullable=True)
def _bits(call: Invocation) -> Value:
    return call.result(call.aggregate(call.name, call[0]), call[0].type)


@builder("product", [DOUBLE], kind="aggregate", nullable=True)
def _product(call: Invocation) -> Value:
    return call.result(call.aggregate("product", call[0]), DOUBLE)


@builder("stddev std stddev_samp stddev_pop variance var_samp var_pop", [DOUBLE], kind="aggregate", nullable=True)
def _spread(call: Invocation) -> Value:
    function = {"std": "stddev_samp"}.get(call.name, call.name)
    return call.result(_moment(call, function), DOUBLE)


@builder("covar_pop covar_samp corr", [DOUBLE, DOUBLE], kind="aggregate", nullable=True)
def _relation(call: Invocation) -> Value:
    sql = _moment(call, call.name)
    if call.name == "corr":
        both = f"{call[0]} IS NOT NULL AND {call[1]} IS NOT NULL"
        is_flat = " OR ".join(
            f"{call.aggregate('min', a, where=both)} = {call.aggregate('max', a, where=both)}" for a in call.args
        )
        sql = f"CASE WHEN {is_flat} THEN NULL ELSE {sql} END"
    return call.result(sql, DOUBLE)


@builder("skewness kurtosis", [DOUBLE], kind="aggregate", nullable=True)
def _shape(call: Invocation) -> Value:
    """Spark's are those of a population, and null if nothing varies. DuckDB's skewness is that of a sample."""
    count = call.aggregate("count", call[0])
    skewness = f"if({count} = 2, 0, {_moment(call, 'skewness')} * ({count} - 2) / sqrt({count} * ({count} - 1)))"
    sql = skewness if call.name == "skewness" else _moment(call, "kurtosis_pop")
    return call.result(f"CASE WHEN {_moment(call, 'var_pop')} != 0 THEN {sql} END", DOUBLE)


def _moment(call: Invocation, function: str) -> str:
    """DuckDB fails on NaN or infinity, where Spark gives NaN. Zero times those is NaN, which `max` finds."""
    zeroed = "CASE WHEN isfinite({0}) THEN {0} WHEN {0} IS NOT NULL THEN 0 END"
    finite = call.aggregate(function, *(fill(zeroed, arg) for arg in call.args))
    zero = call.aggregate("max", " + ".join(f"{arg} * 0" for arg in call.args))
    return f"({finite} + abs({zero}))"


def _fractions(call: Invocation) -> tuple[str, bool]:
    """SQL for the second argument, and whether it is an array."""
    is_many = isinstance(call[1].type, T.ArrayType)
    call.args[1] = call.coerce(call[1], T.ArrayType(DOUBLE) if is_many else DOUBLE)
    given = call.constant(1)
    if (not given and is_many) or not all(
        each is not None and 0 <= each <= 1 for each in (given if is_many else [given])
    ):
        raise analysis(codes.INVALID_ARGUMENT, f"{call.name} needs percentages from 0 to 1, not {given}.")
    return f"CAST({given} AS DOUBLE{'[]' * is_many})", is_many


@builder("percentile_approx approx_percentile", [_MEASURE, ANY, INTEGRAL], defaults=(10000,), kind="aggregate")
def _percentile_approx(call: Invocation) -> Value:
    """The exact percentile, which is what Spark gives until a group has more rows than the accuracy."""
    fractions, is_many = _fractions(call)
    kind = T.ArrayType(call[0].type, False) if is_many else call[0].type
    return call.result(call.aggregate("quantile_disc", call[0], fractions), kind, True)


@builder("percentile", [NUMERIC, ANY, INTEGRAL], defaults=(1,), kind="aggregate", nullable=True)
def _percentile(call: Invocation) -> Value:
    if not call[2].is_constant or call.constant(2) != 1:
        raise unsupported("a frequency in percentile")
    fractions, is_many = _fractions(call)
    sql = call.aggregate("quantile_cont", call.cast(call[0], DOUBLE), fractions)
    return call.result(sql, T.ArrayType(DOUBLE, False) if is_many else DOUBLE)


@builder("median", [NUMERIC], kind="aggregate", nullable=True)
def _median(call: Invocation) -> Value:
    return call.result(call.aggregate("quantile_cont", call.cast(call[0], DOUBLE), "0.5"), DOUBLE)


@builder("mode", [ANY], kind="aggregate", nullable=True)
def _mode(call: Invocation) -> Value:
    return call.result(call.aggregate("mode", call[0]), call[0].type)


@builder("row_number rank dense_rank percent_rank cume_dist", [], kind="analytic", nullable=False)
def _rank(call: Invocation) -> Value:
    kind = DOUBLE if call.name in ("percent_rank", "cume_dist") else INT
    frame = None if call.name == "cume_dist" else _SO_FAR
    name = f"{call.name.upper() if call.name.endswith('rank') else call.name}()"
    return call.result(f"CAST({call.aggregate(call.name)} AS {sql_type(kind)})", kind, name=name, detail=frame)


@builder("ntile", [INT], defaults=(1,), kind="analytic", nullable=False)
def _ntile(call: Invocation) -> Value:
    return call.result(f"CAST({call.aggregate('ntile', _positive(call, 0))} AS INTEGER)", INT, detail=_SO_FAR)


@builder("nth_value", [ANY, INT], kind="analytic", nullable=True)
def _nth_value(call: Invocation) -> Value:
    name = f"nth_value({call[0].text}, {call[1].text}){_nulls(call).lower()}"
    return call.result(f"nth_value({call[0]}, {_positive(call, 1)}{_nulls(call)}){OVER_MARK}", call[0].type, name=name)


@builder("lag lead", [ANY, INT, ANY], defaults=(1, None), kind="analytic")
def _lag(call: Invocation) -> Value:
    value, offset, default = call[0], call.constant(1), call.coerce(call[2], call[0].type)
    function = call.name if offset >= 0 else {"lag": "lead", "lead": "lag"}[call.name]
    sql = f"{function}({value}, {abs(offset)}, {default}{_nulls(call)}){OVER_MARK}"
    row = f"{offset if call.name == 'lead' else -offset} FOLLOWING"
    return call.result(sql, value.type, value.nullable or default.nullable, detail=f"ROWS BETWEEN {row} AND {row}")


def _nulls(call: Invocation) -> str:
    return " IGNORE NULLS" * call.node.ignore_nulls


def _positive(call: Invocation, at: int) -> str:
    if (number := call.constant(at) or 0) <= 0:
        raise analysis(codes.INVALID_ARGUMENT, f"{call.name} needs a number above zero, not {call[at].text}.")
    return str(number)
