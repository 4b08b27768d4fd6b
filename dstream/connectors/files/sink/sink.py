"""The sink behind `toFiles`: a file for each task and partition folder.

A receipt is `[job, partition, stem, extension, folders]`. The file for folder `i` is staged as `<stem>-<i>.staged`, and
published as `<folder>part-<job>-<batch>-<partition>-<execution>.<extension>`. No two executions share a stem, so no
file is ever overwritten, by another job or by another sink of this one.
"""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json
from dstream.connectors.files.sink.formats import FORMATS, SpreadsheetCsv
from dstream.connectors.files.sink.partitions import NAME_BYTES, NULL, folders_of, partition_columns
from dstream.connectors.files.sink.recall import read_back
from dstream.connectors.files.sink.staging import OPENED, STAGED, StagedSink, is_hidden, staging
from dstream.core import codes
from dstream.core.storage import Location
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.graph.rejects import reject_rows

_FOLDER = "_ds_folder"
_PATH_BYTES = 900  # Object stores allow 1,024, of which the file's own name needs some.


class FileSink(StagedSink):
    """Rows reach `stage` through `screen`."""

    def __init__(
        self,
        path: Location,
        schema: pa.Schema,
        format: str,
        partition_by: str | Sequence[str] | None = None,
        options: Mapping[str, Any] | None = None,
        if_exists: str = "fail",
        escape_formulas: bool = False,
    ) -> None:
        if not isinstance(format, str) or format not in FORMATS:
            raise codes.INVALID_ARGUMENT(f"toFiles has no format {format!r}.", f"The formats are: {', '.join(FORMATS)}")
        if escape_formulas and format != "csv":
            raise codes.INVALID_ARGUMENT(f"escapeFormulas is an option of csv files, not of {format} files.")
        super().__init__(path, options, if_exists)
        self._partition_by = partition_columns(schema, partition_by)
        writer = SpreadsheetCsv if escape_formulas else FORMATS[format]
        self._format = writer(pa.schema([field for field in schema if field.name not in self._partition_by]))
        self._schema, self._case_folds = schema, False
        self.origin, self.default_name = self.storage.url, f"output-{posixpath.basename(self.storage.root)}"

    def signature(self) -> Json:
        return {"extension": self._format.extension, "partitionBy": self._partition_by}

    def incompatibility(self, saved: Json) -> str | None:
        if saved["partitionBy"] != self._partition_by:
            return f"has another partitionBy than the files that it wrote to {self.origin}: {saved['partitionBy']}"
        return None

    def open(self, job: str, next_batch: int, resumed: bool) -> None:
        super().open(job, next_batch, resumed)
        # As on most Macs, where `k=a` and `k=A` would be one folder.
        self._case_folds = bool(self._partition_by) and self.storage.exists(staging(job, OPENED.upper()))

    def foreign(self, job: str) -> str | None:
        if not self.storage.list():
            return None
        with self.storage.guard():
            for path, _ in self.storage.walk(is_hidden):
                name = path.rpartition("/")[2] if path != self.storage.root else ""
                if name and not is_hidden(name) and not name.startswith(f"part-{job}-"):
                    return path.removeprefix(f"{self.storage.root}/")
        return None

    def screen(self, task: Task, index: int, data: Any) -> pa.Table:
        """Find each row's folder, and reject rows that no reader would get back. After the commit it is too late."""
        rows = materialize(data)
        if (unfit := self._format.unfit(rows)) is not None:
            rows = self._without(task, rows, unfit, "a line of a text file cannot be null, or hold a line break")
        if self._partition_by and rows.num_rows:
            folders = folders_of(rows, self._partition_by, case_folds=self._case_folds)
            root_bytes = 0 if self.storage.local else len(self.storage.root.encode())
            unfit = pc.fill_null(pc.greater(pc.binary_length(folders), _PATH_BYTES - root_bytes), True)
            why = f"a partitionBy value is {NULL}, or makes a name of over {NAME_BYTES} bytes or a path of over "
            rows = self._without(task, rows.append_column(_FOLDER, folders), unfit, f"{why}{_PATH_BYTES}")
        return rows

    def stage(self, rows: pa.Table, task: Task) -> Json:
        self.check_shared(task)
        job, stem, folders = task.batch.job, task.unique_name("").removesuffix("."), []
        for number, (folder, part) in enumerate(self._by_folder(rows)):
            self.storage.write(staging(job, f"{stem}-{number}.{STAGED}"), memoryview(self._format.encode(part)))
            folders.append(folder)
        return [job, task.partition, stem, self._format.extension, folders]

    def publish(self, job: str, batch: int, receipts: list[Json]) -> None:
        self.move(job, batch, self._moves(batch, receipts))

    def recall(self, batch: int, receipts: list[Json]) -> pa.Table:
        names = [final for _, final in self._moves(batch, receipts)]
        return read_back(self.storage, names, self._schema, isinstance(self._format, SpreadsheetCsv))

    def _moves(self, batch: int, receipts: list[Json]) -> list[tuple[str, str]]:
        moves = []
        for writer, partition, stem, extension, folders in receipts:
            name = f"part-{writer}-{batch:010}-{partition:05}-{stem.partition('-')[2]}.{extension}"
            moves += [(staging(writer, f"{stem}-{at}.{STAGED}"), folder + name) for at, folder in enumerate(folders)]
        return moves

    def _without(self, task: Task, rows: pa.Table, unfit: pa.Array | pa.ChunkedArray, why: str) -> pa.Table:
        if not pc.any(unfit).as_py():
            return rows
        reject_rows(task, "malformed", self.default_name, why, rows.filter(unfit))
        return rows.filter(pc.invert(unfit))

    def _by_folder(self, rows: pa.Table) -> Iterator[tuple[str, pa.Table]]:
        rendered = self._format.render(rows.select(self._format.schema.names))
        if not self._partition_by:
            yield "", rendered
            return
        folders = rows[_FOLDER].combine_chunks().dictionary_encode()
        numbers = folders.indices.to_numpy()
        ordered, counts = rendered.take(np.argsort(numbers, kind="stable")), np.bincount(numbers)
        for folder, end, count in zip(folders.dictionary.to_pylist(), np.cumsum(counts), counts, strict=True):
            yield folder, ordered.slice(end - count, count)
