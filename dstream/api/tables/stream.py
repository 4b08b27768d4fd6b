"""`TableStream`, put together from the groups of its methods."""

from dstream.api.tables.aggregates import Aggregates
from dstream.api.tables.bridge import Bridge
from dstream.api.tables.file_sinks import FileSinks
from dstream.api.tables.functions import FunctionSteps
from dstream.api.tables.joins import Joins
from dstream.api.tables.kafka_sinks import KafkaSinks
from dstream.api.tables.keyed import KeyedSteps
from dstream.api.tables.outputs import DriverOutputs
from dstream.api.tables.table_sinks import TableSinks


class TableStream(
    Aggregates, Joins, KeyedSteps, FunctionSteps, FileSinks, TableSinks, KafkaSinks, DriverOutputs, Bridge
):
    """A stream of typed rows, processed a column at a time. It appends rows, or keeps a current row for each key."""
