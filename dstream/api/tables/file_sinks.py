"""The method of `TableStream` that writes files."""

from collections.abc import Mapping, Sequence
from typing import Any

from dstream.api.tables.base import Shape, TableBase
from dstream.connectors.files.sink.sink import FileSink
from dstream.core.durations import Duration, to_ms
from dstream.core.storage import Location
from dstream.graph.sink import SinkNode
from dstream.graph.stateful import Stateful
from dstream.operators.output_buffer import OutputBuffer


class FileSinks(TableBase):
    """Output to a folder on any file system."""

    def toFiles(
        self,
        path: Location,
        format: str = "parquet",
        partitionBy: str | Sequence[str] | None = None,
        every: Duration | None = None,
        *,
        storageOptions: Mapping[str, Any] | None = None,
        ifExists: str = "fail",
        escapeFormulas: bool = False,
    ) -> None:
        """Write each row exactly once, as `parquet`, `csv`, `json` or `text`. A file appears whole, once committed.

        `partitionBy` makes `column=value` folders, and `every` gathers batches into fewer files. A folder that holds
        another job's output stops the start, unless `ifExists` is `"append"`. With `escapeFormulas`, text in a CSV file
        that a spreadsheet would evaluate, such as `=1+1`, gets an apostrophe before it.

        >>> stream(city=["Oslo", "Rome"], n=[1, 2]).toFiles(folder, partitionBy="city")
        >>> ssc.processAllAvailable()
        >>> pd.read_parquet(folder / "city=Rome")["n"].tolist()
        [2]
        """
        self._require_appending("toFiles")
        sink, stream = FileSink(path, self.schema, format, partitionBy, storageOptions, ifExists, escapeFormulas), self
        if every is not None:
            gather = OutputBuffer(self.schema, to_ms(every, "every"), sink.default_name.partition("-")[2])
            stream = self._derive(Stateful("every", [self._node], gather, fingerprint=sink.origin), Shape(self.schema))
        self._job.add_output(SinkNode("toFiles", stream._map("", sink.screen, stream._shape)._node, sink))
