"""Sinks whose rows wait in the checkpoint until their batch has committed, as they cannot wait at the destination.

A receipt is `[partition, name, crc32]`, naming an Arrow file in `staged/`. Formats 1 and 2 have no checksum. A batch's
files are kept until a later batch has committed, which proves that they were published. So a missing file is never
taken for published output: either a newer driver has moved on, which the driver that meets the error then finds out, or
the checkpoint is damaged.

A table as a destination also records the last batch that it has taken: its marker.
Rows and marker change together or not at all, and only while the marker is below the batch. So a repeat changes
nothing, whichever driver makes it. Each commit notes how far the marker had got, so a table that has been set back is
noticed. A row that the table could never take is rejected before the commit, since afterwards it would block the job.
"""

import re
import shlex
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json
from dstream.core import codes
from dstream.core.columns import visible
from dstream.core.errors import OutputError
from dstream.core.outages import limit_remedy
from dstream.core.storage import Storage
from dstream.core.task import Task, batch_of
from dstream.execution.formats import materialize
from dstream.expr.database import literal, query, quote
from dstream.graph.contracts import IS_DELETED, EngineSink
from dstream.graph.rejects import reject_rows

STAGED = "staged"
NOTHING = -1
"""The marker of a table that has taken no batch."""

_NO_ACCESS = re.compile(
    r"unable to open database|readonly database|read-only|permission denied|access ?denied|authentication failed"
    r"|expiredtoken|status code: 40[13]",
    re.IGNORECASE,
)


class CheckpointSink(EngineSink):
    """`publish` reads its receipts back with `staged`. Rows keep their columns, even if the job is edited."""

    name: str
    _checkpoint: Storage

    def attach(self, name: str, checkpoint: Storage) -> None:
        self.name, self._checkpoint = name, checkpoint

    @property
    def reset_flag(self) -> str:
        """For a remedy: the option that starts this sink afresh, and drops what it has staged."""
        return f"--reset {shlex.quote(self.name)}"

    def stage(self, rows: pa.Table, task: Task) -> Json:
        rows, buffer = rows.select(visible(rows.schema).names), pa.BufferOutputStream()
        name = f"{STAGED}/{task.unique_name('arrow')}"
        with pa.ipc.new_stream(buffer, rows.schema) as writer:
            writer.write_table(rows)
        task.batch.storage.write(name, data := memoryview(buffer.getvalue()))
        return [task.partition, name, zlib.crc32(data)]

    def staged(self, receipts: Sequence[Json]) -> Iterator[pa.Table]:
        """On the driver: each task's rows, in the order of their partitions, and only one task's at a time."""
        for _, name, *checksum in sorted(receipts):
            if (data := self._checkpoint.find(name)) is None or checksum not in ([], [zlib.crc32(data)]):
                fault = "lacks" if data is None else "has a damaged"
                raise codes.CHECKPOINT_CORRUPT(
                    f"the checkpoint at {self._checkpoint.url} {fault} {name}, with rows for {self.origin}.",
                    f"Restore it from a whole copy. To give up that output: {self.reset_flag}",
                )
            yield pa.ipc.open_stream(data).read_all()

    def abort(self, job: str, is_aborted: Callable[[str], bool]) -> None:
        self._checkpoint.delete(f"{STAGED}/{name}" for name in self._checkpoint.list(STAGED) if is_aborted(name))

    def clean(self, job: str, batch: int) -> None:
        started = ((name, batch_of(name)) for name in self._checkpoint.list(STAGED))
        self._checkpoint.delete(f"{STAGED}/{name}" for name, number in started if number is not None and number < batch)


class Rule(NamedTuple):
    """Rows for which the SQL condition `unfit`, over `columns`, is true cannot be stored."""

    columns: Sequence[str]
    unfit: str
    why: str


def not_null(name: str) -> Rule:
    """For a column that the table requires."""
    return Rule([name], f"{quote(name)} IS NULL", f"{name} is null, which the table does not allow")


def in_range(field: pa.Field) -> list[Rule]:
    """Dates are kept to the years that every reader can show. A `hugeint` can have a digit more than its Arrow type."""
    name, kind = quote(field.name), field.type
    if pa.types.is_date(kind) or (pa.types.is_timestamp(kind) and kind.unit != "ns"):
        unfit = f"NOT ({name} >= '0001-01-01' AND {name} < '10000-01-01')"
        return [Rule([field.name], unfit, f"{field.name} is outside the years 1 to 9999")]
    if kind == pa.decimal128(38, 0):
        return [Rule([field.name], f"length(ltrim({name}::varchar, '-')) > 38", f"{field.name} has over 38 digits")]
    return []


