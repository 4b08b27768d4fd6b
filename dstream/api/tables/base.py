"""What every group of `TableStream`'s methods has: the node, and what is known about its rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import pyarrow as pa

from dstream.api.context_base import ContextBase
from dstream.core.columns import PAIR, TIME, visible
from dstream.core.errors import JobError
from dstream.core.task import Task
from dstream.expr.database import quote
from dstream.expr.schemas import format_schema, sql_type
from dstream.expr.syntax import Expression, parse
from dstream.graph.nodes import Needs, Node, Transform
from dstream.operators.projection import FINAL, FINAL_OR_CHANGES
from dstream.operators.timing import Timing
from dstream.ui.notebook.context import stream_html

_IN_SQL = f'Use SQL, which retracts old rows: ssc.sql("SELECT sum(n) AS total FROM t", t=stream). Or {FINAL}'
_INSTEAD = {
    "groupBy": _IN_SQL,
    "agg": _IN_SQL,
    "union": f"Take the union before aggregating, or use UNION ALL in ssc.sql if both streams update. Or {FINAL}",
    "join": f"Join before aggregating, or use JOIN in ssc.sql if the other side is a table. Or {FINAL}",
    **dict.fromkeys(
        ("a join of two streams", "asofJoin", "dropDuplicates", "trainOn"), f"Do that before aggregating. Or {FINAL}"
    ),
}
"""Steps that combine rows would count every version in a changelog, so they must not be sent to one."""


@dataclass(frozen=True)
class Shape:
    """`schema` includes the hidden columns. `time_column` is the visible one that still holds event time, if any.

    Rows that agree in one of `window_columns` share their event time, and no more come once the watermark passes it.
    """

    schema: pa.Schema
    time_column: str | None = None
    window_columns: frozenset[str] = frozenset()
    key: tuple[str | None, ...] = ()
    """In an updating stream, the visible column that holds each part of the key, or `None` once it is lost."""
    timings: Mapping[str, Timing] = field(default_factory=dict)
    """For visible columns beside `time_column`, how they follow event time."""

    @property
    def updates(self) -> bool:
        """Whether the stream takes rows back; otherwise it only appends."""
        return PAIR in self.schema.names

    @property
    def timed(self) -> bool:
        """Whether rows have an event time, and the stream a watermark."""
        return TIME in self.schema.names


class TableBase:
    """A stream never changes: each method returns a new one."""

    def __init__(self, ssc: ContextBase, node: Node, shape: Shape) -> None:
        self._ssc, self._job, self._node, self._shape = ssc, ssc._job, node, shape

    @property
    def schema(self) -> pa.Schema:
        """The stream's columns and their types."""
        return visible(self._shape.schema)

    @property
    def columns(self) -> list[str]:
        """The names of the stream's columns."""
        return self.schema.names

    def named(self, name: str) -> Self:
        """Name the latest step that saves something, so that its state stays its own however the job is edited.

        >>> orders = ssc.tableStream([pd.DataFrame({"n": [1]})]).named("orders")
        >>> view = orders.toMemory()
        >>> ssc.step().rows_in
        {'orders': 1}
        """
        self._node.give_name(name)
        return self

    def __repr__(self) -> str:
        return f"<{'updating' if self._shape.updates else 'appending'} TableStream: {format_schema(self.schema)}>"

    def _repr_html_(self) -> str:
        kind = "updating" if self._shape.updates else "appending"
        time = f", in the event time of {self._shape.time_column}" if self._shape.time_column else ""
        columns = [(field.name, sql_type(field.type).lower()) for field in self.schema]
        return stream_html(self._job, self._node, f"TableStream, {kind}{time}", columns)

    def _derive(self, node: Node, shape: Shape) -> Self:
        return type(self)(self._ssc, node, shape)

    def _map(
        self,
        label: str,
        fn: Callable[[Task, int, Any], Any],
        shape: Shape,
        needs: Needs | None = None,
        fingerprint: str | None = None,
    ) -> Self:
        """A narrow step. `fn` gets a table or a pipeline, and is pickled, so it must not hold the stream."""
        step = Transform(
            label, [self._node], lambda batch, dataset: dataset.map(label, fn), fingerprint=fingerprint, needs=needs
        )
        return self._derive(step, shape)

    def _column_or_sql(self, text: str, step: str) -> list[Expression]:
        """A column's exact name means that column, even one such as `order` or `unit price` that SQL would quote."""
        return parse(quote(text) if text in self.columns else text, step)

    def _require_appending(self, step: str) -> None:
        if self._shape.updates:
            cause = f"{step} cannot take a row back, and this stream updates its rows."
            raise JobError(cause, _INSTEAD.get(step, FINAL_OR_CHANGES))

    def _require_time(self, step: str) -> None:
        if not self._shape.timed:
            raise JobError(f"{step} needs event time.", 'Call withWatermark("time_column", "10s") first.')

    def _require_sibling(self, other: object, step: str) -> None:
        if not isinstance(other, TableBase) or other._job is not self._job:
            raise JobError(f"{step} needs a TableStream of the same context, not {type(other).__name__}.")
