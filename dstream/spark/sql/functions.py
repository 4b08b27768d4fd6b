"""`pyspark.sql.functions`."""

from dstream.spark.sql.basics import col, column, expr, lit, when
from dstream.spark.sql.udf import PandasUDFType, pandas_udf, udf

__all__ = ["PandasUDFType", "col", "column", "expr", "lit", "pandas_udf", "udf", "when"]
