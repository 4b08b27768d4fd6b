"""`Broadcast`: a read-only value that each worker receives once, however many tasks use it."""

from typing import Generic, TypeVar

from dstream.core import codes
from dstream.core.task import running
from dstream.execution.broadcast_store import BroadcastValue

T = TypeVar("T")


class Broadcast(Generic[T]):
    """A read-only value that each worker receives once. `sc.broadcast` makes one, and has an example."""

    def __init__(self, broadcast_value: BroadcastValue[T]) -> None:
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

    def _live(self) -> BroadcastValue[T]:
        if self._broadcast_value is None:
            raise codes.INVALID_STATE(
                "this broadcast has been destroyed.", "Use unpersist() for one that is needed again."
            )
        return self._broadcast_value
