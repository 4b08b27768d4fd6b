"""Tables as users hand them in and get them back. pandas is imported on first use, since it is slow to load."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from dstream.core import codes

if TYPE_CHECKING:
    import pandas as pd


def to_arrow(frame: Any, what: str) -> pa.Table:
    """Accept a pandas or Dask frame, an Arrow table, or whatever speaks Arrow. A named index becomes columns."""
    if hasattr(type(frame), "__dask_graph__") and hasattr(frame, "columns"):
        frame = frame.compute()
    if isinstance(frame, pa.Table):
        return frame
    if type(frame).__module__.partition(".")[0] == "pandas" and hasattr(frame, "columns"):
        named = [name for name in frame.index.names if name is not None and name not in frame.columns]
        try:
            table = pa.Table.from_pandas(frame.reset_index(named) if named else frame, preserve_index=False)
        except (pa.ArrowException, ValueError, OverflowError) as error:
            raise codes.TYPE_MISMATCH(f"{what} cannot be made a table: {error}") from error
        return table.replace_schema_metadata()
    if hasattr(frame, "__arrow_c_stream__"):
        return pa.table(frame)
    raise codes.INVALID_ARGUMENT(f"{what} must be a pandas or Arrow table, not {type(frame).__name__}.")


def to_pandas(table: pa.Table) -> "pd.DataFrame":
    """Convert without loss. Integers and booleans get nullable types, so that a dtype never depends on the rows."""
    import pandas as pd

    def dtype(kind: pa.DataType) -> Any:
        if pa.types.is_integer(kind):
            return pd.api.types.pandas_dtype(str(kind).replace("uint", "UInt").replace("int", "Int"))
        if pa.types.is_boolean(kind):
            return pd.BooleanDtype()
        return pd.ArrowDtype(kind) if pa.types.is_nested(kind) else None

    for at, field in enumerate(table.schema):
        if pa.types.is_interval(field.type):
            table = table.set_column(at, field.name, _as_durations(table[at].combine_chunks()))
    return table.to_pandas(types_mapper=dtype, use_threads=False)


def _as_durations(intervals: pa.Array) -> pa.Array:
    """Intervals as what pandas can compute with. A month has no one length, so a column with months stays as it is."""
    if not len(intervals):
        return pa.array([], pa.duration("us"))
    layout = np.dtype([("months", "i4"), ("days", "i4"), ("nanos", "i8")])
    parts = np.frombuffer(intervals.buffers()[1], layout, intervals.offset + len(intervals))[intervals.offset :]
    nulls = intervals.is_null().to_numpy(zero_copy_only=False)
    if ((parts["months"] != 0) | (np.abs(parts["days"]) > 10**8))[~nulls].any():
        return intervals
    micros = parts["days"].astype(np.int64) * 86_400_000_000 + parts["nanos"] // 1000
    return pa.array(micros, pa.duration("us"), mask=nulls)
