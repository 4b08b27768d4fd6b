"""Step 6 of a batch: cleanup, which runs beside the batches that follow.

What may go is decided by a commit that is acknowledged, checked and published, and stays true for ever after. So
cleanup may be late by any amount, exactly as that of a paused driver may.

A batch that keeps failing never gets that far, so the files of its failed attempts are deleted between them.
"""

import contextlib
import functools
from collections.abc import Collection, Sequence

from dstream.checkpoint.records import Commit, Plan
from dstream.checkpoint.writer import Writer
from dstream.core.errors import DStreamError, Unavailable
from dstream.core.messages import log
from dstream.core.task import FILES, BatchInfo
from dstream.driver.background import Background
from dstream.execution.executors import BackgroundWork, Executor
from dstream.graph.contracts import EngineSink
from dstream.state.cache import CACHE

_WAIT_SECONDS = 60


class Cleaner:
    """One cleanup runs at a time. Each covers all that is garbage by then, so one that is skipped leaves nothing."""

    every = 10
    """A cleanup lists folders, so it waits for this many batches, or for a tenth of those retained."""

    copied: Collection[str] = ()
    """In a replay, files of the next batch that are another job's, whatever attempt their names show."""

    def __init__(self, writer: Writer, sinks: Sequence[EngineSink], background: Background) -> None:
        self._writer, self._sinks, self._background = writer, sinks, background
        self._work: BackgroundWork | None = None
        self._scratch: list[str] = []
        self._retried: list[tuple[Commit, Plan]] = []
        self._cleaned_at: int | None = None

    def abort(self, batch: BatchInfo, executor: Executor) -> None:
        """Between attempts at the next batch: delete what the failed ones wrote, here and at the sinks."""
        if (is_aborted := self._writer.aborted(batch.number)) is None:
            return
        names = (f"{FILES}/{name}" for name in batch.storage.list(FILES))
        if files := [name for name in names if is_aborted(name) and name not in self.copied]:
            batch.storage.delete(files)
            _unmap(batch, files)
            with contextlib.suppress(Unavailable):  # A worker's cache also drops deleted files by itself, in time.
                executor.on_each_worker(_unmap, batch, files)
        for sink in self._sinks:
            sink.abort(batch.job, is_aborted)

    def after(self, commit: Commit, scratch_files: Sequence[str], retried: Plan | None = None) -> None:
        """Once `commit`, which is this driver's own, is published. Raises what the last cleanup found wrong.

        `retried` is the batch's plan, if there was an earlier attempt at it.
        """
        self._scratch += scratch_files
        self._retried += [(commit, retried)] if retried else []
        if self._work and not (commit.sealed or self._work.done()):
            return
        self.wait()
        period = max(self.every, (commit.batch - commit.oldest) // 10)
        is_due = self._cleaned_at is None or commit.batch - self._cleaned_at >= period or commit.sealed
        if is_due or self._scratch or self._retried:
            left, self._scratch, self._retried = (self._scratch, self._retried), [], []
            self._cleaned_at = commit.batch if is_due else self._cleaned_at
            self._work = self._background.submit(functools.partial(self._clean, commit if is_due else None, *left))

    def wait(self) -> None:
        """Wait for the cleanup under way, unless it hangs."""
        if self._work:
            with contextlib.suppress(TimeoutError):
                work, self._work = self._work, None
                work.result(_WAIT_SECONDS)

    def _clean(self, commit: Commit | None, scratch: list[str], retried: list[tuple[Commit, Plan]]) -> None:
        try:
            self._writer.storage.delete(scratch)
            for committed, plan in retried:
                self._writer.clean_attempts(committed, plan)
            if commit:
                self._writer.clean(commit)
                for sink in self._sinks:
                    sink.clean(self._writer.job, commit.batch)
        except Exception as error:
            if isinstance(error, DStreamError) and not isinstance(error, Unavailable):
                raise
            log.warning("cleaning failed, and a later batch will do it: %s", error)


def _unmap(batch: BatchInfo, files: list[str]) -> None:
    """A deleted file keeps its space for as long as some process has it mapped."""
    CACHE.discard(batch, files)
