"""Streams that cannot seek, kept where they stopped, so that a file's next range goes on from the one before it."""

import atexit
import threading
from collections.abc import Hashable
from typing import Any, NamedTuple

_KEPT_BYTES = 96 << 20


class _Idle(NamedTuple):
    identity: Hashable
    stream: Any
    size: int


class OpenStreams:
    """Streams that nobody is reading, least recently used first. Each can give what lies at its `start` and after."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[_Idle] = []
        atexit.register(self._idle.clear)  # A stream cannot be closed once Python has unloaded its library.

    def take(self, identity: Hashable, start: int) -> Any:
        """The stream that is nearest before `start`, if there is one."""
        with self._lock:
            alike = ((idle.stream.start, at) for at, idle in enumerate(self._idle) if idle.identity == identity)
            usable = [(own, at) for own, at in alike if own <= start]
            return self._idle.pop(max(usable)[1]).stream if usable else None

    def keep(self, identity: Hashable, stream: Any, size: int) -> None:
        """Give back a stream that holds `size` bytes of memory."""
        with self._lock:
            self._idle.append(_Idle(identity, stream, size))
            while sum(idle.size for idle in self._idle) > _KEPT_BYTES:
                del self._idle[0]


STREAMS = OpenStreams()
