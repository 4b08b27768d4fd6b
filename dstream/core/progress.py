"""What the driver reports about each batch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any


@dataclass(frozen=True)
class Progress:
    """The metrics of one committed batch, like Spark's `StreamingQueryProgress`. `ssc.step()` returns one.

    Attributes:
        batch: The batch's number, counted from 0.
        time_ms: The batch's time, in milliseconds since the epoch.
        started_ms: When it began to run.
        duration_ms: How long it took.
        rows_in: The rows read, by source.
        rows_out: The rows written, by output.
        rejected: The rows sent to the dead-letter folder, by reason.
        unmatched: The rows for which a join found no match, by step.
        input_bytes: The size of its input.
        backlog_bytes: The input that backpressure left for later batches.
        watermark_us: The least watermark, in microseconds since the epoch, or `None` if there is none yet.
        interval_ms: The batch interval.
        state_bytes: The size of the state, by step.
        stage_ms: The time that tasks spent in the slowest stages.

    >>> from dstream import Progress
    >>> Progress(7, time_ms=1000, started_ms=1500, duration_ms=200, input_bytes=10, backlog_bytes=30).lag_ms
    1100
    """

    batch: int
    time_ms: int
    started_ms: int
    duration_ms: float
    rows_in: Mapping[str, int] = field(default_factory=dict)
    rows_out: Mapping[str, int] = field(default_factory=dict)
    rejected: Mapping[str, int] = field(default_factory=dict)
    unmatched: Mapping[str, int] = field(default_factory=dict)
    input_bytes: int = 0
    backlog_bytes: int = 0
    watermark_us: int | None = None
    interval_ms: int = 0
    state_bytes: Mapping[str, int] = field(default_factory=dict)
    stage_ms: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Progress":
        """The progress that a commit holds.

        Args:
            saved: Its fields. Another release may have written more of them, or fewer.
        """
        return cls(**{spec.name: saved[spec.name] for spec in fields(cls) if spec.name in saved})

    @property
    def delay_ms(self) -> int:
        """The scheduling delay: how long after its own time the batch began."""
        return max(0, self.started_ms - self.time_ms)

    @property
    def lag_ms(self) -> int:
        """How far behind the job is: the delay, and the time that the backlog would take at this batch's speed."""
        return self.delay_ms + round(self.backlog_bytes * self.duration_ms / (self.input_bytes or float("inf")))


def format_seconds(seconds: float) -> str:
    """A wait or a lag, roughly.

    >>> format_seconds(0.25), format_seconds(45), format_seconds(600), format_seconds(9000)
    ('0.2 s', '45 s', '10 min', '2.5 h')
    """
    if seconds < 120:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"
