"""Comparisons, logic and CASE."""

from dstream.spark.expressions.definitions import ANY, Invocation, builder, define
from dstream.spark.expressions.values import BOOLEAN, Value

define("and", [BOOLEAN, BOOLEAN], BOOLEAN, "({0} AND {1})", display="({0} AND {1})")
define("or", [BOOLEAN, BOOLEAN], BOOLEAN, "({0} OR {1})", display="({0} OR {1})")
define("not", [BOOLEAN], BOOLEAN, "(NOT {0})", display="(NOT {0})")
define("isnull", [ANY], BOOLEAN, "({0} IS NULL)", display="({0} IS NULL)", nullable=False)
define("isnotnull", [ANY], BOOLEAN, "({0} IS NOT NULL)", display="({0} IS NOT NULL)", nullable=False)


@builder("= != < <= > >=", [ANY, ANY], display="({0} {name} {1})")
def _compare(call: Invocation) -> Value:
    a, b = call.unify(call.args)
    return call.result(f"({a} {call.name} {b})", BOOLEAN)


@builder("in", [ANY], variadic=True)
def _in(call: Invocation) -> Value:
    value, *choices = call.unify(call.args)
    return call.result(f"({value} IN ({', '.join(map(str, choices))}))", BOOLEAN)


@builder("when", [ANY, ANY], variadic=True)
def _case(call: Invocation) -> Value:
    """Conditions and results in turn, and then any ELSE."""
    conditions = call.args[:-1:2]
    if wrong := [condition for condition in conditions if condition.type != BOOLEAN]:
        raise call.mismatch(f"the condition {wrong[0].text} is not boolean")
    results = call.unify([*call.args[1::2], *call.args[2 * len(conditions) :]])

    def spell(part: str) -> str:
        branches = [
            f"WHEN {getattr(c, part)} THEN {getattr(r, part)}" for c, r in zip(conditions, results, strict=False)
        ]
        return " ".join(["CASE", *branches, *(f"ELSE {getattr(r, part)}" for r in results[len(conditions) :]), "END"])

    nullable = len(results) == len(conditions) or any(result.nullable for result in results)
    return call.result(spell("sql"), results[0].type, nullable, name=spell("text"))
