"""The state of a key in `applyInPandasWithState`."""

import datetime
from typing import Any

from dstream.spark.errors import PySparkValueError


class GroupStateTimeout:
    """The clocks by which a key can time out."""

    NoTimeout, ProcessingTimeTimeout, EventTimeTimeout = "NoTimeout", "ProcessingTimeTimeout", "EventTimeTimeout"


class GroupState:
    """A key's saved tuple and its timeout. The timeout must be set again in each call."""

    def __init__(self, value: Any, timed_out: bool, timeout: str, watermark_ms: int | None, time_ms: int) -> None:
        self.getOption, self.hasTimedOut = value, timed_out
        self._timeout, self._watermark_ms, self._time_ms = timeout, watermark_ms, time_ms
        self._timeout_ms: int | None = None

    @property
    def exists(self) -> bool:
        """Whether a value is saved."""
        return self.getOption is not None

    @property
    def get(self) -> Any:
        """The value, which must exist."""
        if not self.exists:
            raise PySparkValueError("This key has no state.", "Check state.exists first.")
        return self.getOption

    def update(self, newValue: Any) -> None:
        """Save a tuple."""
        if newValue is None:
            raise PySparkValueError("A key's state cannot be None.", "Call state.remove().")
        self.getOption = tuple(each.item() if hasattr(each, "dtype") and not each.ndim else each for each in newValue)

    def remove(self) -> None:
        """Forget the value."""
        self.getOption = None

    def setTimeoutDuration(self, durationMs: int) -> None:
        """Time out so long after this batch's time."""
        if self._timeout != GroupStateTimeout.ProcessingTimeTimeout or durationMs <= 0:
            raise PySparkValueError("setTimeoutDuration needs ProcessingTimeTimeout, and a duration above zero.")
        self._timeout_ms = self._time_ms + durationMs

    def setTimeoutTimestamp(self, timestampMs: Any) -> None:
        """Time out once the watermark has passed this time."""
        if isinstance(timestampMs, datetime.datetime):
            timestampMs = timestampMs.timestamp() * 1000
        if self._timeout != GroupStateTimeout.EventTimeTimeout or timestampMs < max(self._watermark_ms or 0, 1):
            raise PySparkValueError("setTimeoutTimestamp needs EventTimeTimeout, and a time from the watermark on.")
        self._timeout_ms = int(timestampMs)

    def getCurrentWatermarkMs(self) -> int:
        """The watermark."""
        if self._watermark_ms is None:
            raise PySparkValueError("This stream has no watermark.", "Call withWatermark before groupBy.")
        return self._watermark_ms

    def getCurrentProcessingTimeMs(self) -> int:
        """The batch's time."""
        return self._time_ms
