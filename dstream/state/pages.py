"""Keeps memory-mapped files from filling a worker's memory limit.

Mapped pages that have been touched count as the process's own, so Dask would pause or kill a worker for state that
the system could drop at any time. Releasing pages loses nothing: they stay in the system's page cache, and the
mapping stays valid for every thread that is reading it.
"""

import ctypes
import functools
import math
import mmap
import sys
import threading
import zlib
from collections import OrderedDict

import pyarrow as pa

_SHARE_OF_MEMORY = 16
_PIECES_IN_MEMORY = 64
_CHUNK_BYTES = 8 << 20
_libc = functools.cache(ctypes.CDLL)


def worker_memory() -> int | None:
    """The memory limit of the Dask worker that runs this task, if there is one."""
    try:
        return sys.modules["distributed"].get_worker().memory_manager.memory_limit or None
    except (KeyError, ValueError):
        return None


def mergeable_bytes() -> float:
    """The most state that a task here should rewrite at once, which takes several copies of it."""
    return (worker_memory() or math.inf) / _PIECES_IN_MEMORY


class Resident:
    """The mappings in recent use. One lookup may touch all of a file, so each counts in full."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._mappings: OrderedDict[int, pa.Buffer] = OrderedDict()
        self._size = 0

    def use(self, mapping: pa.Buffer) -> None:
        """Make room for a mapping that is about to be read."""
        if (memory := worker_memory()) is None:
            return
        with self._lock:
            self._size += 0 if mapping.address in self._mappings else mapping.size
            self._mappings[mapping.address] = mapping
            self._mappings.move_to_end(mapping.address)
            while self._size > memory // _SHARE_OF_MEMORY and len(self._mappings) > 1:
                oldest = self._mappings.popitem(last=False)[1]
                self._size -= oldest.size
                _release_pages(oldest)

    def forget(self, mapping: pa.Buffer) -> None:
        with self._lock:
            self._size -= 0 if self._mappings.pop(mapping.address, None) is None else mapping.size


def checksum(mapping: pa.Buffer) -> int:
    """The CRC-32 of a mapped file, of which little is resident at a time."""
    crc32 = 0
    for start in range(0, mapping.size, _CHUNK_BYTES):
        chunk = mapping[start : start + _CHUNK_BYTES]
        crc32 = zlib.crc32(chunk, crc32)
        if mapping.size > _CHUNK_BYTES:
            _release_pages(chunk)
    return crc32


def _release_pages(mapping: pa.Buffer) -> None:
    """Only for a read-only mapping of a file: on other memory, this call would zero the pages."""
    if hasattr(mmap, "MADV_DONTNEED"):
        # Python's own mmap has `madvise`, but holds a file descriptor for each mapping.
        _libc(None).madvise(ctypes.c_void_p(mapping.address), ctypes.c_size_t(mapping.size), mmap.MADV_DONTNEED)
