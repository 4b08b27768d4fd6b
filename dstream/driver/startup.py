"""Opening a job: preflight checks, taking the checkpoint from any other driver, and recovery.

Taking the checkpoint fences the driver that has it, so whatever would refuse the start must do so first. The preflight
never writes to the checkpoint, publishes, or reads input. Nothing rests on it either: the other driver may commit at
any moment, so recovery checks everything again under its own epoch.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dstream.checkpoint.log import COMMITS, EPOCHS, Log, entry
from dstream.checkpoint.records import Commit
from dstream.checkpoint.writer import Writer
from dstream.connectors.files.sink.staging import OPENED, StagedSink, staging
from dstream.connectors.files.source import FileSource
from dstream.core.clock import Clock
from dstream.core.errors import CheckpointError, Unavailable
from dstream.core.launch import LaunchOptions
from dstream.core.settings import Settings
from dstream.core.storage import Storage
from dstream.driver.background import Background
from dstream.driver.driver import Driver
from dstream.driver.failover import LeaseHeartbeat, Standby, look
from dstream.driver.resume import check_replans, check_saved_sinks, resume
from dstream.driver.retry import RetryPolicy
from dstream.execution.engine import Engine
from dstream.execution.executors import Check, Executor
from dstream.graph.graph import Graph
from dstream.graph.observer import Observer
from dstream.graph.sink import SinkNode
from dstream.graph.source import SourceNode

_PROBES = 8


class SharedStorageCheck:
    """Checks that each worker sees the driver's checkpoint, input and output, and not other folders at those paths.

    The driver picks files that it can see, and the worker looks for them. A worker that joins later is asked the same.
    Each `require` raises `JobError` if a present worker fails it; if `lenient`, only if all do.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor, self._names = executor, set[str]()
        self.lenient = False

    def require_checkpoint(self, storage: Storage, job: str, epoch: int) -> None:
        """A copy has the job's id, but not the newest epoch: this driver's own, or before it has one, another's."""
        check = functools.partial(_sees_checkpoint, storage, job, epoch)
        self._require("checkpoint", lambda: check)

    def require_folders(self, graph: Graph, job: str) -> None:
        """Once the sinks have been opened."""
        inputs = [n.source.storage for n in graph.of_kind(SourceNode) if isinstance(n.source, FileSource)]
        outputs = [n.sink.storage for n in graph.of_kind(SinkNode) if isinstance(n.sink, StagedSink)]

        def prepare() -> Check:
            wanted = [("input", storage, _probe_names(storage)) for storage in inputs]
            wanted += [("output", storage, [staging(job, OPENED)]) for storage in outputs]
            return functools.partial(_sees_folders, wanted)

        if inputs or outputs:
            self._require("folders", prepare)

    def close(self) -> None:
        """Withdraw the checks, as the executor may go on to run other jobs."""
        while self._names:
            self._executor.require(self._names.pop(), None)

    def _require(self, what: str, prepare: Callable[[], Check]) -> None:
        self._names.add(name := f"{what}-{id(self)}")
        self._executor.require(name, prepare, lenient=self.lenient)


def _probe_names(storage: Storage) -> list[str]:
    """Some names in the folder, of which one should outlast the check; else the path itself, if it exists."""
    if "http" in storage.fs.protocol or not storage.exists(""):
        return []
    return (storage.list()[-_PROBES:] if storage.fs.isdir(storage.path("")) else []) or [""]


def _sees_checkpoint(storage: Storage, job: str, epoch: int) -> str | None:
    return _refusal("checkpoint", storage, lambda: Log(storage).job() == job and storage.exists(entry(EPOCHS, epoch)))


def _sees_folders(wanted: list[tuple[str, Storage, list[str]]]) -> str | None:
    for role, storage, names in wanted:
        if names and (refusal := _refusal(role, storage, functools.partial(any, map(storage.exists, names)))):
            return refusal
    return None


def _refusal(role: str, storage: Storage, sees: Callable[[], bool]) -> str | None:
    try:
        if sees():
            return None
        cause = "."
    except Unavailable:
        raise
    except Exception as error:
        cause = f": {type(error).__name__}: {error}"
    return (
        f"cannot see the {role} at {storage.url}{cause}\n"
        f"  On a cluster, the {role} must be on storage that every worker shares and may use, such as NFS or S3."
    )


