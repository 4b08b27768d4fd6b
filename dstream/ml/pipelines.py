"""What an estimator, or a pipeline of them, shows of itself: its steps, and what each takes and does."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any


def steps_of(estimator: Any) -> list[Any]:
    """The estimators of a pipeline, in order; or just the one."""
    if not _is_pipeline(estimator):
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


def _is_pipeline(estimator: Any) -> bool:
    if not hasattr(estimator, "__sklearn_tags__"):  # Any object may score, with no scikit-learn installed.
        return False
    from sklearn.pipeline import Pipeline

    return isinstance(estimator, Pipeline)
