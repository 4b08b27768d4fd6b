"""On the driver: which bytes of which files the next batch takes.

The files that one look finds are a cohort, which is used up before the next look counts. If that takes several
batches, the cohort is written to the checkpoint, so that a restart cuts the same batches under the same watermarks.

A position is the ledger's parts, `"since"` and `"cohort": cursor`. A range is `{"files": [[name, entry, pieces]],
"moves": {key: entry or null}, "since", "cohort": cursor, "first": whether it begins a cohort}`. A cursor is `[file,
crc32, index of the next member, whether that one is begun]`, or null between cohorts.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
from zlib_ng.zlib_ng import crc32_combine

from dstream.checkpoint.records import Json
from dstream.connectors.files import identity, ledger
from dstream.connectors.files.content import SMALL_BYTES, Changed, Checksum, NotWhole
from dstream.connectors.files.files import Files, Opened, relocate
from dstream.connectors.files.ledger import Entry
from dstream.connectors.files.listing import BESIDE, Stat, natural_order
from dstream.connectors.files.reader import Cut, Reader, Room
from dstream.connectors.files.rotation import kin_of
from dstream.connectors.files.tracking import Found, Tracker
from dstream.connectors.files.waiting import Waiting
from dstream.core.task import Task
from dstream.graph.contracts import Request, Slice
from dstream.state.cache import CACHE

_LEAST_FILE_BYTES = 4096
"""What a file counts for against the cap however small it is, since each has a fixed cost."""

_REMOTE_PIECES = 16
_LOOKS = 3


class Member(NamedTuple):
    """A file of a cohort, as it was found. `later` is the unread bytes of the members after it."""

    name: str
    stat: Stat
    entry: Entry | None
    later: int
    birth: int = 0


class _Moved(Exception):
    """A member is no longer the file that was found, so the rest of its cohort must be found again."""


class Planner:
    """What it holds only saves work, and follows from committed positions or from `advance`."""

    def __init__(self, files: Files, max_files: int | None, settle_ms: int | None) -> None:
        self._files, self._watched, self._max_files = files, files.watched, max_files
        self.waiting = Waiting(files.watched, settle_ms)
        self._tracker = Tracker(files, self.waiting)
        self._spent: Json = None
        self._owes_look, self._looks_again = True, False

    def forget(self) -> None:
        """Drop what may follow from a batch that was not committed."""
        self._tracker.forget()
        self._spent, self._owes_look = None, True

    def plan(self, position: Json, request: Request) -> Slice | None:
        """The next pieces of the cohort in hand, or else of a new one."""
        cursor, continues = position["cohort"] if position else None, False
        self._owes_look |= request.look
        if cursor and cursor != self._spent:
            cohort = CACHE.read(request.task.batch, cursor[0], cursor[1], _parse_cohort)
            try:
                if taken := self._take(cohort, cursor, position, request, None):
                    return taken
                self._spent = cursor  # It stays in the position until there is another batch.
            except _Moved:
                self._owes_look = continues = True
        if not self._owes_look:
            return None
        for looks_left in reversed(range(_LOOKS)):
            found = self._tracker.look(position, request)
            try:
                taken = self._take(self._cohort(found), None, position, request, found, strict=looks_left > 0)
                break
            except _Moved:
                continue
        self._spent = self._spent if taken else cursor
        self._owes_look, self._looks_again = taken is not None, found.again
        return taken and dataclasses.replace(taken, continues=continues)

    def advance(self, position: Json, range: Json, task: Task, sums: Sequence[tuple[str, Checksum]]) -> Json:
        """Write what `range` takes into the ledger, with the checksums of what its tasks have read."""
        entries = {key: entry and Entry(*entry) for key, entry in range.get("moves", {}).items()}
        entries |= {name: Entry(*entry) for name, entry, _ in range["files"] if not self._watched.skips(name)}
        for name, part in sorted(sums, key=lambda noted: noted[1].start):
            if (entry := entries.get(name)) and entry.checked == part.start:
                crc = crc32_combine(entry.crc, part.crc, part.reached - part.start)
                entries[name] = entry._replace(checked=part.reached, crc=crc)
        self._tracker.written(entries)
        self._owes_look &= self._looks_again or not range["first"]
        since = range.get("since", (position or {}).get("since"))
        return {**ledger.record(task, position, entries), "since": since, "cohort": range["cohort"]}

    def is_drained(self, position: Json) -> bool:
        """Whether every file of the last look has been read to its end."""
        return position["cohort"] in (None, self._spent) and not (self._looks_again or self.waiting.holds_any())

    def _cohort(self, found: Found) -> list[Member]:
        cohort, later = [], 0
        for name in sorted(found.files, key=functools.partial(self._order, found.files), reverse=True):
            stat, known = found.files[name]
            cohort.append(Member(name, stat, known, later, self._watched.birth(name)))
            later += max(stat.size - (known.span if known else 0), 1)
        return cohort[::-1]

    def _order(self, files: Mapping[str, tuple[Stat, Any]], name: str) -> Any:
        """Natural order, but the generations that a log has been rotated to come before it, oldest first."""
        short, stamp = self._watched.short(name), files[name][0].stamp
        kin = kin_of(short)
        log = kin.rotated
        if log and isinstance(stamp, int) and (name.startswith(BESIDE) or log in (self._tracker.listed or ())):
            return natural_order(log), 0, stamp, -len(kin.plain), [-ord(each) for each in kin.plain]
        return natural_order(short), 1

    def _take(
        self,
        cohort: Sequence[Member],
        cursor: Json,
        saved: Json,
        request: Request,
        found: Found | None,
        *,
        strict: bool = True,
    ) -> Slice | None:
        """The next pieces from `cursor` on, or from the start of what was just `found`.

        A member that has moved ends the batch. Unless `strict`, it is left for the next look instead.
        """
        at, begun = cursor[2:] if cursor else (0, False)
        budget = math.inf if self._max_files else request.max_bytes
        moves = found.moves if found else {}
        files: list[Json] = []
        size = left = 0
        # A file that was found by an earlier call may have changed since.
        members = (cohort[n] for n in range(at, len(cohort)))
        sizes = ((each.name, None if cursor else each.stat.size, each.stat.inode) for each in members)
        fetches = self._files.open_all(sizes, self._max_files or len(cohort))
        while at < len(cohort) and budget > 0 and len(files) != self._max_files:
            member = cohort[at]
            if files and budget < min(member.stat.size, request.task.batch.settings.task_bytes):
                break  # Better in the next batch than as a crumb.
            if begun:
                member = member._replace(entry=ledger.look_up(request.task, saved, [member.name]).get(member.name))
            try:
                cut, entry = self._cut(member, next(fetches), budget, request, begun, rests=member.name not in moves)
            except _Moved:
                if strict and files:
                    break
                if strict:
                    raise
                self.waiting.see(member.name, member.stat)
                self.waiting.hold(member.name, "it does not have the size at which it was listed", request)
                cut, entry = Cut(0), None
            if entry:
                files.append([member.name, list(entry), [list(piece) for piece in cut.pieces]])
                size += (taken := sum(piece.size for piece in cut.pieces))
                budget -= max(taken, _LEAST_FILE_BYTES)
            # What was appended after the look belongs to a later cohort.
            if begun := bool(entry and cut.left and (entry.size == member.stat.size or entry.span < member.stat.size)):
                left = cut.left + member.later
                break
            at += 1
        # A job that has finished takes any batch for new input.
        if not (files or (moves and not request.final)):
            return None
        following = None
        if at < len(cohort):
            kept = cursor or CACHE.write(request.task, "json", pa.py_buffer(json.dumps(cohort).encode()), _parse_cohort)
            following, left = [*kept[:2], at, begun], left or cohort[at - 1].later
        range_: Json = {"files": files, "cohort": following, "first": cursor is None}
        if found:
            range_ |= {"moves": {key: entry and list(entry) for key, entry in moves.items()}, "since": found.since}
        return Slice(range_, size, left, cursor is not None)

    def _cut(
        self, member: Member, fetch: Callable[[], Opened], budget: float, request: Request, begun: bool, *, rests: bool
    ) -> tuple[Cut, Entry | None]:
        """A member's next pieces, and its entry once they are read; no entry if there are none."""
        name, known = member.name, member.entry
        if self._watched.skips(name):
            return Cut(0), None
        with self._files.blaming(name):
            try:
                reader, present = fetch()
                stat = present or member.stat
                if stat != member.stat and not self._has_only_grown(member, reader, stat):
                    raise Changed
                grown = self.waiting.see(name, stat, known, member.stat.size).grown
                try:
                    cut = self._ask(reader, known, budget, request)
                    entry = _entry(member, reader, stat, cut, grown, request) if cut.pieces else None
                finally:  # Other bytes could cause any error.
                    reader.content.refetch()
                    if known and not identity.is_stored_as(reader, known):
                        raise Changed
            except (FileNotFoundError, Changed) as error:
                # A file that is half read must still be there under some name. One that is not begun may be deleted.
                if begun and known:
                    if not relocate(self._files, name, known):
                        raise
                elif isinstance(error, FileNotFoundError):
                    self.waiting.see(name, member.stat).held = True
                raise _Moved from None
        if not (entry or cut.held) and rests:
            self._tracker.rest(name, stat)
        return cut, entry

    def _has_only_grown(self, member: Member, reader: Reader, stat: Stat) -> bool:
        if member.entry and not stat.inode:
            return stat.size > member.stat.size
        is_same = stat.inode == member.stat.inode != 0 and self._watched.birth(member.name) == member.birth
        return is_same and stat.size > member.stat.size and not reader.content.compressed

    def _ask(self, reader: Reader, known: Entry | None, budget: float, request: Request) -> Cut:
        content, name = reader.content, reader.content.name
        piece_bytes = request.task.batch.settings.task_bytes
        if not self._watched.storage.local:  # Each cut is a round trip.
            piece_bytes = max(piece_bytes, min(content.size // _REMOTE_PIECES, 4 * piece_bytes))
        takes = functools.partial(self.waiting.takes, name, request)
        if content.compressed:  # Its size says nothing of what it holds, so not even maxFilesPerBatch lifts this.
            budget = min(budget, request.task.batch.settings.max_batch_bytes)
        try:
            if request.live and self.waiting.is_changing(name) and content.packed:  # Each try unpacks all of it.
                return Cut(0, held="it is being written")
            cut = reader.cut(known, Room(budget, piece_bytes, (lambda ending: True) if content.compressed else takes))
        except NotWhole as error:
            if request.final:
                raise
            cut = Cut(0, held=error.reason)
        if cut.held:
            self.waiting.hold(name, cut.held, request, gave_pieces=bool(cut.pieces))
        return cut


def _entry(member: Member, reader: Reader, stat: Stat, cut: Cut, grown: bool, request: Request) -> Entry:
    known, content = member.entry, reader.content
    start, offset = cut.pieces[0].start, cut.pieces[-1].end
    span = reader.span(offset)
    fingerprint = content.fingerprint(span)
    checked, crc = (known.checked, known.crc) if known else (0, 0)
    # Tasks add the checksums of their pieces. They read only parts of a Parquet file.
    if reader.grows:
        end = offset if span <= SMALL_BYTES and not content.packed else start
    else:
        end = span if content.watched.storage.local and span > SMALL_BYTES else 0
    return Entry(
        *(stat.size, str(stat.stamp), offset, cut.length, span, fingerprint, cut.unterminated),
        grown=grown,
        inode=stat.inode,
        birth=member.birth,
        checked=max(checked, end),
        crc=content.crc(checked, end, crc),
        samples=identity.sampled(reader, known, start, offset),
        batch=request.task.batch.number,
    )


def _parse_cohort(data: pa.Buffer) -> list[Member]:
    members = json.loads(data.to_pybytes())
    return [Member(name, Stat(*stat), entry and Entry(*entry), *rest) for name, stat, entry, *rest in members]
