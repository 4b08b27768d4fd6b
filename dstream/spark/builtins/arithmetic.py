"""The arithmetic and bitwise operators."""

from dstream.spark.expressions.definitions import NUMERIC, Invocation, builder, define
from dstream.spark.expressions.values import DOUBLE, Value


@builder("+ - * %", [NUMERIC, NUMERIC], display="({0} {name} {1})")
def _arithmetic(call: Invocation) -> Value:
    a, b = call.unify(call.args)
    return call.result(f"({a} {call.name} {b})", a.type)


define("/", [DOUBLE, DOUBLE], DOUBLE, "({0} / {1})", display="({0} / {1})", nullable=True)
define("negative", [NUMERIC], 0, "(- {0})", display="(- {0})")
