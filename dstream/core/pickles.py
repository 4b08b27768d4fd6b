"""Pickling for a job whose own modules the workers cannot import.

Code travels by value: the script, and the modules beside it. Data (rows and state) refers to the job's top-level
classes by name, so that saved state follows an edited class; a worker finds the names in a catalog sent with the code.
"""

import contextlib
import functools
import importlib
import io
import marshal
import os
import pickle
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from dstream.core.saved_code import load_legacy_code, reduce_code

Catalog = dict[tuple[str, str], bytes]

_PROTOCOL = 5
_PLAIN = frozenset({int, float, str, bytes, bool, type(None)})
_MOVED = {
    "dstream.dataset.accumulators": "dstream.execution.accumulators",
    "dstream.dataset.conf": "dstream.rdd.conf",
    "dstream.dataset.rdd.keyed": "dstream.rdd.keyed",
    "dstream.dataset.rdd.placement": "dstream.rdd.placement",
    "dstream.dataset.rdd.summaries": "dstream.rdd.summaries",
    "dstream.ml.centers": "dstream.ml.clustering",
    "dstream.ml.columns": "dstream.ml.pipelines",
    "dstream.ml.incremental": "dstream.ml.estimators",
    "dstream.ml.labeled": "dstream.ml.linalg",
}
"""The module paths that an earlier release pickled into state, and where their classes and functions are."""

# In a group of their own, the paths' common prefix is matched once, so a longer table does not slow the search.
_NEEDS_MIGRATION = re.compile(b"CodeType|(?:%b)" % b"|".join(re.escape(module.encode()) for module in _MOVED))
_catalog: ContextVar[Catalog | None] = ContextVar("catalog", default=None)
_pickled_classes: weakref.WeakKeyDictionary[type, bytes | None] = weakref.WeakKeyDictionary()

loads = pickle.loads


def loads_saved(data: Any) -> Any:
    """Unpickle what a checkpoint holds, which another version of Python may have written."""
    return SavedUnpickler(io.BytesIO(data)).load() if _NEEDS_MIGRATION.search(data) else pickle.loads(data)


def loader_of(buffers: Iterable[Any]) -> Callable[[bytes], Any]:
    """`loads_saved`, or a faster equal, for the many pickles that lie within some buffers."""
    return loads_saved if any(_NEEDS_MIGRATION.search(buffer) for buffer in buffers if buffer) else pickle.loads


def dumps(data: Any) -> bytes:
    """Pickle rows or a state value."""
    return dumps_each([data])[0]


def dumps_each(values: Iterable[Any]) -> list[bytes]:
    """Pickle each value on its own."""
    buffer = io.BytesIO()
    pickler = DataPickler(buffer, _PROTOCOL)

    def dump(value: Any) -> bytes:
        buffer.seek(0)
        buffer.truncate()
        pickler.clear_memo()
        pickler.dump(value)
        return buffer.getvalue()

    return [pickle.dumps(value, _PROTOCOL) if type(value) in _PLAIN else dump(value) for value in values]


def dumps_code(code: Any) -> bytes:
    """Pickle functions, with whatever they use from the job's own modules."""
    job_modules()
    return _dump_code(code)


def build_catalog() -> Catalog:
    """On the driver: the job's top-level classes, by value."""
    catalog = {}
    for module_name in job_modules():
        for name, value in list(getattr(sys.modules.get(module_name), "__dict__", {}).items()):
            if isinstance(value, type) and (value.__module__, value.__qualname__) == (module_name, name):
                if value not in _pickled_classes:
                    _pickled_classes[value] = None  # One that holds the like of a lock is for the driver alone.
                    with contextlib.suppress(pickle.PicklingError, TypeError, RuntimeError):
                        _pickled_classes[value] = _dump_code(value)
                if (pickled := _pickled_classes[value]) is not None:
                    catalog[module_name, name] = pickled
    return catalog


@contextlib.contextmanager
def using(catalog: Catalog) -> Iterator[None]:
    """On a worker: resolve class names through `catalog`."""
    token = _catalog.set(catalog)
    try:
        yield
    finally:
        _catalog.reset(token)


def find_class(module: str, name: str) -> type:
    """Saved state calls this by name, so it cannot move."""
    pickled = (_catalog.get() or {}).get((module, name))
    return getattr(importlib.import_module(module), name) if pickled is None else _load_class(pickled)


_load_class = functools.lru_cache(maxsize=1024)(pickle.loads)


class CodePickler(cloudpickle.Pickler):
    """Keeps the file names in functions."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would blank the file name that tracebacks show.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


class DataPickler(cloudpickle.Pickler):
    """Refers to the job's own classes by name, and says which Python has compiled a function."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return reduce_code(value)
        if isinstance(value, type) and _is_job_class(value):
            return find_class, (value.__module__, value.__qualname__)
        return super().reducer_override(value)


class SavedUnpickler(pickle.Unpickler):
    """Follows modules that have moved, and checks the bytecode that cloudpickle has saved with no version."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(_MOVED.get(module, module), name)
        if module.startswith("cloudpickle") and name == "_builtin_type":
            return lambda kind: load_legacy_code if kind == "CodeType" else found(kind)
        return found


def _dump_code(value: Any) -> bytes:
    buffer = io.BytesIO()
    CodePickler(buffer, _PROTOCOL).dump(value)
    return buffer.getvalue()


def _is_job_class(value: type) -> bool:
    module, name = value.__module__, value.__qualname__
    if (catalog := _catalog.get()) is not None:
        return (module, name) in catalog and find_class(module, name) is value
    return module in job_modules() and getattr(sys.modules.get(module), name, None) is value


def job_modules() -> frozenset[str]:
    """The names of the script and of the modules that it has imported from its own folder."""
    script = getattr(sys.modules["__main__"], "__file__", None)  # A notebook has none.
    return _job_modules(len(sys.modules), os.path.dirname(os.path.abspath(script)) if script else os.getcwd())


@functools.lru_cache(maxsize=1)
def _job_modules(_module_count: int, folder: str) -> frozenset[str]:
    """Find the modules imported from the job's folder, and have cloudpickle send them by value."""
    siblings = [module for name, module in list(sys.modules.items()) if _is_sibling(name, module, folder)]
    for module in siblings:
        cloudpickle.register_pickle_by_value(module)
    return frozenset(["__main__", *(module.__name__ for module in siblings)])


def _is_sibling(name: str, module: object, folder: str) -> bool:
    top = name.partition(".")[0]
    if not isinstance(module, ModuleType) or top in ("__main__", "dstream") or module.__name__ != name:
        return False
    file, stem = vars(module).get("__file__"), os.path.join(folder, top)
    return isinstance(file, str) and file.endswith(".py") and (file == f"{stem}.py" or file.startswith(stem + os.sep))
