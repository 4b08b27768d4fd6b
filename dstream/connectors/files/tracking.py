"""On the driver: which of the files at a path have unread input, and which ledger entry each goes on from.

A file that has changed, or is new, is the first of these that fits:

1. The very file that had its name before, if it still begins with what was read of that.
2. A copy of a file that is still there, as during a rotation. Only the original is read.
3. A file that has left its name, or whose place it has taken. Its inode or its name must speak for that, and its
   content must agree. Of several, it is the one that was read furthest, since one log may begin with all of another.
4. An edit of the file that had its name, which stops the job.
5. New.
"""

import contextlib
import posixpath
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NoReturn

from dstream.checkpoint.records import Json
from dstream.connectors.files import identity, ledger
from dstream.connectors.files.content import Changed, NotWhole, Unreadable
from dstream.connectors.files.files import Files
from dstream.connectors.files.ledger import Entry
from dstream.connectors.files.listing import BESIDE, Listing, Stat, Watched
from dstream.connectors.files.reader import Reader
from dstream.connectors.files.rotation import SUFFIXES, Kin, here_or_above, is_compressed, is_rotated_from, kin_of
from dstream.connectors.files.waiting import Waiting
from dstream.core.messages import count, log
from dstream.graph.contracts import Request

_LISTINGS, _PAUSE_S = 4, 0.02
"""A listing is no snapshot. While files are being renamed it may miss one, or show it under a name that it has left."""

_MOST_HIDDEN = 1000
_COPY_S = 10
"""How long a file that may be a copy waits for its original to be truncated, where its name does not say."""

KEPT = 1024
"""How many departed files are remembered. One may be out of sight while it is compressed under a temporary name."""


@dataclass
class Found:
    """The `files` to read, each with the entry that it goes on from, given these `moves` in the ledger.

    Files outside the path that were last written after `since`, an mtime, were rotated out of it during the job's life.
    With `again`, some file can be judged only once these have been read.
    """

    since: int
    files: dict[str, tuple[Stat, Entry | None]] = field(default_factory=dict)
    moves: dict[str, Entry | None] = field(default_factory=dict)
    again: bool = False


class Tracker:
    """What it holds only saves work, and follows from committed positions or from `written`."""

    def __init__(self, files: Files, waiting: Waiting) -> None:
        self.files, self.watched, self.waiting = files, files.watched, waiting
        self._said: set[str] = set()
        self._has_looked = False
        self.forget()

    def forget(self) -> None:
        """Drop what may follow from a batch that was not committed."""
        self.done: dict[str, Stat] = {}
        self.copies: dict[str, tuple[Stat, str, Stat]] = {}
        self.departed, self.passes = Departed(self.watched), identity.Passes()
        self.listed: dict[str, Stat] | None = None

    def rest(self, name: str, stat: Stat) -> None:
        """The file has nothing to read until it changes."""
        self.done[name] = stat
        self.waiting.forget(name)

    def written(self, entries: dict[str, Entry | None]) -> None:
        """These are about to be committed."""
        for key, entry in entries.items():
            self.departed.discard(key)
            if entry and key != ledger.name_of(key):
                self.departed.add(key, entry)
            elif entry and entry.offset == entry.length:
                self.rest(key, Stat(entry.size, int(entry.stamp) if entry.inode else entry.stamp, entry.inode))
        self.departed.trim()

    def look(self, position: Json, request: Request) -> Found:
        """List the path, and judge each file that has changed."""
        for attempt in range(_LISTINGS - 1):
            with contextlib.suppress(Changed):
                return self._look(position, request, last=False)
            time.sleep(_PAUSE_S * attempt)
        return self._look(position, request, last=True)

    def _look(self, position: Json, request: Request, *, last: bool) -> Found:
        listing = self.watched.files(request.task.batch.storage, first=not (position or self.listed))
        listed, before = listing.everything, self.done
        self._say(listing, position)
        if self.listed is None:
            gone = ledger.unlisted(request.task, position, listed, KEPT)
        else:
            gone = ledger.look_up(request.task, position, self.listed.keys() - listed.keys())
        for key, entry in sorted(gone.items(), key=lambda item: item[1].batch):
            self.departed.add(key, entry)
        self.listed, self.done = listed, {name: stat for name, stat in listed.items() if before.get(name) == stat}
        names = listed.keys() - self.done.keys()
        names = {
            name for name in names if request.final or not self.waiting.is_stuck(name, listed[name], live=request.live)
        }
        entries = ledger.look_up(request.task, position, names)
        for name, entry in entries.items():
            self.departed.discard(name)
            if entry.is_of(listed[name]) and entry.offset == entry.length:
                self.done[name] = listed[name]
                names.remove(name)
        stamps = (stat.stamp for stat in listed.values() if isinstance(stat.stamp, int))
        since = position["since"] if position and position.get("since") is not None else max(stamps, default=0)
        found = _Look(self, listing, listed, entries, position, request, last, Found(since)).judge(names)
        self.waiting.forget_missing(listed, found.moves)
        self.passes = {name: reached for name, reached in self.passes.items() if name in listed}
        self.copies = {name: copy for name, copy in self.copies.items() if name in listed}
        if not found.moves:
            self.departed.trim()
        for name, (stat, known) in found.files.items():
            self.waiting.see(name, stat, known, before.get(name, stat).size)
        return found

    def _say(self, listing: Listing, position: Json) -> None:
        if not (listing.files or position or self._has_looked):
            log.info("there is no file at %s yet", self.watched.url)
        self._has_looked = True
        if len(self._said) < _MOST_HIDDEN and (names := sorted(set(listing.hidden) - self._said)):
            self._said.update(names)
            others = f" and {count(len(names) - 10, 'more name')}" if len(names) > 10 else ""
            shown = ", ".join(map(ascii, names[:10])) + others
            log.info("skipped at %s, as hidden or temporary: %s", self.watched.url, shown)


