"""`StreamingContext.getOrCreate`: a context from its checkpoint, or else from its set-up function.

It keeps a file `graph` in the checkpoint: a line of JSON that says which program it is from, then two
pickles, of the context's arguments and of its graph. It holds no state, so without it set-up is simply called.

A recovered context must behave as one that was set up afresh would. So whatever existed before set-up, and was not
changed by it, is saved as a reference and found again in the new process; so are the context, its engine and handles.

A graph that could hold a secret is not saved at all. That is one in which the job's functions hold text that the
program does not spell out, whatever it is called and however it was got; or any value from the environment; or a
password or key that is marked as one.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import io
import pickle
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from fsspec import AbstractFileSystem

from dstream.api.dstream import DStream
from dstream.api.get_or_create.closure_scan import ClosureScan, checksums, is_private
from dstream.api.get_or_create.handles import Handle, HandlePath, is_dstreams, path_to
from dstream.checkpoint.log import Log
from dstream.checkpoint.records import GRAPH, decode_graph, encode_graph
from dstream.core import codes, pickles
from dstream.core.clock import Clock
from dstream.core.errors import JobError
from dstream.core.launch import LaunchOptions
from dstream.core.messages import log
from dstream.core.secrets import is_secret_name
from dstream.core.settings import Settings
from dstream.core.storage import Location, Storage, redact
from dstream.driver.retry import RetryPolicy
from dstream.execution.accumulators import Accumulator
from dstream.execution.broadcast import BroadcastValue
from dstream.execution.dataset import Dataset
from dstream.execution.engine import Engine
from dstream.execution.functions import function_name
from dstream.graph.captured import is_users
from dstream.graph.contracts import EngineSink, EngineSource
from dstream.graph.graph import Graph
from dstream.rdd.context import DaskContext
from dstream.rdd.rdd import RDD

if TYPE_CHECKING:
    from dstream.api.context import StreamingContext

Setup = Callable[[], "StreamingContext"]
Options = Mapping[str, Any] | None


being_set_up: ContextVar[tuple[Location, Options] | None] = ContextVar("being_set_up", default=None)
"""The checkpoint that `getOrCreate` was given, while set-up runs. Sources may need it before that returns."""


_READ_APART = (Handle, RDD, DStream)
"""A function may hold these. They have no text of the user's, except in parts that are pickled on their own."""

_INSTEAD = "Build the job without getOrCreate: StreamingContext(checkpoint=...) resumes by itself, and saves no code."


def get_or_create(
    kind: type["StreamingContext"], base: type, setup: Setup, path: Location, options: Options, launch: LaunchOptions
) -> "StreamingContext":
    """A `kind` of context from the saved graph, or else what `setup` returns, which must be a `base`."""
    require_callable(setup)
    storage, scan = Storage(launch.checkpoint or path, options), ClosureScan(setup)
    token = being_set_up.set((path, options))
    try:
        return _recover(kind, storage, scan, launch) or _create(base, setup, storage, scan)
    finally:
        being_set_up.reset(token)


@dataclasses.dataclass(frozen=True)
class _Arguments:
    """How to make the context again. `sc` is a path in the closure scan, `""` for the active one, or `None`."""

    sc: str | None
    master: Any
    master_path: str | None
    app_name: str | None
    conf: dict[str, Any]
    owns_sc: bool
    interval_ms: int
    partitions: int | None


def _create(base: type, setup: Setup, storage: Storage, scan: ClosureScan) -> "StreamingContext":
    active, before = list(DaskContext._active), _snapshot(scan.objects)
    ssc = setup()
    if not isinstance(ssc, base):
        raise codes.INVALID_ARGUMENT(f"the set-up function must return its StreamingContext, not {type(ssc).__name__}.")
    if ssc._job.driver is not None:
        raise codes.INVALID_STATE("the set-up function must not start the job.", "Start what getOrCreate returns.")
    ssc._job.storage = storage
    after = _snapshot(scan.objects)
    outside = {path: value for path, value in scan.objects.items() if before[path] == after[path]}
    paths = {id(value): path for path, value in scan.objects.items()}
    master, app_name, conf = ssc._sc._arguments
    sc_path = paths.get(id(ssc._sc), "" if ssc._sc in active else None)
    if sc_path is None and not isinstance(master, str | None) and id(master) not in paths:
        raise codes.NOT_SERIALIZABLE(
            "getOrCreate cannot recreate a Client that the set-up function has made.",
            "Make the Client before calling getOrCreate, or give DaskContext the scheduler's address.",
        )
    arguments = _Arguments(
        sc_path,
        master if isinstance(master, str) else None,
        None if isinstance(master, str | None) else paths.get(id(master)),
        app_name,
        dict(conf),
        ssc._owns_sc,
        ssc._job.interval_ms,
        ssc._partitions,
    )
    program = {"version": _version(scan), "sources": checksums(scan.modules | pickles.job_modules())}
    try:
        graph = _dump(ssc, outside, scan, {"master": arguments.master, "name": app_name, **conf})
        data = encode_graph(program, pickle.dumps((arguments, graph)))
    except _Private as why:
        log.info("getOrCreate saves no graph that could hold a secret, so this job is set up at each start: %s", why)
        data = None

    def save(driver: object) -> None:
        storage.delete([GRAPH])
        if data is not None:
            with contextlib.suppress(FileExistsError):  # A competing driver has saved its own.
                storage.create(GRAPH, data)

    ssc._job.on_open.append(save)
    return ssc


