"""From a relation to a plan: a stream in a query's context, or the dataset of a bounded job."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pyarrow as pa

from dstream.core import codes
from dstream.core.errors import JobError
from dstream.core.ordering import inputs_first
from dstream.execution.dataset import Dataset
from dstream.expr import udfs
from dstream.graph.global_watermark import WatermarkGroup
from dstream.planner import bounded, nodes
from dstream.spark.errors import AnalysisException, PySparkException, analysis
from dstream.spark.expressions.storage import arrow_type, sql_type
from dstream.spark.relations import output_modes
from dstream.spark.relations.relation import Query, Relation
from dstream.spark.relations.selection import only_shown

if TYPE_CHECKING:
    from dstream.api.context import StreamingContext
    from dstream.api.table import TableStream


def stream_of(relation: Relation, ssc: "StreamingContext", mode: str) -> "TableStream":
    """An appending stream, each batch of which has the rows that Spark gives its sink in this output mode.

    Its columns are the schema's by position, and by name too unless two have one name. A sorted batch is one partition.
    """
    from dstream.api.table import TableStream

    output_modes.check(relation, mode)
    setting = relation.session.conf.get
    watermarks = WatermarkGroup(
        str(setting("spark.sql.streaming.multipleWatermarkPolicy")).lower() == "max",
        output_modes.evicts_state(relation, mode)
        and str(setting("spark.sql.streaming.noDataMicroBatches.enabled")).lower() == "true",
    )
    with _plan(only_shown(relation), Query(ssc, mode, watermarks)) as plan:
        return TableStream(ssc, plan)


def dataset_of(relation: Relation) -> Dataset:
    """The tables of a batch relation, with a column for each attribute."""
    if relation.is_streaming:
        cause = "This DataFrame is streaming, and only a query can run it."
        raise analysis(codes.UNSUPPORTED_QUERY, cause, "Use writeStream.start(), and foreachBatch for batch actions.")
    sc = relation.session.sparkContext
    with _plan(relation, Query()) as plan:
        return bounded.dataset_of(plan, sc.engine, sc.settings)


def table_of(relation: Relation) -> pa.Table:
    """The same on the driver, as one."""
    return pa.concat_tables(relation.session.sparkContext.engine.collect(dataset_of(relation)))


@contextlib.contextmanager
def _plan(root: Relation, query: Query) -> Iterator[nodes.PlanNode]:
    """The plan, with its Python functions in scope, as lowering needs them."""
    order = inputs_first([root], lambda each: each.inputs if each.is_streaming == root.is_streaming else ())
    engine, plans = root.session.sparkContext.engine, dict[Relation, nodes.PlanNode]()
    functions = {
        function.name: udfs.Udf(
            udfs.Signature(function.name, sql_type(function.returns), range(udfs.MOST_VARIADIC)),
            arrow_type(function.returns),
            True,
            engine.broadcast_value(function.fn),
        )
        for function in dict.fromkeys(function for each in order for function in each.python_functions)
    }
    try:
        with udfs.scope(functions, "select"):
            for each in order:
                is_static = each.is_streaming != root.is_streaming
                plans[each] = (
                    nodes.Values(table_of(each)) if is_static else each.plan(query, *map(plans.get, each.inputs))
                )
            yield plans[root]
    except JobError as error:
        if isinstance(error, PySparkException):
            raise
        raise AnalysisException(str(error), code=error.code) from None
