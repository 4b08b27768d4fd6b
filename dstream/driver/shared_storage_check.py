"""The checks that each worker sees the driver's checkpoint, input and output, and not other folders at those paths.

The driver picks files that it can see, and the worker looks for them. A worker that joins later is asked the same.
"""

import functools
from collections.abc import Callable

from dstream.checkpoint.log import EPOCHS, Log, entry
from dstream.checkpoint.writer import Writer
from dstream.connectors.files.sink.staging import OPENED, StagedSink, staging
from dstream.connectors.files.source import FileSource
from dstream.core.errors import Unavailable
from dstream.core.storage import Storage
from dstream.execution.executors import Check, Executor
from dstream.graph.graph import Graph
from dstream.graph.sink import SinkNode
from dstream.graph.source import SourceNode

_PROBES = 8


class SharedStorageCheck:
    """One job's checks. Each `require` raises `JobError` if a present worker fails it; if `lenient`, only if all do."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._names = executor, set[str]()
        self.lenient = False

    def require_checkpoint(self, writer: Writer) -> None:
        """A copy has the job's id, but not the epoch that this driver has just made."""
        self.require_epoch(writer.storage, writer.job, writer.epoch)

    def require_epoch(self, storage: Storage, job: str, epoch: int) -> None:
        """Before this driver has an epoch, another's must do."""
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
