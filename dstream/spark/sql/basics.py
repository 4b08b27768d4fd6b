"""The members of `pyspark.sql.functions` that make columns from names, constants, text and conditions."""

from typing import Any

from dstream.spark.errors import PySparkTypeError
from dstream.spark.expressions import tree
from dstream.spark.sql.column import Column, operand


def col(col: str) -> Column:
    """The column of this name."""
    if not isinstance(col, str):
        raise PySparkTypeError(f"col takes a column's name, not {type(col).__name__}.")
    return Column(tree.parse_name(col))


column = col


def lit(col: Any) -> Column:
    """A constant."""
    return Column(operand(col))


def expr(str: str) -> Column:
    """An expression in Spark SQL."""
    from dstream.spark.expressions.parser import parse_expression  # Jobs without SQL text start sooner.

    return Column(parse_expression(str))


def when(condition: Column, value: Any) -> Column:
    """A value for the rows that meet a condition. `when` and `otherwise` on the result add more branches."""
    return Column(tree.Call("when")).when(condition, value)