class TransactionalSink(CheckpointSink):
    """Writes to a table. `key` is `None` for an appending stream. Rows reach `stage` through `screen`, by `rules`."""

    rewrites_all = False
    """Whether a reset writes every row of the table again."""

    def __init__(self, schema: pa.Schema, key: tuple[str, ...] | None, if_exists: str) -> None:
        if if_exists not in ("fail", "append"):
            raise codes.INVALID_ARGUMENT(f'ifExists must be "fail" or "append", not {if_exists!r}.')
        self.schema, self.key, self.appends = schema, key, if_exists == "append"
        self.rules: list[Rule] = []
        self._job = ""
        self._published: dict[str, int] = {}  # By job, since a savepoint has a new id, and new markers.

    def signature(self) -> Json:
        key = None if self.key is None else list(self.key)
        return {"key": key, "job": self._job, "published": self._published.get(self._job, NOTHING)}

    def incompatibility(self, saved: Json) -> str | None:
        self.note_published(saved["job"], saved["published"])
        now, then = _manner(self.key), _manner(saved["key"])
        return None if now == then else f"now writes to {self.origin} {now}, and did so {then}"

    def note_published(self, job: str, batch: int) -> None:
        """The marker has been seen to reach `batch`."""
        self._published[job] = max(batch, self._published.get(job, NOTHING))

    def check_start(self, job: str, next_batch: int, marker: int, *, is_foreign: bool) -> None:
        """Refuse a table that is ahead of the checkpoint, or behind it, or that holds rows of unknown origin."""
        self._job = job
        if marker >= next_batch:
            raise codes.STALE_CHECKPOINT(
                f"{self.origin} has this job's output up to batch {marker}, but the checkpoint would go on from "
                f"batch {next_batch}. It seems to be an old copy.",
                "Use the newest checkpoint, or another table.",
            )
        self.check_kept(job, marker)
        if is_foreign and not self.appends:
            raise codes.OUTPUT_EXISTS(
                f"{self.origin} holds rows that this job did not write.",
                'Use the checkpoint that wrote them, or another table. To add to them, pass ifExists="append".',
            )

    def check_kept(self, job: str, marker: int) -> None:
        """Refuse a table that has lost output."""
        if marker < (published := self._published.get(job, NOTHING)):
            raise codes.OUTPUT_MISSING(
                f"{self.origin} took batch {published} of this job, and no longer has it. "
                "It seems to have been dropped, or restored from an old backup.",
                f"Restore it. {self.reset_remedy}",
            )

    @property
    def reset_remedy(self) -> str:
        """For a remedy. Deletions may be among what is given up, so a table that can be written again is emptied."""
        if self.rewrites_all:
            return f"Or empty the table, and have its current rows written again, with {self.reset_flag}"
        kept = "" if self.key is None else "Do not empty the table, as closed windows are not written again. "
        return f"{kept}Or go on without those rows, with {self.reset_flag}"

    def refusal(self, failed: str, text: str, remedy: str | None) -> OutputError:
        """The error for a library's `text`. A fault of the machine or the login is no reason to give up any rows."""
        denied = "Check the path, the login and its rights, and the limit on open files (ulimit -n)."
        own = limit_remedy(text) or (denied if _NO_ACCESS.search(text) else None)
        return codes.WRITE_FAILED(f"{self.origin} {failed}: {text}", own or remedy)

    def screen(self, task: Task, index: int, data: Any) -> pa.Table:
        """Reject the rows that break a rule. A key that the table cannot hold has no row there to delete."""
        rows = materialize(data)
        if not (self.rules and rows.num_rows):
            return rows
        cases = " ".join(f"WHEN {rule.unfit} THEN {literal(rule.why)}" for rule in self.rules)
        of_key = [f"({rule.unfit})" for rule in self.rules if set(rule.columns) <= set(self.key or ())]
        why, bad_key = query(f"SELECT CASE {cases} END, ({' OR '.join(['false', *of_key])}) IS TRUE FROM t", t=rows)
        screened = reject_unfit(task, self.default_name, rows, self.key, why)
        return screened if self.key is None else screened.filter(pc.invert(bad_key))


def reject_unfit(task: Task, step: str, rows: pa.Table, key: Sequence[str] | None, why: pa.Array) -> pa.Table:
    """Reject the rows that have a reason in `why`. With a `key`, each becomes a deletion of its outdated row."""
    if why.null_count == len(why):
        return rows
    unfit = why.is_valid()
    lost = unfit if key is None else pc.and_not(unfit, rows[IS_DELETED])
    whole = rows if key is None else rows.drop_columns([IS_DELETED])
    reject_rows(task, "malformed", step, why.filter(lost), whole.filter(lost))
    if key is None:
        return rows.filter(pc.invert(unfit))
    kept = pa.array(np.arange(rows.num_rows), mask=np.asarray(unfit))
    columns = [rows[name] if name in key else rows[name].take(kept) for name in whole.column_names]
    return pa.table([*columns, pc.or_(unfit, rows[IS_DELETED])], schema=rows.schema)


def _manner(key: Sequence[str] | None) -> str:
    return "by appending" if key is None else f"by the key ({', '.join(sorted(key))})"
