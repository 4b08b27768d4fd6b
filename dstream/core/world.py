"""Time and randomness, which are passed in so that a test can replay any run."""

import itertools
import secrets
import threading
import time


class Clock:
    """The machine's clock."""

    def now_ms(self) -> int:
        """Milliseconds since the epoch."""
        return time.time_ns() // 1_000_000

    def wait(self, ms: float, interrupt: threading.Event) -> None:
        """Let `ms` pass, or less if `interrupt` is set."""
        interrupt.wait(ms / 1000)


class ManualClock(Clock):
    """A clock that moves only when it is waited on or set."""

    def __init__(self, time_ms: int) -> None:
        self.time_ms = time_ms

    def now_ms(self) -> int:
        return self.time_ms

    def wait(self, ms: float, interrupt: threading.Event) -> None:
        self.time_ms += round(ms)


class Ids:
    """Ids that no other execution draws. They ignore `random.seed`, which users' code may call."""

    def draw(self) -> str:
        """Sixteen hexadecimal digits."""
        return secrets.token_hex(8)


class CountedIds(Ids):
    """Ids in sequence, for a world that lives in one process."""

    def __init__(self) -> None:
        self._counter = itertools.count(1)

    def draw(self) -> str:
        return f"{next(self._counter):016x}"
