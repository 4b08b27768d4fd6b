"""`pyspark.sql.functions`."""

from dstream.spark.sql.basics import col, column, expr, lit, when

__all__ = ["col", "column", "expr", "lit", "when"]
