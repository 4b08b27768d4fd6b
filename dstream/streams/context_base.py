"""What every part of `StreamingContext` has."""

from dstream.dataset.context import DaskContext
from dstream.streams.job import Job
from dstream.streams.listener import Listeners
from dstream.streams.recent import Recent


class ContextBase:
    """The groups of `StreamingContext`'s methods each extend this, in a file of their own."""

    _job: Job
    _sc: DaskContext
    _listeners: Listeners
    _recent: Recent

    @property
    def sparkContext(self) -> DaskContext:
        """The `DaskContext` that runs the batches."""
        return self._sc
