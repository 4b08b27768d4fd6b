"""What is known of how a column follows event time. SQL finds its windows and the bounds of its joins from this."""

from dataclasses import dataclass

from dstream.operators.aggregate.grids import DAY_US, EvenGrid, MonthGrid
from dstream.operators.aggregate.results import WINDOW_END, WINDOW_START
from dstream.operators.windows import SessionWindow, SlidingWindow, TumblingWindow, Window

SAME_WINDOW = TumblingWindow("same window", EvenGrid(1))
"""The rows of one closed window share their event time, so this groups them again and closes at once."""


@dataclass(frozen=True)
class Timing:
    """The column is never null, and `low <= value - event time <= high`, in microseconds."""

    low: int
    high: int
    window: TumblingWindow | None = None
    bound: str = WINDOW_START
    """With a `window`, the value is this bound of the window that holds the row's event time."""
    closed: bool = False
    """Whether the row is the result of a closed window, so that no later step finds it late."""
    nanoseconds: bool = False
    """Whether event time is the value rounded down to a microsecond."""

    @property
    def is_exact(self) -> bool:
        """Whether the value gives the event time."""
        return self.low == self.high

    @property
    def is_event_time(self) -> bool:
        """Whether the value is the event time itself."""
        return self == Timing(0, 0) or self.nanoseconds

    @property
    def closing(self) -> TumblingWindow | None:
        """The window whose end is the end of all rows with one value, if there is one."""
        return self.window or (SAME_WINDOW if self.closed and self.is_exact else None)


def extent(window: TumblingWindow) -> tuple[int, int] | None:
    """The least and the greatest length of a window, in microseconds, unless it follows a time zone."""
    if isinstance(grid := window.grid, MonthGrid):
        return grid.months * 28 * DAY_US, grid.months * 31 * DAY_US
    return (grid.size_us, grid.size_us) if isinstance(grid, EvenGrid) else None


def result_timings(window: Window | None) -> dict[str, Timing]:
    """For the bounds of an aggregate's results, whose event time is their window's last microsecond."""
    end = Timing(1, 1, closed=True)
    if isinstance(window, TumblingWindow) and window != SAME_WINDOW and (lengths := extent(window)):
        return {
            WINDOW_START: Timing(1 - lengths[1], 1 - lengths[0], window, closed=True),
            WINDOW_END: Timing(1, 1, window, WINDOW_END, closed=True),
        }
    if isinstance(window, SlidingWindow):
        return {WINDOW_START: Timing(1 - window.size_us, 1 - window.size_us, closed=True), WINDOW_END: end}
    return {WINDOW_END: end} if isinstance(window, TumblingWindow | SessionWindow) else {}
