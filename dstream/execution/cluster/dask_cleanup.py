"""Drops what Dask remembers of dstream's finished tasks, and nothing that it remembers of anyone else's.

Dask's records are sized for computations that end. Under a stream of small graphs some grow for ever, and the rest
go on filling for hours. They are not part of Dask's interface, so a Dask that keeps them otherwise is left as it is.
"""

import contextlib
import threading
import time
import weakref
from typing import Any

from dask.utils import key_split

SPAN = {"name": ("dstream",), "ids": ("dstream",)}
"""All of dstream's tasks are in this span, which tells their records from others' on the scheduler."""

PROFILE_SECONDS = 30
"""How far back a worker's profile of dstream's tasks goes. Dask would keep 1,000 s, at about 150 kB each."""

_WORKER_SECONDS = 5

_lock = threading.Lock()
_due_at: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()


def tidy_scheduler(dask_scheduler: Any) -> None:
    """Drop the record of each graph that has ended."""
    _forget_keys()
    spans = dask_scheduler.extensions.get("spans")
    if span := spans and spans.spans.get(SPAN["ids"][0]):
        ended = sorted((group for group in span.groups if group.done), key=lambda group: group.stop)
        span.groups.difference_update(ended[:-1])  # A span with no group cannot say when it stopped.
        span._metadata = None
        for computation in dask_scheduler.computations:
            computation.groups.difference_update(ended[:-1])


def tidy_when_due(worker: Any) -> None:
    """In a task: now and then, have the worker's event loop, which owns its records, call `tidy_worker`."""
    with _lock:
        if (now := time.monotonic()) < _due_at.get(worker, now):
            return
        _due_at[worker] = now + _WORKER_SECONDS
    worker.loop.add_callback(tidy_worker, worker)


def tidy_worker(dask_worker: Any) -> None:
    """Drop old profiles of dstream's tasks. Each second has a profile for each kind of task, and one for all."""
    _forget_keys()
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        seconds = list(zip(dask_worker.profile_keys_history, dask_worker.profile_history, strict=True))
        for (_, by_kind), (_, whole) in seconds[:-PROFILE_SECONDS]:
            ours = [kind for kind in by_kind if kind.startswith("dstream-")]
            for kind in ours:
                del by_kind[kind]
            if ours and not by_kind:
                whole.update(count=0, children={})


def _forget_keys() -> None:
    """Dask memoises the prefixes of the last 100,000 keys. It is a pure function, and a batch's keys never recur."""
    with contextlib.suppress(AttributeError):
        key_split.cache_clear()
