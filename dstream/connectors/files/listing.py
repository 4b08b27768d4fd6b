"""Which files a watched path stands for. It is a folder, with all below it; a file; or a glob of either.

A file's name is its path from the last folder before any wildcard, so a folder may move without being read again.
"""

import contextlib
import copy
import heapq
import os
import posixpath
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

from fsspec.utils import glob_translate

from dstream.connectors.folders.partitions import NULL
from dstream.core.errors import JobError
from dstream.core.storage import Location, Storage

_TEMPORARY = (
    *("~", ".tmp", ".temp", ".part", ".partial", ".filepart", ".crdownload", ".download", ".inprogress"),
    *(".swp", ".crc", "._copying_", "_$folder$", "thumbs.db", "desktop.ini"),
)
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "az", "adl", "oss", "oci", "memory", "http", "https"}
_WEB = ("http://", "https://")
_WILDCARD = re.compile(r"[*?]|\[.+\]")


class Stat(NamedTuple):
    """A file's size, and a value that changes when the file does. For a local file, that is its mtime in ns."""

    size: int
    stamp: int | str


class Watched:
    """`skip` lists files that the user has given up, by name or by whole path."""

    def __init__(self, path: Location, options: Mapping[str, Any] | None, skip: Collection[Location] = ()) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise JobError(f"the path to watch is a folder, a file or a glob, not {path!r}.")
        self.storage = Storage(path, options)
        self.url, self._pattern = self.storage.url, []
        parts = self.storage.root.split("/")
        # A folder such as "data [old]" is no glob.
        wild = (at for at, part in enumerate(parts) if _WILDCARD.search(part) and not self._is_literal(parts[: at + 1]))
        if (first := next(wild, None)) is not None:
            self._pattern, self.storage = parts[first:], copy.copy(self.storage)
            self.storage.root = "/".join(parts[:first])
            self.storage.url = self.storage.url.removesuffix("/" + "/".join(self._pattern))
        whole = glob_translate("/".join(self._pattern))
        self._glob = re.compile(re.sub(r"\\[Zz]$", "(?:$|/)", whole)) if self._pattern else None
        self._skip = {os.fspath(name) for name in ([skip] if isinstance(skip, str | os.PathLike) else skip)}
        protocols = self.storage.fs.protocol
        self.atomic = not _OBJECT_STORES.isdisjoint([protocols] if isinstance(protocols, str) else protocols)
        """Whether files appear whole or not at all."""

    @property
    def title(self) -> str:
        """The last name in the path that is no wildcard."""
        return posixpath.basename(self.storage.root) or "root"

    def label(self, name: str) -> str:
        """A file's URL, without secrets. The name of a file that is watched alone is empty."""
        return os.fsencode(f"{self.storage.url}/{name}" if name else self.storage.url).decode(errors="replace")

    def skips(self, name: str) -> bool:
        """Whether the user has given this file up."""
        return bool(self._skip) and not self._skip.isdisjoint([name or self.title, self.label(name)])

    def skip_option(self, name: str) -> str:
        """The option that gives this file up."""
        return f"skipFiles={sorted({*self._skip, name or self.title})!r}"

    def files(self, checkpoint: Storage | None) -> dict[str, Stat]:
        """The files that are there now, except any of the checkpoint."""
        with self.storage.guard():
            files = self._walk() if self.storage.local else self._find()
        if self._pattern:
            files = {name: found for name, found in files.items() if self._matches(name)}
        if checkpoint and checkpoint.url.startswith(f"{self.storage.url}/"):
            own = f"{checkpoint.url[len(self.storage.url) + 1 :]}/"
            files = {name: found for name, found in files.items() if not name.startswith(own)}
        return {name: found for name, found in files.items() if not self.skips(name)} if self._skip else files

    def stat(self, name: str) -> Stat:
        """Raises `FileNotFoundError`."""
        if not self.storage.local:
            with self.storage.guard():
                return _stat_of(self.storage.fs.info(self.storage.path(name)))
        found = os.stat(self.storage.path(name))
        return Stat(found.st_size, found.st_mtime_ns)

    def _is_literal(self, parts: Collection[str]) -> bool:
        path = "/".join(parts)
        return os.path.exists(path) if self.storage.local else path.startswith(_WEB)

    def _walk(self) -> dict[str, Stat]:
        root = self.storage.path("")
        if os.path.isfile(root):
            return {"": self.stat("")}
        files: dict[str, Stat] = {}
        links: list[str] = []
        entered: set[str] = set()
        self._enter("", files, links, entered)
        # Links come last and in order, so that what can be reached in two ways always has the same one name.
        real_root = os.path.realpath(root)
        while links:
            name = heapq.heappop(links)
            target = os.path.realpath(f"{root}/{name}")
            if os.path.isdir(target):
                self._enter(f"{name}/", files, links, entered)
            elif os.path.isfile(target) and not (
                self._matches(own := os.path.relpath(target, real_root)) and own in files
            ):
                with contextlib.suppress(FileNotFoundError):
                    files[name] = self.stat(name)
        return files

    def _enter(self, top: str, files: dict[str, Stat], links: list[str], entered: set[str]) -> None:
        folders = [(top, os.path.realpath(self.storage.path(top)))]
        for folder, real in folders:
            if real in entered:
                continue
            entered.add(real)
            with contextlib.suppress(FileNotFoundError), os.scandir(real) as entries:
                for entry in entries:
                    name, is_folder = entry.name, entry.is_dir()
                    if _is_hidden_folder(name) or not self._may_hold(folder, name) if is_folder else _is_hidden(name):
                        continue
                    if entry.is_symlink():
                        heapq.heappush(links, folder + name)
                    elif is_folder:
                        folders.append((f"{folder}{name}/", entry.path))
                    elif entry.is_file():
                        try:
                            found = entry.stat()
                        except FileNotFoundError:
                            continue
                        files[folder + name] = Stat(found.st_size, found.st_mtime_ns)

    def _matches(self, name: str) -> bool:
        """Whether the glob takes in a file, or a folder above it."""
        return self._glob is None or self._glob.match(name) is not None

    def _may_hold(self, parent: str, name: str) -> bool:
        depth = parent.count("/")
        if depth >= len(self._pattern) or "**" in self._pattern[: depth + 1]:
            return True
        return re.match(glob_translate(self._pattern[depth]), name) is not None

    def _find(self) -> dict[str, Stat]:
        root, files = self.storage.root, {}
        with contextlib.suppress(FileNotFoundError):
            if root.startswith(_WEB):  # A web server has no folders to list.
                return {"": self.stat("")}
            if self.atomic:  # An object store lists all that is below a prefix at once.
                found = self.storage.fs.find(self.storage.path(""), detail=True).items()
            else:
                found = self.storage.walk(_is_hidden_folder)
            for path, info in found:
                name = path[len(root) + 1 :]
                *folders, base = name.split("/")
                is_file = info["type"] == "file" and not path.endswith("/") and f"{path}/".startswith(f"{root}/")
                if is_file and not (_is_hidden(base) or any(map(_is_hidden_folder, folders))):
                    files[name] = _stat_of(info)
        return files


