"""A watched path with the way in which its files are read: opening one, also after a rotation, and the errors."""

import contextlib
import functools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from dstream.connectors.files import identity
from dstream.connectors.files.content import SMALL_BYTES, Changed, NotWhole, Unreadable
from dstream.connectors.files.ledger import Entry
from dstream.connectors.files.listing import Stat, Watched
from dstream.connectors.files.reader import Options, Reader
from dstream.connectors.files.rotation import here_or_above, is_rotated_from, kin_of
from dstream.core import codes
from dstream.core.errors import InputError
from dstream.formats.locale import Ambiguous

_AHEAD = 16

Opened = tuple[Reader, Stat | None]

_PAUSES_S = (0, 0.05, 0.05, 0.1, 0.2, 0.4)
"""A listing may miss a file that is being renamed, so only two that agree show that it is not there."""


@dataclass(frozen=True)
class Files:
    """Workers get a pickled copy."""

    watched: Watched
    reader_type: type[Reader]
    options: Options

    def open(self, name: str, size: int, inode: int = 0) -> Reader:
        """The reader of a file's first `size` bytes. Nothing is fetched yet, or from any but that `inode`."""
        reader = self.reader_type(self.watched, name, size, self.options)
        reader.content.inode = inode
        return reader

    def open_all(
        self, members: Iterable[tuple[str, int | None, int]], ahead: int = _AHEAD
    ) -> Iterator[Callable[[], Opened]]:
        """For each name, size and inode, a call that opens the file; at its present size if none is given.

        On a remote store, where a small file costs one round trip and little else, several are fetched at once.
        """
        if self.watched.storage.local or ahead == 1:
            yield from (functools.partial(self._fetch, *member) for member in members)
            return
        with ThreadPoolExecutor(_AHEAD, "dstream-fetch") as pool:
            waiting: deque[Callable[[], Opened]] = deque()
            for member in members:
                waiting.append(pool.submit(self._fetch, *member).result)
                if len(waiting) >= min(ahead, _AHEAD):
                    yield waiting.popleft()
            yield from waiting

    def edited(self, name: str) -> InputError:
        """The error for a file that is neither what was read, nor new."""
        return self._error(
            codes.INPUT_CHANGED,
            name,
            "has been edited in the part that was read, so some of its records would count twice.",
            "Put the old content back, or delete the file. To have all of it read as new input, first copy it to an "
            "unrelated name.",
        )

    @contextlib.contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        """Turn what is wrong with a file into an `InputError`."""
        try:
            with self.watched.storage.guard():
                yield
        except FileNotFoundError:
            cause = "has vanished before all that was planned of it was read."
            raise self._error(codes.INPUT_CHANGED, name, cause, "Put it back.") from None
        except Changed:
            cause = "has been rewritten, and what was planned of it is in no other file there."
            raise self._error(codes.INPUT_CHANGED, name, cause, "Put the old content back.") from None
        except NotWhole as error:
            cause = f"is cut short or damaged: {error}"
            raise self._error(codes.READ_FAILED, name, cause, "Replace it with a whole one.") from None
        except Ambiguous as error:
            cause, remedy = error.args
            raise self._error(codes.READ_FAILED, name, f"is ambiguous: {cause}.", f"{remedy}.") from None
        except Unreadable as error:
            raise self._error(codes.READ_FAILED, name, *error.args) from None

    def _fetch(self, name: str, size: int | None, inode: int) -> Opened:
        stat = self.watched.stat(name) if size is None else None
        reader = self.open(name, stat.size if stat else size or 0, inode)
        if reader.content.size <= SMALL_BYTES:
            reader.content.raw(0, 1)
        return reader, stat

    def _error(self, code: codes.Code[InputError], name: str, cause: str, remedy: str) -> InputError:
        return code(
            f"{self.watched.label(name)} {cause}",
            f"{remedy} Or leave out every file of this name from now on: pass {self.watched.skip_option(name)}",
        )


def relocate(files: Files, name: str, entry: Entry) -> Reader | None:
    """A reader that goes by `name`, of the file that now holds what `entry` stands for. Any such will do.

    A copy that was made before the last lines came, which its log's truncation then destroyed, gives what it has.
    A generation that rotation has deleted for its age gives nothing: stopping for it would only let more be deleted.
    """
    watched, before = files.watched, None
    for pause in _PAUSES_S:
        time.sleep(pause)
        everything = watched.files(None, first=False).everything
        listed = sorted(everything.items(), key=lambda item: item[1].stamp, reverse=True)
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
