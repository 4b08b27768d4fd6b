"""What one run of a job has done so far, and the messages that no user should miss."""

import time
from collections import Counter

from dask.utils import format_bytes

from dstream.checkpoint.records import Commit
from dstream.core.messages import count, format_time, log
from dstream.core.progress import Progress, format_seconds
from dstream.graph.observer import Observer

_WARN_EVERY_SECONDS = 60
_LAG_MS, _LAG_INTERVALS = 10_000, 3
_CALM_BATCHES = 3


class Totals(Observer):
    """Adds up the batches that this run commits, and warns of rejected rows without flooding the console.

    A `live` job also warns while it is behind.
    """

    def __init__(self) -> None:
        self.batches = self.rows_in = self.rows_out = self.unmatched = 0
        self.rejected: Counter[str] = Counter()
        self.checkpoint = ""
        self.live = False
        self._warned_at = -float("inf")
        self._lag_told_ms: int | None = None
        self._calm = 0

    def opened(self, commit: Commit | None) -> None:
        if commit and not self.batches:
            state, when = "has finished, at" if commit.sealed else "resumes after", format_time(commit.time_ms * 1000)
            log.info("the job at %s %s batch %d (%s)", self.checkpoint, state, commit.batch, when)

    def batch_committed(self, progress: Progress) -> None:
        self.batches += 1
        self.rows_in += sum(progress.rows_in.values())
        self.rows_out += sum(progress.rows_out.values())
        self.unmatched += sum(progress.unmatched.values())
        self.rejected.update(progress.rejected)
        if progress.rejected and time.monotonic() - self._warned_at > _WARN_EVERY_SECONDS:
            self._warned_at = time.monotonic()
            log.warning("%s so far. See them with: dstream rejected %s", self._rejections(), self.checkpoint)
        if self.live:
            self._watch_lag(progress)

    def _watch_lag(self, progress: Progress) -> None:
        told_ms, is_behind = self._lag_told_ms, progress.lag_ms > max(_LAG_MS, _LAG_INTERVALS * progress.interval_ms)
        # A source learns of more input only once it has used up what it had found, so one calm batch means little.
        self._calm = 0 if progress.lag_ms > progress.interval_ms else self._calm + 1
        if is_behind and (told_ms is None or progress.started_ms - told_ms >= _WARN_EVERY_SECONDS * 1000):
            self._lag_told_ms = progress.started_ms
            log.warning(
                "the job is about %s behind: batch %d began %s late, took %s, and left %s of input waiting",
                format_seconds(progress.lag_ms / 1000),
                progress.batch,
                format_seconds(progress.delay_ms / 1000),
                format_seconds(progress.duration_ms / 1000),
                format_bytes(progress.backlog_bytes),
            )
        elif told_ms is not None and self._calm >= _CALM_BATCHES:
            self._lag_told_ms = None
            log.info("the job has caught up")

    def __str__(self) -> str:
        unmatched = f", {self.unmatched:,} without a match in a join" if self.unmatched else ""
        flow = f"{count(self.rows_in, 'row')} in, {self.rows_out:,} out"
        return f"{count(self.batches, 'batch')}: {flow}, {self._rejections()}{unmatched}"

    def _rejections(self) -> str:
        reasons = ", ".join(f"{number:,} {reason}" for reason, number in self.rejected.most_common())
        return f"{self.rejected.total():,} rejected" + (f" ({reasons})" if reasons else "")
