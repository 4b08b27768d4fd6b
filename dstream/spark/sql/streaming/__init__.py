"""`pyspark.sql.streaming`."""

from dstream.spark.errors import StreamingQueryException
from dstream.spark.sql.streaming.listener import StreamingQueryListener
from dstream.spark.sql.streaming.query import StreamingQuery, StreamingQueryManager
from dstream.spark.sql.streaming.readwriter import DataStreamReader, DataStreamWriter

__all__ = [
    "DataStreamReader",
    "DataStreamWriter",
    "StreamingQuery",
    "StreamingQueryException",
    "StreamingQueryListener",
    "StreamingQueryManager",
]
