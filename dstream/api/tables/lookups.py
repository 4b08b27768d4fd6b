"""The method of `StreamingContext` that makes a table for streams to join with."""

from collections.abc import Callable
from typing import Any, Self

import pyarrow as pa

from dstream.api.context_base import ContextBase
from dstream.connectors.snapshots import SnapshotSource, saved_schema
from dstream.core import codes, launch
from dstream.core.durations import Duration, to_ms
from dstream.expr.schemas import SchemaLike, format_schema, parse_schema
from dstream.operators.join.nodes import LookupNode


class LookupTable:
    """What `ssc.table` returns. Any number of joins may use it, and in one batch all see the same rows."""

    def __init__(self, ssc: ContextBase, source: SnapshotSource) -> None:
        self._job, self._node = ssc._job, LookupNode(source.label, source, source.fingerprint)
        self.schema: pa.Schema = source.schema

    def named(self, name: str) -> Self:
        """Name the table, so that its saved snapshot stays its own however the job is edited.

        >>> prices = ssc.table(lambda: pd.DataFrame({"item": ["tea"]}), "1h").named("prices")
        >>> view = stream(item=["tea"]).join(prices, on="item").toMemory()
        >>> 'source "prices"' in ssc.explain()
        True
        """
        self._node.give_name(name)
        return self

    def __repr__(self) -> str:
        return f"<LookupTable: {format_schema(self.schema)}>"


class Lookups(ContextBase):
    """Tables that are loaded again from time to time."""

    def table(self, loader: Callable[[], Any], refresh: Duration, schema: SchemaLike | None = None) -> LookupTable:
        """A table to `join` with. `loader()` returns it as pandas or Arrow, and is called again every `refresh`.

        Each snapshot is saved in the checkpoint, so a batch that is retried or resumed sees the same rows.

        >>> prices = ssc.table(lambda: pd.DataFrame({"item": ["tea"], "price": [3]}), refresh="10m")
        >>> rows(stream(item=["tea"]).join(prices, on="item"))
        [{'item': 'tea', 'price': 3}]
        """
        if not callable(loader):
            raise codes.INVALID_ARGUMENT(
                f"table takes a function that loads the table, not {type(loader).__name__}.",
                "A table that never changes can be passed to join as it is.",
            )
        refresh_ms = to_ms(refresh, "refresh", allow_zero=True)
        if schema is None and launch.current.replaying and self._job.storage:  # The loader is not to be called.
            schema = saved_schema(loader, self._job.saved_steps().values(), self._job.storage)
        return LookupTable(self, SnapshotSource(loader, refresh_ms, None if schema is None else parse_schema(schema)))
