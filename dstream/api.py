"""The public names, which `dstream` itself gives out."""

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
from dstream.dataset.accumulators import Accumulator, AccumulatorParam
from dstream.dataset.broadcast import Broadcast
from dstream.dataset.conf import SparkConf, StorageLevel
from dstream.dataset.context import DaskContext
from dstream.dataset.rdd.keyed import ResultIterable
from dstream.dataset.rdd.placement import portable_hash
from dstream.dataset.rdd.rdd import RDD
from dstream.dataset.rdd.summaries import StatCounter
from dstream.history.checkpoint import Checkpoint
from dstream.operators.windows import counted, session, sliding, trailing, tumbling
from dstream.streams.context import StreamingContext
from dstream.streams.dstream.stream import DStream
from dstream.streams.listener import StreamingListener
from dstream.streams.table.stream import TableStream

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
