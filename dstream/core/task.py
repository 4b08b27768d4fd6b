"""What one execution of a task knows about itself, and the names of the files that it writes.

A task may run twice, even at the same time. So it changes nothing that exists: it writes new files under names
of its own, and reports them to the driver in notes. Like accumulator updates, notes count only for the attempt whose
result is used.
"""

import re
import time
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dstream.core.settings import Settings
from dstream.core.storage import Storage

FILES = "files"
"""The checkpoint's folder for all that commits may name: runs, window contents, segments and staged rows."""

Note = tuple[str, Any, Any]


class Attempt(NamedTuple):
    """Which driver ran a batch, and whether an earlier attempt had planned it."""

    epoch: int
    is_retry: bool

    def __str__(self) -> str:
        return f"{self.epoch}{'r' * self.is_retry}_"


@dataclass(frozen=True)
class BatchInfo:
    """The batch that a task belongs to. The names of its files carry the `attempt`, if there is one."""

    job: str
    number: int
    time_ms: int
    storage: Storage
    settings: Settings
    attempt: Attempt | None = None


@dataclass
class Task:
    """One execution. `origin` describes the input being read, for error messages."""

    token: str
    partition: int = 0
    in_batch: BatchInfo | None = None
    origin: str | None = None
    notes: list[Note] = field(default_factory=list)
    locals: dict[Any, Any] = field(default_factory=dict)
    _drawn: int = 0

    @property
    def batch(self) -> BatchInfo:
        """The batch. Only a plain RDD action runs outside one."""
        if self.in_batch is None:
            raise RuntimeError("A batch's data can be used only while that batch runs. Collect or cache it first.")
        return self.in_batch

    @property
    def time_ms(self) -> int:
        """What SQL's clock says: the batch's time, or outside a batch the machine's."""
        return self.in_batch.time_ms if self.in_batch else time.time_ns() // 1_000_000

    def note(self, channel: str, key: Any, value: Any) -> None:
        """Tell the driver something that pickles without the job's modules. A callable is called as the task ends."""
        self.notes.append((channel, key, value))

    def unique_name(self, extension: str) -> str:
        """A base name that carries the batch number and that no other execution uses."""
        self._drawn += 1
        return f"{self.batch.number:010}-{self.batch.attempt or ''}{self.token}-{self._drawn}.{extension}"

    def write(self, extension: str, data: bytes | memoryview, *, durable: bool = True) -> str:
        """Write a new file in the checkpoint. It is cleaned away unless a commit names it."""
        name = f"{FILES}/{self.unique_name(extension)}"
        self.batch.storage.write(name, data, durable=durable)
        return name


def batch_of(name: str) -> int | None:
    """The batch in which a file with a `unique_name` was started; `None` for any other file."""
    found = re.match(r"(\d{10,})-", name.rpartition("/")[2])
    return int(found[1]) if found else None


def attempt_of(name: str) -> Attempt | None:
    """The attempt in a `unique_name`; `None` for any other file, such as one of format 1 or 2."""
    found = re.match(r"\d{10,}-(\d+)(r?)_", name.rpartition("/")[2])
    return Attempt(int(found[1]), bool(found[2])) if found else None


running: ContextVar[Task | None] = ContextVar("task", default=None)
"""The task that this thread is running, if any."""
