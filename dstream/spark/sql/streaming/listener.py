"""`StreamingQueryListener`, its events, and a batch's progress."""

import json
import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from dstream.spark.errors import PySparkAttributeError


class _Fields(dict[str, Any]):
    """Its fields are both keys and attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise PySparkAttributeError(f"dstream's {type(self).__name__} has no {name}.")
        return uuid.UUID(self[name]) if name in ("id", "runId") else self[name]

    @property
    def json(self) -> str:
        """The fields as one line of JSON."""
        return json.dumps(self, separators=(",", ":"))

    @property
    def prettyJson(self) -> str:
        """The fields as indented JSON."""
        return json.dumps(self, indent=2, separators=(",", " : "))

    def __str__(self) -> str:
        return self.prettyJson

    __repr__ = __str__


class StreamingQueryProgress(_Fields):
    """The metrics of one batch."""


class SourceProgress(_Fields):
    """What one source gave a batch."""


class SinkProgress(_Fields):
    """What the sink took of a batch."""


class StateOperatorProgress(_Fields):
    """The state of one step after a batch."""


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
