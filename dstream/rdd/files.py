"""Files as datasets, and an RDD as a folder of part files.

Files are listed once, with their sizes, and never read past those, so a task that runs again reads the same rows.
Text is cut where Hadoop cuts it, so partitions match PySpark's.

Each execution of a task writes a hidden file of its own, and the driver moves in those whose results were used, so a
task may run twice, even at once. `_SUCCESS` comes last. A folder that exists is refused, unless an earlier attempt at
this very batch made it: that batch must be able to run again.
"""

import bz2
import contextlib
import functools
import glob
import gzip
import io
import itertools
import lzma
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from dstream.core import codes, pickles
from dstream.core.errors import DStreamError
from dstream.core.outages import outage
from dstream.core.storage import Location, Options, Storage, redact
from dstream.core.task import Task
from dstream.execution.dataset import Dataset, Leaf, current_scope
from dstream.execution.formats import ROWS
from dstream.rdd import loops

if TYPE_CHECKING:
    from dstream.rdd.rdd import RDD

_BLOCK_BYTES = 32 << 20
_SLACK = 1.1
_CHUNK_CHARACTERS = 1 << 16
_UNPACKERS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": functools.partial(pa.CompressedInputStream, compression="zstd"),
    ".lz4": functools.partial(pa.CompressedInputStream, compression="lz4"),
}
_LINE_END = re.compile(rb"\r\n?|\n")

_STAGING, _OWNER, _DONE = ".staging", ".batch", "_SUCCESS"
_CODECS: dict[str, tuple[str, Callable[[bytes], bytes]]] = {
    "GzipCodec": (".gz", functools.partial(gzip.compress, compresslevel=6, mtime=0)),
    "BZip2Codec": (".bz2", bz2.compress),
}


class File(NamedTuple):
    """A file as it was when listed."""

    storage: Storage
    path: str
    size: int

    @property
    def url(self) -> str:
        return f"file:{self.path}" if self.storage.local else redact(self.storage.fs.unstrip_protocol(self.path))

    @property
    def unpacker(self) -> Callable[[Any], Any] | None:
        return _UNPACKERS.get(posixpath.splitext(self.path)[1].lower())

    def read(self, start: int, end: int) -> bytes:
        end = min(end, self.size)
        data = self.storage.fs.cat_file(self.path, start=start, end=end) if start < end else b""
        if len(data) < end - start:
            raise codes.INPUT_CHANGED(
                f"{self.url} has shrunk since it was listed.", "Make the RDD again to read it as it is."
            )
        return data

    @contextlib.contextmanager
    def unpacked(self) -> Iterator[IO[bytes]]:
        with self.storage.fs.open(self.path, "rb") as raw:
            yield self.unpacker(raw) if self.unpacker else raw


class FileSplit(NamedTuple):
    """A range of a file's bytes."""

    file: File
    start: int
    end: int


Reader = Callable[[FileSplit], Iterable[Iterable[Any]]]
"""Gives the rows of a piece, in groups, so that no Python code runs for each row."""


def list_files(paths: Location, options: Options = None) -> list[File]:
    """The files of a comma-separated list of files, folders and globs. Names starting with `_` or `.` are left out."""
    files: list[File] = []
    for pattern in re.split(r",(?![^{]*\})", os.fspath(paths)):
        if not pattern:  # It would mean the working directory.
            raise codes.PATH_NOT_FOUND("an input path is empty.", "Look for a stray comma, or an empty list of files.")
        storages = (Storage(choice, options) for choice in _choices(pattern))
        if not (matched := [(storage, entry) for storage in storages for entry in _matches(storage)]):
            raise codes.PATH_NOT_FOUND(f"input path does not exist: {redact(pattern)}")
        files += [file for storage, entry in matched for file in _inside(storage, entry)]
    return files


