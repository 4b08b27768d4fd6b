"""scikit-learn's conventions: what an estimator or pipeline shows of itself, and the columns that go in and out."""

import functools
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.core import codes
from dstream.expr.schemas import find_column
from dstream.operators.row_errors import WrongSchema

Names = str | Sequence[str]

ONE_COLUMN = 'A vectorizer needs one column, named without a list: features="text"'

_FLOATS = frozenset({np.dtype(np.float32), np.dtype(np.float64)})


def steps_of(estimator: Any) -> list[Any]:
    """The estimators of a pipeline, in order; or just the one."""
    if not hasattr(estimator, "__sklearn_tags__"):  # Any object may score, with no scikit-learn installed.
        return [estimator]
    from sklearn.pipeline import Pipeline

    if not isinstance(estimator, Pipeline):
        return [estimator]
    return [own for _, step in estimator.steps if step not in (None, "passthrough") for own in steps_of(step)]


def parameters_of(estimator: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each parameter's name, value and default, those of the estimators within it included."""
    values = estimator.get_params()
    for name, value in values.items():
        within, _, own = name.rpartition("__")
        yield name, value, _defaults(values.get(within, estimator).__class__).get(own, inspect.Parameter.empty)


def with_new_parameters(estimator: Any) -> Any:
    """An estimator that an earlier scikit-learn saved lacks the parameters added since, and is given their defaults."""
    if isinstance(estimator, list | tuple):
        for part in estimator:
            with_new_parameters(part)
    elif hasattr(estimator, "get_params") and not isinstance(estimator, type):
        for name, default in _defaults(estimator.__class__).items():
            if default is not inspect.Parameter.empty and not hasattr(estimator, name):
                setattr(estimator, name, default)
        within = (*_defaults(estimator.__class__), "estimator_", "estimators_")
        with_new_parameters([getattr(estimator, name, None) for name in within])
    return estimator


@functools.cache
def _defaults(kind: type) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in inspect.signature(kind).parameters.items()}


def learns(estimator: Any) -> bool:
    """Whether batches change it."""
    from sklearn.frozen import FrozenEstimator

    return hasattr(estimator, "partial_fit") and not isinstance(estimator, FrozenEstimator)


def is_fitted(estimator: Any) -> bool:
    """Whether it can be used as it is. A user's own step that does not learn need show no sign of being fitted."""
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    try:
        for step in steps_of(estimator):
            if learns(step) or is_stock(step):
                check_is_fitted(step)
    except NotFittedError:
        return False
    return True


def is_stock(step: Any) -> bool:
    """Whether it is scikit-learn's own, and so keeps to its conventions."""
    return type(step).__module__.startswith("sklearn.")


def takes_one_column(model: Any) -> bool:
    """Whether it begins with the like of a vectorizer, which would take a frame's column names for its documents."""
    first: Any = next(iter(steps_of(model)), None)
    if not is_stock(first):
        return False
    members = [pair[1] for name in ("transformer_list", "estimators") for pair in vars(first).get(name, ())]
    wrapped = [*members, vars(first).get("best_estimator_", vars(first).get("estimator"))]
    return not first.__sklearn_tags__().input_tags.two_d_array or any(map(takes_one_column, wrapped))


