"""A source of numbered rows at a steady rate. A row is a function of its number, so any range can be read again.

A position or range holds a schedule: row `first` has the time `start_us`, and `rate` is `[rows, seconds]`.
A position adds the `next` row's number; a range, the rows `[low, high)`.
"""

import itertools
from collections.abc import Callable
from fractions import Fraction

import numpy as np
import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.core.errors import JobError
from dstream.core.task import Task
from dstream.execution.dataset import Dataset, Leaf
from dstream.execution.formats import TABLES
from dstream.graph.contracts import EngineSource, Request, RequiredColumns, Slice

_SCHEMA = pa.schema([("timestamp", pa.timestamp("us")), ("value", pa.int64())])
_ROW_BYTES = 16
_MILLION = 1_000_000


class RateSource(EngineSource):
    """A batch has the rows dated before its time. The first row is one interval before the first batch."""

    default_name = origin = "rate"
    schema: pa.Schema = _SCHEMA

    def __init__(self, per_second: float, interval_ms: int) -> None:
        if (
            isinstance(per_second, bool)
            or not isinstance(per_second, int | float | np.number)
            or not 1e-6 <= per_second <= 1e9
        ):
            raise JobError(f"rowsPerSecond must be a number from a millionth to a billion, not {per_second!r}.")
        # A numerator of at most a billion keeps the arithmetic of `_rows` inside int64.
        rate = Fraction(float(per_second)).limit_denominator(min(_MILLION, int(1e9 / per_second)))
        self._rate, self._interval_ms = [rate.numerator, rate.denominator], interval_ms
        self._until_ms = 0

    def plan(self, position: Json, request: Request) -> Slice | None:
        if request.stopping:
            return None
        now_ms = request.task.batch.time_ms
        self._until_ms = now_ms if request.look else self._until_ms
        low = position["next"] if position else 0
        schedule = position["schedule"] if position else None
        if schedule is None or schedule["rate"] != self._rate:
            start_us = _time_of(schedule, low)[0] if schedule else (now_ms - self._interval_ms) * 1000
            schedule = {"first": low, "start_us": start_us, "rate": self._rate}
        rows, seconds = self._rate
        due = schedule["first"] - (schedule["start_us"] - self._until_ms * 1000) * rows // (seconds * _MILLION)
        high = min(due, low + max(1, request.max_bytes // _ROW_BYTES))
        if high <= low:
            return None
        taken = {"schedule": schedule, "low": low, "high": high}
        return Slice(taken, size=(high - low) * _ROW_BYTES, backlog=(due - high) * _ROW_BYTES)

    def read(self, range: Json, columns: RequiredColumns, num_partitions: Callable[[int], int]) -> Dataset:
        count = range["high"] - range["low"]
        edges = range["low"] + np.linspace(0, count, num_partitions(count * _ROW_BYTES) + 1).round().astype(np.int64)
        parts = [(range["schedule"], *ends) for ends in itertools.pairwise(edges.tolist())]
        return Leaf("rateStream", TABLES, parts, _rows)

    def advance(self, position: Json, range: Json, task: Task) -> Json:
        return {"schedule": range["schedule"], "next": range["high"]}

    def describe(self, range: Json) -> str:
        return f"rows {range['low']} to {range['high'] - 1} of rateStream"


def _time_of(schedule: Json, number: int) -> tuple[int, int]:
    """A row's microsecond, and the remainder of the division that gave it."""
    rows, seconds = schedule["rate"]
    elapsed_us, rest = divmod((number - schedule["first"]) * seconds * _MILLION, rows)
    return schedule["start_us"] + elapsed_us, rest


def _rows(task: Task, part: tuple[Json, int, int]) -> pa.Table:
    schedule, low, high = part
    (rows, seconds), (time_us, rest) = schedule["rate"], _time_of(schedule, low)
    step_us, step_rest = divmod(seconds * _MILLION, rows)
    steps = np.arange(high - low)
    times = time_us + steps * step_us + (rest + steps * step_rest) // rows
    return pa.table([pa.array(times, pa.timestamp("us")), steps + low], schema=_SCHEMA)
