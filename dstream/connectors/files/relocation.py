"""Finds the bytes that a plan names after their file has been rotated. Any file that has them will do."""

import contextlib
import time

from dstream.connectors.files import identity
from dstream.connectors.files.content import Changed, NotWhole, Unreadable
from dstream.connectors.files.files import Files
from dstream.connectors.files.ledger import Entry
from dstream.connectors.files.listing import Stat
from dstream.connectors.files.reader import Reader
from dstream.connectors.files.rotation import here_or_above, is_rotated_from, kin_of

_PAUSES_S = (0, 0.02, 0.1)
"""A listing may miss a file that is being renamed."""


def relocate(files: Files, name: str, entry: Entry) -> Reader | None:
    """A reader that goes by `name`, of the file that now holds what `entry` stands for.

    A copy that was made before the last lines came, which its log's truncation then destroyed, gives what it has.
    """
    watched = files.watched
    for pause in _PAUSES_S:
        time.sleep(pause)
        listing = watched.files(None, first=False)
        listed = sorted((listing.files | listing.outside).items(), key=lambda item: item[1].stamp, reverse=True)
        likely = [item for item in listed if item[1].inode == entry.inode != 0]
        likely += [item for item in listed if _are_kin(watched.short(item[0]), watched.short(name))]
        for whole in (True, False) if pause == _PAUSES_S[-1] else (True,):
            for place, stat in likely:
                with contextlib.suppress(FileNotFoundError, Changed, NotWhole, Unreadable):
                    if reader := _open_if_holds(files, name, entry, place, stat, whole):
                        return reader
    return None


def _are_kin(place: str, name: str) -> bool:
    own = kin_of(name)
    return not {own.plain, own.family}.isdisjoint([*here_or_above(kin_of(place).family), kin_of(place).plain])


def _open_if_holds(files: Files, name: str, entry: Entry, place: str, stat: Stat, whole: bool) -> Reader | None:
    reader = files.open(name, stat.size, stat.inode)
    content, short = reader.content, files.watched.short
    content.place = place
    if whole and identity.holds(reader, entry):
        content.measure()  # A compressed file must be whole.
        content.limit = entry.offset if reader.grows and entry.span == entry.offset else content.limit
        return reader
    is_earlier = entry.inode and stat.inode and int(stat.stamp) <= int(entry.stamp)
    if not whole and is_earlier and is_rotated_from(short(place), short(name)) and identity.is_start_of(reader, entry):
        content.limit = content.measure()
        return reader
    return None
