"""`pyspark.streaming`, whose classes are dstream's own."""

from dstream.api.context import StreamingContext
from dstream.api.dstream import DStream
from dstream.api.listener import StreamingListener

__all__ = ["DStream", "StreamingContext", "StreamingListener"]
