"""Pairs of text and a whole number, which stay in Arrow through a shuffle and the sums on either side of it.

They are Python's own `str` and `int`, exactly: whatever would not come back the same stays a Python object.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.core.hashing import Indices

_LARGEST_SUM = 2.0**62


class Counts:
    """A partition of Python rows, `(texts[i], numbers[i])`. A key may repeat.

    >>> list(Counts.concat([Counts.of({"b": 1, "a": 2}), Counts.of({"b": 3})]).summed())
    [('b', 4), ('a', 2)]
    """

    def __init__(self, texts: pa.Array, numbers: Indices) -> None:
        self.texts, self.numbers = texts, numbers

    @classmethod
    def of(cls, totals: Mapping[Any, Any]) -> "Counts | None":
        """The items of `totals`, if they fit."""
        if not ({int}.issuperset(map(type, totals.values())) and {str}.issuperset(map(type, totals))):
            return None
        try:
            return cls(pa.array(list(totals), pa.large_string()), np.fromiter(totals.values(), np.int64, len(totals)))
        except (UnicodeEncodeError, OverflowError):
            return None

    @classmethod
    def concat(cls, parts: Sequence["Counts"]) -> "Counts":
        """The rows of all `parts`, of which there is at least one."""
        return cls(pa.concat_arrays([part.texts for part in parts]), np.concatenate([part.numbers for part in parts]))

    def take(self, indices: Indices) -> "Counts":
        """Some of the rows."""
        return Counts(self.texts.take(indices), self.numbers[indices])

    @property
    def is_summable(self) -> bool:
        """Whether no sum of the values can overflow."""
        return bool(np.abs(self.numbers.astype(np.float64)).sum() < _LARGEST_SUM)

    def summed(self) -> "Counts":
        """A row for each key, in order of first appearance. They must be summable."""
        encoded = self.texts.dictionary_encode()
        sums = np.zeros(len(encoded.dictionary), np.int64)
        np.add.at(sums, encoded.indices.to_numpy(), self.numbers)
        return Counts(encoded.dictionary, sums)

    def __len__(self) -> int:
        return len(self.texts)

    def __iter__(self) -> Iterator[tuple[str, int]]:
        return zip(self.texts.to_pylist(), self.numbers.tolist(), strict=True)
