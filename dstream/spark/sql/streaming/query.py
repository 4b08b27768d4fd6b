"""`StreamingQuery`, which is one job, and `StreamingQueryManager`, which is `spark.streams`."""

import threading
import uuid
from typing import Any

from dstream.core import codes
from dstream.core.errors import DStreamError, format_failure
from dstream.core.messages import log
from dstream.driver.driver import Driver
from dstream.driver.job import Job
from dstream.spark.errors import IllegalArgumentException, PySparkValueError, StreamingQueryException
from dstream.spark.queries.progress import ProgressReporter, StreamingQueryProgress, iso_time
from dstream.spark.queries.triggers import Schedule, TriggerLoop
from dstream.spark.sql.streaming.listener import (
    QueryIdleEvent,
    QueryProgressEvent,
    QueryStartedEvent,
    QueryTerminatedEvent,
    StreamingQueryListener,
)


class StreamingQuery:
    """A query that runs in the background. `id` stays the same across restarts, and `runId` does not."""

    id: str
    _reporter: ProgressReporter

    def __init__(
        self,
        manager: "StreamingQueryManager",
        job: Job,
        name: str | None,
        schedule: Schedule,
        is_limited: bool,
        kept: int,
    ) -> None:
        self.name, self.runId = name, str(uuid.uuid4())
        self._manager, self._job, self._kept, self._is_active = manager, job, kept, False
        job.loop = self._loop = TriggerLoop(schedule, is_limited, self._idle)
        job.on_open.append(self._opened)
        job.on_close.append(self._closed)

    @property
    def isActive(self) -> bool:
        """Whether it has neither stopped nor failed."""
        return self._is_active

    @property
    def status(self) -> dict[str, Any]:
        """What it is doing now."""
        loop = self._loop
        if not self._is_active:
            message = f"Terminated with exception: {self._job.error}" if self._job.error else "Stopped"
        elif loop.is_active and loop.has_data:
            message = self._job.waiting or "Processing new data"
        else:
            message = self._job.waiting or ("Waiting for data to arrive" if loop.has_begun else "Initializing sources")
        return {"message": message, "isDataAvailable": loop.has_data, "isTriggerActive": loop.is_active}

    @property
    def recentProgress(self) -> list[StreamingQueryProgress]:
        """The progress of the latest batches, oldest first."""
        return list(self._reporter.recent)

    @property
    def lastProgress(self) -> StreamingQueryProgress | None:
        """The progress of the latest batch, if one has run."""
        return self._reporter.recent[-1] if self._reporter.recent else None

    def awaitTermination(self, timeout: float | None = None) -> bool | None:
        """Wait until it stops, and raise its error if it failed. With a timeout, return whether it has stopped."""
        self._refuse_own_thread("awaitTermination")
        ended = self._job.ended.wait(_checked(timeout))
        self._raise_error()
        return None if timeout is None else ended

    def processAllAvailable(self) -> None:
        """Wait until the input that is there has been processed and committed."""
        self._refuse_own_thread("processAllAvailable")
        self._loop.await_empty_trigger()
        self._raise_error()

    def stop(self) -> None:
        """Let the current batch commit, and stop."""
        self._job.stop()

    def exception(self) -> StreamingQueryException | None:
        """The error that stopped it, if any."""
        if (error := self._job.error) is None:
            return None
        self._job.error_seen = True
        cause = f"Query {self.name or self.id} has failed:\n{format_failure(error).rstrip()}"
        return StreamingQueryException(cause, code=error.code if isinstance(error, DStreamError) else None)

    def explain(self, extended: bool = False) -> None:
        """Print its steps and stages."""
        print(self._job.explain())

    def _raise_error(self) -> None:
        if (error := self.exception()) is not None:
            raise error from self._job.error

    def _refuse_own_thread(self, method: str) -> None:
        if self._job.driving:
            raise codes.INVALID_STATE(f"{method} would wait for ever, as the query's own batch or listener calls it.")

    def _ids(self) -> tuple[uuid.UUID, uuid.UUID]:
        return uuid.UUID(self.id), uuid.UUID(self.runId)

    def _opened(self, driver: Driver) -> None:
        self.id, manager = str(uuid.uuid5(uuid.NAMESPACE_OID, driver.writer.job)), self._manager
        identity = {"id": self.id, "runId": self.runId, "name": self.name}
        self._reporter = ProgressReporter(
            driver, identity, self._kept, lambda report: manager._tell("onQueryProgress", QueryProgressEvent(report))
        )
        self._job.observers.append(self._reporter)
        self._is_active = True
        manager._started(self)
        manager._tell("onQueryStarted", QueryStartedEvent(*self._ids(), self.name, iso_time(driver.clock.now_ms())))

    def _idle(self) -> None:
        self._manager._tell("onQueryIdle", QueryIdleEvent(*self._ids(), iso_time(self._job.clock.now_ms())))

    def _closed(self) -> None:
        was_active, self._is_active, error = self._is_active, False, self._job.error
        self._loop.end()
        if was_active:
            event = QueryTerminatedEvent(*self._ids(), str(error) if error else None, getattr(error, "code", None))
            self._manager._tell("onQueryTerminated", event)
            self._manager._ended(self)


class StreamingQueryManager:
    """The queries of a session."""

    def __init__(self) -> None:
        self._queries: list[StreamingQuery] = []
        self._listeners: list[StreamingQueryListener] = []
        self._terminated: StreamingQuery | None = None
        self._changed = threading.Condition()

    @property
    def active(self) -> list[StreamingQuery]:
        """The queries that are running."""
        return [query for query in list(self._queries) if query.isActive]

    def get(self, id: str) -> StreamingQuery | None:
        """The running query with this id."""
        return next((query for query in self.active if query.id == str(id)), None)

    def awaitAnyTermination(self, timeout: float | None = None) -> bool | None:
        """Wait until a query has stopped since the last `resetTerminated()`, and raise its error if it failed."""
        with self._changed:
            query = self._changed.wait_for(lambda: self._terminated, _checked(timeout))
        if query is not None:
            query._raise_error()
        return None if timeout is None else query is not None

    def resetTerminated(self) -> None:
        """Forget the queries that have stopped."""
        with self._changed:
            self._terminated = None

    def addListener(self, listener: StreamingQueryListener) -> None:
        """Tell a listener of later events."""
        if not isinstance(listener, StreamingQueryListener):
            raise IllegalArgumentException(f"addListener takes a StreamingQueryListener, not {listener!r}.")
        self._listeners.append(listener)

    def removeListener(self, listener: StreamingQueryListener) -> None:
        """Stop telling a listener."""
        self._listeners = [other for other in self._listeners if other is not listener]

    def _started(self, query: StreamingQuery) -> None:
        with self._changed:
            self._queries.append(query)

    def _ended(self, query: StreamingQuery) -> None:
        with self._changed:
            self._queries.remove(query)
            if self._terminated is None or query._job.error is not None:
                self._terminated = query
            self._changed.notify_all()

    def _tell(self, method: str, event: object) -> None:
        for listener in list(self._listeners):
            try:
                getattr(listener, method)(event)
            except Exception:
                log.exception("a listener's %s failed, and the query goes on", method)


def _checked(timeout: float | None) -> float | None:
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise PySparkValueError(f"A timeout is a positive number of seconds, not {timeout!r}.")
    return timeout
