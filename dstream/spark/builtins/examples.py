"""One definition of each shape."""

from dstream.spark.expressions.definitions import ANY, ARRAY, LAMBDA, NUMERIC, Invocation, builder, define
from dstream.spark.expressions.values import DOUBLE, INT, LONG, STRING, TIMESTAMP, Value, local_time
from dstream.spark.sql import types as T

define("upper ucase", [STRING], STRING, "upper({0})")
define("power pow", [DOUBLE, DOUBLE], DOUBLE, "pow({0}, {1})", display="POWER({all})")


@builder("hour", [TIMESTAMP])
def _hour(call: Invocation) -> Value:
    return call.result(f"CAST(hour({local_time(call[0], call.scope.timezone)}) AS INTEGER)", INT)


@builder("coalesce", [ANY], variadic=True)
def _coalesce(call: Invocation) -> Value:
    values = call.unify(call.args)
    return call.result(f"coalesce({', '.join(map(str, values))})", values[0].type, all(v.nullable for v in values))


@builder("count", [ANY], kind="aggregate", nullable=False)
def _count(call: Invocation) -> Value:
    return call.result(call.aggregate("count", call[0]), LONG)


@builder("sum", [NUMERIC], kind="aggregate", nullable=True)
def _sum(call: Invocation) -> Value:
    if isinstance(call[0].type, T.IntegralType):
        return call.result(f"CAST({call.aggregate('sum', call[0])} AS BIGINT)", LONG)
    return call.result(call.aggregate("sum", call.cast(call[0], DOUBLE)), DOUBLE)


@builder("row_number", [], kind="analytic", nullable=False)
def _row_number(call: Invocation) -> Value:
    return call.result(f"CAST({call.aggregate('row_number')} AS INTEGER)", INT)


@builder("explode explode_outer", [ARRAY], kind="generator")
def _explode(call: Invocation) -> Value:
    array, is_outer = call[0].type, call.name.endswith("outer")
    assert isinstance(array, T.ArrayType)
    columns = T.StructType().add("col", array.elementType, array.containsNull or is_outer)
    return call.result(call[0].sql, columns, detail=is_outer)


@builder("transform", [ARRAY, LAMBDA])
def _transform(call: Invocation) -> Value:
    array, names = call[0].type, call.parameters(1)
    assert isinstance(array, T.ArrayType)
    index = Value(f"CAST({names[-1]} - 1 AS INTEGER)", INT, False)
    body = call.apply(1, Value(names[0], array.elementType, array.containsNull), index)
    sql = f"list_transform({call[0]}, lambda {', '.join(names)}: {body})"
    return call.result(sql, T.ArrayType(body.type, body.nullable), call[0].nullable)
