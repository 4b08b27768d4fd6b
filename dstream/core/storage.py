"""A folder on any fsspec file system, with the two things that fsspec leaves out: durability and exclusive creation.

Names are relative to the folder and use `/`. Listings are never cached. Credentials stay in `options`,
which is never printed or saved.
"""

import contextlib
import errno
import functools
import os
import posixpath
import re
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from dstream.core import codes, s3, secrets
from dstream.core.outages import response_of, storage_error

Location = str | os.PathLike[str]
Options = Mapping[str, Any] | None

_AT_ONCE = 16
_SYNC_BYTES = 2 << 20
"""A large file, such as compaction writes, is synced this much at a time. A commit's own sync waits behind no more."""

_MEMORY_LOCK = threading.Lock()
_UNDER_WAY: dict[object, tuple[float, str]] = {}


def redact(url: str) -> str:
    """Drop a URL's user, password and query, which may be secrets.

    >>> redact("sftp://me:secret@host/data?token=abc")
    'sftp://host/data'
    """
    return re.sub(r"\?[^/]*=.*", "", re.sub(r"(?<=://)[^/]*@", "", url)) if "://" in url else url


def oldest_request() -> tuple[str, float] | None:
    """The URL that this process has been waiting for longest, and for how many seconds."""
    since, url = min(_UNDER_WAY.copy().values(), default=(0, ""))
    return (url, time.monotonic() - since) if url else None


