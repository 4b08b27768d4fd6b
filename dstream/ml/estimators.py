"""scikit-learn on TableStreams: `StreamingEstimator`, which learns, and `FittedModel`, which only scores.

Each takes a copy of the user's object when it is made, and that object is never touched again.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.api.table import TableStream
from dstream.checkpoint.records import Json
from dstream.core import codes, pickles
from dstream.core.errors import blame
from dstream.core.extras import need
from dstream.core.task import Task
from dstream.execution.dataset import Dataset
from dstream.execution.formats import materialize
from dstream.execution.functions import Fingerprint, given, legacy_fingerprint
from dstream.expr.schemas import canonical, parse_schema, sql_type
from dstream.formats.locale import is_number
from dstream.graph.batch import Batch
from dstream.graph.captured import settings_digest
from dstream.graph.contracts import RequiredColumns
from dstream.graph.graph import digest
from dstream.graph.nodes import Node, Transform
from dstream.graph.rejects import reject_rows
from dstream.graph.row_fingerprints import fingerprints_of
from dstream.ml import pipelines
from dstream.ml.algorithm import ROW, RUNAWAY, Algorithm, Diverged, Learner, Over
from dstream.ml.pipelines import ONE_COLUMN, Columns, Names, is_fitted, is_stock, learns, parameters_of, steps_of
from dstream.ml.points import LARGEST, refuse, rejects, within_range
from dstream.operators.mapping import Function, Mapping
from dstream.operators.results import Results
from dstream.operators.row_errors import Rejecting
from dstream.planner.nodes import Export, Predict
from dstream.planner.validate import CALL_CHANGES, MOVE_BEFORE, require_appending
from dstream.state.layout import Layout

_LONGEST_SHOWN = 60
_CHOSEN = "not at their defaults"
_WAITING = "_ds_waiting"
_CHECKED_ROWS = 1000
_LEARNED = ("coef_", "intercept_", "coefs_", "intercepts_", "cluster_centers_", "components_")

Load = Callable[[Task], Any]
"""In a task: the model, or `None` if there is none yet."""


class StreamingEstimator(Algorithm):
    """Online learning with scikit-learn: one call of `partial_fit` for each batch of a TableStream.

    Args:
        estimator: An estimator with `partial_fit`, or a pipeline that ends in one. It may be fitted already.
        features: The columns to learn from, or the name of one column that holds text or arrays.
        target: The column or columns to predict, unless the estimator is unsupervised.
        classes: All of a classifier's classes, which it needs from the start.

    >>> from dstream.ml import StreamingEstimator
    >>> from dstream.testing import queue, rows
    >>> from sklearn.naive_bayes import MultinomialNB
    >>> model = StreamingEstimator(MultinomialNB(), ["wet", "dry"], "sky", classes=["rain", "sun"])
    >>> days = queue([(9, 1, "rain"), (0, 8, "sun")], [(7, 0, "rain")]).toTable("wet int, dry int, sky varchar")
    >>> model.trainOn(days)
    >>> [row["prediction"] for row in rows(model.predictOn(days))]
    [None, None, 'rain']
    """

    def __init__(
        self, estimator: Any, features: Names, target: Names | None = None, *, classes: Sequence[Any] | None = None
    ) -> None:
        base = need("sklearn.base", "ml", "StreamingEstimator")
        if not isinstance(estimator, base.BaseEstimator):
            raise codes.INVALID_ARGUMENT(f"StreamingEstimator needs a scikit-learn estimator, not {estimator!r}.")
        estimator = copy.deepcopy(estimator)
        if not (steps := steps_of(estimator)) or not learns(steps[-1]):
            raise codes.INVALID_MODEL(
                f"{type(steps[-1]).__name__ if steps else 'the pipeline'} cannot learn by batches: no partial_fit.",
                "Choose an estimator that has, such as SGDRegressor; or fit this one first, and use FittedModel.",
            )
        for name in (type(step).__name__ for step in steps[:-1] if not learns(step) and not is_fitted(step)):
            raise codes.INVALID_MODEL(f"the step {name} has no partial_fit.", "Fit it first, on a sample.")
        self._kind, parameters = type(steps[-1]).__name__, estimator.get_params()
        # An estimator with no seed would draw other numbers when a batch is run again.
        estimator.set_params(**{k: 0 for k, v in parameters.items() if _leaf(k) == "random_state" and v is None})
        columns = Columns.of(features, "features"), None if target is None else Columns.of(target, "target")
        if target is None and steps[-1].__sklearn_tags__().target_tags.required:
            raise codes.INVALID_MODEL(f"{self._kind} needs a target.", "Pass the name of the column to predict.")
        if columns[1] and (both := {*map(str.lower, columns[0].names)} & {*map(str.lower, columns[1].names)}):
            raise codes.INVALID_ARGUMENT(f"{min(both)} is both a feature and the target.")
        tuning = _tuning(estimator)
        sizes = [getattr(step, name, None) for step in steps if learns(step) for name in ("n_clusters", "n_components")]
        least = max((size for size in sizes if isinstance(size, int)), default=1)
        known = _classes(steps[-1], classes, base.is_classifier(estimator))
        self._settings = PartialFit(f"trainOn({self._kind})", *columns, known, tuning, least)
        described = {
            "the estimator": " -> ".join(type(step).__name__ for step in steps),
            "the features": str(columns[0]),
            "the target": str(columns[1]),
            "the classes": _shown(known),
        }
        fixed = {f"{name} =": value for name, value in estimator.get_params().items() if name not in tuning}
        self._fixed = described | {what: _shown(value) for what, value in fixed.items()}
        self._legacy = described | {what: _shown(value, legacy_fingerprint) for what, value in fixed.items()}
        self._described = str(described)
        self._chosen = [
            f"{name} =" for name, now, default in parameters_of(estimator) if _shown(now) != _shown(default)
        ]
        self._initial = state_of(estimator, 0)
        self._start = [{k: v for k, v in vars(step).items() if k.endswith("_")} for step in steps]

    def trainOn(self, stream: TableStream, *, onError: str = "fail") -> None:
        """Learn from each batch once.

        Args:
            stream: An append-only stream with the features and the target.
            onError: For a row with a null, a NaN or an unknown class: `"fail"` the job, or `"reject"` the row.
        """
        stream, settings, rejecting = require_table(stream, "trainOn", MOVE_BEFORE), self._settings, rejects(onError)
        label, target = settings.label, settings.target
        names = [name for own in (settings.features, target) if own for name in own.within(stream.schema, label)]
        fields, count = [stream.schema.field(name) for name in names], len(settings.features.names)
        self._check_features(stream)
        for name, classes in settings.classes_of(names[count:]).items():
            kind = stream.schema.field(name).type
            with contextlib.suppress(pa.ArrowException):
                if pa.array(classes).cast(kind).to_pylist() == classes:
                    continue
            raise codes.TYPE_MISMATCH(f"the classes {_shown(classes)} are not values of {name}, a {sql_type(kind)}.")
        for field in fields[count:]:
            if pa.types.is_nested(field.type) or (settings.classes is None and not _is_number(field.type)):
                raise codes.TYPE_MISMATCH(
                    f"{label} cannot predict {_described(field)}.", "Cast it, or use a classifier."
                )
        usable = functools.partial(settings.usable, names, rejecting)

        def compute(batch: Batch, rows: Dataset) -> Dataset:
            return rows.map(label, usable)

        required = None if rejecting else frozenset(names)
        plan = Export(stream._plan, lambda rows: Transform(label, [rows], compute, needs=lambda *_: required), label)
        self._bind(stream._job).train_on(stream._export(plan))

    def predictOn(
        self,
        stream: TableStream,
        output: str = "prediction",
        *,
        method: str | None = None,
        outputType: str | None = None,
        onError: str = "fail",
    ) -> TableStream:
        """Add a column of predictions, from the model as it stood before the batch. It is null until there is a model.

        Args:
            stream: An append-only stream with the features.
            output: The name of the new column.
            method: The estimator's method to call: by default `predict`, or else `transform`.
            outputType: The column's SQL type, by default inferred from the estimator.
            onError: For a row on which the model fails: `"fail"` the job, or `"reject"` the row.
        """
        stream, settings = require_table(stream, "predictOn"), self._settings
        several = bool(settings.target and len(settings.target.names) > 1)
        answer = Answer.of(settings.model(self._initial), settings.classes, several, method, output, outputType)
        self._check_features(stream)
        binding = self._bind(stream._job)

        def model(batch: Batch) -> Load:
            before = binding.before(batch)

            def if_fitted(task: Task) -> Any:
                estimator = settings.model(state := before.read(task))
                return estimator if state["rows"][0].as_py() or is_fitted(estimator) else None

            return if_fitted

        return scored(stream, self._kind, settings.features, answer, onError, model, self._which())

    @property
    def _label(self) -> str:
        return self._kind

    def _learner(self) -> Learner:
        return self._settings

    def _signature(self) -> dict[str, Json]:
        return {**self._fixed, _CHOSEN: self._chosen}

    def _fingerprint(self) -> str:
        """scikit-learn's defaults are no part of the job's code."""
        settings = {what: self._fixed[what] for what in self._chosen if what in self._fixed}
        tuning = {name: value for name, value in self._settings.tuning.items() if f"{name} =" in self._chosen}
        legacy = f"{self._settings} {self._legacy}"
        return Fingerprint.of(self._described, legacy, **settings, **tuning, initial=self._start)

    def _agrees(self, what: str, now: Json, saved: dict[str, Json]) -> bool:
        """A parameter that was left at its default, and still is, keeps the value that the model was made with."""
        if _CHOSEN not in saved:  # Formats 1 and 2.
            return saved[what] == self._legacy[what]
        is_default = what.endswith("=") and what not in (*self._chosen, *saved[_CHOSEN])
        return what == _CHOSEN or is_default or now == saved[what]

    def _check_features(self, stream: TableStream) -> None:
        features, estimator = self._settings.features, self._settings.model(self._initial)
        first = steps_of(estimator)[0]
        needs_numbers = is_stock(first) and learns(first) and not pipelines.takes_one_column(first)
        for field in map(stream.schema.field, features.within(stream.schema, self._kind)):
            cause = f"{self._kind} cannot learn from {_described(field)}."
            if pa.types.is_fixed_size_list(field.type) and features.alone:
                continue
            if pa.types.is_nested(field.type):
                cast = f"{field.name}::double[8]"
                raise codes.TYPE_MISMATCH(
                    cause, f'Cast a vector to its size, as in {cast}, and pass features="{field.name}" alone.'
                )
            if needs_numbers and not _is_number(field.type):
                raise codes.TYPE_MISMATCH(
                    cause, "Turn it into numbers: in SQL, or with a fitted encoder at the head of a pipeline."
                )
        features.require_fit(stream.schema, estimator, self._kind)


class FittedModel:
    """Scores streams with a model that is already fitted, and never changes it.

    Args:
        model: Any fitted estimator or pipeline.
        features: The columns to score; by default those that it was fitted on.

    >>> from dstream.ml import FittedModel
    >>> from dstream.testing import rows, stream
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> tree = DecisionTreeClassifier().fit([[4], [40]], ["cat", "dog"])
    >>> rows(FittedModel(tree, ["kg"]).predictOn(stream(kg=[35]), "pet"))
    [{'kg': 35, 'pet': 'dog'}]
    """

    def __init__(self, model: Any, features: Names | None = None) -> None:
        if isinstance(model, type) or (hasattr(model, "__sklearn_tags__") and not is_fitted(model)):
            raise codes.INVALID_MODEL(f"{model!r} is not fitted.", "Fit it first, or wrap it in a StreamingEstimator.")
        fitted_on = getattr(model, "feature_names_in_", None)
        if features is None and fitted_on is None:
            raise codes.INVALID_MODEL(f"{type(model).__name__} has no feature names.", "Pass them as features=[...].")
        self._model = copy.deepcopy(model)
        self._features = Columns.of(fitted_on if features is None else features, "features")  # type: ignore[arg-type]

    def predictOn(
        self,
        stream: TableStream,
        output: str = "prediction",
        *,
        method: str | None = None,
        outputType: str | None = None,
        onError: str = "fail",
    ) -> TableStream:
        """Add a column of predictions.

        Args:
            stream: An append-only stream with the features.
            output: The name of the new column.
            method: The model's method to call, such as `"predict_proba"`: by default `predict`, or else `transform`.
            outputType: The column's SQL type, by default inferred from the model.
            onError: For a row on which the model fails: `"fail"` the job, or `"reject"` the row.
        """
        stream, model = require_table(stream, "predictOn"), self._model
        self._features.require_fit(stream.schema, model, f"predictOn({type(model).__name__})")
        classes = getattr(model, "classes_", None)
        several = classes is not None and np.ndim(classes[0]) > 0
        answer = Answer.of(model, classes, several, method, output, outputType)
        name, shared = type(model).__name__, stream._job.engine.broadcast_value(model)
        return scored(stream, name, self._features, answer, onError, lambda batch: lambda task: shared.value, model)


def _classes(estimator: Any, given: Sequence[Any] | None, is_classifier: bool) -> list[Any] | None:
    name = type(estimator).__name__
    if not is_classifier:
        if given is not None:
            raise codes.INVALID_ARGUMENT(f"{name} is no classifier, so it takes no classes.")
        return None
    if (classes := getattr(estimator, "classes_", None) if given is None else given) is None or not len(classes):
        raise codes.INVALID_MODEL(f"{name} must know its classes in advance.", "Pass them all, as classes=[...].")
    if np.ndim(next(iter(classes))):  # Each of several targets has its own.
        return [np.unique(own).tolist() for own in classes]
    return np.unique(list(classes)).tolist()


def _is_number(kind: pa.DataType) -> bool:
    return is_number(kind) or pa.types.is_boolean(kind)


def _described(field: pa.Field) -> str:
    return f"{field.name}, which is {sql_type(field.type).lower().replace('varchar', 'text')}"


def _tuning(estimator: Any) -> dict[str, Any]:
    """The parameters whose edits apply to a saved estimator, as it reads them afresh at each call.

    A wrapper, such as `OneVsRestClassifier`, trains copies of what it wraps, and no edit would reach those.
    """
    parameters, steps = estimator.get_params(), steps_of(estimator)
    rates = [name for name in parameters if _leaf(name) in ("alpha", "eta0", "l1_ratio")]
    rates = [name for name in rates if parameters.get(name.rpartition("__")[0], estimator) in steps]
    return {name: value for name, value in parameters.items() if name in rates or _leaf(name) in ("n_jobs", "verbose")}


def _leaf(parameter: str) -> str:
    return parameter.rpartition("__")[2]


def _shown(value: Any, fingerprint: Callable[[Any], str] = settings_digest) -> str:
    """A parameter as short text that is the same in every run."""
    show = functools.partial(_shown, fingerprint=fingerprint)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict | set | frozenset):
        value = sorted(map(show, value.items() if isinstance(value, dict) else value))
    if isinstance(value, list | tuple):
        text = f"[{', '.join(map(show, value))}]"
    elif isinstance(value, str | int | float | None):
        text = repr(value)
    elif isinstance(value, FunctionType) and ("<" in value.__qualname__ or value.__module__ in pickles.job_modules()):
        text = f"{value.__name__} #{fingerprint(value)}"  # The saved model has its code, and would ignore an edit.
    else:
        text = getattr(value, "__name__", type(value).__name__)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}... #{digest(text)}"


@dataclass(frozen=True)
class PartialFit(Learner):
    """Trains an estimator, or a pipeline of them, with one call of `partial_fit` for each batch.

    The state is one row, with the estimator pickled. Each batch unpickles a copy of its own in one task, and gives it
    the rows in an order that follows from their values alone, so that neither partitions nor reruns show in the model.
    Some estimators cannot begin with fewer than `least` rows. Until there are so many, they wait in the state.
    """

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
        return pipelines.with_new_parameters(pickles.loads_saved(state["pickle"][0].as_py())).set_params(**self.tuning)

    def classes_of(self, targets: list[str]) -> dict[str, list[Any]]:
        """The values that each may have. Several with one list of classes are flags, one for each class."""
        if self.classes and isinstance(self.classes[0], list):
            return dict(zip(targets, self.classes, strict=False))
        return {targets[0]: self.classes} if self.classes and len(targets) == 1 else {}

    def usable(self, names: list[str], rejecting: bool, task: Task, index: int, data: Any) -> pa.Table:
        """On the map side: the good rows, with the columns that a stream spells as `names`, under the model's names."""
        rows = materialize(data)
        wanted = [*self.features.names, *(self.target.names if self.target else ())]
        checks = [_usability(name, rows[name]) for name in names]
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
        values = pipelines.in_precision_of(getattr(last, "coef_", None), values)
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


