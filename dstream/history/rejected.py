"""Reads a checkpoint's dead letters (rejected rows) a file at a time, so that any number of them can be read."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from dstream.checkpoint.log import REJECTED
from dstream.checkpoint.records import Commit
from dstream.core import codes
from dstream.core.task import batch_of
from dstream.graph.rejects import REASONS, SCHEMA
from dstream.history.retained import Retained


class RejectedFile(NamedTuple):
    """What one task rejected for one reason."""

    name: str
    data: bytes

    def rows(self, source: Retained) -> pa.Table:
        """Its rows, checked against their checksums if it has any."""
        import pyarrow.parquet as pq

        try:
            return pq.ParquetFile(pa.BufferReader(self.data), page_checksum_verification=True).read(use_threads=False)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise codes.CHECKPOINT_CORRUPT(
                f"{source.storage.url}/{REJECTED}/{self.name} is damaged: {error}", "Restore it, or delete it."
            ) from None


class Choice(NamedTuple):
    """Which rejected rows are wanted: those of a `reason`, in the batches from `first` to `last`."""

    reason: str | None = None
    first: int = 0
    last: int | None = None


def rejected_files(
    source: Retained, commit: Commit | None, choice: Choice | None = None, *, newest_first: bool = False
) -> Iterator[RejectedFile]:
    """The files of the chosen batches, by default those up to `commit`, whose own may still be staged."""
    _, first, last = choice or Choice(last=commit.batch if commit else None)
    staged = {name.rpartition("/")[2]: [name] for name in (commit.rejected_files if commit else ())}
    for name in sorted({*staged, *source.storage.list(REJECTED)}, reverse=newest_first):
        if (number := batch_of(name)) is not None and first <= number and (last is None or number <= last):
            # Publishing moves a file from the first place to the second, and a user may delete it there.
            for place in (*staged.get(name, ()), f"{REJECTED}/{name}"):
                with contextlib.suppress(FileNotFoundError):
                    yield RejectedFile(name, source.storage.read(place))
                    break


def rejected_tables(source: Retained, choice: Choice, *, newest_first: bool = False) -> Iterator[pa.Table]:
    """Each file's rows, which share their batch, reason and form."""
    if choice.reason not in (None, *REASONS):
        raise codes.INVALID_ARGUMENT(f"{choice.reason!r} is not a reason.", f"The reasons are: {', '.join(REASONS)}")
    for file in rejected_files(source, source.newest(), choice, newest_first=newest_first):
        rows = file.rows(source)
        if choice.reason in (None, rows["reason"][0].as_py()):
            yield rows


def newest_rejected(source: Retained, choice: Choice, limit: int | None) -> pa.Table:
    """The last `limit` rows, oldest first. Older files are not read."""
    tables, total = [], 0
    for rows in rejected_tables(source, choice, newest_first=True):
        tables.append(rows if limit is None else rows.slice(max(0, total + rows.num_rows - limit)))
        total += rows.num_rows
        if limit is not None and total >= limit:
            break
    rows = pa.concat_tables([SCHEMA.empty_table(), *reversed(tables)])
    return rows.sort_by([(name, "ascending") for name in ("batch", "reason")])