@dataclass(frozen=True)
class Columns:
    """Several columns are a frame. One that is named `alone` is a series, or a matrix if it holds arrays."""

    names: tuple[str, ...]
    alone: bool

    @classmethod
    def of(cls, given: Names, what: str) -> "Columns":
        """From a name, or from a list of names."""
        names = (given,) if isinstance(given, str) or not hasattr(given, "__iter__") else tuple(given)
        distinct = {name.lower() for name in names if isinstance(name, str)}
        if not names or len(distinct) < len(names):
            raise codes.INVALID_ARGUMENT(f"{what} must be a column's name or a list of different ones, not {given!r}.")
        return cls(tuple(map(str, names)), isinstance(given, str))

    def within(self, schema: pa.Schema, step: str) -> list[str]:
        """The names as a stream spells them."""
        return [find_column(schema, name, step) for name in self.names]

    def require_fit(self, schema: pa.Schema, model: Any, step: str) -> None:
        """Refuse features on which a model would fail at every row."""
        kinds = [schema.field(name).type for name in self.within(schema, step)]
        is_array = self.alone and pa.types.is_fixed_size_list(kinds[0])
        given = kinds[0].list_size if is_array else len(kinds)
        if takes_one_column(model) and len(kinds) > 1:
            raise codes.INVALID_MODEL(f"{step} takes one column, not {self}.", "Join them, or use a ColumnTransformer.")
        if (known := _fitted_on(model)) and not is_array:
            for name in (name for name in self.names if name.lower() not in known):
                raise codes.INVALID_MODEL(
                    f"{step} is given {name}, but was fitted on {', '.join(known.values())}.",
                    "Give the stream's columns those names.",
                )
        elif (wanted := getattr(model, "n_features_in_", given)) != given:
            raise codes.INVALID_MODEL(
                f"{step} was fitted on {wanted} features, and {self} has {given}.",
                f'List them all; or cast a vector to its size, as in v::double[{wanted}], and pass features="v" alone.',
            )

    def values(self, rows: pa.Table) -> Any:
        """These columns of `rows`, with NumPy's types, which are what estimators are fitted with. Null is NaN."""
        spelled = {name.lower(): name for name in rows.column_names}
        columns = [_without_decimals(rows[spelled[name.lower()]]) for name in self.names]
        if self.alone and pa.types.is_fixed_size_list(columns[0].type):
            return matrix_of(columns[0])
        frame = pa.table(columns, self.names).to_pandas(use_threads=False)
        for name, column in zip(self.names, columns, strict=True):
            if column.null_count and frame[name].dtype == object:  # No imputer takes None for a gap.
                frame[name] = frame[name].where(frame[name].notna(), np.nan)
        return frame[self.names[0]] if self.alone else frame

    def features(self, rows: pa.Table, model: Any) -> Any:
        """The `values`, in the form that `model` takes. Only text is of use to an estimator as a series."""
        if takes_one_column(model):
            return Columns(self.names, alone=True).values(rows)
        values, knows_count = self.values(rows), hasattr(model, "n_features_in_")
        if values.ndim == 1 and (knows_count or values.dtype.kind in "biuf"):
            values = values.to_frame()
        if (known := _fitted_on(model)) and not isinstance(values, np.ndarray):
            values = values.rename(columns=lambda name: known.get(name.lower(), name))
            values = values[[name for name in known.values() if name in values]]
        elif knows_count:
            values = np.asarray(values)
        return in_precision_of(getattr(steps_of(model)[-1], "cluster_centers_", None), values)

    def __str__(self) -> str:
        return self.names[0] if self.alone else f"({', '.join(self.names)})"


def in_precision_of(learned: Any, values: Any) -> Any:
    """Some estimators take floats only of the size that they were first given."""
    kinds = values.dtypes if hasattr(values, "columns") else [getattr(values, "dtype", None)]
    if getattr(learned, "dtype", None) in _FLOATS and all(kind in _FLOATS for kind in kinds):
        return values if all(kind == learned.dtype for kind in kinds) else values.astype(learned.dtype)
    return values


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
        remedy = 'If it has several numbers for each, pass outputType="double[]"'
        raise WrongSchema(
            f"the model answers {count} rows with an array of shape {values.shape}. "
            + (remedy if values.ndim > 1 and not pa.types.is_nested(kind) else ONE_COLUMN)
        )
    return pa.array(values.ravel()).cast(kind)


def _fitted_on(model: Any) -> dict[str, str]:
    """The names of a model's columns, in order, by their lower case."""
    first = next(iter(steps_of(model)), None)
    if is_stock(first) and not hasattr(model, "feature_names_in_"):
        model = next(iter(getattr(first, "estimators_", ())), None)  # A multi-output wrapper forgets them as it learns.
    return {name.lower(): name for name in map(str, getattr(model, "feature_names_in_", ()))}


def _without_decimals(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """By way of text, since Arrow's own cast may miss the nearest float, and 0.35 must be the 0.35 of a model."""
    return column.cast(pa.string()).cast(pa.float64()) if pa.types.is_decimal(column.type) else column
