"""`pyspark.sql.window`: the windows that `Column.over` takes."""

import sys
from dataclasses import dataclass, replace
from typing import Any

from dstream.spark.expressions import tree
from dstream.spark.sql.column import node_of


@dataclass(frozen=True)
class WindowSpec:
    """A partitioning, an order and a frame."""

    partition: tuple[tree.Node, ...] = ()
    order: tuple[tree.SortOrder, ...] = ()
    frame: tree.Frame | None = None

    def partitionBy(self, *cols: Any) -> "WindowSpec":
        """Keep apart the rows that differ in these columns."""
        return replace(self, partition=_nodes(cols))

    def orderBy(self, *cols: Any) -> "WindowSpec":
        """Order the rows of each partition."""
        return replace(
            self, order=tuple(n if isinstance(n, tree.SortOrder) else tree.SortOrder(n) for n in _nodes(cols))
        )

    def rowsBetween(self, start: int, end: int) -> "WindowSpec":
        """Take the rows between two offsets from the current one."""
        return self._framed("ROWS", start, end)

    def rangeBetween(self, start: int, end: int) -> "WindowSpec":
        """Take the rows whose ordering value lies between two offsets from the current row's."""
        return self._framed("RANGE", start, end)

    def _framed(self, unit: str, start: int, end: int) -> "WindowSpec":
        frame = tree.Frame(unit, None if start <= -sys.maxsize else start, None if end >= sys.maxsize else end, True)
        return replace(self, frame=frame)


class Window:
    """Where a `WindowSpec` starts."""

    unboundedPreceding, currentRow, unboundedFollowing = -(2**63), 0, 2**63 - 1
    partitionBy, orderBy = WindowSpec().partitionBy, WindowSpec().orderBy
    rowsBetween, rangeBetween = WindowSpec().rowsBetween, WindowSpec().rangeBetween


def _nodes(cols: tuple[Any, ...]) -> tuple[tree.Node, ...]:
    return tuple(map(node_of, cols[0] if len(cols) == 1 and isinstance(cols[0], list) else cols))
