"""The public names, which `dstream` itself gives out."""

from dstream.api.context import StreamingContext
from dstream.api.dstream import DStream
from dstream.api.listener import StreamingListener
from dstream.api.table import TableStream
from dstream.connectors.custom import Sink, Source
from dstream.core.errors import (
    BatchFailed,
    CheckpointError,
    DStreamError,
    InputError,
    JobError,
    OutputError,
    StateMismatch,
    StorageRefused,
    Superseded,
    Unavailable,
    UserCodeError,
)
from dstream.core.progress import Progress
from dstream.execution.accumulators import Accumulator, AccumulatorParam
from dstream.execution.broadcast import Broadcast
from dstream.history.checkpoint import Checkpoint
from dstream.operators.windows import counted, session, sliding, trailing, tumbling
from dstream.rdd.conf import SparkConf, StorageLevel
from dstream.rdd.context import DaskContext
from dstream.rdd.keyed import ResultIterable
from dstream.rdd.placement import portable_hash
from dstream.rdd.rdd import RDD
from dstream.rdd.summaries import StatCounter

__all__ = [
    "RDD",
    "Accumulator",
    "AccumulatorParam",
    "BatchFailed",
    "Broadcast",
    "Checkpoint",
    "CheckpointError",
    "DStream",
    "DStreamError",
    "DaskContext",
    "InputError",
    "JobError",
    "OutputError",
    "Progress",
    "ResultIterable",
    "Sink",
    "Source",
    "SparkConf",
    "StatCounter",
    "StateMismatch",
    "StorageLevel",
    "StorageRefused",
    "StreamingContext",
    "StreamingListener",
    "Superseded",
    "TableStream",
    "Unavailable",
    "UserCodeError",
    "counted",
    "portable_hash",
    "session",
    "sliding",
    "trailing",
    "tumbling",
]
