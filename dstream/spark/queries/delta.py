"""A Delta table as a query's source."""

from dstream.api.context import StreamingContext
from dstream.api.table import TableStream
from dstream.connectors.delta.source import DeltaSource
from dstream.expr.database import quote
from dstream.spark.expressions.storage import spark_schema, sql_type
from dstream.spark.queries.generated import Leaves
from dstream.spark.queries.options import Options


def source(path: str, options: Options) -> Leaves:
    version, skips = options.text("startingVersion"), options.flag("skipChangeCommits")
    options.finish()
    start = int(version) if version and version.isdecimal() else version

    def read(ssc: StreamingContext) -> TableStream:
        return ssc.deltaStream(path, startingVersion=start, skipChangeCommits=skips)

    schema = spark_schema(DeltaSource(path, None, False, start, skips).schema)
    items = [f"{quote(each.name)}::{sql_type(each.dataType)} AS {quote(each.name)}" for each in schema]
    return schema, lambda ssc: read(ssc).select(items)
