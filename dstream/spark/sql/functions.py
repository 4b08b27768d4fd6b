"""`pyspark.sql.functions`. Most are made from `signatures`, and what each one computes is in `spark.builtins`."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from dstream.core import codes
from dstream.spark.errors import AnalysisException
from dstream.spark.sql.basics import col, column, expr, lit, when
from dstream.spark.sql.column import Column, call, node_of, operand
from dstream.spark.sql.signatures import FUNCTIONS
from dstream.spark.sql.types import DataType
from dstream.spark.sql.udf import PandasUDFType, pandas_udf, udf

_Frame = TypeVar("_Frame")
_Name = Column | str
_Options = Mapping[str, Any] | None


def broadcast(df: _Frame) -> _Frame:
    """The same DataFrame. A static side of a join is always sent to every worker."""
    return df


def count_distinct(col: _Name, *cols: _Name) -> Column:
    """How many different rows of these columns there are, among those with no null."""
    return call("count", col, *cols, distinct=True)


def sum_distinct(col: _Name) -> Column:
    """The sum of the different values."""
    return call("sum", col, distinct=True)


def nth_value(col: _Name, offset: int, ignoreNulls: bool | None = False) -> Column:
    """The value in a row of the window's frame, counted from 1."""
    return call("nth_value", col, offset, ignore_nulls=bool(ignoreNulls))


def window(
    timeColumn: _Name, windowDuration: str, slideDuration: str | None = None, startTime: str | None = None
) -> Column:
    """The tumbling or sliding windows that a row's time is in, to group by."""
    durations = windowDuration, slideDuration or windowDuration, startTime or "0 second"
    return call("window", timeColumn, *map(operand, durations))


def unix_timestamp(timestamp: _Name | None = None, format: str = "yyyy-MM-dd HH:mm:ss") -> Column:
    """A time, or else the batch's, in seconds since 1970."""
    return call("unix_timestamp") if timestamp is None else call("unix_timestamp", timestamp, operand(format))


def log(arg1: _Name | float, arg2: _Name | None = None) -> Column:
    """The natural logarithm of one argument, or the logarithm of the second to the base of the first."""
    return call("ln", arg1) if arg2 is None else call("log", arg1, arg2)


def from_json(col: _Name, schema: DataType | Column | str, options: _Options = None) -> Column:
    """JSON text as a struct, an array or a map. What does not fit the schema is null."""
    return call("from_json", col, operand(schema.json() if isinstance(schema, DataType) else schema), *_map(options))


def from_csv(col: _Name, schema: Column | str, options: _Options = None) -> Column:
    """A line of CSV as a struct."""
    return call("from_csv", col, operand(schema), *_map(options))


def to_json(col: _Name, options: _Options = None) -> Column:
    """A struct, an array or a map as JSON text, without the fields that are null."""
    return call("to_json", col, *_map(options))


def to_csv(col: _Name, options: _Options = None) -> Column:
    """A struct as a line of CSV."""
    return call("to_csv", col, *_map(options))


def schema_of_json(json: Column | str, options: _Options = None) -> Column:
    """The schema of an example of JSON, as text."""
    return call("schema_of_json", operand(json), *_map(options))


def json_tuple(col: _Name, *fields: str) -> Column:
    """A column of text for each of some members of a JSON object."""
    return call("json_tuple", col, *map(operand, fields))


def call_function(funcName: str, *cols: _Name) -> Column:
    """A built-in or registered function, by its name in SQL."""
    return call(funcName, *cols)


def _map(options: _Options) -> list[Column]:
    texts = [
        str(each).lower() if isinstance(each, bool) else str(each) for pair in (options or {}).items() for each in pair
    ]
    return [call("map", *map(operand, texts))] if texts else []


def _trimming(name: str, where: str) -> Callable[..., Column]:
    def function(col: _Name, trim: _Name | None = None) -> Column:
        return call(name, col) if trim is None else call(name, trim, col)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Text without spaces, or the characters of `trim`, at {where}."
    return function


def _ordering(name: str) -> Callable[[_Name], Column]:
    def function(col: _Name) -> Column:
        order: Column = getattr(Column(node_of(col)), name)()
        return order

    function.__name__ = function.__qualname__ = name
    function.__doc__ = getattr(Column, name).__doc__
    return function


countDistinct, sumDistinct = count_distinct, sum_distinct
trim, ltrim, rtrim = _trimming("trim", "either end"), _trimming("ltrim", "its start"), _trimming("rtrim", "its end")
_ORDERS = [way + nulls for way in ("asc", "desc") for nulls in ("", "_nulls_first", "_nulls_last")]

__all__ = [
    "PandasUDFType",
    "broadcast",
    "call_function",
    "col",
    "column",
    "countDistinct",
    "count_distinct",
    "expr",
    "from_csv",
    "from_json",
    "json_tuple",
    "lit",
    "log",
    "ltrim",
    "nth_value",
    "pandas_udf",
    "rtrim",
    "schema_of_json",
    "sumDistinct",
    "sum_distinct",
    "to_csv",
    "to_json",
    "trim",
    "udf",
    "unix_timestamp",
    "when",
    "window",
]
__all__ += [*_ORDERS, *FUNCTIONS]
globals().update(FUNCTIONS, **{name: _ordering(name) for name in _ORDERS})


class _MissingFunction(AnalysisException, AttributeError):
    """`hasattr` is false for it, and `from ... import` reports it by name."""

    code = codes.UNSUPPORTED_FEATURE.name


_IMPORTABLE = frozenset(
    ["input_file_name", "monotonically_increasing_id", "spark_partition_id", "xxhash64", "parse_url", "to_char"]
)
"""Missing functions that programs often import and never call. Only a call of one is refused."""


def __getattr__(name: str) -> Any:
    def refuse(*arguments: Any, **options: Any) -> Column:
        raise _MissingFunction(
            f"dstream does not support the function {name}.", "Check its spelling, or write it as a udf."
        )

    return refuse if name in _IMPORTABLE else refuse()
