"""Arithmetic on decimals, with Spark's precision and rounding.

DuckDB divides decimals as doubles, and never gives up digits of a fraction to make room. So quotients are found from
whole numbers, and Python computes what could need more than 38 digits on the way.
"""

import decimal
import functools
from collections.abc import Callable

import pyarrow as pa

from dstream.spark.expressions.coercion import as_decimal
from dstream.spark.expressions.definitions import Invocation
from dstream.spark.expressions.storage import sql_type
from dstream.spark.expressions.values import BYTE, Value, let
from dstream.spark.sql import types as T

_WIDE = decimal.Context(prec=160, rounding=decimal.ROUND_HALF_UP)
_METHODS = {"+": "add", "-": "subtract", "*": "multiply", "/": "divide", "%": "remainder", "div": "divide_int"}


def operand_type(value: Value) -> T.DecimalType:
    """The decimal that a number counts as beside one. A whole literal has only the digits that it is written with."""
    if value.literal and isinstance(value.type, T.IntegralType) and value.type != BYTE:
        return T.DecimalType(len(str(abs(value.literal.value))), 0)
    return as_decimal(value.type)


def calculate(call: Invocation, sign: str, a: Value, b: Value, nonzero: Callable[[Value], str]) -> Value:
    """One operation on two exact numbers. `nonzero` guards a divisor."""
    x, y = operand_type(a), operand_type(b)
    whole_x, whole_y, scale = x.precision - x.scale, y.precision - y.scale, max(x.scale, y.scale)
    whole, scale = {
        "*": (whole_x + whole_y + 1, x.scale + y.scale),
        "/": (whole_x + y.scale, max(6, x.scale + y.precision + 1)),
        "%": (min(whole_x, whole_y), scale),
        "div": (max(whole_x + y.scale, 1), 0),
    }.get(sign, (max(whole_x, whole_y) + 1, scale))
    fitted = scale if whole + scale <= 38 else max(38 - whole, min(scale, 6))
    kind = T.DecimalType(min(whole + scale, 38), fitted)
    right = nonzero(b) if sign in ("/", "%", "div") else b.sql
    if sign in ("+", "-", "*") and whole + scale <= 38:
        left = f"CAST({a} AS DECIMAL({kind.precision}, {x.scale}))"
        sql = f"CAST({left} {sign} CAST({right} AS {sql_type(y)}) AS {sql_type(kind)})"
    elif sign == "/" and whole + scale < 38:
        sql = _quotient(_unscaled(a.sql, x, scale + y.scale - x.scale + 1), _unscaled(right, y, 0), kind)
    else:
        exact = functools.partial(_exact, _METHODS[sign], kind.precision, kind.scale, call.scope.ansi)
        sql = call.python(f"{_METHODS[sign]}_{int(call.scope.ansi)}", exact, kind, a, right)
    return call.result(sql, kind, True if sign in ("/", "%", "div") or not call.scope.ansi else None)


def _unscaled(sql: str, kind: T.DecimalType, zeros: int) -> str:
    digits = f"CAST(replace(CAST({sql} AS VARCHAR), '.', '') AS HUGEINT)" if kind.scale else f"CAST({sql} AS HUGEINT)"
    return f"({digits} * {10**zeros})" if zeros else digits


def _quotient(tenfold: str, divisor: str, kind: T.DecimalType) -> str:
    rounded = let(f"({tenfold} // {divisor})", lambda q: f"(({q} + if({q} < 0, -5, 5)) // 10)")
    unit = f"CAST('{decimal.Decimal(1).scaleb(-kind.scale):f}' AS DECIMAL({kind.scale + 1}, {kind.scale}))"
    return f"CAST(CAST({rounded} AS DECIMAL(38, 0)) * {unit} AS {sql_type(kind)})"


def _exact(method: str, precision: int, scale: int, ansi: bool, left: pa.Array, right: pa.Array) -> pa.Array:
    operate, unit = getattr(_WIDE, method), decimal.Decimal(1).scaleb(-scale)

    def one(a: decimal.Decimal | None, b: decimal.Decimal | None) -> decimal.Decimal | None:
        if a is None or b is None:
            return None
        result = _WIDE.quantize(operate(a, b), unit)
        if result and result.adjusted() >= precision - scale:
            if ansi:
                raise ArithmeticError(f"[NUMERIC_VALUE_OUT_OF_RANGE] {result} is no DECIMAL({precision},{scale}).")
            return None
        return result

    return pa.array(list(map(one, left.to_pylist(), right.to_pylist())), pa.decimal128(precision, scale))
