"""Choosing among values: nulls, NaN, the least and the greatest, and failing on purpose."""

from dstream.spark.expressions.coercion import contains
from dstream.spark.expressions.definitions import ANY, Family, Invocation, builder, define
from dstream.spark.expressions.templates import fill, listed
from dstream.spark.expressions.values import BOOLEAN, DOUBLE, NULL, STRING, Value, fail
from dstream.spark.sql import types as T

_FLOATING = Family("a double", (T.DoubleType, T.FloatType), (DOUBLE,))

define("isnan", [_FLOATING], BOOLEAN, "coalesce(isnan({0}), FALSE)", nullable=False)
define(
    "raise_error",
    [STRING],
    NULL,
    f"CAST({fail('USER_RAISED_EXCEPTION', '{0}')} AS INTEGER)",
    nullable=True,
    foldable=False,
    display="raise_error(USER_RAISED_EXCEPTION, map(errorMessage, {0}))",
)


@builder("coalesce", [ANY], variadic=True)
@builder("nvl ifnull", [ANY, ANY])
def _coalesce(call: Invocation) -> Value:
    values = call.unify(call.args)
    return call.result(f"coalesce({listed(values)})", values[0].type, all(value.nullable for value in values))


@builder("if", [BOOLEAN, ANY, ANY], display="(IF({all}))")
def _if(call: Invocation) -> Value:
    return call.invoke("when", *call.args)


@builder("nvl2", [ANY, ANY, ANY])
def _nvl2(call: Invocation) -> Value:
    return call.invoke("when", call.invoke("isnotnull", call[0]), call[1], call[2])


@builder("nullif", [ANY, ANY], nullable=True)
def _nullif(call: Invocation) -> Value:
    return call.result(f"CASE WHEN {call.invoke('=', *call.args)} THEN NULL ELSE {call[0]} END", call[0].type)


@builder("nullifzero zeroifnull", [ANY])
def _zero(call: Invocation) -> Value:
    return call.invoke("nullif" if call.name == "nullifzero" else "coalesce", call[0], 0)


@builder("nanvl", [_FLOATING, _FLOATING])
def _nanvl(call: Invocation) -> Value:
    values = call.unify(call.args)
    return call.result(fill("if(isnan({0}), {1}, {0})", *values), values[0].type)


@builder("equal_null", [ANY, ANY])
def _equal_null(call: Invocation) -> Value:
    return call.invoke("<=>", *call.args)


@builder("greatest least", [ANY, ANY], variadic=True)
def _greatest(call: Invocation) -> Value:
    values = call.unify(call.args)
    if contains(values[0].type, T.MapType) or len({arg.type == STRING for arg in call.args if arg.type != NULL}) > 1:
        raise call.mismatch("its arguments cannot be compared")
    sql = f"{call.name}({listed(values)})"
    if isinstance(values[0].type, T.StructType | T.ArrayType):
        sql = call.invoke("array_max" if call.name == "greatest" else "array_min", call.invoke("array", *values)).sql
    return call.result(sql, values[0].type, all(value.nullable for value in values))


@builder("assert_true", [BOOLEAN, STRING], optional=1, nullable=True, foldable=False)
def _assert_true(call: Invocation) -> Value:
    message = call[1] if call.args[1:] else f"'{call[0].text}' is not true!"
    error = call.invoke("raise_error", message)
    return call.result(
        f"if({call[0]}, NULL, {error})", NULL, name=f"assert_true({call[0].text}, {error.children[0].text})"
    )


@builder("typeof", [ANY], nullable=False)
def _typeof(call: Invocation) -> Value:
    return call.invoke("coalesce", call[0].type.simpleString())
