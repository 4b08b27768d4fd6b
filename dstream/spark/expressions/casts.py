"""`cast(value, type, scope)`: Spark's CAST as DuckDB SQL."""

from dataclasses import replace

from dstream.spark.expressions.ddl import type_ddl
from dstream.spark.expressions.storage import sql_type
from dstream.spark.expressions.values import Scope, Value
from dstream.spark.sql import types as T


def cast(value: Value, to: T.DataType, scope: Scope, *, safe: bool = False) -> Value:
    """The value in another type, under the same name. With `safe`, what cannot be converted is null."""
    if value.type == to:
        return value
    inner = value.sql
    if isinstance(value.type, T.FractionalType) and isinstance(to, T.IntegralType):
        inner = f"trunc({inner})"
    if isinstance(value.type, T.BinaryType) and isinstance(to, T.StringType):
        inner = f"decode({inner})"
    sql = f"{'TRY_' * (safe or not scope.ansi)}CAST({inner} AS {sql_type(to)})"
    return Value(sql, to, value.nullable or safe, value.name, value.text, (value,), is_constant=value.is_constant)


def explicit_cast(value: Value, to: T.DataType, scope: Scope, *, safe: bool = False) -> Value:
    """A cast that the user wrote, which shows in names, though a column keeps its own."""
    text = f"{'TRY_' * safe}CAST({value.text} AS {type_ddl(to)})"
    return replace(cast(value, to, scope, safe=safe), name=value.name if value.attribute else text, text=text)
