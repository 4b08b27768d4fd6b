"""The methods of `TableStream` that sum rows up: `groupBy` with `agg`, and `top`."""

from collections.abc import Sequence
from typing import Any, Generic, Self, TypeVar

import pyarrow as pa

from dstream.api.tables import keyed
from dstream.api.tables.base import Shape
from dstream.api.tables.rows import RowSteps, listed
from dstream.core.durations import Duration
from dstream.core.errors import JobError
from dstream.core.ordering import inputs_first
from dstream.core.settings import whole
from dstream.expr.calls import parse_orders, with_results
from dstream.expr.database import quote
from dstream.expr.schemas import SchemaLike, check_names
from dstream.expr.syntax import Expression, parse
from dstream.graph.event_time import EventTime
from dstream.graph.graph import digest
from dstream.graph.stateful import Stateful
from dstream.operators import windows
from dstream.operators.aggregate.base import Aggregate
from dstream.operators.aggregate.counted import Counted
from dstream.operators.aggregate.panes import Sliding, Tumbling
from dstream.operators.aggregate.plan import AggregateSpec
from dstream.operators.aggregate.results import WINDOW_END, WINDOW_START
from dstream.operators.aggregate.running import Running
from dstream.operators.aggregate.sessions import Sessions
from dstream.operators.aggregate.trailing import Trailing
from dstream.operators.grouping import Key, bind_keys, bind_orders
from dstream.operators.timing import result_timings
from dstream.operators.top_n import TopN

S = TypeVar("S", bound=RowSteps)


class GroupedStream(Generic[S]):
    """A stream's rows by key, and perhaps by window, as `groupBy` returns them."""

    def __init__(self, stream: S, keys: Sequence[Key], window: windows.Window | None, label: str) -> None:
        self._stream, self._keys, self._window, self._label = stream, keys, window, label

    def __repr__(self) -> str:
        return f"<{self._label}: call agg() or process()>"

    def agg(self, *sql: str | Sequence[str], emit: str | None = None) -> S:
        """A row for each group: its window's bounds, its keys, then these SQL aggregates.

        A window's row is appended once, when it closes. With `emit="updates"`, with `trailing`, or with no window,
        the stream updates instead: each group has a current row from its first input on.

        >>> sales = stream(shop=["a", "a", "b"], price=[2, 4, 9])
        >>> rows(sales.groupBy("shop").agg("count(*) AS n", "max(price) - min(price) AS spread"))
        [{'shop': 'a', 'n': 2, 'spread': 2}, {'shop': 'b', 'n': 1, 'spread': 0}]
        """
        stream, window = self._stream, self._window
        stream._require_appending("agg")
        if not (texts := listed(*sql)):
            raise JobError("agg needs at least one aggregate.", 'For example: agg("count(*) AS n").')
        items = [item for text in texts for item in parse(text, "agg")]
        label, updates = f"{self._label}.agg({', '.join(texts)})", self._updates(emit)
        # Where groups overlap or merge, a value that is new to one may be known to another.
        tallies = updates and not isinstance(window, windows.SlidingWindow | windows.SessionWindow)
        plan = AggregateSpec(stream._shape.schema, self._keys, items, label, tallies=tallies)
        if plan.varies and updates:
            raise JobError(
                f"{label} has a result that would change while its group does not, and this stream updates.",
                "Work that out after changes().",
            )
        operator = self._operator(plan, updates)
        fingerprint = ", ".join(sorted(f"{output.sql} AS {output.name}" for output in plan.outputs))
        node = Stateful(label, [stream._node], operator, fingerprint=fingerprint)
        named = [WINDOW_END] if isinstance(operator, Sessions) else [WINDOW_START, WINDOW_END]
        # A session's end moves while it is open, and with it the event time of its row.
        fixed = operator.closes and not (updates and isinstance(operator, Sessions))
        key = tuple(operator.identity) if updates else ()
        timings = {} if updates else result_timings(window)
        return stream._derive(node, Shape(operator.schema, None, frozenset(named if fixed else ()), key, timings))

    def process(self, processor: Any, schema: SchemaLike, ttl: Duration | None = None) -> S:
        """Call `processor.process(key, frame, state)` with each key's new rows, and append the frames that it returns.

        It may also have `onTimer(key, time, state)`. A key's state is forgotten after `ttl` without rows.

        >>> class Seen:
        ...     def process(self, key, frame, state):
        ...         state.value = (state.value or 0) + len(frame)
        ...         return pd.DataFrame({"seen": [state.value]})
        >>> rows(stream(card=["a", "a"]).groupBy("card").process(Seen(), "seen bigint"))
        [{'seen': 2}]
        """
        if self._window is not None:
            raise JobError("process takes no window.", "Group by the keys alone, and set timers in the processor.")
        stream, names = self._stream, [key.field.name for key in self._keys]
        if computed := {key.field.name.lower(): key for key in self._keys if key.expression.column != key.field.name}:
            others = [quote(name) for name in stream.columns if name.lower() not in computed]
            stream = stream.select(
                *others, *(f"{k.expression.text} AS {quote(k.field.name)}" for k in computed.values())
            )
        return keyed.process(stream, names, processor, schema, ttl)

    def _updates(self, emit: str | None) -> bool:
        if emit not in (None, "final", "updates"):
            raise JobError(f'emit is "final" or "updates", not {emit!r}.')
        never_closes = self._window is None or isinstance(self._window, windows.TrailingWindow)
        if never_closes and emit == "final":
            raise JobError(
                'emit="final" needs a window that closes.', "Group by tumbling(), sliding(), session() or counted()."
            )
        return never_closes or emit == "updates"

    def _operator(self, plan: AggregateSpec, updates: bool) -> Aggregate:
        match self._window:
            case windows.TumblingWindow(text, grid):
                return Tumbling(plan, text, self._time_type(), grid, updates=updates)
            case windows.SlidingWindow(text, size_us, every_us):
                return Sliding(plan, text, self._time_type(), size_us, every_us, updates=updates)
            case windows.SessionWindow(text, gap_us):
                return Sessions(plan, text, self._time_type(), gap_us, updates=updates)
            case windows.CountedWindow(text, rows):
                return Counted(plan, text, rows, updates=updates)
            case windows.TrailingWindow(text, size_us, every_us):
                return Trailing(plan, text, size_us, every_us)
        return Running(plan)

    def _time_type(self) -> pa.DataType:
        """Windows have a zone if event time came from a column with one."""
        nodes = inputs_first([self._stream._node], lambda node: () if isinstance(node, EventTime) else node.parents)
        return pa.timestamp("us", "UTC" if any(isinstance(n, EventTime) and n.zoned for n in nodes) else None)


