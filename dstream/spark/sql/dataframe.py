"""`pyspark.sql.DataFrame`. Each method turns its arguments into a call of a function in `spark.relations`."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa

from dstream.core import codes
from dstream.rdd.rdd import RDD
from dstream.spark.errors import PySparkAttributeError, PySparkTypeError, PySparkValueError, analysis
from dstream.spark.expressions import tree
from dstream.spark.expressions.resolver import bind
from dstream.spark.relations import actions, building, display, joins, missing, ordering, selection, sets, time_windows
from dstream.spark.relations.aggregation import with_aggregates
from dstream.spark.relations.relation import Relation
from dstream.spark.sql import types as T
from dstream.spark.sql.basics import expr
from dstream.spark.sql.catalog import GLOBAL
from dstream.spark.sql.column import Column, node_of

if TYPE_CHECKING:
    import pandas as pd

    from dstream.api.context import StreamingContext
    from dstream.api.table import TableStream
    from dstream.spark.sql.group import GroupedData
    from dstream.spark.sql.readwriter import DataFrameWriter
    from dstream.spark.sql.session import SparkSession
    from dstream.spark.sql.streaming import DataStreamWriter

_UNSET: Any = object()


class DataFrame:
    """A table, or a stream of rows. It never changes: each method returns a new one, and is checked at once."""

    def __init__(self, relation: Relation) -> None:
        self._relation = self._uncached = relation

    # What it is

    @property
    def sparkSession(self) -> "SparkSession":
        """The session that it belongs to."""
        return self._relation.session

    @property
    def schema(self) -> T.StructType:
        """The columns and their types."""
        return self._relation.schema

    @property
    def columns(self) -> list[str]:
        """The names of the columns."""
        return self.schema.names

    @property
    def dtypes(self) -> list[tuple[str, str]]:
        """Each column's name, and its type as text."""
        return [(field.name, field.dataType.simpleString()) for field in self.schema]

    @property
    def isStreaming(self) -> bool:
        """Whether it reads a stream."""
        return self._relation.is_streaming

    def printSchema(self, level: int | None = None) -> None:
        """Print the schema as a tree."""
        print(self.schema.treeString(level) if level else self.schema.treeString())

    def explain(self, extended: Any = None, mode: str | None = None) -> None:
        """Print its steps, inputs first. They are dstream's, and not a plan of Spark's."""
        print("\n".join(step.label for step in self._relation.lineage() if step.kind != "alias"))

    def __getitem__(self, item: Any) -> Any:
        if isinstance(item, Column | list | tuple):
            return self.filter(item) if isinstance(item, Column) else self.select(*item)
        if isinstance(item, int):
            column = self._relation.shown[item]
            return Column(tree.Bound(column.id, column.name, self._relation.id))
        name = tree.parse_name(item)
        if name == tree.Star():
            return Column(selection.Columns(tuple(self[at].node for at in range(len(self.columns)))))
        return Column(name if isinstance(name, tree.Star) else bind(name, self._relation.scope, self._relation.id))

    def __getattr__(self, name: str) -> Column:
        if name.startswith("__") or name == "_relation" or name not in self.columns:
            raise PySparkAttributeError(f"A DataFrame here has no method or column {name!r}.")
        column: Column = self[f"`{name}`"]
        return column

    def __repr__(self) -> str:
        return f"DataFrame[{', '.join(f'{name}: {kind}' for name, kind in self.dtypes)}]"

    def __reduce__(self) -> Any:
        raise TypeError("A DataFrame cannot be used inside a function that runs on workers. Collect it, or use a join.")

    # Each row alone

    def select(self, *cols: Any) -> "DataFrame":
        """Replace the columns."""
        return DataFrame(selection.select(self._relation, _nodes(cols)))

    def selectExpr(self, *expr: Any) -> "DataFrame":
        """Replace the columns by expressions in SQL."""
        return self.select(*map(_parsed, _listed(expr)))

    def filter(self, condition: Column | str) -> "DataFrame":
        """Keep the rows that meet a condition, which may be SQL."""
        tests = [_parsed(condition).node]
        return DataFrame(with_aggregates(self._relation, tests, lambda rows, own: selection.where(rows, *own)))

    where = filter

    def withColumn(self, colName: str, col: Column) -> "DataFrame":
        """Add a column, or replace the one of that name."""
        return self.withColumns({colName: col})

    def withColumns(self, colsMap: Mapping[str, Column]) -> "DataFrame":
        """Add or replace several columns, each made from the old ones."""
        if not all(isinstance(column, Column) for column in colsMap.values()):
            raise PySparkTypeError("A new column must be a Column.", "Wrap a constant in lit(), and a name in col().")
        return DataFrame(selection.with_columns(self._relation, {name: c.node for name, c in colsMap.items()}))

    def withColumnRenamed(self, existing: str, new: str) -> "DataFrame":
        """Rename a column, if it is there."""
        return self.withColumnsRenamed({existing: new})

    def withColumnsRenamed(self, colsMap: Mapping[str, str]) -> "DataFrame":
        """Rename several columns, one after another."""
        names = self.columns
        for old, new in colsMap.items():
            names = [new if name.lower() == old.lower() else name for name in names]
        return self.toDF(*names)

    def toDF(self, *cols: str) -> "DataFrame":
        """Rename every column."""
        return DataFrame(selection.rename(self._relation, cols))

    def drop(self, *cols: Column | str) -> "DataFrame":
        """Leave out some columns, if they are there."""
        return DataFrame(selection.drop(self._relation, [c if isinstance(c, str) else node_of(c) for c in cols]))

    def alias(self, alias: str) -> "DataFrame":
        """Give it a name, by which `name.column` finds its columns after a join."""
        return DataFrame(selection.alias(self._relation, alias))

    def transform(self, func: Callable[..., "DataFrame"], *args: Any, **kwargs: Any) -> "DataFrame":
        """What a function makes of this DataFrame."""
        return func(self, *args, **kwargs)

    def mapInPandas(self, func: Callable[..., Any], schema: Any) -> "DataFrame":
        """The pandas frames that a function makes of an iterator of frames."""
        from dstream.spark.relations.pandas_functions import map_partitions

        return DataFrame(map_partitions(self._relation, func, schema))

    @property
    def na(self) -> "DataFrameNaFunctions":
        """`fillna`, `dropna` and `replace`, under other names."""
        return DataFrameNaFunctions(self)

    def fillna(self, value: Any, subset: Any = None) -> "DataFrame":
        """Put a value in place of null and NaN. A dict has one for each column."""
        return DataFrame(missing.fill(self._relation, value, subset))

    def dropna(self, how: str = "any", thresh: int | None = None, subset: Any = None) -> "DataFrame":
        """Leave out the rows with any or all values missing, or with fewer than `thresh` values."""
        return DataFrame(missing.drop(self._relation, how, thresh, subset))

    def replace(self, to_replace: Any, value: Any = _UNSET, subset: Any = None) -> "DataFrame":
        """Put other values in place of some."""
        if not isinstance(to_replace, dict):
            old = _listed([to_replace])
            new = list(value) if isinstance(value, list | tuple) else [value] * len(old)
            if value is _UNSET or len(new) != len(old):
                raise PySparkValueError("replace needs a new value for each old one.")
            to_replace = dict(zip(old, new, strict=True))
        return DataFrame(missing.substitute(self._relation, to_replace, subset))

    def withWatermark(self, eventTime: str, delayThreshold: str) -> "DataFrame":
        """Take a column as event time, and say how far behind the latest one a row may come."""
        return DataFrame(time_windows.with_watermark(self._relation, eventTime, delayThreshold))

    # Rows together

    def groupBy(self, *cols: Any) -> "GroupedData":
        """Group rows by columns, expressions or a time window."""
        from dstream.spark.sql.group import GroupedData

        return GroupedData(self._relation, self._by_position(cols))

    groupby = groupBy

    def agg(self, *exprs: Any) -> "DataFrame":
        """Aggregate all rows as one group."""
        return self.groupBy().agg(*exprs)

    def orderBy(self, *cols: Any, ascending: Any = True) -> "DataFrame":
        """Sort the rows. A stream can be sorted after an aggregate, in the complete mode."""
        if not (orders := self._by_position(cols)):
            raise PySparkValueError("orderBy needs at least one column.")
        ways = ascending if isinstance(ascending, list) else [ascending] * len(orders)
        orders = [order if up else _descending(order) for order, up in zip(orders, ways, strict=False)]
        return DataFrame(with_aggregates(self._relation, orders, ordering.sort))

    sort = sortWithinPartitions = orderBy

    def limit(self, num: int) -> "DataFrame":
        """Keep the first rows."""
        return DataFrame(ordering.limit(self._relation, num))

    def offset(self, num: int) -> "DataFrame":
        """Leave out the first rows."""
        return DataFrame(ordering.offset(self._relation, num))

    def distinct(self) -> "DataFrame":
        """Keep each row once."""
        return self.dropDuplicates()

    def dropDuplicates(self, subset: Sequence[str] | None = None) -> "DataFrame":
        """Keep the first row for each value of some columns, by default all."""
        return DataFrame(sets.drop_duplicates(self._relation, _names(subset)))

    drop_duplicates = dropDuplicates

    def dropDuplicatesWithinWatermark(self, subset: Sequence[str] | None = None) -> "DataFrame":
        """The same, but forget a key once the watermark is its delay past the row that was kept."""
        return DataFrame(sets.drop_duplicates(self._relation, _names(subset), within_watermark=True))

    def join(self, other: "DataFrame", on: Any = None, how: str | None = None) -> "DataFrame":
        """Match rows with another DataFrame's, on the columns of some names or on conditions."""
        listed = [] if on is None else _listed([on])
        if listed and all(isinstance(each, str) for each in listed):
            return DataFrame(joins.join(self._relation, other._relation, listed, how or "inner"))
        condition = functools.reduce(Column.__and__, listed).node if listed else None
        return DataFrame(joins.join(self._relation, other._relation, condition, how or "inner"))

    def crossJoin(self, other: "DataFrame") -> "DataFrame":
        """Pair each row with each of another DataFrame's."""
        return self.join(other)

    def union(self, other: "DataFrame") -> "DataFrame":
        """The rows of both, with columns matched by position."""
        return DataFrame(sets.union(self._relation, other._relation))

    unionAll = union

    def unionByName(self, other: "DataFrame", allowMissingColumns: bool = False) -> "DataFrame":
        """The rows of both, with columns matched by name."""
        return DataFrame(sets.union_by_name(self._relation, other._relation, allowMissingColumns))

    def intersect(self, other: "DataFrame") -> "DataFrame":
        """The distinct rows that are in both."""
        return DataFrame(sets.set_operation(self._relation, other._relation, "INTERSECT"))

    def intersectAll(self, other: "DataFrame") -> "DataFrame":
        """Each row as often as it is in both."""
        return DataFrame(sets.set_operation(self._relation, other._relation, "INTERSECT ALL"))

    def subtract(self, other: "DataFrame") -> "DataFrame":
        """The distinct rows that the other lacks."""
        return DataFrame(sets.set_operation(self._relation, other._relation, "EXCEPT"))

    def exceptAll(self, other: "DataFrame") -> "DataFrame":
        """Each row as often as it is here, less as often as it is there."""
        return DataFrame(sets.set_operation(self._relation, other._relation, "EXCEPT ALL"))

    # How it runs

    def hint(self, name: str, *parameters: Any) -> Self:
        """Do nothing. A batch DataFrame that is joined with a stream is always broadcast."""
        return self

    def repartition(self, numPartitions: Any, *cols: Any) -> "DataFrame":
        """Gather a batch DataFrame in one partition, if that is asked for. Otherwise the data's size decides."""
        if not isinstance(numPartitions, int) or numPartitions != 1 or self.isStreaming:
            return self
        return DataFrame(ordering.per_batch(self._relation, "coalesce", "coalesce(1)", "SELECT * FROM t0"))

    coalesce = repartitionByRange = repartition

    def persist(self, storageLevel: Any = None) -> Self:
        """Keep the rows of a batch DataFrame once they are computed."""
        if self.isStreaming:
            raise analysis(codes.UNSUPPORTED_QUERY, "A stream cannot be cached.", "Cache each batch, in foreachBatch.")
        self._relation = self._relation if self.is_cached else actions.cached(self._relation)
        return self

    cache = persist

    def unpersist(self, blocking: bool = False) -> Self:
        """Stop keeping them."""
        self._relation = self._uncached
        return self

    @property
    def is_cached(self) -> bool:
        """Whether its rows are kept."""
        return self._relation is not self._uncached

    # Views

    def createOrReplaceTempView(self, name: str) -> None:
        """Let the session's SQL read it by a name."""
        self.sparkSession.catalog._add(name, self._relation)

    registerTempTable = createOrReplaceTempView

    def createTempView(self, name: str) -> None:
        """The same, unless the name is taken."""
        self.sparkSession.catalog._add(name, self._relation, replaces=False)

    def createOrReplaceGlobalTempView(self, name: str) -> None:
        """Let the session's SQL read it as `global_temp.name`."""
        self.createOrReplaceTempView(f"{GLOBAL}.{name}")

    def createGlobalTempView(self, name: str) -> None:
        """The same, unless the name is taken."""
        self.createTempView(f"{GLOBAL}.{name}")

    # Actions, for batch DataFrames

    def show(self, n: int = 20, truncate: bool | int = True, vertical: bool = False) -> None:
        """Print the first rows. Cells are cut to 20 characters, or to `truncate`."""
        print(display.show_string(self._relation, n, 20 if truncate is True else int(truncate), vertical))

    def count(self) -> int:
        """The number of rows."""
        return actions.count(self._relation)

    def collect(self) -> list[T.Row]:
        """All rows."""
        return actions.collect(self._relation)

    def take(self, num: int) -> list[T.Row]:
        """The first rows."""
        return self.limit(num).collect()

    def tail(self, num: int) -> list[T.Row]:
        """The last rows."""
        return self.collect()[-num:] if num else []

    def head(self, n: int | None = None) -> Any:
        """The first row or None, or a list of the first `n`."""
        return next(iter(self.take(1)), None) if n is None else self.take(n)

    def first(self) -> Any:
        """The first row, or None."""
        return self.head()

    def isEmpty(self) -> bool:
        """Whether it has no rows."""
        return not self.limit(1).count()

    def toPandas(self) -> "pd.DataFrame":
        """All rows as pandas."""
        return actions.pandas_frame(self._relation)

    def toArrow(self) -> pa.Table:
        """All rows as Arrow."""
        return actions.arrow_table(self._relation)

    def toLocalIterator(self, prefetchPartitions: bool = False) -> Iterator[T.Row]:
        """The rows, fetched a partition at a time."""
        return iter(self.rdd.toLocalIterator())

    def toJSON(self, use_unicode: bool = True) -> RDD:
        """An RDD of each row as JSON."""
        return self.select(tree.Call("to_json", (tree.Call("struct", (tree.Star(),)),))).rdd.map(lambda row: row[0])

    @property
    def rdd(self) -> RDD:
        """The rows as an RDD."""
        return actions.rdd_of(self._relation)

    def foreach(self, f: Callable[[T.Row], object]) -> None:
        """Call a function on the workers with each row."""
        self.rdd.foreach(f)

    def foreachPartition(self, f: Callable[[Iterator[T.Row]], object]) -> None:
        """Call a function on the workers with the rows of each partition."""
        self.rdd.foreachPartition(f)

    @property
    def write(self) -> "DataFrameWriter":
        """What writes a batch DataFrame."""
        from dstream.spark.sql.readwriter import DataFrameWriter

        return DataFrameWriter(self)

    @property
    def writeStream(self) -> "DataStreamWriter":
        """What starts a query of a streaming DataFrame."""
        from dstream.spark.sql.streaming import DataStreamWriter

        return DataStreamWriter(self)

    def _stream(self, ssc: "StreamingContext", mode: str) -> "TableStream":
        """See `building.stream_of`."""
        return building.stream_of(self._relation, ssc, mode)

    def _by_position(self, cols: Sequence[Any]) -> list[tree.Node]:
        """Here a number means a column, counted from 1, and below zero in descending order."""
        columns = [self[abs(each) - 1] if isinstance(each, int) else each for each in _listed(cols)]
        pairs = zip(_nodes(columns), _listed(cols), strict=True)
        return [_descending(node) if isinstance(each, int) and each < 0 else node for node, each in pairs]


class DataFrameNaFunctions:
    """What `DataFrame.na` gives."""

    def __init__(self, df: DataFrame) -> None:
        self.fill, self.drop, self.replace = df.fillna, df.dropna, df.replace


def _listed(arguments: Sequence[Any]) -> list[Any]:
    return list(arguments[0] if len(arguments) == 1 and isinstance(arguments[0], list | tuple | set) else arguments)


def _nodes(cols: Sequence[Any]) -> list[tree.Node]:
    nodes = map(node_of, _listed(cols))
    return [each for node in nodes for each in (node.columns if isinstance(node, selection.Columns) else [node])]


def _names(subset: Sequence[str] | None) -> Sequence[str] | None:
    if isinstance(subset, str):
        raise PySparkTypeError("subset is a list of names.", f"Pass [{subset!r}].")
    return subset


def _parsed(column: Any) -> Column:
    if not isinstance(column, Column | str):
        raise PySparkTypeError(f"An expression is a Column or SQL text, not {type(column).__name__}.")
    return expr(column) if isinstance(column, str) else column


def _descending(order: tree.Node) -> tree.Node:
    order = order if isinstance(order, tree.SortOrder) else tree.SortOrder(order)
    return replace(order, ascending=False, nulls_first=False)
