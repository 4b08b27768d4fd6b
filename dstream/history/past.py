"""A committed batch in the terms of a job that may have been edited since: which step was which, and what it got."""

import dataclasses
from collections.abc import Collection

from dstream.checkpoint.records import Commit, Json, Plan
from dstream.core import codes
from dstream.graph.batch import Batch
from dstream.graph.contracts import Slice
from dstream.graph.event_time import EventTime
from dstream.graph.graph import Graph
from dstream.graph.names import counterparts
from dstream.graph.nodes import Node
from dstream.graph.sink import SinkNode
from dstream.graph.source import SourceNode
from dstream.history.retained import Retained, files_in
from dstream.history.stand_ins import CALLBACK, with_recorders
from dstream.operators.join.nodes import LookupNode


class PastBatch:
    """`was` has the name under which the batch knew each node, and `inputs` the entry of each source that had one."""

    def __init__(self, live: Retained, number: int, graph: Graph) -> None:
        with live.reading(number):
            self.commit, self.plan = with_recorders(live.log.commit(number)), live.log.plan(number)
        self._graph = graph
        self.was = _match(graph, self.commit)
        self.inputs = {node: entry for node in graph.of_kind(SourceNode) if (entry := self._input(node))}

    @property
    def files(self) -> set[str]:
        """The checkpoint files that its input needs, and the positions after it."""
        positions = (self.commit.steps[self.was[node]].files for node in self.inputs)
        return files_in(list(self.inputs.values())).union(*positions)

    def position(self, node: SourceNode) -> Json:
        """Where a source stood after the batch; `None` if it had no input."""
        return self.commit.steps[self.was[node]].value if node in self.inputs else None

    def require_readers(self, given_up: Collection[str]) -> None:
        """Without this, a job that is run from another directory would replay nothing, and not say so."""
        read = {self.was[node] for node in self.inputs}
        for name, entry in self.plan.inputs.items():
            step = self.commit.steps.get(name)
            if step and not step.disposable and name not in (*read, *given_up, *self.commit.dropped):
                raise codes.INCOMPATIBLE_STATE(
                    f"batch {self.plan.batch} read {entry['origin']}, which this job does not read.",
                    "Replay with the arguments and from the directory that the job ran with. "
                    f"To leave that input out: --reset {name}",
                )

    def replanned(self, draft: Batch, resets: list[str], anew: Collection[str], before: Plan | None) -> Plan:
        """Its plan under the names in `draft`. A watermark that it lacks, or that is in `anew`, is worked out now."""
        backlogs = {entry["origin"] for entry in (before.inputs.values() if before else ()) if entry["backlog"]}
        slices = {
            node: Slice(entry["range"], continues=entry["origin"] in backlogs) for node, entry in self.inputs.items()
        }
        marks, flushing = {}, self.plan.flush and not self.plan.finish
        for clock in self._graph.of_kind(EventTime):
            name = self.was.get(clock)
            if name is None or name in anew:
                marks[draft.names[clock]] = clock.mark(draft, slices, self.plan.time_ms, flushing=flushing)
            else:  # As it was used, which a reset can make another than was planned.
                marks[draft.names[clock]] = self.commit.steps[name].value["watermark"]
        inputs = {draft.names[node]: entry for node, entry in self.inputs.items()}
        return dataclasses.replace(self.plan, inputs=inputs, watermarks=marks, resets=resets)

    def _input(self, node: SourceNode) -> Json:
        if (name := self.was.get(node)) is None:
            return None
        step = self.commit.steps[name]
        if isinstance(node, LookupNode):  # Its snapshot may be older than the plan, or have been loaded after it.
            fits = step.value and not node.incompatibility(step.signature)
            return {"origin": node.origin, "range": step.value, "size": 0, "backlog": 0} if fits else None
        entry = self.plan.inputs.get(name)
        return entry if entry and entry["origin"] == node.origin and name not in self.commit.dropped else None


def _match(graph: Graph, commit: Commit) -> dict[Node, str]:
    """One sink that has gone and one that has come count as the same, as when a careful user names another path."""
    was = counterparts(graph, commit)
    come = [node for node in graph.of_kind(SinkNode) if node not in was and node.origin != CALLBACK]
    gone = [name for name, step in commit.steps.items() if step.role == "sink" and name not in was.values()]
    return {**was, come[0]: gone[0]} if len(come) == len(gone) == 1 else was
