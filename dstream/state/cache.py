"""This process's bounded cache of a checkpoint's immutable files, memory-mapped and checked once.

A file's name is never reused, so an entry cannot go stale, and losing one costs only a read.
"""

import tempfile
import threading
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.core.errors import CheckpointError
from dstream.core.task import BatchInfo, Task

_MAX_FILES = 2048
_UNMAPPED_BYTES = 32 << 10

Parse = Callable[[pa.Buffer], Any]


class FileCache:
    """Parsed files, least recently used first."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[tuple[str, str], tuple[Any, int]] = OrderedDict()
        self.size = 0

    def read(self, batch: BatchInfo, name: str, crc32: int, parse: Parse) -> Any:
        """The parsed content of a file that a commit names."""
        key = (batch.storage.url, name)
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key][0]
        try:
            data = _map(batch.storage.path(name)) if batch.storage.local else _map_copy(batch.storage.read(name))
        except FileNotFoundError:
            raise _damaged(batch, name, "is missing") from None
        if zlib.crc32(data) != crc32:
            raise _damaged(batch, name, "does not match its checksum")
        return self._keep(batch, name, data, parse)

    def write(self, task: Task, extension: str, data: pa.Buffer, parse: Parse) -> tuple[str, int]:
        """Write a new file and keep it, since the next batch will read it. Returns its name and checksum."""
        name, storage = task.write(extension, memoryview(data)), task.batch.storage
        mapped = data if data.size < _UNMAPPED_BYTES else _map(storage.path(name)) if storage.local else _map_copy(data)
        self._keep(task.batch, name, mapped, parse)
        return name, zlib.crc32(data)

    def discard(self, batch: BatchInfo, names: Iterable[str]) -> None:
        """Forget files that later batches will not read, so that deleting them frees the disk."""
        with self._lock:
            for name in names:
                self.size -= self._entries.pop((batch.storage.url, name), (None, 0))[1]

    def clear(self) -> None:
        """Forget everything, as a new process would have."""
        with self._lock:
            self._entries.clear()
            self.size = 0

    def _keep(self, batch: BatchInfo, name: str, data: pa.Buffer, parse: Parse) -> Any:
        parsed = parse(data)
        with self._lock:
            if (batch.storage.url, name) not in self._entries:
                self._entries[batch.storage.url, name] = (parsed, data.size)
                self.size += data.size
            while self.size > batch.settings.cache_bytes or len(self._entries) > _MAX_FILES:
                self.size -= self._entries.popitem(last=False)[1][1]
        return parsed


CACHE = FileCache()


def _map(path: str) -> pa.Buffer:
    with pa.memory_map(path) as file:
        return file.read_buffer()


def _map_copy(data: Any) -> pa.Buffer:
    """Move bytes to a nameless local file, whose space returns when the mapping goes, even after a kill."""
    if len(data) < _UNMAPPED_BYTES:
        return pa.py_buffer(data)
    with tempfile.NamedTemporaryFile(prefix="dstream-") as file:
        file.write(np.frombuffer(data, np.uint8).data)
        file.flush()
        return _map(file.name)


def _damaged(batch: BatchInfo, name: str, fault: str) -> CheckpointError:
    return CheckpointError(
        f"the checkpoint at {batch.storage.url} is damaged: {name} {fault}.", "Restore that file from a copy."
    )
