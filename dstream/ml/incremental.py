"""Training a scikit-learn estimator, or a pipeline of them, with one call of `partial_fit` for each batch.

The state is one row, with the estimator pickled. Each batch unpickles a copy of its own in one task, and gives it the
rows in an order that follows from their values alone, so that neither partitions nor reruns show in the model.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.core import pickles
from dstream.core.errors import blame
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.graph.rejects import reject_rows
from dstream.graph.row_fingerprints import fingerprints_of
from dstream.ml.columns import ONE_COLUMN, Columns, in_precision_of, matrix_of
from dstream.ml.learning import ROW, RUNAWAY, Diverged, Learner, Over
from dstream.ml.pipelines import is_fitted, learns, steps_of, with_new_parameters
from dstream.ml.validation import LARGEST, refuse, within_range
from dstream.state.layout import Layout

_WAITING = "_ds_waiting"
_CHECKED_ROWS = 1000
_LEARNED = ("coef_", "intercept_", "coefs_", "intercepts_", "cluster_centers_", "components_")


@dataclass(frozen=True)
class PartialFit(Learner):
    """Some estimators cannot begin with fewer than `least` rows. Until there are so many, they wait in the state."""

    label: str
    features: Columns
    target: Columns | None
    classes: list[Any] | None
    tuning: dict[str, Any]
    least: int

    default_name = "estimator"
    layout = Layout(
        pa.schema({ROW: pa.int64(), "rows": pa.int64(), "pickle": pa.large_binary(), _WAITING: pa.large_binary()}),
        (),
        (ROW,),
    )
    view = {"sql": "SELECT rows, pickle FROM state", "pickled": {"model": "pickle"}}  # noqa: RUF012
    divides = False

    def learn(self, state: pa.Table, over: Over) -> pa.Table:
        if not (parts := [part for part in over(materialize) if part.num_rows]):
            return state
        seen, waiting = state["rows"][0].as_py(), state[_WAITING][0].as_py()
        rows = pa.concat_tables([*parts, *([pickles.loads(waiting)] if waiting else [])], promote_options="permissive")
        rows, estimator = _shuffled(rows, seen), self.model(state)
        if not seen and rows.num_rows < self.least and not is_fitted(estimator):
            return state_of(estimator, 0, rows)
        try:
            self._fit(estimator, rows)
            self._check_error(state, estimator, rows[:_CHECKED_ROWS])
            return state_of(estimator, seen + rows.num_rows)
        except Exception as error:
            blame(self.label, error)

    def model(self, state: pa.Table) -> Any:
        return with_new_parameters(pickles.loads_saved(state["pickle"][0].as_py())).set_params(**self.tuning)

    def classes_of(self, targets: list[str]) -> dict[str, list[Any]]:
        """The values that each may have. Several with one list of classes are flags, one for each class."""
        if self.classes and isinstance(self.classes[0], list):
            return dict(zip(targets, self.classes, strict=False))
        return {targets[0]: self.classes} if self.classes and len(targets) == 1 else {}

    def usable(self, names: list[str], rejecting: bool, task: Task, index: int, data: Any) -> pa.Table:
        """On the map side: the good rows, with the columns that a stream spells as `names`, under the model's names."""
        rows = materialize(data)
        wanted = [*self.features.names, *(self.target.names if self.target else ())]
        checks = [(f"{name} is {_flaw(rows[name].type)}", _is_usable(rows[name])) for name in names]
        for name, classes in self.classes_of(names[len(self.features.names) :]).items():
            known = pc.is_in(rows[name], pa.array(classes).cast(rows[name].type))
            checks.append((f"{name} is not one of the classes", known.to_numpy()))
        good = np.ones(rows.num_rows, bool)
        for why, passed in checks:
            if (failed := good & ~passed).any():
                bad = rows.filter(failed)
                if not rejecting:
                    refuse(self.label, bad.select(names)[:1].to_pylist()[0], why)
                reject_rows(task, "error", self.label, why, bad)
                good &= passed
        return rows.select(names).rename_columns(wanted).filter(good)

    def _fit(self, estimator: Any, rows: pa.Table) -> None:
        *transformers, last = steps_of(estimator)
        values = self.features.features(rows, estimator)
        target = [np.asarray(self.target.values(rows))] if self.target else []
        for transformer in transformers:
            if learns(transformer):
                transformer.partial_fit(values, *target)
            values = transformer.transform(values)
            if (count := values.shape[0] if hasattr(values, "shape") else len(values)) != rows.num_rows:
                raise ValueError(f"{type(transformer).__name__} turns {rows.num_rows} rows into {count}. {ONE_COLUMN}")
        values = in_precision_of(getattr(last, "coef_", None), values)
        try:
            last.partial_fit(values, *target, **({} if self.classes is None else {"classes": self.classes}))
        except ValueError as error:
            if not any(sign in str(error) for sign in ("overflow", "non-finite parameter")):
                raise
            raise self._diverged(str(error)) from None
        for name in _LEARNED:
            learned = getattr(last, name, [])
            parts: list[Any] = learned if type(learned) is list else [learned]
            if not all(np.isfinite(part.data if hasattr(part, "toarray") else part).all() for part in parts):
                raise self._diverged(f"its {name} is no longer finite.")

    def _check_error(self, state: pa.Table, estimator: Any, rows: pa.Table) -> None:
        """scikit-learn clips gradients, so a regressor that diverges has huge weights that never overflow."""
        from sklearn.base import is_regressor

        if self.target is None or not is_regressor(steps_of(estimator)[-1]) or not hasattr(estimator, "predict"):
            return
        labels = np.asarray(self.target.values(rows), float).ravel()

        def error_of(model: Any) -> float:
            return _root_mean_square(np.ravel(model.predict(self.features.features(rows, model))) - labels)

        if (error := error_of(estimator)) > RUNAWAY * max(size := _root_mean_square(labels), 1):
            earlier = self.model(state)
            if not is_fitted(earlier) or error > error_of(earlier):
                raise self._diverged(f"its root mean squared error is {error:.3g}, on targets of size {size:.3g}.")

    def _diverged(self, sign: str) -> Diverged:
        return Diverged(
            f"{self.label} has diverged: {sign}",
            "The model is as it was before this batch. Lower its learning rate, or scale the features.",
        )


