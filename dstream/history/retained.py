"""The batches that a checkpoint retains, as a reader sees them while its job may be running.

That job can clean any old batch at any moment. So a file that is missing is damage only if its batch is still retained
after it was found missing.
"""

import bisect
import contextlib
import os
import re
from collections.abc import Iterator

from dstream.checkpoint.log import COMMITS, Log
from dstream.checkpoint.records import Commit, Json, Plan
from dstream.core import codes
from dstream.core.columns import EARLIEST
from dstream.core.errors import CheckpointError, DStreamError, OutputError
from dstream.core.messages import log
from dstream.core.storage import Storage
from dstream.core.task import FILES


class Cleaned(DStreamError):
    """A running job has cleaned a batch while it was being read."""

    code = "BATCH_CLEANED"


class Retained:
    """Making one checks that there is a checkpoint. Nothing here writes."""

    def __init__(self, storage: Storage) -> None:
        self.storage, self.log = storage, Log(storage)
        if (job := self.log.job()) is None:
            raise codes.CHECKPOINT_NOT_FOUND(f"there is no checkpoint at {storage.url}.")
        self.job, self._reported = job, set[str]()

    def newest(self) -> Commit | None:
        """The newest commit that can be read. A later one that cannot is reported."""
        commit = self.log.newest_readable()
        for number in (number for number in self.log.numbers(COMMITS) if commit is None or number > commit.batch):
            with self.passing_over_damage(), self.reading(number):
                self.log.commit(number)
        return commit

    def last_batch(self) -> int:
        """The number of the newest commit, whether or not it can be read; -1 if there is none."""
        return max(self.log.numbers(COMMITS), default=-1)

    def commit(self, batch: int | None = None) -> Commit:
        """That of a retained batch, by default the newest."""
        newest = (batch is not None and self.newest()) or self.log.newest()
        if newest is None:
            raise codes.BATCH_NOT_RETAINED(f"the job at {self.storage.url} has not committed a batch yet.")
        if batch is None or batch == newest.batch:
            return newest
        if not newest.oldest <= batch <= self.last_batch():
            raise codes.BATCH_NOT_RETAINED(
                f"batch {batch} is not retained: the checkpoint has batches {newest.oldest} to {self.last_batch()}.",
                "The setting dstream.retain keeps more." if 0 <= batch < newest.oldest else None,
            )
        with self.reading(batch):
            return self.log.commit(batch)

    def commits(self, since_ms: int | None = None, limit: int | None = None) -> Iterator[Commit]:
        """Oldest first: the first `limit` whose time is not before `since_ms`, or else the last `limit`."""
        newest = self.newest()
        numbers = range(newest.oldest, newest.batch + 1) if newest else range(0)
        if since_ms is not None:
            numbers = numbers[bisect.bisect_left(numbers, since_ms, key=self._time_ms) :][:limit]
        elif limit is not None:
            numbers = numbers[max(0, len(numbers) - limit) :]
        for number in numbers:
            with self.passing_over_damage(), self.reading(number):
                yield newest if newest and number == newest.batch else self.log.commit(number)

    def plan(self, batch: int) -> Plan | None:
        """The batch's plan, if it is there and can be read."""
        with self.passing_over_damage(), contextlib.suppress(FileNotFoundError):
            return self.log.plan(batch)
        return None

    @contextlib.contextmanager
    def passing_over_damage(self) -> Iterator[None]:
        """Around a read that the caller can do without. Each damaged file is reported once."""
        try:
            yield
        except Cleaned:
            pass
        except CheckpointError as error:
            if (cause := str(error).partition("\n")[0]) not in self._reported:
                self._reported.add(cause)
                log.warning("%s It is passed over.", cause)

    @contextlib.contextmanager
    def reading(self, batch: int) -> Iterator[None]:
        """Around reads of what a batch needs."""
        try:
            yield
        except (FileNotFoundError, CheckpointError) as error:
            if (newest := self.log.newest_readable()) and batch < newest.oldest:
                raise Cleaned(
                    f"the job at {self.storage.url} is running, and has deleted batch {batch} while it was being read. "
                    f"The oldest that it has now is {newest.oldest}.",
                    "Choose a later batch, stop the job meanwhile, or have it keep more with dstream.retain.",
                ) from None
            if isinstance(error, CheckpointError):
                raise
            raise self.log.damaged(f"{error.filename or error}, which batch {batch} needs, is missing") from None

    def _time_ms(self, batch: int) -> int:
        """A batch that is damaged counts as being at the time of the one before it."""
        with contextlib.suppress(Cleaned):
            for number in range(batch, -1, -1):
                with contextlib.suppress(CheckpointError), self.reading(number):
                    return self.log.commit(number).time_ms
        return EARLIEST


def first_replayable(newest: Commit) -> int:
    """The oldest batch that is retained along with the state before it."""
    return newest.oldest + 1 if newest.oldest else 0


def files_in(value: Json) -> set[str]:
    """The checkpoint files that a range names, such as logged input. Only positions have to list theirs."""
    if isinstance(value, dict | list):
        return set().union(*map(files_in, value.values() if isinstance(value, dict) else value))
    folder, _, name = value.partition("/") if isinstance(value, str) else ("", "", "")
    return {value} if folder == FILES and re.fullmatch(r"\d{10,}-\w+-\d+\.[\w.]+", name) else set()


def require_unused(target: Storage, checkpoint: Storage) -> None:
    """Refuse a destination that holds anything, or that lies within the checkpoint."""
    if is_within(target.url, checkpoint.url):
        raise codes.OUTPUT_EXISTS(
            f"{target.url} is inside the checkpoint, which is read-only.", "Choose another folder."
        )
    try:
        if target.list() or (target.exists("") and not target.fs.isdir(target.path(""))):
            raise in_use(target)
    except NotADirectoryError:
        raise in_use(target) from None


def is_within(url: str, folder: str) -> bool:
    """Whether `url` is `folder`, or lies inside it."""
    url, folder = (text if "://" in text else os.path.realpath(text) for text in (url, folder))
    return f"{url}/".startswith(f"{folder.rstrip('/')}/")


def in_use(target: Storage) -> OutputError:
    return codes.OUTPUT_EXISTS(f"{target.url} is in use: it is not an empty folder.", "Choose a new one.")
