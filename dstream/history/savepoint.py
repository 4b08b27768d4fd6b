"""A new checkpoint that begins with one commit of another, and shares nothing with it.

`epochs/0` is created first, which claims the folder, and `job` last. Until then the folder is a checkpoint that is
partly copied, which nothing opens. The copy has a new job id, so its sinks take the old job's output for another's.
"""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from dstream.checkpoint.log import COMMITS, EPOCHS, JOB, PLANS, PUBLISHED, REJECTED, entry
from dstream.checkpoint.records import Commit, encode
from dstream.connectors.staged import STAGED
from dstream.core.errors import OutputError
from dstream.core.storage import Storage
from dstream.core.task import batch_of
from dstream.core.world import Ids
from dstream.history.rejected import rejected_files
from dstream.history.retained import Cleaned, Retained, files_in

_GRAPH = "graph"
_CLAIM = entry(EPOCHS, 0)
_ATTEMPTS = 5
_COPIES_AT_ONCE = 4


class Copy:
    """A checkpoint in the making. It becomes one with `complete`."""

    def __init__(self, source: Retained, target: Storage) -> None:
        self._source, self.storage = source, target
        self._copied: set[str] = set()
        require_unused(target, source.storage)
        try:
            target.create(_CLAIM, b"")
        except FileExistsError:
            raise _in_use(target) from None

    def add(self, names: Iterable[str]) -> None:
        """Copy those of the source's files that are not here yet. Raises `FileNotFoundError`."""
        if wanted := sorted(set(names) - self._copied):
            with ThreadPoolExecutor(_COPIES_AT_ONCE, "dstream-copy") as pool:
                list(pool.map(lambda name: self.write(name, self._source.storage.read(name)), wanted))

    def write(self, name: str, data: bytes) -> None:
        """Add one file."""
        self._copied.add(name)
        self.storage.write(name, data)

    def complete(self, commit: Commit | None) -> None:
        """Begin with `commit`, whose files are here, or else with nothing."""
        if commit:
            first = dataclasses.replace(commit, epoch=0, oldest=commit.batch, merges=[], rejected_files=[], pool=None)
            self.write(entry(COMMITS, commit.batch), encode(first))
        try:
            self.storage.create(JOB, encode({"id": Ids().draw()}))
        except FileExistsError:  # A job was started there just as the folder was claimed.
            raise _in_use(self.storage) from None

    @contextlib.contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Leave the folder free for another try."""
        try:
            yield
        except BaseException:
            with contextlib.suppress(OSError):
                if not self.storage.exists(JOB):
                    self.storage.delete([*self._copied, _CLAIM])
                    for folder in {name.rpartition("/")[0] for name in (*self._copied, _CLAIM) if "/" in name}:
                        with contextlib.suppress(OSError):
                            self.storage.fs.rmdir(self.storage.path(folder))
            raise


def require_unused(target: Storage, checkpoint: Storage) -> None:
    """Refuse a destination that holds anything, or that lies within the checkpoint."""
    if is_within(target.url, checkpoint.url):
        raise OutputError(f"{target.url} is inside the checkpoint, which is only read.", "Choose another folder.")
    try:
        if target.list() or (target.exists("") and not target.fs.isdir(target.path(""))):
            raise _in_use(target)
    except NotADirectoryError:
        raise _in_use(target) from None


def is_within(url: str, folder: str) -> bool:
    """Whether `url` is `folder`, or lies inside it."""
    url, folder = (text if "://" in text else os.path.realpath(text) for text in (url, folder))
    return f"{url}/".startswith(f"{folder.rstrip('/')}/")


def without_receipts(commit: Commit) -> Commit:
    """The commit, with nothing left for its sinks to publish."""
    sinks = {name: step for name, step in commit.steps.items() if step.role == "sink"}
    emptied = {name: dataclasses.replace(step, value=[], files=[]) for name, step in sinks.items()}
    return dataclasses.replace(commit, steps={**commit.steps, **emptied})


def savepoint(source: Retained, target: Storage, batch: int | None) -> Commit:
    """Copy the job as it was after `batch`. With none, it follows a running job's newest until a copy is whole.

    Returns the copy's commit, which has receipts only where the batch may be unpublished.
    """
    for _ in range(_ATTEMPTS - 1 if batch is None else 0):
        with contextlib.suppress(Cleaned):
            return _savepoint(source, target, source.commit())
    return _savepoint(source, target, source.commit(batch))


def _savepoint(source: Retained, target: Storage, commit: Commit) -> Commit:
    copy = Copy(source, target)
    with copy.undone_on_error():
        with source.reading(commit.batch):
            copy.add(commit.files - {commit.pool})
            plan = source.log.plan(commit.batch)
            copy.add(() if commit.batch else files_in(plan.inputs))  # Batch 0 can be replayed with no commit before it.
            copy.write(entry(PLANS, plan.batch), encode(plan))
        for file in rejected_files(source, commit):
            copy.write(f"{REJECTED}/{file.name}", file.data)
        with contextlib.suppress(FileNotFoundError):
            copy.write(_GRAPH, source.storage.read(_GRAPH))
        # Before the look below: if cleaning takes one of these, the batch is published by then.
        staged = (f"{STAGED}/{name}" for name in source.storage.list(STAGED) if batch_of(name) == commit.batch)
        with contextlib.suppress(FileNotFoundError):
            copy.add(() if _is_published(source, commit) else staged)
        first = without_receipts(commit) if _is_published(source, commit) else commit
        _add_pending_plan(source, copy, commit)
        copy.complete(dataclasses.replace(_restating(first), author=commit.author or source.job))
    return first


def _restating(commit: Commit) -> Commit:
    """The commit, with each sink that upserts owed every current row, as after an edit: its table may be empty now."""
    written = {name: step for name, step in commit.steps.items() if step.base == "written" and step.value}
    stale = {name: dataclasses.replace(step, value={**step.value, "recipe": None}) for name, step in written.items()}
    return dataclasses.replace(commit, steps={**commit.steps, **stale})


def _is_published(source: Retained, commit: Commit) -> bool:
    """Whether that is certain. If not, the new job publishes the batch under the old id, where a repeat is harmless."""
    proofs = (entry(PLANS, commit.batch + 1), entry(PUBLISHED, commit.batch))
    return any(map(source.storage.exists, proofs)) or source.commit().batch > commit.batch


def _add_pending_plan(source: Retained, copy: Copy, commit: Commit) -> None:
    """A batch that was planned and never committed may hold input that exists nowhere else."""
    if (plan := source.plan(commit.batch + 1)) and source.commit().batch == commit.batch:
        with source.reading(commit.batch):
            copy.add(files_in(plan.inputs))
        copy.write(entry(PLANS, plan.batch), encode(plan))


def _in_use(target: Storage) -> OutputError:
    return OutputError(f"{target.url} is in use: it is not an empty folder.", "Choose a new one.")
