"""`StreamingQueryListener` and its events."""

import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass

from dstream.spark.queries.progress import StreamingQueryProgress


@dataclass(frozen=True)
class QueryStartedEvent:
    """A query has started, or resumed."""

    id: uuid.UUID
    runId: uuid.UUID
    name: str | None
    timestamp: str


@dataclass(frozen=True)
class QueryProgressEvent:
    """A batch has been committed."""

    progress: StreamingQueryProgress


@dataclass(frozen=True)
class QueryIdleEvent:
    """A query has had no input for ten seconds."""

    id: uuid.UUID
    runId: uuid.UUID
    timestamp: str


@dataclass(frozen=True)
class QueryTerminatedEvent:
    """A query has stopped. If it failed, `exception` is the message and `errorClassOnException` the error's code."""

    id: uuid.UUID
    runId: uuid.UUID
    exception: str | None
    errorClassOnException: str | None


class StreamingQueryListener(ABC):
    """Hears of every query of a session. Its methods run on the query's thread, so a slow one delays the query."""

    @abstractmethod
    def onQueryStarted(self, event: QueryStartedEvent) -> None:
        """Called before `start()` returns."""

    @abstractmethod
    def onQueryProgress(self, event: QueryProgressEvent) -> None:
        """Called after each batch."""

    def onQueryIdle(self, event: QueryIdleEvent) -> None:  # noqa: B027
        """Called now and then while there is no input."""

    @abstractmethod
    def onQueryTerminated(self, event: QueryTerminatedEvent) -> None:
        """Called when the query has stopped or failed."""
