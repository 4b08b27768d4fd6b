"""From the arguments of `TableStream`'s methods to the parameters of plan nodes."""

import numbers
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from dstream.core import codes
from dstream.core.durations import Duration, to_us
from dstream.expr.database import quote
from dstream.expr.schemas import canonical, conform, find_column
from dstream.expr.syntax import Expression, parse
from dstream.operators.join.spec import On, parse_on
from dstream.planner.nodes import Values

Within: TypeAlias = Duration | tuple[Duration, Duration]

_EXAMPLE = 'For example: within="10m" either way, or within=("0s", "1h") for a right row up to an hour later.'


def listed(*arguments: Any) -> list[Any]:
    """Arguments that may come one by one or in lists, as one list."""
    lists = (given if isinstance(given, list | tuple) else [given] for given in arguments if given is not None)
    return [item for given in lists for item in given]


def parse_items(schema: pa.Schema, texts: Sequence[str], step: str, *, with_over: bool = False) -> list[Expression]:
    """A column's exact name means that column, even one such as `order` or `unit price` that SQL would quote."""
    quoted = (quote(text) if text in schema.names else text for text in texts)
    return [item for text in quoted for item in parse(text, step, with_over=with_over)]


def find_columns(schema: pa.Schema, names: Sequence[str], step: str) -> list[str]:
    """Each of these once, as the schema spells it."""
    return list(dict.fromkeys(find_column(schema, name, step) for name in names))


def static_table(table: pa.Table, stream: pa.Schema | None = None, on: On = ()) -> Values:
    """A copy in SQL's types. A key with no value takes the stream's, since pandas gives it an arbitrary one."""
    types = {field.name: field.type for field in canonical(table.schema)}
    for ours, theirs in parse_on("join", stream, table.schema, on) if stream else ():
        if stream and table[theirs].null_count == table.num_rows:
            types[theirs] = stream.field(ours).type
    # Arrow shares a frame's memory, so a later change to the frame would show on threads, but not on a cluster.
    return Values(conform(table, pa.schema(types)).take(np.arange(table.num_rows)))


def parse_within(within: Within | None) -> tuple[int, int] | None:
    """The bounds of a stream-stream join in microseconds, or `None` for "forever"."""
    if within is None:
        remedy = f'{_EXAMPLE} To keep every row of both streams, pass within="forever".'
        raise codes.UNSUPPORTED_JOIN("a join of two streams needs within=, which bounds its state.", remedy)
    if isinstance(within, str) and within == "forever":
        return None
    if not isinstance(within, tuple | list):
        reach = to_us(within, "within", allow_zero=True)
        return -reach, reach
    bounds = [_signed_us(bound) for bound in within]
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise codes.INVALID_ARGUMENT(f"within={within!r} is not a lower bound and then an upper one.", _EXAMPLE)
    return bounds[0], bounds[1]


def _signed_us(bound: Any) -> int:
    sign = 1
    if isinstance(bound, str) and bound.lstrip().startswith("-"):
        sign, bound = -1, bound.lstrip()[1:]
    elif isinstance(bound, timedelta | numbers.Real) and bound != abs(bound):
        sign, bound = -1, -bound
    return sign * to_us(bound, "a bound of within", allow_zero=True)
