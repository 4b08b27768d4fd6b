"""If all of a source's first input would be rejected, its options are wrong, and the job stops.

The driver finds that out as it plans, by reading until it meets a sound record. No plan is saved and no callback is
called, so the next run may read the same input in any other way. Until a source has had a record, its ranges and
positions have the key `no records`.
"""

import dataclasses
import json
from abc import abstractmethod
from collections.abc import Iterator

import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.core import codes
from dstream.core.errors import InputError
from dstream.core.messages import count
from dstream.core.task import BatchInfo, Task
from dstream.graph.contracts import EngineSource, RequiredColumns, Slice
from dstream.graph.rejects import REJECTS

_NO_RECORDS = "no records"
_SHOWN_CHARACTERS = 200


class DryRun(Task):
    """A task that counts for nothing. It writes no file, and keeps the first one that it is given."""

    first_file: bytes = b""

    def write(self, extension: str, data: bytes | memoryview, *, durable: bool = True) -> str:
        self.first_file = self.first_file or bytes(data)
        return ""


class RecordSource(EngineSource):
    """A source that parses records of a `format`. Its `advance` passes the new position through `advanced`."""

    format: str
    allow_all_rejected: bool

    @abstractmethod
    def count_rows(self, range: Json, columns: RequiredColumns, task: Task) -> Iterator[int]:
        """On the driver: read a range in small parts, each when it is asked for, and give their numbers of rows."""


def checked(source: RecordSource, taken: Slice, position: Json, columns: RequiredColumns, batch: BatchInfo) -> Slice:
    """`taken`, unless it is the source's first input, and all bad."""
    if source.allow_all_rejected or (position is not None and _NO_RECORDS not in position):
        return taken
    task = DryRun("", in_batch=batch)
    if any(source.count_rows(taken.range, columns, task)):
        return taken
    if rejected := sum(value[1] for channel, _, value in task.notes if channel == REJECTS):
        raise _error(task.first_file, rejected, source.format)
    return dataclasses.replace(taken, range={**taken.range, _NO_RECORDS: True})


def advanced(position: Json, range: Json) -> Json:
    """The position after `range`, which says whether there has been a record."""
    position = {key: value for key, value in position.items() if key != _NO_RECORDS}
    return {**position, _NO_RECORDS: True} if _NO_RECORDS in range else position


def _error(file: bytes, rejected: int, format: str) -> InputError:
    import pyarrow.parquet as pq

    [first] = pq.ParquetFile(pa.BufferReader(file)).read(use_threads=False).slice(0, 1).to_pylist()
    record = first["record"][:_SHOWN_CHARACTERS]
    shown = record if record.isprintable() else ascii(record)
    return codes.ALL_RECORDS_REJECTED(
        f"all of this source's first input ({count(rejected, 'record')}) would be rejected, so nothing was committed. "
        f"The first is {first['origin']}: {first['detail']}. The record is: {shown}",
        f"{_remedy(format, first['detail'], record)} If the input really is all bad, pass allowAllRejected=True.",
    )


def _remedy(format: str, detail: str, record: str) -> str:
    delimiter = max(",;\t|", key=record.count)
    if record.startswith("PAR1"):
        return 'It looks like Parquet: pass format="parquet".'
    if "\0" in record and record.replace("\0", "").isprintable():
        return f'It looks like UTF-16: pass encoding="utf-16-{"be" if record[0] == chr(0) else "le"}".'
    if format == "csv" and record.lstrip().startswith(("{", "[{")):
        return 'It looks like JSON: pass format="json".'
    if any(f"{option}=" in detail for option in ("timestampFormat", "encoding", "decimal", "format")):
        return "Pass that option, and start the job again."
    if detail.startswith("column "):
        return "Give the column another type in schema=..., such as varchar."
    if format == "json":
        if delimiter in record and not record.lstrip().startswith(("{", "[")):
            return 'It looks like CSV: pass format="csv".'
        return 'To get each record as it is, pass format="text".'
    if format == "csv":
        option = f"delimiter={json.dumps(delimiter)}" if delimiter in record else "their delimiter=..."
        return f"Check that schema=... has a column for each field, and pass {option}."
    return "Check format=... and schema=..."
