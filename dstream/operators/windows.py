"""The windows that `groupBy` takes. Each is a checked description, whose text is saved with its step's state."""

import re
import zoneinfo
from dataclasses import dataclass

from dstream.core import codes
from dstream.core.durations import Duration, format_us, to_us
from dstream.core.settings import whole
from dstream.operators.aggregate.grids import DAY_US, EvenGrid, Grid, MonthGrid, ZonedGrid

_MONTHS = {"month": 1, "quarter": 3, "year": 12}
_IN_MONTHS = re.compile(rf"\s*(\d{{1,4}})\s*({'|'.join(_MONTHS)})s?\s*", re.IGNORECASE)
_MINUTE_US = 60_000_000
_MOST_WINDOWS_A_ROW = 100_000


@dataclass(frozen=True, repr=False)
class Window:
    """What `tumbling`, `sliding`, `session`, `counted` and `trailing` return."""

    text: str

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True, repr=False)
class TumblingWindow(Window):
    """Back-to-back windows, cut by a `grid`."""

    grid: Grid


@dataclass(frozen=True, repr=False)
class SteppedWindow(Window):
    """A window that moves in steps."""

    size_us: int
    every_us: int


class SlidingWindow(SteppedWindow):
    """Overlapping windows, which begin at each step."""


class TrailingWindow(SteppedWindow):
    """One window that follows the watermark."""


@dataclass(frozen=True, repr=False)
class SessionWindow(Window):
    """Windows that end at a gap in a key's rows. If it `reopens`, a row that touches a closed one starts another."""

    gap_us: int
    reopens: bool = False


@dataclass(frozen=True, repr=False)
class CountedWindow(Window):
    """Windows of so many rows of a key."""

    rows: int


def tumbling(size: Duration, timezone: str | None = None) -> Window:
    """Windows of one size, back to back, counted from the epoch.

    Args:
        size: A duration, or a number of months, quarters or years, such as `"1 month"`.
        timezone: A zone whose clock and calendar they follow: a day may last 23 hours, and weeks begin on Monday.

    >>> from dstream import tumbling
    >>> from dstream.testing import rows, stream
    >>> sales = stream(s=["2024-03-10 12:00", "2024-03-11 03:00"]).select("s::timestamp AS t").withWatermark("t", "1h")
    >>> [day] = rows(sales.groupBy(window=tumbling("1 day", "America/New_York")).agg("count(*) AS n"))
    >>> print(day["window_start"], day["window_end"], day["n"])
    2024-03-10 05:00:00 2024-03-11 04:00:00 2
    """
    grid: Grid
    if isinstance(size, str) and (found := _IN_MONTHS.fullmatch(size)):
        months = int(found[1]) * _MONTHS[found[2].lower()]
        if not 0 < months <= 12_000:
            raise codes.INVALID_WINDOW(f"a window's size must be between a month and 1,000 years, not {size!r}.")
        grid, text, repeats = MonthGrid(months), f"{months}mo", False
    else:
        size_us = to_us(size, "the window's size")
        grid = EvenGrid(size_us) if timezone is None else EvenGrid.of_calendar(size_us)
        text, repeats = format_us(size_us), size_us < DAY_US
        if timezone is not None and size_us % DAY_US and DAY_US % size_us:
            raise codes.INVALID_WINDOW(
                f"windows of {text} fit no calendar, so they cannot follow a time zone.",
                "Give whole days, or a size that divides a day; or leave out the zone.",
            )
    if timezone is None:
        return TumblingWindow(f"tumbling({text})", grid)
    try:
        zoneinfo.ZoneInfo(timezone)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, TypeError, OSError):
        raise codes.INVALID_ARGUMENT(
            f"{timezone!r} is not a time zone.", 'Give a name such as "America/New_York".'
        ) from None
    is_alike_everywhere = isinstance(grid, EvenGrid) and _MINUTE_US % grid.size_us == 0
    zoned = grid if is_alike_everywhere else ZonedGrid(grid, timezone, repeats)
    return TumblingWindow(f"tumbling({text}, {timezone})", zoned)


