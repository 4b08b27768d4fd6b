"""Making structs and maps, and the functions of maps."""

from dataclasses import replace

from dstream.expr.database import literal, quote
from dstream.spark.expressions import tree
from dstream.spark.expressions.coercion import contains
from dstream.spark.expressions.definitions import ANY, ARRAY, LAMBDA, MAP, Invocation, builder
from dstream.spark.expressions.storage import sql_type
from dstream.spark.expressions.templates import fill, listed
from dstream.spark.expressions.values import BOOLEAN, NULL, STRING, Value, variable
from dstream.spark.sql import types as T


def _pack(call: Invocation, names: list[str], values: list[Value]) -> Value:
    kind = T.StructType([T.StructField(n, v.type, v.nullable) for n, v in zip(names, values, strict=True)])
    sql_type(kind)  # It refuses a name that is there twice.
    parts = [f"{quote(name)} := {value}" for name, value in zip(names, values, strict=True)]
    return call.result(f"struct_pack({listed(parts)})", kind, False)


@builder("struct", [ANY], variadic=True)
def _struct(call: Invocation) -> Value:
    names = [_field_name(arg) or f"col{at}" for at, arg in enumerate(call.args, 1)]
    is_spread = any(isinstance(node, tree.Star) for node in call.node.args)
    texts = [f"{arg.text} AS {arg.name}" if is_spread and arg.function == "." else arg.text for arg in call.args]
    return replace(_pack(call, names, call.args), name=f"struct({listed(texts)})")


def _field_name(value: Value) -> str | None:
    if value.aliases or value.attribute or value.function == "." or value.text == "namedlambdavariable()":
        return value.name
    key = value.children[1].literal if value.function == "[]" else None
    return key.value if key and key.type == STRING else None


@builder("named_struct", [STRING, ANY], variadic=True)
def _named_struct(call: Invocation) -> Value:
    if len(call) % 2 or any(name.type != STRING or name.nullable for name in call.args[::2]):
        raise call.mismatch("it needs a name before each value")
    return _pack(call, [call.constant(at) for at in range(0, len(call), 2)], call.args[1::2])


def _map_type(call: Invocation, key: T.DataType, item: T.DataType, has_nulls: bool) -> T.MapType:
    if contains(key, T.MapType):
        raise call.mismatch("a key cannot hold a map")
    return T.MapType(key, item, has_nulls)


def _kind(value: Value) -> T.MapType:
    assert isinstance(value.type, T.MapType)
    return value.type


@builder("map", [ANY], variadic=True, optional=1, nullable=False)
def _map(call: Invocation) -> Value:
    if len(call) % 2:
        raise call.mismatch("it needs a value after each key")
    if not call.args:
        return call.result("CAST(map() AS MAP(INTEGER, INTEGER))", T.MapType(NULL, NULL, False))
    keys, items = call.unify(call.args[::2]), call.unify(call.args[1::2])
    kind = _map_type(call, keys[0].type, items[0].type, any(item.nullable for item in items))
    return call.result(f"map([{listed(keys)}], [{listed(items)}])", kind)


@builder("map_from_arrays", [ARRAY, ARRAY])
def _map_from_arrays(call: Invocation) -> Value:
    keys, items = call[0].type, call[1].type
    assert isinstance(keys, T.ArrayType) and isinstance(items, T.ArrayType)
    return call.result(
        f"map({call[0]}, {call[1]})", _map_type(call, keys.elementType, items.elementType, items.containsNull)
    )


@builder("map_from_entries", [ARRAY])
def _map_from_entries(call: Invocation) -> Value:
    kind = call[0].type
    if not (
        isinstance(kind, T.ArrayType) and isinstance(kind.elementType, T.StructType) and len(kind.elementType) == 2
    ):
        raise call.mismatch("it needs an array of structs of two fields")
    key, item = kind.elementType
    sql = fill("if(list_count({0}) = len({0}), map_from_entries({0}), NULL)", call[0])
    return call.result(
        sql, _map_type(call, key.dataType, item.dataType, item.nullable), call[0].nullable or kind.containsNull
    )


@builder("map_keys map_values map_entries", [MAP])
def _map_parts(call: Invocation) -> Value:
    kind = _kind(call[0])
    entry = T.StructType().add("key", kind.keyType, False).add("value", kind.valueType, kind.valueContainsNull)
    element = {"map_keys": kind.keyType, "map_values": kind.valueType, "map_entries": entry}[call.name]
    return call.result(f"{call.name}({call[0]})", T.ArrayType(element, call.name != "map_entries"))


@builder("map_contains_key", [MAP, ANY])
def _map_contains_key(call: Invocation) -> Value:
    return call.result(call.invoke("array_contains", call.invoke("map_keys", call[0]), call[1]).sql, BOOLEAN, True)


@builder("map_concat", [MAP], variadic=True)
def _map_concat(call: Invocation) -> Value:
    maps = call.unify(call.args)
    return call.result(f"map_from_entries({' || '.join(f'map_entries({each})' for each in maps)})", maps[0].type)


@builder("str_to_map", [STRING, STRING, STRING], defaults=(",", ":"))
def _str_to_map(call: Invocation) -> Value:
    pair = variable(call[0], "pair")
    parts = call.invoke("split", Value(pair, STRING), call[2], 2)
    entry = fill("struct_pack(key := list_extract({0}, 1), value := list_extract({0}, 2))", parts)
    pairs = call.invoke("split", call[0], call[1])
    return call.result(f"map_from_entries(list_transform({pairs}, lambda {pair}: {entry}))", T.MapType(STRING, STRING))


@builder("map_filter transform_keys transform_values", [MAP, LAMBDA])
def _map_lambda(call: Invocation) -> Value:
    kind, entry = _kind(call[0]), call.parameters(1)[0]
    key, item = (f"struct_extract({entry}, {literal(part)})" for part in ("key", "value"))
    if len(call.parameters(1)) != 2:
        raise call.mismatch("its lambda needs two parameters")
    body = call.apply(1, Value(key, kind.keyType, False), Value(item, kind.valueType, kind.valueContainsNull))
    if call.name == "map_filter":
        function, each = "list_filter", call.coerce(body, BOOLEAN).sql
    elif call.name == "transform_keys":
        function, each = "list_transform", f"struct_pack(key := {body}, value := {item})"
        kind = _map_type(call, body.type, kind.valueType, kind.valueContainsNull)
    else:
        function, each = "list_transform", f"struct_pack(key := {key}, value := {body})"
        kind = T.MapType(kind.keyType, body.type, body.nullable)
    return call.result(
        f"map_from_entries({function}(map_entries({call[0]}), lambda {entry}: {each}))", kind, call[0].nullable
    )
