"""The methods of `TableStream` that match its rows with those of a table or of another stream."""

import dataclasses
import numbers
from datetime import timedelta
from typing import Any, Self, TypeAlias

import numpy as np
import pyarrow as pa

from dstream.api.tables.base import Shape, TableBase
from dstream.api.tables.lookups import LookupTable
from dstream.core.columns import hidden
from dstream.core.durations import Duration, format_us, to_us
from dstream.core.errors import JobError
from dstream.core.frames import to_arrow
from dstream.expr.schemas import canonical, conform
from dstream.graph.stateful import Stateful
from dstream.operators.join.asof import AsofJoin
from dstream.operators.join.interval import IntervalJoin
from dstream.operators.join.nodes import LookupJoin, StaticJoin, TableJoinNode
from dstream.operators.join.spec import RIGHT, JoinSpec, On, parse_on
from dstream.operators.join.stream_base import format_bounds

Within: TypeAlias = Duration | tuple[Duration, Duration]


class Joins(TableBase):
    """`on` is a name, a list of names, or a mapping of left names to right names. A null key matches nothing.

    A key with one name on both sides is one column. Any other right column whose name is taken gets `suffix`.
    """

    def join(
        self, other: Any, on: On, how: str = "inner", within: Within | None = None, *, suffix: str = "_right"
    ) -> Self:
        """Match rows with those of a pandas or Arrow table, an `ssc.table(...)`, or another stream.

        `how` is `inner`, `left`, `semi` or `anti`; with a stream, also `right` or `full`. Streams match `within` a
        duration of each other in event time, or within `(low, high)`, the bounds of the right time minus the left.

        >>> prices = pd.DataFrame({"item": ["tea"], "price": [3]})
        >>> rows(stream(item=["tea", "jam"]).join(prices, on="item", how="left"))
        [{'item': 'tea', 'price': 3}, {'item': 'jam', 'price': None}]
        """
        self._require_appending("join")
        if isinstance(other, TableBase):
            return self._join_stream(other, on, how, within, suffix)
        if within is not None:
            raise JobError("within is for a join of two streams, and a table has no event time.", "Leave it out.")
        node: TableJoinNode
        if isinstance(other, LookupTable):
            if other._job is not self._job:
                raise JobError("join was given a table of another context.")
            node = LookupJoin(self._node, _table_spec(self.schema, other.schema, on, how, suffix), other._node)
        else:
            table = _typed(to_arrow(other, "join's other side"), self.schema, on)
            node = StaticJoin(self._node, _table_spec(self.schema, table.schema, on, how, suffix), table)
        return self._joined(node)

    def asofJoin(self, other: Self, on: On, within: Duration, *, suffix: str = "_right") -> Self:
        """Give each row the latest row of `other` that is at most `within` before it in event time, or nulls.

        A row waits until the watermark of `other` has passed it.

        >>> trades = stream(sym=["a"], t=pd.to_datetime(["2024-05-01 10:07"])).withWatermark("t", "1m")
        >>> times = pd.to_datetime(["2024-05-01 10:00", "2024-05-01 10:05", "2024-05-01 10:10"])
        >>> quotes = stream(sym=["a"] * 3, t=times, bid=[7, 8, 9]).withWatermark("t", "1m")
        >>> rows(trades.asofJoin(quotes, on="sym", within="1h").select("sym", "bid"))
        [{'sym': 'a', 'bid': 8}]
        """
        self._require_timed_pair(other, "asofJoin")
        within_us = to_us(within, "within", allow_zero=True)
        operator = AsofJoin(JoinSpec("asofJoin", self.schema, other.schema, on, "left", suffix), within_us)
        node = Stateful(f"{operator.spec.label} within {format_us(within_us)}", [self._node, other._node], operator)
        return self._derive(node, Shape(operator.schema, self._shape.time_column))

    def _joined(self, node: TableJoinNode) -> Self:
        schema = pa.schema([*node.spec.schema, *map(self._shape.schema.field, hidden(self._shape.schema))])
        return self._derive(node, dataclasses.replace(self._shape, schema=schema))

    def _join_stream(self, other: TableBase, on: On, how: str, within: Within | None, suffix: str) -> Self:
        self._require_timed_pair(other, "a join of two streams")
        spec, bounds = JoinSpec("join", self.schema, other.schema, on, how, suffix), _parse_within(within)
        operator = IntervalJoin(spec, *bounds)
        node = Stateful(f"{spec.label} within {format_bounds(*bounds)}", [self._node, other._node], operator)
        shown = spec.renamed | {theirs: ours for ours, theirs in spec.merged.items()}
        times = {"right": shown.get(other._shape.time_column or ""), "full": None}
        return self._derive(node, Shape(operator.schema, times.get(spec.how, self._shape.time_column)))

    def _require_timed_pair(self, other: TableBase, step: str) -> None:
        self._require_sibling(other, step)
        for side, stream in (("left", self), ("right", other)):
            stream._require_appending(step)
            stream._require_time(f"the {side} side of {step}")


def _table_spec(stream: pa.Schema, table: pa.Schema, on: On, how: str, suffix: str) -> JoinSpec:
    spec = JoinSpec("join", stream, table, on, how, suffix)
    if spec.keeps_unmatched(RIGHT):
        raise JobError(
            f"a {spec.how} join can never say that a table's row has no partner, as the stream may yet bring one.",
            'Use how="inner" or how="left".',
        )
    return spec


def _typed(table: pa.Table, stream: pa.Schema, on: On) -> pa.Table:
    """A copy in SQL's types. A key with no value takes the stream's, since pandas gives it an arbitrary one."""
    types = {field.name: field.type for field in canonical(table.schema)}
    for ours, theirs in parse_on("join", stream, table.schema, on):
        if table[theirs].null_count == table.num_rows:
            types[theirs] = stream.field(ours).type
    # Arrow shares a frame's memory, so a later change to the frame would show on threads, but not on a cluster.
    return conform(table, pa.schema(types)).take(np.arange(table.num_rows))


def _parse_within(within: Within | None) -> tuple[int, int]:
    example = 'For example: within="10m" either way, or within=("0s", "1h") for a right row up to an hour later.'
    if within is None:
        raise JobError("a join of two streams needs within=, or it would keep every row for ever.", example)
    if not isinstance(within, tuple | list):
        reach = to_us(within, "within", allow_zero=True)
        return -reach, reach
    bounds = [_signed_us(bound) for bound in within]
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise JobError(f"within={within!r} is not a lower bound and then an upper one.", example)
    return bounds[0], bounds[1]


def _signed_us(bound: Any) -> int:
    sign = 1
    if isinstance(bound, str) and bound.lstrip().startswith("-"):
        sign, bound = -1, bound.lstrip()[1:]
    elif isinstance(bound, timedelta | numbers.Real) and bound != abs(bound):
        sign, bound = -1, -bound
    return sign * to_us(bound, "a bound of within", allow_zero=True)
