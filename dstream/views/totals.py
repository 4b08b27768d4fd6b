"""What one run of a job has done so far, and the messages that no user should miss."""

import time
from collections import Counter

from dstream.checkpoint.records import Commit
from dstream.core.messages import count, format_time, log
from dstream.core.progress import Progress
from dstream.graph.observer import Observer

_WARN_EVERY_SECONDS = 60


class Totals(Observer):
    """Adds up the batches that this run commits, and warns of rejected rows without flooding the console."""

    def __init__(self) -> None:
        self.batches = self.rows_in = self.rows_out = self.unmatched = 0
        self.rejected: Counter[str] = Counter()
        self.last: Progress | None = None
        self.checkpoint = ""
        self._warned_at = -float("inf")

    def opened(self, commit: Commit | None) -> None:
        if commit and self.last is None:
            state = "has finished, at" if commit.sealed else "resumes after"
            log.info(
                "the job at %s %s batch %d (%s)",
                self.checkpoint,
                state,
                commit.batch,
                format_time(commit.time_ms * 1000),
            )

    def batch_committed(self, progress: Progress) -> None:
        self.batches, self.last = self.batches + 1, progress
        self.rows_in += sum(progress.rows_in.values())
        self.rows_out += sum(progress.rows_out.values())
        self.unmatched += sum(progress.unmatched.values())
        self.rejected.update(progress.rejected)
        if progress.rejected and time.monotonic() - self._warned_at > _WARN_EVERY_SECONDS:
            self._warned_at = time.monotonic()
            log.warning("%s so far. See them with: dstream rejected %s", self._rejections(), self.checkpoint)

    def __str__(self) -> str:
        unmatched = f", {self.unmatched:,} without a match in a join" if self.unmatched else ""
        flow = f"{count(self.rows_in, 'row')} in, {self.rows_out:,} out"
        return f"{count(self.batches, 'batch')}: {flow}, {self._rejections()}{unmatched}"

    def _rejections(self) -> str:
        reasons = ", ".join(f"{number:,} {reason}" for reason, number in self.rejected.most_common())
        return f"{self.rejected.total():,} rejected" + (f" ({reasons})" if reasons else "")
