"""Maintenance, which runs beside the batches that follow: cleanup (step 6 of a batch), and compaction of state files.

What may go is decided by a commit that is acknowledged, checked and published, and stays true for ever after. So
cleanup may be late by any amount, exactly as that of a paused driver may.

A batch that keeps failing never gets that far, so the files of its failed attempts are deleted between them.

A compaction is listed in a commit's `merges` before it starts, and in every later one until it is adopted. Only that
keeps its files from being cleaned up, so a driver that cannot be sure of its last commit must forget its compactions.
"""

import contextlib
import functools
from collections.abc import Collection, Sequence

from dstream.checkpoint.records import Commit, Json, Plan
from dstream.checkpoint.writer import Writer
from dstream.core.errors import CheckpointError, DStreamError, Unavailable
from dstream.core.messages import log
from dstream.core.task import FILES, BatchInfo
from dstream.driver.background import Background
from dstream.execution.executors import BackgroundWork, Executor
from dstream.graph.contracts import EngineSink
from dstream.graph.nodes import Node
from dstream.graph.stateful import Stateful, manifest_of
from dstream.state.cache import CACHE
from dstream.state.compaction import Merge, choose_merge

_WAIT_SECONDS = 60
_MOST_LAYERS = 32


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


class Compactions:
    """At most one for each stateful step. Each commit calls `before_commit`, and once it is acknowledged, `start`."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._merges: dict[Node, Merge] = {}
        self._works: dict[Node, BackgroundWork] = {}

    def frozen(self) -> dict[Node, int]:
        """For each step, the newest layer that its tasks must leave alone."""
        return {node: merge.layer for node, merge in self._merges.items()}

    def before_commit(self, values: dict[Node, Json], batch: BatchInfo, previous: Commit | None) -> list[str]:
        """Put finished compactions into `values`, and choose new ones. Returns the ids for the commit to list.

        The batch waits for one in two cases, in each of which runs would otherwise pile up without limit: compaction
        has fallen far behind, or the last driver ended before its own did, as that of a short-lived job always does.
        """
        abandoned = bool(previous and previous.merges and not self._merges)
        for node in values:
            if not isinstance(node, Stateful) or values[node] is None or node.operator.buffers:
                continue
            waits = abandoned or len(manifest_of(values[node]).layers()) > _MOST_LAYERS
            if waits:
                self._choose(node, values[node])
            if node in self._merges and (waits or (node in self._works and self._works[node].done())):
                values[node] = self._adopt(node, values[node], batch)
            self._choose(node, values[node])
        return [merge.id for merge in self._merges.values()]

    def start(self, commit: Commit, batch: BatchInfo) -> None:
        """Start the compactions that the batch's commit has just listed."""
        for node, merge in self._merges.items():
            if node not in self._works and merge.id in commit.merges:
                self._works[node] = self._executor.submit(merge.run, batch, self._executor.ids)

    def close(self) -> None:
        """Let running compactions end, so that nothing writes to the checkpoint once the job has stopped."""
        for work in self._works.values():
            with contextlib.suppress(Exception):
                work.result(_WAIT_SECONDS)
        self.forget()

    def forget(self) -> None:
        """Give up all compactions. Their files become garbage."""
        for work in self._works.values():
            work.cancel()
        self._merges, self._works = {}, {}

    def _choose(self, node: Stateful, value: Json) -> None:
        layout = node.operator.layout
        if node not in self._merges and (merge := choose_merge(layout, manifest_of(value), self._executor.ids)):
            self._merges[node] = merge

    def _adopt(self, node: Node, value: Json, batch: BatchInfo) -> Json:
        merge = self._merges.pop(node)
        work = self._works.pop(node, None) or self._executor.submit(merge.run, batch, self._executor.ids)
        try:
            written = work.result()
        except CheckpointError:
            raise
        except Exception as error:  # The state is whole without it.
            log.warning("a compaction of state files failed, and will be tried again: %s", error)
            return value
        return {**value, "runs": merge.adopt(manifest_of(value), written, batch).to_json()}
