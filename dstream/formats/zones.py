"""Local times as instants.

A time that the clocks skip or repeat takes the offset from before the change, as in Spark and in Python. So 02:30 in
a skipped hour is 03:30, and a time in a repeated hour is the first of the two.
"""

import functools
import re
from datetime import datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dstream.core import codes

_DAY_S, _SECOND, _EPOCH = 86400, timedelta(seconds=1), datetime(1970, 1, 1)
FIRST_S, LAST_S = ((moment - _EPOCH) // _SECOND for moment in (datetime.min, datetime.max))
"""The seconds since the epoch at which the year 1 begins, and the year 9999 ends."""


def find_zone(name: str) -> tzinfo:
    """The zone with this IANA name, or this fixed offset."""
    try:
        fixed = datetime.strptime(name, "%z").tzinfo if re.match(r"[+-]", name) else None
        return fixed or ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, TypeError, OSError):
        raise codes.INVALID_ARGUMENT(
            f"timezone {name!r} is not a time zone.",
            'Give a name such as "Europe/Paris", or an offset such as "+05:30".',
        ) from None


def to_utc(counts: pa.Array, zone: str, per_second: int = 1) -> pa.Array:
    """Counts since the epoch on the zone's clocks, as counts since the epoch in UTC."""
    seconds = np.clip(pc.fill_null(counts, 0).to_numpy() // per_second, FIRST_S, LAST_S)
    at = functools.partial(_offsets_s, find_zone(zone))
    days, places = np.unique(seconds // _DAY_S, return_inverse=True)
    first, last = at(days * _DAY_S), at((days + 1) * _DAY_S - 1)
    offsets, changing = first[places], (first != last)[places]
    distinct, places = np.unique(seconds[changing], return_inverse=True)
    offsets[changing] = at(distinct)[places]
    return pc.subtract_checked(counts, pa.array(offsets * per_second))


def _offsets_s(zone: tzinfo, seconds: NDArray[np.int64]) -> NDArray[np.int64]:
    offsets = (zone.utcoffset(_EPOCH + second * _SECOND) or timedelta() for second in seconds.tolist())
    return np.array([offset // _SECOND for offset in offsets], np.int64)