def state_of(estimator: Any, rows: int, waiting: pa.Table | None = None) -> pa.Table:
    """The state of an estimator that has learned from so many rows."""
    row = [0, rows, pickles.dumps(estimator), None if waiting is None else pickles.dumps(waiting)]
    return pa.table([[value] for value in row], schema=PartialFit.layout.schema)


def _shuffled(rows: pa.Table, seed: int) -> pa.Table:
    """Sorting takes away the order in which rows came, and shuffling the order that would bias a descent."""
    hashes, phases = fingerprints_of(rows)
    order = np.argsort(hashes) if phases is None else np.lexsort((phases, hashes))
    return rows.take(order[np.random.RandomState(seed % 2**32).permutation(len(order))])


def _root_mean_square(values: Any) -> float:
    with np.errstate(over="ignore"):
        return float(np.sqrt(np.mean(np.square(values))))


def _flaw(kind: pa.DataType) -> str:
    numeric = pa.types.is_floating(kind) or pa.types.is_fixed_size_list(kind)
    return f"null, NaN, infinite or beyond {LARGEST:g}" if numeric else "null"


def _is_usable(column: pa.ChunkedArray) -> Any:
    if pa.types.is_fixed_size_list(column.type):
        return within_range(matrix_of(column)).all(axis=1)
    if pa.types.is_floating(column.type):
        return within_range(column.cast(pa.float64()).to_numpy())
    return column.is_valid().to_numpy()
