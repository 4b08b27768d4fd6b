"""A source of numbered rows at a steady rate. A row is a function of its number, so any range can be read again.

A position has the `next` row's number and a `schedule`: row `first` has the time `start_us`, and `rate` is
`[rows, seconds]`.
"""

from collections.abc import Callable, Iterable
from fractions import Fraction

import numpy as np
import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.connectors.adapters import CustomSource
from dstream.connectors.custom import Source
from dstream.core import codes
from dstream.core.task import Task

_SCHEMA = pa.schema([("timestamp", pa.timestamp("us")), ("value", pa.int64())])
_ROW_BYTES = 16
_MILLION = 1_000_000


class Rate(Source):
    """A batch has the rows dated before its time. The first row is one interval before the first batch."""

    name, schema, start = "rate", _SCHEMA, {"schedule": None, "next": 0}

    def __init__(self, per_second: float, interval_ms: int) -> None:
        is_number = isinstance(per_second, int | float | np.number) and not isinstance(per_second, bool)
        if not (is_number and 1e-6 <= per_second <= 1e9):
            raise codes.INVALID_ARGUMENT(
                f"rowsPerSecond must be a number from a millionth to a billion, not {per_second!r}."
            )
        # A numerator of at most a billion keeps the arithmetic of `read` inside int64.
        rate = Fraction(float(per_second)).limit_denominator(min(_MILLION, int(1e9 / per_second)))
        self._rate, self._interval_ms = [rate.numerator, rate.denominator], interval_ms

    def prepareBatch(self, start: Json, timeMs: int, taskBytes: int) -> None:
        self._reached, self._now_ms, self._task_rows = start, timeMs, max(1, taskBytes // _ROW_BYTES)

    def latest(self) -> Json:
        schedule, low = self._reached["schedule"], self._reached["next"]
        if schedule is None or schedule["rate"] != self._rate:
            start_us = _time_of(schedule, low)[0] if schedule else (self._now_ms - self._interval_ms) * 1000
            schedule = {"first": low, "start_us": start_us, "rate": self._rate}
        rows, seconds = self._rate
        due = schedule["first"] - (schedule["start_us"] - self._now_ms * 1000) * rows // (seconds * _MILLION)
        return {"schedule": schedule, "next": due} if due > low else self._reached

    def split(self, start: Json, end: Json) -> Iterable[Json]:
        return ({**end, "next": n} for n in range(start["next"] + self._task_rows, end["next"], self._task_rows))

    def estimateBytes(self, start: Json, end: Json) -> int:
        return int(end["next"] - start["next"]) * _ROW_BYTES

    def read(self, start: Json, end: Json) -> pa.Table:
        (rows, seconds), (time_us, rest) = end["schedule"]["rate"], _time_of(end["schedule"], start["next"])
        step_us, step_rest = divmod(seconds * _MILLION, rows)
        steps = np.arange(end["next"] - start["next"])
        times = time_us + steps * step_us + (rest + steps * step_rest) // rows
        return pa.table([pa.array(times, pa.timestamp("us")), steps + start["next"]], schema=_SCHEMA)


class RateSource(CustomSource):
    """`Rate` as checkpoints know `rateStream`: a position is saved bare, and a range is the rows `[low, high)`."""

    label = "rateStream"

    def __init__(self, per_second: float, interval_ms: int) -> None:
        super().__init__(Rate(per_second, interval_ms))
        self.default_name = "rate"

    def advance(self, position: Json, range: Json, task: Task) -> Json:
        return {"schedule": range["schedule"], "next": range["high"]}

    def describe(self, range: Json) -> str:
        return f"rows {range['low']} to {range['high'] - 1} of rateStream"

    def _at(self, position: Json) -> Json:
        return position

    def _range(self, edges: list[Json]) -> Json:
        return {"schedule": edges[-1]["schedule"], "low": edges[0]["next"], "high": edges[-1]["next"]}

    def _edges(self, range: Json, num_partitions: Callable[[int], int]) -> list[Json]:
        count = range["high"] - range["low"]
        edges = range["low"] + np.linspace(0, count, num_partitions(count * _ROW_BYTES) + 1).round().astype(np.int64)
        return [{"schedule": range["schedule"], "next": edge} for edge in edges.tolist()]


def _time_of(schedule: Json, number: int) -> tuple[int, int]:
    """A row's microsecond, and the remainder of the division that gave it."""
    rows, seconds = schedule["rate"]
    elapsed_us, rest = divmod((number - schedule["first"]) * seconds * _MILLION, rows)
    return schedule["start_us"] + elapsed_us, rest