def _recover(
    kind: type["StreamingContext"], storage: Storage, scan: ClosureScan, launch: LaunchOptions
) -> "StreamingContext | None":
    retry_policy = RetryPolicy(Settings.load(), Clock(), threading.Event(), endless=launch.standby)
    newest = Log.newest_readable if launch.replaying else Log.newest
    data = retry_policy.run("reading the checkpoint", lambda: newest(Log(storage)) and storage.find(GRAPH))
    if launch.resets or not data:
        return None
    if (parts := decode_graph(data)) is None:
        log.info("the saved graph is damaged or from an earlier release, so the job is set up again; its state is kept")
        return None
    program, pickled = parts
    if program["version"] != _version(scan) or program["sources"] != checksums(program["sources"]):
        log.info("the job's source or arguments have changed, or dstream has, so it is set up again; its state is kept")
        return None
    saved, graph = pickle.loads(pickled)
    alike = (each for each in DaskContext._active if each._arguments[:2] == (saved.master, saved.app_name))
    live = [] if saved.owns_sc else list(alike)
    if saved.sc is not None:
        sc = scan.objects[saved.sc] if saved.sc else DaskContext.getOrCreate()
    elif live and saved.master_path is None:  # As in PySpark, where a process has only one.
        sc = live[-1]
    else:
        sc = DaskContext(scan.objects.get(saved.master_path, saved.master), saved.app_name, saved.conf)
    ssc = kind(sc, f"{saved.interval_ms}ms", partitions=saved.partitions)
    ssc._owns_sc = saved.owns_sc
    try:
        loaded = _GraphUnpickler(graph, _references(ssc, scan.objects)).load()
    except Exception as error:
        ssc.stop(stopSparkContext=saved.sc is None and sc not in live)
        raise codes.GRAPH_UNREADABLE(
            f"the graph that getOrCreate saved cannot be loaded: {type(error).__name__}: {error}",
            f"Delete {storage.url}/{GRAPH}. The job is then set up again, and its state is kept.",
        ) from error
    ssc._job.outputs, ssc._job.on_close, ssc._recent = loaded["outputs"], loaded["on_close"], loaded["recent"]
    ssc._listeners.added, ssc._listeners.streams = loaded["listeners"]
    return ssc


def _version(scan: ClosureScan) -> str:
    """Pickled code fits only the code that made it, and two builds of dstream may bear one version."""
    return " ".join([scan.version, _own_checksum(), importlib.metadata.version("cloudpickle")])


@functools.cache
def _own_checksum() -> str:
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    checksum = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    return f"{importlib.metadata.version('dask-dstream')}+{checksum}"


def require_callable(setup: object) -> None:
    """Refuse what is no function, with the error that PySpark raises."""
    if not callable(setup):
        raise TypeError(f"setupFunc must be a function that returns a StreamingContext, not {setup!r}.")


class _Private(Exception):
    """The graph may hold a secret. The message says where, and never what."""


def _snapshot(objects: Mapping[str, Any]) -> dict[str, bytes | None]:
    """The content of each object, to tell later whether set-up has changed it. `None` if it cannot be pickled."""

    def content(value: Any) -> bytes | None:
        try:
            _ContentPickler(buffer := io.BytesIO()).dump(value)
        except Exception:
            return None
        return buffer.getvalue()

    return {path: content(value) for path, value in objects.items()}


def _dump(ssc: "StreamingContext", outside: Mapping[str, Any], scan: ClosureScan, settings: Mapping[str, Any]) -> bytes:
    """Pickle what set-up has added to a context, unless it is `_Private`."""
    for path in scan.private:
        raise _Private(f"{re.split('[.:]', path)[-1]} is not spelled out in the program")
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
    except (JobError, _Private):
        raise
    except Exception as error:
        raise codes.NOT_SERIALIZABLE(f"getOrCreate cannot pickle the job's functions: {error}", _INSTEAD) from error
    for holder in pickler.holders:
        raise _Private(f"{function_name(holder)} holds a value that is not spelled out in the program")
    return buffer.getvalue()


def _check_settings(settings: Mapping[str, Any]) -> None:
    """Settings are `_Private` if there is a password or key among them, or in a URL there."""
    if any(_secrets(settings, set())):
        raise _Private("a connector or a setting has a password or key")


def _references(ssc: "StreamingContext", outside: Mapping[str, Any]) -> dict[str, Any]:
    job = ssc._job
    own = {"ssc": ssc, "sc": ssc._sc, "job": job, "listeners": ssc._listeners, "checkpoint": job.storage}
    # Our own code compares formats and sentinels by identity.
    constants = {
        f"{module}:{name}": value
        for module in list(sys.modules)
        if module.startswith("dstream.")
        for name, value in vars(sys.modules[module]).items()
        if type(value) is object or is_dstreams(value)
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
            raise _Private(f"it holds the value of the environment variable or argument {names[0]}")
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
    if callable(value) and not isinstance(value, type) and not is_dstreams(value):
        return value
    return value if is_users(type(value)) else None


def _blank(kind: type) -> Any:
    """Unlike `object.__new__`, this is our own function, so it is not taken for one that may hold a secret."""
    return object.__new__(kind)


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
        elif is_dstreams(value) and not isinstance(value, Dataset):
            yield from _secrets(getattr(value, "__dict__", None), seen)
