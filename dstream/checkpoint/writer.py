"""Writes a checkpoint, with fencing: the Epoch, Check after, Pre-commit, Retention, Clean and Abort rules.

Storage offers only "create if absent", and a paused driver can wake at any point. So a driver never asks for
permission first: it writes or reads, then checks that no newer driver exists, and only then acts on what it saw.
"""

import contextlib
import json
from collections.abc import Callable

from dstream.checkpoint.log import COMMITS, EPOCHS, JOB, LEASES, PLANS, PRECOMMITS, PUBLISHED, REJECTED, Log, entry
from dstream.checkpoint.records import Commit, Plan, Pool, encode
from dstream.core import codes
from dstream.core.clock import Ids
from dstream.core.errors import CheckpointError, DStreamError, Superseded
from dstream.core.messages import log
from dstream.core.settings import Retention
from dstream.core.storage import Storage
from dstream.core.task import FILES, Task, attempt_of, batch_of


class Writer:
    """Takes a new epoch, which fences off any earlier driver; with `after`, only the driver of that epoch.

    A standby takes over once it has sent no heartbeat for `quiet_ms`.
    """

    def __init__(self, storage: Storage, ids: Ids, quiet_ms: int = 0, after: int | None = None) -> None:
        self.storage, self.log = storage, Log(storage)
        if (job := self.log.job()) is None:
            self._create(JOB, encode({"id": ids.draw()}))
            job = self.log.job()  # Another driver may have been first.
        assert job is not None
        self.job = job
        self.epoch = self._take_epoch(encode({"driver": ids.draw(), "quiet_ms": quiet_ms}), after)
        self.is_superseded = self._has_cleaned = False
        self._pool = Pool()
        self._oldest_seen: Commit | None = None
        self._times_ms: dict[int, int] = {}
        self._unanswered: tuple[str, bytes] | None = None
        self._last_commit_sent = -1

    def check(self) -> None:
        """Raise `Superseded` if this driver has been fenced off by a newer one."""
        if self.is_superseded or self.storage.find(entry(EPOCHS, self.epoch + 1)) is not None:
            self.is_superseded = True
            raise self._superseded()

    def newest(self) -> Commit | None:
        """The commit to go on from. A plan or commit whose request failed may yet appear, so it is sent again first."""
        if self._unanswered:
            self.check()
            with contextlib.suppress(FileExistsError):
                self._send(*self._unanswered)
        try:
            commit = self.log.newest_if_whole()
        except DStreamError:
            self.check()  # What looks like damage may be a newer driver at work.
            raise
        self.check()
        if commit and commit.epoch > self.epoch:
            raise self.log.damaged(f"{entry(EPOCHS, commit.epoch)} is missing")
        return commit

    def pending_plan(self, batch: int) -> Plan | None:
        """The plan that an earlier attempt left for `batch`, if any."""
        try:
            plan = self.log.plan(batch)
        except FileNotFoundError:
            return None
        self.check()
        return plan

    def create_plan(self, plan: Plan) -> Plan:
        """Create the batch's plan, or else read it."""
        try:
            self._send(entry(PLANS, plan.batch), encode(plan))
        except FileExistsError:
            plan = self.log.plan(plan.batch)
        self.check()
        return plan

    def create_commit(self, commit: Commit, previous: Commit | None, task: Task) -> Commit:
        """The batch happens at this moment. After any error, the commit may or may not exist: recover."""
        commit, fields = self._pool.pack(commit, previous, task)
        if task.batch.attempt and task.batch.attempt.is_retry:
            self._precommit(commit.batch)
        self._last_commit_sent = commit.batch
        self._send(entry(COMMITS, commit.batch), encode(fields))
        self.check()
        return commit

    def aborted(self, batch: int) -> Callable[[str], bool] | None:
        """Between attempts at the next batch: a test for the files that no commit of it can name, if that is known.

        Those are this driver's own, and those of an older driver's retries. That driver checks for a newer one between
        its pre-commit and its commit, so if it has no pre-commit by now, it will never commit. A first attempt is
        spared that cost, so an older driver's keeps its files until the batch is committed.
        """
        if self._unanswered or batch <= self._last_commit_sent:
            return None
        precommits, plan = set(self.storage.list(PRECOMMITS)), self.pending_plan(batch)
        self.check()  # A newer driver may have committed the batch, and cleaned both away.
        planned = _text_of(plan)

        def is_aborted(name: str) -> bool:
            if batch_of(name) != batch or (attempt := attempt_of(name)) is None or name in planned:
                return False
            is_fenced = attempt.is_retry and f"{batch:010}.{attempt.epoch}" not in precommits
            return attempt.epoch == self.epoch or (attempt.epoch < self.epoch and is_fenced)

        return is_aborted

    def clean_attempts(self, commit: Commit, plan: Plan) -> None:
        """Delete what other attempts have left of a batch. `commit` is this driver's own, as for `clean`."""
        needed, planned = commit.files, _text_of(plan)
        self.storage.delete(
            path
            for path in (f"{FILES}/{name}" for name in self.storage.list(FILES))
            if batch_of(path) == commit.batch and path not in needed and path not in planned
            if not any(merge in path for merge in commit.merges)
        )
        self._delete_before(PRECOMMITS, commit.batch + 1)

    def publish_rejected(self, commit: Commit) -> None:
        """Move the batch's rejected rows to the dead-letter folder, which cleaning never touches."""
        self.storage.publish((name, published_name(name)) for name in commit.rejected_files)

    def mark_published(self, batch: int) -> None:
        """Record that no sink still owes output, so that the next run may drop or move one."""
        self._create(entry(PUBLISHED, batch), b"")

    def oldest_after(self, previous: Commit | None, plan: Plan, retain: Retention) -> int:
        """The oldest batch that the commit of `plan` retains. It never decreases, as what is older may be gone."""
        oldest = previous.oldest if previous else 0
        if retain.span_ms is None:
            return max(oldest, plan.batch + 1 - (retain.batches or 1))
        if previous:
            self._times_ms[previous.batch] = previous.time_ms
        while oldest < plan.batch:
            if oldest not in self._times_ms and (retained := self._retained(oldest)):
                self._times_ms[oldest] = retained.time_ms
            if oldest in self._times_ms and self._times_ms[oldest] >= plan.time_ms - retain.span_ms:
                break
            self._times_ms.pop(oldest, None)
            oldest += 1
        return oldest

    def clean(self, commit: Commit) -> None:
        """Delete what no retained commit needs. `commit` is this driver's own: acknowledged, checked and published.

        A commit names only files that the one before it named, files of its own batch, and those of compactions that
        the one before it listed. So among files no newer than the oldest retained commit, that commit alone says which
        are needed, and no other is read. Batch 0 has no commit before it, so its files stay while it can be replayed.
        """
        oldest = commit if commit.oldest == commit.batch else self._retained(commit.oldest)
        if oldest is None:
            return
        needed = oldest.files
        self.storage.delete(
            path
            for path in (f"{FILES}/{name}" for name in self.storage.list(FILES))
            if (started := batch_of(path)) is not None and started <= oldest.batch and path not in needed
            if oldest.batch and not any(merge in path for merge in oldest.merges)
        )
        firsts_kept = {PLANS: oldest.batch, COMMITS: oldest.batch}
        if not self._has_cleaned:  # What earlier drivers have left.
            firsts_kept |= {PUBLISHED: commit.batch, LEASES: self.epoch, PRECOMMITS: commit.batch + 1}
        for folder, first_kept in firsts_kept.items():
            self._delete_before(folder, first_kept)
        self._has_cleaned = True

    def _delete_before(self, folder: str, first_kept: int) -> None:
        numbered = ((name, name.partition(".")[0]) for name in self.storage.list(folder))  # Drafts too.
        self.storage.delete(f"{folder}/{name}" for name, n in numbered if n.isdigit() and int(n) < first_kept)

    def _precommit(self, batch: int) -> None:
        self.storage.write(f"{entry(PRECOMMITS, batch)}.{self.epoch}", b"")
        self.check()

    def _send(self, name: str, data: bytes) -> None:
        self._unanswered = name, data
        is_new = self._create(name, data)
        self._unanswered = None
        if not is_new:
            raise FileExistsError(name)

    def _retained(self, batch: int) -> Commit | None:
        """An older commit; `None` if it is damaged, which need not stop a job that goes on from the newest."""
        commit = self._oldest_seen  # Read once, since cleaning runs on another thread.
        if commit is None or commit.batch != batch:
            try:
                commit = self.log.commit(batch)
            except FileNotFoundError:
                self.check()
                raise self.log.damaged(f"{entry(COMMITS, batch)} is missing") from None
            except CheckpointError as error:
                self.check()
                log.warning("batch %d cannot be read, and is passed over: %s", batch, str(error).partition("\n")[0])
                self._pool = Pool()  # Later commits must not share a pool that may be the damaged file.
                return None
            self.check()
            self._oldest_seen = commit
        return commit

    def _take_epoch(self, record: bytes, after: int | None) -> int:
        epoch = (max(self.log.numbers(EPOCHS), default=0) if after is None else after) + 1
        # A request that the library has repeated can lose to its own first try.
        while not self._create(name := entry(EPOCHS, epoch), record) and self.storage.find(name) != record:
            if after is not None:
                raise self._superseded()
            epoch += 1
        if not self.storage.local and self._create(name, record):
            raise codes.UNSUPPORTED_STORAGE(
                f"{self.storage.url} let a file be created twice, so it cannot keep two drivers from both committing.",
                "Keep the checkpoint on storage that honours conditional writes (on S3, If-None-Match).",
            )
        return epoch

    def _create(self, name: str, data: bytes) -> bool:
        try:
            self.storage.create(name, data)
        except FileExistsError:
            return False
        return True

    def _superseded(self) -> Superseded:
        return codes.DRIVER_FENCED(
            f"a newer driver has taken over the checkpoint at {self.storage.url}, so this one stops.",
            "Nothing that was committed is lost. Two jobs that should both run need a checkpoint each.",
        )


def _text_of(plan: Plan | None) -> str:
    """Text that holds the name of each file that a plan's ranges name."""
    return json.dumps(plan.inputs) if plan else ""


def published_name(staged: str) -> str:
    """Where a staged file of rejected rows goes."""
    return f"{REJECTED}/{staged.rpartition('/')[2]}"
