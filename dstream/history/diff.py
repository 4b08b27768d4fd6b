"""Compares a replay with what was committed, batch after batch, and keeps count of where they differ."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from dstream.checkpoint.records import Commit
from dstream.core.storage import Storage
from dstream.graph.contracts import EngineSink
from dstream.graph.nodes import Node
from dstream.graph.sink import SinkNode
from dstream.history.compare import Difference, Side, compare_rejected, compare_sink, compare_state, compare_window
from dstream.history.past import PastBatch
from dstream.history.retained import Retained

_COMPARED = ("sink", "state", "window")


class Subject(NamedTuple):
    """A step, or the rejected rows."""

    role: str
    name: str

    def __str__(self) -> str:
        return f'{self.role} "{self.name}"' if self.name else self.role


class Diff:
    """`batches` has, for each thing compared, the batches in which it differs. `unseen` are the callbacks."""

    def __init__(self, live: Retained, storage: Storage, real_sinks: Mapping[SinkNode, EngineSink]) -> None:
        self._live, self._storage, self._real_sinks = live, storage, real_sinks
        self.batches: dict[Subject, list[int]] = {}
        self.unseen: dict[str, None] = {}
        self._last_equal: dict[Node, tuple[Side, Side]] = {}

    def add(self, past: PastBatch, commit: Commit, names: Mapping[Node, str]) -> list[tuple[Subject, Difference]]:
        """Compare one batch. Returns the differences of what has not differed before."""
        firsts = []
        with self._live.reading(max(commit.batch - bool(self._last_equal), 0)):
            found = list(self._compare(past, commit, names))
        for subject, difference in found:
            differing = self.batches.setdefault(subject, [])
            if difference:
                firsts += [] if differing else [(subject, difference)]
                differing.append(commit.batch)
        return firsts

    def _compare(
        self, past: PastBatch, commit: Commit, names: Mapping[Node, str]
    ) -> Iterator[tuple[Subject, Difference | None]]:
        for node, name in ((node, name) for node, name in names.items() if node.role in _COMPARED):
            subject, was = Subject(str(node.role), name), past.was.get(node)
            if isinstance(node, SinkNode) and node not in self._real_sinks:
                self.unseen[node.label] = None
            elif was is None or past.commit.steps[was].role != node.role:
                yield subject, Difference("the committed batch has no such step")
            else:
                sides = Side(self._live.storage, past.commit, was), Side(self._storage, commit, name)
                yield subject, self._compare_step(node, *sides, is_first=not self.batches.get(subject))
        for name, step in past.commit.steps.items():
            if step.role in _COMPARED and name not in past.was.values():
                yield Subject(step.role, name), Difference("the job has no such step now")
        yield Subject("rejected rows", ""), compare_rejected(past.commit, commit)

    def _compare_step(self, node: Node, old: Side, new: Side, is_first: bool) -> Difference | None:
        if isinstance(node, SinkNode):
            return compare_sink(old, new, self._real_sinks[node], node.sink, with_rows=is_first)
        if node.role == "window":
            return compare_window(old, new)
        difference = compare_state(old, new, self._last_equal.pop(node, None))
        if difference is None:
            self._last_equal[node] = old, new
        return difference
