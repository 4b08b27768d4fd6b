"""What `dstream run` imposes on every context that its script makes. Flags beat the script, which beats settings."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Launch:
    """Empty under plain Python. `on_job` is told of each job as it is made, and `on_open` just before it first runs.

    `connect(settings, attempt)` waits for a scheduler that is away when a context is made.
    """

    master: Any = None
    checkpoint: str | None = None
    partitions: int | None = None
    until_idle: bool = False
    finish: bool = False
    resets: list[str] = field(default_factory=list)
    on_job: Callable[[Any], None] | None = None
    on_open: Callable[[Any], None] | None = None
    replaying: bool = False
    standby: bool = False
    accept_sink_change: int | None = None
    replans: list[tuple[str, int]] = field(default_factory=list)
    connect: Callable[[Any, Callable[[], Any]], Any] = lambda settings, attempt: attempt()


current = Launch()
