"""Which files a watched path stands for. It is a folder, with all below it; a file; or a glob of either.

A file's name is its path from the last folder before any wildcard, so a folder may move without being read again.
The name of a file that is watched alone is empty, and that of a file beside it begins with `../`.
"""

import contextlib
import copy
import ctypes
import heapq
import os
import posixpath
import re
import struct
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import unquote

from fsspec.utils import glob_translate

from dstream.connectors.files.rotation import kin_of
from dstream.connectors.files.sink.partitions import NULL
from dstream.core import codes
from dstream.core.errors import StorageRefused
from dstream.core.storage import Location, Storage

_TEMPORARY = (
    *("~", ".tmp", ".temp", ".part", ".partial", ".filepart", ".crdownload", ".download", ".inprogress"),
    *(".swp", ".crc", "._copying_", "_$folder$", "thumbs.db", "desktop.ini"),
)
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "az", "adl", "oss", "oci", "memory", "http", "https"}
_WEB = ("http://", "https://")
BESIDE = "../"
_FIRST_WORD = re.compile("[._-]")
_WILDCARD = re.compile(r"[*?]|\[.+\]")

_AT_FDCWD, _STATX_BTIME, _STATX_BYTES, _BTIME_AT = -100, 0x800, 256, 80
_STATX = getattr(ctypes.CDLL(None), "statx", None) if sys.platform == "linux" else None

_MARKERS = ("_delta_log", ".hoodie", "metadata")
"""The folders whose content can show that their parent is a table."""

_MARKED = re.compile(r"(?P<table>|.*/)(?:(?P<delta>_delta_log)/|(?P<hudi>\.hoodie)/|metadata/[^/]*\.metadata\.json)")
_TABLE_NAMES = {"delta": "a Delta Lake", "hudi": "an Apache Hudi", "table": "an Apache Iceberg"}


class Stat(NamedTuple):
    """A file's size, and a value that changes when the file does. For a local file, that is its mtime in ns.

    Only a local file has an `inode`.
    """

    size: int
    stamp: int | str
    inode: int = 0

    @classmethod
    def of(cls, found: os.stat_result) -> "Stat":
        return cls(found.st_size, found.st_mtime_ns, found.st_ino % 2**63)


@dataclass
class Listing:
    """The `files` that the path takes in, and those `outside` it whose names say that they were rotated from one.

    `hidden` are the names that were passed over, and `logs` those that may belong to a table's log. The glob leaves
    out the folders in `unentered`, but logs may be rotated into them.
    """

    files: dict[str, Stat] = field(default_factory=dict)
    outside: dict[str, Stat] = field(default_factory=dict)
    hidden: list[str] = field(default_factory=list)
    logs: list[str] = field(default_factory=list)
    unentered: list[str] = field(default_factory=list)

    @property
    def everything(self) -> dict[str, Stat]:
        """The files in the path and outside it."""
        return self.files | self.outside if self.outside else self.files


