"""How a stream that may update reaches a sink that can upsert."""

from collections.abc import Callable
from typing import Any

from dstream.api.tables.base import Shape, TableBase
from dstream.connectors.transactional import TransactionalSink
from dstream.core.errors import JobError
from dstream.core.task import Task
from dstream.graph.contracts import IS_DELETED, Sink
from dstream.graph.sink import SinkNode
from dstream.operators.upsert_materialize import UpsertNode


class SinkBase(TableBase):
    """What the methods that end in such a sink share."""

    def _key(self, step: str) -> tuple[str, ...] | None:
        """The columns that identify a row, or `None` if the stream appends. A total has no key, and one row at most."""
        if not self._shape.updates:
            return None
        key = tuple(name for name in self._shape.key if name is not None)
        if len(set(key)) < len(self._shape.key):
            raise JobError(
                f"{step} finds a row by its key, and a part of this stream's key is dropped, changed or not a column.",
                "Keep the keys, window_start, and top's rank and per as plain columns; they may be renamed. "
                "In SQL, a top's rank is the row_number() of QUALIFY. Or append changes(), for a log of every version.",
            )
        if IS_DELETED in map(str.lower, self.columns):
            raise JobError(f"{step} marks deleted rows in a column named {IS_DELETED}.", "Rename the stream's own.")
        return key

    def _add_sink(self, step: str, sink: Sink, screen: Callable[[Task, int, Any], Any] | None = None) -> None:
        """Of an updating stream, `screen` and then the sink get a row for each changed key, with `_deleted` last."""
        stream, upserts = self, None
        if (key := self._key(step)) is not None:
            upserts = UpsertNode(self._node, self._shape.schema, key, sink.origin)
            stream = self._derive(upserts, Shape(upserts.schema))
            if isinstance(sink, TransactionalSink):
                sink.rewrites_all = bool(upserts._producers)
        node = SinkNode(step, (stream._map("", screen, stream._shape) if screen else stream)._node, sink)
        if upserts:
            upserts.sink = node
        self._job.add_output(node)
