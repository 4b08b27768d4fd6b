"""Reads a checkpoint's dead letters (rejected rows) a file at a time, so any number can be read, and exports them.

An exported file is `<reason>/<source or step>/[column=value/]rejected-<job>-<first batch>-<number>.<extension>`, a name
that the job has never read. `reasons.csv` has a line for each record. Memory holds a bounded amount of records.
"""

import base64
import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from dstream.checkpoint.log import REJECTED
from dstream.checkpoint.records import Commit, Saved
from dstream.connectors.files.sink.formats import FORMATS
from dstream.connectors.files.sink.recall import from_json
from dstream.core import codes
from dstream.core.errors import JobError
from dstream.core.storage import Storage
from dstream.core.task import batch_of
from dstream.expr.database import SqlError
from dstream.graph.rejects import REASONS, SCHEMA, Form
from dstream.history.retained import Retained, require_unused

REASONS_FILE = "reasons.csv"
BUFFER_BYTES = 32 << 20


class Choice(NamedTuple):
    """Which rejected rows are wanted: those of a `reason`, in the batches from `first` to `last`."""

    reason: str | None = None
    first: int = 0
    last: int | None = None


def read_rejected(source: Retained, name: str, data: bytes) -> pa.Table:
    """What one task rejected for one reason, checked against the file's checksums if it has any."""
    import pyarrow.parquet as pq

    try:
        return pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True).read(use_threads=False)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise codes.CHECKPOINT_CORRUPT(
            f"{source.storage.url}/{REJECTED}/{name} is damaged: {error}", "Restore it, or delete it."
        ) from None


def rejected_files(
    source: Retained, commit: Commit | None, choice: Choice | None = None, *, newest_first: bool = False
) -> Iterator[tuple[str, bytes]]:
    """Each file's name and bytes. By default, of the batches up to `commit`, whose own may still be staged."""
    _, first, last = choice or Choice(last=commit.batch if commit else None)
    staged = {name.rpartition("/")[2]: [name] for name in (commit.rejected_files if commit else ())}
    for name in sorted({*staged, *source.storage.list(REJECTED)}, reverse=newest_first):
        if (number := batch_of(name)) is not None and first <= number and (last is None or number <= last):
            # Publishing moves a file from the first place to the second, and a user may delete it there.
            for place in (*staged.get(name, ()), f"{REJECTED}/{name}"):
                with contextlib.suppress(FileNotFoundError):
                    yield name, source.storage.read(place)
                    break


def rejected_tables(source: Retained, choice: Choice, *, newest_first: bool = False) -> Iterator[pa.Table]:
    """Each file's rows, which share their batch, reason and form."""
    if choice.reason not in (None, *REASONS):
        raise codes.INVALID_ARGUMENT(f"{choice.reason!r} is not a reason.", f"The reasons are: {', '.join(REASONS)}")
    for name, data in rejected_files(source, source.newest(), choice, newest_first=newest_first):
        rows = read_rejected(source, name, data)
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


@dataclass
class _Export:
    job: str
    target: Storage
    steps: dict[str, Saved]
    reasons: Any
    written: Counter[str] = field(default_factory=Counter)
    waiting: dict[tuple[str, Form], list[pa.Table]] = field(default_factory=dict)  # What may share a file.
    size: int = 0
    numbers: "itertools.count[int]" = field(default_factory=lambda: itertools.count(1))

    def add(self, rows: pa.Table) -> None:
        form, reason = Form.of(rows.schema), rows["reason"][0].as_py()
        values = [part for part in form.name.split("/")[:-1] if "=" in part[1:]]
        folder = "/".join([*(folder_name(part) for part in (reason, form.place) if part), *values])
        # What a sink finds malformed is output, which no source would read.
        format = self._source_format(form.place) if form.schema and reason != "malformed" else form.format
        self.waiting.setdefault((folder, form._replace(format=format, name="")), []).append(rows)
        self.size += rows.nbytes
        if self.size >= BUFFER_BYTES:
            self.flush()

    def flush(self) -> None:
        for (folder, form), tables in self.waiting.items():
            rows = pa.concat_tables(tables)
            extension, data = _encoded(form, rows["record"])
            name = f"{folder}/rejected-{self.job}-{rows['batch'][0].as_py():010}-{next(self.numbers)}.{extension}"
            self.target.write(name, data)
            self.written[folder] += rows.num_rows
            about = (rows[column].to_pylist() for column in ("batch", "origin", "detail"))
            self.reasons.writerows(zip(itertools.repeat(name), itertools.count(1), *about))
        self.waiting, self.size = {}, 0

    def _source_format(self, place: str) -> str:
        """That of the files which a step's rows came from, if they can have come from no other kind of input."""
        sources = [step for step in self.steps.values() if step.role == "source" and not step.disposable]
        if place in self.steps:
            sources = [source for source in sources if source.origins[0] in self.steps[place].origins]
        formats = {step.signature.get("format") if isinstance(step.signature, dict) else None for step in sources}
        return str(formats.pop()) if formats in ({"csv"}, {"parquet"}) else "json"


def export(source: Retained, choice: Choice, target: Storage) -> dict[str, int]:
    """Write files that can be fixed and then read by the job again. Returns the number of records in each folder."""
    require_unused(target, source.storage)
    # What was replanned is a range of input, and no record.
    tables = (rows for rows in rejected_tables(source, choice) if rows["reason"][0].as_py() != "replanned")
    commit = source.newest()
    if (first := next(tables, None)) is None:
        return {}
    target.create(REASONS_FILE, b"")
    with (
        target.guard(writing=True),
        target.fs.open(target.path(REASONS_FILE), "w", encoding="utf-8", newline="") as file,
    ):
        files = _Export(source.job, target, commit.steps if commit else {}, csv.writer(file, lineterminator="\n"))
        files.reasons.writerow(["file", "record", "batch", "origin", "detail"])
        for rows in itertools.chain([first], tables):
            files.add(rows)
        files.flush()
    return dict(sorted(files.written.items()))


def folder_name(text: str) -> str:
    """A name for a folder that is not hidden, and leads nowhere else."""
    return re.sub(r"[^\w.-]+", "-", text)[:100].strip("._-") or "unnamed"


def _encoded(form: Form, records: pa.ChunkedArray) -> tuple[str, bytes]:
    format = form.format
    if form.schema and format != "json":
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(form.schema)))
        try:
            writer = FORMATS[format](schema)
            return writer.extension, writer.encode(writer.render(from_json(records, schema))).to_pybytes()
        except (JobError, SqlError):  # A column's type does not survive the trip.
            format = "json"
    text = "".join([form.head, *(f"{record}\n" for record in records.to_pylist())])
    return FORMATS.get(format, FORMATS["text"]).extension, text.encode(form.encoding, "backslashreplace")
