"""The functions of numbers."""

import decimal
import math

from dstream.spark.errors import unsupported
from dstream.spark.expressions.definitions import ANY, INTEGRAL, NUMERIC, Invocation, builder, define, one_of
from dstream.spark.expressions.fallbacks import by_row
from dstream.spark.expressions.storage import sql_type
from dstream.spark.expressions.templates import fill
from dstream.spark.expressions.values import DOUBLE, INT, LONG, STRING, Value
from dstream.spark.sql import types as T

_NAN = "CAST('nan' AS DOUBLE)"
_MOST_PLACES = 12

for _name, _sql in {
    **{name: f"{name}({{0}})" for name in ("exp", "cbrt", "sin", "cos", "tan", "asin", "acos", "atan")},
    **{name: f"{name}({{0}})" for name in ("sinh", "cosh", "tanh")},
    "sqrt": f"if({{0}} < 0, {_NAN}, sqrt(abs({{0}})))",
    "degrees": f"({{0}} * CAST('{180 / math.pi!r}' AS DOUBLE))",
    "radians": f"({{0}} * CAST('{math.pi / 180!r}' AS DOUBLE))",
    "log10": "log10(if({0} <= 0, NULL, {0}))",
    "log2": "(ln(if({0} <= 0, NULL, {0})) / ln(2))",
}.items():
    define(_name, [DOUBLE], DOUBLE, _sql, display=f"{_name.upper()}({{0}})", nullable=True)

define("ln", [DOUBLE], DOUBLE, "ln(if({0} <= 0, NULL, {0}))", nullable=True)
define("rint", [DOUBLE], DOUBLE, "if(abs({0} - trunc({0})) = 0.5, round({0} / 2) * 2, round({0}))", nullable=True)
define("atan2", [DOUBLE, DOUBLE], DOUBLE, "atan2({0} + 0, {1} + 0)", display="ATAN2({all})")
define("pi", [], DOUBLE, "pi()", display="PI()")
define("e", [], DOUBLE, "exp(1)", display="E()")
define("factorial", [INT], LONG, "CAST(factorial(if({0} BETWEEN 0 AND 20, {0}, NULL)) AS BIGINT)", nullable=True)


@builder("power pow", [DOUBLE, DOUBLE])
def _power(call: Invocation) -> Value:
    """For Java, one to the power of NaN or infinity is NaN."""
    sql = fill(f"if(abs({{0}}) = 1 AND NOT isfinite({{1}}), {_NAN}, pow({{0}}, {{1}}))", *call.args)
    return call.result(
        sql, DOUBLE, name=f"{'POWER' if call.name == 'power' else 'pow'}({call[0].text}, {call[1].text})"
    )


@builder("sign signum", [DOUBLE], nullable=True)
def _signum(call: Invocation) -> Value:
    sql = fill("if(isnan({0}) OR {0} = 0, {0}, CAST(sign({0}) AS DOUBLE))", call[0])
    return call.result(sql, DOUBLE, name=f"{'SIGNUM' if call.name == 'signum' else 'sign'}({call[0].text})")


@builder("log", [DOUBLE, DOUBLE], optional=1, nullable=True)
def _log(call: Invocation) -> Value:
    base, number = [call.invoke("e"), *call.args][-2:]
    sql = f"({call.invoke('ln', number)} / {call.invoke('ln', base)})"
    return call.result(sql, DOUBLE, name=f"LOG({base.text}, {number.text})")


@builder("log1p expm1", [DOUBLE], nullable=True)
@builder("hypot", [DOUBLE, DOUBLE])
def _precise(call: Invocation) -> Value:
    sql = by_row(call, _from_math, DOUBLE, *call.args, function=call.name)
    return call.result(sql, DOUBLE, name=f"{call.name.upper()}({', '.join(arg.text for arg in call.args)})")


def _from_math(*numbers: float, function: str) -> float | None:
    try:
        return float(getattr(math, function)(*numbers))
    except (OverflowError, ValueError) as error:
        return math.inf if isinstance(error, OverflowError) else None


@builder("abs", [NUMERIC])
def _abs(call: Invocation) -> Value:
    if call.scope.ansi or not isinstance(call[0].type, T.IntegralType):
        return call.result(f"abs({call[0]})", call[0].type)
    return call.result(fill("if({0} < 0, {1}, {0})", call[0], call.invoke("negative", call[0])), call[0].type)


@builder("floor ceil ceiling", [NUMERIC], nullable=True)
def _whole(call: Invocation) -> Value:
    kind, function = call[0].type, call.name.removesuffix("ing")
    name = f"{call.name if call.name == 'ceiling' else call.name.upper()}({call[0].text})"
    if isinstance(kind, T.DecimalType):
        kind = T.DecimalType(min(kind.precision - kind.scale + bool(kind.scale), 38), 0)
        return call.result(f"CAST({function}({call[0]}) AS {sql_type(kind)})", kind, name=name)
    if isinstance(kind, T.IntegralType):
        return call.result(f"CAST({call[0]} AS BIGINT)", LONG, name=name)
    limits = f"WHEN {{0}} >= {2**63}e0 THEN {2**63 - 1} WHEN {{0}} < -{2**63}e0 THEN -{2**63 - 1} - 1"
    sql = (
        f"CASE WHEN isnan({{0}}) THEN 0 {'' if call.scope.ansi else limits} ELSE CAST({function}({{0}}) AS BIGINT) END"
    )
    return call.result(fill(sql, call.cast(call[0], DOUBLE)), LONG, name=name)


