"""What a source, a sink and a stateful operator must do, where each call runs, and whether it may be repeated."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.core.storage import Storage
from dstream.core.task import Task
from dstream.execution.dataset import Dataset
from dstream.execution.formats import TABLES, Format
from dstream.state.layout import BATCH_DUE, EVENT_DUE, Layout
from dstream.state.store import Store

RequiredColumns = frozenset[str] | None
"""Projection pushdown: the columns that later steps read; `None` for all. The others must be there, but may be null."""

IS_DELETED = "_deleted"
"""The last column of the rows that a sink gets from an updating stream: whether the row's key has gone."""


class Part(ABC):
    """What sources, sinks and operators share: being recognised in a checkpoint."""

    default_name: str
    """The step's name unless the user gives one, such as `files-orders`. It must not depend on position."""

    def signature(self) -> Json:
        """Saved in each commit for a later run's `incompatibility`. It holds no secrets, and does not grow."""
        return None

    def incompatibility(self, saved: Json) -> str | None:
        """Why what was saved under that signature cannot be used, worded to follow `step "name"`."""
        return None


@dataclass(frozen=True)
class Request:
    """What the driver asks of a source when it plans a batch.

    `max_bytes` is how it applies backpressure. `task` carries the batch's number and time, and writes files that a
    range or a position may name. Without `look`, take only input that was there at the last look. With `final`, no more
    input will come, so take what looks unfinished too. With `stopping`, take only what would be lost if the process
    ended now. A `live` job asks again at its next tick, so it should not be kept waiting long.
    """

    task: Task
    max_bytes: int
    look: bool = True
    final: bool = False
    stopping: bool = False
    live: bool = False


@dataclass(frozen=True)
class Slice:
    """A source's share of a batch. `size` and `backlog`, what is left after it, are in bytes and may be estimates.

    `continues` holds the watermark still, since this input was found together with the last batch's.
    """

    range: Json
    size: int = 0
    backlog: int = 0
    continues: bool = False


class SourcePartition(NamedTuple):
    """One partition in one batch. It is `behind` if the batch leaves some of its input unread."""

    name: str
    has_input: bool
    behind: bool


class EngineSource(Part):
    """Replayable input. A position, `None` at first, says what has been read; it and ranges are small JSON values."""

    origin: str
    """What is read, such as a URL without its secrets. It tells this source from others when the job is edited."""

    schema: pa.Schema | None = None
    """The columns of a source of tables. A source of Python rows has none."""

    passive = False
    """Whether it is asked to plan only once a batch is sure to run, on any occasion. It never wakes the job."""

    replayable = True
    """Whether input that no batch has taken is still there for a later run."""

    def attach(self, name: str) -> None:
        """On the driver, before `begin`: its name in commits, for a remedy that resets it."""

    def check(self, position: Json) -> None:
        """On the driver, while an earlier one may still be running: refuse what `begin` would, and change nothing."""

    def open(self) -> None:
        """On the driver, at the start and after any failure. Forget whatever was derived from earlier positions."""

    def begin(self, position: Json, task: Task) -> None:
        """On the driver, once as the job starts, after `open`: refuse what cannot be read, and fix what "now" means."""

    def committed(self, position: Json) -> None:
        """On the driver, after each commit and at recovery, never in a replay: tell others how far the job has read.

        It must return at once and never raise. The checkpoint alone says where a restart goes on.
        """

    def close(self) -> None:
        """On the driver, when the job stops."""

    @abstractmethod
    def plan(self, position: Json, request: Request) -> Slice | None:
        """On the driver: the next input after `position`, if any. The answer may be dropped, and the call repeated."""

    @abstractmethod
    def read(self, range: Json, columns: RequiredColumns, num_partitions: Callable[[int], int]) -> Dataset:
        """On the driver: a dataset that gives the same rows however often, and by whichever run, it is computed.

        `num_partitions(bytes)` is the number of partitions that suits so much input. `dstream replay` calls this
        without `open`, `plan` or `advance`, so it must not depend on them, or change anything.
        """

    @abstractmethod
    def advance(self, position: Json, range: Json, task: Task) -> Json:
        """On the driver, before the commit, which may fail: the position after `range`."""

    def files(self, position: Json) -> list[str]:
        """The checkpoint files that a position needs."""
        return []

    def source_partitions(self, range: Json) -> list[SourcePartition]:
        """Of a source with a watermark per partition: every partition, with or without input in the range."""
        return []

    def waiting_since(self) -> int | None:
        """On the driver, after `plan`: the batch in which it found input that it is still holding back, or just takes.

        The watermark then goes no further than it did in that batch.
        """
        return None

    def is_drained(self, position: Json) -> bool:
        """On the driver, of a bounded source: whether it has read all that it found when it was last asked to plan."""
        return position is not None

    def describe(self, range: Json) -> str:
        """A range in a few words, for error messages."""
        return self.origin


