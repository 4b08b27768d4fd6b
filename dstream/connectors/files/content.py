"""The bytes of one file, up to the size at which it was seen.

Offsets in a packed file, which is compressed or in an encoding such as UTF-16, count its unpacked UTF-8 bytes. Such a
file cannot seek, so each process keeps a few streams where they stopped, and the next range goes on from one of them.
"""

import bz2
import gzip
import hashlib
import io
import lzma
import threading
import zipfile
import zlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from dstream.connectors.files.listing import Watched

SMALL_BYTES = 1 << 20
"""A file up to this size is fetched at once, and its fingerprint covers all of it."""

_END_BYTES = 64 << 10
_CHUNK_BYTES = 1 << 20
_KEPT_BYTES = 96 << 20
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, UnicodeError, pa.ArrowException)


class Changed(Exception):
    """The file is shorter than it was."""


class NotWhole(Exception):
    """The file is still being written, or is damaged."""


class Unreadable(Exception):
    """The file cannot be read with these options. The arguments are the cause, to follow its name, and the remedy."""


class Content:
    """With `unpacks`, a compressed file is known by its suffix. `wide` is an encoding in which ASCII is not itself."""

    def __init__(self, watched: Watched, name: str, size: int, *, unpacks: bool, wide: str | None = None) -> None:
        self.watched, self.name, self.size, self.label = watched, name, size, watched.label(name)
        self._opener = _OPENERS.get(self.label.rpartition(".")[2].lower()) if unpacks else None
        self.wide, self._whole = wide, b""
        self.compressed = self._opener is not None
        self.packed = self.compressed or wide is not None

    def raw(self, start: int, end: int) -> bytes:
        """Bytes as they are stored. Raises `FileNotFoundError` or `Changed`."""
        end = min(end, self.size)
        if start >= end:
            return b""
        if self.size > SMALL_BYTES:
            return self._fetch(start, end)
        self._whole = self._whole or self._fetch(0, self.size)
        return self._whole[start:end]

    def fingerprint(self, span: int) -> str:
        """Stands for the first `span` stored bytes. It is saved, so it never changes."""
        ends = [(0, span)] if span <= SMALL_BYTES else [(0, _END_BYTES), (span - _END_BYTES, span)]
        return hashlib.sha256(b"".join(self.raw(*end) for end in ends)).hexdigest()[:16]

    def read(self, start: int, end: int) -> bytes:
        """Unpacked bytes; fewer if the file ends first."""
        if not self.packed:
            return self.raw(start, end)
        stream = _STREAMS.take(self._identity, start) or _Stream(self._chunks())
        data = stream.read(start, end)
        _STREAMS.keep(self._identity, stream)
        return data

    def measure(self) -> int:
        """The unpacked size. Raises `NotWhole`."""
        return sum(map(len, self._chunks())) if self.packed else self.size

    @cached_property
    def _identity(self) -> Hashable:
        return self.label, self.size, self.fingerprint(self.size), self.wide

    def _fetch(self, start: int, end: int) -> bytes:
        storage = self.watched.storage
        if storage.local:
            with open(storage.path(self.name), "rb") as file:
                file.seek(start)
                data = file.read(end - start)
        else:
            try:
                data = storage.read(self.name, start, end)
            except OSError:  # A range past the end is an error on some stores.
                if self.watched.stat(self.name).size < end:
                    raise Changed from None
                raise
        if len(data) != end - start:
            raise Changed
        return data

    def _chunks(self) -> Iterator[bytes]:
        stored = StoredFile(self)
        try:
            file: Any = io.BufferedReader(stored, _CHUNK_BYTES)
            file = self._opener(file) if self._opener else file
            if self.wide:
                file = io.TextIOWrapper(file, self.wide, errors="surrogatepass", newline="")
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk.encode(errors="surrogatepass") if self.wide else chunk
        except _DAMAGE as error:
            stored.raise_failure()
            raise NotWhole(str(error)) from None


class StoredFile(io.RawIOBase):
    """The stored bytes as a file that holds nothing open. It remembers a failure of the store, which is no damage."""

    def __init__(self, content: Content) -> None:
        self._content, self._at = content, 0
        self._failure: Exception | None = None

    def raise_failure(self) -> None:
        """Raise what the store raised, if anything."""
        if self._failure:
            raise self._failure from None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        if (at := offset + (0, self._at, self._content.size)[whence]) < 0:
            raise OSError("the file is too short")
        self._at = at
        return at

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._content.raw(self._at, self._at + len(buffer))
        except Exception as error:
            self._failure = error
            raise
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


@dataclass
class _Stream:
    """`held` is what has been unpacked from `start` on."""

    chunks: Iterator[bytes]
    start: int = 0
    held: bytes = b""

    def read(self, start: int, end: int) -> bytes:
        reached, parts = self.start + len(self.held), [self.held[start - self.start :]]
        while reached < end and (chunk := next(self.chunks, b"")):
            parts.append(chunk[max(start - reached, 0) :])
            reached += len(chunk)
        self.start, self.held = min(start, reached), b"".join(parts)
        return self.held[: end - start]


class _Streams:
    """Streams that nobody is reading, least recently used first."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[tuple[Hashable, _Stream]] = []

    def take(self, identity: Hashable, start: int) -> _Stream | None:
        with self._lock:
            usable = [(s.start, at) for at, (key, s) in enumerate(self._idle) if key == identity and s.start <= start]
            return self._idle.pop(max(usable)[1])[1] if usable else None

    def keep(self, identity: Hashable, stream: _Stream) -> None:
        with self._lock:
            self._idle.append((identity, stream))
            while sum(len(kept.held) + 2 * _CHUNK_BYTES for _, kept in self._idle) > _KEPT_BYTES:
                del self._idle[0]


def _open_zip(file: Any) -> Any:
    archive = zipfile.ZipFile(file)
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir() and not any(part.startswith((".", "__MACOSX")) for part in member.filename.split("/"))
    ]
    if len(members) != 1:
        raise Unreadable(f"holds {len(members)} files, and an archive may hold only one.", "Unpack it.")
    try:
        return archive.open(members[0])
    except RuntimeError as error:  # It is encrypted, or packed by a method that Python lacks.
        raise Unreadable(f"cannot be unpacked: {error}.", "Unpack it.") from None


_STREAMS = _Streams()
_OPENERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(["gz", "gzip"], gzip.open),
    **dict.fromkeys(["zst", "zstd"], lambda file: pa.CompressedInputStream(file, "zstd")),
    "lz4": lambda file: pa.CompressedInputStream(file, "lz4"),
    "bz2": bz2.open,
    "xz": lzma.open,
    "zip": _open_zip,
}