@builder("round bround", [NUMERIC, INT], defaults=(0,), nullable=True)
def _round(call: Invocation) -> Value:
    value, given, places, to_even = call[0], call[0].type, call.constant(1), call.name == "bround"
    if places is None or not -18 <= places <= 38:
        raise unsupported(f"{call.name} to {call[1].text} places")
    if isinstance(given, T.FloatType | T.DoubleType):
        return call.result(f"CAST({_round_double(call, places, to_even)} AS {sql_type(given)})", given)
    kind, scale = given, 0
    if isinstance(given, T.DecimalType):
        whole, scale = given.precision - given.scale + 1, given.scale
        kept = max(min(scale, places), 0)
        kind = T.DecimalType(min(max(whole, 1 - places) + kept, 38), kept)
    if places >= scale:
        return call.result(f"CAST({value} AS {sql_type(kind)})", kind)
    exact = f"CAST({value} AS DECIMAL(38,{scale}))"
    sql = f"round({{0}}, {places})"
    if to_even:
        step = decimal.Decimal(1).scaleb(-places)
        sql = f"if(abs({{0}}) % {step * 2:f} = {step / 2:f}, trunc({{0}}, {places}), {sql})"
    wide = T.DecimalType(38, max(places, 0))
    return call.result(call.cast(Value(f"CAST({fill(sql, exact)} AS {sql_type(wide)})", wide), kind).sql, kind)


def _round_double(call: Invocation, places: int, to_even: bool) -> str:
    """Spark rounds the digits that a double prints as, so it is a tie if it is the double that is nearest to one."""
    number = call.cast(call[0], DOUBLE)
    if abs(places) > _MOST_PLACES:
        return by_row(call, _round_digits, DOUBLE, number, places=places, to_even=to_even)
    up, down = (f"* 1e{places}", f"/ 1e{places}") if places >= 0 else (f"/ 1e{-places}", f"* 1e{-places}")
    below = f"floor(abs({{0}}) {up})"
    tie = f"({below} + 0.5e0) {down}"
    goes_up = f"abs({{0}}) > {tie} OR (abs({{0}}) = {tie} AND {below} % 2 = 1)" if to_even else f"abs({{0}}) >= {tie}"
    rounded = f"(sign({{0}}) * ({below} + CAST({goes_up} AS DOUBLE))) {down}"
    return fill(f"if(abs({{0}}) {up} < {2**52}, if({rounded} = 0, 0, {rounded}), {{0}})", number)


def _round_digits(number: float, places: int, to_even: bool) -> float:
    if not math.isfinite(number):
        return number
    context = decimal.Context(400, decimal.ROUND_HALF_EVEN if to_even else decimal.ROUND_HALF_UP)
    return float(decimal.Decimal(repr(number)).quantize(decimal.Decimal(1).scaleb(-places), context=context)) + 0


@builder("pmod", [ANY, ANY], nullable=True)
def _pmod(call: Invocation) -> Value:
    rest = call.invoke("%", *call.args)
    again = call.cast(call.invoke("%", call.invoke("+", Value("_vr", rest.type), call[1]), call[1]), rest.type)
    return call.result(f"list_transform([{rest}], lambda _vr: if(_vr < 0, {again}, _vr))[1]", rest.type)


@builder("try_divide", [ANY, ANY], nullable=True)
def _try_divide(call: Invocation) -> Value:
    divisor = call.coerce(call[1], NUMERIC)
    return call.invoke("/", call[0], Value(f"nullif({divisor}, 0)", divisor.type))


@builder("shiftleft shiftright shiftrightunsigned", [one_of(INT, LONG), INT])
def _shift(call: Invocation) -> Value:
    """As in Java, the distance counts modulo the width, and bits that leave at the top are lost."""
    kind, bits = call[0].type, 64 if call[0].type == LONG else 32
    distance, half = f"({call[1]} & {bits - 1})", 1 << bits - 1
    if call.name == "shiftright":
        return call.result(f"({call[0]} >> {distance})", kind)
    unsigned = f"(CAST({call[0]} AS HUGEINT) & {2 * half - 1})"
    shifted = f"({unsigned} {'<<' if call.name == 'shiftleft' else '>>'} {distance})"
    return call.result(f"CAST((({shifted} + {half}) & {2 * half - 1}) - {half} AS {sql_type(kind)})", kind)


@builder("rand random randn uuid", [INTEGRAL], optional=1, foldable=False, nullable=False)
def _random(call: Invocation) -> Value:
    if call.args:
        raise unsupported(f"a seed in {call.name}", "Leave it out. Spark's numbers depend on its partitions.")
    if call.name == "uuid":
        return call.result("CAST(uuid() AS VARCHAR)", STRING)
    return call.result(
        "(sqrt(-2 * ln(1 - random())) * cos(2 * pi() * random()))" if call.name == "randn" else "random()", DOUBLE
    )
