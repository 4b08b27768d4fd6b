"""Deletion vectors, which mark rows of a data file as deleted. Each is a 64-bit Roaring bitmap of row numbers."""

import base64
import io
import string
import struct
import uuid
import zlib
from collections.abc import Iterator

import numpy as np

from dstream.checkpoint.records import Json
from dstream.core.hashing import Indices
from dstream.core.storage import Storage

_Z85_TO_BASE85 = str.maketrans(
    f"{string.digits}{string.ascii_letters}.-:+=^!/*?&<>()[]{{}}@%$#",
    f"{string.digits}{string.ascii_uppercase}{string.ascii_lowercase}!#$%&()*+-;<=>?@^_`{{|}}~",
)
_MAGIC, _WITH_RUNS = 1681511377, 12347
_MOST_IN_ARRAY = 4096


def vector_file(vector: Json) -> str | None:
    """The file that holds a vector, unless it is in the log itself."""
    text = vector["pathOrInlineDv"]
    if vector["storageType"] != "u":
        return None if vector["storageType"] == "i" else text
    return f"{text[:-20]}/deletion_vector_{uuid.UUID(bytes=_from_z85(text[-20:]))}.bin".lstrip("/")


def deleted_rows(storage: Storage, vector: Json) -> Indices:
    """The numbers of the rows that are deleted. Raises `ValueError` if the vector is damaged."""
    size, start = vector["sizeInBytes"], vector.get("offset") or 0
    if (name := vector_file(vector)) is None:
        data = _from_z85(vector["pathOrInlineDv"])[:size]
    else:
        stored = storage.read(name, start + 4, start + 4 + size + 4)
        if zlib.crc32(data := stored[:size]) != int.from_bytes(stored[size:]):
            raise ValueError("its deletion vector has a wrong checksum")
    stream = io.BytesIO(data)
    magic, bitmaps = struct.unpack("<IQ", stream.read(12))
    if magic != _MAGIC:
        raise ValueError("its deletion vector has an unknown format")
    rows = np.concatenate([np.empty(0, np.int64), *(part for _ in range(bitmaps) for part in _containers(stream))])
    if len(rows) != vector["cardinality"]:
        raise ValueError("its deletion vector has another number of rows than the log says")
    return rows


def _containers(stream: io.BytesIO) -> Iterator[Indices]:
    """The numbers in the next 32-bit bitmap, in groups that share all but their last 16 bits."""

    def take(kind: str, count: int) -> Indices:
        return np.frombuffer(stream.read(count * np.dtype(kind).itemsize), kind).astype(np.int64)

    def bits(size: int) -> Indices:
        return np.flatnonzero(np.unpackbits(np.frombuffer(stream.read(size), np.uint8), bitorder="little"))

    high, cookie = take("<u4", 2).tolist()
    has_runs = cookie & 0xFFFF == _WITH_RUNS
    count = (cookie >> 16) + 1 if has_runs else int(take("<u4", 1)[0])
    runs = set(bits((count + 7) // 8).tolist() if has_runs else ())
    headers = take("<u2", 2 * count).reshape(-1, 2)
    take("<u4", 0 if has_runs and count < 4 else count)  # Where each container starts.
    for at, (key, others) in enumerate(headers):
        if at in runs:
            spans = take("<u2", 2 * int(take("<u2", 1)[0])).reshape(-1, 2)
            low = np.concatenate([np.arange(first, first + more + 1) for first, more in spans])
        else:
            low = take("<u2", others + 1) if others < _MOST_IN_ARRAY else bits(8192)
        yield high << 32 | key << 16 | low


def _from_z85(text: str) -> bytes:
    return base64.b85decode(text.translate(_Z85_TO_BASE85))
