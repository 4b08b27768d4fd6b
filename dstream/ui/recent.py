"""What one run of a job has done lately, for cards, the page and metrics.

The driver's thread only counts and appends here, and all that is kept is bounded. Readers get copies.
"""

import bisect
import threading
import time
from collections import Counter, deque
from typing import Any, NamedTuple

from dstream.checkpoint.records import Commit, Plan
from dstream.core.progress import Progress
from dstream.graph.observer import Observer

KEPT_BATCHES = 300
DURATION_BOUNDS_MS = (10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 30_000, 60_000, 300_000)
_COUNTED = ("rows_in", "rows_out", "rejected", "unmatched")
_RATE_SECONDS = 30
BATCHES_FOR_STAGES = 20


class _Seen(NamedTuple):
    at: float
    progress: Progress


class RecentBatches(Observer):
    """Times are seconds on the monotonic clock, since a job's own clock may be a manual one."""

    def __init__(self) -> None:
        self.began_at: float | None = None
        """When the batch under way began, if there is one."""

        self.has_input = False
        self.committed_at = self.input_at = -float("inf")
        self._opened_at = time.monotonic()
        self._seen: deque[_Seen] = deque(maxlen=KEPT_BATCHES)
        self._counts: dict[str, Counter[str]] = {name: Counter() for name in _COUNTED}
        self._durations, self._duration_ms = [0] * (len(DURATION_BOUNDS_MS) + 1), 0.0
        self._lock = threading.Lock()

    def opened(self, commit: Commit | None) -> None:
        if not self._seen:
            self._opened_at = time.monotonic()

    def batch_started(self, plan: Plan) -> None:
        self.began_at, self.has_input = self.began_at or time.monotonic(), bool(plan.inputs)

    def output_ended(self, plan: Plan, index: int, label: str, error: BaseException | None) -> None:
        if isinstance(error, KeyboardInterrupt):
            self.began_at = None

    def batch_committed(self, progress: Progress) -> None:
        with self._lock:
            self.began_at, self.committed_at = None, time.monotonic()
            if any(progress.rows_in.values()):
                self.input_at = self.committed_at
            self._seen.append(_Seen(self.committed_at, progress))
            for name, counts in self._counts.items():
                counts.update(getattr(progress, name))
            self._durations[bisect.bisect_left(DURATION_BOUNDS_MS, progress.duration_ms)] += 1
            self._duration_ms += progress.duration_ms

    def batches(self) -> list[Progress]:
        """Oldest first."""
        with self._lock:
            return [seen.progress for seen in self._seen]

    def totals(self) -> dict[str, Any]:
        """Counts for the whole run. `durations` counts batches by `DURATION_BOUNDS_MS`."""
        with self._lock:
            counts = {name: dict(counts) for name, counts in self._counts.items()}
            durations = {"durations": list(self._durations), "duration_ms": self._duration_ms}
            return {"batches": sum(self._durations), **counts, **durations}

    def rates(self, now: float, interval_ms: int) -> dict[str, float]:
        """Rows a second, over the half minute or the three intervals before `now`, whichever is longer.

        A batch has an interval's worth of rows, so they are never spread over less than that.
        """
        with self._lock:
            seen = list(self._seen)
        known_since = seen[0].at if len(seen) == KEPT_BATCHES else self._opened_at
        since = max(known_since, now - max(_RATE_SECONDS, 3 * interval_ms / 1000))
        inside = [progress for at, progress in seen if at > since]
        return {
            name: sum(sum(getattr(progress, name).values()) for progress in inside)
            / max(now - since, interval_ms / 1000, 0.001)
            for name in ("rows_in", "rows_out")
        }

    def stage_ms(self) -> dict[str, float]:
        """Each stage's task time, as a mean over the last few batches, slowest first."""
        batches = self.batches()[-BATCHES_FOR_STAGES:]
        sums: Counter[str] = Counter()
        for progress in batches:
            sums.update(progress.stage_ms)
        return {stage: total / len(batches) for stage, total in sums.most_common()}