def _usability(name: str, column: pa.ChunkedArray) -> tuple[str, Any]:
    """What can be wrong with a column's values, and which of them are free of that."""
    flaw = f"{name} is null, NaN, infinite or beyond {LARGEST:g}"
    if pa.types.is_fixed_size_list(column.type):
        return flaw, within_range(pipelines.matrix_of(column)).all(axis=1)
    if pa.types.is_floating(column.type):
        return flaw, within_range(column.cast(pa.float64()).to_numpy())
    return f"{name} is null", column.is_valid().to_numpy()


@dataclass(frozen=True)
class Answer:
    """What to ask a model for, and the column that holds it."""

    method: str
    field: pa.Field

    @classmethod
    def of(cls, model: Any, classes: Any, several: bool, method: str | None, name: str, kind: str | None) -> "Answer":
        """`classes` are a classifier's. A model with `several` targets predicts a list."""
        method = method or ("transform" if hasattr(model, "transform") and not hasattr(model, "predict") else "predict")
        if not callable(getattr(model, method, None)):
            raise codes.INVALID_MODEL(f"{type(model).__name__}, as it is set up, has no method {method}.")
        if not isinstance(name, str):
            raise codes.INVALID_ARGUMENT(f"output must be the name of a new column, not {name!r}.")
        found = (
            parse_schema(f"answer {kind}") if kind else pa.schema({"answer": _type(model, classes, several, method)})
        )
        return cls(method, canonical(found).field(0).with_name(name))

    def added(self, model: Any, features: Columns, rows: pa.Table) -> pa.Table:
        """The rows with the model's answers, which are null while there is no model."""
        if model is None:
            return rows.append_column(self.field, pa.nulls(rows.num_rows, self.field.type))
        answers = getattr(model, self.method)(features.features(rows, model))
        return rows.append_column(self.field, pipelines.as_column(answers, rows.num_rows, self.field.type))


