"""The public connector contract. `connectors/adapters.py` runs these classes on the engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from typing import Any

import pyarrow as pa

from dstream.core import codes
from dstream.expr.schemas import SchemaLike

rejected_records: ContextVar[list[tuple[str | bytes, str]]] = ContextVar("rejected records")
"""What the running call of `Source.read` has rejected, with the reasons."""


class Source(ABC):
    """Input that can be read again between two positions. A position is a small JSON value, such as an offset.

    A subclass needs `name`, `schema`, `latest` and `read`. Workers get a copy of the object as it was when it was given
    to `sourceStream`, so it must pickle then.

    >>> import pandas as pd
    >>> from dstream import Source, StreamingContext
    >>> from dstream.testing import rows
    >>> class Numbers(Source):
    ...     name, schema = "numbers", "n bigint"
    ...     def latest(self):
    ...         return 2
    ...     def read(self, start, end):
    ...         return pd.DataFrame({"n": range(start, end)})
    >>> rows(StreamingContext().sourceStream(Numbers()))
    [{'n': 0}, {'n': 1}]
    """

    name: str
    """What is read, without secrets. The checkpoint knows the source by it."""

    schema: SchemaLike
    """The columns."""

    start: Any = 0
    """The position from which a new job reads."""

    @abstractmethod
    def latest(self) -> Any:
        """On the driver, at each tick: the position after the input that has arrived."""

    @abstractmethod
    def read(self, start: Any, end: Any) -> Any:
        """On a worker, perhaps again and in a later run: the same pandas or Arrow table for the same positions.

        Args:
            start: The position before the first row.
            end: The position after the last row.
        """

    def split(self, start: Any, end: Any) -> Iterable[Any]:
        """On the driver: positions between two, in order, that cut the input into tasks of a few megabytes.

        Args:
            start: The position that the job has reached.
            end: What `latest` gave.
        """
        return ()

    def prepareBatch(self, start: Any, timeMs: int, taskBytes: int) -> None:  # noqa: B027
        """On the driver, before `latest` and `split`: facts about the next batch, which may not come to run.

        Args:
            start: The position that the job has reached.
            timeMs: The batch's time, in milliseconds since 1970.
            taskBytes: How much input `split` should put in each task.
        """

    def estimateBytes(self, start: Any, end: Any) -> int | None:
        """On the driver: the size of the input between two positions, for backpressure and the reported backlog.

        Args:
            start: The earlier position.
            end: The later position, or the same one.
        """
        return None

    def pruneColumns(self, columns: list[str]) -> None:  # noqa: B027
        """On the driver, on the copy that workers will get: `read` may leave out all other columns.

        Args:
            columns: The columns that the job uses, in the schema's order. There is at least one.
        """

    def partitionOffsets(self, position: Any) -> Mapping[str, Any] | None:
        """On the driver: each partition's own offset by its name, so that each gets a watermark of its own.

        `read` then gives the name of each row's partition in a further column, `_partition`.

        Args:
            position: `start`, or a position that `latest` or `split` gave.
        """
        return None

    def onCommit(self, position: Any) -> None:  # noqa: B027
        """On the driver, after a commit that moves the source on, and after a restart. An error is only logged.

        Args:
            position: The job will not read the input before it again, so that input may be acknowledged.
        """

    def reject(self, record: str | bytes, reason: str) -> None:
        """Call this in `read` for a record that gives no row. It is kept once among the rejected rows (dead letters).

        Args:
            record: The record as it was read.
            reason: What is wrong with it.
        """
        if (records := rejected_records.get(None)) is None:
            raise codes.INVALID_CONNECTOR(
                f"{type(self).__name__}.reject was called where no job could keep the record.",
                "Call it in read, on the thread that the job calls read on.",
            )
        records.append((record, reason))

    def close(self) -> None:  # noqa: B027
        """On the driver, when the job stops."""


class Sink(ABC):
    """Output in a two-phase commit: workers stage rows, and the driver publishes them once their batch has committed.

    A subclass needs `name` and `publish`. If it overrides `stage` or `validateRows`, workers get a copy of the object
    as it was when it was given to `toSink`.

    >>> from dstream import Sink
    >>> from dstream.testing import rows, stream
    >>> class Printer(Sink):
    ...     name = "screen"
    ...     def publish(self, writer, batch, receipts):
    ...         print(batch, [table.to_pylist() for table in receipts])
    >>> numbers = stream(n=[1])
    >>> numbers.toSink(Printer())
    >>> _ = rows(numbers)
    0 [[{'n': 1}]]
    """

    name: str
    """Where it writes, without secrets. The checkpoint knows the sink by it."""

    upserts = False
    """Whether it takes an updating stream: a row for each key that changed, with a last column, `_deleted`."""

    key: tuple[str, ...] | None = None
    """Set by `toSink`: the columns that identify a row of an updating stream."""

    def validateRows(self, rows: pa.Table) -> Iterable[str | None]:
        """On a worker, before `stage`: for each row, why the destination could never take it, or `None` if it can.

        A row with a reason is kept among the rejected rows. In an updating stream, its key is deleted instead.

        Args:
            rows: At least one row. Deletions are not among them, and there is no `_deleted`.
        """
        return [None] * rows.num_rows

    def stage(self, rows: pa.Table, taskId: str) -> Any:
        """On a worker, perhaps twice: prepare rows where no reader sees them, and return a receipt for `publish`.

        A receipt is a small JSON value, or an Arrow table, which waits in the checkpoint.

        Args:
            rows: One task's rows, of which there is at least one.
            taskId: Text that no other call gets, even for the same rows.
        """
        return rows

    @abstractmethod
    def publish(self, writer: str, batch: int, receipts: list[Any]) -> None:
        """On the driver, after the commit. It may be repeated, even after later batches, so it must be idempotent.

        Args:
            writer: Names this job and sink.
            batch: The batch's number. Store it under `writer` in one atomic step with the rows.
            receipts: What `stage` returned, in the order of the tasks.
        """

    def close(self) -> None:  # noqa: B027
        """On the driver, when the job stops."""
