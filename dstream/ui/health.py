"""The statuses that a job can have, and what those who show a job need of it."""

from typing import Any, Protocol

STATUSES = ("failed", "waiting", "behind", "running", "idle", "standby", "starting", "stopped", "finished")
"""Of several jobs, the status that comes first here speaks for all."""

UNHEALTHY = ("failed", "waiting")
ENDED = ("failed", "stopped", "finished")


class JobView(Protocol):
    """A job, seen from another thread. No call waits for the driver, storage or the cluster."""

    def summary(self) -> dict[str, Any]:
        """Its status and figures, as JSON with no secret in it."""

    def details(self) -> dict[str, Any]:
        """The summary, and the stages, workers and rejected rows as they were last seen."""

    def refresh(self) -> None:
        """Have stale details fetched."""

    @property
    def is_expecting(self) -> bool:
        """Whether fresh details should come in a moment."""
