"""Comparisons, logic and CASE."""

from dstream.expr.database import literal
from dstream.spark.expressions.coercion import as_nullable, contains, parts_of
from dstream.spark.expressions.definitions import ANY, Invocation, builder, define
from dstream.spark.expressions.values import BOOLEAN, DOUBLE, NULL, STRING, Value, let, variable
from dstream.spark.sql import types as T

define("not", [BOOLEAN], BOOLEAN, "(NOT {0})", display="(NOT {0})")
define("isnull", [ANY], BOOLEAN, "({0} IS NULL)", display="({0} IS NULL)", nullable=False)
define("isnotnull", [ANY], BOOLEAN, "({0} IS NOT NULL)", display="({0} IS NOT NULL)", nullable=False)


@builder("and or", [BOOLEAN, BOOLEAN])
def _logic(call: Invocation) -> Value:
    """Spark skips the right side once the left decides. DuckDB may not, so a side that can fail is put behind CASE."""
    (a, b), word = call.args, call.name.upper()
    earlier = a.detail if a.function == call.name else (a.sql,)
    decided = " ".join(f"WHEN {each} IS {'FALSE' if word == 'AND' else 'TRUE'} THEN NULL" for each in earlier)
    right = f"CASE {decided} ELSE {b} END" if "error(" in b.sql else b.sql
    return call.result(f"({a} {word} {right})", BOOLEAN, name=f"({a.text} {word} {b.text})", detail=(*earlier, b.sql))


@builder("= < <= > >=", [ANY, ANY], display="({0} {name} {1})")
def _compare(call: Invocation) -> Value:
    a, b = _comparable(call, is_equality=call.name == "=")
    left, right = (a.sql, b.sql) if call.name == "=" else (_sortable(a.sql, a.type), _sortable(b.sql, b.type))
    return call.result(f"({left} {call.name} {right})", BOOLEAN, a.nullable or b.nullable)


@builder("!=", [ANY, ANY], display="(NOT ({0} = {1}))")
def _differs(call: Invocation) -> Value:
    a, b = _comparable(call, is_equality=True)
    return call.result(f"({a} <> {b})", BOOLEAN, a.nullable or b.nullable)


@builder("<=>", [ANY, ANY], display="({0} <=> {1})")
def _same(call: Invocation) -> Value:
    a, b = _comparable(call, is_equality=True)
    return call.result(f"({a} IS NOT DISTINCT FROM {b})", BOOLEAN, False)


@builder("between", [ANY, ANY, ANY])
def _between(call: Invocation) -> Value:
    return call.invoke("and", call.invoke(">=", call[0], call[1]), call.invoke("<=", call[0], call[2]))


@builder("in", [ANY], variadic=True)
def _in(call: Invocation) -> Value:
    value, *choices = values = call.unify(call.args)
    if contains(value.type, T.MapType):
        raise call.mismatch("maps cannot be compared")
    name = f"({value.text} IN ({', '.join(choice.text for choice in choices)}))"
    sql = f"({value} IN ({', '.join(map(str, choices))}))"
    if not choices:
        sql = "FALSE" if call.scope.ansi else f"CASE WHEN {value} IS NOT NULL THEN FALSE END"
    return call.result(sql, BOOLEAN, any(each.nullable for each in values), name=name)


def _comparable(call: Invocation, *, is_equality: bool) -> list[Value]:
    a, b = call.args
    kinds = {a.type, b.type}
    if any(contains(kind, T.MapType) for kind in kinds):
        raise call.mismatch("maps cannot be compared")
    if not call.scope.ansi and len(kinds) == 2:
        [other, *more] = kinds - {STRING, BOOLEAN} or [BOOLEAN]
        if STRING in kinds and isinstance(other, T.AtomicType):
            return [call.cast(each, DOUBLE if isinstance(other, T.DecimalType) else other) for each in (a, b)]
        if is_equality and not more and isinstance(other, T.NumericType):
            return [call.cast(each, other) for each in (a, b)]
    if isinstance(a.type, T.StructType) and _shape(a.type) == _shape(b.type):
        return [a, call.cast(b, as_nullable(a.type))]
    if parts_of(a.type) and contains(a.type, T.StringType) != contains(b.type, T.StringType) and NULL not in kinds:
        raise call.mismatch("text inside an array or a struct is not cast to be compared")
    return call.unify([a, b])


def _shape(kind: T.DataType) -> object:
    """A type without the names of its fields, which a comparison ignores."""
    return [type(kind), *map(_shape, parts_of(kind))] if parts_of(kind) else kind


def _sortable(sql: str, kind: T.DataType) -> str:
    """Inside an array or a struct a null is the least value to Spark, and the greatest to DuckDB."""

    def flagged(part: str, inner: T.DataType) -> str:
        return f"row({part} IS NOT NULL, {_sortable(part, inner)})"

    def fields(struct: str) -> str:
        assert isinstance(kind, T.StructType)
        parts = (flagged(f"struct_extract({struct}, {literal(field.name)})", field.dataType) for field in kind)
        return f"CASE WHEN {struct} IS NOT NULL THEN row({', '.join(parts)}) END"

    if isinstance(kind, T.ArrayType):
        return f"list_transform({sql}, lambda {variable(sql)}: {flagged(variable(sql), kind.elementType)})"
    return let(sql, fields) if isinstance(kind, T.StructType) else sql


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

    certain = (at for at, condition in enumerate(conditions) if condition.literal and condition.literal.value)
    last = next(certain, len(conditions))
    nullable = last == len(results) or any(result.nullable for result in results[: last + 1])
    return call.result(spell("sql"), results[0].type, nullable, name=spell("text"))
