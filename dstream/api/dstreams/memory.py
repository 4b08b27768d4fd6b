"""The methods of `DStream` that keep batches in memory, and those that PySpark needs for it and dstream does not."""

from datetime import datetime
from typing import Self

from dstream.api.dstreams.base import DStreamBase
from dstream.api.dstreams.calls import lend
from dstream.core.durations import Duration, to_ms
from dstream.core.errors import JobError
from dstream.rdd.conf import StorageLevel
from dstream.rdd.rdd import RDD


class MemorySteps(DStreamBase):
    """A batch is computed once however many steps read it, and every commit saves all state."""

    def cache(self) -> Self:
        """Changes nothing: each batch is computed once anyway.

        >>> ssc.queueStream([[1]]).cache().is_cached
        True
        """
        return self.persist(StorageLevel.MEMORY_ONLY)

    def persist(self, storageLevel: StorageLevel) -> Self:
        """Changes nothing, like `cache`.

        >>> ssc.queueStream([[1]]).persist(StorageLevel.MEMORY_AND_DISK).is_cached
        True
        """
        if not isinstance(storageLevel, StorageLevel):
            raise TypeError(f"persist takes a StorageLevel, not {storageLevel!r}.")
        self.is_cached = True
        return self

    def checkpoint(self, interval: Duration) -> Self:
        """Changes nothing: state is saved at every batch, and has no lineage to cut.

        >>> ssc.queueStream([[1]]).checkpoint(10).is_checkpointed
        True
        """
        to_ms(interval, "interval")
        self.is_checkpointed = True
        return self

    def slice(self, begin: datetime | float, end: datetime | float) -> list[RDD]:
        """The RDDs from `begin` to `end`, both included, among those that `ssc.remember` has kept since the start.

        A time is a datetime, or seconds since the epoch, and stands for the batch at or before it.

        >>> ssc.remember(60)
        >>> numbers = ssc.queueStream([[1], [2], [3]])
        >>> numbers.foreachRDD(lambda rdd: None)
        >>> times = [ssc.step().time_ms / 1000 for _ in range(3)]
        >>> [rdd.collect() for rdd in numbers.slice(times[1], times[2])]
        [[2], [3]]
        """
        recent = self._ssc._recent
        if recent.span_ms is None:
            raise JobError("slice needs batches that are remembered.", "Call ssc.remember(duration) before the start.")
        first_ms, last_ms = (round((t.timestamp() if isinstance(t, datetime) else t) * 1000) for t in (begin, end))
        return [
            lend(dataset, self._sc)
            for time_ms, dataset in recent.batches(self._node)
            if first_ms - self._period_ms < time_ms <= last_ms
        ]
