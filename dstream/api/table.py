"""`TableStream`. Each method turns its arguments into a node of the logical plan."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, cast

import pyarrow as pa

from dstream.api import table_callbacks
from dstream.api.dstream import DStream
from dstream.api.grouped_stream import GroupedStream
from dstream.api.lookup_table import LookupTable
from dstream.api.memory_view import MemoryView
from dstream.api.spark_names import no_attribute
from dstream.api.table_arguments import Within, find_columns, listed, parse_items, parse_within, static_table
from dstream.api.udf_registry import takes_sql
from dstream.connectors.adapters import CustomSink
from dstream.connectors.custom import Sink
from dstream.connectors.databases.sink import DatabaseSink
from dstream.connectors.delta.sink import DeltaSink
from dstream.connectors.delta.target import in_microseconds
from dstream.connectors.files.sink.sink import FileSink
from dstream.connectors.kafka.access import TIMEOUT, topic_names
from dstream.connectors.kafka.encoders import make_encoder
from dstream.connectors.kafka.registry import RegistryLike
from dstream.connectors.kafka.sink import KafkaSink
from dstream.core import codes
from dstream.core.durations import Duration, to_ms, to_us
from dstream.core.frames import to_arrow
from dstream.core.settings import whole
from dstream.core.storage import Location
from dstream.execution.functions import step_name
from dstream.expr.calls import has, parse_orders, respell, with_results
from dstream.expr.database import quote
from dstream.expr.schemas import SchemaLike, find_column, format_schema, parse_schema, sql_type
from dstream.expr.syntax import Expression, parse_one
from dstream.expr.trees import expression
from dstream.expr.udfs import Udfs
from dstream.graph.nodes import Node
from dstream.graph.stateful import Stateful
from dstream.operators.grouping import bind_keys
from dstream.operators.join.spec import JoinSpec, On
from dstream.operators.mapping import Function
from dstream.operators.row_errors import Rejecting
from dstream.operators.windows import Window
from dstream.planner import nodes
from dstream.planner.lower import lower
from dstream.planner.sink_keys import with_sink_key
from dstream.planner.validate import check_window, checked, require_appending, upsert_key
from dstream.planner.versioned import asof_join
from dstream.ui.notebook.context import stream_html

if TYPE_CHECKING:
    import pandas as pd

    from dstream.api.context import StreamingContext


class TableStream:
    """A stream of typed rows, processed a column at a time. It appends rows, or updates a current row for each key.

    A stream never changes: each method returns a new one. Expressions are DuckDB's SQL, and are checked at once.
    """

    def __init__(self, ssc: "StreamingContext", plan: nodes.PlanNode) -> None:
        self._ssc, self._job, self._plan, self._node = ssc, ssc._job, plan, lower(plan).node

    @property
    def schema(self) -> pa.Schema:
        """The stream's columns and their types."""
        return self._plan.schema

    @property
    def columns(self) -> list[str]:
        """The names of the stream's columns."""
        return self.schema.names

    def named(self, name: str) -> Self:
        """Name the latest step that saves something, so that its state stays its own however the job is edited.

        Args:
            name: A name that no other step of the job has.
        """
        self._node.give_name(name)
        return self

    # Each row alone

    @takes_sql
    def where(self, sql: str) -> Self:
        """Keep the rows for which a condition is true. On an updating stream, a row that stops matching is deleted.

        Args:
            sql: The condition.

        >>> from dstream.testing import rows, stream
        >>> rows(stream(n=[1, 2]).where("n > 1"))
        [{'n': 2}]
        """
        return self._then(
            nodes.Filter(self._plan, with_results(parse_one(sql, "where"), self.columns), f"where({sql})")
        )

    @takes_sql
    def select(self, *sql: str | Sequence[str]) -> Self:
        """Replace the columns.

        Args:
            *sql: Columns and SQL expressions, as in a select list. They may use `OVER`.

        >>> from dstream.testing import rows, stream
        >>> rows(stream(line=["a b"]).select("unnest(string_split(line, ' ')) AS word"))
        [{'word': 'a'}, {'word': 'b'}]
        """
        if not (texts := listed(*sql)):
            raise codes.INVALID_ARGUMENT("select needs at least one expression.")
        return self._project(parse_items(self.schema, texts, "select", with_over=True), f"select({', '.join(texts)})")

    @takes_sql
    def withColumn(self, name: str, sql: str) -> Self:
        """Add a column, or replace the one of that name.

        Args:
            name: The column's name.
            sql: Its value, such as `price * quantity` or `lag(price) OVER (PARTITION BY item ORDER BY t)`.
        """
        value = parse_one(sql, "withColumn", with_over=True)
        added = parse_one(f"({value.sql}) AS {quote(name)}", "withColumn", with_over=True)
        items = [added if old.lower() == name.lower() else parse_one(quote(old), "withColumn") for old in self.columns]
        return self._project(items if added in items else [*items, added], f"withColumn({name}, {sql})")

    def union(self, other: Self) -> Self:
        """The rows of two streams. It updates if either does. If both have a watermark, it has the lesser.

        Args:
            other: A stream with the same columns, which are matched by name.
        """
        return self._then(nodes.Union(self._plan, self._sibling(other, "union")))

    def withWatermark(
        self, column: str, delay: Duration, idleAfter: Duration | None = None, allowedLateness: Duration | None = None
    ) -> Self:
        """Take a column as event time. A row with no time, or over a day past the batch's time, is rejected.

        Args:
            column: A timestamp or a date.
            delay: How far a row may come behind the latest one seen, and not be late.
            idleAfter: How long the stream may have no row before its watermark follows the clock. By default, for ever.
            allowedLateness: How much later still a row may come. A window is emitted on time, and corrected by such
                rows, so its stream updates. A step that cannot correct its output waits that much longer.
        """
        idle_ms = None if idleAfter is None else to_ms(idleAfter, "idleAfter")
        delay_us = to_us(delay, "the watermark's delay", allow_zero=True)
        lateness_us = 0 if allowedLateness is None else to_us(allowedLateness, "allowedLateness", allow_zero=True)
        column = find_column(self.schema, column, "withWatermark")
        return self._then(nodes.Watermark(self._plan, column, delay_us, idle_ms, lateness_us))

    @takes_sql
    def upsertBy(
        self, *keys: str | Sequence[str], orderBy: str | Sequence[str] | None = None, deleteWhen: str | None = None
    ) -> Self:
        """An updating stream of each key's latest row, such as the table behind a change data capture (CDC) log.

        Args:
            *keys: The columns of the primary key.
            orderBy: Columns or SQL expressions by which the latest row is the greatest. Ties, and by default all
                rows, go by arrival.
            deleteWhen: The SQL condition under which a row deletes its key.

        >>> from dstream.testing import rows, stream
        >>> log = stream(id=[1, 2, 1, 2], op=["insert", "insert", "update", "delete"])
        >>> rows(log.upsertBy("id", deleteWhen="op = 'delete'"))
        [{'id': 1, 'op': 'update'}]
        """
        if not (columns := find_columns(self.schema, listed(*keys), "upsertBy")):
            raise codes.INVALID_ARGUMENT("upsertBy needs the columns of a key.", 'For example: upsertBy("id").')
        trees = (respell(item.tree, self.columns) for item in parse_items(self.schema, listed(orderBy), "upsertBy"))
        orders = [expression(tree) for tree in trees]
        deletion = None if deleteWhen is None else parse_one(deleteWhen, "upsertBy")
        parts = [*columns, *(f"orderBy={order.text}" for order in orders)]
        label = f"upsertBy({', '.join(parts + ([f'deleteWhen={deleteWhen}'] if deletion else []))})"
        return self._then(nodes.Upsert(self._plan, columns, orders, deletion, label))

    def changes(self) -> Self:
        """The changelog: append each batch's changed rows, with `_batch` and `_deleted`, as they last stood.

        >>> from dstream.testing import rows, stream
        >>> rows(stream(k=["a", "a"]).groupBy("k").agg("count(*) AS n").changes())
        [{'k': 'a', 'n': 2, '_batch': 0, '_deleted': False}]
        """
        return self._then(nodes.Changes(self._plan))

    def mapPandas(
        self,
        fn: Callable[["pd.DataFrame"], Any],
        schema: SchemaLike | None = None,
        onError: str = "fail",
        *,
        preservesKey: bool = False,
    ) -> Self:
        """Replace rows by those that a Python function (a UDF) makes of them, which may be more or fewer.

        Args:
            fn: From frame to frame. It gets any share of a batch, and may get a row again.
            schema: The columns that it returns. If none is given, it is called once now, on an empty frame.
            onError: `"fail"`; or `"reject"` to set aside the rows on which it fails, unless that looks like an outage
                of a service that it calls; or `"reject-all"` to do so even then.
            preservesKey: Of an updating stream, it returns at most one row for a row, with the same key. The result
                then has that key too, by which sinks upsert.

        >>> from dstream.testing import rows, stream
        >>> parse = lambda frame: frame.assign(n=frame["text"].map(int))
        >>> rows(stream(text=["1", "two"]).mapPandas(parse, "n bigint", onError="reject"))
        [{'n': 1}]
        """
        return self._map("mapPandas", fn, schema, onError, preservesKey)

    def mapArrow(
        self,
        fn: Callable[[pa.Table], Any],
        schema: SchemaLike | None = None,
        onError: str = "fail",
        *,
        preservesKey: bool = False,
    ) -> Self:
        """Like `mapPandas`, with nothing converted.

        Args:
            fn: From Arrow table to Arrow table.
            schema: The columns that it returns.
            onError: `"fail"`, `"reject"` or `"reject-all"`.
            preservesKey: Whether the result of an updating stream keeps its key.
        """
        return self._map("mapArrow", fn, schema, onError, preservesKey)

    # Rows together

    @takes_sql
    def groupBy(self, *keys: str | Sequence[str], window: Window | None = None) -> GroupedStream:
        """Group rows, for `agg` or `process`. With no key and no window, all rows are one group.

        Args:
            *keys: Columns or SQL expressions.
            window: What `tumbling`, `sliding`, `session`, `counted` or `trailing` returns.

        >>> from dstream.testing import rows, stream
        >>> rows(stream(name=["Tea", "tea"]).groupBy("lower(name) AS item").agg("count(*) AS n"))
        [{'item': 'tea', 'n': 2}]
        """
        if any(isinstance(key, Window) for key in keys) or not isinstance(window, Window | None):
            raise codes.INVALID_WINDOW(
                "groupBy takes its window by name, and from tumbling(), sliding(), session(), counted() or trailing().",
                'For example: groupBy("shop", window=tumbling("1h")).',
            )
        check_window(self._plan, window)
        items = parse_items(self.schema, listed(*keys), "groupBy")
        label = f"groupBy({', '.join([*listed(*keys), *([window.text] if window else [])])})"
        return GroupedStream(self, bind_keys(self.schema, items, label), window, label)

    @takes_sql
    def top(
        self, n: int, by: str | Sequence[str], per: str | Sequence[str] | None = None, *, rank: str = "rank"
    ) -> Self:
        """Top-N: an updating stream of the best rows so far.

        Args:
            n: How many rows of each group.
            by: What rows are ranked by, the greatest first. An expression may end in `ASC` for the least first.
            per: The keys of a group. By default, all rows are one.
            rank: The name of the added column that holds each row's place, from 1.

        >>> from dstream.testing import rows, stream
        >>> rows(stream(item=["tea", "jam", "tea", "ham"]).groupBy("item").agg("count(*) AS n").top(2, by="n"))
        [{'item': 'tea', 'n': 2, 'rank': 1}, {'item': 'ham', 'n': 1, 'rank': 2}]
        """
        if not isinstance(rank, str) or rank.lower() in map(str.lower, self.columns):
            raise codes.DUPLICATE_COLUMN(
                f"top cannot add a column named {rank!r}.", 'Give it a new name, as in rank="place".'
            )
        n, texts = whole(n, "top's n"), [quote(text) if text in self.columns else text for text in listed(by)]
        orders = [(with_results(item, self.columns), way) for text in texts for item, way in parse_orders(text, "top")]
        groups = parse_items(self.schema, listed(per), "top")
        label = f"top({n}, by={', '.join(listed(by))}{''.join(f', per={text}' for text in listed(per))})"
        return self._then(nodes.TopN(self._plan, n, orders, bind_keys(self.schema, groups, label), rank, label))

    @takes_sql
    def dropDuplicates(
        self, *columns: str | Sequence[str], within: Duration | None = None, orderBy: str | Sequence[str] | None = None
    ) -> Self:
        """Keep the first row to arrive for each key. Of an updating stream, the least current row, column by column.

        Args:
            *columns: The key; by default all columns.
            within: How near in event time a kept row must be for another to be its duplicate. Keys are then forgotten
                as the watermark passes, and rows from before it are rejected as late.
            orderBy: The event time, and anything that breaks its ties, to keep each key's earliest row instead. That
                row is appended once the watermark passes it, and rows from before the watermark are rejected as late.

        >>> from dstream.testing import rows, stream
        >>> rows(stream(id=[1, 2, 1], n=[10, 20, 30]).dropDuplicates("id"))
        [{'id': 1, 'n': 10}, {'id': 2, 'n': 20}]
        """
        keys = find_columns(self.schema, listed(*columns) or self.columns, "dropDuplicates")
        if orderBy is not None:
            if within is not None:
                raise codes.INVALID_ARGUMENT("dropDuplicates takes within or orderBy, and not both.")
            from dstream.api.table_over import earliest_rows

            return self._then(earliest_rows(self._plan, keys, listed(orderBy)))
        within_us = None if within is None else to_us(within, "within", allow_zero=True)
        return self._then(nodes.Distinct(self._plan, keys, within_us))

    def join(
        self, other: Any, on: On, how: str = "inner", within: Within | None = None, *, suffix: str = "_right"
    ) -> Self:
        """Match rows with those of a table or of another stream. A null key matches nothing.

        The result updates if a side does, or if a row that is emitted as unmatched could find a partner later.

        Args:
            other: A pandas, Dask or Arrow table, an `ssc.table(...)`, or a `TableStream`.
            on: A name, a list of names, or a mapping of left names to right names.
            how: `inner`, `left`, `right`, `full`, `semi` or `anti`.
            within: For two appending streams, how near in event time rows must be: a duration, `(low, high)` for the
                right time minus the left, or `"forever"` to keep every row. Leave it out if either stream updates.
            suffix: What is added to a right column's name if the left side has it. A key of one name is one column.

        >>> import pandas as pd
        >>> from dstream.testing import rows, stream
        >>> rows(stream(item=["tea", "jam"]).join(pd.DataFrame({"item": ["tea"], "price": [3]}), "item", "left"))
        [{'item': 'tea', 'price': 3}, {'item': 'jam', 'price': None}]
        """
        if isinstance(other, TableStream):
            right = self._sibling(other, "join")
            updates = self._plan.properties.updates or right.properties.updates
            bounds = None if within is None and updates else parse_within(within)
        elif within is not None:
            raise codes.INVALID_ARGUMENT(
                "within is for a join of two streams, and a table has no event time.", "Leave it out."
            )
        else:
            right, bounds = plan_of(self._ssc, other, "join's other side", self.schema, on), None
        spec = JoinSpec("join", self.schema, right.schema, on, how, suffix)
        right = nodes.as_stream(right) if spec.how in ("right", "full") else right
        return self._then(nodes.Join(self._plan, right, spec, bounds))

    @takes_sql
    def asofJoin(self, other: Self, on: On, within: Duration | None = None, *, suffix: str = "_right") -> Self:
        """An event-time temporal join: give each row the other side's row as of its event time, or nulls.

        Args:
            other: An appending stream, whose latest row is taken. Or a versioned table, which is an `upsertBy` in
                order of event time, perhaps followed by `where` and `select`. A row waits for its watermark.
            on: The key, as for `join`. It must include the key of a versioned table.
            within: How much older the other row may be. By default, any age.
            suffix: As for `join`.

        >>> import pandas as pd
        >>> from dstream.testing import rows, stream
        >>> at = lambda *days: pd.to_datetime([f"2024-05-0{day}" for day in days])
        >>> log = stream(id=[1, 1], t=at(1, 3), price=[5, 0]).withWatermark("t", "0s")
        >>> prices = log.upsertBy("id", orderBy="t", deleteWhen="price = 0")
        >>> orders = stream(id=[1, 1], t=at(2, 4)).withWatermark("t", "0s")
        >>> rows(orders.asofJoin(prices, "id").select("day(t) AS day", "price"))
        [{'day': 2, 'price': 5}, {'day': 4, 'price': None}]
        """
        right = self._sibling(other, "asofJoin")
        spec = JoinSpec("asofJoin", self.schema, right.schema, on, "left", suffix)
        within_us = None if within is None else to_us(within, "within", allow_zero=True)
        return self._then(asof_join(self._plan, right, spec, within_us))

    def lookupJoin(self, other: Any, on: On, how: str = "inner", *, suffix: str = "_right") -> Self:
        """A processing-time temporal join: match each row once, with the other side as it stands after its batch.

        The result appends and keeps this stream's event time. No row of this stream is kept, or waits.

        Args:
            other: Any `TableStream`, whose current rows are kept. With a table, this is the same as `join`.
            on: The key, as for `join`.
            how: `inner`, `left`, `semi` or `anti`.
            suffix: As for `join`.

        >>> from dstream.testing import rows, stream
        >>> prices = stream(item=["tea", "tea"], price=[3, 4]).upsertBy("item")
        >>> rows(stream(item=["tea"]).lookupJoin(prices, "item"))
        [{'item': 'tea', 'price': 4}]
        """
        if not isinstance(other, TableStream):
            return self.join(other, on, how, suffix=suffix)
        right = self._sibling(other, "lookupJoin")
        spec = JoinSpec("lookupJoin", self.schema, right.schema, on, how, suffix)
        return self._then(nodes.ProcessingTimeJoin(self._plan, right, spec))

    # Outputs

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
        """Write each row to a folder exactly once. A file appears whole, once its batch is committed.

        Args:
            path: A folder or an fsspec URL.
            format: `parquet`, `csv`, `json` or `text`.
            partitionBy: Columns that make `column=value` folders.
            every: How long to gather batches, for fewer files.
            storageOptions: For fsspec. They are never saved.
            ifExists: `"append"` lets the folder hold another job's output, which otherwise stops the start.
            escapeFormulas: Put an apostrophe before CSV text that a spreadsheet would evaluate, such as `=1+1`.
        """
        require_appending(self._plan, "toFiles")
        sink = FileSink(path, self.schema, format, partitionBy, storageOptions, ifExists, escapeFormulas)
        every_ms = None if every is None else to_ms(every, "every")
        self._output(nodes.Write(self._plan, sink, "toFiles", sink.screen, every_ms))

    def toDatabase(
        self,
        url: Any,
        table: str,
        *,
        schema: str | None = None,
        key: str | Sequence[str] | None = None,
        ifExists: str = "fail",
    ) -> None:
        """Write to a database table, a batch in a transaction and exactly once.

        An updating stream upserts by its unique key. If it has none, the table gains the key column `_row_id`.

        Args:
            url: The URL of a PostgreSQL, MySQL or MariaDB database, or the path of a SQLite file.
            table: The table, which is created if it is missing. A name that has a dot goes in double quotes.
            schema: The PostgreSQL schema or MySQL database that holds it.
            key: The columns to upsert by. Of an appending stream, each key's latest row stands.
            ifExists: `"append"` lets the table hold another job's rows, which otherwise stop the start.

        >>> import pandas as pd
        >>> from dstream import testing
        >>> prices = testing.stream(item=["tea", "tea"], price=[3, 4])
        >>> prices.toDatabase("shop.db", "prices", key="item")
        >>> _ = testing.rows(prices)
        >>> pd.read_sql("SELECT * FROM prices", "sqlite:///shop.db").values.tolist()
        [['tea', 4]]
        """
        rows, columns = self._with_key(key, "toDatabase")
        sink = DatabaseSink(url, table, schema, rows.schema, columns, ifExists)
        self._output(nodes.Write(rows, sink, "toDatabase", sink.screen))

    def toDelta(
        self,
        path: Location,
        *,
        partitionBy: str | Sequence[str] | None = None,
        key: str | Sequence[str] | None = None,
        storageOptions: Mapping[str, Any] | None = None,
        ifExists: str = "fail",
    ) -> None:
        """Write to a Delta table, a batch as a version and exactly once. It upserts as `toDatabase` does.

        Args:
            path: A local folder, or one on S3.
            partitionBy: The partition columns of a new table. An existing table keeps its own.
            key: The columns to upsert by. Of an appending stream, each key's latest row stands.
            storageOptions: As fsspec spells them. They are never saved.
            ifExists: `"append"` lets the table hold another job's rows, which otherwise stop the start.

        >>> from dstream import StreamingContext, testing
        >>> prices = testing.stream(item=["tea", "tea"], price=[3, 4])
        >>> prices.toDelta("prices", key="item")
        >>> _ = testing.rows(prices)
        >>> testing.rows(StreamingContext().deltaStream("prices"))
        [{'item': 'tea', 'price': 4}]
        """
        stream, partition_by = self, None if partitionBy is None else listed(partitionBy)
        for field in (field for field in self.schema if in_microseconds(field.type) != field.type):
            stream = stream.withColumn(field.name, f"{quote(field.name)}::{sql_type(in_microseconds(field.type))}")
        rows, columns = stream._with_key(key, "toDelta")
        sink = DeltaSink(path, storageOptions, rows.schema, columns, partition_by, ifExists)
        self._output(nodes.Write(rows, sink, "toDelta", sink.screen))

    def toKafka(
        self,
        servers: str | Sequence[str],
        topic: str,
        key: str | Sequence[str] | None = None,
        format: str = "json",
        *,
        schemaRegistry: RegistryLike | None = None,
        guarantee: str = "exactly-once",
        options: Mapping[str, Any] | None = None,
        timeout: Duration = TIMEOUT,
    ) -> None:
        """Publish each committed row as a message, exactly once for readers with `isolation.level=read_committed`.

        Args:
            servers: The bootstrap servers.
            topic: The topic.
            key: The columns of a message's key. An updating stream uses its own key, and deletes with tombstones.
            format: `json`, `avro`, `text` or `bytes`.
            schemaRegistry: For Avro, a schema registry's URL, or a dict of the settings of confluent-kafka's client.
            guarantee: `"at-least-once"` needs no transactions. A repeated message has the same `dstream-id` header.
            options: librdkafka's settings.
            timeout: How long to wait for a broker before that counts as an outage.
        """
        [topic] = topic_names("toKafka", [topic])
        encoder = make_encoder(self.schema, format, key, upsert_key(self._plan, "toKafka"), schemaRegistry, timeout)
        sink = KafkaSink(servers, topic, encoder, options, timeout, guarantee)
        self._output(nodes.Write(self._plan, sink, "toKafka", sink.screen))

    def toSink(self, sink: Sink) -> None:
        """Write through a connector of your own.

        Args:
            sink: An object of a subclass of `Sink`. It must set `upserts` to take an updating stream.
        """
        if isinstance(sink, Sink) and not sink.upserts:
            require_appending(self._plan, type(sink).__name__)
        adapted = CustomSink(sink, upsert_key(self._plan, "toSink"))
        self._output(nodes.Write(self._plan, adapted, "toSink", adapted.screen))

    def toMemory(self, maxRows: int | None = None) -> MemoryView:
        """A view of every row of an appending stream, or of the current rows of an updating one.

        Args:
            maxRows: Keep only so many of an appending stream's newest rows. It can change between runs.

        >>> from dstream import StreamingContext
        >>> with StreamingContext() as ssc:
        ...     view = ssc.rateStream(3).toMemory(maxRows=2)
        ...     _ = ssc.step()
        >>> view.toPandas()["value"].tolist()
        [1, 2]
        """
        order = self._plan.order if isinstance(self._plan, nodes.Query) else None
        rows, limit = order.rows if order else self._plan, None if maxRows is None else whole(maxRows, "maxRows")
        plan = nodes.View(rows, limit, frozenset(rows.schema.names).difference(self.columns))
        return MemoryView(self._job, cast(Stateful, self._output(plan)), self.schema, order.by if order else None)

    def foreachBatch(self, fn: Callable[[Any, int], object], frame: str = "pandas") -> None:
        """Call a function on the driver for each batch that has input or output, before its commit.

        Args:
            fn: Takes a frame and the batch's id. After a failure it may see a batch again, with the same id and input.
            frame: `"pandas"`, `"arrow"`, or `"dask"` for a Dask DataFrame whose partitions stay on the workers.

        >>> from dstream import StreamingContext
        >>> with StreamingContext() as ssc:
        ...     ssc.rateStream(2).select("value").foreachBatch(lambda rows, _: print(rows.to_pydict()), frame="arrow")
        ...     _ = ssc.step()
        {'value': [0, 1]}
        """
        if frame not in ("pandas", "arrow", "dask"):
            raise codes.INVALID_ARGUMENT(f'frame is "pandas", "arrow" or "dask", not {frame!r}.')
        label = step_name("foreachBatch", fn)
        build = functools.partial(table_callbacks.calling, label, fn, frame, self.schema)
        self._output(nodes.Export(self._plan, build, label))

    def pprint(self, num: int = 10) -> None:
        """Print the first rows of each batch that has any. Of an updating stream, the changed rows.

        Args:
            num: How many rows.
        """
        shown = self.changes().select("* EXCLUDE (_batch)") if self._plan.properties.updates else self
        build = functools.partial(table_callbacks.printing, whole(num, "num", 0), shown.columns)
        self._output(nodes.Export(shown._plan, build, "pprint"))

    def toDStream(self) -> DStream[Any]:
        """A stream of named tuples. A column whose name cannot be a field's is called by its position, such as `_1`.

        The `_batch` and `_deleted` of `changes()` can be read by name all the same.

        >>> from dstream.testing import batches, stream
        >>> batches(stream(word=["a"], n=[1]).toDStream())
        [[Row(word='a', n=1)]]
        """
        build = functools.partial(table_callbacks.as_records, self.columns, self._job.interval_ms)
        return DStream(self._ssc, self._export(nodes.Export(self._plan, build, "toDStream")))

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise no_attribute(name)

    def __repr__(self) -> str:
        mode = "updating" if self._plan.properties.updates else "appending"
        return f"<{mode} TableStream: {format_schema(self.schema)}>"

    def _repr_html_(self) -> str:
        known = self._plan.properties
        time = f", in the event time of {known.time_column}" if known.time_column else ""
        title = f"TableStream, {'updating' if known.updates else 'appending'}{time}"
        return stream_html(self._job, self._node, title, [(f.name, sql_type(f.type).lower()) for f in self.schema])

    @property
    def _udfs(self) -> Udfs:
        return self._ssc._udfs

    def _then(self, plan: nodes.PlanNode) -> Self:
        return type(self)(self._ssc, checked(plan))

    def _project(self, items: list[Expression], label: str) -> Self:
        plan, items = self._plan, [with_results(item, self.columns) for item in items]
        if any(has(item.tree, "WINDOW") for item in items):
            from dstream.api.table_over import with_over_columns  # Jobs without SQL start sooner.

            plan, items = with_over_columns(plan, items, label)
        return self._then(nodes.Project(plan, items, label))

    def _map(
        self, method: str, fn: Callable[[Any], Any], schema: SchemaLike | None, on_error: str, preserves_key: bool
    ) -> Self:
        if not callable(fn):
            raise codes.INVALID_ARGUMENT(f"{method} needs a function, not {type(fn).__name__}.")
        rejecting, function = Rejecting.of(on_error), Function(step_name(method, fn), fn, method == "mapPandas")
        columns = function.infer(self.schema) if schema is None else parse_schema(schema)
        return self._then(nodes.Map(self._plan, function, columns, schema is None, rejecting, preserves_key))

    def _with_key(self, key: str | Sequence[str] | None, step: str) -> tuple[nodes.PlanNode, tuple[str, ...] | None]:
        return with_sink_key(self._plan, None if key is None else listed(key), step)

    def _sibling(self, other: object, step: str) -> nodes.PlanNode:
        if not isinstance(other, TableStream) or other._job is not self._job:
            raise codes.CONTEXT_MISMATCH(f"{step} needs a TableStream of the same context, not {type(other).__name__}.")
        return other._plan

    def _export(self, plan: nodes.PlanNode) -> Node:
        node = lower(checked(plan)).node
        self._job.plans[node] = plan
        return node

    def _output(self, plan: nodes.PlanNode) -> Node:
        self._job.add_output(node := self._export(plan))
        return node


def plan_of(ssc: "StreamingContext", value: Any, what: str, *keyed: Any) -> nodes.PlanNode:
    """What a join or a query reads: a stream, an `ssc.table(...)`, or a table, which may be `keyed` as for a join."""
    if not isinstance(value, TableStream | LookupTable):
        return static_table(to_arrow(value, what), *keyed)
    if value._job is not ssc._job:
        raise codes.CONTEXT_MISMATCH(f"{what} belongs to another context.")
    return value._plan if isinstance(value, TableStream) else nodes.Lookup(value._node, value.schema)
