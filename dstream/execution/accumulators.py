"""Accumulators: tasks add to them, the driver reads them, and each committed batch counts once.

A task's additions travel as a note, so only the execution whose result is used counts. The driver adds them as soon as
a graph returns, saves the totals in each commit, and goes back to those after a failed attempt or a restart.
"""

import base64
import copy
import dis
import gc
import re
import secrets
import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from types import CodeType, FrameType
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

from dstream.core import codes, pickles
from dstream.core.saved_code import saved_by
from dstream.core.task import Note, running
from dstream.execution.dataset import current_scope

T = TypeVar("T")

_CHANNEL = "accumulator"
_REPEATS = ""
"""Saved in place of a total, under a call that has made accumulators in several batches."""


class AccumulatorParam(Generic[T]):
    """How to add values of a type of your own."""

    def zero(self, value: T) -> T:
        """The value that adds nothing, shaped like `value`.

        Args:
            value: The accumulator's initial value.
        """
        raise NotImplementedError

    def addInPlace(self, value1: T, value2: T) -> T:
        """Return the sum. It may be `value1`, changed.

        Args:
            value1: A total.
            value2: Another total, or a term that was passed to `add`.
        """
        raise NotImplementedError


class _Addition(AccumulatorParam[Any]):
    def zero(self, value: Any) -> Any:
        return type(value)(0)

    def addInPlace(self, value1: Any, value2: Any) -> Any:
        return value1 + value2