class Watched:
    """`skip` lists files that the user has given up, by name or by whole path."""

    def __init__(self, path: Location, options: Mapping[str, Any] | None, skip: Collection[Location] = ()) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise codes.INVALID_ARGUMENT(f"the path to watch is a folder, a file or a glob, not {path!r}.")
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
        """A file's URL, without secrets."""
        return os.fsencode(_below(self.storage.url, name)).decode(errors="replace")

    def path(self, name: str) -> str:
        """The file system's own path for a file."""
        return _below(self.storage.root, name) or "/"

    def short(self, name: str) -> str:
        """A file's name as users know it."""
        return name.removeprefix(BESIDE) or self.title

    def skips(self, name: str) -> bool:
        """Whether the user has given this file up."""
        return bool(self._skip) and not self._skip.isdisjoint([self.short(name), self.label(name)])

    def skip_option(self, name: str) -> str:
        """The option that gives this file up."""
        return f"skipFiles={sorted({*self._skip, self.short(name)})!r}"

    def files(self, checkpoint: Storage | None, *, first: bool = True) -> Listing:
        """What is there now, except any file of the checkpoint. Only the `first` look asks about the folders above."""
        with self.storage.guard():
            found = self._walk() if self.storage.local else self._find()
        if self._pattern:
            folders = {posixpath.dirname(name) for name in found.files}
            below = [folder for folder in found.unentered if posixpath.dirname(folder[:-1]) in folders]
            listed, found.files = found.files | dict(self._alike(below, found.files)), {}
            for name, stat in listed.items():
                if self._matches(name):
                    found.files[name] = stat
                elif any(map(self._matches, kin_of(name).origins)):
                    found.outside[name] = stat
        if checkpoint and checkpoint.url.startswith(f"{self.storage.url}/"):
            own = f"{checkpoint.url[len(self.storage.url) + 1 :]}/"
            found.files = {name: stat for name, stat in found.files.items() if not name.startswith(own)}
        if self._skip:
            found.files, found.outside = (
                {name: stat for name, stat in part.items() if not self.skips(name)}
                for part in (found.files, found.outside)
            )
        above = self._logs_above("" in found.files) if first and found.files else ()
        _refuse_tables([*map(self.label, found.logs), *above], map(self.label, found.files))
        return found

    def stat(self, name: str) -> Stat:
        """Raises `FileNotFoundError`."""
        if not self.storage.local:
            with self.storage.guard():
                return _stat_of(self.storage.fs.info(self.path(name)))
        return Stat.of(os.stat(self.path(name)))

    def birth(self, name: str) -> int:
        """When a file was created, in ns, or 0 if unknown. It tells a file from a deleted one whose inode it has."""
        if not self.storage.local:
            return 0
        if _STATX is None:
            return int(getattr(os.stat(self.path(name)), "st_birthtime", 0) * 1e9)
        found = ctypes.create_string_buffer(_STATX_BYTES)
        if _STATX(_AT_FDCWD, os.fsencode(self.path(name)), 0, _STATX_BTIME, found):
            return 0
        seconds, nanoseconds = struct.unpack_from("qI", found, _BTIME_AT)
        return seconds * 10**9 + nanoseconds if struct.unpack_from("I", found)[0] & _STATX_BTIME else 0

    def _logs_above(self, is_file: bool) -> Iterator[str]:
        root, url = self.storage.root, self.storage.url
        for folder in () if is_file else _possible_tables_above(root):
            for marker in _MARKERS:
                # A job need not have the right to look above its own folder.
                with contextlib.suppress(OSError, StorageRefused), self.storage.guard():
                    names = map(posixpath.basename, self.storage.fs.ls(f"{folder}/{marker}", detail=False))
                    yield from (f"{url.removesuffix(root[len(folder) :])}/{marker}/{name}" for name in names)

    def _is_literal(self, parts: Collection[str]) -> bool:
        path = "/".join(parts)
        return os.path.exists(path) if self.storage.local else path.startswith(_WEB)

    def _walk(self) -> Listing:
        root, found = self.storage.path(""), Listing()
        if not os.path.isdir(root):
            return self._walk_beside(root)
        files = found.files
        links: list[str] = []
        entered: set[str] = set()
        self._enter("", found, links, entered)
        # Links come last and in order, so that what can be reached in two ways always has the same one name.
        real_root = os.path.realpath(root)
        while links:
            name = heapq.heappop(links)
            target = os.path.realpath(f"{root}/{name}")
            if os.path.isdir(target):
                self._enter(f"{name}/", found, links, entered)
            elif os.path.isfile(target) and not (
                self._matches(own := os.path.relpath(target, real_root)) and own in files
            ):
                with contextlib.suppress(FileNotFoundError):
                    files[name] = self.stat(name)
        return found

    def _walk_beside(self, root: str) -> Listing:
        """A file that is watched alone, and what has been rotated from it."""
        found, (folder, own) = Listing(), os.path.split(root)
        with contextlib.suppress(FileNotFoundError):
            found.files |= {"": self.stat("")} if os.path.isfile(root) else {}
        with contextlib.suppress(FileNotFoundError, PermissionError), os.scandir(folder) as entries:
            folders = [f"{BESIDE}{entry.name}/" for entry in entries if entry.is_dir() and not _is_hidden(entry.name)]
            for name, stat in self._alike([BESIDE, *folders], [own]):
                base = posixpath.basename(name)
                if base != own and (own in kin_of(base) or base.startswith(own)):
                    found.outside[name] = stat
        return found

    def _alike(self, folders: Iterable[str], names: Iterable[str]) -> Iterator[tuple[str, Stat]]:
        """The files right in these folders whose names begin with the same word as one of these."""
        words = {_FIRST_WORD.split(posixpath.basename(name), 1)[0] for name in names}
        for folder in folders:
            with contextlib.suppress(FileNotFoundError, PermissionError), os.scandir(self.path(folder)) as entries:
                for entry in entries:
                    if _FIRST_WORD.split(entry.name, 1)[0] in words and entry.is_file() and not _is_hidden(entry.name):
                        with contextlib.suppress(FileNotFoundError):
                            yield folder + entry.name, Stat.of(entry.stat())

    def _enter(self, top: str, found: Listing, links: list[str], entered: set[str]) -> None:
        folders, files = [(top, os.path.realpath(self.storage.path(top)))], found.files
        for folder, real in folders:
            if real in entered:
                continue
            entered.add(real)
            with contextlib.suppress(FileNotFoundError), os.scandir(real) as entries:
                for entry in entries:
                    name, is_folder = entry.name, entry.is_dir()
                    if is_folder and name in _MARKERS:
                        inside = os.listdir(entry.path) if name == "metadata" else [""]
                        found.logs += [f"{folder}{name}/{file}" for file in inside]
                    if _is_hidden_folder(name) if is_folder else _is_hidden(name):
                        found.hidden.append(folder + name)
                    elif is_folder and not self._may_hold(folder, name):
                        found.unentered.append(f"{folder}{name}/")
                    elif entry.is_symlink():
                        heapq.heappush(links, folder + name)
                    elif is_folder:
                        folders.append((f"{folder}{name}/", entry.path))
                    elif entry.is_file():
                        try:
                            files[folder + name] = Stat.of(entry.stat())
                        except FileNotFoundError:
                            continue

    def _matches(self, name: str) -> bool:
        """Whether the glob takes in a file, or a folder above it."""
        return self._glob is None or self._glob.match(name) is not None

    def _may_hold(self, parent: str, name: str) -> bool:
        depth = parent.count("/")
        if depth >= len(self._pattern) or "**" in self._pattern[: depth + 1]:
            return True
        return re.match(glob_translate(self._pattern[depth]), name) is not None

    def _find(self) -> Listing:
        root, found = self.storage.root, Listing()
        with contextlib.suppress(FileNotFoundError):
            if root.startswith(_WEB):  # A web server has no folders to list.
                return Listing({"": self.stat("")})
            if self.atomic:  # An object store lists all that is below a prefix at once.
                listed = self.storage.fs.find(self.storage.path(""), detail=True).items()
            else:
                listed = self.storage.walk(lambda name: _is_hidden_folder(name) and name not in _MARKERS)
            for path, info in listed:
                if info["type"] != "file" or path.endswith("/") or not f"{path}/".startswith(f"{root}/"):
                    continue
                *folders, base = (name := path[len(root) + 1 :]).split("/")
                if any(folder in _MARKERS for folder in folders):
                    found.logs.append(name)
                hidden = next((at for at, folder in enumerate(folders, 1) if _is_hidden_folder(folder)), 0)
                if hidden or _is_hidden(base):
                    found.hidden.append("/".join(folders[:hidden]) or name)
                else:
                    found.files[name] = _stat_of(info)
        return found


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
    return name.startswith("." if "=" in name else (".", "_")) or name == "lost+found"


