"""The sink behind `saveAsTextFiles`: a folder `prefix-TIME_MS[.suffix]` for each batch that has rows.

A receipt is `[job, partition, staged name, folder]`. Two writers can have a batch with the same time, so the first to
publish claims the folder, by creating a hidden file in it. Its files are `part-00000` and on; another's have a tail.
"""

import contextlib
import os
import re
from collections.abc import Mapping
from typing import Any

from dstream.checkpoint.records import Json
from dstream.connectors.files.sink.recall import read_lines
from dstream.connectors.files.sink.staging import STAGED, StagedSink, is_hidden, staging
from dstream.core import codes
from dstream.core.storage import Location
from dstream.core.task import Task

_CLAIM = ".writer"


class TextBatchSink(StagedSink):
    """Writes each Python row as a line: bytes as they are, anything else as `str` gives it, in UTF-8."""

    def __init__(
        self,
        prefix: Location,
        suffix: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        if_exists: str = "fail",
    ) -> None:
        parent, slash, self._stem = os.fspath(prefix).rpartition("/")
        if parent.endswith(":/") or "/" in (suffix or ""):
            raise codes.INVALID_ARGUMENT(
                "saveAsTextFiles needs a prefix inside a folder or bucket, and a suffix with no slash."
            )
        super().__init__(parent + slash or ".", storage_options, if_exists)
        self._ending = "" if suffix is None else f".{suffix}"
        self.origin, self.default_name = f"{self.storage.url}/{self._stem}-*{self._ending}", f"textfiles-{self._stem}"

    def foreign(self, job: str) -> str | None:
        pattern = re.compile(rf"{re.escape(self._stem)}-\d{{10,}}{re.escape(self._ending)}")
        for folder in filter(pattern.fullmatch, self.storage.list()):
            if self._parts(folder) and not self._claimant(folder).startswith(staging(job)):
                return folder
        return None

    def stage(self, rows: list[Any], task: Task) -> Json:
        self.check_shared(task)
        job, name = task.batch.job, task.unique_name(STAGED)
        lines = [row if isinstance(row, bytes) else str(row).encode() for row in rows]
        self.storage.write(staging(job, name), b"\n".join([*lines, b""]))
        return [job, task.partition, name, f"{self._stem}-{task.batch.time_ms}{self._ending}"]

    def publish(self, job: str, batch: int, receipts: list[Json]) -> None:
        staged, folder = [staging(writer, name) for writer, _, name, _ in sorted(receipts)], receipts[0][3]
        # Each step looks first, so that a late repeat does not bring back a folder that its reader has removed.
        if self.storage.exists(staged[-1]):
            if not self._parts(folder):
                self._create(f"{folder}/{_CLAIM}", staged[0].encode())
            tail = "" if self._claimant(folder) == staged[0] else f"-{min(receipts)[2].removesuffix(f'.{STAGED}')}"
            self.move(job, batch, [(name, f"{folder}/part-{number:05}{tail}") for number, name in enumerate(staged)])
        if self._parts(folder):
            self._create(f"{folder}/_SUCCESS", b"")

    def recall(self, batch: int, receipts: list[Json]) -> list[str] | None:
        folder = receipts[0][3]
        parts = [f"{folder}/{name}" for name in self._parts(folder)]
        # Any more are another writer's, whose batch had the same time.
        return read_lines(self.storage, parts) if len(parts) == len(receipts) else None

    def _parts(self, folder: str) -> list[str]:
        return [name for name in self.storage.list(folder) if not is_hidden(name)]

    def _claimant(self, folder: str) -> str:
        return (self.storage.find(f"{folder}/{_CLAIM}") or b"").decode()

    def _create(self, name: str, data: bytes) -> None:
        with contextlib.suppress(FileExistsError):
            self.storage.create(name, data)
