"""One key under `process`: the `state` that a processor sees, and the order in which the processor is called.

A key moves along its main clock, which is event time under a watermark and batch time otherwise. At any one time,
timers fire first, then the key expires, then rows arrive. A timer can only set later ones, so every advance ends.
"""

import bisect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import date, timedelta
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from dstream.core.columns import EARLIEST, LATEST
from dstream.core.durations import to_us
from dstream.core.errors import JobError
from dstream.graph.contracts import Step

if TYPE_CHECKING:
    import pandas as pd

EVENT, BATCH = "event", "batch"

When: TypeAlias = date | np.datetime64 | timedelta | str


@dataclass(frozen=True)
class Rules:
    """What is the same for every key of a step. Times are shown to the processor in `zone`."""

    processor: Any
    timed: bool
    zone: str | None
    ttl_us: int | None

    @property
    def has_timers(self) -> bool:
        """Whether the processor can take a timer."""
        return getattr(self.processor, "onTimer", None) is not None

    @property
    def main_clock(self) -> str:
        """The clock of rows and of the TTL."""
        return EVENT if self.timed else BATCH

    def shown(self, time_us: int) -> "pd.Timestamp":
        """A time that can be compared with those in the processor's frames."""
        import pandas as pd

        return pd.Timestamp(time_us, unit="us", tz=self.zone)


class KeyState:
    """The `state` that a processor is given: one key's value and timers.

    Attributes:
        value: Anything that pickles. It is `None` at first, and is saved after each batch that calls the key.
        clock: During `onTimer`, which kind of timer fired: `"event"` or `"batch"`.
        finishing: True for the last calls of a job that is finishing, when new timers will not fire.

    >>> from dstream.testing import rows, stream
    >>> class Count:
    ...     def process(self, key, frame, state):
    ...         state.value = (state.value or 0) + len(frame)
    ...         return frame[:1].assign(n=state.value)
    >>> rows(stream(user=["ann", "ann"]).groupBy("user").process(Count(), "user varchar, n int"))
    [{'user': 'ann', 'n': 2}]
    """

    __slots__ = ("_event_us", "_fired_us", "_now_us", "_rules", "_timers", "clock", "finishing", "value")

    def __init__(self, rules: Rules, now_us: int, value: Any, timers: dict[str, list[int]]) -> None:
        self.value, self.finishing = value, False
        self.clock: str | None = None
        self._rules, self._now_us, self._timers = rules, now_us, timers
        self._event_us = self._fired_us = EARLIEST

    @property
    def eventTime(self) -> "pd.Timestamp | None":
        """How far the key has got in event time; `None` with no watermark, or before it has moved."""
        return None if self._event_us == EARLIEST else self._rules.shown(self._event_us)

    @property
    def batchTime(self) -> "pd.Timestamp":
        """The batch's time, which is the job's processing time."""
        return self._rules.shown(self._now_us)

    def clear(self) -> None:
        """Forget the value, and cancel all of the key's timers."""
        self.value = None
        for timers in self._timers.values():
            timers.clear()

    def setTimer(self, at: When, clock: str = EVENT) -> None:
        """Have `onTimer` called later. A key has one timer for each clock and time.

        Args:
            at: A time, or a duration from now as a timedelta or text such as `"10s"`.
            clock: `"event"` for event time, which the watermark advances, or `"batch"` for processing time.
        """
        timers, time_us = self._of(clock), self._to_us(at, clock)
        if not self._rules.has_timers:
            raise ValueError("setTimer needs a processor with an onTimer(key, time, state) method.")
        if self.finishing:
            return
        if self.clock == clock and time_us <= self._fired_us:
            raise ValueError(
                f"the timer of {self._rules.shown(self._fired_us)} sets one for {self._rules.shown(time_us)}, "
                "which could go on for ever. A timer can set only later ones."
            )
        if (self.clock, clock) == (BATCH, EVENT):  # Or the two clocks could wake each other for ever.
            time_us = max(time_us, self._event_us + 1)
        place = bisect.bisect_left(timers, time_us)
        if timers[place : place + 1] != [time_us]:
            timers.insert(place, time_us)

    def deleteTimer(self, at: When, clock: str = EVENT) -> None:
        """Cancel a timer, if it is set.

        Args:
            at: Its time, as for `setTimer`.
            clock: `"event"` or `"batch"`.
        """
        timers, time_us = self._of(clock), self._to_us(at, clock)
        del timers[bisect.bisect_left(timers, time_us) : bisect.bisect_right(timers, time_us)]

    def timers(self, clock: str = EVENT) -> "list[pd.Timestamp]":
        """The times of the key's timers, earliest first.

        Args:
            clock: `"event"` or `"batch"`.
        """
        return [self._rules.shown(time_us) for time_us in self._of(clock)]

    def _of(self, clock: str) -> list[int]:
        if clock not in (EVENT, BATCH):
            raise ValueError(f'a timer\'s clock is "event" or "batch", not {clock!r}.')
        if clock == EVENT and not self._rules.timed:
            raise ValueError('an event timer needs a watermark. Call withWatermark() first, or pass clock="batch".')
        return self._timers[clock]

    def _to_us(self, at: When, clock: str) -> int:
        import pandas as pd

        if isinstance(at, timedelta | str):
            if (now_us := self._event_us if clock == EVENT else self._now_us) == EARLIEST:
                raise ValueError("event time has not begun, so a timer needs a time and not a duration.")
            try:
                return now_us + to_us(at, "a timer's delay", allow_zero=True)
            except JobError as error:
                raise ValueError(str(error)) from None
        if not isinstance(at, date | np.datetime64) or pd.isna(at):
            raise ValueError(f'a timer takes a time, a timedelta, or text such as "10s", not {at!r}.')
        time_us = int(pd.Timestamp(at).to_datetime64().astype("M8[us]").astype(np.int64))
        if abs(time_us) >= LATEST:
            raise ValueError(f"a timer cannot be as far off as {at}.")
        return time_us


