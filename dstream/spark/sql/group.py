"""`pyspark.sql.GroupedData`: what `groupBy` returns."""

from collections.abc import Sequence
from typing import Any

from dstream.core import codes
from dstream.spark.errors import PySparkTypeError, analysis
from dstream.spark.expressions import tree
from dstream.spark.expressions.literals import literal_of
from dstream.spark.expressions.resolver import resolve
from dstream.spark.expressions.values import value_of
from dstream.spark.relations import aggregation
from dstream.spark.relations.relation import Relation
from dstream.spark.sql import types as T
from dstream.spark.sql.column import Column
from dstream.spark.sql.dataframe import DataFrame

_SYNONYMS = {"mean": "avg", "average": "avg", "std": "stddev", "size": "count"}


class GroupedData:
    """A DataFrame's rows by key."""

    def __init__(self, relation: Relation, keys: Sequence[tree.Node]) -> None:
        self._relation, self._keys = relation, keys

    def agg(self, *exprs: Any) -> DataFrame:
        """A row for each group: its keys, then these aggregates. A dict names a function for each column."""
        if len(exprs) == 1 and isinstance(exprs[0], dict):
            pairs = ((name, function.lower()) for name, function in exprs[0].items())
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

    def _numeric(self, function: str, names: Sequence[str]) -> DataFrame:
        columns = [resolve(tree.parse_name(name), self._relation.scope) for name in names]
        for column in (column for column in columns if not isinstance(column.type, T.NumericType)):
            raise analysis(codes.TYPE_MISMATCH, f"{column.text} is not numeric.", f"Use agg({function}(...)).")
        every = [value_of(each) for each in self._relation.shown if isinstance(each.type, T.NumericType)]
        return self._with([tree.Call(function, (column,)) for column in columns or every])

    def _with(self, columns: Sequence[tree.Node]) -> DataFrame:
        return DataFrame(aggregation.aggregate(self._relation, self._keys, [*self._keys, *columns]))
