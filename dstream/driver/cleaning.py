"""Step 6 of a batch, which runs beside the batches that follow.

What may go is decided by a commit that is acknowledged, checked and published, and stays true for ever after. So
cleaning may be late by any amount, exactly as that of a paused driver may.
"""

import contextlib
import functools
from collections.abc import Sequence

from dstream.checkpoint.records import Commit
from dstream.checkpoint.writer import Writer
from dstream.core.errors import DStreamError, Unavailable
from dstream.core.messages import log
from dstream.dataset.executors import Pending
from dstream.driver.background import Background
from dstream.graph.contracts import Sink

_SETTLE_SECONDS = 60


class Cleaner:
    """One cleaning runs at a time. Each covers all that is garbage by then, so one that is skipped leaves nothing."""

    every = 10
    """Cleaning lists folders, so it waits for this many batches, or for a tenth of those retained."""

    def __init__(self, writer: Writer, sinks: Sequence[Sink], background: Background) -> None:
        self._writer, self._sinks, self._background = writer, sinks, background
        self._work: Pending | None = None
        self._scratch: list[str] = []
        self._cleaned_at: int | None = None

    def after(self, commit: Commit, scratch_files: Sequence[str]) -> None:
        """Once `commit`, which is this driver's own, is published. Raises what the last cleaning found wrong."""
        self._scratch += scratch_files
        if self._work and not (commit.sealed or self._work.done()):
            return
        self.settle()
        wait = max(self.every, (commit.batch - commit.oldest) // 10)
        is_due = self._cleaned_at is None or commit.batch - self._cleaned_at >= wait or commit.sealed
        if is_due or self._scratch:
            scratch, self._scratch = self._scratch, []
            self._cleaned_at = commit.batch if is_due else self._cleaned_at
            self._work = self._background.submit(functools.partial(self._clean, commit if is_due else None, scratch))

    def settle(self) -> None:
        """Wait for the cleaning under way, unless it hangs."""
        if self._work:
            with contextlib.suppress(TimeoutError):
                work, self._work = self._work, None
                work.result(_SETTLE_SECONDS)

    def _clean(self, commit: Commit | None, scratch: list[str]) -> None:
        try:
            self._writer.storage.delete(scratch)
            if commit:
                self._writer.clean(commit)
                for sink in self._sinks:
                    sink.clean(self._writer.job, commit.batch)
        except Exception as error:
            if isinstance(error, DStreamError) and not isinstance(error, Unavailable):
                raise
            log.warning("cleaning failed, and a later batch will do it: %s", error)
