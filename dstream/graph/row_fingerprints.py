"""A fingerprint of each row: what must match exactly, as a hash, and its floats, as one smooth `phase`.

Sums of floats differ in their last bits when they are added in another order, so no hash of them can be compared. The
phase adds up their `asinh`, each with a weight for its place, and so moves by about a change's relative size, or by its
absolute size below 1. A fingerprint depends on the row's value alone. Commits hold sums of fingerprints, so they never
change.

A digest stands for any amount of rows, whatever their order and however they are split among tasks.
It is `[rows, sum of hashes in hex, x, y]`. Each row with floats is a unit step in the direction of its hash
plus its phase, and `(x, y)` is where all the steps lead: rounding barely moves that point, and any other change does.
"""

import itertools
import math
import zlib
from collections.abc import Mapping, Sequence, Set
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dstream.checkpoint.records import Json
from dstream.core.columns import DELETED, PREFIX
from dstream.core.hashing import Hashes, Indices, hash_columns
from dstream.execution.formats import pick

_SINGLE_WEIGHT = 1e-4
"""A 32-bit float has so many fewer digits."""

_DEPTH = 24
"""What lies deeper within a Python value is left out, since it may hold itself."""

_SHALLOW = 3
_ODD = np.uint64(0x9E3779B97F4A7C15)

TOLERANCE = 1e-9
"""Phases that are no further apart count as equal."""

EMPTY = [0, "0", 0.0, 0.0]


class RowFingerprints(NamedTuple):
    """One of each for every value. There are no `phases` where no value has a float."""

    hashes: Hashes
    phases: NDArray[np.float64] | None = None

    def all_phases(self) -> NDArray[np.float64]:
        """The phases, which are 0 where there is no float."""
        return np.zeros(len(self.hashes)) if self.phases is None else self.phases

    def take(self, places: Indices) -> "RowFingerprints":
        """Those of some of the values."""
        return RowFingerprints(self.hashes[places], None if self.phases is None else self.phases[places])


def fingerprints_of(rows: pa.Table | Sequence[Any]) -> RowFingerprints:
    """Of a table, whose columns count by name and not by place; or of Python values."""
    if isinstance(rows, pa.Table):
        return _of_columns(rows.column_names, rows.columns, rows.num_rows)
    return _of_values(rows, 0)


def fraction(hashes: Hashes) -> NDArray[np.float64]:
    """Each hash as a number in `[0, 1)`."""
    return (hashes >> np.uint64(11)) * 2.0**-53


def _mixed(hashes: Hashes, salt: Any = 0) -> Hashes:
    mixed = hashes + salt
    for _ in range(2):
        mixed *= _ODD
        mixed ^= mixed >> np.uint64(32)
    return mixed


def _salt(text: str) -> np.uint64:
    return np.uint64((zlib.crc32(text.encode(errors="replace")) + 1) * int(_ODD) % 2**64)


def _of_columns(names: Sequence[str], columns: Sequence[Any], count: int) -> RowFingerprints:
    hashes, phases = np.zeros(count, np.uint64), None
    for name, column in zip(names, columns, strict=True) if count else ():
        own, salt = _of_array(column), _salt(name)
        hashes += _mixed(own.hashes, salt)
        if own.phases is not None:
            phases = own.phases * (1 + int(salt) / 2**64) + (0 if phases is None else phases)
    return RowFingerprints(_mixed(hashes), phases)  # Mixed, or a sum over rows would not see values that change rows.


def _of_array(array: Any) -> RowFingerprints:
    if isinstance(array, pa.ChunkedArray):
        return _joined([_of_array(chunk) for chunk in array.chunks if len(chunk)])
    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        return _of_array(array.storage)
    if pa.types.is_dictionary(kind):
        return _of_array(array.dictionary_decode())
    if array.null_count == len(array):
        return RowFingerprints(np.full(len(array), _salt("null")))
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):  # Most columns, and a batch may be small.
        whole = array.fill_null(False if pa.types.is_boolean(kind) else 0) if array.null_count else array
        found = RowFingerprints(whole.to_numpy(zero_copy_only=False).astype(np.uint64))
    elif pa.types.is_floating(kind):
        weight = 1.0 if kind == pa.float64() else _SINGLE_WEIGHT
        found = _of_floats(array.cast(pa.float64()).to_numpy(zero_copy_only=False), weight)
    elif pa.types.is_struct(kind):
        found = _of_columns([field.name for field in kind], array.flatten(), len(array))
    elif pa.types.is_union(kind) or pa.types.is_interval(kind):
        found = _of_values(array.to_pylist(), 0)
    elif pa.types.is_nested(kind):
        if is_map := pa.types.is_map(kind):
            array = array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
        lengths = pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64)
        found = _of_groups(_of_array(array.flatten()), lengths, np.full(len(array), not is_map))
    else:
        found = RowFingerprints(hash_columns([array], len(array)))
    if array.null_count:
        found.hashes[array.is_null().to_numpy(zero_copy_only=False)] = _salt("null")
    return found


def _joined(parts: Sequence[RowFingerprints]) -> RowFingerprints:
    if len(parts) == 1:
        return parts[0]
    hashes = np.concatenate([part.hashes for part in parts])
    if all(part.phases is None for part in parts):
        return RowFingerprints(hashes)
    return RowFingerprints(hashes, np.concatenate([part.all_phases() for part in parts]))


def _of_floats(values: NDArray[np.float64], weight: float = 1.0) -> RowFingerprints:
    finite = np.isfinite(values)
    classes = np.where(finite, 0, np.where(np.isnan(values), 1, 2 + (values > 0))).astype(np.uint64)
    return RowFingerprints(classes + _salt("float"), np.arcsinh(np.where(finite, values, 0)) * weight)


