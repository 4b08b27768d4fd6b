"""The statuses that a job can have, and the metrics of its recent batches, for cards, the page and Prometheus.

The driver's thread only counts and appends here, and all that is kept is bounded. Readers get copies.
"""

import bisect
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from typing import Any

from dstream.checkpoint.records import Commit, Plan
from dstream.core.progress import Progress
from dstream.execution.call_sites import CallSite
from dstream.execution.engine import StageTimes
from dstream.execution.stages import Outline
from dstream.graph.observer import Observer

STATUSES = ("failed", "waiting", "behind", "running", "idle", "standby", "starting", "stopped", "finished")
"""Of several jobs, the status that comes first here speaks for all."""

UNHEALTHY = ("failed", "waiting")
ENDED = ("failed", "stopped", "finished")
KEPT_BATCHES = 300
DURATION_BOUNDS_MS = (10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 30_000, 60_000, 300_000)
_COUNTED = ("rows_in", "rows_out", "rejected", "unmatched")
_RATE_SECONDS = 30
_BATCHES_FOR_STAGES = 20


class RecentBatches(Observer):
    """Times are seconds on the monotonic clock, since a job's own clock may be a manual one."""

    def __init__(self) -> None:
        self.began_at: float | None = None
        """When the batch under way began, if there is one."""

        self.has_input = False
        self.committed_at = self.input_at = -float("inf")
        self._opened_at = time.monotonic()
        self._seen: deque[tuple[float, Progress]] = deque(maxlen=KEPT_BATCHES)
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
            self._seen.append((self.committed_at, progress))
            for name, counts in self._counts.items():
                counts.update(getattr(progress, name))
            self._durations[bisect.bisect_left(DURATION_BOUNDS_MS, progress.duration_ms)] += 1
            self._duration_ms += progress.duration_ms

    def batches(self) -> list[Progress]:
        """Oldest first."""
        with self._lock:
            return [progress for _, progress in self._seen]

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
        known_since = seen[0][0] if len(seen) == KEPT_BATCHES else self._opened_at
        since = max(known_since, now - max(_RATE_SECONDS, 3 * interval_ms / 1000))
        inside = [progress for at, progress in seen if at > since]
        seconds = max(now - since, interval_ms / 1000, 0.001)
        return {name: sum(sum(getattr(p, name).values()) for p in inside) / seconds for name in ("rows_in", "rows_out")}

    def stage_ms(self) -> dict[str, float]:
        """Each stage's task time, as a mean over the last few batches, slowest first."""
        batches = self.batches()[-_BATCHES_FOR_STAGES:]
        sums: Counter[str] = Counter()
        for progress in batches:
            sums.update(progress.stage_ms)
        return {stage: total / len(batches) for stage, total in sums.most_common()}


class RecentStages:
    """The times of the stages that recent batches ran, under the numbers of the stages that are drawn.

    The two differ: a small batch runs several drawn stages as one, and users' functions of whole RDDs add stages of
    their own. Names do not tell stages apart, so steps are matched by where they were made.
    """

    def __init__(self) -> None:
        self._batches: deque[StageTimes] = deque(maxlen=_BATCHES_FOR_STAGES)

    def add(self, times: StageTimes) -> None:
        """A batch has committed."""
        self._batches.append(times)

    def means(self, drawn: Sequence[Outline], labels: Sequence[str]) -> list[dict[str, Any]]:
        """Slowest first. What is drawn goes by the drawn steps, and a callback's actions by its label in `labels`."""
        batches, numbers = self._batches.copy(), _Numbers(drawn)
        sums: dict[tuple[str, tuple[int, ...]], float] = defaultdict(float)
        for times in batches if drawn else ():
            for (name, sites), ms in times.items():
                if stages := numbers.of(sites):
                    name = " -> ".join(drawn[number - 1].name for number in stages)
                elif sites:
                    name = f"{labels[sites[-1].node]}: {name}"
                sums[name, stages] += ms
        slowest = Counter(sums).most_common()
        return [{"name": name, "stages": stages, "ms": ms / len(batches)} for (name, stages), ms in slowest]


class _Numbers:
    def __init__(self, drawn: Sequence[Outline]) -> None:
        self._of_site = {site: number for number, stage in enumerate(drawn, 1) for site in stage.sites if site.name}
        self._of_node: dict[int, set[int]] = defaultdict(set)
        for number, stage in enumerate(drawn, 1):
            for site in stage.sites:
                self._of_node[site.node].add(number)

    def of(self, sites: Sequence[CallSite]) -> tuple[int, ...]:
        """A step that is not drawn belongs to its node's stage, or to its last if nothing else places the stage."""
        found, likely = set(), set()
        for site in sites:
            of_node = self._of_node[site.node]
            if site in self._of_site:
                found.add(self._of_site[site])
            elif len(of_node) == 1:
                found |= of_node
            elif of_node:
                likely.add(max(of_node))
        return tuple(sorted(found or likely))