def scored(
    stream: TableStream,
    what: str,
    features: Columns,
    answer: Answer,
    onError: str,
    model: Callable[[Batch], Load],
    which: Any,
) -> TableStream:
    """Add a step in which rows keep their columns and event time, and gain the answer.

    `model(batch)` is called on the driver, and its result is pickled for tasks.
    `which` tells this model from others, for the saved steps that follow.
    """
    label, rejecting = f"predictOn({what})", Rejecting.of(onError)
    read = frozenset(features.within(stream.schema, label))
    if answer.field.name.lower() in map(str.lower, stream.columns):
        raise codes.DUPLICATE_COLUMN(
            f"{label} would add the column {answer.field.name}, which is there.", 'Pass output="NAME".'
        )

    def needs(required: RequiredColumns, side: int) -> RequiredColumns:
        return None if required is None or rejecting else required - {answer.field.name} | read

    def build(parent: Node, schema: pa.Schema) -> Node:
        def score(load: Load, task: Task, index: int, data: Any) -> pa.Table:
            if not (rows := materialize(data)).num_rows:
                return schema.empty_table()
            loaded = load(task)
            # scikit-learn's own models call no service, and give one and the same error for every row with a NaN.
            how = None if loaded is None or rejecting is None else replace(rejecting, local=is_stock(loaded))
            add = Function(label, functools.partial(answer.added, loaded, features), on_pandas=False)
            return _Scoring(add, Results(schema, None), inferred=False, rejecting=how)(task, index, rows)

        def compute(batch: Batch, rows: Dataset) -> Dataset:
            return rows.map(label, functools.partial(score, model(batch)))

        fingerprint = given(f"{label} {features} {answer.method}", model=which)
        return Transform(label, [parent], compute, fingerprint=fingerprint, needs=needs)

    return stream._then(Predict(stream._plan, answer.field, build, label))


