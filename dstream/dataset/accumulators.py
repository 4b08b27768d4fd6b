"""Accumulators: tasks add to them, the driver reads them, and each committed batch counts once.

A task's additions travel as a note, so only the execution whose result is used counts. The driver adds them as soon as
a graph returns, saves the totals in each commit, and goes back to those after a failed attempt or a restart.
"""

import base64
import copy
import threading
from collections.abc import Iterable, Mapping
from typing import Any, Generic, TypeVar

from dstream.core import pickles
from dstream.core.errors import JobError
from dstream.core.task import Note, running

T = TypeVar("T")

_CHANNEL = "accumulator"


class AccumulatorParam(Generic[T]):
    """How to add values of a type of your own."""

    def zero(self, value: T) -> T:
        """The value that adds nothing, shaped like `value`."""
        raise NotImplementedError

    def addInPlace(self, value1: T, value2: T) -> T:
        """Return the sum. It may be `value1`, changed."""
        raise NotImplementedError


class _Addition(AccumulatorParam[Any]):
    def zero(self, value: Any) -> Any:
        return type(value)(0)

    def addInPlace(self, value1: Any, value2: Any) -> Any:
        return value1 + value2


class Accumulator(Generic[T]):
    """A total that tasks add to with `add` or `+=`, and that only the driver reads."""

    def __init__(self, aid: str, value: T, accum_param: AccumulatorParam[T]) -> None:
        self.aid, self.accum_param = aid, accum_param
        self._value, self._initial, self._zero = value, copy.deepcopy(value), accum_param.zero(value)

    @property
    def value(self) -> T:
        """The total so far."""
        self._refuse_in_task()
        return self._value

    @value.setter
    def value(self, value: T) -> None:
        self._refuse_in_task()
        self._value = value

    def add(self, term: T) -> None:
        """Add `term` to the total."""
        task = running.get()
        if task is None:
            self._value = self.accum_param.addInPlace(self._value, term)
            return
        sums, key = task.locals, (_CHANNEL, self.aid)
        if key not in sums:
            sums[key] = copy.deepcopy(self._zero)
            task.note(_CHANNEL, self.aid, lambda: pickles.dumps(sums[key]))
        sums[key] = self.accum_param.addInPlace(sums[key], term)

    def __iadd__(self, term: T) -> "Accumulator[T]":
        self.add(term)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_value": self._zero}

    def __str__(self) -> str:
        return str(self._value)

    def __repr__(self) -> str:
        return f"Accumulator<id={self.aid}, value={self._value}>"

    def _refuse_in_task(self) -> None:
        if running.get() is not None:
            raise RuntimeError("An accumulator's value can be used only on the driver. Tasks can only add to it.")


class Accumulators:
    """One context's accumulators. Unnamed ones are known by the order in which they were made."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._all: dict[str, Accumulator[Any]] = {}
        self._unclaimed: dict[str, str] = {}

    def create(self, value: T, param: AccumulatorParam[T] | None, name: str | None = None) -> Accumulator[T]:
        """A new accumulator, which starts from its saved total if it has one."""
        if param is None and not isinstance(value, int | float | complex):
            raise TypeError(f"An accumulator of {type(value).__name__} needs an AccumulatorParam.")
        if name in self._all:
            raise JobError(f"there is already an accumulator named {name!r}.")
        aid = name or str(sum(key.isdigit() for key in self._all))
        return self.adopt(Accumulator(aid, value, param or _Addition()))

    def adopt(self, accumulator: Accumulator[T]) -> Accumulator[T]:
        """Count additions to `accumulator` from now on."""
        with self._lock:
            self._all[accumulator.aid] = accumulator
            if (saved := self._unclaimed.pop(accumulator.aid, None)) is not None:
                accumulator._value = pickles.loads(base64.b64decode(saved))
        return accumulator

    def add(self, notes: Iterable[Note]) -> None:
        """Add what tasks have noted."""
        with self._lock:
            for channel, aid, pickled in notes:
                if channel == _CHANNEL and aid in self._all:
                    self._all[aid].add(pickles.loads(pickled))

    def totals(self) -> dict[str, str]:
        """Every total, as text for a commit. Saved ones that the job has yet to make again are carried along."""
        with self._lock:
            live = {aid: base64.b64encode(pickles.dumps(a._value)).decode() for aid, a in self._all.items()}
            return {**self._unclaimed, **live}

    def restore(self, totals: Mapping[str, str]) -> None:
        """Go back to `totals`. An accumulator that they lack goes back to its initial value."""
        with self._lock:
            self._unclaimed = {aid: saved for aid, saved in totals.items() if aid not in self._all}
            for aid, accumulator in self._all.items():
                saved = totals.get(aid)
                initial = accumulator._initial
                accumulator._value = pickles.loads(base64.b64decode(saved)) if saved else copy.deepcopy(initial)