class KeyRunner:
    """One key in one batch. `seen_us` is the time of its last row, on the main clock; `emit` takes each result."""

    def __init__(
        self,
        rules: Rules,
        now_us: int,
        key: Any,
        value: Any,
        timers: dict[str, list[int]],
        seen_us: int,
        emit: Callable[[Any], None],
    ) -> None:
        self.state, self.timers, self.seen_us = KeyState(rules, now_us, value, timers), timers, seen_us
        self._rules, self._now_us, self._key, self._emit = rules, now_us, key, emit

    @property
    def empty(self) -> bool:
        """Whether there is nothing to save."""
        return self.state.value is None and not any(self.timers.values())

    def due(self, clock: str) -> int | None:
        """When the key next needs attention on `clock`."""
        first = min([*self.timers[clock][:1], self._expiry(clock)])
        return first if first <= LATEST else None

    def run(self, step: Step, frames: Iterable[tuple[int, int, "pd.DataFrame"]]) -> None:
        """Take the key's frames, each with its first and last time, and move on to the end of the batch."""
        state, main = self.state, self._rules.main_clock
        for first_us, last_us, frame in frames:
            self._advance(main, first_us)
            self._reach(main, last_us)
            state.clock, self.seen_us = None, last_us
            self._emit(self._rules.processor.process(self._key, frame, state))
        if self._rules.timed:
            self._advance(EVENT, max(step.watermark.start, self.seen_us) if step.finish else step.watermark.end)
        self._advance(BATCH, self._now_us)
        if step.finish:
            state.finishing = True
            for clock in (EVENT, BATCH):
                self._fire(clock, LATEST)
                self.timers[clock].clear()
            if self._expiry(main) <= LATEST:
                state.clear()

    def _advance(self, clock: str, until_us: int) -> None:
        self._fire(clock, until_us)
        if self._expiry(clock) <= until_us:
            self.state.clear()
        self._reach(clock, until_us)

    def _fire(self, clock: str, until_us: int) -> None:
        state, timers, until_us = self.state, self.timers[clock], min(until_us, self._expiry(clock))
        while timers and timers[0] <= until_us:
            time_us = timers.pop(0)
            self._reach(clock, time_us)
            state.clock, state._fired_us = clock, time_us
            self._emit(self._rules.processor.onTimer(self._key, self._rules.shown(time_us), state))

    def _reach(self, clock: str, time_us: int) -> None:
        if clock == EVENT:
            self.state._event_us = max(self.state._event_us, time_us)

    def _expiry(self, clock: str) -> int:
        expires = self._rules.ttl_us is not None and clock == self._rules.main_clock
        return self.seen_us + (self._rules.ttl_us or 0) if expires else LATEST + 1
