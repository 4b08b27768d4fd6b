"""Users' functions in DStream steps: how they are described, and how those of whole RDDs are called on the driver."""

import inspect
from collections.abc import Callable, Sequence
from datetime import datetime
from types import FunctionType
from typing import Any

from dstream.core import codes
from dstream.core.errors import JobError, blame
from dstream.execution.dataset import Dataset
from dstream.execution.functions import code_fingerprint, step_name
from dstream.graph.batch import Batch
from dstream.rdd.context import DaskContext
from dstream.rdd.rdd import RDD


class WrongArguments(JobError, AssertionError):
    """A function has too many parameters or too few. PySpark asserts that it has not."""

    code = "INVALID_ARGUMENT"


def describe(method: str, functions: Sequence[Callable[..., Any]]) -> tuple[str, str]:
    """A step's label and its fingerprint."""
    for function in functions:
        if not callable(function):
            raise codes.INVALID_ARGUMENT(f"{method} needs a function, not {function!r}.")
    label = step_name(method, functions[0]) if functions else method
    return label, code_fingerprint(*functions, method=method)


def takes_time(method: str, fn: Callable[..., Any], rdds: int) -> bool:
    """Whether `fn` wants the batch's time before its `rdds` other arguments.

    As in PySpark, a plain function's parameters count whether or not they have defaults.
    """
    if isinstance(fn, FunctionType) and fn.__code__.co_argcount in (rdds, rdds + 1):
        return fn.__code__.co_argcount > rdds
    try:
        signature = inspect.signature(fn)
    except ValueError:  # Some built-in functions do not tell.
        return False
    for timed in (True, False) if isinstance(fn, FunctionType) else (False, True):
        try:
            signature.bind(*range(rdds + timed))
        except TypeError:
            continue
        return timed
    names = "rdd" if rdds == 1 else "rdd, other"
    raise WrongArguments(f"{method}'s function must take ({names}) or (time, {names}), not {signature}.")


def call(fn: Callable[..., Any], timed: bool, sc: DaskContext, batch: Batch, *datasets: Dataset) -> Any:
    """Call `fn` with an RDD for each dataset. The time is local and has no zone, as in PySpark."""
    rdds = [lend(dataset, sc) for dataset in datasets]
    return fn(datetime.fromtimestamp(batch.time_ms / 1000), *rdds) if timed else fn(*rdds)


def transformed(
    label: str, fn: Callable[..., Any], timed: bool, sc: DaskContext, batch: Batch, *datasets: Dataset
) -> Dataset | None:
    """What a `transform` function makes of a batch. It may return `None`, for no output at this time."""
    try:
        result = call(fn, timed, sc, batch, *datasets)
    except Exception as error:
        blame(label, error)
    if result is None:
        return None
    if not isinstance(result, RDD):
        raise codes.TYPE_MISMATCH(
            f"step {label} returned {type(result).__name__}, not an RDD.",
            "Make an RDD of it with rdd.context.parallelize(...).",
        )
    return result._dataset


def lend(dataset: Dataset, sc: DaskContext) -> RDD:
    """An RDD of the user's own, whose `unpersist()` cannot release what the batch must compute only once."""
    return RDD(dataset.map("", lambda task, index, rows: rows, keeps_keys=True), sc)
