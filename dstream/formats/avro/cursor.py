"""A place in each of many Avro messages. NumPy reads the next value of all of them at once.

No read leaves its own message. One that fails gives the message its fault and moves it to its end, after which it
reads as zeros and empty values, so the others go on in step.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from dstream.formats.records import Mask, Offsets, Values, concat, joined, mask

_CUT_SHORT = "the message ends too soon"


class Cursor:
    """The places `at` rise, and each is in the message `rows`, before `end`. `place` says what is being read."""

    def __init__(self, data: Any, faults: dict[int, str], rows: Offsets, at: Offsets, end: Offsets, place: str) -> None:
        self.data, self.faults, self.rows, self.at, self.end, self.place = data, faults, rows, at, end, place

    @classmethod
    def over(cls, messages: pa.Array) -> "Cursor":
        """At the start of each message."""
        bounds = np.frombuffer(messages.buffers()[1], np.int32)[messages.offset : messages.offset + len(messages) + 1]
        bounds = bounds.astype(np.int64) - bounds[0]
        data = np.append(np.frombuffer(joined(messages), np.uint8), np.zeros(16, np.uint8))
        return cls(data, {}, np.arange(len(messages)), bounds[:-1].copy(), bounds[1:], "")

    def __len__(self) -> int:
        return len(self.rows)

    def pick(self, some: Offsets) -> "Cursor":
        """A cursor of its own for some of the places."""
        return Cursor(self.data, self.faults, self.rows[some], self.at[some], self.end[some], self.place)

    def fail(self, bad: Mask, reason: str | pa.Array) -> None:
        """A message keeps its first fault."""
        if bad.any():
            rows = self.rows[bad].tolist()
            reasons = [reason] * len(rows) if isinstance(reason, str) else reason.filter(bad).to_pylist()
            for row, text in zip(rows, reasons, strict=True):
                self.faults.setdefault(row, self.place + text)
            self.at = np.where(bad, self.end, self.at)

    def all_faults(self) -> pa.Array | None:
        """Of a cursor that has a place in every message."""
        return pa.array(map(self.faults.get, range(len(self))), pa.string()) if self.faults else None

    def accept(self, values: Values) -> pa.Array:
        """The values at these places, whose faults become their messages'."""
        if values.faults is not None:
            self.fail(mask(values.faults.is_valid()), values.faults)
        return values.array

    def longs(self) -> Offsets:
        """Zigzag integers of up to ten bytes."""
        octets = self.data.take(self.at)
        numbers, at, more = (octets & 127).astype(np.uint64), self.at + 1, np.flatnonzero(octets > 127)
        for shift in range(7, 70, 7):
            if not len(more):
                break
            some: Any = slice(None) if len(more) == len(at) else more
            octets = self.data.take(at[some])
            numbers[some] |= (octets & 127).astype(np.uint64) << np.uint64(shift)
            at[some] += 1
            more = more[octets > (127 if shift < 63 else 1)]
        self.at, bad = at, at > self.end
        self.fail(bad, _CUT_SHORT)
        if len(more):
            bad[more] = True
            self.fail(bad, "a number has over 64 bits")
        numbers[bad] = 0
        return (numbers >> np.uint64(1)).view(np.int64) ^ -(numbers & np.uint64(1)).view(np.int64)

    def index(self, count: int, what: str) -> Offsets:
        """Numbers below `count`."""
        numbers = self.longs()
        if (bad := (numbers < 0) | (numbers >= count)).any():
            self.fail(bad, concat(f"the {what} ", pa.array(numbers).cast(pa.string())))
            numbers[bad] = 0
        return numbers

    def skip(self, sizes: Offsets | int) -> Offsets:
        """Go past so many bytes. Returns where they begin."""
        start, bad = self.at, (sizes < 0) | (sizes > self.end - self.at)
        self.at = start + sizes
        self.fail(bad, _CUT_SHORT)
        return start

    def numbers(self, kind: str) -> Any:
        """Numbers of a fixed width, by NumPy's name for it."""
        width = np.dtype(kind).itemsize
        at_each_byte = np.ndarray((len(self.data) - width + 1,), kind, self.data, strides=(1,))
        return at_each_byte[self.skip(width)]

    def binary(self, sizes: Offsets | int) -> pa.Array:
        """The next so many bytes."""
        bounds = np.zeros(2 * len(self) + 1, np.int32)
        bounds[1::2] = self.skip(sizes)
        bounds[2::2] = self.at
        buffers = [None, pa.py_buffer(bounds), pa.py_buffer(self.data)]
        return pa.Array.from_buffers(pa.binary(), 2 * len(self), buffers).take(np.arange(1, 2 * len(self), 2))