class Accumulator(Generic[T]):
    """A total that tasks add to with `add` or `+=`, and that only the driver reads. `sc.accumulator` makes one."""

    _made_in_batch = False

    def __init__(self, aid: str, value: T, accum_param: AccumulatorParam[T]) -> None:
        self.aid, self.accum_param, self._key = aid, accum_param, secrets.token_hex(8)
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
        """Add `term` to the total.

        Args:
            term: What to add.
        """
        task = running.get()
        if task is None:
            self._value = self.accum_param.addInPlace(self._value, term)
            return
        sums, key = task.locals, (_CHANNEL, self._key)
        if key not in sums:
            sums[key] = copy.deepcopy(self._zero)
            task.note(_CHANNEL, self._key, lambda: pickles.dumps(sums[key]))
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
    """One context's accumulators, and the ids under which commits save them.

    An id is the user's name for it; or else its place in the order of making; or, for one made during a batch, the
    call that made it. A call that makes them in several batches gives no way to match them up after a restart, so
    those are saved for retries only. One without a name lives no longer than the job refers to it.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._live: WeakValueDictionary[str, Accumulator[Any]] = WeakValueDictionary()
        self._by_id: WeakValueDictionary[str, Accumulator[Any]] = WeakValueDictionary()
        self.end_job()

    def end_job(self) -> None:
        """Forget a job that has stopped, so that building it again on this context gives the same ids."""
        with self._lock:
            self._named: dict[str, Accumulator[Any]] = {}
            self._unclaimed: dict[str, str] = {}
            self._first_batches: dict[str, int] = {}
            self._repeating: set[str] = set()
            self._issued: Counter[str] = Counter()
            self._has_new_call = self._started = False
            # The next job may go on using one of these, or make it again; either way its total is the checkpoint's.
            self._left_over = {aid for aid, accumulator in self._by_id.items() if accumulator._made_in_batch}

    def create(
        self, value: T, param: AccumulatorParam[T] | None, name: str | None, caller: FrameType
    ) -> Accumulator[T]:
        """A new accumulator, which starts from its saved total if it has one. In a batch, a name finds the old one."""
        if param is None and not isinstance(value, int | float | complex):
            raise TypeError(f"An accumulator of {type(value).__name__} needs an AccumulatorParam.")
        if name is not None and not re.fullmatch(r"[^\W\d][^#]*", name):
            raise codes.INVALID_NAME(f"an accumulator's name must start with a letter and have no #, unlike {name!r}.")
        scope = current_scope.get()
        with self._lock:
            if name in self._named:
                if scope is None:
                    raise codes.DUPLICATE_NAME(f"there is already an accumulator named {name!r}.")
                return self._named[name]
            aid = name or (self._next_id("") if scope is None else self._id_in_batch(caller, scope))
            accumulator = self.adopt(Accumulator(aid, value, param or _Addition()))
            accumulator._made_in_batch = scope is not None
            if name:
                self._named[name] = accumulator
            return accumulator

    def adopt(self, accumulator: Accumulator[T]) -> Accumulator[T]:
        """Count additions to `accumulator` from now on."""
        with self._lock:
            self._live[accumulator._key] = self._by_id[accumulator.aid] = accumulator
            self._left_over.discard(accumulator.aid)
            if accumulator.aid.isdecimal():
                self._issued[""] = max(self._issued[""], int(accumulator.aid) + 1)
            if (saved := self._unclaimed.pop(accumulator.aid, None)) is not None:
                accumulator._value = _total(accumulator.aid, saved)
        return accumulator

    def all(self) -> list[Accumulator[Any]]:
        """Those whose totals are saved."""
        with self._lock:
            return list(self._by_id.values())

    def add(self, notes: Iterable[Note]) -> None:
        """Add what tasks have noted."""
        with self._lock:
            for channel, key, pickled in notes:
                if channel == _CHANNEL and (accumulator := self._live.get(key)) is not None:
                    accumulator.add(pickles.loads(pickled))

    def totals(self) -> dict[str, str]:
        """Every total, as text for a commit. Saved ones that the job has yet to make again are carried along."""
        if self._has_new_call:
            self._has_new_call = False
            gc.collect()  # One that was made for this batch alone must not be saved just because a cycle holds it.
        with self._lock:
            counted = (a for aid, a in self._by_id.items() if self._started or aid not in self._left_over)
            live = {a.aid: base64.b64encode(pickles.dumps(a._value)).decode() for a in counted}
            return {**self._unclaimed, **live, **dict.fromkeys(self._repeating, _REPEATS)}

    def restore(self, totals: Mapping[str, str]) -> None:
        """Go back to `totals`. An accumulator that they lack goes back to its initial value."""
        with self._lock:
            self._started = True
            self._repeating |= {call for call, saved in totals.items() if saved == _REPEATS}
            claimed = set(self._by_id) - self._left_over
            self._unclaimed = {
                aid: saved
                for aid, saved in totals.items()
                if saved != _REPEATS and aid not in claimed and aid.rpartition("#")[0] not in self._repeating
            }
            for aid, accumulator in self._by_id.items():
                saved = totals.get(aid)
                accumulator._value = _total(aid, saved) if saved else copy.deepcopy(accumulator._initial)

    def _next_id(self, series: str) -> str:
        self._issued[series] += 1
        return str(self._issued[series] - 1)

    def _id_in_batch(self, caller: FrameType, scope: Any) -> str:
        """Such as `get_counter#1#0`: the function, which of its calls, and which of that call's accumulators."""
        call = f"{caller.f_code.co_qualname}#{_calls(caller.f_code, caller.f_lasti)}"
        if self._first_batches.setdefault(call, scope.batch.number) != scope.batch.number:
            self._repeating.add(call)
        if call in self._repeating:
            return f"{call}#{secrets.token_hex(8)}"
        self._has_new_call = True
        return f"{call}#{self._next_id(call)}"


def _total(aid: str, saved: str) -> Any:
    with saved_by(f'accumulator "{aid}"', 'Or start it afresh by giving it a new name: name="..."'):
        return pickles.loads_saved(base64.b64decode(saved))


def _calls(code: CodeType, offset: int) -> int:
    """How often `code` has mentioned `accumulator` by `offset`. Unlike a line number, this survives most edits."""
    loads = (step for step in dis.get_instructions(code) if step.opname in ("LOAD_METHOD", "LOAD_ATTR"))
    return sum(step.argval == "accumulator" and step.offset <= offset for step in loads)
