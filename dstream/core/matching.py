"""Vectorised search among rows sorted by hash. A hash only finds candidates: keys are always compared too.

Keys match as they group: null equals null, NaN equals NaN, and -0.0 equals 0.0.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dstream.core.hashing import HASH, Hashes, Indices

Mask = NDArray[np.bool_]

_FEW, _FEW_RUNS = 1000, 16
_CACHED_HASHES = 1 << 19


def column(table: pa.Table, name: str) -> NDArray[np.int64]:
    """A null-free numeric column as a NumPy array, without a copy when it is one chunk."""
    values = table[name]
    return values.chunk(0).to_numpy(zero_copy_only=False) if values.num_chunks == 1 else values.to_numpy()


def hashes_of(table: pa.Table) -> Hashes:
    return column(table, HASH).view(np.uint64)


def expand(starts: Indices, ends: Indices) -> tuple[Indices, Indices]:
    """List every position in each range `[start, end)`, with the index of its range: `(ranges, positions)`."""
    counts = np.maximum(ends - starts, 0)
    if (counts == 1).all():
        return np.arange(len(counts)), starts.copy()
    ranges = np.repeat(np.arange(len(counts)), counts)
    return ranges, np.arange(len(ranges)) + (starts - (np.cumsum(counts) - counts))[ranges]


def bisect(values: NDArray[np.int64], starts: Indices, ends: Indices, targets: NDArray[np.int64]) -> Indices:
    """For each range `[start, end)` of `values`, sorted within it, the first position that is at least its target."""
    places, lengths = starts.copy(), ends - starts
    active = np.flatnonzero(lengths > 0)
    # Most targets lie outside their range, or at its start, so the two ends are tried first.
    active = active[values.take(starts[active]) < targets[active]]
    places[active] = ends[active]
    active = active[values.take(ends[active] - 1) >= targets[active]]
    low, left, targets = starts[active], lengths[active], targets[active]
    for _ in range(int(left.max(initial=1) - 1).bit_length()):  # The value at `low` is always below the target.
        half = left >> 1
        low += half * (values.take(low + half) < targets)
        left -= half
    places[active] = low + 1
    return places


def by_hash(hashes: Hashes) -> Indices:
    """The stable order of hashes."""
    if len(hashes) < _FEW or np.count_nonzero(hashes[1:] < hashes[:-1]) < _FEW_RUNS:
        return np.argsort(hashes, kind="stable")  # Near linear for a few sorted runs.
    # Sorting values is several times faster than sorting places, so each place goes in its hash's lowest bits.
    low = np.uint64((1 << len(hashes).bit_length()) - 1)
    order = hashes & ~low
    order |= np.arange(len(hashes), dtype=np.uint64)
    order.sort()
    order &= low
    places = order.view(np.int64)
    nearly = hashes.take(places)
    return places.take(np.argsort(nearly, kind="stable")) if (nearly[1:] < nearly[:-1]).any() else places


def hash_ranges(stored: Hashes, wanted: Hashes) -> tuple[Indices, Indices, Indices]:
    """Which of the wanted hashes sorted `stored` holds, and the range that holds each: `(asked, starts, ends)`."""
    if not len(stored):
        return (np.zeros(0, np.int64),) * 3
    starts = _search(stored, wanted)
    asked = np.flatnonzero(stored.take(starts, mode="clip") == wanted)
    if len(asked) < len(wanted):
        starts, wanted = starts.take(asked), wanted.take(asked)
    ends = starts + 1
    # Most keys have one row, which spares them the second search.
    longer = np.flatnonzero(stored.take(ends, mode="clip") == wanted)
    ends[longer] = np.searchsorted(stored, wanted[longer], "right")
    return asked, starts, ends


def _search(stored: Hashes, wanted: Hashes) -> Indices:
    """`searchsorted`. Past the size of the CPU's cache, the searches go in step, so that their misses overlap."""
    if (left := len(stored)) < _CACHED_HASHES or len(wanted) < _FEW:
        return np.searchsorted(stored, wanted)
    places = np.zeros(len(wanted), np.int64)
    while half := left >> 1:
        places += (stored[half - 1 :].take(places) < wanted) * half
        left -= half
    return places + (stored.take(places) < wanted)


