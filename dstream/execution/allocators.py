"""How much freed memory a worker keeps for its next task: as a plain process would while there is room, else none.

Dask's nanny starts a worker with glibc told to return every freed block over 64 kB, so each batch would fault all of
its memory in afresh. That is lifted only while dstream's tasks keep coming and well under half of the memory limit
is in use, and never where the cluster's owner has chosen the allocator's settings.
"""

import ctypes
import functools
import math
import os
import platform
import threading
import time
from typing import Any

import pyarrow as pa

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_NANNY = {_TRIM_THRESHOLD: 64 << 10, _MMAP_THRESHOLD: 128 << 10}
_PLAIN = {_TRIM_THRESHOLD: 64 << 20, _MMAP_THRESHOLD: 32 << 20}
"""The values to which glibc, left alone, rises by itself."""

_LEAST_ROOM = 2 * _PLAIN[_TRIM_THRESHOLD]
_LOOK_SECONDS = 0.5


class Allocators:
    """This process's. Its methods may be called from any thread."""

    idle_seconds = 15.0

    def __init__(self) -> None:
        self._lock, self._used_at = threading.Lock(), 0.0
        self.keeps = False

    def after_task(self, worker: Any) -> None:
        """Keep what the task has freed, or return it."""
        if (room := _room(worker)) < 0:
            pa.default_memory_pool().release_unused()  # Or Dask would pause the worker for it.
        if room < _LEAST_ROOM:
            return
        with self._lock:
            self._used_at = time.monotonic()
            if not self.keeps and worker.nanny and _nannys_glibc():
                self._set(keeps=True)
                worker.loop.add_callback(self._watch, worker)

    def _watch(self, worker: Any) -> None:
        with self._lock:
            if time.monotonic() - self._used_at < self.idle_seconds and _room(worker) >= _LEAST_ROOM:
                worker.loop.call_later(_LOOK_SECONDS, self._watch, worker)
                return
            self._set(keeps=False)
        _nannys_glibc().malloc_trim(0)

    def _set(self, *, keeps: bool) -> None:
        self.keeps = keeps
        for option, size in (_PLAIN if keeps else _NANNY).items():
            _nannys_glibc().mallopt(option, size)


ALLOCATORS = Allocators()


def _room(worker: Any) -> float:
    """For each thread, the bytes that are left below half of the worker's limit."""
    limit = worker.memory_manager.memory_limit
    return (limit / 2 - worker.monitor.get_process_memory()) / worker.state.nthreads if limit else math.inf


@functools.cache
def _nannys_glibc() -> Any:
    """The C library, if it is glibc and its thresholds are the nanny's default."""
    chosen = [os.environ.get(name) for name in ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES")]
    is_default = chosen == [str(_NANNY[_TRIM_THRESHOLD]), None, None]
    return ctypes.CDLL(None) if is_default and platform.libc_ver()[0] == "glibc" else None
