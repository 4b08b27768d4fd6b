"""A few numbers that stand for any amount of rows, whatever their order and however they are split among tasks.

A digest is `[rows, sum of hashes in hex, x, y]`. Each row with floats is a unit step in the direction of its hash
plus its phase, and `(x, y)` is where all the steps lead: rounding barely moves that point, and any other change does.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.core.columns import DELETED, PREFIX
from dstream.graph.row_fingerprints import fingerprints_of, fraction

TOLERANCE = 1e-9
"""Phases that are no further apart count as equal."""

EMPTY = [0, "0", 0.0, 0.0]


def output_of(rows: Any) -> Any:
    """What a sink's reader sees of the rows that the sink is given, with whether each is a retraction."""
    if not isinstance(rows, pa.Table):
        return rows
    return rows.select([name for name in rows.column_names if name == DELETED or not name.startswith(PREFIX)])


def digest_of(rows: Any) -> Json:
    """Of a table or a list."""
    hashes, phases = fingerprints_of(rows)
    x = y = 0.0
    if phases is not None:  # Measured from where a phase of 0 leads, so that a row without floats adds nothing.
        half = phases / 2
        length, direction = 2 * np.sin(half), fraction(hashes) * math.tau + half
        x, y = float((length * np.cos(direction)).sum()), float((length * np.sin(direction)).sum())
    return [len(hashes), f"{int(hashes.sum()):x}", x, y]


def combined(digests: Sequence[Json]) -> Json:
    """Of all the rows that `digests` stand for."""
    rows, hashes, xs, ys = zip(EMPTY, *digests, strict=True)
    return [sum(rows), f"{sum(int(text, 16) for text in hashes) % 2**64:x}", math.fsum(xs), math.fsum(ys)]


def agree(one: Json, other: Json) -> bool:
    """Whether two digests are of the same rows, but for rounding.

    >>> agree(digest_of([("a", 0.1 + 0.2), ("b", 1)]), digest_of([("b", 1), ("a", 0.3)]))
    True
    >>> agree(digest_of([("a", 0.3)]), digest_of([("a", 0.30001)]))
    False
    """
    return one[:2] == other[:2] and math.dist(one[2:], other[2:]) <= TOLERANCE * math.sqrt(one[0])
