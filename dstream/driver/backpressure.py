"""Backpressure: the next batch takes, over all its sources, only what fits the interval and the workers' memory."""

import statistics
from collections import deque

from dstream.core.progress import Progress
from dstream.core.settings import Settings
from dstream.execution.executors import Executor

_LIVE_FIRST_BYTES = 1 << 20
_HEADROOM = 0.9
_BULK_MS = 2000
"""A job that is only draining a backlog has no interval to keep, and short batches would slow it."""

EXPANSION = 8
"""How many times its size as input a task's data may take in memory, with the copies that its steps make."""


def task_memory(executor: Executor, partitions: int | None) -> int | None:
    """The memory that one batch's tasks have between them. Any task may land on the tightest worker."""
    threads = executor.threads
    return executor.memory and executor.memory * min(threads, partitions or threads)


class RateEstimator:
    """A batch is taken to cost a fixed time, which less input does not reduce, plus a time for each byte."""

    def __init__(self, settings: Settings, interval_ms: int) -> None:
        self._first, self._most = settings.first_batch_bytes, settings.max_batch_bytes
        self._least = max(1, min(self._first, self._most) // 512)
        self._interval_ms, self._target_ms = interval_ms, float(interval_ms)
        self._bytes: int | None = None
        self._cap = 0
        self._recent: deque[tuple[int, float]] = deque(maxlen=12)
        self._fixed_ms = 0.0

    def cap(self, *, live: bool, memory_bytes: int | None) -> int:
        """The bytes for the next batch, whose tasks have `memory_bytes` between them.

        Nothing is known of the job's speed at first, so a live one starts small.
        """
        self._target_ms = self._interval_ms * _HEADROOM if live else max(self._interval_ms, _BULK_MS)
        wanted = self._bytes or (min(self._first, _LIVE_FIRST_BYTES) if live else self._first)
        self._cap = max(1, min(wanted, self._most, memory_bytes // EXPANSION if memory_bytes else wanted))
        return self._cap

    def observe(self, progress: Progress) -> None:
        """Learn from a committed batch. The cap at most doubles."""
        size, duration_ms, cap = progress.input_bytes, progress.duration_ms, self._cap
        if not (size and cap):
            return
        self._recent.append((size, duration_ms))
        fixed_ms = self._fixed_cost_ms()
        # Where the fixed cost alone is near the interval, keeping to that would leave no time for input.
        target_ms = max(self._target_ms, 2 * fixed_ms)
        able = size * (target_ms - fixed_ms) / max(duration_ms - fixed_ms, 1)
        if duration_ms <= target_ms:
            cap = max(cap, round(min(able, 2 * (cap if progress.backlog_bytes else min(size, cap)))))
        elif progress.backlog_bytes or 4 * size >= cap:  # A small batch is slow for other reasons than its size.
            cap = min(cap, round(max(able, size / 8, self._least)))
        self._bytes = cap

    def _fixed_cost_ms(self) -> float:
        """It shows only in batches of different sizes, so the last estimate stands while they are alike."""
        sizes, durations = zip(*self._recent, strict=True)
        if max(sizes) >= 1.5 * min(sizes):
            self._fixed_ms = statistics.linear_regression(sizes, durations).intercept
        self._fixed_ms = min(max(self._fixed_ms, 0), min(durations))
        return self._fixed_ms
