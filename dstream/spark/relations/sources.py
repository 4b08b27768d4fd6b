"""The leaves of a DataFrame. In each, the columns of the data are matched with the Spark schema by position."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from dstream.core.columns import visible
from dstream.core.task import Task
from dstream.execution.dataset import Dataset, from_partitions
from dstream.execution.formats import TABLES, materialize
from dstream.expr.database import quote
from dstream.planner import bounded, nodes
from dstream.spark.expressions.values import Attribute
from dstream.spark.relations.relation import Query, Relation, item, new_attributes, stored, stored_schema
from dstream.spark.sql import types as T

if TYPE_CHECKING:
    from dstream.api.context import StreamingContext
    from dstream.api.table import TableStream
    from dstream.spark.sql.session import SparkSession

PLACEHOLDER = Attribute("", T.BooleanType(), quote("no columns"), hidden=True)
"""Arrow and SQL need a column, even where a DataFrame has none."""


def stream_source(
    session: "SparkSession", schema: T.StructType, make: "Callable[[StreamingContext], TableStream]", label: str = ""
) -> Relation:
    """A streaming leaf. `make` is called once for each query, and gives an appending stream in `storage`'s types."""
    attributes = new_attributes(schema)

    def plan(query: Query) -> nodes.PlanNode:
        assert query.ssc is not None
        rows, names = make(query.ssc)._plan, list(map(stored, attributes))
        items = [item(quote(old), new) for old, new in zip(rows.schema.names, names, strict=True)]
        return rows if rows.schema.names == names else nodes.Project(rows, items, "toDF")

    return Relation(session, "stream", label or "readStream", attributes, plan)


def dataset_source(
    session: "SparkSession", schema: T.StructType, read: Callable[[], Dataset], label: str = "rows"
) -> Relation:
    """A batch leaf. `read` is called for each action, and gives a dataset of tables in `storage`'s types."""
    return dataset_as(session, new_attributes(schema) or [PLACEHOLDER], read, label)


def table_source(session: "SparkSession", schema: T.StructType, table: pa.Table, label: str = "rows") -> Relation:
    """A batch leaf of rows on the driver."""
    rows = table if len(schema) else pa.table([pa.nulls(table.num_rows, pa.bool_())], [stored(PLACEHOLDER)])
    return dataset_source(session, schema, lambda: from_partitions(label, TABLES, [rows]), label)


def dataset_as(
    session: "SparkSession", attributes: Sequence[Attribute], read: Callable[[], Dataset], label: str
) -> Relation:
    """A batch leaf with these very attributes."""
    columns = stored_schema(attributes)
    conform = functools.partial(_conform, columns)
    return Relation(
        session, "table", label, attributes, lambda query: bounded.scan(label, columns, lambda: read().map("", conform))
    )


def _conform(columns: pa.Schema, task: Task, index: int, data: Any) -> pa.Table:
    rows = materialize(data)
    rows = rows.select(visible(rows.schema).names) if rows.num_columns > len(columns) else rows
    return rows.rename_columns(columns.names).cast(columns)
