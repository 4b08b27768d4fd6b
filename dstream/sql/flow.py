"""The steps that a query is made of, as this package needs them. The floor above makes them from `TableStream`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import pyarrow as pa

from dstream.operators.timing import Timing
from dstream.operators.windows import TumblingWindow, Window


@dataclass(frozen=True)
class Lookup:
    """What `ssc.table` returns. Only a join can read it."""

    table: Any
    schema: pa.Schema


@dataclass(frozen=True)
class Match:
    """How two sides are joined. `names` has the output's name for each right column that is shown or tested.

    Between streams, `bounds` are those of the right event time minus the left, in microseconds; without them, rows
    match at any time. With `lag_us`, a left row matches only the latest right row that is at least so much older.
    """

    how: str
    on: Sequence[tuple[str, str]]
    names: Mapping[str, str]
    condition: str | None = None
    bounds: tuple[int, int] | None = None
    lag_us: int | None = None


class Flow(Protocol):
    """A stream. Expressions are SQL over its columns, and each that makes a column says its name with `AS`."""

    @property
    def schema(self) -> pa.Schema:
        """The visible columns."""

    @property
    def updates(self) -> bool:
        """Whether it takes rows back."""

    @property
    def timings(self) -> Mapping[str, Timing]:
        """The columns that are known to follow event time."""

    def where(self, condition: str) -> Self:
        """The rows that meet the condition."""

    def select(self, items: Sequence[str]) -> Self:
        """Other columns."""

    def by_clock(self, column: str) -> Self:
        """Add the batch's time as a column, and make that the event time."""

    def union(self, other: Self) -> Self:
        """The rows of two streams with one schema, which both append or both update. Event time needs it in both."""

    def aggregate(self, keys: Sequence[str], window: Window | None, calls: Sequence[str]) -> Self:
        """The window's bounds, the keys and the calls. With a window it appends, and otherwise it updates."""

    def distinct(self, columns: Sequence[str]) -> Self:
        """The first row for each value of `columns`."""

    def top(self, n: int, orders: Sequence[str], per: Sequence[str], rank: str) -> Self:
        """The first `n` rows in each group, with their places in the column `rank`. It updates."""

    def over(self, window: TumblingWindow, keys: Sequence[str], calls: Sequence[str]) -> Self:
        """Add calls with `OVER`, each partitioned by the window and by `keys` at least."""

    def join(self, other: "Self | pa.Table | Lookup", match: Match) -> Self:
        """Its own columns, and then those in `match.names` unless the join only filters."""

    def named(self, name: str) -> None:
        """Name the query's latest step that keeps state, if this stream follows one."""
