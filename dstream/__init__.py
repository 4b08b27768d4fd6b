"""Spark Streaming for Python people, on Dask, with no JVM."""

from dstream.core.errors import (
    BatchFailed,
    CheckpointError,
    DStreamError,
    InputError,
    JobError,
    OutputError,
    StateMismatch,
    Superseded,
    UserCodeError,
)
from dstream.core.progress import Progress
from dstream.dataset.context import DaskContext
from dstream.history.checkpoint import Checkpoint
from dstream.streams.context import StreamingContext
from dstream.streams.table.stream import TableStream

__version__ = "0.1.0"

__all__ = [
    "BatchFailed",
    "Checkpoint",
    "CheckpointError",
    "DStreamError",
    "DaskContext",
    "InputError",
    "JobError",
    "OutputError",
    "Progress",
    "StateMismatch",
    "StreamingContext",
    "Superseded",
    "TableStream",
    "UserCodeError",
]