def sliding(size: Duration, every: Duration) -> Window:
    """Windows of one size that overlap, which are also called hopping windows.

    Args:
        size: The length of each window.
        every: The slide: a window begins at each multiple of it since the epoch.

    >>> from dstream import sliding
    >>> from dstream.testing import rows, stream
    >>> clicks = stream(s=["2024-05-01 10:01", "2024-05-01 10:06"]).select("s::timestamp AS t").withWatermark("t", "1m")
    >>> counts = clicks.groupBy(window=sliding("10m", every="5m")).agg("count(*) AS n")
    >>> [(f"{row['window_start']:%H:%M}", row["n"]) for row in rows(counts)]
    [('09:55', 1), ('10:00', 2), ('10:05', 1)]
    """
    size_us, every_us = _size_and_step("sliding", size, every)
    return SlidingWindow(f"sliding({format_us(size_us)}, {format_us(every_us)})", size_us, every_us)


def session(gap: Duration) -> Window:
    """Session windows: one for each run of a key's rows that are close together in event time.

    Args:
        gap: Rows that are less than this apart share a window, which ends this long after its last row.

    >>> from dstream import session
    >>> from dstream.testing import rows, stream
    >>> clicks = stream(s=["2024-05-01 10:00", "2024-05-01 10:20"]).select("s::timestamp AS t").withWatermark("t", "1m")
    >>> [visit] = rows(clicks.groupBy(window=session("30m")).agg("count(*) AS n"))
    >>> print(visit["window_start"], visit["window_end"], visit["n"])
    2024-05-01 10:00:00 2024-05-01 10:50:00 2
    """
    gap_us = to_us(gap, "the session's gap")
    return SessionWindow(f"session({format_us(gap_us)})", gap_us)


def counted(rows: int) -> Window:
    """Count windows of a key's rows: in order of event time if there is a watermark, and else of arrival.

    Args:
        rows: The number of rows in each window.

    >>> from dstream import counted
    >>> from dstream.testing import rows, stream
    >>> rows(stream(n=[1, 2, 3]).groupBy(window=counted(2)).agg("sum(n) AS total"))
    [{'window_start': 0, 'window_end': 2, 'total': 3}, {'window_start': 2, 'window_end': 3, 'total': 3}]
    """
    if (count := whole(rows, "the window's count of rows")) > 10**15:
        raise codes.INVALID_WINDOW(f"a window can count up to 10**15 rows, not {count:,}.")
    return CountedWindow(f"counted({count})", count)


def trailing(size: Duration, every: Duration) -> Window:
    """The latest stretch of event time, as one updating row for each key. New rows count at once.

    Args:
        size: The length of that stretch.
        every: The step in which old rows expire.

    >>> from dstream import trailing
    >>> from dstream.testing import rows, stream
    >>> sales = stream(s=["2024-05-01", "2024-05-08", "2024-05-10"]).select("s::timestamp AS t").withWatermark("t", 0)
    >>> rows(sales.groupBy(window=trailing("7 days", every="1h")).agg("count(*) AS n"))
    [{'n': 2}]
    """
    size_us, every_us = _size_and_step("trailing", size, every)
    return TrailingWindow(f"trailing({format_us(size_us)}, {format_us(every_us)})", size_us, every_us)


def _size_and_step(kind: str, size: Duration, every: Duration) -> tuple[int, int]:
    size_us, every_us = to_us(size, "the window's size"), to_us(every, "every")
    if every_us > size_us:
        raise codes.INVALID_WINDOW(
            f"{kind} has every={every!r}, more than its size, {size!r}.", "The size comes first."
        )
    if size_us > every_us * _MOST_WINDOWS_A_ROW:
        raise codes.INVALID_WINDOW(
            f"{kind}'s size can be up to {_MOST_WINDOWS_A_ROW:,} times its step, and {size!r} is more for {every!r}.",
            "Give a longer every.",
        )
    return size_us, every_us
