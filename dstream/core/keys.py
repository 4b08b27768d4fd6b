"""Python keys as bytes: the same bytes exactly when the keys are equal, in every process and release.

The bytes are hashed to place a key, and identify it in saved state, so they are part of the checkpoint format.
"""

import contextlib
import dataclasses
import enum
import math
import numbers
from collections.abc import Iterable
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.core import codes
from dstream.core.hashing import Hashes, hash_columns


def encode_keys(keys: Iterable[Any], *, exact: bool = True) -> pa.Array:
    """Encode each key. Unless `exact`, keys with an equality of their own are allowed and may share their bytes."""
    keys = list(keys)
    if set(map(type, keys)) == {str}:
        with contextlib.suppress(UnicodeEncodeError):
            texts = pa.array(keys, pa.large_string()).cast(pa.large_binary())
            return pc.binary_replace_slice(texts, 0, 0, b"s")
    return pa.array([_encode(key, exact) for key in keys], pa.large_binary())


def hash_keys(keys: Iterable[Any]) -> Hashes:
    """Hash each key. Keys that are equal in Python hash alike.

    >>> len(set(hash_keys([1, 1.0, True, np.int8(1)]))), len(set(hash_keys([1, "1", (1,), None])))
    (1, 4)
    """
    encoded = encode_keys(keys, exact=False)
    return hash_columns([encoded], len(encoded))


def _encode(key: Any, exact: bool) -> bytes:
    if isinstance(key, str):
        return b"s" + str.encode(key, "utf-8", "surrogatepass")
    if isinstance(key, int):
        return b"i%x" % key
    if key is None:
        return b"n"
    if isinstance(key, tuple):
        return b"t" + _join(_encode(part, exact) for part in key)
    if isinstance(key, bytes):
        return b"b" + key
    if isinstance(key, frozenset):
        return b"z" + _join(sorted(_encode(part, exact) for part in key))
    if isinstance(key, np.datetime64 | np.timedelta64):
        return _encode(key.astype(f"{key.dtype.kind}8[us]").item(), exact)
    if isinstance(key, np.generic) and not isinstance(key.item(), np.generic):
        return _encode(key.item(), exact)
    if isinstance(key, numbers.Number):
        return _encode_number(key)
    if isinstance(key, date | time | timedelta):
        return _encode_time(key)
    return _encode_object(key, exact)


def _join(parts: Iterable[bytes]) -> bytes:
    return b"".join(b"%x:%b" % (len(part), part) for part in parts)


def _encode_number(key: Any) -> bytes:
    if key.imag:
        return b"c" + _join([_encode_number(key.real), _encode_number(key.imag)])
    real = key.real
    if isinstance(real, Decimal) and real.is_nan():
        return b"fnan"
    if not isinstance(real, Fraction) and not (real.is_finite() if isinstance(real, Decimal) else math.isfinite(real)):
        return b"f" + repr(float(real)).encode()
    numerator, denominator = real.as_integer_ratio()
    return b"i%x" % numerator if denominator == 1 else b"r%x/%x" % (numerator, denominator)


def _encode_time(key: date | time | timedelta) -> bytes:
    if isinstance(key, timedelta):
        return b"l%x" % (key // timedelta(microseconds=1))
    if isinstance(key, time):
        return b"o" + _encode_time(datetime.combine(date(2000, 1, 2), key))
    if isinstance(key, datetime) and key.utcoffset() is not None:
        key = key.astimezone(UTC)
    return b"d" + key.isoformat().encode()


def _encode_object(key: Any, exact: bool) -> bytes:
    # The module is left out, since a job's classes are in `__main__` or not, depending on how it is run.
    name = type(key).__name__.encode()
    if isinstance(key, enum.Enum):
        return b"e" + _join([name, str(key.name).encode()])
    if isinstance(key, UUID):
        return b"u" + key.bytes
    if isinstance(key, PurePath):
        return b"p" + _encode(str(key), exact)
    if type(key).__hash__ is None:
        raise TypeError(f"unhashable type: {type(key).__name__!r} cannot be a key")
    if dataclasses.is_dataclass(key) and _compares_by_fields(key):
        values = (getattr(key, field.name) for field in dataclasses.fields(key) if field.compare)
        return b"k" + _join([name, *(_encode(value, exact) for value in values)])
    if exact:
        raise codes.UNSUPPORTED_TYPE(
            f"a key of type {type(key).__name__} cannot be saved in state, since only its own code can compare it.",
            "Use numbers, text, bytes, dates, None, or tuples, frozensets and frozen dataclasses of them.",
        )
    return b"x"  # Always right, though all such keys go to one partition.


def _compares_by_fields(key: Any) -> bool:
    """Whether `__eq__` is the one that `dataclass` generates, which has no source file."""
    code = getattr(type(key).__eq__, "__code__", None)
    return code is not None and code.co_filename.startswith("<string")
