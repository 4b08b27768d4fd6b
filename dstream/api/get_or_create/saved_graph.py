"""A job's graph as a pickle, from which a context is made again without calling its set-up function.

The copy must behave as a context that was set up afresh would. So whatever existed before set-up, and was not changed
by it, is saved as a reference and found again in the new process; so are the context, its engine and handles.

A graph that could hold a secret is not saved at all. That is one in which the job's functions hold text that the
program does not spell out, whatever it is called and however it was got; or any value from the environment; or a
password or key that is marked as one.
"""

import functools
import io
import pickle
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from fsspec import AbstractFileSystem

from dstream.api.dstream import DStream
from dstream.api.get_or_create.closure_scan import ClosureScan, is_private
from dstream.api.get_or_create.handles import Handle, HandlePath, path_to
from dstream.core import codes, pickles
from dstream.core.errors import JobError
from dstream.core.secrets import is_secret_name
from dstream.core.storage import Storage, redact
from dstream.execution.accumulators import Accumulator
from dstream.execution.broadcast import BroadcastValue
from dstream.execution.dataset import Dataset
from dstream.execution.engine import Engine
from dstream.execution.functions import function_name
from dstream.graph.captured import is_users
from dstream.graph.contracts import EngineSink, EngineSource
from dstream.graph.graph import Graph
from dstream.rdd.rdd import RDD

if TYPE_CHECKING:
    from dstream.api.context import StreamingContext

_READ_APART = (Handle, RDD, DStream)
"""A function may hold these. They have no text of the user's, except in parts that are pickled on their own."""

_INSTEAD = "Build the job without getOrCreate: StreamingContext(checkpoint=...) resumes by itself, and saves no code."


class Private(Exception):
    """The graph may hold a secret. The message says where, and never what."""


def snapshot(objects: Mapping[str, Any]) -> dict[str, bytes | None]:
    """The content of each object, to tell later whether set-up has changed it. `None` if it cannot be pickled."""

    def content(value: Any) -> bytes | None:
        try:
            _ContentPickler(buffer := io.BytesIO()).dump(value)
        except Exception:
            return None
        return buffer.getvalue()

    return {path: content(value) for path, value in objects.items()}


def dump(ssc: "StreamingContext", outside: Mapping[str, Any], scan: ClosureScan, settings: Mapping[str, Any]) -> bytes:
    """Pickle what set-up has added to a context, unless it is `Private`."""
    for path in scan.private:
        raise Private(f"{re.split('[.:]', path)[-1]} is not spelled out in the program")
    _check_settings(settings)
    job, buffer = ssc._job, io.BytesIO()
    graph = {
        "nodes": Graph(job.outputs).nodes,  # Parents first, so that a long chain of steps needs no deep recursion.
        "accumulators": job.engine.accumulators.all(),
        "outputs": job.outputs,
        "on_close": job.on_close,
        "listeners": (ssc._listeners.added, ssc._listeners.streams),
        "recent": ssc._recent,
        "settings": settings,  # Only to be checked with the rest.
    }
    try:
        (pickler := _GraphPickler(buffer, ssc, outside, scan)).dump(graph)
    except (JobError, Private):
        raise
    except Exception as error:
        raise codes.NOT_SERIALIZABLE(f"getOrCreate cannot pickle the job's functions: {error}", _INSTEAD) from error
    for holder in pickler.holders:
        raise Private(f"{function_name(holder)} holds a value that is not spelled out in the program")
    return buffer.getvalue()


def load(data: bytes, ssc: "StreamingContext", outside: Mapping[str, Any]) -> None:
    """Fill a new context with what `dump` saved."""
    graph = _GraphUnpickler(data, _references(ssc, outside)).load()
    ssc._job.outputs, ssc._job.on_close, ssc._recent = graph["outputs"], graph["on_close"], graph["recent"]
    ssc._listeners.added, ssc._listeners.streams = graph["listeners"]


def _check_settings(settings: Mapping[str, Any]) -> None:
    """Settings are `Private` if there is a password or key among them, or in a URL there."""
    if any(_secrets(settings, set())):
        raise Private("a connector or a setting has a password or key")