def natural_order(name: str) -> tuple[list[list[str | int]], str]:
    """A sort key under which numbers in names count up.

    >>> sorted(["10.csv", "2.csv", "1/b.csv"], key=natural_order)
    ['1/b.csv', '2.csv', '10.csv']
    """
    runs = (enumerate(re.split(r"([0-9]+)", part)) for part in name.split("/"))
    return [[int(run) if at % 2 else run for at, run in part] for part in runs], name


def folder_values(name: str) -> dict[str, str | None]:
    """The columns that a file's `column=value` folders give it.

    >>> folder_values("day=2024-01-05/city=New%20York/part-0.csv")
    {'day': '2024-01-05', 'city': 'New York'}
    """
    pairs = (folder.split("=", 1) for folder in name.split("/")[:-1] if "=" in folder[1:])
    return {unquote(column): None if value == NULL else unquote(value) for column, value in pairs}


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "_", "~$")) or name.lower().endswith(_TEMPORARY)


def _is_hidden_folder(name: str) -> bool:
    return name.startswith(".") if "=" in name else _is_hidden(name)


def _stat_of(info: Mapping[str, Any]) -> Stat:
    stamps = (info.get(key) for key in ("ETag", "etag", "mtime", "updated", "LastModified", "last_modified", "created"))
    return Stat(info["size"], str(next((stamp for stamp in stamps if stamp is not None), "")))
