"""`TableStream`, put together from the groups of its methods."""

from dstream.streams.table.aggregates import Aggregates
from dstream.streams.table.bridge import Bridge
from dstream.streams.table.file_sinks import FileSinks
from dstream.streams.table.functions import FunctionSteps
from dstream.streams.table.joins import Joins
from dstream.streams.table.kafka_sinks import KafkaSinks
from dstream.streams.table.keyed import KeyedSteps
from dstream.streams.table.outputs import DriverOutputs
from dstream.streams.table.table_sinks import TableSinks


class TableStream(
    Aggregates, Joins, KeyedSteps, FunctionSteps, FileSinks, TableSinks, KafkaSinks, DriverOutputs, Bridge
):
    """A stream of typed rows, processed a column at a time. It appends rows, or keeps a current row for each key."""
