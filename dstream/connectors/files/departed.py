"""Ledger entries whose files have left their names, and which of them a newly found file may be.

This only narrows the search, so that a new file is opened only if something speaks for it. Content decides.
"""

import posixpath
from collections import defaultdict
from collections.abc import Hashable, Iterator

from dstream.connectors.files.ledger import Entry, name_of
from dstream.connectors.files.listing import Stat
from dstream.connectors.files.rotation import here_or_above, is_compressed, kin_of

KEPT = 1024
"""How many are remembered. A file may be out of sight for a while, as when it is compressed under a temporary name."""


class Departed:
    """The entries by their keys in the ledger, oldest first. Names are those that users know."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self._clues: dict[str, list[Hashable]] = {}
        self._keys: defaultdict[Hashable, set[str]] = defaultdict(set)

    def add(self, key: str, name: str, entry: Entry, *, replaced: bool = False, truncated: bool = False) -> None:
        """`replaced` says that its name has just got other content. If it was `truncated`, any file may be its copy."""
        self.discard(key)
        self.entries[key], self._clues[key] = entry, list(_clues_left(name, entry, replaced, key != name_of(key)))
        self._clues[key] += ["truncated"] if truncated else []
        for clue in self._clues[key]:
            self._keys[clue].add(key)

    def discard(self, key: str) -> None:
        """It has been found, or its name has an entry of its own again."""
        self.entries.pop(key, None)
        for clue in self._clues.pop(key, ()):
            self._keys[clue].discard(key)
            if not self._keys[clue]:
                del self._keys[clue]

    def trim(self) -> None:
        """Forget all but the newest."""
        for key in list(self.entries)[:-KEPT]:
            self.discard(key)

    def candidates(self, name: str, stat: Stat) -> set[str]:
        """The keys of those that this file may be."""
        return {key for clue in _clues_shown(name, stat) for key in self._keys.get(clue, ())} if self.entries else set()


def _clues_left(name: str, entry: Entry, replaced: bool, former: bool) -> Iterator[Hashable]:
    kin = kin_of(name)
    yield "name", kin.plain
    if entry.inode:
        yield "inode", entry.inode
    yield "mtime", entry.stamp, posixpath.basename(name) if entry.inode else ""
    if not is_compressed(name):
        yield from [("uncompressed", kin.family), ("name", posixpath.splitext(name)[0])]
    if replaced or (former and kin.rotated):
        yield "replaced", kin.family
    elif former:
        yield "replaced", kin.plain


def _clues_shown(name: str, stat: Stat) -> Iterator[Hashable]:
    kin = kin_of(name)
    yield "truncated"
    if is_compressed(name):  # Such as app.log.May01.gz.
        yield "uncompressed", posixpath.splitext(kin.plain)[0]
    plain = here_or_above(kin.plain) if is_compressed(name) else [name]
    for origin in (*plain, *here_or_above(kin.rotated), *here_or_above(kin.backup)):
        yield "name", origin
    for family in here_or_above(kin.family) if kin.family != kin.plain else ():
        yield "replaced", family
        if is_compressed(name):
            yield "uncompressed", family
    if stat.inode:  # The mtime goes with a file to another disk, and is all that an entry of format 2 has.
        yield from [("inode", stat.inode), ("mtime", str(stat.stamp), posixpath.basename(name))]
        yield "mtime", str(stat.stamp), ""
