"""The compactions of state files that this driver has started, at most one for each stateful step.

A compaction is listed in a commit's `merges` before it starts, and in every later one until it is adopted. Only that
keeps its files from being cleaned up, so a driver that cannot be sure of its last commit must forget its compactions.
"""

import contextlib
from dataclasses import dataclass

from dstream.checkpoint.records import Commit, Json
from dstream.core.errors import CheckpointError
from dstream.core.messages import log
from dstream.core.task import BatchInfo
from dstream.execution.executors import BackgroundWork, Executor
from dstream.graph.nodes import Node
from dstream.graph.stateful import Stateful, manifest_of
from dstream.state.compaction import Merge, choose_merge

_MOST_LAYERS = 32
_CLOSE_SECONDS = 60


@dataclass
class _Entry:
    merge: Merge
    work: BackgroundWork | None = None


class Compactions:
    """Called around each commit: `before_commit`, and then, if it was acknowledged, `start`."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._entries: dict[Node, _Entry] = {}

    def frozen(self) -> dict[Node, int]:
        """For each step, the newest layer that its tasks must leave alone."""
        return {node: entry.merge.layer for node, entry in self._entries.items()}

    def before_commit(self, values: dict[Node, Json], batch: BatchInfo, previous: Commit | None) -> list[str]:
        """Put finished compactions into `values`, and choose new ones. Returns the ids for the commit to list.

        The batch waits for one in two cases, in each of which runs would otherwise pile up without limit: compaction
        has fallen far behind, or the last driver ended before its own did, as that of a short-lived job always does.
        """
        abandoned = bool(previous and previous.merges and not self._entries)
        for node in values:
            if not isinstance(node, Stateful) or values[node] is None or node.operator.buffers:
                continue
            waits = abandoned or len(manifest_of(values[node]).layers()) > _MOST_LAYERS
            if waits:
                self._choose(node, values[node])
            entry = self._entries.get(node)
            if entry and (waits or (entry.work and entry.work.done())):
                del self._entries[node]
                values[node] = self._adopt(entry, values[node], batch)
            self._choose(node, values[node])
        return [entry.merge.id for entry in self._entries.values()]

    def start(self, commit: Commit, batch: BatchInfo) -> None:
        """Start the compactions that the batch's commit has just listed."""
        for entry in self._entries.values():
            if entry.work is None and entry.merge.id in commit.merges:
                entry.work = self._submit(entry.merge, batch)

    def close(self) -> None:
        """Let running compactions end, so that nothing writes to the checkpoint once the job has stopped."""
        for work in (entry.work for entry in self._entries.values() if entry.work):
            with contextlib.suppress(Exception):
                work.result(_CLOSE_SECONDS)
        self.forget()

    def forget(self) -> None:
        """Give up all compactions. Their files become garbage."""
        for entry in self._entries.values():
            if entry.work:
                entry.work.cancel()
        self._entries.clear()

    def _choose(self, node: Stateful, value: Json) -> None:
        if node not in self._entries and (
            merge := choose_merge(node.operator.layout, manifest_of(value), self._executor.ids)
        ):
            self._entries[node] = _Entry(merge)

    def _submit(self, merge: Merge, batch: BatchInfo) -> BackgroundWork:
        return self._executor.submit(merge.run, batch, self._executor.ids)

    def _adopt(self, entry: _Entry, value: Json, batch: BatchInfo) -> Json:
        merge, work = entry.merge, entry.work or self._submit(entry.merge, batch)
        try:
            written = work.result()
        except CheckpointError:
            raise
        except Exception as error:  # The state is whole without it.
            log.warning("a compaction of state files failed, and will be tried again: %s", error)
            return value
        return {**value, "runs": merge.adopt(manifest_of(value), written, batch).to_json()}
