"""`StreamingListener`, and the observer that turns what the driver does into its events.

PySpark hands listeners Java objects, so every fact of an event is a method. A time that is not known yet is -1.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from dstream.checkpoint.records import Commit, Plan
from dstream.core.messages import log
from dstream.core.progress import Progress
from dstream.driver.job import Job
from dstream.graph.nodes import Node
from dstream.graph.observer import Observer
from dstream.graph.source import SourceNode


class Event:
    """Facts, each read by calling a method of its name."""

    def __init__(self, **facts: Any) -> None:
        self._facts = facts

    def __getattr__(self, name: str) -> Callable[[], Any]:
        facts = vars(self).get("_facts", {})
        if name not in facts:
            raise AttributeError(f"this event has no {name}(), only {', '.join(facts)}")
        return lambda: facts[name]

    def __repr__(self) -> str:
        return f"Event({', '.join(f'{name}={value!r}' for name, value in self._facts.items())})"


@dataclasses.dataclass(frozen=True, order=True)
class Time:
    """A batch's time."""

    ms: int

    def milliseconds(self) -> int:
        """Since the epoch."""
        return self.ms

    def __str__(self) -> str:
        return f"{self.ms} ms"


class StreamingListener:
    """Override the methods that you need. They are called on the driver's thread, so the job waits for each.

    An error in one is logged, and the job goes on. As in PySpark, each fact of an event is read by calling a method.

    >>> from dstream import StreamingContext, StreamingListener, testing
    >>> class Sizes(StreamingListener):
    ...     def onBatchCompleted(self, batchCompleted):
    ...         print(batchCompleted.batchInfo().numRecords())
    >>> ssc = StreamingContext()
    >>> ssc.addStreamingListener(Sizes())
    >>> _ = testing.batches(ssc.queueStream([[1, 2, 3]]))
    3
    """

    def onStreamingStarted(self, streamingStarted: Event) -> None:
        """The job has opened its checkpoint.

        Args:
            streamingStarted: Has `time()`.
        """

    def onReceiverStarted(self, receiverStarted: Event) -> None:
        """A socket has connected.

        Args:
            receiverStarted: Has `receiverInfo()`.
        """

    def onReceiverError(self, receiverError: Event) -> None:
        """A socket cannot connect, or has lost its connection.

        Args:
            receiverError: Has `receiverInfo()`.
        """

    def onReceiverStopped(self, receiverStopped: Event) -> None:
        """A socket has disconnected.

        Args:
            receiverStopped: Has `receiverInfo()`.
        """

    def onBatchSubmitted(self, batchSubmitted: Event) -> None:
        """A batch is planned.

        Args:
            batchSubmitted: Has `batchInfo()`.
        """

    def onBatchStarted(self, batchSubmitted: Event) -> None:
        """An attempt at a batch begins.

        Args:
            batchSubmitted: Has `batchInfo()`.
        """

    def onBatchCompleted(self, batchCompleted: Event) -> None:
        """A batch is committed and published.

        Args:
            batchCompleted: Has `batchInfo()`, with the counts of its input.
        """

    def onOutputOperationStarted(self, outputOperationStarted: Event) -> None:
        """An output begins its work on a batch.

        Args:
            outputOperationStarted: Has `outputOperationInfo()`.
        """

    def onOutputOperationCompleted(self, outputOperationCompleted: Event) -> None:
        """That work has ended or failed.

        Args:
            outputOperationCompleted: Has `outputOperationInfo()`.
        """


class Listeners(Observer):
    """One context's listeners. `streams` numbers its DStream sources in the order in which they were made."""

    def __init__(self, job: Job) -> None:
        self.added: list[StreamingListener] = []
        self.streams: list[Node] = []
        self._job = job
        self._opened = False
        self._submitted: int | None = None
        self._submitted_ms = self._started_ms = -1
        self._outputs: dict[int, Event] = {}

    def opened(self, commit: Commit | None) -> None:
        if not self._opened:
            self._opened = True
            self._tell("onStreamingStarted", time=self._job.clock.now_ms())

    def batch_started(self, plan: Plan) -> None:
        self._outputs, now_ms = {}, self._job.clock.now_ms()
        if self._submitted != plan.batch:
            self._submitted, self._submitted_ms, self._started_ms = plan.batch, now_ms, -1
            self._tell("onBatchSubmitted", batchInfo=self._batch(plan.time_ms))
        self._started_ms = now_ms
        self._tell("onBatchStarted", batchInfo=self._batch(plan.time_ms))

    def output_started(self, plan: Plan, index: int, label: str) -> None:
        output = self._output(plan, index, label, self._job.clock.now_ms(), -1, None)
        self._tell("onOutputOperationStarted", outputOperationInfo=output)

    def output_ended(self, plan: Plan, index: int, label: str, error: BaseException | None) -> None:
        output = self._output(plan, index, label, self._outputs[index].startTime(), self._job.clock.now_ms(), error)
        self._tell("onOutputOperationCompleted", outputOperationInfo=output)

    def batch_committed(self, progress: Progress) -> None:
        if self.added:
            self._tell("onBatchCompleted", batchInfo=self._batch(progress.time_ms, progress))

    def receiver(self, stream: int, address: str, what: str, message: str) -> None:
        """Pass on a socket's report."""
        info = Event(
            streamId=stream,
            name=f"SocketReceiver-{stream}",
            active=what == "started",
            location=address,
            executorId="driver",
            lastErrorMessage=message,
            lastError=message,
            lastErrorTime=self._job.clock.now_ms() if message else -1,
        )
        self._tell(f"onReceiver{what.title()}", receiverInfo=info)

    def _batch(self, time_ms: int, done: Progress | None = None) -> Event:
        submitted, started, ended = self._submitted_ms, self._started_ms, self._job.clock.now_ms() if done else -1
        names = self._job.driver.names if self._job.driver else {}
        tables = (node for node in names if isinstance(node, SourceNode) and node not in self.streams)
        inputs = {
            number: Event(
                inputStreamId=number,
                numRecords=done.rows_in.get(names[node], 0) if done else 0,
                metadata={"Description": names[node]},
                metadataDescription=names[node],
            )
            for number, node in enumerate([*self.streams, *tables])
            if node in names
        }
        return Event(
            batchTime=Time(time_ms),
            streamIdToInputInfo=inputs,
            submissionTime=submitted,
            processingStartTime=started,
            processingEndTime=ended,
            schedulingDelay=-1 if started < 0 else started - submitted,
            processingDelay=ended - started if done else -1,
            totalDelay=ended - submitted if done else -1,
            numRecords=sum(info.numRecords() for info in inputs.values()),
            outputOperationInfos=dict(self._outputs),
        )

    def _output(self, plan: Plan, index: int, label: str, start: int, end: int, error: BaseException | None) -> Event:
        self._outputs[index] = Event(
            batchTime=Time(plan.time_ms),
            id=index,
            name=label,
            description=label,
            startTime=start,
            endTime=end,
            failureReason=None if error is None else str(error),
        )
        return self._outputs[index]

    def _tell(self, method: str, **facts: Any) -> None:
        for listener in self.added:
            try:
                getattr(listener, method)(Event(**facts))
            except Exception:
                log.exception("%s.%s failed", type(listener).__name__, method)
