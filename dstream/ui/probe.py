"""A fact that takes a call to storage or to the cluster, which may hang. Nobody who reads it ever waits for that."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from dstream.core.messages import log

T = TypeVar("T")

_TIMEOUT_SECONDS = 1.5


class Probe(Generic[T]):
    """`value` is the last answer that came. At most one call is under way, and none unless someone asks."""

    def __init__(self, ask: Callable[[], T], value: T, fresh_seconds: float) -> None:
        self.value, self._ask, self._fresh_seconds = value, ask, fresh_seconds
        self._asked_at = -float("inf")
        self._asking = threading.Lock()

    @property
    def expected(self) -> bool:
        """Whether an answer is on its way, and worth waiting a moment for."""
        return self._asking.locked() and time.monotonic() - self._asked_at < _TIMEOUT_SECONDS

    def refresh(self) -> None:
        """Ask again, on another thread, if the value is stale."""
        if time.monotonic() - self._asked_at >= self._fresh_seconds and self._asking.acquire(blocking=False):
            self._asked_at = time.monotonic()
            with contextlib.suppress(RuntimeError):  # Python is exiting.
                threading.Thread(target=self._run, name="dstream-probe", daemon=True).start()

    def _run(self) -> None:
        try:
            self.value = self._ask()
        except Exception:  # If it matters to the job, the driver meets it too, and reports it.
            log.debug("could not refresh a part of the page", exc_info=True)
        finally:
            self._asking.release()