def require_table(stream: object, method: str, remedy: str = CALL_CHANGES) -> TableStream:
    """A model cannot unlearn a row, nor give for it the answer that it once gave, so it takes no retractions."""
    if not isinstance(stream, TableStream):
        raise codes.INVALID_ARGUMENT(
            f"{method} needs a TableStream, not {type(stream).__name__}.", "A DStream has toTable(schema)."
        )
    require_appending(stream._plan, method, remedy)
    return stream


class _Scoring(Mapping):
    """Unlike its base, it hands the hidden columns through."""

    def __call__(self, task: Task, index: int, data: Any) -> pa.Table:
        try:
            return self.results.gather(task, "", self._results(task, data))
        except Exception as error:
            blame(self.function.label, error, origin=task.origin)


def _type(model: Any, classes: Any, several: bool, method: str) -> pa.DataType:
    if method == "score_samples" or (method == "decision_function" and (classes is None or len(classes) == 2)):
        return pa.float64()
    if method != "predict":
        return pa.list_(pa.float64())
    if classes is not None:
        one = pa.array(np.hstack(list(classes)).tolist()).type
    else:
        kind = model.__sklearn_tags__().estimator_type if hasattr(model, "__sklearn_tags__") else None
        one = pa.int64() if kind in ("clusterer", "outlier_detector", "density_estimator") else pa.float64()
    return pa.list_(one) if several else one
