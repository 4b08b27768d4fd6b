"""Watched files as Python rows: lines of text, or binary records of one length."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.connectors.files.files import Files
from dstream.connectors.files.listing import Watched
from dstream.connectors.files.reader import Options
from dstream.connectors.files.source import FileSource, Share, describe, read_shares
from dstream.connectors.files.text_reader import FixedReader, TextReader
from dstream.core import codes
from dstream.core.settings import whole
from dstream.core.storage import Location
from dstream.core.task import Task
from dstream.execution.dataset import Dataset, Leaf
from dstream.execution.formats import ROWS
from dstream.formats.records import MAX_RECORD_BYTES
from dstream.graph.contracts import RequiredColumns

StorageOptions = Mapping[str, Any] | None


class _RowSource(FileSource):
    def read(self, range: Json, columns: RequiredColumns, num_partitions: Callable[[int], int]) -> Dataset:
        partitioned, read = self._partition(range, num_partitions), functools.partial(_read, self._files)
        return Leaf("files", ROWS, partitioned, read, lambda shares: describe(self._files, [s.name for s in shares]))


class LineSource(_RowSource):
    """Each line as a `str`, without its line ending."""

    def __init__(self, path: Location, storage_options: StorageOptions = None, skip: Collection[Location] = ()) -> None:
        options = Options(pa.schema([("value", pa.string())]))
        super().__init__(Files(Watched(path, storage_options, skip), TextReader, options))


class FixedRecordSource(_RowSource):
    """Each `length` bytes as `bytes`."""

    def __init__(
        self, path: Location, length: int, storage_options: StorageOptions = None, skip: Collection[Location] = ()
    ) -> None:
        if whole(length, "recordLength") > MAX_RECORD_BYTES:
            raise codes.LIMIT_EXCEEDED(f"recordLength may be at most {MAX_RECORD_BYTES:,} bytes, not {length:,}.")
        options = Options(pa.schema([("value", pa.binary())]), record_bytes=int(length))
        super().__init__(Files(Watched(path, storage_options, skip), FixedReader, options))

    def signature(self) -> Json:
        return {**super().signature(), "length": self._files.options.record_bytes}

    def incompatibility(self, saved: Json) -> str | None:
        length = self._files.options.record_bytes
        if (incompatibility := super().incompatibility(saved)) or saved["length"] == length:
            return incompatibility
        return f"now reads records of {length} bytes, and has read records of {saved['length']}"


def _read(files: Files, task: Task, shares: Sequence[Share]) -> Iterator[Any]:
    def lists() -> Iterator[list[Any]]:
        for reader, rows in read_shares(files, task, shares, files.options.schema):
            task.origin = reader.content.label
            yield rows.columns["value"].to_numpy(zero_copy_only=False).tolist()

    return itertools.chain.from_iterable(lists())
