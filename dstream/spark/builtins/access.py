"""Reading the parts of arrays, maps and structs, and editing structs."""

from collections.abc import Sequence
from dataclasses import replace

from dstream.core import codes
from dstream.expr.database import literal, quote
from dstream.spark.errors import analysis
from dstream.spark.expressions import tree
from dstream.spark.expressions.definitions import ANY, STRUCT, Invocation, builder
from dstream.spark.expressions.storage import sql_type
from dstream.spark.expressions.values import INT, STRING, Value, fail, let, variable
from dstream.spark.sql import types as T


@builder(". []", [ANY, ANY])
def _extract(call: Invocation) -> Value:
    """`a.b` in a name, whose column is called `b`, and `a[b]`, whose column is called as it is written."""
    whole, key = call.args
    kind = whole.type
    is_named = key.type == STRING and key.is_constant
    if isinstance(kind, T.StructType) and is_named:
        found = _find(kind, call.constant(1))
        sql = f"struct_extract({whole}, {literal(found.name)})"
        value = Value(sql, found.dataType, whole.nullable or found.nullable, metadata=found.metadata)
    elif isinstance(kind, T.ArrayType) and isinstance(kind.elementType, T.StructType) and is_named:
        found, each = _find(kind.elementType, call.constant(1)), variable(whole)
        sql = f"list_transform({whole}, lambda {each}: struct_extract({each}, {literal(found.name)}))"
        value = Value(sql, T.ArrayType(found.dataType, kind.containsNull or found.nullable), whole.nullable)
    elif isinstance(kind, T.ArrayType):
        return _named(call, Value(_element(call), kind.elementType), f"{whole.text}[{key.text}]")
    elif isinstance(kind, T.MapType):
        sql = f"map_extract_value({whole}, {call.coerce(key, kind.keyType)})"
        return _named(call, Value(sql, kind.valueType), f"{whole.text}[{key.text}]")
    else:
        cause = f"{whole.text} is {kind.simpleString()}, which has no part {key.text}."
        raise analysis(codes.TYPE_MISMATCH, cause, "Only a struct, an array or a map has parts.")
    return _named(call, value, f"{whole.text}.{key.text}")


def _named(call: Invocation, value: Value, text: str) -> Value:
    return replace(value, name=call[1].text if call.name == "." else text, text=text)


def _element(call: Invocation) -> str:
    if not isinstance(call[1].type, T.IntegralType | T.NullType):
        raise call.mismatch("an array's index is a whole number")
    index = call[1] if isinstance(call[1].type, T.IntegralType) else call.cast(call[1], INT)

    def element(array: str, at: str) -> str:
        error = fail("INVALID_ARRAY_INDEX", "'The index '", at, "' is outside an array of '", f"len({array})", "'.'")
        outside = f"if({array} IS NULL, NULL, {error})" if call.scope.ansi else "NULL"
        inside = f"list_extract({array}, CAST({at} AS BIGINT) + 1)"
        return f"CASE WHEN {at} < 0 OR {at} >= len({array}) THEN {outside} ELSE {inside} END"

    if not call.scope.ansi and index.literal and (index.literal.value or 0) > 0:
        return f"list_extract({call[0]}, {index.literal.value + 1})"
    return let(call[0], lambda array: element(array, index.sql))


def _find(struct: T.StructType, name: str) -> T.StructField:
    for field in struct:
        if field.name.lower() == name.lower():
            return field
    raise analysis(codes.COLUMN_NOT_FOUND, f"The struct has no field {name!r}.", f"It has: {', '.join(struct.names)}.")


@builder("with_field", [STRUCT, STRING, ANY])
def _with_field(call: Invocation) -> Value:
    return _edit(call, call[0], tree.parse_name(call.constant(1)).parts, call[2])


@builder("drop_fields", [STRUCT, STRING], variadic=True)
def _drop_fields(call: Invocation) -> Value:
    struct = call[0]
    for at in range(1, len(call)):
        struct = _edit(call, struct, tree.parse_name(call.constant(at)).parts, None)
    return struct


def _edit(call: Invocation, struct: Value, path: Sequence[str], new: Value | None) -> Value:
    """The struct with the field at `path` set to `new`, or dropped."""
    if not isinstance(struct.type, T.StructType):
        raise call.mismatch(f"{struct.text} is not a struct")
    name, *deeper = path
    if deeper:
        new = _edit(call, call.invoke(".", struct, name), deeper, new)
    fields: dict[str, tuple[T.StructField, str | None]] = {old.name.lower(): (old, None) for old in struct.type}
    if new is None:
        fields.pop(name.lower(), None)
    else:
        fields[name.lower()] = T.StructField(name, new.type, new.nullable), new.sql
    if not fields:
        raise call.mismatch("a struct must keep at least one field")
    kind = T.StructType([field for field, _ in fields.values()])

    def pack(whole: str) -> str:
        parts = (
            f"{quote(f.name)} := {sql or f'struct_extract({whole}, {literal(f.name)})'}" for f, sql in fields.values()
        )
        return f"if({whole} IS NULL, CAST(NULL AS {sql_type(kind)}), struct_pack({', '.join(parts)}))"

    before = struct.text[:-1] if struct.text.startswith("update_fields(") else f"update_fields({struct.text}"
    text = f"{before}, {'dropfield()' if new is None else f'WithField({new.text})'})"
    return Value(let(struct, pack), kind, struct.nullable, text, text)
