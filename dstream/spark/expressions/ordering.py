"""Spark's order for structs and arrays. A null inside one is least, where for DuckDB it is greatest."""

from dstream.expr.database import literal
from dstream.spark.expressions.templates import listed
from dstream.spark.expressions.values import variable
from dstream.spark.sql import types as T


def sort_key(sql: str, kind: T.DataType) -> str:
    """SQL for a value that DuckDB orders as Spark orders this one. It is null if this one is."""
    is_nested = isinstance(kind, T.StructType | T.ArrayType)
    return f"CASE WHEN {sql} IS NOT NULL THEN {_key(sql, kind)} END" if is_nested else sql


def _key(sql: str, kind: T.DataType) -> str:
    parts = [sql]
    if isinstance(kind, T.StructType):
        parts = [_key(f"struct_extract({sql}, {literal(field.name)})", field.dataType) for field in kind]
    elif isinstance(kind, T.ArrayType):
        each = variable(sql)
        parts = [f"list_transform({sql}, lambda {each}: {_key(each, kind.elementType)})"]
    return f"struct_pack({listed([f'k{at} := {part}' for at, part in enumerate([f'{sql} IS NOT NULL', *parts])])})"
