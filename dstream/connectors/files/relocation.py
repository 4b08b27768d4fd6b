"""Finds the bytes that a plan names after their file has been rotated. Any file that has them will do."""

import time
from collections.abc import Mapping

from dstream.connectors.files import identity
from dstream.connectors.files.content import Changed, NotWhole, Unreadable
from dstream.connectors.files.files import Files
from dstream.connectors.files.ledger import Entry
from dstream.connectors.files.listing import Stat
from dstream.connectors.files.reader import Reader
from dstream.connectors.files.rotation import here_or_above, is_rotated_from, kin_of

_PAUSES_S = (0, 0.05, 0.05, 0.1, 0.2, 0.4)
"""A listing may miss a file that is being renamed, so only two that agree show that it is not there."""


def relocate(files: Files, name: str, entry: Entry) -> Reader | None:
    """A reader that goes by `name`, of the file that now holds what `entry` stands for.

    A copy that was made before the last lines came, which its log's truncation then destroyed, gives what it has.
    A generation that rotation has deleted for its age gives nothing: stopping for it would only let more be deleted.
    """
    watched, before = files.watched, None
    for pause in _PAUSES_S:
        time.sleep(pause)
        listing = watched.files(None, first=False)
        listed = sorted((listing.files | listing.outside).items(), key=lambda item: item[1].stamp, reverse=True)
        likely = {place: stat for place, stat in listed if stat.inode == entry.inode != 0}
        likely |= {place: stat for place, stat in listed if _are_kin(watched.short(place), watched.short(name))}
        inodes = {place: stat.inode for place, stat in likely.items()}
        is_settled, before = inodes == before, inodes
        for whole in (True, False):
            for place, stat in likely.items() if whole or is_settled else ():
                try:
                    if reader := _open_if_holds(files, name, entry, place, stat, whole):
                        return reader
                except (FileNotFoundError, Changed):
                    is_settled = False
                except (NotWhole, Unreadable):
                    continue
        if is_settled:
            if not _has_aged_out(watched.short(name), entry, {watched.short(at): stat for at, stat in likely.items()}):
                return None
            reader = files.open(name, 0)
            reader.content.limit = 0
            return reader
    return None


def _has_aged_out(name: str, entry: Entry, kin: Mapping[str, Stat]) -> bool:
    """Whether its log is still there, and has been rotated only to files that are newer than this one was."""
    log = kin_of(name).rotated or name
    stamps = [stat.stamp for place, stat in kin.items() if log in here_or_above(kin_of(place).rotated)]
    return bool(entry.inode and stamps and log in kin) and all(int(stamp) > int(entry.stamp) for stamp in stamps)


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
