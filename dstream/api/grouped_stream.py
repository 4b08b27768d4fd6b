"""`GroupedStream`: what `groupBy` returns."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from dstream.api.table_arguments import find_columns, listed
from dstream.api.udf_registry import takes_sql
from dstream.core import codes
from dstream.core.durations import Duration, to_us
from dstream.execution.functions import step_name
from dstream.expr.database import quote
from dstream.expr.schemas import SchemaLike, parse_schema
from dstream.expr.syntax import parse
from dstream.expr.udfs import Udfs
from dstream.operators.grouping import Key
from dstream.operators.windows import Window
from dstream.planner import nodes

if TYPE_CHECKING:
    from dstream.api.table import TableStream


class GroupedStream:
    """A stream's rows by key, and perhaps by window."""

    def __init__(self, stream: "TableStream", keys: Sequence[Key], window: Window | None, label: str) -> None:
        self._stream, self._keys, self._window, self._label = stream, keys, window, label

    def __repr__(self) -> str:
        return f"<{self._label}: call agg() or process()>"

    @property
    def _udfs(self) -> Udfs:
        return self._stream._udfs

    @takes_sql
    def agg(self, *sql: str | Sequence[str], emit: str | None = None, ttl: Duration | None = None) -> "TableStream":
        """A row for each group: its window's bounds, its keys, then these aggregates.

        Args:
            *sql: SQL expressions of aggregates, such as `count(*) AS n`.
            emit: The output mode. With `"final"`, the default for a window that closes, a window's row is appended
                once. With `"updates"`, the only mode otherwise, each group has a current row from its first input on.
                Under `allowedLateness`, the default is to emit a window on time, and then to correct it.
            ttl: With no window, how long a key is kept without rows. Its row is then deleted. By default, for ever.

        >>> from dstream.testing import rows, stream
        >>> sales = stream(shop=["a", "a", "b"], price=[2, 4, 9])
        >>> rows(sales.groupBy("shop").agg("count(*) AS n", "max(price) - min(price) AS spread"))
        [{'shop': 'a', 'n': 2, 'spread': 2}, {'shop': 'b', 'n': 1, 'spread': 0}]
        """
        if not (texts := listed(*sql)):
            raise codes.INVALID_ARGUMENT("agg needs at least one aggregate.", 'For example: agg("count(*) AS n").')
        items, label = [item for text in texts for item in parse(text, "agg")], f"{self._label}.agg({', '.join(texts)})"
        stream, ttl_us = self._stream, None if ttl is None else to_us(ttl, "ttl")
        return stream._then(nodes.Aggregate(stream._plan, self._keys, self._window, items, emit, label, ttl_us))

    def process(self, processor: Any, schema: SchemaLike, ttl: Duration | None = None) -> "TableStream":
        """Keyed state and timers: call a processor with each key's new rows, and append the frames that it returns.

        Args:
            processor: An object with `process(key, frame, state)`, and perhaps `onTimer(key, time, state)`.
            schema: The columns of the frames that it returns.
            ttl: How long a key's state is kept without rows. By default, for ever.

        >>> from dstream.testing import rows, stream
        >>> class Seen:
        ...     def process(self, key, frame, state):
        ...         state.value = (state.value or 0) + len(frame)
        ...         return frame.tail(1).assign(seen=state.value)
        >>> rows(stream(card=["a", "a"]).groupBy("card").process(Seen(), "card varchar, seen bigint"))
        [{'card': 'a', 'seen': 2}]
        """
        if self._window is not None:
            remedy = "Group by the keys alone, and set timers in the processor."
            raise codes.INVALID_WINDOW("process takes no window.", remedy)
        if isinstance(processor, type):
            name = processor.__name__
            raise codes.INVALID_ARGUMENT(f"process needs an object, not the class {name}.", f"Pass {name}().")
        if not callable(getattr(processor, "process", None)):
            raise codes.INVALID_ARGUMENT(
                f"process needs an object with a method process(key, frame, state), not {type(processor).__name__}."
            )
        stream = self._stream
        if computed := {key.field.name.lower(): key for key in self._keys if key.expression.column != key.field.name}:
            others = [quote(name) for name in stream.columns if name.lower() not in computed]
            stream = stream.select(others, [f"{k.expression.text} AS {quote(k.field.name)}" for k in computed.values()])
        keys = find_columns(stream.schema, [key.field.name for key in self._keys], "process")
        label, ttl_us = step_name("process", processor.process), None if ttl is None else to_us(ttl, "ttl")
        return stream._then(nodes.Process(stream._plan, keys, processor, parse_schema(schema), ttl_us, label))
