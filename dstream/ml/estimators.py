"""scikit-learn on TableStreams: `StreamingEstimator`, which learns, and `FittedModel`, which only scores.

Each takes a copy of the user's object when it is made, and that object is never touched again.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.api.tables.stream import TableStream
from dstream.checkpoint.records import Json
from dstream.core import codes, pickles
from dstream.core.extras import need
from dstream.core.task import Task
from dstream.execution.broadcast_store import BroadcastValue
from dstream.execution.dataset import Dataset
from dstream.execution.functions import Fingerprint, legacy_fingerprint
from dstream.expr.schemas import sql_type
from dstream.graph.batch import Batch
from dstream.graph.captured import settings_digest
from dstream.graph.graph import digest
from dstream.graph.nodes import Transform
from dstream.ml.algorithm import Algorithm
from dstream.ml.columns import Columns, Names
from dstream.ml.incremental import PartialFit, state_of
from dstream.ml.intake import rejects
from dstream.ml.learning import Before, Learner
from dstream.ml.pipelines import is_fitted, is_stock, learns, parameters_of, steps_of, takes_one_column
from dstream.ml.scoring import Answer, Load, require_table, scored

_LONGEST_SHOWN = 60
_CHOSEN = "not at their defaults"


class StreamingEstimator(Algorithm):
    """An estimator with `partial_fit`, or a pipeline that ends in one, learning `target` from the columns `features`.

    A classifier needs all of its `classes` from the start. One that is already fitted goes on from there.

    >>> from sklearn.naive_bayes import MultinomialNB
    >>> model = StreamingEstimator(MultinomialNB(), ["wet", "dry"], "sky", classes=["rain", "sun"])
    >>> days = ssc.tableStream([pd.DataFrame({"wet": [9, 0], "dry": [1, 8], "sky": ["rain", "sun"]})] * 2)
    >>> model.trainOn(days)
    >>> [row["prediction"] for row in rows(model.predictOn(days))]
    [None, None, 'rain', 'sun']
    """

    def __init__(
        self, estimator: Any, features: Names, target: Names | None = None, *, classes: Sequence[Any] | None = None
    ) -> None:
        base = need("sklearn.base", "ml", "StreamingEstimator")
        if not isinstance(estimator, base.BaseEstimator):
            raise codes.INVALID_ARGUMENT(f"StreamingEstimator needs a scikit-learn estimator, not {estimator!r}.")
        estimator = copy.deepcopy(estimator)
        _check_steps(steps := steps_of(estimator))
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
        self._chosen = [f"{name} =" for name, value, default in parameters_of(estimator) if _differ(value, default)]
        self._initial = state_of(estimator, 0)
        self._start = [{k: v for k, v in vars(step).items() if k.endswith("_")} for step in steps]

    def trainOn(self, stream: TableStream, *, onError: str = "fail") -> None:
        """Learn from each batch once. A row with a null, a NaN or an unknown class stops the job, or is rejected.

        >>> from sklearn.preprocessing import StandardScaler
        >>> model = StreamingEstimator(StandardScaler(), ["x"])
        >>> model.trainOn(stream(x=[1, None, 3]), onError="reject")
        >>> ssc.step().rejected, model.latestModel().mean_
        ({'error': 1}, array([2.]))
        """
        stream, settings, rejecting = require_table(stream, "trainOn"), self._settings, rejects(onError)
        label, target = settings.label, settings.target
        names = [name for own in (settings.features, target) if own for name in own.within(stream.schema, label)]
        fields, count = [stream.schema.field(name) for name in names], len(settings.features.names)
        self._check_features(stream)
        for name, classes in settings.classes_of(names[count:]).items():
            _check_classes(classes, stream.schema.field(name))
        for field in fields[count:]:
            if pa.types.is_nested(field.type) or (settings.classes is None and not _is_number(field.type)):
                raise codes.TYPE_MISMATCH(
                    f"{label} cannot predict {_described(field)}.", "Cast it, or use a classifier."
                )
        usable = functools.partial(settings.usable, names, rejecting)

        def compute(batch: Batch, rows: Dataset) -> Dataset:
            return rows.map(label, usable)

        required = None if rejecting else frozenset(names)
        self._bind(stream._job).train_on(Transform(label, [stream._node], compute, needs=lambda *_: required))

    def predictOn(
        self,
        stream: TableStream,
        output: str = "prediction",
        *,
        method: str | None = None,
        outputType: str | None = None,
        onError: str = "fail",
    ) -> TableStream:
        """Add the column `output`, from the model as it stood before the batch. It is null until there is a model.

        >>> from sklearn.preprocessing import MaxAbsScaler
        >>> model, numbers = StreamingEstimator(MaxAbsScaler(), ["x"]), [pd.DataFrame({"x": [x]}) for x in (4, 2)]
        >>> model.trainOn(numbers := ssc.tableStream(numbers))
        >>> rows(model.predictOn(numbers, "scaled"))
        [{'x': 4, 'scaled': None}, {'x': 2, 'scaled': [0.5]}]
        """
        stream, settings = require_table(stream, "predictOn"), self._settings
        several = bool(settings.target and len(settings.target.names) > 1)
        answer = Answer.of(settings.model(self._initial), settings.classes, several, method, output, outputType)
        self._check_features(stream)
        binding = self._bind(stream._job)

        def model(batch: Batch) -> Load:
            return functools.partial(_if_fitted, settings, binding.before(batch))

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
        needs_numbers = is_stock(first) and learns(first) and not takes_one_column(first)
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
    """Any fitted estimator or pipeline, to score streams with. `features` default to the columns it was fitted on.

    >>> from sklearn.tree import DecisionTreeClassifier
    >>> tree = DecisionTreeClassifier().fit(pd.DataFrame({"kg": [4, 40]}), ["cat", "dog"])
    >>> rows(FittedModel(tree).predictOn(stream(kg=[35]), "pet"))
    [{'kg': 35, 'pet': 'dog'}]
    """

    def __init__(self, model: Any, features: Names | None = None) -> None:
        if isinstance(model, type) or (hasattr(model, "__sklearn_tags__") and not is_fitted(model)):
            raise codes.INVALID_MODEL(
                f"{model!r} is not fitted.", "Fit it first; or let it learn, as a StreamingEstimator."
            )
        fitted_on = getattr(model, "feature_names_in_", None)
        if features is None and fitted_on is None:
            raise codes.INVALID_MODEL(
                f"{type(model).__name__} does not know its columns' names.", "Pass them as features=[...]."
            )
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
        """Add the column `output`, with what the model's `method` gives: by default `predict`, or else `transform`.

        >>> from sklearn.dummy import DummyClassifier
        >>> prior = FittedModel(DummyClassifier().fit([[0]] * 4, [0, 1, 1, 1]), ["x"])
        >>> rows(prior.predictOn(stream(x=[7]), "chances", method="predict_proba"))
        [{'x': 7, 'chances': [0.25, 0.75]}]
        """
        stream, model = require_table(stream, "predictOn"), self._model
        self._features.require_fit(stream.schema, model, f"predictOn({type(model).__name__})")
        classes = getattr(model, "classes_", None)
        several = classes is not None and np.ndim(classes[0]) > 0
        answer = Answer.of(model, classes, several, method, output, outputType)
        load = functools.partial(_opened, stream._job.engine.broadcast_value(model))
        return scored(stream, type(model).__name__, self._features, answer, onError, lambda batch: load, model)


def _opened(broadcast_value: BroadcastValue[Any], task: Task) -> Any:
    return broadcast_value.value


def _if_fitted(learner: Learner, before: Before, task: Task) -> Any:
    state = before.read(task)
    model = learner.model(state)
    return model if state["rows"][0].as_py() or is_fitted(model) else None


def _check_steps(steps: list[Any]) -> None:
    if not steps or not learns(steps[-1]):
        raise codes.INVALID_MODEL(
            f"{type(steps[-1]).__name__ if steps else 'the pipeline'} cannot learn by batches: no partial_fit.",
            "Choose an estimator that has, such as SGDRegressor; or fit this one first, and use FittedModel.",
        )
    for step in (step for step in steps[:-1] if not learns(step) and not is_fitted(step)):
        raise codes.INVALID_MODEL(
            f"the pipeline's {type(step).__name__} has no partial_fit.", "Fit it first, on a sample."
        )


def _classes(estimator: Any, given: Sequence[Any] | None, is_classifier: bool) -> list[Any] | None:
    name = type(estimator).__name__
    if not is_classifier:
        if given is not None:
            raise codes.INVALID_ARGUMENT(f"{name} is no classifier, so it takes no classes.")
        return None
    if (classes := getattr(estimator, "classes_", None) if given is None else given) is None or not len(classes):
        raise codes.INVALID_MODEL(
            f"{name} must know its classes before the first batch.", "Pass them all, as classes=[...]."
        )
    if np.ndim(next(iter(classes))):  # Each of several targets has its own.
        return [np.unique(own).tolist() for own in classes]
    return np.unique(list(classes)).tolist()


def _check_classes(classes: list[Any], target: pa.Field) -> None:
    try:
        fits = pa.array(classes).cast(target.type).to_pylist() == classes
    except pa.ArrowException:
        fits = False
    if not fits:
        raise codes.TYPE_MISMATCH(
            f"the classes {_shown(classes)} are not values of {target.name}, a {sql_type(target.type)}."
        )


def _is_number(kind: pa.DataType) -> bool:
    types = pa.types
    return any(test(kind) for test in (types.is_integer, types.is_floating, types.is_decimal, types.is_boolean))


def _described(field: pa.Field) -> str:
    return f"{field.name}, which is {sql_type(field.type).lower().replace('varchar', 'text')}"


def _tuning(estimator: Any) -> dict[str, Any]:
    """The parameters whose edits apply to a saved estimator, as it reads them afresh at each call.

    A wrapper, such as `OneVsRestClassifier`, trains copies of what it wraps, and no edit would reach those.
    """
    parameters, steps = estimator.get_params(), steps_of(estimator)
    return {
        name: value
        for name, value in parameters.items()
        if _leaf(name) in ("n_jobs", "verbose")
        or (
            _leaf(name) in ("alpha", "eta0", "l1_ratio")
            and parameters.get(name.rpartition("__")[0], estimator) in steps
        )
    }


def _leaf(parameter: str) -> str:
    return parameter.rpartition("__")[2]


def _differ(value: Any, default: Any) -> bool:
    return _shown(value) != _shown(default)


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