def same_keys(
    left: pa.Table, left_rows: Indices, right: pa.Table, right_rows: Indices | None, keys: Sequence[str]
) -> Mask:
    """Whether each pair of rows agrees in all of `keys`. With no `right_rows`, it is each row of `right` in turn."""
    same = np.ones(len(left_rows), bool)
    for key in keys if len(left_rows) else ():
        ours, theirs = left[key].take(left_rows), right[key] if right_rows is None else right[key].take(right_rows)
        if pa.types.is_null(ours.type):
            continue
        equal = pc.equal(ours, theirs)
        if pa.types.is_floating(ours.type):
            equal = pc.or_(equal, pc.and_(pc.is_nan(ours), pc.is_nan(theirs)))
        if equal.null_count:
            equal = pc.coalesce(equal, pc.and_(ours.is_null(), theirs.is_null()))
        same &= equal.to_numpy()
    return same


def match(stored: pa.Table, probe: pa.Table, keys: Sequence[str]) -> tuple[Indices, Indices]:
    """All pairs `(probe rows, stored rows)` with equal keys, in probe order. `stored` is sorted by `HASH`."""
    present, starts, ends = hash_ranges(hashes_of(stored), hashes_of(probe))
    ranges, found = expand(starts, ends)
    asked = present[ranges]
    same = same_keys(probe, asked, stored, found, keys)
    return asked[same], found[same]


def group_rows(table: pa.Table, keys: Sequence[str], subkeys: Sequence[str] = ()) -> tuple[Indices, Mask]:
    """Order rows by `HASH` then int64 `subkeys`, with rows of equal keys and subkeys together in their given order.

    Returns the order, and which positions in it begin such a group.
    """
    hashes = hashes_of(table)
    order = by_hash(hashes)
    begins, ranks = _changes(hashes.take(order)), [column(table, name) for name in subkeys]
    while ranks and not begins.all():
        ranks = _refine(order, begins, ranks)
    followers = np.flatnonzero(~begins)
    collided = followers[~same_keys(table, order[followers], table, order[followers - 1], keys)]
    if len(collided):
        _separate(table, keys, order, begins, collided)
    return order, begins


def _changes(values: NDArray[Any]) -> Mask:
    changes = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=changes[1:])
    return changes


def _refine(order: Indices, begins: Mask, ranks: list[NDArray[np.int64]]) -> list[NDArray[np.int64]]:
    """Sort each group, in place, by as many leading `ranks` as fit in one word with its number. Returns the others."""
    tied = np.flatnonzero(~(begins & np.append(begins[1:], True)))
    rows, words = order.take(tied), np.cumsum(begins.take(tied), dtype=np.uint64) - np.uint64(1)
    spare, packed = 64 - int(words[-1]).bit_length(), 0
    for rank in ranks:
        values = rank.take(rows)
        least = values.min()
        if (bits := (int(values.max()) - int(least)).bit_length()) > spare:
            if packed:
                break
            values, least = np.unique(values, return_inverse=True)[1], 0  # Too far apart, so take their places.
            bits = int(values.max()).bit_length()
        words = words << np.uint64(bits) | (values - least).view(np.uint64)
        spare, packed = spare - bits, packed + 1
    within = by_hash(words << np.uint64(spare))
    order[tied], begins[tied] = rows.take(within), _changes(words.take(within))
    return ranks[packed:]


def _separate(table: pa.Table, keys: Sequence[str], order: Indices, begins: Mask, collided: Indices) -> None:
    """Regroup, in place, the stretches of `order` in which different keys share a hash."""
    edges = np.append(np.flatnonzero(begins), len(order))
    for stretch in np.unique(np.searchsorted(edges, collided, "right") - 1):
        at = edges[stretch]
        rest = order[at : edges[stretch + 1]].copy()
        while len(rest):
            same = same_keys(table, rest, table, np.full(len(rest), rest[0]), keys)
            begins[at] = True
            order[at : at + same.sum()] = rest[same]
            at, rest = at + same.sum(), rest[~same]
