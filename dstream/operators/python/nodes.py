"""The nodes of a DStream's steps, and how those describe users' functions and call them on the driver.

The nodes differ from the plain kinds in what each does when an input has nothing for it.
"""

import functools
import inspect
import shlex
from collections.abc import Callable, Sequence
from datetime import datetime
from types import FunctionType
from typing import Any

from dstream.core import codes
from dstream.core.errors import JobError, blame
from dstream.execution.closures import Frozen
from dstream.execution.dataset import Dataset, from_partitions
from dstream.execution.formats import ROWS
from dstream.execution.functions import code_fingerprint, step_name
from dstream.graph.batch import Batch
from dstream.graph.nodes import Node, Transform
from dstream.graph.stateful import Stateful
from dstream.graph.window import WindowNode
from dstream.operators.python.state import KEYED, EveryKey, PythonState, keyed
from dstream.rdd.context import DaskContext
from dstream.rdd.rdd import RDD


class Combined(Transform):
    """A step with several inputs. One that has no output now counts as empty."""

    def compute(self, batch: Batch, *inputs: Dataset | None) -> Dataset | None:
        if batch.runs(self):
            return self.fn(batch, *(dataset or from_partitions("empty", ROWS, []) for dataset in inputs))
        # An input with a shorter period is not read now, but any state behind it must still move on.
        batch.forced.extend(dataset for dataset in inputs if dataset is not None)
        return None


class KeyedState(Stateful):
    """State by Python key. The first time that it runs, `initial` is a second input.

    When its parent has no output, the operator runs with no inputs.
    """

    operator: PythonState
    keeps = "a value for each key, until its function or its TTL drops it"

    def __init__(
        self,
        parent: Node,
        operator: PythonState,
        functions: Sequence[Any],
        fingerprint: str,
        initial: Dataset | None = None,
    ) -> None:
        super().__init__(operator.label, [parent], operator, parent.period_ms, fingerprint)
        self._functions, self._initial = functions, initial

    def compute(self, batch: Batch, *inputs: Dataset | None) -> Dataset | None:
        [arrived] = inputs
        fresh = batch.values.get(self) is None
        self.operator.functions = Frozen(self._functions)
        if arrived is None:
            return None if fresh else super().compute(batch)
        datasets = [arrived, self._initial] if fresh and self._initial else [arrived]
        by_key = functools.partial(keyed, self.label, isinstance(self.operator, EveryKey))
        return super().compute(batch, *(pairs.map("", by_key, KEYED) for pairs in datasets))


class WindowTotals(KeyedState):
    """The totals of the batches that a window with `deltas` has let in. Neither is of use without the other."""

    def compute(self, batch: Batch, *inputs: Dataset | None) -> Dataset | None:
        [window] = self.parents
        assert isinstance(window, WindowNode)
        totals, batches = batch.values.get(self), batch.values.get(window)
        if (totals is not None and batches is None) or (totals is None and window.has_shown(batch)):
            kept, lost = (window, self) if totals is None else (self, window)
            raise codes.INCOMPATIBLE_STATE(
                f'step "{batch.names[kept]}" has saved state, which is wrong without that of "{batch.names[lost]}".',
                f"Start both afresh: --reset {shlex.quote(batch.names[kept])}",
            )
        return super().compute(batch, *inputs)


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
