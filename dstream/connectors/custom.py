"""The base classes of users' own connectors. `connectors/adapters.py` puts them to work."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from dstream.expr.schemas import SchemaLike


class Source(ABC):
    """Input that can be read again between two positions. A position is a small JSON value, such as an offset.

    Workers get a copy of the object as it was when given to `sourceStream`, so it must pickle then.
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

    def split(self, start: Any, end: Any) -> Iterable[Any]:
        """On the driver: positions between two, in order, that cut the input into pieces of a few megabytes."""
        return ()

    @abstractmethod
    def read(self, start: Any, end: Any) -> Any:
        """On a worker, perhaps again and in a later run: the same pandas or Arrow table for the same positions."""

    def close(self) -> None:  # noqa: B027
        """On the driver, when the job stops."""


class Sink(ABC):
    """Output that becomes visible once its batch has committed.

    If it overrides `stage`, workers get a copy of the object as it was when given to `toSink`.
    """

    name: str
    """Where it writes, without secrets. The checkpoint knows the sink by it."""

    upserts = False
    """Whether it takes an updating stream: a row for each key that changed, with a last column, `_deleted`."""

    key: tuple[str, ...] | None = None
    """Set by `toSink`: the columns that identify a row of an updating stream."""

    def stage(self, rows: pa.Table, taskId: str) -> Any:
        """On a worker, perhaps twice, each time with a new `taskId`. Readers must see nothing yet.

        It returns a receipt: a small JSON value, or an Arrow table, which waits in the checkpoint.
        """
        return rows

    @abstractmethod
    def publish(self, writer: str, batch: int, receipts: list[Any]) -> None:
        """On the driver, after the commit. It may be repeated, even after later batches, and must then do nothing.

        So store `batch` under `writer`, which names this job and sink, in one atomic step with the rows.
        """

    def close(self) -> None:  # noqa: B027
        """On the driver, when the job stops."""
