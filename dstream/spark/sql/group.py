"""`pyspark.sql.GroupedData`: what `groupBy` returns."""

from collections.abc import Callable, Sequence
from typing import Any

from dstream.core import codes
from dstream.spark.errors import PySparkTypeError, analysis
from dstream.spark.expressions import tree
from dstream.spark.expressions.literals import literal_of
from dstream.spark.expressions.resolver import resolve
from dstream.spark.expressions.values import value_of
from dstream.spark.relations import aggregation, pandas_functions
from dstream.spark.relations.map_order import in_map_order
from dstream.spark.relations.relation import Relation
from dstream.spark.sql import types as T
from dstream.spark.sql.column import Column
from dstream.spark.sql.dataframe import DataFrame

_MOST_PIVOT_VALUES = 10_000
_SYNONYMS = {"mean": "avg", "average": "avg", "std": "stddev", "size": "count"}


class GroupedData:
    """A DataFrame's rows by key."""

    def __init__(self, relation: Relation, keys: Sequence[tree.Node], pivot: Any = None) -> None:
        self._relation, self._keys, self._pivot = relation, keys, pivot

    def agg(self, *exprs: Any) -> DataFrame:
        """A row for each group: its keys, then these aggregates. A dict names a function for each column."""
        if len(exprs) == 1 and isinstance(exprs[0], dict):
            pairs = ((name, exprs[0][name].lower()) for name in in_map_order(list(exprs[0])))
            return self._with([tree.Call(_SYNONYMS.get(f, f), (tree.parse_name(name),)) for name, f in pairs])
        if not exprs or not all(isinstance(each, Column) for each in exprs):
            raise PySparkTypeError("agg takes one or more columns, or one dict.")
        return self._with([each.node for each in exprs])

    def count(self) -> DataFrame:
        """The number of rows in each group, as `count`."""
        return self._with([tree.Alias(tree.Call("count", (literal_of(1),)), ("count",))])

    def sum(self, *cols: str) -> DataFrame:
        """The sum of some numeric columns, by default all."""
        return self._numeric("sum", cols)

    def avg(self, *cols: str) -> DataFrame:
        """The mean of some numeric columns, by default all."""
        return self._numeric("avg", cols)

    mean = avg

    def min(self, *cols: str) -> DataFrame:
        """The least value of some numeric columns, by default all."""
        return self._numeric("min", cols)

    def max(self, *cols: str) -> DataFrame:
        """The greatest value of some numeric columns, by default all."""
        return self._numeric("max", cols)

    def pivot(self, pivot_col: str, values: Sequence[Any] | None = None) -> "GroupedData":
        """Give each aggregate a column for each value of a column, by default all that it has."""
        if values is None:
            found = DataFrame(self._relation).select(pivot_col).distinct().orderBy(1).take(_MOST_PIVOT_VALUES + 1)
            if len(values := [row[0] for row in found]) > _MOST_PIVOT_VALUES:
                raise analysis(codes.LIMIT_EXCEEDED, f"{pivot_col} has over {_MOST_PIVOT_VALUES:,} values to pivot.")
        return GroupedData(self._relation, self._keys, (tree.parse_name(pivot_col), values))

    def applyInPandas(self, func: Callable[..., Any], schema: Any) -> DataFrame:
        """The pandas frame that a function makes of each group's, which may take the key first."""
        return DataFrame(pandas_functions.map_groups(self._relation, self._keys, func, schema))

    def applyInPandasWithState(
        self, func: Callable[..., Any], outputStructType: Any, stateStructType: Any, outputMode: str, timeoutConf: str
    ) -> DataFrame:
        """The pandas frames that a function makes of each key, its new frames and its `GroupState`."""
        schemas = outputStructType, stateStructType
        return DataFrame(
            pandas_functions.map_with_state(self._relation, self._keys, func, schemas, outputMode, timeoutConf)
        )

    def _numeric(self, function: str, names: Sequence[str]) -> DataFrame:
        columns = [resolve(tree.parse_name(name), self._relation.scope) for name in names]
        for column in (column for column in columns if not isinstance(column.type, T.NumericType)):
            raise analysis(codes.TYPE_MISMATCH, f"{column.text} is not numeric.", f"Use agg({function}(...)).")
        every = [value_of(each) for each in self._relation.shown if isinstance(each.type, T.NumericType)]
        return self._with([tree.Call(function, (column,)) for column in columns or every])

    def _with(self, columns: Sequence[tree.Node]) -> DataFrame:
        if self._pivot:
            columns = aggregation.pivoted(self._pivot[0], self._pivot[1], columns, self._relation.scope)
        return DataFrame(aggregation.aggregate(self._relation, self._keys, [*self._keys, *columns]))
