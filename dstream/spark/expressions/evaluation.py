"""Running resolved values in this process, for constants and small tables."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import pyarrow as pa

from dstream.core import codes
from dstream.expr import udfs
from dstream.expr.database import SqlError, query
from dstream.spark.errors import analysis
from dstream.spark.expressions.storage import arrow_type, sql_type, to_python
from dstream.spark.expressions.values import PythonFunction, Value


def evaluate(values: Sequence[Value], table: pa.Table | None = None) -> pa.Table:
    """A column for each value, over the rows of `table`, or over one row. A failure is a `SqlError`."""
    functions = {function.name: _udf(function) for value in values for function in value.python_functions}
    items = ", ".join(f"{value.sql} AS c{at}" for at, value in enumerate(values))
    with udfs.scope(functions, "select"):
        return query(f"SELECT {items}") if table is None else query(f"SELECT {items} FROM t", t=table)


def constant_value(value: Value) -> Any:
    """The Python value of an expression that reads no column."""
    if value.literal is not None:
        return value.literal.value
    try:
        return to_python(evaluate([value])[0], value.type)[0]
    except SqlError as error:
        raise analysis(codes.INVALID_EXPRESSION, f"{value.text} cannot be evaluated: {error}") from None


def _udf(function: PythonFunction) -> udfs.Udf:
    signature = udfs.Signature(function.name, sql_type(function.returns), range(udfs.MOST_VARIADIC))
    return udfs.Udf(signature, arrow_type(function.returns), True, SimpleNamespace(value=function.fn))
