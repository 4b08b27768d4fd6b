"""What sinks that write files share: a hidden folder where output waits for its commit, and the checks at the start.

`.dstream/<job>/` holds three kinds of file, none of which matches a glob for data:

- `<unique name>.staged`, output that a receipt may name;
- `<batch>-published`, written before that batch's files appear. Cleaning keeps the newest;
- `opened`, by which a worker knows that it sees the driver's folder.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from dstream.core import codes
from dstream.core.errors import StorageRefused
from dstream.core.storage import Location, Storage
from dstream.core.task import Task, batch_of
from dstream.graph.contracts import EngineSink

STAGED = "staged"
OPENED = "opened"
_PUBLISHED = "published"

_seen_on_s3: set[tuple[str, str]] = set()
"""Unlike a mount, a bucket does not turn into another, so a process asks only once."""


def staging(job: str, name: str = "") -> str:
    """A job's hidden folder, or a file in it."""
    return f".dstream/{job}/{name}".rstrip("/")


def is_hidden(name: str) -> bool:
    """Whether readers of a folder pass over this base name."""
    return name.startswith((".", "_"))


class StagedSink(EngineSink):
    """A sink whose tasks write whole files, which the driver then moves into place."""

    def __init__(self, folder: Location, options: Mapping[str, Any] | None, if_exists: str) -> None:
        if if_exists not in ("fail", "append"):
            raise codes.INVALID_ARGUMENT(f'ifExists must be "fail" or "append", not {if_exists!r}.')
        self.storage, self._appends = Storage(folder, options), if_exists == "append"

    @abstractmethod
    def foreign(self, job: str) -> str | None:
        """The name of some output here that `job` did not write. It is asked only of a sink with no past."""

    def open(self, job: str, next_batch: int, resumed: bool) -> None:
        try:
            names = self.storage.list(staging(job))
            self._refuse_later_output(job, names, next_batch)
            if not (resumed or self._appends) and (found := self.foreign(job)) is not None:
                raise codes.OUTPUT_EXISTS(
                    f"{self.storage.url} holds output that this job did not write, such as {found}.",
                    'Use the checkpoint that wrote it, or another path. To add to it, pass ifExists="append".',
                )
            if OPENED not in names:
                self.storage.write(staging(job, OPENED), b"")
        except (FileExistsError, FileNotFoundError, NotADirectoryError, StorageRefused) as error:
            raise codes.WRITE_FAILED(f"{self.storage.url} cannot be used as a folder for output: {error}") from error

    def abort(self, job: str, is_aborted: Callable[[str], bool]) -> None:
        self.storage.delete(staging(job, name) for name in self.storage.list(staging(job)) if is_aborted(name))

    def clean(self, job: str, batch: int) -> None:
        names = self.storage.list(staging(job))
        kept = _newest_mark(names)
        done = (name for name in names if (number := batch_of(name)) is not None and number <= batch)
        self.storage.delete(staging(job, name) for name in done if name != kept)

    def check_shared(self, task: Task) -> None:
        """Before staging. A file that the driver could not find would be taken for one that is published already."""
        if (place := (self.storage.url, task.batch.job)) in _seen_on_s3:
            return
        if not self.storage.exists(staging(task.batch.job, OPENED)):
            raise codes.OUTPUT_MISSING(
                f"{self.storage.url} was removed while the job ran, or a worker sees another folder at that path.",
                "Start the job again. On a cluster, output must be on storage that every worker shares, such as S3.",
            )
        if self.storage.on_s3:
            _seen_on_s3.add(place)

    def move(self, job: str, batch: int, moves: list[tuple[str, str]]) -> None:
        """Publish staged files. The mark need not be durable, since recovery publishes the batch again."""
        self.storage.write(staging(job, f"{batch:010}-{_PUBLISHED}"), b"", durable=False)
        self.storage.publish(moves)

    def _refuse_later_output(self, job: str, names: list[str], next_batch: int) -> None:
        if (reached := batch_of(_newest_mark(names))) is not None and reached >= next_batch:
            raise codes.STALE_CHECKPOINT(
                f"{self.origin} has this job's output up to batch {reached}, but the checkpoint would go on from "
                f"batch {next_batch}. It seems to be an old copy, and would write those rows twice.",
                f"Use the newest checkpoint, or another path. Or delete the output from batch {next_batch} on, "
                f"and {self.storage.url}/{staging(job)}",
            )


def _newest_mark(names: list[str]) -> str:
    return max((name for name in names if name.endswith(_PUBLISHED)), default="")