@dataclass
class _Look:
    """One listing. `entries` are those of its changed files. Unless it is the `last` try, doubt makes for another."""

    tracker: Tracker
    listing: Listing
    listed: dict[str, Stat]
    entries: dict[str, Entry]
    position: Json
    request: Request
    last: bool
    found: Found
    _left: list[str] = field(default_factory=list)
    _judged: set[str] = field(default_factory=set)
    _replaced: dict[str, Entry] = field(default_factory=dict)
    _moved_to: dict[str, str] = field(default_factory=dict)
    _doubts: bool = False

    def judge(self, names: set[str]) -> Found:
        """Each step is given the files that those before it have left."""
        self._each(self._stay, sorted(names & self.entries.keys()))
        # Of two files with equal content, the older is the earlier generation.
        self._left = left = sorted(names - self._judged, key=lambda name: (self.listed[name].stamp, name))
        for step in (self._copy, self._renamed, self._rotated, self._copied_short, self._new):
            self._each(step, [name for name in left if self.listed[name].size])
        for name in left:
            if not self.listed[name].size and name not in self.found.moves:
                self.tracker.rest(name, self.listed[name])
        return self.found

    def _each(self, step: Callable[[str], None], names: list[str]) -> None:
        """A file that cannot be judged yet waits."""
        for name in (name for name in names if name not in self._judged):
            try:
                step(name)
            except (FileNotFoundError, Changed):
                if not self.last:
                    raise Changed from None
                self._judged.add(name)
                self._doubts = self.found.again = True
            except Exception as error:
                self._judged.add(name)
                if isinstance(error, NotWhole | Unreadable) and name in self.listing.outside:
                    self.tracker.rest(name, self.listed[name])
                elif isinstance(error, NotWhole) and not self.request.final:
                    self.tracker.waiting.see(name, self.listed[name])
                    self.tracker.waiting.hold(name, error.reason, self.request)
                else:
                    with self.tracker.files.blaming(name):
                        raise

    def _stay(self, name: str) -> None:
        stat, entry, reader = self.listed[name], self.entries[name], self._open(name)
        if entry.inode:
            is_same = (entry.inode, entry.birth) == (stat.inode, self._birth(name))
        else:
            is_same = not self._kin(name).rotated
        if entry.is_of(stat) or (is_same and identity.is_stored_as(reader, entry)):
            self._go_on(name, reader, entry)
        else:
            self._replaced[name] = entry
            self.tracker.passes.pop(name, None)
            self.tracker.departed.add(name, entry, replaced=True, truncated=is_same and stat.inode > 0)

    def _copy(self, name: str) -> None:
        stat = self.listed[name]
        if self._is_still_a_copy(name):
            self._judged.add(name)
            return
        for original, is_sure in self._originals(name):
            copy, other, before = self._open(name), self._open(original), self.listed[original]
            is_link = stat.inode == before.inode != 0
            try:
                if not ((copy.grows or is_link) and identity.agree(copy.content, other.content)):
                    continue
            except NotWhole:
                copy.content.measure()  # Only the one that is not whole waits.
                continue
            entry, length, own_length = self._entry(original), other.content.measure(), copy.content.measure()
            is_twin = self._kin(original).plain == self._kin(name).plain or is_link
            if is_twin:  # Either may have been made from the other.
                ranks = [(-n, is_compressed(each), each) for n, each in ((own_length, name), (length, original))]
                if not entry and name in self.listing.files and ranks[0] < ranks[1]:
                    continue
            elif own_length > length or not self._may_be_copied(name, original, own_length == length):
                continue
            self._judged.add(name)
            self.found.again |= own_length > length and original in self.found.files
            # One that can still grow gets no entry, since both would then be followed.
            # Nor does one whose original is about to go, since that one's entry then moves to it.
            is_lasting = own_length > length or time.time() - self._birth(name) / 1e9 > _COPY_S
            if is_twin and is_lasting and copy.content.compressed and entry and entry.offset >= min(length, own_length):
                self._go_on(name, copy, entry._replace(offset=min(entry.offset, own_length)), repacked=True)
            elif is_sure and not (is_twin and copy.content.compressed):
                self.tracker.copies[name] = stat, original, before
            return

    def _is_still_a_copy(self, name: str) -> bool:
        stat, original, before = self.tracker.copies.get(name, (None, "", Stat(0, 0)))
        if stat != self.listed[name] or (now := self.listed.get(original)) is None:
            return False
        return now == before or (now.size > before.size and self._entry(original) is not None)

    def _originals(self, name: str) -> Iterator[tuple[str, bool]]:
        """The files of which this one may be a copy, and whether its name or its inode says so."""
        kin, stat = self._kin(name), self.listed[name]
        stems = [kin.plain, *here_or_above(kin.rotated), *here_or_above(kin.backup)]
        others = [(other, True) for other in (*self._links.get(stat.inode, ()), *self._named(stems))]
        if kin.numbered and self.request.live and stat.inode and time.time() - int(stat.stamp) / 1e9 < _COPY_S:
            others += [(other, False) for other in self._named([kin.numbered])]
        for other, is_sure in others:
            if other != name and self.listed[other].size and (self._is_wanted(other) or self._entry(other)):
                yield other, is_sure

    def _may_be_copied(self, name: str, original: str, same_length: bool) -> bool:
        """Not if it is older than the original, or if that has been written since and has not grown."""
        if not (stat := self.listed[name]).inode or self._kin(name).backup:
            return True
        is_rewritten = same_length and int(self.listed[original].stamp) > int(stat.stamp)
        return int(stat.stamp) >= self._birth(original) and not is_rewritten

    def _renamed(self, name: str) -> None:
        stat = self.listed[name]
        for key, entry in self._candidates(name, by_inode=True):
            if stat.inode and entry.inode == stat.inode and entry.birth == self._birth(name):
                if not (entry.birth or entry.is_of(stat)):  # The inode may have been used again.
                    continue
                if identity.holds(reader := self._open(name), entry):
                    return self._move(key, name, reader, entry)
                if key != name and identity.is_edit_of(reader, entry):
                    self._stop(name)
        return None

    def _rotated(self, name: str) -> None:
        reader = self._open(name)
        for key, entry in self._candidates(name):
            if identity.holds(reader, entry) and (key == name or not self._is_earlier(name, key, entry)):
                return self._move(key, name, reader, entry)
        return None

    def _is_earlier(self, name: str, key: str, entry: Entry) -> bool:
        """Whether a file that holds what was read of a log is an earlier generation, which only begins alike.

        An older mtime is no proof. Some programs keep only its seconds, and logrotate gives a compressed log the one
        that the log had when logrotate began. So the file must be from before the job, or a later one must hold it too.
        """
        stat = self.listed[name]
        if not (stat.inode and entry.inode) or int(stat.stamp) >= int(entry.stamp):
            return False
        if name in self.listing.outside and max(int(stat.stamp), self._birth(name)) < self.found.since:
            return True
        for later in self._left[self._left.index(name) + 1 :]:
            with contextlib.suppress(NotWhole, Unreadable):
                is_rival = later not in self._judged and (key, entry) in self._candidates(later)
                if is_rival and identity.holds(self._open(later), entry):
                    return True
        return False

    def _copied_short(self, name: str) -> None:
        """Lines that come between a copy and the truncation may have been read, though the copy lacks them."""
        stat, reader = self.listed[name], self._open(name)
        for key, entry in self._candidates(name):
            origin = self._short(ledger.name_of(key))
            if is_rotated_from(self._short(name), origin) and identity.is_start_of(reader, entry):
                if self.tracker.watched.stat(name) != stat:
                    raise Changed
                if entry.inode and int(stat.stamp) <= int(entry.stamp):
                    return self._move(key, name, reader, entry._replace(offset=reader.content.measure()))
        return None

    def _new(self, name: str) -> None:
        stat = self.listed[name]
        if self._kin(name).rotated and stat.inode and (self._doubts or self._kin(name).family in self._restless):
            raise Changed
        if entry := self._replaced.get(name):
            reader, moved_to = self._open(name), self._moved_to.get(name)
            may_be_edit = self._kin(moved_to).backup if moved_to is not None else not kin_of(name).is_shifted
            if may_be_edit and identity.is_edit_of(reader, entry):
                self._stop(name)
            if moved_to is None:
                self.found.moves |= {ledger.former(name, entry): entry, name: None}
                if entry.offset < entry.length or entry.grown:
                    lost = "%s has been replaced, and the old file is not found. Its last lines may not have been read"
                    log.warning(lost, self.tracker.watched.label(name))
        if self._is_wanted(name):
            self.found.files[name] = stat, None
        elif name not in self.found.moves:
            self.tracker.rest(name, stat)

    @cached_property
    def _restless(self) -> set[str]:
        """The logs of which a generation was renamed during the listing, which could show it under two names."""
        listings = self.listed, self.tracker.watched.files(self.request.task.batch.storage, first=False).everything
        before, after = ({(name, stat.inode) for name, stat in listed.items()} for listed in listings)
        return {self._kin(name).family for name, _ in before - after}

    def _is_wanted(self, name: str) -> bool:
        """Whether a file is in the path, or is a generation of a log that came and went between two looks."""
        if name in self.listing.files:
            return True
        stamp, rotated = self.listed[name].stamp, self._kin(name).rotated
        if not (rotated and isinstance(stamp, int) and stamp > self.found.since):
            return False
        logs = [self.listed[log] for log in self._named(here_or_above(rotated))]
        return is_compressed(name) or all(int(log.stamp) >= stamp or not log.size for log in logs)

    def _candidates(self, name: str, *, by_inode: bool = False) -> list[tuple[str, Entry]]:
        """First the one with its mtime, which compression keeps, and then those that were read furthest."""
        departed, stat = self.tracker.departed, self.listed[name]
        keys = departed.candidates(name, stat, by_inode) - self._moved_to.keys()
        pairs = ((key, departed.entries[key]) for key in keys if key == name or ledger.name_of(key) != name)
        return sorted(pairs, key=lambda p: (p[1].stamp != str(stat.stamp), -p[1].offset, p[1].batch, p[0]))

    def _move(self, key: str, name: str, reader: Reader, entry: Entry) -> None:
        whole, moves = self.tracker.departed.entries[key], self.found.moves
        repacked = entry != whole or not identity.is_stored_as(reader, entry)
        self._go_on(name, reader, entry, repacked=repacked, moved=True)
        if (own := self._replaced.get(name)) and name not in self._moved_to:  # It may yet be found.
            moves[ledger.former(name, own)] = own
        self._moved_to[key] = name
        moves.setdefault(key, None)
        moves.pop(ledger.former(key, whole), None)

    def _go_on(self, name: str, reader: Reader, entry: Entry, *, repacked: bool = False, moved: bool = False) -> None:
        """Give the file this entry. One that is `repacked` stood for other stored bytes."""
        stat, content = self.listed[name], reader.content
        if repacked:
            span = reader.span(entry.offset)
            if reader.grows and entry.checked > entry.offset:
                entry = entry._replace(checked=0, crc=0, unterminated=False)
            entry = entry._replace(length=content.measure(), span=span, fingerprint=content.fingerprint(span))
        elif identity.finds_edit(reader, stat, entry, self.tracker.passes, live=self.request.live):
            self._stop(name)
        # A file that has only grown gets its entry along with its new records.
        if repacked or moved or (stat.size == entry.size and not entry.is_of(stat)):
            if repacked or stat.size == entry.size:
                entry = entry._replace(size=stat.size, stamp=str(stat.stamp))
            self.found.moves[name] = entry = entry._replace(inode=stat.inode, birth=self._birth(name))
        self._judged.add(name)
        if not (entry.is_of(stat) and entry.offset == entry.length):
            self.found.files[name] = stat, entry

    def _stop(self, name: str) -> NoReturn:
        raise self.tracker.files.edited(name) if self.last else Changed

    def _entry(self, name: str) -> Entry | None:
        """That of a file that is still what it was."""
        if name in self._replaced:
            return None
        return self.entries.get(name) or ledger.look_up(self.request.task, self.position, [name]).get(name)

    def _named(self, plain_names: list[str]) -> list[str]:
        """The files that have one of these names, compressed or not."""
        names = (plain + suffix for plain in plain_names for suffix in ("", *SUFFIXES))
        if not (first := next(iter(self.listed))) or first.startswith(BESIDE):  # A file is watched alone.
            names = ("" if name == self._short("") else BESIDE + name for name in names)
        return [name for name in names if name in self.listed]

    @cached_property
    def _links(self) -> dict[int, list[str]]:
        """The names of each inode that has several."""
        links: dict[int, list[str]] = {}
        if 1 < len(self.listed) > len({stat.inode for stat in self.listed.values()}):
            for name, stat in self.listed.items():
                links.setdefault(stat.inode, []).append(name)
        return {inode: names for inode, names in links.items() if inode and names[1:]}

    def _open(self, name: str) -> Reader:
        return self.tracker.files.open(name, self.listed[name].size, self.listed[name].inode)

    def _birth(self, name: str) -> int:
        """That of the file that was listed, and of no other that has its name by now."""
        watched, inode = self.tracker.watched, self.listed[name].inode
        birth = watched.birth(name)
        if inode and watched.stat(name).inode != inode:
            raise Changed
        return birth

    def _short(self, name: str) -> str:
        return self.tracker.watched.short(name)

    def _kin(self, name: str) -> Kin:
        return kin_of(self._short(name))


