"""Reading a checkpoint's log. Nothing here writes, so it is safe beside a running job."""

import contextlib
import dataclasses

from dstream.checkpoint.records import Commit, Json, Plan, Saved, decode, unpack
from dstream.core import codes
from dstream.core.errors import CheckpointError
from dstream.core.messages import savepoint_remedy
from dstream.core.storage import Storage
from dstream.core.task import FILES, batch_of

JOB, EPOCHS, PLANS, COMMITS, PUBLISHED, REJECTED = "job", "epochs", "plans", "commits", "published", "rejected"
LEASES, PRECOMMITS = "leases", "precommits"


def entry(folder: str, number: int) -> str:
    """The name of a numbered record."""
    return f"{folder}/{number:010}"


class Log:
    """The records under one checkpoint URL."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._pool: tuple[str, list[Json]] = ("", [])

    def job(self) -> str | None:
        """The job's id; `None` if nothing has ever run here."""
        # Listed first, since a driver that starts at this moment writes its id before anything else.
        used = [folder for folder in (EPOCHS, PLANS, COMMITS, FILES) if self.storage.list(folder)]
        try:
            return self._read(JOB)["id"]
        except FileNotFoundError:
            if used:
                raise self.damaged(f"it has {used[0]}/ but no '{JOB}' file") from None
            return None

    def numbers(self, folder: str) -> list[int]:
        """The numbers of the records in a folder, rising."""
        return sorted(int(name) for name in self.storage.list(folder) if name.isdigit())

    def plan(self, batch: int) -> Plan:
        """Raises `FileNotFoundError`."""
        try:
            return Plan(**self._read(entry(PLANS, batch)))
        except CheckpointError as error:
            if self.storage.exists(entry(COMMITS, batch)):
                raise
            raise CheckpointError(
                f"{error} Or delete it while the job is stopped, and batch {batch} is planned again. "
                "Any lines that a socket gave that batch are then lost, and a callback may see some rows twice.",
                code=error.code,
            ) from None

    def commit(self, batch: int) -> Commit:
        """Raises `FileNotFoundError`."""
        fields = self._read(entry(COMMITS, batch))
        if "pooled" in fields:
            name, items = self._pool
            if name != fields["pool"]:
                name, items = self._pool = fields["pool"], self._read(fields["pool"])["items"]
            unpack(fields, items)
        commit = Commit(**{**fields, "steps": {name: Saved(**saved) for name, saved in fields["steps"].items()}})
        if commit.batch != batch:
            raise self.damaged(f"{entry(COMMITS, batch)} holds batch {commit.batch}")
        return commit

    def newest(self) -> Commit | None:
        """The newest commit. If it cannot be read, the error says how to go on from an earlier one."""
        try:
            return self._newest()
        except CheckpointError as error:
            if (earlier := self._last_readable()) is None:
                way_on = "No earlier batch can be read, so without a copy the job needs a new checkpoint and output."
            else:
                way_on = savepoint_remedy(self.storage.url, earlier.batch)
            raise CheckpointError(f"{error}\n  {way_on}", code=error.code) from None

    def newest_readable(self) -> Commit | None:
        """The newest commit that is not damaged. It is for inspection, and never for recovery."""
        try:
            return self._newest()
        except CheckpointError:
            return self._last_readable()

    def newest_if_whole(self) -> Commit | None:
        """The newest commit, once it is clear that no later one is lost and that its files are there."""
        files = self.storage.list(FILES)
        started = [*self.numbers(PLANS), *(batch_of(name) or 0 for name in files)]
        published = self.numbers(PUBLISHED)
        commit = self.newest()
        following = commit.batch + 1 if commit else 0
        if (reached := max([*started, *(number + 1 for number in published), 0])) > following:
            raise self.damaged(f"the job got as far as batch {reached}, but {entry(COMMITS, reached - 1)} is missing")
        unlisted = commit.files - {f"{FILES}/{name}" for name in files} if commit else ()
        for name in sorted(unlisted):
            if not self.storage.exists(name):
                raise self.damaged(f"{name}, which batch {following - 1} needs, is missing")
        return commit

    def damaged(self, fault: str) -> CheckpointError:
        return codes.CHECKPOINT_CORRUPT(
            f"the checkpoint at {self.storage.url} is damaged or partly copied: {fault}.",
            "Restore it from a whole copy, or give the job a new checkpoint and output to start from the beginning.",
        )

    def _last_readable(self) -> Commit | None:
        numbers = self.numbers(COMMITS)
        for number in reversed(numbers):
            with contextlib.suppress(CheckpointError, FileNotFoundError):
                commit = self.commit(number)
                return dataclasses.replace(commit, oldest=max(commit.oldest, numbers[0]))  # A later batch has cleaned.
        return None

    def _newest(self) -> Commit | None:
        numbers = self.numbers(COMMITS)
        while numbers:
            try:
                return self.commit(numbers[-1])
            except FileNotFoundError:  # A running job has moved on and cleaned it.
                missing, numbers = numbers[-1], self.numbers(COMMITS)
                if not numbers or numbers[-1] <= missing:
                    raise self.damaged(f"{entry(COMMITS, missing)} or its pool file has vanished") from None
        return None

    def _read(self, name: str) -> dict[str, Json]:
        return decode(self.storage.read(name), f"{self.storage.url}/{name}")