def _of_groups(members: RowFingerprints, lengths: Indices, ordered: NDArray[np.bool_]) -> RowFingerprints:
    """Of groups of so many members each. A member of an `ordered` group counts by its place."""
    ends = np.cumsum(lengths)
    owners = np.repeat(np.arange(len(lengths)), lengths)
    places = ((np.arange(len(owners)) - (ends - lengths)[owners] + 1) * ordered[owners]).astype(np.uint64)
    placed = _mixed(members.hashes, places * _ODD)
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(placed)])
    hashes = _mixed(sums[ends] - sums[ends - lengths], lengths.astype(np.uint64))
    if members.phases is None:
        return RowFingerprints(hashes)
    phases = np.bincount(owners, members.phases * (1 + fraction(placed)), len(lengths))
    return RowFingerprints(hashes, phases.astype(np.float64))


def _of_values(values: Sequence[Any], depth: int) -> RowFingerprints:
    """One call takes all values at one depth, a type at a time, so that plain ones meet no Python loop."""
    if depth == _DEPTH or not values:
        return RowFingerprints(np.zeros(len(values), np.uint64))
    if depth < _SHALLOW:
        return _of_level(values, depth)
    # A value that is reached by many paths would otherwise be multiplied at each depth.
    ids = np.fromiter(map(id, values), np.int64, len(values))
    _, firsts, places = np.unique(ids, return_index=True, return_inverse=True)
    return _of_level(pick(values, firsts), depth).take(places)


def _of_level(values: Sequence[Any], depth: int) -> RowFingerprints:
    kinds = list(map(type, values))
    numbers = {kind: number for number, kind in enumerate(set(kinds))}
    codes, parts, order = np.fromiter(map(numbers.__getitem__, kinds), np.int64, len(kinds)), [], []
    nested: list[tuple[Indices, list[Any], str]] = []
    for kind, number in numbers.items():
        places = np.flatnonzero(codes == number)
        own = list(values) if len(numbers) == 1 else pick(values, places)
        if (plain := _of_plain(kind, own)) is not None:
            parts.append(plain)
            order.append(places)
        else:
            nested.append((places, *_opened(kind, own)))
    if nested:
        groups = [group for _, own, _ in nested for group in own]
        counts = [len(own) for _, own, _ in nested]
        members = _of_values(list(itertools.chain.from_iterable(groups)), depth + 1)
        ordered = np.repeat([tag not in ("set", "dict") for *_, tag in nested], counts)
        found = _of_groups(members, np.fromiter(map(len, groups), np.int64, len(groups)), ordered)
        salts = np.repeat([_salt(tag) for *_, tag in nested], counts)
        parts.append(RowFingerprints(found.hashes + salts, found.phases))
        order += [places for places, *_ in nested]
    back = np.empty(len(values), np.int64)
    back[np.concatenate(order)] = np.arange(len(values))
    return _joined(parts).take(back)


def _of_plain(kind: type, values: list[Any]) -> RowFingerprints | None:
    if issubclass(kind, float | np.floating):
        return _of_floats(np.array(values, np.float64), 1.0 if issubclass(kind, float) else _SINGLE_WEIGHT)
    if issubclass(kind, int | np.integer | np.bool_) and not issubclass(kind, np.timedelta64):
        try:
            return RowFingerprints(np.array(values, np.int64).view(np.uint64))
        except OverflowError:
            folded = [n % 2**64 if -(2**63) <= n < 2**63 else int(_salt(hex(n))) for n in map(int, values)]
            return RowFingerprints(np.array(folded, np.uint64))
    if issubclass(kind, str):
        try:
            return RowFingerprints(hash_columns([pa.array(values, pa.large_string())], len(values)))
        except UnicodeEncodeError:
            kind, values = bytes, [str.encode(text, errors="surrogatepass") for text in values]
    if issubclass(kind, bytes | bytearray):
        return RowFingerprints(hash_columns([pa.array(values, pa.large_binary())], len(values)))
    return RowFingerprints(np.full(len(values), _salt("null"))) if kind is type(None) else None


def _opened(kind: type, values: list[Any]) -> tuple[list[Any], str]:
    """The members of each value, and what to call its type. A job's classes may be in `__main__` or not."""
    if issubclass(kind, tuple | list):
        return values, "tuple" if issubclass(kind, tuple) else "list"
    if issubclass(kind, Set):
        return values, "set"
    if issubclass(kind, Mapping):
        return [value.items() for value in values], "dict"
    return list(map(_parts, values)), kind.__name__


def _parts(value: Any) -> list[Any]:
    """What pickle would save, without the bytes, which also depend on sharing and on the order of sets."""
    if isinstance(value, type | FunctionType | BuiltinFunctionType):
        return [value.__name__]
    try:
        if isinstance(value, np.ndarray | np.generic):
            return [value.tolist()] if value.dtype.kind not in "gG" else [repr(value)]
        if isinstance(value, pa.Table):
            return [value.to_pydict()]
        if type(value).__module__.startswith("pandas") and hasattr(value, "axes"):
            return [[axis.tolist() for axis in value.axes], value.to_numpy(object)]
        reduced = value.__reduce_ex__(2)
        return [reduced] if isinstance(reduced, str) else [*reduced[1:3], *(list(rest or ()) for rest in reduced[3:5])]
    except Exception:  # A row need not be picklable, and its fingerprint must not fail the job.
        return []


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