def _below(root: str, name: str) -> str:
    if name.startswith(BESIDE):
        return f"{root.rpartition('/')[0]}/{name.removeprefix(BESIDE)}"
    return f"{root}/{name}" if name else root


def _stat_of(info: Mapping[str, Any]) -> Stat:
    stamps = (info.get(key) for key in ("ETag", "etag", "mtime", "updated", "LastModified", "last_modified", "created"))
    return Stat(info["size"], str(next((stamp for stamp in stamps if stamp is not None), "")))


def _refuse_tables(paths: Iterable[str], files: Iterable[str]) -> None:
    """Raise if one of `paths` belongs to the log of a table that holds one of `files`. All are whole URLs."""
    marked = filter(None, map(_MARKED.match, paths))
    tables = {found["table"]: _TABLE_NAMES[found.lastgroup or "table"] for found in marked}
    prefixes = tuple(tables)
    if file := next((file for file in files if file.startswith(prefixes)), None) if tables else None:
        table = next(table for table in tables if file.startswith(table))
        export = "Export its rows to another folder with the table's own library, and read that."
        remedy = f"Read it with deltaStream({table[:-1]!r})." if tables[table] == _TABLE_NAMES["delta"] else export
        raise codes.READ_FAILED(
            f"{table[:-1]} is {tables[table]} table, and not a folder of loose files. Only its log says which files "
            "count, so rows would be read twice after a compaction, and deleted rows would be read too.",
            f"{remedy} If the table only lies below the watched folder, leave it out with a glob.",
        )


def _possible_tables_above(folder: str) -> Iterator[str]:
    """The folders of which this one may be a partition, or the data.

    >>> list(_possible_tables_above("/lake/orders/data/day=1"))
    ['/lake/orders/data', '/lake/orders']
    """
    while "=" in (base := posixpath.basename(folder)) or base == "data":
        yield (folder := posixpath.dirname(folder))
