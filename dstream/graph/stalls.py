"""Tells the user what a step's windows are waiting for, and which source holds its watermark back."""

from collections.abc import Mapping, Sequence

from dstream.checkpoint.records import Json
from dstream.core.durations import format_us
from dstream.core.messages import format_time, log
from dstream.graph.batch import Batch
from dstream.graph.event_time import EventTime, Reach
from dstream.graph.nodes import Node

_QUIET_MS = 60_000
_REMEDY = "If it has ended, give it bounded=True. If it can stay quiet, give withWatermark idleAfter=..."


class Stalls:
    """Watches the `clocks` that make up one step's watermark."""

    def __init__(self, clocks: Sequence[EventTime]) -> None:
        self.clocks, self._look_at_ms = clocks, 0

    def report(
        self, step: str, due_us: int, names: Mapping[Node, str], values: Mapping[Node, Json], time_ms: int
    ) -> None:
        """Say that the input is used up while the step waits for `due_us`."""
        holder = ""
        if reaches := self._reaches(names, values, time_ms):
            is_behind = reaches[0].time_us < reaches[-1].time_us and not reaches[0].is_unread
            holder = f". The watermark is held back by {reaches[0].source}.{f' {_REMEDY}' * is_behind}"
        log.info(
            'step "%s" has open windows or timers, waiting for the watermark to reach %s or later. '
            "More input fires them, and so does finishing the job: finish=True, or --finish%s",
            *(step, format_time(due_us), holder),
        )

    def look(self, batch: Batch, step: str) -> None:
        """Warn once of each source that has long been quiet, while another has gone past it."""
        if batch.time_ms < self._look_at_ms:
            return
        self._look_at_ms = batch.time_ms + _QUIET_MS
        if not (reaches := self._reaches(batch.names, batch.values, batch.time_ms)):
            return
        slowest = reaches[0]
        ahead = (reach for reach in reaches if reach.time_us > slowest.time_us)
        quiet_ms = max((reach.active_ms - slowest.active_ms for reach in ahead), default=0)
        if quiet_ms >= _QUIET_MS and slowest.source not in slowest.clock.reported:
            slowest.clock.reported.add(slowest.source)
            log.warning(
                'the watermark of step "%s" is held back by %s, which has had no row for %s. %s',
                *(step, slowest.source, format_us(quiet_ms // 1000 * 10**6), "" if slowest.is_unread else _REMEDY),
            )

    def _reaches(self, names: Mapping[Node, str], values: Mapping[Node, Json], time_ms: int) -> list[Reach]:
        found = (reach for clock in self.clocks for reach in clock.reaches(names, values, time_ms))
        return sorted(found, key=lambda reach: reach.time_us)
