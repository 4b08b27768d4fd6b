"""The clock and random ids, which are passed in so that a test can replay any run."""

import contextlib
import functools
import secrets
import sys
import threading
import time
from pathlib import Path
from typing import Any

from dstream.core.messages import log
from dstream.core.progress import format_seconds

_CONFIRM_MS = 60_000
"""A jump of the machine's clock is followed once it has lasted this long."""

_NOISE_MS = 1000
_RESTART_MS = 600_000
"""A clock that was changed during a longer stop has probably been that way for a while."""


class Ids:
    """Ids that no other execution draws. They ignore `random.seed`, which users' code may call."""

    def draw(self) -> str:
        """Sixteen hexadecimal digits."""
        return secrets.token_hex(8)


class Clock:
    """The machine's clock, without its brief jumps.

    The time is the machine's uptime, which nobody can set, plus an offset. A batch's time can never decrease, so
    a new offset is believed only once it has lasted.
    """

    _offset_ms: int | None = None
    _jump: tuple[int, int] | None = None
    """An offset that is not yet believed, and the uptime at which it was first seen."""

    def machine_ms(self) -> int:
        """What the machine's clock says, right or wrong."""
        return time.time_ns() // 1_000_000

    def uptime_ms(self) -> int:
        """On Linux it goes on during a suspend. Where it does not, a suspend looks like a lasting jump."""
        if sys.platform == "linux":
            return time.clock_gettime_ns(time.CLOCK_BOOTTIME) // 1_000_000
        return time.monotonic_ns() // 1_000_000

    def now_ms(self) -> int:
        """Milliseconds since the epoch."""
        machine_ms, uptime_ms = self.machine_ms(), self.uptime_ms()
        offset_ms, believed_ms, jump = machine_ms - uptime_ms, self._offset_ms, self._jump
        if believed_ms is not None and abs(offset_ms - believed_ms) > _NOISE_MS:
            if jump is None or abs(offset_ms - jump[0]) > _NOISE_MS:
                jump = self._jump = offset_ms, uptime_ms
                log.warning(
                    "the machine's clock has jumped %s by %s. Batch times follow it if that lasts for %s",
                    "ahead" if offset_ms > believed_ms else "back",
                    *(format_seconds(ms / 1000) for ms in (abs(offset_ms - believed_ms), _CONFIRM_MS)),
                )
            if uptime_ms - jump[1] < _CONFIRM_MS:
                return uptime_ms + believed_ms
        self._offset_ms, self._jump = offset_ms, None
        return machine_ms

    def save(self) -> Any:
        """For a commit: what a restart on this machine needs to notice that the clock has jumped."""
        return {"boot": _boot_id(), "uptime_ms": self.uptime_ms(), "offset_ms": self._offset_ms, "jump": self._jump}

    def resume(self, saved: Any) -> None:
        """Go on from what `save` gave, if that was lately and since the machine booted.

        Args:
            saved: What `save` returned.
        """
        if saved and saved["boot"] == _boot_id() and 0 <= self.uptime_ms() - saved["uptime_ms"] <= _RESTART_MS:
            self._offset_ms, self._jump = saved["offset_ms"], saved["jump"] and tuple(saved["jump"])

    def wait(self, ms: float, interrupt: threading.Event) -> None:
        """Let `ms` pass, or less if `interrupt` is set.

        Args:
            ms: How long to wait, in milliseconds.
            interrupt: An event that ends the wait early. A manual clock never blocks, and so ignores it.
        """
        interrupt.wait(ms / 1000)


class ManualClock(Clock):
    """A clock that moves only when it is waited on or set.

    Args:
        time_ms: Its first time, in milliseconds since the epoch.
    """

    def __init__(self, time_ms: int) -> None:
        self.time_ms = time_ms

    def machine_ms(self) -> int:
        return self.time_ms

    def now_ms(self) -> int:
        return self.time_ms

    def save(self) -> None:
        return None

    def wait(self, ms: float, interrupt: threading.Event) -> None:
        self.time_ms += round(ms)


@functools.cache
def _boot_id() -> str:
    """Equal wherever uptimes can be compared: on Linux until the machine boots again, and elsewhere in one process."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return Ids().draw()
