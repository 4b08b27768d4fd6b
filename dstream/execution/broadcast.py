"""Broadcast variables: read-only values that reach each worker once, not inside every task."""

import pickle
import threading
import weakref
from collections import deque
from typing import Any, Generic, TypeVar

from dstream.core import codes
from dstream.core.task import running
from dstream.execution.executors import Executor

T = TypeVar("T")

_lock = threading.RLock()
_received: dict[str, bytes] = {}
_opened: dict[str, Any] = {}


class Broadcast(Generic[T]):
    """A read-only value that each worker receives once. `sc.broadcast` makes one, and has an example."""

    def __init__(self, broadcast_value: "BroadcastValue[T]") -> None:
        self._broadcast_value: BroadcastValue[T] | None = broadcast_value

    @property
    def value(self) -> T:
        """The value. The tasks of one worker share it, so they must not change it."""
        return self._live().value

    def unpersist(self, blocking: bool = False) -> None:
        """Free the workers' copies. The value is sent again if it is used again.

        Args:
            blocking: Ignored.
        """
        if running.get() is not None:
            raise RuntimeError("A broadcast can be unpersisted or destroyed only on the driver.")
        self._live().withdraw()

    def destroy(self, blocking: bool = False) -> None:
        """Free every copy. The broadcast cannot be used again.

        Args:
            blocking: Ignored.
        """
        self.unpersist()
        self._broadcast_value = None

    def _live(self) -> "BroadcastValue[T]":
        if self._broadcast_value is None:
            raise codes.INVALID_STATE(
                "this broadcast has been destroyed.", "Use unpersist() for one that is needed again."
            )
        return self._broadcast_value


class BroadcastValue(Generic[T]):
    """A value that pickles as its name. It is sent when first pickled, and withdrawn once the driver drops it."""

    def __init__(self, value: T, executor: Executor, dropped: deque[str]) -> None:
        self.name = f"dstream-broadcast-{executor.ids.draw()}"
        self._value, self._sent = value, False
        self._executor: Executor | None = executor
        # A finaliser may run on any thread, even the client's own, so it leaves the call to the next graph.
        weakref.finalize(self, dropped.append, self.name)

    @property
    def value(self) -> T:
        """The value; on a worker, one copy for all of its tasks."""
        if "_value" in vars(self):
            return self._value
        with _lock:
            if self.name not in _opened:
                if self.name not in _received:
                    raise RuntimeError("A broadcast value is not on this worker. Was it unpersisted while in use?")
                _opened[self.name] = pickle.loads(_received[self.name])
                _received[self.name] = b""  # One copy is enough.
            return _opened[self.name]

    def withdraw(self) -> None:
        """Free the workers' copies. The value is sent again if it is used again."""
        if self._executor is not None:
            self._executor.unshare(self.name)
            self._sent = False

    def __getstate__(self) -> dict[str, Any]:
        if self._executor is not None and not self._executor.remote:
            return {"name": self.name, "_executor": None, "_value": self._value}
        if self._executor is not None and not self._sent:
            self._executor.share(self.name, self._value)
            self._sent = True
        return {"name": self.name, "_executor": None}


def receive(name: str, pickled: bytes) -> None:
    """On a worker: keep a broadcast value. It is unpickled by the first task that needs it."""
    _received.setdefault(name, pickled)


def discard(name: str) -> None:
    """On a worker: forget a broadcast value."""
    _received.pop(name, None)
    _opened.pop(name, None)