def text_files(files: list[File], least: int, unicode: bool) -> Dataset:
    """A row for each line."""
    goal = max(1, min(sum(file.size for file in files) // max(least, 1), _BLOCK_BYTES))
    pieces = [piece for file in files if file.size for piece in _cut(file, None if file.unpacker else goal)]

    def byte_lines(piece: FileSplit) -> Iterator[list[bytes]]:
        return ([line.encode("latin-1") for line in lines] for lines in _lines(piece, "latin-1"))

    return _leaf("textFile", [[piece] for piece in pieces], _lines if unicode else byte_lines)


def record_files(files: list[File], length: int) -> Dataset:
    """A row for each `length` bytes."""
    for file in files:
        if file.size % length or file.unpacker:
            raise codes.READ_FAILED(f"{file.url} is not an uncompressed run of records of {length} bytes.")
    goal = max(1, _BLOCK_BYTES // length) * length

    def records(piece: FileSplit) -> Iterator[list[bytes]]:
        data = piece.file.read(piece.start, piece.end)
        yield [data[start : start + length] for start in range(0, len(data), length)]

    return _leaf("binaryRecords", [[piece] for file in files for piece in _cut(file, goal)], records)


def whole_files(name: str, least: int, convert: Callable[[File], Any], files: list[File]) -> Dataset:
    """A `(url, convert(file))` row for each file, with small files packed into about `least` partitions."""
    goal = min(-(-sum(file.size for file in files) // max(least, 1)), _BLOCK_BYTES)
    parts: list[list[FileSplit]] = []
    filled = 0
    for file in files:
        if not parts or filled >= goal > 0:
            parts.append([])
            filled = 0
        parts[-1].append(FileSplit(file, 0, file.size))
        filled += file.size
    return _leaf(name, parts, lambda piece: [[(piece.file.url, convert(piece.file))]])


def pickle_files(name: str, files: list[File]) -> Dataset:
    """A partition for each file, which holds pickled lists of rows, one after another."""
    return _leaf(name, [[FileSplit(file, 0, file.size)] for file in files], _unpickled)


def whole_text(unicode: bool, file: File) -> str | bytes:
    """A file's content, unpacked."""
    with file.unpacked() as stream:
        return stream.read().decode(errors="replace") if unicode else stream.read()


def _choices(pattern: str) -> list[str]:
    """Expand `{a,b}`, which fsspec's globs lack."""
    if (braces := re.search(r"\{([^{}]*,[^{}]*)\}", pattern)) is None:
        return [pattern]
    before, after = pattern[: braces.start()], pattern[braces.end() :]
    return [choice for word in braces[1].split(",") for choice in _choices(before + word + after)]


def _matches(storage: Storage) -> list[dict[str, Any]]:
    path = storage.path("")
    with storage.guard():
        with contextlib.suppress(FileNotFoundError):
            return [storage.fs.info(path)]
        return _visible(storage.fs.glob(path, detail=True).values()) if glob.has_magic(path) else []


def _inside(storage: Storage, entry: dict[str, Any]) -> Iterator[File]:
    """A folder's files, or just the one, with links followed."""
    with storage.guard():
        found = _visible(storage.fs.ls(entry["name"], detail=True)) if entry["type"] == "directory" else [entry]
        found = [storage.fs.info(info["name"]) if info.get("islink") else info for info in found]
    for info in found:
        file = File(storage, info["name"], info["size"])
        if info["type"] == "directory":
            raise codes.READ_FAILED(f"{file.url} is a folder inside the input.", "Use a glob, such as folder/*/*.")
        yield file


def _visible(entries: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    shown = (entry for entry in entries if posixpath.basename(entry["name"])[:1] not in "_.")
    return sorted(shown, key=lambda entry: entry["name"])


def _cut(file: File, goal: int | None) -> Iterator[FileSplit]:
    start = 0
    while goal is not None and (file.size - start) / goal > _SLACK:
        yield FileSplit(file, start, start + goal)
        start += goal
    yield FileSplit(file, start, file.size)


def _leaf(name: str, parts: list[list[FileSplit]], reader: Reader) -> Dataset:
    def groups(task: Task, pieces: list[FileSplit]) -> Iterator[Iterable[Any]]:
        for piece in pieces:
            task.origin = piece.file.url.removeprefix("file:")
            try:
                yield from reader(piece)
            except DStreamError:
                raise
            except Exception as error:
                if away := outage(error, piece.file.storage.url):
                    raise away from error
                kind = OSError if isinstance(error, OSError) else codes.READ_FAILED  # The first is retried.
                raise kind(f"{name} cannot read {task.origin}: {type(error).__name__}: {error}") from error

    return Leaf(name, ROWS, parts, lambda task, pieces: itertools.chain.from_iterable(groups(task, pieces)))


def _lines(piece: FileSplit, encoding: str = "utf-8") -> Iterator[list[str]]:
    """The lines that start after a piece's first byte and no later than its end, and a file's very first line."""
    file, mark = piece.file, "" if piece.start else b"\xef\xbb\xbf".decode(encoding)
    with contextlib.ExitStack() as stack:
        if file.unpacker:
            stream = stack.enter_context(file.unpacked())
        else:
            start = piece.start and _next_line(file, piece.start, piece.end)
            stream = io.BytesIO(file.read(start, _next_line(file, piece.end, file.size)) if start <= piece.end else b"")
        text = io.TextIOWrapper(stream, encoding, errors="replace")
        while chunk := text.read(_CHUNK_CHARACTERS) + text.readline():
            yield chunk.removeprefix(mark).removesuffix("\n").split("\n")
            mark = ""


def _next_line(file: File, position: int, limit: int) -> int:
    """Where the first line after `position` starts; or somewhere past `limit`, if none does by then."""
    stride = 1 << 14
    while position < min(limit + 1, file.size):
        found = _LINE_END.search(file.read(position, position + stride + 1))  # One more byte keeps "\r\n" whole.
        if found and found.start() < stride:
            return position + found.end()
        position += stride
        stride *= 2
    return position


def _unpickled(piece: FileSplit) -> Iterator[list[Any]]:
    stream = io.BytesIO(piece.file.read(0, piece.end))
    while stream.tell() < piece.end:
        yield pickles.SavedUnpickler(stream).load()


def save_text(rdd: "RDD", path: Location, compression_codec_class: str | None, storage_options: Options) -> None:
    """Write a line for each row, compressed by the codec that has this Hadoop class name."""
    codec = _CODECS.get(compression_codec_class.rpartition(".")[2]) if compression_codec_class else ("", bytes)
    if codec is None:
        raise codes.UNSUPPORTED_FEATURE(f"{compression_codec_class} is not available.", f"Use {' or '.join(_CODECS)}.")
    suffix, pack = codec

    def encode(rows: Iterable[Any]) -> bytes:
        return pack(b"".join([(row if isinstance(row, bytes) else str(row).encode()) + b"\n" for row in rows]))

    save(rdd, "saveAsTextFile", Storage(path, storage_options), encode, suffix)


def save(rdd: "RDD", method: str, folder: Storage, encode: loops.Function | None = None, suffix: str = "") -> list[str]:
    """Write the folder, and return the names of its parts. By default each is a pickled list of rows."""

    def stage(task: Task, step: str, index: int, rows: Iterable[Any]) -> list[tuple[str, str]]:
        [data] = loops.call(task, step, lambda: [encode(rows) if encode else pickles.dumps(list(rows))])
        folder.write(staged := f"{_STAGING}/{task.token}-{index}", data)
        return [(staged, f"part-{index:05}{suffix}")]

    staging = rdd._pipe(method, stage)
    _claim(folder, staging._dataset.scope)
    try:
        moves = staging._rows()
        folder.delete([_DONE, *(name for name in folder.list() if name.startswith("part-"))])
        folder.publish(moves)
    finally:
        folder.delete(f"{_STAGING}/{name}" for name in folder.list(_STAGING))
        if folder.local:
            with contextlib.suppress(OSError):  # Only an empty folder goes, and a repeated task may still be writing.
                os.rmdir(folder.path(_STAGING))
                os.rmdir(folder.path(""))
    parts = [final for _, final in moves]
    if not set(parts) <= set(folder.list()):
        raise codes.OUTPUT_MISSING(
            f"the workers' files are not at {folder.url}.", "Use a path that all machines share."
        )
    folder.write(_DONE, b"")
    return parts


def _claim(folder: Storage, inherited: Any) -> None:
    """Refuse a folder that is taken. In a batch, leave a mark by which a later attempt knows it."""
    scope = next((scope for scope in (current_scope.get(), inherited) if scope and scope.open), None)
    batch = f"{_OWNER}-{scope.batch.job}-{scope.batch.number}-" if scope else ""
    if folder.exists("") and not (folder.fs.isdir(folder.path("")) and _is_left_over(folder.list(), batch, scope)):
        raise codes.OUTPUT_EXISTS(f"{folder.url} already exists.", "Write to a new folder, or delete that one first.")
    if scope:
        folder.write(batch + scope.name, b"")


def _is_left_over(names: list[str], batch: str, scope: Any) -> bool:
    """Whether a folder holds only what a failed save, or an earlier attempt at this batch, has left."""
    if scope is None or names == [_STAGING]:
        return names == [_STAGING]
    return not names or (any(name.startswith(batch) for name in names) and batch + scope.name not in names)