class EngineSink(Part):
    """A two-phase commit sink, whose output is visible only after its batch's commit. Workers get a pickled copy."""

    origin: str
    """Where it writes, without secrets."""

    def attach(self, name: str, checkpoint: Storage) -> None:
        """On the driver, before `open`: its name in commits, which stays when the job is edited, and where they are."""

    def fence_with(self, check_epoch: Callable[[], None]) -> None:
        """On the driver, before `open`: a function that raises `Superseded` once a newer driver has taken over."""

    def check(self, job: str, resumed: bool) -> None:
        """Before `open`, while an earlier driver may still be running: refuse what `open` would, and not stop it.

        Output of any batch may be that driver's.
        """
        self.open(job, sys.maxsize, resumed)

    def open(self, job: str, next_batch: int, resumed: bool) -> None:
        """On the driver, at the start. Refuse a destination that holds output which the checkpoint does not know.

        `resumed` says that this sink is in the checkpoint's newest commit.
        """

    @abstractmethod
    def stage(self, rows: Any, task: Task) -> Json:
        """On a worker, perhaps twice, with a non-empty table or list. Returns a receipt; readers see nothing."""

    def pre_commit(self, task: Task, receipts: list[Json]) -> tuple[list[Json], int]:
        """On the driver, to reject what only the destination can judge: the receipts to commit, and the rows lost."""
        return receipts, 0

    @abstractmethod
    def publish(self, job: str, batch: int, receipts: list[Json]) -> None:
        """On the driver, after the commit. A repeat, even by an older driver at any later time, changes nothing."""

    def recall(self, batch: int, receipts: list[Json]) -> Any:
        """For `dstream replay --diff`, without `open`, and only reading: the rows published, if it can tell."""
        return None

    def abort(self, job: str, is_aborted: Callable[[str], bool]) -> None:
        """On the driver, between attempts at a batch: drop each staged file whose `unique_name` is aborted."""

    def clean(self, job: str, batch: int) -> None:
        """On the driver, now and then, once `batch` is published: drop what was staged for it or for earlier ones."""

    def close(self) -> None:
        """On the driver, when the job stops, whether or not `open` has succeeded."""


class Watermark(NamedTuple):
    """Event time in one batch, in microseconds. What closed at `start` was closed before this batch's rows came,
    so rows for it are late. What closes at `end` is closed after they are taken in."""

    start: int
    end: int


@dataclass(frozen=True)
class Step:
    """One stateful step in one batch.

    `watermark` is the least of `inputs`, one for each input, and none goes back. `fresh` says that the step has
    never run. With `flush`, buffers are to be emptied; with `finish`, the watermark's end is `LATEST`.
    The inputs that are `replaced` bring a backfill, which takes the place of all that is saved of them.
    `on_time` is the watermark before the operator's `lateness_us` was taken off, and `memo` what its `memo` last gave.
    """

    name: str
    watermark: Watermark
    inputs: tuple[Watermark, ...]
    fresh: bool
    flush: bool
    finish: bool
    on_time: Watermark
    memo: Json
    replaced: tuple[int, ...] = ()


class Operator(Part):
    """`(inputs, store, time, watermark) -> (output, changes)`. It is pickled for workers, and keeps nothing."""

    layout: Layout
    format: Format = TABLES
    """The format of the output."""

    num_partitions: int | None = None
    """A fixed number of partitions. Otherwise it follows the size of the batch."""

    keeps_keys = False
    """Whether the output is `(key, value)` rows under the keys of the input."""

    owes_output = True
    """Whether rows that fall due in event time are emitted then, rather than merely forgotten."""

    output_clock = EVENT_DUE
    """The due column of those rows."""

    lateness_us = 0
    """The allowed lateness of its input, if it acts on time. Other operators just see a watermark that is behind."""

    buffers = False
    """Whether state is output in waiting, so that a job that stops must run a `flush` batch."""

    disposable = False
    """Whether saved state may be dropped unasked once no step claims it, or once it no longer fits."""

    def resume(self, saved: Json) -> None:
        """On the driver, before `incompatibility`: adapt `layout` to the state that was saved under that signature."""

    needs_backfill = False
    """Whether its state materialises an updating input, so that it must begin with a backfill of all current rows."""

    replaces_inputs = False
    """Whether it can take a backfill of one input after an edit, and keep the rows of the others."""

    snapshots_all = False
    """Whether `snapshot` gives every row that stands, as none belongs to a window that has closed."""

    def snapshot(self, task: Task, step: Step, output: Any, store: Store) -> Any:
        """To backfill a new step after this one: a retraction of each row that stood, and each row that now stands."""
        return output

    def prepare(self, task: Task, step: Step, side: int, data: Any) -> Any:
        """On the map side of input `side`: reject, combine, and return keyed rows, to be hash-partitioned."""
        return data

    @abstractmethod
    def apply(self, task: Task, step: Step, inputs: Sequence[Any], store: Store) -> tuple[Any, pa.Table | None]:
        """For every partition, with or without input: the output, and `layout.changes(...)` or `None`."""

    def clocks(self, step: Step, time_us: int) -> Mapping[str, int]:
        """How far the clock of each due column has got. A row that is due makes a batch run, even without input."""
        return {EVENT_DUE: step.watermark.end, BATCH_DUE: time_us}

    def memo(self, step: Step) -> Json:
        """On the driver: a small value that is committed with the state, for the next batch's `Step`."""
        return None

    def scans(self, step: Step) -> bool:
        """Whether it reads all of its state in this batch, so that it may need more partitions."""
        return False

    def hold_back(self, watermark: int) -> int:
        """The output's watermark: no row emitted after the step reaches `watermark` has an earlier event time."""
        return watermark

    def needs(self, required: RequiredColumns, side: int) -> RequiredColumns:
        """The columns that it reads of an input. Saved and rejected rows must be whole, whatever is required."""
        return None

    def view(self) -> Json:
        """How `Checkpoint.state` shows the state without the job.

        `{"sql": ...}` is a query over the table `state`; `{"pickled": {shown name: column}}` lists pickled columns.
        By default, the columns that are not hidden.
        """
        return None
