"""What users' functions return, as rows of a stream: fitted to the pinned schema, and given an event time again."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dstream.core.columns import LATEST, TIME
from dstream.core.errors import JobError
from dstream.core.frames import to_arrow
from dstream.core.task import Task
from dstream.expr.schemas import conform
from dstream.graph.event_time import to_microseconds
from dstream.graph.rejects import reject_rows

_MOST_FRAMES = 1000


class BadResult(ValueError):
    """A function returned what its step cannot take. It counts as an error in that function."""


def as_table(result: Any) -> pa.Table:
    """A function's result, with the types that it has."""
    try:
        return to_arrow(result, "its result")
    except JobError as error:
        raise BadResult(str(error)) from None


@dataclass(frozen=True)
class Results:
    """The visible `columns` of a function's output. `time_column` is the one that gives its event time, if any.

    If that is a window's end, the event time lies `before_us` earlier.
    """

    columns: pa.Schema
    time_column: str | None
    before_us: int = 0

    @classmethod
    def of(cls, columns: pa.Schema, input_time_column: str | None, before_us: int = 0) -> "Results":
        """Event time carries on through a column of the same name, if that still holds times."""
        for field in columns if input_time_column else ():
            is_time = pa.types.is_timestamp(field.type) or pa.types.is_date32(field.type)
            if is_time and field.name.lower() == str(input_time_column).lower():
                return cls(columns, field.name, before_us)
        return cls(columns, None)

    @property
    def schema(self) -> pa.Schema:
        """The stream's columns, hidden ones included."""
        return self.columns.append(pa.field(TIME, pa.int64())) if self.time_column else self.columns

    def fit(self, table: pa.Table) -> pa.Table:
        """Give one result exactly the `columns`."""
        try:
            return conform(table, self.columns)
        except JobError as error:
            raise BadResult(f"its result does not fit the schema: {error}") from None

    def gather(self, task: Task, step: str, fitted: list[pa.Table]) -> pa.Table:
        """One partition of the stream. As at a watermark, a row with no time is rejected."""
        rows = pa.concat_tables(fitted).combine_chunks() if fitted else self.columns.empty_table()
        if self.time_column is None:
            return rows
        rows = rows.append_column(TIME, pc.subtract(to_microseconds(rows[self.time_column]), self.before_us))
        timed = pc.fill_null(pc.less(pc.abs(rows[TIME]), LATEST // 2), False)
        if pc.all(timed, min_count=0).as_py():
            return rows
        reject_rows(task, "no time", step, f"{self.time_column} holds no time", rows.filter(pc.invert(timed)))
        return rows.filter(timed)


class Collector:
    """Many small results, in order. Converting a pandas frame costs far more than its rows do, so those whose
    columns agree are converted together. Joining any others could change their values."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self._fitted: list[pa.Table] = []
        self._frames: list[Any] = []
        self._kind: object = None

    def add(self, result: Any) -> None:
        """Take a table, or `None`."""
        import pandas as pd

        if result is None:
            return
        kind = None
        if isinstance(result, pd.DataFrame):
            dtypes = result.dtypes.tolist()
            if not (any(result.index.names) or any(map(pd.api.types.is_object_dtype, dtypes))):
                kind = result.columns.tolist(), dtypes
        if kind != self._kind or len(self._frames) >= _MOST_FRAMES:
            self.finish()
        self._kind = kind
        if kind is None:
            self._fitted.append(self._results.fit(as_table(result)))
        else:
            self._frames.append(result.copy(deep=False))  # The function may change its frame later.

    def finish(self) -> list[pa.Table]:
        """All results so far, fitted."""
        import pandas as pd

        if self._frames:
            frames, self._frames = self._frames, []
            self._fitted.append(self._results.fit(as_table(pd.concat(frames, ignore_index=True))))
        return self._fitted
