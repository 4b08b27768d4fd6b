"""The plan nodes for what Spark's DataFrames do differently: watermarks, output modes, and work on a whole batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from dstream.core.durations import format_us
from dstream.expr.database import describe
from dstream.graph.global_watermark import TimeColumn, WatermarkGroup
from dstream.operators.process.group_state import GroupFunction
from dstream.planner.nodes import Aggregate, PlanNode
from dstream.planner.properties import Properties


class StructuredNode(PlanNode):
    """A node of this file."""


@dataclass(frozen=True, eq=False)
class GlobalWatermark(StructuredNode):
    """Lets a column move the watermark of the whole query."""

    input: PlanNode
    column: str
    delay_us: int
    group: WatermarkGroup

    @property
    def label(self) -> str:
        return f"withWatermark({self.column}, {format_us(self.delay_us)})"

    def derive(self, *given: Properties) -> Properties:
        return Properties(given[0].schema, timed=True)


@dataclass(frozen=True, eq=False)
class AssignTime(StructuredNode):
    """Takes rows' event time from a column, and leaves their watermark as it is."""

    input: PlanNode
    time: TimeColumn
    label: str

    def derive(self, *given: Properties) -> Properties:
        return Properties(given[0].schema, timed=True, zoned=True)


@dataclass(frozen=True, eq=False)
class Untimed(StructuredNode):
    """The same rows, which take no part in event time."""

    input: PlanNode
    label = "no watermark"

    def derive(self, *given: Properties) -> Properties:
        return Properties(given[0].schema)


@dataclass(frozen=True, eq=False)
class Deduplicate(StructuredNode):
    """Drops a row if its key is in state. A key is there until the watermark is `ttl_us` past its row's time."""

    input: PlanNode
    columns: Sequence[str]
    ttl_us: int

    @property
    def label(self) -> str:
        return f"dropDuplicates({', '.join(sorted(self.columns))})"


@dataclass(frozen=True, eq=False)
class MapGroups(StructuredNode):
    """The rows that a function makes of each key's new rows and state. Keys time out by the due column `clock`."""

    input: PlanNode
    keys: Sequence[str]
    fn: GroupFunction
    columns: pa.Schema
    clock: str
    label: str

    def derive(self, *given: Properties) -> Properties:
        return Properties(self.columns)


@dataclass(frozen=True, eq=False)
class Emit(StructuredNode):
    """Appends the row of each group that a batch touches, changed or not. If it is `complete`, that of every group."""

    input: Aggregate
    complete: bool

    @property
    def label(self) -> str:
        return f"outputMode({'complete' if self.complete else 'update'})"

    def derive(self, *given: Properties) -> Properties:
        return Properties(given[0].schema)


@dataclass(frozen=True, eq=False)
class PerBatch(StructuredNode):
    """A query over each batch of some appending streams by itself. See `operators.batch_query`."""

    tables: Sequence[PlanNode]
    sql: str
    keys: Sequence[Sequence[str]]
    label: str
    combines: bool = False

    @property
    def inputs(self) -> tuple[PlanNode, ...]:
        return tuple(self.tables)

    def derive(self, *given: Properties) -> Properties:
        return Properties(describe(self.sql, **{f"t{at}": rows.schema for at, rows in enumerate(given)}))