@dataclass
class Startup:
    """One opening of a job. Its `heartbeat` goes on for as long as the driver that it made has the checkpoint."""

    graph: Graph
    log: Log
    engine: Engine
    settings: Settings
    clock: Clock
    interval_ms: int
    observers: Sequence[Observer]
    launch: LaunchOptions
    retry_policy: RetryPolicy
    background: Background
    storage_check: SharedStorageCheck

    def __post_init__(self) -> None:
        self.standby: Standby | None = None
        self.heartbeat = LeaseHeartbeat(self.retry_policy, self.background)

    def run(self, stop: threading.Event, *, is_first: bool, is_temporary: bool) -> Driver | None:
        """The recovered driver, or `None` for a standby that was stopped before its turn came."""
        retrying, ids = functools.partial(self.retry_policy.run, "the start"), self.engine.executor.ids
        if self.launch.standby:
            self.standby = Standby(self.log, self.graph, self.settings.takeover_ms, self.launch)
            try:
                writer = self.standby.take_over(self.clock, ids, stop)
            finally:
                self.standby = None
        else:
            retrying(lambda: check_saved_sinks(self.graph, self.log, self.launch))
            if is_first:
                retrying(self._preflight)
            writer = retrying(lambda: Writer(self.log.storage, ids, self.settings.takeover_ms))
        if writer is None:
            return None
        if not is_temporary:
            self.heartbeat.hold(writer, self.settings.takeover_ms)
        try:
            with contextlib.ExitStack() as on_failure:
                driver = retrying(lambda: self._recover(writer))
                on_failure.callback(driver.close)
                retrying(lambda: self.storage_check.require_folders(self.graph, writer.job))
                on_failure.pop_all()
        except BaseException as error:
            self.heartbeat.end(release=isinstance(error, Exception) and not isinstance(error, Unavailable))
            raise
        return driver

    def _recover(self, writer: Writer) -> Driver:
        self.storage_check.lenient = (self.launch.standby and writer.epoch > 1) or self._has_run_on_a_cluster()
        self.storage_check.require_checkpoint(writer.storage, writer.job, writer.epoch)
        parts = self.graph, self.engine, writer, self.settings, self.clock, self.interval_ms, self.launch
        return Driver(*parts, self.observers, self.retry_policy, self.background)

    def _preflight(self) -> None:
        if (seen := look(self.log, None)).is_vacant or (job := self.log.job()) is None:
            return
        with contextlib.ExitStack() as on_failure:  # The checks open connections that no driver would close.
            for sink in self.graph.of_kind(SinkNode):
                on_failure.callback(sink.sink.close)
            for source in self.graph.of_kind(SourceNode):
                on_failure.callback(source.source.close)
            self.storage_check.lenient = self._has_run_on_a_cluster()
            self.storage_check.require_checkpoint(self.log.storage, job, seen.epoch)
            self._check_steps(job, self._newest())
            self.storage_check.require_folders(self.graph, job)
            on_failure.pop_all()

    def _newest(self) -> Commit | None:
        newest = self.log.numbers(COMMITS)[-1:]
        try:
            return self.log.newest_if_whole()
        except CheckpointError:  # What looks like damage may be a later batch's cleanup.
            if self.log.numbers(COMMITS)[-1:] == newest:
                raise
            return self.log.newest()

    def _check_steps(self, job: str, commit: Commit | None) -> None:
        following, plan, storage = commit.batch + 1 if commit else 0, None, self.log.storage
        with contextlib.suppress(FileNotFoundError):
            plan = self.log.plan(following)
        resets, replans = self.launch.resets, self.launch.replans
        claims, _, dropped = resume(self.graph, storage, commit, plan, resets, replans)
        check_replans([each for each in replans if each[1] >= following], following, dropped)
        for source in self.graph.of_kind(SourceNode):
            source.source.check(claims.saved[source].value if source in claims.saved else None)
        is_savepoint = bool(commit and commit.author)
        for node in self.graph.of_kind(SinkNode):
            node.sink.attach(claims.names[node], storage)
            node.sink.check(job, resumed=node in claims.saved and not is_savepoint)

    def _has_run_on_a_cluster(self) -> bool:
        """Such a job is not kept down by one unfit worker. A new one is told at once."""
        return self.engine.executor.remote and bool(self.log.numbers(COMMITS))
