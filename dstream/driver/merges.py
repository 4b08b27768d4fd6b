"""The merges that this driver has started, at most one for each stateful step.

A merge is listed in a commit before it starts, and in every later one until it is adopted. That is all that keeps its
files from being cleaned, so a driver that cannot be sure of its last commit must forget its merges.
"""

from dataclasses import dataclass

from dstream.checkpoint.records import Json
from dstream.core.errors import CheckpointError
from dstream.core.messages import log
from dstream.core.task import BatchInfo
from dstream.dataset.executors import Executor, Pending
from dstream.graph.nodes import Node
from dstream.graph.stateful import Stateful, manifest_of
from dstream.state.merging import Merge, choose_merge


@dataclass
class _Entry:
    merge: Merge
    work: Pending | None = None


class Merges:
    """Called around each commit: `before_commit`, and then, if it was acknowledged, `start`."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._entries: dict[Node, _Entry] = {}

    def frozen(self) -> dict[Node, int]:
        """For each step, the newest layer that its tasks must leave alone."""
        return {node: entry.merge.layer for node, entry in self._entries.items()}

    def before_commit(self, values: dict[Node, Json], batch: BatchInfo) -> list[str]:
        """Put finished merges into `values`, and choose new ones. Returns the ids for the commit to list."""
        for node, value in values.items():
            if not isinstance(node, Stateful) or value is None or node.operator.buffers:
                continue
            entry = self._entries.get(node)
            if entry and entry.work and entry.work.done():
                del self._entries[node]
                values[node] = self._adopt(entry.merge, entry.work, value, batch)
            if node not in self._entries:
                merge = choose_merge(node.operator.layout, manifest_of(values[node]), self._executor.ids)
                if merge is not None:
                    self._entries[node] = _Entry(merge)
        return [entry.merge.id for entry in self._entries.values()]

    def start(self, batch: BatchInfo) -> None:
        """Start the merges that the batch's commit has just listed."""
        for entry in self._entries.values():
            entry.work = entry.work or self._executor.submit(entry.merge.run, batch, self._executor.ids)

    def forget(self) -> None:
        """Give up all merges. Their files become garbage."""
        for entry in self._entries.values():
            if entry.work:
                entry.work.cancel()
        self._entries.clear()

    @staticmethod
    def _adopt(merge: Merge, work: Pending, value: Json, batch: BatchInfo) -> Json:
        try:
            written = work.result()
        except CheckpointError:
            raise
        except Exception as error:  # The state is whole without it.
            log.warning("a merge of state files failed, and will be tried again: %s", error)
            return value
        return {**value, "runs": merge.adopt(manifest_of(value), written, batch).to_json()}