class Aggregates(RowSteps):
    """Each gives what one SQL query would give over all the rows so far."""

    def groupBy(self, *keys: str | Sequence[str], window: windows.Window | None = None) -> GroupedStream[Self]:
        """Group by columns or SQL expressions, and by a window if one is given. With neither, all rows are one group.

        >>> rows(stream(name=["Tea", "tea"]).groupBy("lower(name) AS item").agg("count(*) AS n"))
        [{'item': 'tea', 'n': 2}]
        """
        self._require_appending("groupBy")
        if any(isinstance(key, windows.Window) for key in keys) or not isinstance(window, windows.Window | None):
            raise JobError(
                "groupBy takes its window by name, and from tumbling(), sliding(), session(), counted() or trailing().",
                'For example: groupBy("shop", window=tumbling("1h")).',
            )
        if window is not None and not isinstance(window, windows.CountedWindow):
            self._require_time(window.text)
        items = self._items(keys, "groupBy")
        label = f"groupBy({', '.join([*listed(*keys), *([window.text] if window else [])])})"
        return GroupedStream(self, bind_keys(self._shape.schema, items, label), window, label)

    def top(
        self, n: int, by: str | Sequence[str], per: str | Sequence[str] | None = None, *, rank: str = "rank"
    ) -> Self:
        """The `n` rows with the greatest `by` so far, in each group of `per`: an updating stream with a `rank`.

        `by` may list several expressions, and each may end in `ASC` for the least first.

        >>> totals = stream(item=["tea", "jam", "tea", "ham"]).groupBy("item").agg("count(*) AS n")
        >>> rows(totals.top(2, by="n"))
        [{'item': 'tea', 'n': 2, 'rank': 1}, {'item': 'ham', 'n': 1, 'rank': 2}]
        """
        if (n := whole(n, "top's n")) > 10**9:
            raise JobError(f"top's n can be up to 1,000,000,000, not {n:,}.")
        if not isinstance(rank, str) or rank.lower() in map(str.lower, self.columns):
            raise JobError(f"top cannot add a column named {rank!r}.", 'Give it a new name, as in rank="place".')
        check_names([rank])
        texts = [quote(text) if text in self.columns else text for text in listed(by)]
        orders = [(with_results(item, self.columns), way) for text in texts for item, way in parse_orders(text, "top")]
        groups = self._items([per], "top")
        label = f"top({n}, by={', '.join(listed(by))}{''.join(f', per={text}' for text in listed(per))})"
        schema = self._shape.schema
        keys = bind_keys(schema, groups, label)
        order = bind_orders(schema, orders, keys, label)
        expires = any(key.expression.column in self._shape.window_columns for key in keys)
        operator = TopN(schema, n, order, keys, rank, label, expires=expires, form=self._form())
        identity = (*(key.expression.column if key.expression.column in self.columns else None for key in keys), rank)
        return self._derive(Stateful(label, [self._node], operator), Shape(operator.schema, key=identity))

    def _items(self, texts: Sequence[Any], step: str) -> list[Expression]:
        return [item for text in listed(*texts) for item in self._column_or_sql(text, step)]

    def _form(self) -> str | None:
        """A digest of the steps that make an updating stream's rows, unless its state can give them all again."""
        if not self._shape.updates:
            return None
        steps = inputs_first([self._node], lambda node: () if isinstance(node, Stateful) else node.parents)
        snapshots = any(isinstance(node, Stateful) and node.operator.snapshots_all for node in steps)
        return None if snapshots else digest(*(node.fingerprint for node in steps))
