"""What an estimator, or a pipeline of them, shows of itself: its steps, and what each takes and does."""

from typing import Any


def steps_of(estimator: Any) -> list[Any]:
    """The estimators of a pipeline, in order; or just the one."""
    if not _is_pipeline(estimator):
        return [estimator]
    return [own for _, step in estimator.steps if step not in (None, "passthrough") for own in steps_of(step)]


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
