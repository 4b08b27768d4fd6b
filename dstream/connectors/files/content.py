"""The bytes of one file, up to the size at which it was seen.

Offsets in a packed file, which is compressed or in an encoding such as UTF-16, count its unpacked UTF-8 bytes.
"""

import atexit
import bz2
import codecs
import hashlib
import io
import lzma
import os
import re
import threading
import zipfile
import zlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import pyarrow as pa
from zlib_ng import gzip_ng, zlib_ng

from dstream.connectors.files.listing import Stat, Watched

SMALL_BYTES = 1 << 20
"""A file up to this size is fetched at once, and its fingerprint covers all of it."""

_END_BYTES = 64 << 10
_CHUNK_BYTES = 1 << 20
_ASCII = '\r\n",;|\t{a0'
_DAMAGE: tuple[type[Exception], ...] = (
    *(EOFError, OSError, UnicodeError),
    *(zlib.error, cast(type[Exception], zlib_ng.error), lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException),
)

_KEPT_BYTES = 96 << 20


class Changed(Exception):
    """The file is shorter than it was, or is another file."""


class NotWhole(Exception):
    """The file is still being written, or is damaged."""

    @property
    def reason(self) -> str:
        """Why the file waits."""
        return f"it is still being written, or is damaged ({self})"


class Unreadable(Exception):
    """The file cannot be read with these options. The arguments are the cause, to follow its name, and the remedy."""


@dataclass
class Checksum:
    """The CRC-32 of the unpacked bytes from `start` to `reached`, on their way to `end`."""

    start: int
    end: int
    reached: int
    crc: int = 0

    def add(self, at: int, data: bytes) -> None:
        """Take in whatever part of these bytes comes next."""
        if at <= self.reached < (stop := min(at + len(data), self.end)):
            self.crc = zlib_ng.crc32(memoryview(data)[self.reached - at : stop - at], self.crc)
            self.reached = stop


class Content:
    """With `unpacks`, a compressed file is known by its suffix, or if it has an `encoding` by its first bytes.

    `place` is the name under which the file is stored, which differs from `name` once it has been rotated.
    Nothing past `limit` unpacked bytes is read.
    """

    def __init__(self, watched: Watched, name: str, size: int, *, unpacks: bool, encoding: str | None) -> None:
        self.watched, self.name, self.size, self.label = watched, name, size, watched.label(name)
        self.place, self.inode, self.limit = name, 0, 2**63
        self._unpacks, self._encoding = unpacks, encoding
        self._head, self._tail = b"", (0, b"")
        self._checksum: Checksum | None = None

    @property
    def compressed(self) -> bool:
        return self._opener is not None

    @property
    def packed(self) -> bool:
        """Whether its unpacked bytes are not those that are stored."""
        return self.compressed or self.wide is not None

    @cached_property
    def wide(self) -> str | None:
        """The encoding from which it is turned into UTF-8: one in which ASCII is not itself, or that a mark names."""
        if self._encoding is None or _ASCII.encode(self._encoding) != _ASCII.encode():
            return self._encoding
        start = next(self._chunks(None, 4), b"") if self.compressed else self.raw(0, 4)
        return next((encoding for mark, encoding in _MARKS.items() if start.startswith(mark)), None)

    def raw(self, start: int, end: int) -> bytes:
        """Bytes as they are stored. Raises `FileNotFoundError` or `Changed`."""
        end = min(end, self.size)
        if start >= end:
            return b""
        if end <= (kept := self.size if self.size <= SMALL_BYTES else _END_BYTES):
            self._head = self._head or self._fetch(0, kept)
            return self._head[start:end]
        at, data = self._tail
        if at <= start and end <= at + len(data):
            return data[start - at : end - at]
        data = self._fetch(start, end)
        if len(data) == _END_BYTES:  # That of a fingerprint, where the last lines are looked for too.
            self._tail = start, data
        return data

    def fingerprint(self, span: int, *, unpacked: bool = False) -> str:
        """Stands for the first `span` stored bytes, or unpacked ones. It is saved, so it never changes."""
        ends = [(0, span)] if span <= SMALL_BYTES else [(0, _END_BYTES), (span - _END_BYTES, span)]
        read = self.read if unpacked else self.raw
        return hashlib.sha256(b"".join(read(*end) for end in ends)).hexdigest()[:16]

    def refetch(self) -> None:
        """Drop the ends that are kept of a large file, so that its next fingerprint shows what it holds by then."""
        if self.size > SMALL_BYTES:
            self._head, self._tail = b"", (0, b"")

    def read(self, start: int, end: int) -> bytes:
        """Unpacked bytes; fewer if the file ends first."""
        end = max(start, min(end, self.limit))
        if self.packed:
            stream = STREAMS.take(self.identity, start) or _Stream(self._chunks(self.wide))
            data = stream.read(start, end)
            STREAMS.keep(self.identity, stream, len(stream.held) + 2 * _CHUNK_BYTES)
        else:
            data = self.raw(start, end)
        if self._checksum:
            self._checksum.add(start, data)
        return data

    def follow(self, start: int, end: int) -> Checksum:
        """The checksum of a range, which grows as that range is read."""
        self._checksum = Checksum(start, end, start)
        return self._checksum

    def crc(self, start: int, end: int, crc: int = 0) -> int:
        """The CRC-32 up to `end`, given the one up to `start`."""
        for at in range(start, end, _CHUNK_BYTES):
            crc = zlib_ng.crc32(self.read(at, min(at + _CHUNK_BYTES, end)), crc)
        return crc

    def measure(self) -> int:
        """The unpacked size. Raises `NotWhole`."""
        return self._length

    @cached_property
    def identity(self) -> Hashable:
        """The same for two contents only if they are."""
        return self.watched.label(self.place), self.size, self.fingerprint(self.size), self.wide

    @cached_property
    def _length(self) -> int:
        return sum(map(len, self._chunks(self.wide))) if self.packed else self.size

    @cached_property
    def _opener(self) -> Callable[[Any], Any] | None:
        if not self._unpacks:
            return None
        opener = _OPENERS.get(self.watched.short(self.place).rpartition(".")[2].lower())
        magic = self._encoding and not opener and _MAGIC.match(self.raw(0, 10))
        return _OPENERS[magic.lastgroup or ""] if magic else opener

    def _fetch(self, start: int, end: int) -> bytes:
        storage = self.watched.storage
        if storage.local:
            with open(self.watched.path(self.place), "rb") as file:
                inode = Stat.of(os.fstat(file.fileno())).inode
                if inode != (self.inode or inode):
                    raise Changed
                self.inode = inode
                file.seek(start)
                data = file.read(end - start)
        else:
            try:
                data = storage.read(self.place, start, end)
            except OSError:  # A range past the end is an error on some stores.
                if self.watched.stat(self.place).size < end:
                    raise Changed from None
                raise
        if len(data) != end - start:
            raise Changed
        return data

    def _chunks(self, wide: str | None, size: int = _CHUNK_BYTES) -> Iterator[bytes]:
        stored = StoredFile(self)
        try:
            file: Any = io.BufferedReader(stored, max(size, _END_BYTES))
            file = self._opener(file) if self._opener else file
            if wide:
                file = io.TextIOWrapper(file, wide, errors="surrogatepass", newline="")
            while chunk := file.read(size):
                yield chunk.encode(errors="surrogatepass") if wide else chunk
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


