"""The source behind `ssc.table`: it calls the user's loader, and saves what comes back in the checkpoint.

A range and a position are the same value, which names a snapshot's Arrow IPC `file` with its `crc32` and `sha256`, and
says when it was loaded (`loaded_ms`, in batch time). The plan fixes it, so every attempt at a batch sees the same rows.
"""

import functools
import hashlib
import time
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa

from dstream.checkpoint.records import Json, Saved
from dstream.core import codes
from dstream.core.errors import JobError, blame
from dstream.core.frames import to_arrow
from dstream.core.storage import Storage
from dstream.core.task import Task
from dstream.execution.dataset import Dataset, from_partitions
from dstream.execution.formats import ROWS
from dstream.execution.functions import Fingerprint, legacy_fingerprint, step_name
from dstream.expr.schemas import canonical, conform, format_schema
from dstream.graph.captured import settings_digest
from dstream.graph.contracts import EngineSource, Request, RequiredColumns, Slice
from dstream.graph.graph import digest


class SnapshotSource(EngineSource):
    """With no `schema`, the loader is called at once to find it. Those rows serve the first batch, if it comes soon."""

    default_name = "table"
    passive = True
    schema: pa.Schema

    def __init__(self, loader: Callable[[], Any], refresh_ms: int, schema: pa.Schema | None) -> None:
        self.label, self._loader, self._refresh_ms = step_name("table", loader), loader, refresh_ms
        self.fingerprint = _identity(loader)
        self._early: tuple[pa.Table, float] | None = None
        if schema is None:
            rows = to_arrow(loader(), f"the result of {self.label}")
            schema, self._early = canonical(rows.schema), (rows, time.monotonic() + refresh_ms / 1000)
        self.schema, self.origin = schema, f"table of {format_schema(schema)}"

    def __getstate__(self) -> dict[str, Any]:
        """`getOrCreate` saves the job for a later process, whose clock could not tell how old the early rows are."""
        return {**vars(self), "_early": None}

    def signature(self) -> Json:
        return digest(self.fingerprint, self.origin)

    def incompatibility(self, saved: Json) -> str | None:
        is_same = saved in _signatures(self.fingerprint, self.origin)
        return None if is_same else "has another loader or other columns now"

    def plan(self, position: Json, request: Request) -> Slice | None:
        early, self._early = self._early, None
        now_ms = request.task.batch.time_ms
        if position is not None and now_ms - position["loaded_ms"] < self._refresh_ms:
            return None
        try:
            loaded = early[0] if early and time.monotonic() < early[1] else self._loader()
        except Exception as error:
            blame(self.label, error)
        data = self._encode(loaded)
        sha256 = hashlib.sha256(data).hexdigest()
        if position is None or position["sha256"] != sha256:  # Otherwise workers keep the index that they have.
            position = {"file": request.task.write("arrow", data), "crc32": zlib.crc32(data), "sha256": sha256}
        return Slice({**position, "loaded_ms": now_ms})

    def read(self, range: Json, columns: RequiredColumns, num_partitions: Callable[[int], int]) -> Dataset:
        """No rows flow from here. A join's tasks open the file themselves, once in each process."""
        return from_partitions(self.label, ROWS, [])

    def advance(self, position: Json, range: Json, task: Task) -> Json:
        return range

    def files(self, position: Json) -> list[str]:
        return [position["file"]]

    def describe(self, range: Json) -> str:
        return f"a snapshot of {self.label}"

    def _encode(self, loaded: Any) -> memoryview:
        try:
            rows = conform(to_arrow(loaded, "it"), self.schema)
        except JobError as error:
            raise codes.SCHEMA_MISMATCH(
                f"the result of {self.label} does not fit ({format_schema(self.schema)}): {error}",
                'Fix what the loader returns, or state the columns with schema="name type, ...".',
            ) from None
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, self.schema) as writer:
            writer.write_table(rows.combine_chunks())
        return memoryview(sink.getvalue())


def saved_schema(loader: Callable[[], Any], steps: Iterable[Saved], checkpoint: Storage) -> pa.Schema | None:
    """The columns of this loader's saved snapshot, if there is no doubt which that is."""
    fingerprint = _identity(loader)
    own = (step for step in steps if step.value and step.signature in _signatures(fingerprint, *step.origins))
    files = list({step.origins[0]: step.value["file"] for step in own}.values())
    return pa.ipc.open_file(checkpoint.read(files[0])).schema if len(files) == 1 else None


def _signatures(fingerprint: Fingerprint, *origins: str) -> list[str]:
    return [digest(text, *origins) for text in (fingerprint, fingerprint.legacy)]


def _identity(loader: Callable[[], Any]) -> Fingerprint:
    """Partials of one function, such as `read_csv`, differ only in the paths that they are given."""
    given = [*loader.args, *loader.keywords.values()] if isinstance(loader, functools.partial) else []
    paths = [str(value) for value in given if isinstance(value, str) or hasattr(value, "__fspath__")]
    return Fingerprint.of(settings_digest(loader), digest(legacy_fingerprint(loader), *paths), loader=loader)
