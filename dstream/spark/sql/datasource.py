"""`pyspark.sql.datasource`: streaming sources that are written in Python."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dstream.spark.errors import PySparkTypeError, unsupported
from dstream.spark.sql import types as T


class ReadLimit:
    """How much of its input a source may give one batch."""


@dataclass(frozen=True)
class ReadAllAvailable(ReadLimit):
    """No limit."""


@dataclass(frozen=True)
class ReadMaxRows(ReadLimit):
    """At most so many rows."""

    max_rows: int


@dataclass
class InputPartition:
    """What one task reads. It is pickled."""

    value: Any


class DataSourceStreamReader(ABC):
    """Reads between offsets, which are dicts that JSON can hold. A range must give the same rows every time."""

    @abstractmethod
    def initialOffset(self) -> dict[str, Any]:
        """Where a new query begins."""

    @abstractmethod
    def latestOffset(self, start: dict[str, Any], limit: ReadLimit) -> dict[str, Any]:
        """Where the next batch ends. It may also be defined with no parameters."""

    @abstractmethod
    def partitions(self, start: dict[str, Any], end: dict[str, Any]) -> Sequence[InputPartition]:
        """A range, cut up for tasks."""

    @abstractmethod
    def read(self, partition: InputPartition) -> Iterator[Any]:
        """On a worker: tuples, rows or Arrow record batches."""

    def getDefaultReadLimit(self) -> ReadLimit:
        """What `latestOffset` is given."""
        return ReadAllAvailable()

    def commit(self, end: dict[str, Any]) -> None:  # noqa: B027
        """Nothing before this offset will be asked for again."""

    def stop(self) -> None:  # noqa: B027
        """The query has stopped."""


class DataSource:
    """A format for `readStream`, once `spark.dataSource.register` has been given its class."""

    def __init__(self, options: dict[str, str]) -> None:
        self.options = options

    @classmethod
    def name(cls) -> str:
        """The name of the format."""
        return cls.__name__

    def schema(self) -> T.StructType | str:
        """The columns, unless the reader is given some."""
        raise unsupported(f"reading {self.name()} without a schema", "Define schema(), or give the reader one.")

    def streamReader(self, schema: T.StructType) -> DataSourceStreamReader:
        """What reads it for one query."""
        raise unsupported(f"the data source {self.name()}, which has no streamReader()")


class DataSourceRegistration:
    """`spark.dataSource`."""

    def __init__(self) -> None:
        self._classes: dict[str, type[DataSource]] = {}

    def register(self, dataSource: type[DataSource]) -> None:
        """Make it a format of this session."""
        if not (isinstance(dataSource, type) and issubclass(dataSource, DataSource)):
            raise PySparkTypeError(f"register takes a subclass of DataSource, not {dataSource!r}.")
        self._classes[dataSource.name().lower()] = dataSource
