"""`StreamingContext.getOrCreate`: a context from its checkpoint, or else from its set-up function.

It keeps a file `graph` in the checkpoint: a line of JSON that says which program it is from, then two
pickles, of the context's arguments and of its graph. It holds no state, so without it set-up is simply called.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import pickle
import threading
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dstream.api.get_or_create import saved_graph
from dstream.api.get_or_create.closure_scan import ClosureScan, checksums
from dstream.checkpoint.log import Log
from dstream.checkpoint.records import GRAPH, decode_graph, encode_graph
from dstream.core import codes, pickles
from dstream.core.clock import Clock
from dstream.core.launch import LaunchOptions
from dstream.core.messages import log
from dstream.core.settings import Settings
from dstream.core.storage import Location, Storage
from dstream.driver.retry import RetryPolicy
from dstream.rdd.context import DaskContext

if TYPE_CHECKING:
    from dstream.api.context import StreamingContext

Setup = Callable[[], "StreamingContext"]
Options = Mapping[str, Any] | None


being_set_up: ContextVar[tuple[Location, Options] | None] = ContextVar("being_set_up", default=None)
"""The checkpoint that `getOrCreate` was given, while set-up runs. Sources may need it before that returns."""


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
    active, before = list(DaskContext._active), saved_graph.snapshot(scan.objects)
    ssc = setup()
    if not isinstance(ssc, base):
        raise codes.INVALID_ARGUMENT(f"the set-up function must return its StreamingContext, not {type(ssc).__name__}.")
    if ssc._job.driver is not None:
        raise codes.INVALID_STATE("the set-up function must not start the job.", "Start what getOrCreate returns.")
    ssc._job.storage = storage
    after = saved_graph.snapshot(scan.objects)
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
        graph = saved_graph.dump(ssc, outside, scan, {"master": arguments.master, "name": app_name, **conf})
        data = encode_graph(program, pickle.dumps((arguments, graph)))
    except saved_graph.Private as why:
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
    if saved.sc is not None:
        sc = scan.objects[saved.sc] if saved.sc else DaskContext.getOrCreate()
    else:
        sc = DaskContext(scan.objects.get(saved.master_path, saved.master), saved.app_name, saved.conf)
    ssc = kind(sc, f"{saved.interval_ms}ms", partitions=saved.partitions)
    ssc._owns_sc = saved.owns_sc
    try:
        saved_graph.load(graph, ssc, scan.objects)
    except Exception as error:
        ssc.stop(stopSparkContext=saved.sc is None)
        raise codes.GRAPH_UNREADABLE(
            f"the graph that getOrCreate saved cannot be loaded: {type(error).__name__}: {error}",
            f"Delete {storage.url}/{GRAPH}. The job is then set up again, and its state is kept.",
        ) from error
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
