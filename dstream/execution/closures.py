"""Closure capture: UDFs as they were when PySpark would have pickled them. Each task runs a copy of its own.

Jobs rely on this without knowing. In `for k in ks: total += rdd.map(lambda x: x * k)` each step must keep its own `k`,
and what a function does to an outer list must not reach the driver, another task, a later batch or a retry. So threads
get copies just as a cluster's workers do.
"""

import functools
import importlib
import io
import pickle
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any, NoReturn

import cloudpickle

from dstream.core.messages import log
from dstream.core.task import Task
from dstream.execution.accumulators import Accumulator
from dstream.execution.broadcast import Broadcast
from dstream.execution.functions import function_name

_SHARED = (type, ModuleType, CodeType, Accumulator, Broadcast)
_RANDOM_MODULES = ("random", "numpy.random")
_LARGE_BYTES = 1 << 20

_warn_once = functools.lru_cache(maxsize=256)(log.warning)


class Frozen:
    """Some functions, with all that they refer to. An object that several refer to stays one object.

    >>> seen = []
    >>> frozen = Frozen([lambda x: seen.append(x) or len(seen)])
    >>> [frozen.thaw()[0]("row") for _ in range(2)], seen
    ([1, 1], [])
    """

    def __init__(self, functions: Sequence[Any] = ()) -> None:
        self._freezer, self._originals = _Freezer(), list[Any]()
        self.add(functions)

    def add(self, functions: Sequence[Any]) -> int:
        """Freeze more, before any task runs. Returns the place of the first."""
        first = len(self._originals)
        self._originals += functions
        try:
            self._freezer.dump(list(functions))
        except Exception:  # Threads can still run it, and a cluster says why it cannot.
            self._freezer = _Freezer()
            self._freezer.dump(list(map(_portable, self._originals)))
        self._pickled, self._shared = self._freezer.file.getvalue(), self._freezer.shared
        self._count = len(self._originals)
        if len(self._pickled) > _LARGE_BYTES:
            names = ", ".join(function_name(fn) for fn in self._originals if fn)
            _warn_once(f"each task copies over 1 MiB of data along with {names}. Wrap that data in sc.broadcast")
        return first

    def thaw(self) -> list[Any]:
        """New copies of the functions."""
        thawer, functions = _Thawer(self._pickled, self._shared), list[Any]()
        while len(functions) < self._count:
            functions += thawer.load()
        return functions

    def of(self, task: Task) -> list[Any]:
        """The task's own copies."""
        if self not in task.locals:
            task.locals[self] = self.thaw()
        return task.locals[self]

    def __getstate__(self) -> dict[str, Any]:
        return {"_pickled": self._pickled, "_shared": self._shared, "_count": self._count}


@dataclass
class _Unpicklable:
    function: Any


class _Freezer(cloudpickle.Pickler):
    """Lists what belongs to a process rather than to a task. On a cluster, that list is pickled as any code is."""

    def __init__(self) -> None:
        self.file, self.shared = io.BytesIO(), list[Any]()
        self._generators = {id(_generator(name)): name for name in _RANDOM_MODULES if name in sys.modules}
        super().__init__(self.file)

    def reducer_override(self, value: Any) -> Any:
        if value is _shared:
            return NotImplemented
        if id(value) in self._generators:  # After `from random import random`, copies would all draw the same numbers.
            return _generator, (self._generators[id(value)],)
        if isinstance(value, (*_SHARED, _Unpicklable)) or (isinstance(value, FunctionType) and _is_importable(value)):
            self.shared.append(value.function if isinstance(value, _Unpicklable) else value)
            return _shared, (len(self.shared) - 1,)
        return super().reducer_override(value)


class _Thawer(pickle.Unpickler):
    def __init__(self, pickled: bytes, shared: list[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._shared = shared

    def find_class(self, module: str, name: str) -> Any:
        is_ours = (module, name) == (__name__, _shared.__name__)
        return self._shared.__getitem__ if is_ours else super().find_class(module, name)


def _shared(index: int) -> NoReturn:
    raise AssertionError("a _Thawer puts its own list in this function's place")


def _generator(module: str) -> Any:
    return importlib.import_module(module).shuffle.__self__


def _portable(fn: Any) -> Any:
    try:
        _Freezer().dump(fn)
    except Exception as error:
        name, cause = function_name(fn), type(error).__name__
        _warn_once(f"{name} cannot be pickled ({cause}), so all tasks share it, and no cluster can run it")
        return _Unpicklable(fn)
    return fn


def _is_importable(fn: FunctionType) -> bool:
    """PySpark pickles such a function by name, and it goes on seeing its module."""
    return "<" not in fn.__qualname__ and fn.__module__ != "__main__" and fn.__module__ in sys.modules
