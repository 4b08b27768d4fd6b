"""Durations as users spell them, and as whole milliseconds or microseconds inside."""

import math
import numbers
import re
from datetime import timedelta
from fractions import Fraction

from dstream.core import codes

Duration = float | str | timedelta

_UNITS_US = {
    ("w", "week", "weeks"): 604_800_000_000,
    ("d", "day", "days"): 86_400_000_000,
    ("h", "hr", "hrs", "hour", "hours"): 3_600_000_000,
    ("m", "min", "mins", "minute", "minutes"): 60_000_000,
    ("s", "sec", "secs", "second", "seconds"): 1_000_000,
    ("ms", "millisecond", "milliseconds"): 1_000,
    ("us", "microsecond", "microseconds"): 1,
}
_US_BY_UNIT = {name: us for names, us in _UNITS_US.items() for name in names}
_TERM = re.compile(r"\s*(\d+(?:\.\d+)?|\.\d+)\s*([a-z]*)\s*")
_LONGEST_US = 1000 * 366 * 86_400_000_000  # Sums of a time and a few durations then stay far inside int64.


def to_us(value: Duration, what: str = "duration", *, allow_zero: bool = False) -> int:
    """Convert seconds, a timedelta or text to microseconds.

    >>> to_us("1h 30m"), to_us(0.25), to_us("7 days") == to_us(timedelta(weeks=1))
    (5400000000, 250000, True)
    """
    us = _parse(value)
    if us is None:
        raise codes.INVALID_DURATION(
            f"{what} {value!r} is not a duration.", 'Give seconds, a timedelta, or text such as "10s".'
        )
    if us < 0 or (us == 0 and not allow_zero) or us > _LONGEST_US:
        least = "zero" if allow_zero else "a microsecond"
        raise codes.INVALID_DURATION(f"{what} must be between {least} and 1,000 years, not {value!r}.")
    return us


def to_ms(value: Duration, what: str = "duration", *, allow_zero: bool = False) -> int:
    """Like `to_us`, for what is measured in batch time."""
    ms, rest = divmod(to_us(value, what, allow_zero=allow_zero), 1000)
    if rest:
        raise codes.INVALID_DURATION(f"{what} must be a whole number of milliseconds, not {value!r}.")
    return ms


def format_us(us: int) -> str:
    """Spell a duration in the largest unit, up to days, that divides it.

    >>> format_us(90_000_000), format_us(3_600_000_000)
    ('90s', '1h')
    """
    names, size = next((names, size) for names, size in list(_UNITS_US.items())[1:] if us % size == 0)
    return f"{us // size}{names[0]}" if us else "0s"


def _parse(value: object) -> int | None:
    if isinstance(value, timedelta):
        return value // timedelta(microseconds=1)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return round(float(value) * 1_000_000) if math.isfinite(value) else None
    # "1M" could be a minute or a month.
    if not isinstance(value, str) or re.search(r"\d\s*M\b", value):
        return None
    terms = _TERM.findall(value.lower())
    if not terms or _TERM.sub("", value.lower()):
        return None
    if len(terms) == 1 and not terms[0][1]:
        return round(Fraction(terms[0][0]) * 1_000_000)
    if any(unit not in _US_BY_UNIT for _, unit in terms):
        return None
    return round(sum(Fraction(number) * _US_BY_UNIT[unit] for number, unit in terms))
