"""Step 5 of a batch: make a commit's output visible. Any driver may do it again, at any time."""

import functools
from collections.abc import Mapping

from dstream.checkpoint.records import Commit, Json
from dstream.checkpoint.writer import Writer
from dstream.core import launch
from dstream.driver.background import Background
from dstream.graph.graph import Graph
from dstream.graph.nodes import Node
from dstream.graph.sink import SinkNode
from dstream.graph.source import SourceNode


def publish(graph: Graph, writer: Writer, commit: Commit, values: Mapping[Node, Json], background: Background) -> None:
    """Where each request is a round trip, sinks publish at once. None is still at work when this returns or fails."""
    steps = [functools.partial(writer.publish_rejected, commit)] if commit.rejected_files else []
    for sink in graph.of_kind(SinkNode):
        if receipts := values.get(sink):
            steps.append(functools.partial(sink.sink.publish, commit.author or writer.job, commit.batch, receipts))
    if writer.storage.local or len(steps) == 1:
        for step in steps:
            step()
    else:
        errors = []
        for work in [background.submit(step) for step in steps]:
            try:
                work.result()
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]
    for source in () if launch.current.replaying else graph.of_kind(SourceNode):
        if values.get(source) is not None:
            source.source.committed(values[source])