_MARKS = {
    **dict.fromkeys([codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE], "utf-32"),
    **dict.fromkeys([codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE], "utf-16"),
}
_MAGIC = re.compile(
    rb"(?P<gz>\x1f\x8b)|(?P<zst>\x28\xb5\x2f\xfd)|(?P<lz4>\x04\x22\x4d\x18)|(?P<bz2>BZh\d1AY&SY)|(?P<xz>\xfd7zXZ\0)"
    rb"|(?P<zip>PK\x03\x04)"
)
_OPENERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(["gz", "gzip"], gzip_ng.open),
    **dict.fromkeys(["zst", "zstd"], lambda file: pa.CompressedInputStream(file, "zstd")),
    "lz4": lambda file: pa.CompressedInputStream(file, "lz4"),
    "bz2": bz2.open,
    "xz": lzma.open,
    "zip": _open_zip,
}


class OpenStreams:
    """Streams that cannot seek, kept where they stopped, so that a file's next range goes on from the one before it.

    The least recently used comes first. Each can give what lies at its `start` and after.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[tuple[Hashable, Any, int]] = []
        atexit.register(self._idle.clear)  # A stream cannot be closed once Python has unloaded its library.

    def take(self, identity: Hashable, start: int) -> Any:
        """The stream that is nearest before `start`, if there is one."""
        with self._lock:
            alike = ((stream.start, at) for at, (own, stream, _) in enumerate(self._idle) if own == identity)
            usable = [(own, at) for own, at in alike if own <= start]
            return self._idle.pop(max(usable)[1])[1] if usable else None

    def keep(self, identity: Hashable, stream: Any, size: int) -> None:
        """Give back a stream that holds `size` bytes of memory."""
        with self._lock:
            self._idle.append((identity, stream, size))
            while sum(size for _, _, size in self._idle) > _KEPT_BYTES:
                del self._idle[0]


STREAMS = OpenStreams()
