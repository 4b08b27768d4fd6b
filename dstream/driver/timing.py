"""Which time the next batch gets. Batch times strictly increase, even when the clock goes back."""

from dataclasses import dataclass

_DOWNTIME_MS = 60_000
_DOWNTIME_INTERVALS = 10
_AHEAD_INTERVALS = 10


@dataclass
class BatchTimes:
    """`last_ms` is the time of the last batch, or of the last tick with nothing to do; `seen_ms`, the clock then."""

    interval_ms: int
    ticks: bool
    last_ms: int | None = None
    seen_ms: int = 0

    def next_tick(self, now_ms: int) -> int:
        """The next multiple of the interval; or, after long downtime, the latest one that has passed.

        A DStream job that is merely slow keeps every tick, since its windows count them. A table job has no use for old
        ticks, and its `now()` should stay near the clock.
        """
        present = now_ms // self.interval_ms * self.interval_ms
        if self.last_ms is None:
            return present
        following = (self.last_ms // self.interval_ms + 1) * self.interval_ms
        away_ms = now_ms - (self.seen_ms if self.ticks else self.last_ms)
        is_downtime = away_ms > max(_DOWNTIME_MS, _DOWNTIME_INTERVALS * self.interval_ms)
        return max(following, present) if is_downtime else following

    def next_instant(self, now_ms: int) -> int:
        """For a batch that is not a tick. It stays near the clock, and for a DStream job before the next tick."""
        if self.last_ms is None:
            return now_ms
        return self.last_ms + 1 if self.ticks else max(self.last_ms + 1, now_ms)

    def wait_ms(self, now_ms: int) -> int:
        """How long a live job waits for its next tick. One that is ahead of the clock keeps running.

        A stop may run a tick before its time, and a clock may be set back for good. So that the job does not stay ahead
        for ever, every tenth tick waits one interval longer, and so does each of a DStream job that is a little ahead.
        """
        tick_ms, edge_ms = self.next_tick(now_ms), self.interval_ms - now_ms % self.interval_ms
        early_ms, span_ms = tick_ms - now_ms, _AHEAD_INTERVALS * self.interval_ms
        if (self.last_ms is not None or not self.ticks) and early_ms <= 0:
            return 0
        gives_back = edge_ms < early_ms and (tick_ms % span_ms == 0 or (self.ticks and early_ms <= span_ms))
        return edge_ms + self.interval_ms if gives_back else edge_ms

    def skip_to(self, now_ms: int) -> None:
        """Make the latest tick that has passed the next one, with no catching up on those before it."""
        self.passed((now_ms // self.interval_ms - 1) * self.interval_ms, now_ms)

    def passed(self, time_ms: int, now_ms: int) -> None:
        """Record that the batch time `time_ms` has been used."""
        self.last_ms, self.seen_ms = max(time_ms, self.last_ms or time_ms), now_ms
