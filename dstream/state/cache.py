"""This process's bounded cache of a checkpoint's immutable files, memory-mapped and checked once.

A file's name is never reused, so an entry cannot go stale, and losing one costs only a read.
"""

import contextlib
import functools
import os
import tempfile
import threading
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dstream.core import codes
from dstream.core.errors import CheckpointError, one_line
from dstream.core.messages import savepoint_remedy
from dstream.core.outages import limit_remedy, outage
from dstream.core.task import FILES, BatchInfo, Task, batch_of, running
from dstream.state.pages import Resident, checksum

_MAX_FILES = 2048
_UNMAPPED_BYTES = 32 << 10
_SWEEP_BATCHES = 100
_BEHIND_BYTES = 8 << 20
_WRITTEN = "written"

Parse = Callable[[pa.Buffer], Any]


class _Entry(NamedTuple):
    """`path` is that of a local file."""

    parsed: Any
    data: pa.Buffer
    path: str | None

    @property
    def is_mapped(self) -> bool:
        return self.data.size >= _UNMAPPED_BYTES


class FileCache:
    """Parsed files, least recently used first."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[tuple[str, str], _Entry] = OrderedDict()
        self._resident = Resident()
        self._swept_at = 0
        self.size = 0

    def read(self, batch: BatchInfo, name: str, crc32: int, parse: Parse) -> Any:
        """The parsed content of a file that a commit names."""
        key = (batch.storage.url, name)
        with self._lock:
            if entry := self._entries.get(key):
                self._entries.move_to_end(key)
                if entry.is_mapped:
                    self._resident.use(entry.data)
                return entry.parsed
        try:
            with batch.storage.guard():
                data = _map(batch.storage.path(name)) if batch.storage.local else _map_copy(batch.storage.read(name))
        except FileNotFoundError:
            raise _damaged(batch, name, "is missing") from None
        if checksum(data) != crc32:
            raise _damaged(batch, name, "does not match its checksum")
        return self._keep(batch, name, data, parse)

    def write(
        self, task: Task, extension: str, data: pa.Buffer, parse: Parse, *, behind: bool = False
    ) -> tuple[str, int]:
        """Write a new file and keep it, since the next batch will read it. Returns its name and checksum.

        A file that the task will not read may be written `behind` its later steps. The task ends once that is done.
        """
        name, storage = f"{FILES}/{task.unique_name(extension)}", task.batch.storage

        def write() -> None:
            storage.write(name, memoryview(data))
            is_shared = storage.local and data.size >= _UNMAPPED_BYTES
            self._keep(task.batch, name, _map(storage.path(name)) if is_shared else _map_copy(data), parse)

        if behind and running.get() is task and data.size <= _BEHIND_BYTES and (storage.local or storage.on_s3):
            task.note(_WRITTEN, None, _writers(os.getpid()).submit(write).result)
        else:
            write()
        return name, zlib.crc32(data)

    def discard(self, batch: BatchInfo, names: Iterable[str]) -> None:
        """Forget files that later batches will not read, so that deleting them frees the disk."""
        self._forget([(batch.storage.url, name) for name in names])

    def clear(self) -> None:
        """Forget everything, as a new process would have."""
        self._forget(list(self._entries))

    def _keep(self, batch: BatchInfo, name: str, data: pa.Buffer, parse: Parse) -> Any:
        entry = _Entry(parse(data), data, batch.storage.path(name) if batch.storage.local else None)
        with self._lock:
            if self._entries.setdefault((batch.storage.url, name), entry) is entry:
                self.size += data.size
                if entry.is_mapped:
                    self._resident.use(data)
            while self.size > batch.settings.cache_bytes or len(self._entries) > _MAX_FILES:
                self._drop(next(iter(self._entries)))
            sweeps, self._swept_at = batch.number >= self._swept_at + _SWEEP_BATCHES, min(self._swept_at, batch.number)
            if sweeps:
                self._swept_at = batch.number
        if sweeps:
            self._sweep(batch)
        return entry.parsed

    def _sweep(self, batch: BatchInfo) -> None:
        """Forget deleted files, such as those that another worker has compacted, since a mapping holds their space."""
        with self._lock:
            paths = {key: entry.path for key, entry in self._entries.items()}
        self._forget([key for key, path in paths.items() if path and not os.path.exists(path)])
        if not batch.storage.local:
            with contextlib.suppress(OSError):
                there = {f"{FILES}/{name}" for name in batch.storage.list(FILES)}
                self.discard(batch, [name for url, name in paths if url == batch.storage.url and name not in there])

    def _forget(self, keys: Iterable[tuple[str, str]]) -> None:
        with self._lock:
            for key in keys:
                self._drop(key)

    def _drop(self, key: tuple[str, str]) -> None:
        if entry := self._entries.pop(key, None):
            self.size -= entry.data.size
            if entry.is_mapped:
                self._resident.forget(entry.data)


CACHE = FileCache()


@functools.cache
def _writers(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="dstream-write")


def _map(path: str) -> pa.Buffer:
    with pa.memory_map(path) as file:
        return file.read_buffer()


def _map_copy(data: Any) -> pa.Buffer:
    """Move bytes to a nameless local file, whose space returns when the mapping goes, even after a kill."""
    if len(data) < _UNMAPPED_BYTES:
        return pa.py_buffer(data)
    folder = tempfile.gettempdir()
    try:
        os.makedirs(folder, 0o700, exist_ok=True)  # A cleaner of old files may have removed it while the job ran.
        with tempfile.NamedTemporaryFile(prefix="dstream-", dir=folder) as file:
            file.write(np.frombuffer(data, np.uint8).data)
            file.flush()
            return _map(file.name)
    except OSError as error:
        where = f"the temporary folder {folder}"
        remedy = limit_remedy(str(error)) or "Make it a folder that the job can write to, or set TMPDIR to one."
        raise outage(error, where) or codes.STORAGE_REFUSED(
            f"{where} cannot hold state: {one_line(error)}", remedy
        ) from error


def _damaged(batch: BatchInfo, name: str, fault: str) -> CheckpointError:
    if batch.storage.local and not batch.storage.exists(""):
        return codes.CHECKPOINT_NOT_FOUND(
            f"the checkpoint at {batch.storage.url} was removed while the job ran, and {name} with it.",
            "Restore it from a copy, or start afresh. Give the job a checkpoint where nothing deletes old files.",
        )
    remedy = "Restore that file from a copy."
    if written_in := batch_of(name):
        remedy += f"\n  {savepoint_remedy(batch.storage.url, written_in - 1)} That batch must still be retained."
    return codes.CHECKPOINT_CORRUPT(f"the checkpoint at {batch.storage.url} is damaged: {name} {fault}.", remedy)
