"""The methods of `TableStream` that write to a table, or to a sink of the user's own."""

from collections.abc import Mapping
from typing import Any

from dstream.api.tables.sink_base import SinkBase
from dstream.connectors.adapters import CustomSink
from dstream.connectors.custom import Sink
from dstream.connectors.databases.sink import DatabaseSink
from dstream.connectors.delta.sink import DeltaSink
from dstream.core.storage import Location


class TableSinks(SinkBase):
    """An appending stream adds rows. An updating one keeps the table equal to its current rows."""

    def toDatabase(self, url: Any, table: str, *, schema: str | None = None, ifExists: str = "fail") -> None:
        """Write to a table of PostgreSQL, given its URL, or of SQLite, given a path. A batch appears whole, once.

        The table is created if it is missing. Rows that another job wrote stop the start, unless `ifExists` is
        `"append"`.

        >>> stream(k=["a", "a"]).groupBy("k").agg("count(*) AS n").toDatabase(folder / "shop.db", "totals")
        >>> ssc.processAllAvailable()
        >>> pd.read_sql_table("totals", f"sqlite:///{folder}/shop.db").values.tolist()
        [['a', 2]]
        """
        sink = DatabaseSink(url, table, schema, self.schema, self._key("toDatabase"), ifExists)
        self._add_sink("toDatabase", sink, sink.screen)

    def toDelta(
        self, path: Location, *, storageOptions: Mapping[str, Any] | None = None, ifExists: str = "fail"
    ) -> None:
        """Write to a Delta table in a local folder or on S3. Each batch is one version of the table, exactly once.

        >>> stream(n=[1, 2]).toDelta(folder / "numbers")
        >>> ssc.processAllAvailable()
        >>> from deltalake import DeltaTable
        >>> DeltaTable(folder / "numbers").count()
        2
        """
        sink = DeltaSink(path, storageOptions, self.schema, self._key("toDelta"), ifExists)
        self._add_sink("toDelta", sink, sink.screen)

    def toSink(self, sink: Sink) -> None:
        """Write through a `Sink` of your own. It must set `upserts` to take an updating stream.

        >>> class Printer(Sink):
        ...     name = "screen"
        ...     def publish(self, writer, batch, receipts):
        ...         print(batch, [table.to_pylist() for table in receipts])
        >>> stream(n=[1]).toSink(Printer())
        >>> ssc.processAllAvailable()
        0 [[{'n': 1}]]
        """
        if isinstance(sink, Sink) and not sink.upserts:
            self._require_appending(type(sink).__name__)
        self._add_sink("toSink", CustomSink(sink, self._key("toSink")))
