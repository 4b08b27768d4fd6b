"""What takes the place of a job's sources and sinks in a replay, so that neither touches anything outside it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from dstream.checkpoint.records import Commit, Json
from dstream.connectors.files.sink.formats import Parquet
from dstream.connectors.files.sink.recall import read_back, read_lines
from dstream.core.errors import JobError
from dstream.core.storage import Storage
from dstream.core.task import Task
from dstream.execution.dataset import Dataset
from dstream.expr.database import query, quote
from dstream.graph.contracts import EngineSink, EngineSource, Request, RequiredColumns, Slice, SourcePartition
from dstream.graph.digests import output_of
from dstream.history.export import folder_name

CHECKPOINT = "checkpoint"
"""The replay's own, beside the folders of its sinks."""

CALLBACK = "a replay of a callback"
"""The origin of a sink that records what a callback would be given."""


class PastSource(EngineSource):
    """Reads the ranges of old plans. It is never opened or advanced: its `position` is what the old commit has.

    Only a passive source that has no usable past, such as a table whose loader is new, is asked to plan.
    """

    def __init__(self, real: EngineSource) -> None:
        self._real = real
        self.default_name, self.origin = real.default_name, real.origin
        self.schema, self.passive = real.schema, real.passive
        self.position: Json = None

    def __getattr__(self, name: str) -> Any:
        """What a kind of source adds to the contract for its own node."""
        return getattr(vars(self).get("_real"), name)

    def source_partitions(self, range: Json) -> list[SourcePartition]:
        return self._real.source_partitions(range)

    def signature(self) -> Json:
        return self._real.signature()

    def incompatibility(self, saved: Json) -> str | None:
        return self._real.incompatibility(saved)

    def plan(self, position: Json, request: Request) -> Slice | None:
        return self._real.plan(position, request) if self.passive else None

    def read(self, range: Json, columns: RequiredColumns, num_partitions: Callable[[int], int]) -> Dataset:
        return self._real.read(range, columns, num_partitions)

    def advance(self, position: Json, range: Json, task: Task) -> Json:
        return self._real.advance(position, range, task) if self.passive and self.position is None else self.position

    def files(self, position: Json) -> list[str]:
        return self._real.files(position)

    def describe(self, range: Json) -> str:
        return self._real.describe(range)


class Recorder(EngineSink):
    """Writes `<sink>/batch-<number>-<partition>`: Parquet for tables, and a line for each Python row.

    A receipt is `[partition, staged file]`. Its origin is not the real sink's, so no job can ever hand it to that sink.
    """

    folder: str

    def __init__(self, default_name: str, origin: str, into: Storage, folders: dict[str, str]) -> None:
        self.default_name, self.origin, self._into, self._folders = default_name, origin, into, folders

    def attach(self, name: str, checkpoint: Storage) -> None:
        folder = folder_name(name)
        while folder == CHECKPOINT or self._folders.setdefault(folder.lower(), name) != name:
            folder += "-2"
        self.folder = folder

    def stage(self, rows: Any, task: Task) -> Json:
        if isinstance(rows, pa.Table):
            return [task.partition, task.write("parquet", memoryview(_parquet(output_of(rows))))]
        lines = (row if isinstance(row, bytes) else str(row).encode(errors="backslashreplace") for row in rows)
        return [task.partition, task.write("txt", b"\n".join([*lines, b""]))]

    def publish(self, job: str, batch: int, receipts: list[Json]) -> None:
        staged = (f"{CHECKPOINT}/{name}" for _, name in receipts)
        self._into.publish(zip(staged, self._names(batch, receipts), strict=True))

    def recall(self, batch: int, receipts: list[Json]) -> Any:
        names = self._names(batch, receipts)
        is_text = names[0].endswith(".txt")
        return read_lines(self._into, names) if is_text else read_back(self._into, names, pa.schema([]))

    def _names(self, batch: int, receipts: list[Json]) -> list[str]:
        return [f"{self.folder}/batch-{batch:010}-{at:05}.{name.rpartition('.')[2]}" for at, name in receipts]


def replayed(origin: str) -> str:
    """The origin of a sink's stand-in."""
    return f"a replay of {origin}"


def with_recorders(commit: Commit) -> Commit:
    """A commit in which the stand-ins recognise the real sinks as themselves."""
    steps = {
        name: dataclasses.replace(step, origins=[replayed(step.origins[0])]) if step.role == "sink" else step
        for name, step in commit.steps.items()
    }
    return dataclasses.replace(commit, steps=steps)


def _parquet(rows: pa.Table) -> pa.Buffer:
    """A column that Parquet cannot hold, such as an interval, is written as text."""
    for at, field in enumerate(rows.schema):
        try:
            Parquet(pa.schema([field]))
        except JobError:
            rows = rows.set_column(at, field.name, query(f"SELECT {quote(field.name)}::varchar FROM t", t=rows)[0])
    return Parquet(pa.schema([])).encode(rows)
