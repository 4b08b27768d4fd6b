"""PySpark's package tree, as a front end that builds dstream's plans."""

from typing import Any

from dstream.execution.accumulators import Accumulator, AccumulatorParam
from dstream.execution.broadcast import Broadcast
from dstream.rdd.conf import SparkConf, StorageLevel
from dstream.rdd.context import DaskContext as SparkContext
from dstream.rdd.rdd import RDD

__version__ = "4.3.0"
"""The release of PySpark whose results these are."""

__all__ = ["RDD", "Accumulator", "AccumulatorParam", "Broadcast", "SparkConf", "SparkContext", "StorageLevel"]


def __getattr__(name: str) -> Any:
    """A DStream program starts sooner without Spark SQL."""
    if name not in ("Row", "SQLContext"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from dstream.spark import sql

    return getattr(sql, name)