class Storage:
    """A folder. It pickles, and then means the same folder on a worker with another working directory."""

    def __init__(self, url: Location, options: Mapping[str, Any] | None = None) -> None:
        if not isinstance(url, str | os.PathLike):
            raise codes.INVALID_ARGUMENT(f"a path is text or a Path, not {type(url).__name__}.")
        if not isinstance(options, Mapping | None):
            raise codes.INVALID_ARGUMENT(f"storageOptions must be a dict, not {type(options).__name__}.")
        url = os.fspath(url)
        secrets.declare(url, options)
        self.on_s3 = url.startswith(s3.PREFIXES)
        options = s3.options(options or {}) if self.on_s3 else options or {}
        uncached = {"use_listings_cache": False} if "://" in url and not url.startswith("file://") else {}
        self.fs, root = fsspec.core.url_to_fs(url, **{**options, **uncached})
        self.root: str = root.rstrip("/")
        self.local = isinstance(self.fs, LocalFileSystem)
        self.url: str = (self.root or "/") if self.local else redact(url).rstrip("/")
        self._limit_retries()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._limit_retries()

    def __repr__(self) -> str:
        return f"Storage({self.url!r})"

    def path(self, name: str) -> str:
        """The file system's own path for `name`."""
        return f"{self.root}/{name}" if name else self.root or "/"

    @contextlib.contextmanager
    def guard(self, *, writing: bool = False) -> Iterator[None]:
        """Around any use of `fs`: a failure becomes `Unavailable` or `StorageRefused`, and names this folder."""
        _UNDER_WAY[request := object()] = (time.monotonic(), self.url)
        try:
            yield
        except Exception as error:
            if (named := storage_error(error, self.url, writing=writing)) is None:
                raise
            raise named from error
        finally:
            del _UNDER_WAY[request]

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        """Read a file, or a range of it. Raises `FileNotFoundError`."""
        at_once = {"max_concurrency": 1} if self.on_s3 else {}  # It would otherwise ask for the size first.
        with self.guard():
            return self.fs.cat_file(self.path(name), start=start, end=end, **at_once)

    def find(self, name: str) -> bytes | None:
        """A file's content, if it exists. For a small file that does not, this costs less than `exists`."""
        try:
            return self.read(name)
        except FileNotFoundError:
            return None

    def exists(self, name: str) -> bool:
        """Whether the file exists. A failure to find out is raised, never taken for a no."""
        with contextlib.suppress(FileNotFoundError), self.guard():
            self.fs.info(self.path(name))
            return True
        return False

    def list(self, folder: str = "") -> list[str]:
        """The sorted base names in a folder; none if it is missing."""
        try:
            with self.guard():
                paths = os.listdir(self.path(folder)) if self.local else self.fs.ls(self.path(folder), detail=False)
        except FileNotFoundError:
            return []
        return sorted(posixpath.basename(path.rstrip("/")) for path in paths if path.rstrip("/") != self.path(folder))

    def walk(self, skips: Callable[[str], bool]) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each file's path and details, outside the folders whose base name it `skips`. Use it within `guard`.

        fsspec's own takes a folder that it cannot list, as in an outage, for an empty one.
        """
        folders = [self.path("")]
        for folder in folders:
            with contextlib.suppress(FileNotFoundError):
                for info in self.fs.ls(folder, detail=True):
                    path = info["name"].rstrip("/")
                    if info["type"] != "directory":
                        yield info["name"], info
                    elif path != folder and not skips(posixpath.basename(path)):
                        folders.append(path)

    def write(self, name: str, data: bytes | memoryview, *, durable: bool = True) -> None:
        """Write a file that nobody reads until this returns. Its name must be unique to this execution."""
        path = self.path(name)
        with self.guard(writing=True):
            if not self.local:
                self._upload(path, bytes(data))
                return
            _write_local(path, data, durable)
            if durable:
                sync(posixpath.dirname(path))

    def create(self, name: str, data: bytes) -> None:
        """Make a file appear whole and durably, or raise `FileExistsError`. Of any racing callers, one succeeds."""
        path = self.path(name)
        with self.guard(writing=True):
            if self.local:
                _create_local(path, data)
                return
            try:
                with _MEMORY_LOCK if isinstance(self.fs, MemoryFileSystem) else contextlib.nullcontext():
                    self._upload(path, data, mode="create")
            except OSError as error:
                if response_of(error)[1] == "PreconditionFailed":  # s3fs reports a lost race as EINVAL.
                    raise FileExistsError(path) from error
                raise

    def publish(self, moves: Iterable[tuple[str, str]]) -> None:
        """Durably move each staged file to its final name. One that is missing has been moved already."""
        paths = [(self.path(staged), self.path(final)) for staged, final in moves]
        with self.guard(writing=True):
            if self.local:
                _move_local(paths)
                return
            copy = functools.partial(s3.copy, self.fs) if self.on_s3 else self.fs.cp_file
            self._each(lambda move: copy(*move), paths)
            self._delete([staged for staged, _ in paths])

    def delete(self, names: Iterable[str]) -> None:
        """Delete files, some of which may be gone already."""
        paths = [self.path(name) for name in names]
        with self.guard():
            self._delete(paths)

    def _limit_retries(self) -> None:
        if self.on_s3:
            self.fs.retries = 1  # It is no argument, so a pickle does not carry it.

    def _upload(self, path: str, data: bytes, **how: Any) -> None:
        self.fs.pipe_file(path, data, **how, **({"timeout": s3.upload_seconds(len(data))} if self.on_s3 else {}))

    def _delete(self, paths: Sequence[str]) -> None:
        self._each(self.fs.rm_file, s3.delete(self.fs, paths) if self.on_s3 and len(paths) > 1 else paths)

    def _each(self, request: Callable[[Any], None], items: Sequence[Any]) -> None:
        """Several at once, where the file system can. A file that is missing is skipped."""

        def attempt(item: Any) -> None:
            try:
                request(item)
            except FileNotFoundError as error:
                if response_of(error)[1] == "NoSuchBucket":
                    raise

        if len(items) > 1 and self.fs.async_impl:
            with ThreadPoolExecutor(_AT_ONCE, "dstream-storage") as pool:
                deque(pool.map(attempt, items), maxlen=0)  # The first failure cancels those that have not begun.
        else:
            for item in items:
                attempt(item)


def _move_local(moves: Iterable[tuple[str, str]]) -> None:
    folders = set()
    for source, target in moves:
        with contextlib.suppress(FileNotFoundError):
            folders.add(posixpath.dirname(target))
            _make_folder(posixpath.dirname(target))
            os.replace(source, target)
    for folder in folders:
        sync(folder)


def _create_local(path: str, data: bytes) -> None:
    folder, name = posixpath.split(path)
    draft = f"{folder}/{name}.{uuid.uuid4().hex}.tmp"
    try:
        _write_local(draft, data, durable=True)
        os.link(draft, path)
    except OSError as error:
        if error.filename2 and error.errno in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise codes.UNSUPPORTED_STORAGE(
                f"the file system at {folder} has no hard links, so it cannot create a file exactly once.",
                "Use another one. For a mounted bucket, give the bucket's own URL.",
            ) from error
        raise
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
    sync(folder)


def _write_local(path: str, data: bytes | memoryview, durable: bool) -> None:
    _make_folder(posixpath.dirname(path))
    try:
        with open(path, "wb") as file:
            view = memoryview(data).cast("B") if len(data) else b""
            for start in range(0, len(view) or 1, _SYNC_BYTES):
                file.write(view[start : start + _SYNC_BYTES])
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(path)  # Its part would keep a full disk full.
        raise


def _make_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        _make_folder(posixpath.dirname(folder))
        os.makedirs(folder, exist_ok=True)
        sync(posixpath.dirname(folder))


def sync(path: str) -> None:
    """Make a local file, or the names in a local folder, durable."""
    if os.name == "posix":  # Other systems cannot open a folder.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
