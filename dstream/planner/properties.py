"""What is known of a stream's rows without running it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import pyarrow as pa

from dstream.operators.timing import Timing

NO_KEY = (None,)
"""The key of an updating stream whose rows may repeat."""


@dataclass(frozen=True)
class Properties:
    """`schema` has the columns that users see."""

    schema: pa.Schema
    key: tuple[str | None, ...] | None = None
    """An updating stream's unique key: the column that holds each part, or `None` for a part that is lost."""
    snapshots: bool = True
    """Whether an updating stream's state can give all of its rows again, which it cannot once windows have closed."""
    timed: bool = False
    """Whether rows have an event time, and the stream a watermark."""
    zoned: bool = False
    """Whether event time came from a column with a time zone, as the bounds of windows then have one."""
    time_column: str | None = None
    """The column that still holds event time."""
    window_columns: frozenset[str] = frozenset()
    """Rows that agree in one of these share their event time, and no more come once the watermark passes it."""
    timings: Mapping[str, Timing] = field(default_factory=dict)
    """How columns other than `time_column` follow event time."""
    lateness_us: int = 0
    """The allowed lateness, unless a step has already waited for it to pass."""

    @property
    def updates(self) -> bool:
        """The change mode: whether the stream retracts rows. Otherwise it is append-only."""
        return self.key is not None

    @property
    def unique_key(self) -> tuple[str, ...] | None:
        """The columns that tell an updating stream's rows apart, if it has them all. A total has none, and one row."""
        key = tuple(name for name in self.key or () if name is not None)
        return key if self.key is not None and len(set(key)) == len(self.key) else None

    @property
    def all_timings(self) -> Mapping[str, Timing]:
        """`timings`, with that of `time_column`."""
        if self.time_column is None or not self.timed:
            return self.timings
        is_fine = getattr(self.schema.field(self.time_column).type, "unit", None) == "ns"
        return {self.time_column: Timing(0, int(is_fine), nanoseconds=is_fine), **self.timings}
