"""The functions that make rows of an array or a map."""

from dstream.spark.expressions.definitions import ANY, ARRAY, MAP, Invocation, builder, one_of
from dstream.spark.expressions.storage import sql_type
from dstream.spark.expressions.templates import listed
from dstream.spark.expressions.values import INT, NULL, Value
from dstream.spark.sql import types as T


def rows(call: Invocation, elements: str, columns: T.StructType) -> Value:
    """A generator's value. An outer one gives a row of nulls where it has no other."""
    is_outer = call.name.endswith("_outer")
    fields = [T.StructField(each.name, each.dataType, each.nullable or is_outer) for each in columns]
    return call.result(elements, T.StructType(fields), detail=is_outer)


@builder("explode explode_outer posexplode posexplode_outer", [one_of(ARRAY, MAP)], kind="generator")
def _explode(call: Invocation) -> Value:
    kind, sql = call[0].type, call[0].sql
    if isinstance(kind, T.MapType):
        columns = T.StructType().add("key", kind.keyType, False).add("value", kind.valueType, kind.valueContainsNull)
        sql, parts = f"map_entries({sql})", "key := struct_extract(_ve, 'key'), value := struct_extract(_ve, 'value')"
    else:
        assert isinstance(kind, T.ArrayType)
        columns, parts = T.StructType().add("col", kind.elementType, kind.containsNull), "col := _ve"
    if call.name.startswith("pos"):
        sql = f"list_transform({sql}, lambda _ve, _vi: struct_pack(pos := CAST(_vi - 1 AS INTEGER), {parts}))"
        columns = T.StructType([T.StructField("pos", INT, False), *columns])
    return rows(call, sql, columns)


@builder("inline inline_outer", [ARRAY], kind="generator")
def _inline(call: Invocation) -> Value:
    kind = call[0].type
    if not (isinstance(kind, T.ArrayType) and isinstance(columns := kind.elementType, T.StructType)):
        raise call.mismatch("it needs an array of structs")
    sql = call[0].sql if len(columns) > 1 else call.invoke(".", call[0], columns.names[0]).sql
    return rows(call, sql, columns.toNullable() if kind.containsNull else columns)


@builder("stack", [INT, ANY], variadic=True, kind="generator")
def _stack(call: Invocation) -> Value:
    count, values = call.constant(0) or 0, call.args[1:]
    if count <= 0:
        raise call.mismatch("the number of rows must be above zero")
    width = -(-len(values) // count)
    columns, cells = T.StructType(), []
    for at in range(width):
        kind, *others = dict.fromkeys([value.type for value in values[at::width] if value.type != NULL] or [NULL])
        if others:
            raise call.mismatch(f"the values of column {at + 1} differ in type")
        columns.add(f"col{at}", kind)
        given = [call.cast(value, kind).sql for value in values[at::width]]
        cells.append(given + [f"CAST(NULL AS {sql_type(kind)})"] * (count - len(given)))
    packed = [
        f"struct_pack({listed([f'col{at} := {sql}' for at, sql in enumerate(row)])})"
        for row in zip(*cells, strict=True)
    ]
    return rows(call, f"[{listed(packed if width > 1 else cells[0])}]", columns)