def _references(ssc: "StreamingContext", outside: Mapping[str, Any]) -> dict[str, Any]:
    job = ssc._job
    own = {"ssc": ssc, "sc": ssc._sc, "job": job, "listeners": ssc._listeners, "checkpoint": job.storage}
    # Our own code compares formats and sentinels by identity.
    constants = {
        f"{module}:{name}": value
        for module in list(sys.modules)
        if module.startswith("dstream.")
        for name, value in vars(sys.modules[module]).items()
        if type(value) is object or type(value).__module__.startswith("dstream.")
    }
    return {**outside, **constants, **own, "engine": job.engine, "executor": job.engine.executor}


class _ContentPickler(pickles.DataPickler):
    """A handle stays the program's own whatever set-up does to it, and so does what holds it."""

    def reducer_override(self, value: Any) -> Any:
        return (int, (id(value),)) if isinstance(value, Handle) else super().reducer_override(value)


class _GraphPickler(pickles.DataPickler, pickles.CodePickler):
    def __init__(
        self, file: io.BytesIO, ssc: "StreamingContext", outside: Mapping[str, Any], scan: ClosureScan
    ) -> None:
        super().__init__(file)
        self._engine, self._outside = ssc._job.engine, outside
        self.holders: list[Any] = []
        self._handle_paths: dict[Handle, HandlePath | None] = {}
        self._paths: dict[int, list[str]] = {}
        for path, value in _references(ssc, outside).items():
            self._paths.setdefault(id(value), []).append(path)
        self._reader = scan.reader(skip=lambda value: id(value) in self._paths or isinstance(value, _READ_APART))

    def persistent_id(self, value: Any) -> list[str] | HandlePath | None:
        if isinstance(value, str | bytes) and (names := self._reader.variables_in(value)):
            raise Private(f"it holds the value of the environment variable or argument {names[0]}")
        if isinstance(value, Handle):
            if value not in self._handle_paths:
                self._handle_paths[value] = path_to(value, self._outside)
            return self._handle_paths[value]
        return None if value is None else self._paths.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, EngineSource | EngineSink | Storage):
            _check_settings(vars(value))
        if is_private(self._reader, _users_part(value)):
            self.holders.append(value)
        if isinstance(value, Accumulator):
            return _accumulator, (self._engine, value.aid, value.value, value.accum_param)
        if isinstance(value, BroadcastValue):
            return Engine.broadcast_value, (self._engine, value.value)
        if isinstance(value, Dataset):
            return _blank, (type(value),), {**vars(value), "held": None if value.held is None else {}}
        if isinstance(value, RDD):
            return _blank, (type(value),), vars(value)
        return super().reducer_override(value)


class _GraphUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, references: Mapping[str, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._references = references

    def persistent_load(self, paths: list[str] | HandlePath) -> Any:
        if isinstance(paths, HandlePath):
            return paths.follow(self._references)
        for path in paths:
            if path in self._references:
                return self._references[path]
        module, _, name = paths[-1].partition(":")
        return self.find_class(module, name)  # In a module that only set-up imported.


def _users_part(value: Any) -> Any:
    """What the job's own code has put into an object of the graph."""
    if isinstance(value, BroadcastValue | Accumulator):
        return value.value
    code = value.func if isinstance(value, functools.partial) else value
    if isinstance(code, FunctionType | MethodType | type) and str(code.__module__).startswith("dstream."):
        return None
    if callable(value) and not isinstance(value, type) and not type(value).__module__.startswith("dstream."):
        return value
    return value if is_users(type(value)) else None


def _blank(kind: Callable[..., Any]) -> Any:
    return object.__new__(kind)  # type: ignore[arg-type]


def _accumulator(engine: Engine, aid: str, value: Any, param: Any) -> Accumulator[Any]:
    made_before = [accumulator for accumulator in engine.accumulators.all() if accumulator.aid == aid]
    return made_before[0] if made_before else engine.accumulators.adopt(Accumulator(aid, value, param))


def _secrets(value: Any, seen: set[int]) -> Iterator[bool]:
    """Look through a connector's settings, but not its data or the user's functions."""
    if isinstance(value, str):
        yield redact(value) != value and bool(re.search(r"://[^/]*:[^/]*@|\?.*(sig|passw|token|key)", value, re.I))
    elif id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, Mapping):
            for key, item in value.items():
                yield isinstance(item, str | bytes | dict) and bool(item) and key != "key" and is_secret_name(str(key))
                yield from _secrets(item, seen)
        elif isinstance(value, AbstractFileSystem):
            yield from _secrets(value.storage_options, seen)
        elif type(value).__module__.startswith("dstream.") and not isinstance(value, Dataset):
            yield from _secrets(getattr(value, "__dict__", None), seen)
