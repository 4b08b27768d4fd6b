"""The checks of a start, made while another driver may still be running, so that a refusal leaves that one alone.

Nothing here writes to the checkpoint, publishes, or reads input. Nothing rests on it either: the other driver may
commit at any moment, so the start checks everything again once it has its epoch.
"""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass

from dstream.checkpoint.log import COMMITS, Log
from dstream.checkpoint.records import Commit
from dstream.core.errors import CheckpointError
from dstream.driver import plan_overrides
from dstream.graph.graph import Graph
from dstream.graph.sink import SinkNode
from dstream.graph.source import SourceNode


@dataclass(frozen=True)
class Preflight:
    """`job` is the checkpoint's id."""

    graph: Graph
    log: Log
    job: str
    resets: Collection[str]
    replans: Collection[tuple[str, int]]

    def run(self) -> None:
        """Raise what the start would. Sinks and sources may be left with connections."""
        newest = self.log.numbers(COMMITS)[-1:]
        try:
            commit = self.log.newest_if_whole()
        except CheckpointError:  # What looks like damage may be a later batch's cleaning.
            if self.log.numbers(COMMITS)[-1:] == newest:
                raise
            commit = self.log.newest()
        self._from(commit)

    def abandon(self) -> None:
        """Let go of sources and sinks, if no driver is going to."""
        with contextlib.ExitStack() as stack:
            for sink in self.graph.of_kind(SinkNode):
                stack.callback(sink.sink.close)
            for source in self.graph.of_kind(SourceNode):
                stack.callback(source.source.close)

    def _from(self, commit: Commit | None) -> None:
        following, plan, storage = commit.batch + 1 if commit else 0, None, self.log.storage
        with contextlib.suppress(FileNotFoundError):
            plan = self.log.plan(following)
        claims, _, dropped = plan_overrides.resume(self.graph, storage, commit, plan, self.resets, self.replans)
        plan_overrides.check_replans([each for each in self.replans if each[1] >= following], following, dropped)
        for source in self.graph.of_kind(SourceNode):
            source.source.check(claims.saved[source].value if source in claims.saved else None)
        is_savepoint = bool(commit and commit.author)
        for node in self.graph.of_kind(SinkNode):
            node.sink.attach(claims.names[node], storage)
            node.sink.check(self.job, resumed=node in claims.saved and not is_savepoint)
