"""A new checkpoint that begins with one commit of another, and shares nothing with it.

`epochs/0` is created first, which claims the folder, and `job` last. Until then the folder is a checkpoint that is
partly copied, which nothing opens. The copy has a new job id, so its sinks take the old job's output for another's.
"""

import contextlib
import dataclasses
import json
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

from dstream.checkpoint.log import COMMITS, EPOCHS, JOB, PLANS, PUBLISHED, REJECTED, entry
from dstream.checkpoint.records import GRAPH, Commit, Json, Plan, decode_graph, encode
from dstream.connectors.staged import STAGED
from dstream.core import codes
from dstream.core.clock import Ids
from dstream.core.storage import Storage
from dstream.core.task import batch_of
from dstream.history.rejected import read_rejected, rejected_files
from dstream.history.retained import Cleaned, Retained, files_in, in_use, require_unused

_CLAIM = entry(EPOCHS, 0)
_ATTEMPTS = 5
_COPIES_AT_ONCE = 4


class Checksums:
    """Checks the files that a savepoint copies, without the job that wrote them.

    Whatever saves a file's name keeps its CRC-32 beside it, in the same list or dict. That of a window's pack is in the
    pack's index, which is a JSON file. Staged rows of formats 1 and 2 have none, and nor do staged files that no
    receipt names, which are never read.
    """

    def __init__(self) -> None:
        self._beside: dict[str, set[int]] = defaultdict(set)

    def learn(self, value: Json) -> None:
        """Take in a step's saved value, or a plan's inputs."""
        stack = [value]
        while stack:
            if isinstance(item := stack.pop(), dict | list):
                stack += (members := list(item.values() if isinstance(item, dict) else item))
                numbers = [member for member in members if isinstance(member, int)]
                for name in (member for member in members if isinstance(member, str)):
                    self._beside[name].update(numbers)

    def verify(self, name: str, data: bytes) -> bool:
        """Whether a file is as it was written. JSON files must come first, since they hold more checksums."""
        if name.startswith(f"{STAGED}/") and len(self._beside[name]) < 2:  # At most its partition: no checksum.
            return not self._beside[name] or _is_arrow_stream(data)
        if zlib.crc32(data) not in self._beside[name]:
            return False
        if name.endswith(".json"):
            self.learn(json.loads(data))
        return True


def _is_arrow_stream(data: bytes) -> bool:
    try:
        pa.ipc.open_stream(data).read_all().validate(full=True)
    except (pa.ArrowException, OSError, UnicodeError):
        return False
    return True


class Copy:
    """A checkpoint in the making. It becomes one with `complete`."""

    def __init__(self, source: Retained, target: Storage) -> None:
        self._source, self.storage = source, target
        self._copied: set[str] = set()
        require_unused(target, source.storage)
        try:
            target.create(_CLAIM, b"")
        except FileExistsError:
            raise in_use(target) from None

    def add(self, names: Iterable[str], checksums: Checksums | None = None) -> None:
        """Copy those of the source's files that are not here yet. Raises `FileNotFoundError`.

        A replay needs no `checksums`, since it checks each file as it reads it.
        """

        def copy(name: str) -> None:
            data = self._source.storage.read(name)
            if checksums and not checksums.verify(name, data):
                raise codes.CHECKPOINT_CORRUPT(
                    f"{self._source.storage.url}/{name} is damaged: it does not match its checksum.",
                    f"Restore it from a copy, or choose a --batch before {batch_of(name)}, in which it was written.",
                )
            self.write(name, data)

        if wanted := sorted(set(names) - self._copied):
            with ThreadPoolExecutor(_COPIES_AT_ONCE, "dstream-copy") as pool:
                list(pool.map(copy, [name for name in wanted if name.endswith(".json")]))
                list(pool.map(copy, [name for name in wanted if not name.endswith(".json")]))

    def write(self, name: str, data: bytes) -> None:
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
            raise in_use(self.storage) from None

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
    copy, checksums = Copy(source, target), Checksums()
    with copy.undone_on_error():
        checksums.learn([step.value for step in commit.steps.values()])
        with source.reading(commit.batch):
            copy.add(commit.files - {commit.pool}, checksums)
            if plan := source.plan(commit.batch):  # Batch 0 can be replayed with no commit before it.
                _add_plan(copy, plan, checksums, with_files=not commit.batch)
        for name, data in rejected_files(source, commit):
            read_rejected(source, name, data)
            copy.write(f"{REJECTED}/{name}", data)
        if (graph := source.storage.find(GRAPH)) and decode_graph(graph):
            copy.write(GRAPH, graph)
        # Before the look below: if cleaning takes one of these, the batch is published by then.
        staged = (f"{STAGED}/{name}" for name in source.storage.list(STAGED) if batch_of(name) == commit.batch)
        with contextlib.suppress(FileNotFoundError):
            copy.add(() if _is_published(source, commit) else staged, checksums)
        first = without_receipts(commit) if _is_published(source, commit) else commit
        # A batch that was planned and has no commit that can be read may hold input that exists nowhere else.
        if (newest := source.newest()) and newest.batch == commit.batch and (plan := source.plan(commit.batch + 1)):
            with source.reading(commit.batch):
                _add_plan(copy, plan, checksums, with_files=True)
        copy.complete(dataclasses.replace(_with_backfill(first), author=commit.author or source.job))
    return first


def _with_backfill(commit: Commit) -> Commit:
    """The commit, with a backfill due to each upsert sink, as after an edit, since its table may be empty now."""
    written = {name: step for name, step in commit.steps.items() if step.base == "written" and step.value}
    stale = {name: dataclasses.replace(step, value={**step.value, "recipe": None}) for name, step in written.items()}
    return dataclasses.replace(commit, steps={**commit.steps, **stale})


def _is_published(source: Retained, commit: Commit) -> bool:
    """Whether that is certain. If not, the new job publishes the batch under the old id, where a repeat is harmless."""
    proofs = (entry(PLANS, commit.batch + 1), entry(PUBLISHED, commit.batch))
    return any(map(source.storage.exists, proofs)) or source.last_batch() > commit.batch


def _add_plan(copy: Copy, plan: Plan, checksums: Checksums, *, with_files: bool) -> None:
    checksums.learn(plan.inputs)
    copy.add(files_in(plan.inputs) if with_files else (), checksums)
    copy.write(entry(PLANS, plan.batch), encode(plan))
