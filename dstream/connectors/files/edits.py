"""Finds an edit anywhere in what has been read of a file, by reading that part again whenever the file changes.

A large file that is only growing would cost its whole size at every batch, so it is checked a part at a time.
"""

from collections.abc import Container

from dstream.connectors.files.content import SMALL_BYTES
from dstream.connectors.files.ledger import Entry
from dstream.connectors.files.listing import Stat
from dstream.connectors.files.reader import Reader

_FIRST_BYTES, _LIVE_BYTES, _STEP_BYTES = 1 << 30, 1 << 20, 32 << 20
_PER_NEW_BYTE = 2


class EditCheck:
    """Holds, for each growing file, how far a pass has got and its CRC there, and where it is to end and with what."""

    def __init__(self) -> None:
        self._passes: dict[str, tuple[int, int, int, int] | None] = {}

    def finds_one(self, reader: Reader, stat: Stat, entry: Entry, *, live: bool) -> bool:
        """Look for an edit between the ends that the fingerprint covers.

        A compressed file needs none of this, since it ends in a checksum of its own.
        """
        content, name = reader.content, reader.content.name
        if entry.span <= SMALL_BYTES or content.compressed or entry.is_of(stat):
            return False
        at, crc, end, expected = 0, 0, entry.checked, entry.crc
        stop = end
        if stat.size > entry.size and stat.inode == entry.inode:
            budget = _FIRST_BYTES if name not in self._passes else _LIVE_BYTES if live else _STEP_BYTES
            at, crc, end, expected = self._passes.get(name) or (at, crc, end, expected)
            stop = min(end, at + budget + _PER_NEW_BYTE * (stat.size - entry.size))
        crc = content.crc(at, stop, crc)
        if stop == end and crc != expected:
            self._passes.pop(name, None)
            return True
        self._passes[name] = None if stop == end else (stop, crc, end, expected)
        return False

    def forget(self, name: str) -> None:
        """Another file has this name."""
        self._passes.pop(name, None)

    def keep_only(self, names: Container[str]) -> None:
        """Forget the files that have gone, and the passes over them."""
        self._passes = {name: state for name, state in self._passes.items() if name in names}
