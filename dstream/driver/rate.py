"""How much input the next batch may take: what the job has shown that it can do in about one interval."""

from dstream.core.progress import Progress
from dstream.core.settings import Settings

_LEAST_TARGET_MS = 2000


class Rate:
    """The first batch is capped too. The cap then moves at most twofold a batch, and only when input was waiting."""

    def __init__(self, settings: Settings, interval_ms: int) -> None:
        self._most = settings.max_batch_bytes
        self.max_bytes = min(settings.first_batch_bytes, self._most)
        # A batch has a fixed cost, which less input does not reduce. Without a floor, that would starve a slow job.
        self._least = max(1, self.max_bytes // 16)
        self._target_ms = max(interval_ms, _LEAST_TARGET_MS)

    def observe(self, progress: Progress) -> None:
        """Learn from a committed batch."""
        if progress.backlog_bytes and progress.input_bytes:
            able = progress.input_bytes * self._target_ms / max(progress.duration_ms, 1)
            wanted = min(max(able, self.max_bytes / 2), self.max_bytes * 2)
            self.max_bytes = round(min(max(wanted, self._least), self._most))
