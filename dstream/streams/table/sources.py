"""The methods of `StreamingContext` that make tables from what the program itself provides."""

from collections.abc import Iterable
from typing import Any

from dstream.connectors.frames import FrameSource
from dstream.connectors.rate import RateSource
from dstream.core.errors import JobError
from dstream.graph.source import SourceNode
from dstream.kernel.schemas import SchemaLike, parse_schema
from dstream.streams.context_base import ContextBase
from dstream.streams.table.base import Shape
from dstream.streams.table.stream import TableStream


class TableSources(ContextBase):
    """Sources that need no outside system."""

    def tableStream(self, frames: Iterable[Any], schema: SchemaLike | None = None) -> TableStream:
        """A stream of pandas or Arrow tables, one for each batch. A list may be appended to later.

        A restarted job is given the same frames, and goes on after those that it has read.

        >>> rows(ssc.tableStream([pd.DataFrame({"n": [1]}), pd.DataFrame({"n": [2]})]))
        [{'n': 1}, {'n': 2}]
        """
        if hasattr(frames, "columns"):
            raise JobError("tableStream takes a list of tables, one for each batch.", "For one batch, pass [table].")
        source = FrameSource(
            frames if isinstance(frames, list) else list(frames), None if schema is None else parse_schema(schema)
        )
        return TableStream(self, SourceNode("tableStream", source), Shape(source.schema))

    def rateStream(self, rowsPerSecond: float) -> TableStream:
        """A steady stream with a `timestamp` and a `value` that counts from 0. A restart makes up what it missed.

        >>> view = ssc.rateStream(3).toMemory()
        >>> _ = ssc.step()
        >>> view.toPandas()["value"].tolist()
        [0, 1, 2]
        """
        source = RateSource(rowsPerSecond, self._job.interval_ms)
        return TableStream(self, SourceNode("rateStream", source), Shape(source.schema))
