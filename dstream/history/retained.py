"""The batches that a checkpoint retains, as a reader sees them while its job may be running.

That job can clean any old batch at any moment. So a file that is missing is damage only if its batch is still retained
after it was found missing.
"""

import bisect
import contextlib
import re
from collections.abc import Iterator

from dstream.checkpoint.log import Log
from dstream.checkpoint.records import Commit, Json, Plan
from dstream.core.columns import EARLIEST
from dstream.core.errors import CheckpointError, DStreamError, JobError
from dstream.core.storage import Storage
from dstream.core.task import FILES


class Cleaned(DStreamError):
    """A running job has cleaned a batch while it was being read."""


class Retained:
    """Making one checks that there is a checkpoint. Nothing here writes."""

    def __init__(self, storage: Storage) -> None:
        self.storage, self.log = storage, Log(storage)
        job = self.log.job()
        if job is None:
            raise CheckpointError(f"there is no checkpoint at {storage.url}.")
        self.job = job

    def commit(self, batch: int | None = None) -> Commit:
        """That of a retained batch, by default the newest."""
        newest = self.log.newest()
        if newest is None:
            raise JobError(f"the job at {self.storage.url} has not committed a batch yet.")
        if batch is None or batch == newest.batch:
            return newest
        if not newest.oldest <= batch < newest.batch:
            raise JobError(
                f"batch {batch} is not retained: the checkpoint has batches {newest.oldest} to {newest.batch}.",
                "The setting dstream.retain keeps more." if 0 <= batch < newest.oldest else None,
            )
        with self.reading(batch):
            return self.log.commit(batch)

    def commits(self, since_ms: int | None = None, limit: int | None = None) -> Iterator[Commit]:
        """Oldest first: the first `limit` whose time is not before `since_ms`, or else the last `limit`."""
        newest = self.log.newest()
        numbers = range(newest.oldest, newest.batch + 1) if newest else range(0)
        if since_ms is not None:
            numbers = numbers[bisect.bisect_left(numbers, since_ms, key=self._time_ms) :][:limit]
        elif limit is not None:
            numbers = numbers[max(0, len(numbers) - limit) :]
        for number in numbers:
            with contextlib.suppress(Cleaned), self.reading(number):
                yield newest if newest and number == newest.batch else self.log.commit(number)

    def plan(self, batch: int) -> Plan | None:
        """The batch's plan, if it is there."""
        try:
            return self.log.plan(batch)
        except FileNotFoundError:
            return None

    @contextlib.contextmanager
    def reading(self, batch: int) -> Iterator[None]:
        """Around reads of what a batch needs."""
        try:
            yield
        except (FileNotFoundError, CheckpointError) as error:
            if (newest := self.log.newest()) and batch < newest.oldest:
                raise Cleaned(
                    f"the job at {self.storage.url} is running, and has cleaned batch {batch} while it was being read. "
                    f"The oldest that it has now is {newest.oldest}.",
                    "Choose a later batch, stop the job meanwhile, or have it keep more with dstream.retain.",
                ) from None
            if isinstance(error, CheckpointError):
                raise
            raise self.log.damaged(f"{error.filename or error}, which batch {batch} needs, is missing") from None

    def _time_ms(self, batch: int) -> int:
        with contextlib.suppress(Cleaned), self.reading(batch):
            return self.log.commit(batch).time_ms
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
