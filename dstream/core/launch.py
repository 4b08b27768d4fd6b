"""What `dstream run` imposes on every context that its script makes. Flags beat the script, which beats settings."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class LaunchOptions:
    """Empty under plain Python. `on_job` is told of each job as it is made, and `on_open` just before it first runs.

    `connect(settings, attempt)` waits for a scheduler that is unavailable when a context is made.
    """

    master: Any = None
    checkpoint: str | None = None
    partitions: int | None = None
    until_idle: bool = False
    finish: bool = False
    resets: Collection[str] = ()
    replans: Collection[tuple[str, int]] = ()
    replaying: bool = False
    standby: bool = False
    accept_sink_change: int | None = None
    on_job: Callable[[Any], None] | None = None
    on_open: Callable[[Any], None] | None = None
    connect: Callable[[Any, Callable[[], Any]], Any] = lambda settings, attempt: attempt()


current = LaunchOptions()
"""Read only where a context is made, and passed down from there."""