class Departed:
    """Ledger entries whose files have left their names, oldest first, and which of them a newly found file may be.

    This only narrows the search, so that a new file is opened only if something speaks for it. Content decides.
    """

    def __init__(self, watched: Watched) -> None:
        self._short = watched.short
        self.entries: dict[str, Entry] = {}
        self._clues: dict[str, list[Hashable]] = {}
        self._keys: defaultdict[Hashable, set[str]] = defaultdict(set)

    def add(self, key: str, entry: Entry, *, replaced: bool = False, truncated: bool = False) -> None:
        """`replaced` says that its name has just got other content. If it was `truncated`, any file may be its copy."""
        self.discard(key)
        self.entries[key] = entry
        self._clues[key] = [*_clues_left(self._short(ledger.name_of(key)), entry, replaced, key != ledger.name_of(key))]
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

    def candidates(self, name: str, stat: Stat, by_inode: bool) -> set[str]:
        """The keys of those that this file may be."""
        clues = _clues_shown(self._short(name), stat, by_inode) if self.entries else ()
        return {key for clue in clues for key in self._keys.get(clue, ())}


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


def _clues_shown(name: str, stat: Stat, by_inode: bool) -> Iterator[Hashable]:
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
        yield from (("mtime", str(stat.stamp), base) for base in (posixpath.basename(name), ""))
    if by_inode:
        yield "inode", stat.inode
