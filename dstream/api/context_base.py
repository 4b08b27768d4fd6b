"""What every part of `StreamingContext` has."""

from dstream.api.listener import Listeners
from dstream.driver.job import Job
from dstream.driver.recent import Recent
from dstream.rdd.context import DaskContext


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
