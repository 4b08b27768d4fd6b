"""A table's columns as scikit-learn takes them, and its answers as a column."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.core.errors import JobError
from dstream.kernel.schemas import find_column

Names = str | Sequence[str]


@dataclass(frozen=True)
class Columns:
    """Several columns are a frame. One that is named `alone` is a series, or a matrix if it holds arrays."""

    names: tuple[str, ...]
    alone: bool

    @classmethod
    def of(cls, given: Names, what: str) -> "Columns":
        """From a name, or from a list of names."""
        names = (given,) if isinstance(given, str) or not hasattr(given, "__iter__") else tuple(given)
        if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
            raise JobError(f"{what} must be a column's name or a list of different ones, not {given!r}.")
        return cls(tuple(map(str, names)), isinstance(given, str))

    def within(self, schema: pa.Schema, step: str) -> list[str]:
        """The names as a stream spells them."""
        return [find_column(schema, name, step) for name in self.names]

    def values(self, rows: pa.Table) -> Any:
        """These columns of `rows`, with NumPy's types, which are what estimators are fitted with. Null is NaN."""
        spelled = {name.lower(): name for name in rows.column_names}
        columns = [rows[spelled[name.lower()]] for name in self.names]
        columns = [column.cast(pa.float64()) if pa.types.is_decimal(column.type) else column for column in columns]
        if self.alone and pa.types.is_fixed_size_list(columns[0].type):
            return matrix_of(columns[0])
        frame = pa.table(columns, self.names).to_pandas(use_threads=False)
        return frame[self.names[0]] if self.alone else frame

    def features(self, rows: pa.Table, model: Any) -> Any:
        """The `values`, in the form that `model` takes. Only text is of use to an estimator as a series."""
        values = self.values(rows)
        if values.ndim == 1 and values.dtype.kind in "biuf":
            values = values.to_frame()
        had_no_names = hasattr(model, "n_features_in_") and not hasattr(model, "feature_names_in_")
        return np.asarray(values) if had_no_names else values

    def __str__(self) -> str:
        return self.names[0] if self.alone else f"({', '.join(self.names)})"


def matrix_of(arrays: pa.ChunkedArray) -> Any:
    """A row for each array of a fixed size. What is null, a whole array or one entry, is NaN."""
    size, whole = arrays.type.list_size, arrays.combine_chunks()
    entries = whole.values.slice(whole.offset * size, len(whole) * size).cast(pa.float64(), safe=False)
    matrix = entries.to_numpy(zero_copy_only=False).reshape(-1, size)
    return np.where(whole.is_null().to_numpy(zero_copy_only=False)[:, None], np.nan, matrix)


def as_column(answers: Any, count: int, kind: pa.DataType) -> pa.Array:
    """What an estimator's method has returned for `count` rows."""
    values = answers.toarray() if hasattr(answers, "toarray") else np.asarray(answers)
    if pa.types.is_nested(kind) and values.ndim in (1, 2) and len(values) == count:
        entries = pa.array(values.ravel())
        return pa.FixedSizeListArray.from_arrays(entries, len(entries) // count).cast(kind)
    if values.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"the model answers {count} rows with an array of shape {values.shape}. "
            'If it has several numbers for each, pass outputType="double[]"'
        )
    return pa.array(values.ravel()).cast(kind)
