"""A folder on any fsspec file system, with the two things that fsspec leaves out: durability and exclusive creation.

Names are relative to the folder and use `/`. Listings are never cached. Credentials stay in `options`,
which is never printed or saved.
"""

import contextlib
import os
import posixpath
import re
import threading
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

Location = str | os.PathLike[str]

_MEMORY_LOCK = threading.Lock()


def redact(url: str) -> str:
    """Drop a URL's user, password and query, which may be secrets.

    >>> redact("sftp://me:secret@host/data?token=abc")
    'sftp://host/data'
    """
    return re.sub(r"\?[^/]*=.*", "", re.sub(r"(?<=://)[^/]*@", "", url)) if "://" in url else url


class Storage:
    """A folder. It pickles, and then means the same folder on a worker with another working directory."""

    def __init__(self, url: Location, options: Mapping[str, Any] | None = None) -> None:
        url = os.fspath(url)
        uncached = {"use_listings_cache": False} if "://" in url and not url.startswith("file://") else {}
        self.fs, root = fsspec.core.url_to_fs(url, **{**(options or {}), **uncached})
        self.root: str = root.rstrip("/")
        self.local = isinstance(self.fs, LocalFileSystem)
        self.url: str = (self.root or "/") if self.local else redact(url).rstrip("/")

    def __repr__(self) -> str:
        return f"Storage({self.url!r})"

    def path(self, name: str) -> str:
        """The file system's own path for `name`."""
        return f"{self.root}/{name}" if name else self.root or "/"

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        """Read a file, or a range of it. Raises `FileNotFoundError`."""
        return self.fs.cat_file(self.path(name), start=start, end=end)

    def exists(self, name: str) -> bool:
        """Whether the file exists. A failure to find out is raised, never taken for a no."""
        try:
            self.fs.info(self.path(name))
        except FileNotFoundError:
            return False
        return True

    def list(self, folder: str = "") -> list[str]:
        """The sorted base names in a folder; none if it is missing."""
        try:
            paths = os.listdir(self.path(folder)) if self.local else self.fs.ls(self.path(folder), detail=False)
        except FileNotFoundError:
            return []
        return sorted(posixpath.basename(path.rstrip("/")) for path in paths if path.rstrip("/") != self.path(folder))

    def write(self, name: str, data: bytes | memoryview, *, durable: bool = True) -> None:
        """Write a file that nobody reads until this returns. Its name must be unique to this execution."""
        path = self.path(name)
        if not self.local:
            self.fs.pipe_file(path, bytes(data))
            return
        _write_local(path, data, durable)
        if durable:
            _sync(posixpath.dirname(path))

    def create(self, name: str, data: bytes) -> None:
        """Make a file appear whole and durably, or raise `FileExistsError`. Of any racing callers, one succeeds."""
        path = self.path(name)
        if self.local:
            _create_local(path, data)
            return
        try:
            with _MEMORY_LOCK if isinstance(self.fs, MemoryFileSystem) else contextlib.nullcontext():
                self.fs.pipe_file(path, data, mode="create")
        except OSError as error:
            # S3 reports a lost race as EINVAL, with the reason only in the cause.
            if re.search("PreconditionFailed|ConditionalRequestConflict", f"{error.__cause__}"):
                raise FileExistsError(path) from error
            raise

    def publish(self, moves: Iterable[tuple[str, str]]) -> None:
        """Durably move each staged file to its final name. One that is missing has been moved already."""
        folders = set()
        for staged, final in moves:
            source, target = self.path(staged), self.path(final)
            with contextlib.suppress(FileNotFoundError):
                if self.local:
                    folders.add(posixpath.dirname(target))
                    _make_folder(posixpath.dirname(target))
                    os.replace(source, target)
                else:
                    self.fs.cp_file(source, target)
                    self.fs.rm_file(source)
        for folder in folders:
            _sync(folder)

    def delete(self, names: Iterable[str]) -> None:
        """Delete files, some of which may be gone already."""
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                self.fs.rm_file(self.path(name))


def _create_local(path: str, data: bytes) -> None:
    folder, name = posixpath.split(path)
    draft = f"{folder}/{name}.{uuid.uuid4().hex}.tmp"
    try:
        _write_local(draft, data, durable=True)
        os.link(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
    _sync(folder)


def _write_local(path: str, data: bytes | memoryview, durable: bool) -> None:
    _make_folder(posixpath.dirname(path))
    with open(path, "wb") as file:
        file.write(data)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def _make_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        _make_folder(posixpath.dirname(folder))
        os.makedirs(folder, exist_ok=True)
        _sync(posixpath.dirname(folder))


def _sync(folder: str) -> None:
    if os.name == "posix":  # Other systems cannot open a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
