"""The arithmetic and bitwise operators. In ANSI mode an overflow fails, and so does a zero divisor."""

from dataclasses import replace

from dstream.spark.expressions import decimals, time_arithmetic
from dstream.spark.expressions.casts import wrap_around
from dstream.spark.expressions.definitions import ANY, INTEGRAL, NUMERIC, Family, Invocation, builder, define, one_of
from dstream.spark.expressions.storage import sql_type
from dstream.spark.expressions.values import DOUBLE, LONG, NULL, STRING, Value, fail, let
from dstream.spark.sql import types as T

_INFIX = "({0} {name} {1})"
_SIGNED = one_of(NUMERIC, Family("an interval", (T.AnsiIntervalType,)))


@builder("+ - *", [ANY, ANY], display=_INFIX)
def _arithmetic(call: Invocation) -> Value:
    sign, (a, b) = call.name, call.args
    if any(map(time_arithmetic.is_temporal, call.args)):
        if sign != "*":
            return time_arithmetic.add(call, sign, a, b)
        a, b = (a, b) if time_arithmetic.is_temporal(a) else (b, a)
        b = call.coerce(b, NUMERIC)
        return time_arithmetic.scale(call, sign, a, b, b.sql)
    a, b = _numbers(call)
    if _is_decimal(a, b):
        return decimals.calculate(call, sign, a, b, str)
    wraps = isinstance(a.type, T.IntegralType) and not call.scope.ansi
    sql = wrap_around(f"CAST({a} AS HUGEINT) {sign} {b}", a.type) if wraps else f"({a} {sign} {b})"
    return call.result(sql, a.type, a.nullable or b.nullable)


@builder("/ % div", [ANY, ANY], display=_INFIX, nullable=True)
@builder("mod", [ANY, ANY], nullable=True)
def _division(call: Invocation) -> Value:
    """The guard against zero reads the dividend too, which a chain of divisions must not double at each link."""
    results = []

    def divide(dividend: str) -> str:
        results.append(_divided(call, replace(a, sql=dividend), b))
        return results[-1].sql

    a, b = (call[0], call.coerce(call[1], NUMERIC)) if time_arithmetic.is_temporal(call[0]) else _numbers(call)
    sql = divide(a.sql) if _is_nonzero(call) or not call.scope.ansi else let(a, divide)
    return call.result(sql, results[-1].type)


def _divided(call: Invocation, a: Value, b: Value) -> Value:
    sign = call.name.replace("mod", "%")
    if time_arithmetic.is_temporal(a):
        if sign != "/":
            raise call.mismatch("it needs two numbers")
        return time_arithmetic.scale(call, "/", a, b, _nonzero(call, a, b, always=True))
    if _is_decimal(a, b):
        exact = decimals.calculate(call, sign, a, b, lambda divisor: _nonzero(call, a, divisor))
        return Value(wrap_around(exact.sql, LONG), LONG) if sign == "div" else exact
    if sign == "/":
        return Value(f"({call.cast(a, DOUBLE)} / {_nonzero(call, a, call.cast(b, DOUBLE))})", DOUBLE)
    if sign == "div":
        a, b = call.cast(call.coerce(a, INTEGRAL), LONG), call.cast(b, LONG)
        return Value(f"({a} // {_nonzero(call, a, b)})", LONG)
    divisor = _nonzero(call, a, b)
    if isinstance(a.type, T.IntegralType) and not (call[1].literal and call[1].literal.value != -1):
        divisor = let(divisor, lambda by: f"if({by} = -1, 1, {by})")  # DuckDB fails on the least number and -1.
    return Value(f"({a} % {divisor})", a.type)


@builder("negative", [_SIGNED])
@builder("unary-", [_SIGNED], display="(- {0})")
def _negative(call: Invocation) -> Value:
    kind = call[0].type
    wraps = isinstance(kind, T.IntegralType) and not call.scope.ansi
    return call.result(wrap_around(f"- CAST({call[0]} AS HUGEINT)", kind) if wraps else f"(- {call[0]})", kind)


define("positive", [_SIGNED], 0, "{0}", display="(+ {0})")
define("~", [INTEGRAL], 0, "(~ {0})", display="~{0}")


@builder("& | ^", [ANY, ANY], display=_INFIX)
def _bitwise(call: Invocation) -> Value:
    a, b = (call.coerce(each, INTEGRAL) for each in call.unify(call.args))
    sql = f"xor({a}, {b})" if call.name == "^" else f"{a} {call.name} {b}"
    return call.result(f"CAST({sql} AS {sql_type(a.type)})", a.type)


@builder("<< >> >>>", [ANY, ANY], display=_INFIX)
def _shift(call: Invocation) -> Value:
    return call.invoke({"<<": "shiftleft", ">>": "shiftright", ">>>": "shiftrightunsigned"}[call.name], *call.args)


def _numbers(call: Invocation) -> list[Value]:
    """The two operands in one type, except that a decimal and another exact number keep theirs."""
    values = call.args
    kinds = {value.type for value in values}
    if not all(isinstance(kind, T.NumericType | T.StringType | T.NullType) for kind in kinds):
        raise call.mismatch("it needs two numbers")
    if call.scope.ansi and STRING in kinds and kinds <= {STRING, NULL}:
        raise call.mismatch("it needs a number on one side at least")
    if not call.scope.ansi or kinds == {NULL}:
        values = [call.cast(each, DOUBLE) if each.type == STRING or kinds == {NULL} else each for each in values]
    return values if _is_decimal(*values) else call.unify(values)


def _is_decimal(*values: Value) -> bool:
    is_exact = all(isinstance(value.type, T.DecimalType | T.IntegralType) for value in values)
    return is_exact and any(isinstance(value.type, T.DecimalType) for value in values)


def _is_nonzero(call: Invocation) -> bool:
    written = call[1].literal
    return bool(written and isinstance(written.type, T.NumericType) and written.value)


def _nonzero(call: Invocation, dividend: Value, divisor: Value, *, always: bool = False) -> str:
    """The divisor. Where it is zero, the result is null if ANSI is off or the dividend is null."""
    if _is_nonzero(call):
        return divisor.sql
    if not (call.scope.ansi or always):
        return f"nullif({divisor}, 0)"
    error = fail("DIVIDE_BY_ZERO", "'Division by zero. To get null for it, use try_divide or try_mod.'")
    zero = f"CASE WHEN {dividend} IS NOT NULL THEN {error} END" if dividend.nullable else error
    return let(divisor, lambda by: f"CASE WHEN {by} = 0 THEN {zero} ELSE {by} END")
