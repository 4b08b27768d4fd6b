"""Ways to cut all of time into panes, with no gap and no overlap. Times are microseconds since the epoch."""

import bisect
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Protocol
from zoneinfo import ZoneInfo

import numpy as np

from dstream.core.hashing import Indices

DAY_US = 86_400_000_000

_EPOCH = datetime.fromtimestamp(0, UTC)
_FIRST_MONDAY_US = 4 * DAY_US
_KNOWN_US = (-719_160 * DAY_US, 2_932_894 * DAY_US)  # The years 1 to 9999, which are all that Python can convert.


class Grid(Protocol):
    """A division of time."""

    def starts(self, times: Indices) -> Indices:
        """The start of the pane that holds each time."""

    def ends(self, starts: Indices) -> Indices:
        """The end of each pane."""


@dataclass(frozen=True)
class EvenGrid:
    """Panes of one length, counted from `origin_us`."""

    size_us: int
    origin_us: int = 0

    def starts(self, times: Indices) -> Indices:
        return (times - self.origin_us) // self.size_us * self.size_us + self.origin_us

    def ends(self, starts: Indices) -> Indices:
        return starts + self.size_us

    @classmethod
    def of_calendar(cls, size_us: int) -> "EvenGrid":
        """Whole weeks begin on Monday."""
        return cls(size_us, 0 if size_us % (7 * DAY_US) else _FIRST_MONDAY_US)


@dataclass(frozen=True)
class MonthGrid:
    """Panes of so many months, counted from January 1970."""

    months: int

    def starts(self, times: Indices) -> Indices:
        return self._time(self._month(times) // self.months * self.months)

    def ends(self, starts: Indices) -> Indices:
        return self._time(self._month(starts) + self.months)

    @staticmethod
    def _month(times: Indices) -> Indices:
        return times.astype("datetime64[us]").astype("datetime64[M]").astype(np.int64)

    @staticmethod
    def _time(months: Indices) -> Indices:
        return months.astype("datetime64[M]").astype("datetime64[us]").astype(np.int64)


@dataclass(frozen=True)
class ZonedGrid:
    """The panes that `wall` cuts on the clocks of a time zone.

    A pane begins when the clock first shows its start, or skips it. With `repeats`, one also begins when the clock
    shows its start for a second time, so that an hour which is repeated is two panes and not one of double length.
    """

    wall: Grid
    zone: str
    repeats: bool

    def starts(self, times: Indices) -> Indices:
        return self._panes(times)[0]

    def ends(self, starts: Indices) -> Indices:
        return self._panes(starts)[1]

    def _panes(self, times: Indices) -> tuple[Indices, Indices]:
        """Python sees each day, and each pane that may hold a change of the clocks, but not each time."""
        days, day_of = np.unique(times // DAY_US, return_inverse=True)
        nearby = np.array(
            [[self._offset((day + apart) * DAY_US) for apart in (-2, 0, 3)] for day in days.tolist()], np.int64
        ).reshape(-1, 3)
        offsets = nearby[day_of, 1]
        walls = self.wall.starts(times + offsets)
        starts, ends = walls - offsets, self.wall.ends(walls) - offsets
        doubtful = np.flatnonzero((np.ptp(nearby, axis=1) > 0)[day_of] | (ends - starts > DAY_US))
        ordered, panes, at = np.sort(times[doubtful]), [], 0
        while at < len(ordered):
            panes.append(self._pane(int(ordered[at])))
            at = int(np.searchsorted(ordered, panes[-1][1]))
        bounds = np.array(panes, np.int64).reshape(-1, 2)
        starts[doubtful], ends[doubtful] = bounds[np.searchsorted(bounds[:, 1], times[doubtful], "right")].T
        return starts, ends

    def _pane(self, time: int) -> tuple[int, int]:
        # Near a change of the clocks, the neighbouring edges may be found under the offset from before or after it.
        offsets = {self._offset(time + days * DAY_US) for days in (-2, 0, 2)}
        starts = self.wall.starts(np.array([time + offset for offset in offsets]))
        ends = self.wall.ends(starts)
        shown = {*starts.tolist(), *ends.tolist()}
        if len(offsets) > 1:
            shown |= {*self.wall.starts(starts - 1).tolist(), *self.wall.ends(ends).tolist()}
        edges = [edge for wall in shown for edge in self._instants(wall)]
        return max(edge for edge in edges if edge <= time), min(edge for edge in edges if edge > time)

    def _instants(self, wall: int) -> list[int]:
        """When panes begin for one reading of the clock."""
        early, late = sorted(wall - self._offset(wall + days * DAY_US) for days in (-1, 1))
        if shows := [time for time in sorted({early, late}) if time + self._offset(time) == wall]:
            return shows if self.repeats else shows[:1]
        return [early + bisect.bisect(range(early, late), wall, key=lambda time: time + self._offset(time))]

    def _offset(self, time: int) -> int:
        moment = _EPOCH + timedelta(microseconds=min(max(time, _KNOWN_US[0]), _KNOWN_US[1]))
        return (moment.astimezone(ZoneInfo(self.zone)).utcoffset() or timedelta()) // timedelta(microseconds=1)
