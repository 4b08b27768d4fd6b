"""Each batch's progress, under Spark's names."""

import json
import uuid
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

from dstream.checkpoint.records import Json, Plan
from dstream.core.progress import Progress
from dstream.driver.driver import Driver
from dstream.graph.event_time import EventTime
from dstream.graph.observer import Observer
from dstream.graph.source import SourceNode
from dstream.spark.errors import PySparkAttributeError

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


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


def iso_time(time_ms: int) -> str:
    """A time as Spark's metrics have it.

    >>> iso_time(1500)
    '1970-01-01T00:00:01.500Z'
    """
    return (_EPOCH + timedelta(milliseconds=time_ms)).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class ProgressReporter(Observer):
    """`recent` has the last so many reports. Each begins with the query's `identity`, and is given to `tell`."""

    def __init__(
        self, driver: Driver, identity: dict[str, Any], kept: int, tell: Callable[[StreamingQueryProgress], None]
    ) -> None:
        self.recent: deque[StreamingQueryProgress] = deque(maxlen=kept)
        self._driver, self._identity, self._tell = driver, identity, tell
        self._last_start_ms: int | None = None
        self._run_ms = 0
        self._before = self._offsets()

    def batch_started(self, plan: Plan) -> None:
        self._run_ms = -self._driver.clock.now_ms()

    def batch_ran(self, *reports: Any) -> None:
        self._run_ms += self._driver.clock.now_ms()

    def batch_committed(self, progress: Progress) -> None:
        driver, before, after = self._driver, self._before, self._offsets()
        duration_ms = driver.clock.now_ms() - progress.started_ms
        gap_ms = progress.started_ms - (self._last_start_ms or progress.started_ms)
        self._before, self._last_start_ms = after, progress.started_ms

        def rates(rows: int) -> dict[str, float]:
            return {
                "numInputRows": rows,
                "inputRowsPerSecond": rows * 1000 / gap_ms if gap_ms > 0 else 0.0,
                "processedRowsPerSecond": rows * 1000 / max(duration_ms, 1),
            }

        sources = [
            SourceProgress(
                description=node.origin,
                startOffset=json.dumps(before[node]),
                endOffset=json.dumps(after[node]),
                **rates(progress.rows_in.get(driver.names[node], 0)),
                metrics={},
            )
            for node in after
        ]
        late = progress.rejected.get("late", 0)  # They are not counted by step, so the first has them all.
        states = [
            StateOperatorProgress(operatorName=name, memoryUsedBytes=size, numRowsDroppedByWatermark=0 if at else late)
            for at, (name, size) in enumerate(progress.state_bytes.items())
        ]
        watermark = {"watermark": iso_time(max(progress.watermark_us or 0, 0) // 1000)}
        report = StreamingQueryProgress(
            self._identity,
            timestamp=iso_time(progress.started_ms),
            batchId=progress.batch,
            batchDuration=duration_ms,
            **rates(sum(source["numInputRows"] for source in sources)),
            durationMs={"addBatch": max(self._run_ms, 0), "triggerExecution": duration_ms},
            eventTime=watermark if driver.graph.of_kind(EventTime) else {},
            stateOperators=states,
            sources=sources,
            sink=SinkProgress(description=driver.graph.outputs[0].label, numOutputRows=sum(progress.rows_out.values())),
            observedMetrics={},
        )
        self.recent.append(report)
        self._tell(report)

    def _offsets(self) -> dict[SourceNode, Json]:
        """Kafka's are as Spark gives them. For another source, it is the number of batches that have run."""
        driver, found = self._driver, dict[SourceNode, Json]()
        for node in (node for node in driver.graph.of_kind(SourceNode) if not node.source.passive):
            position = driver.values.get(node)
            if isinstance(position, dict) and "topics" in position:
                found[node] = {topic: dict(enumerate(own["offsets"])) for topic, own in position["topics"].items()}
            else:
                found[node] = None if position is None else {"logOffset": driver.next_batch - 1}
        return found
