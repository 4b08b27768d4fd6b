"""On the driver: which bytes of which files the next batch takes.

The files that one look finds are a cohort, which is used up before the next look counts. If that takes several
batches, the cohort is written to the checkpoint, so that a restart cuts the same batches under the same watermarks.

A position is the ledger's parts and `"cohort": cursor`, and a range is `{"files": [[name, entry, pieces]], "cohort":
cursor, "first": whether it begins a cohort}`. A cursor is `[file, crc32, index of the next member, whether that one
is begun]`, or null between cohorts.
"""

import contextlib
import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.connectors.files import ledger
from dstream.connectors.files.content import Changed, NotWhole
from dstream.connectors.files.files import Files, Opened
from dstream.connectors.files.ledger import Entry
from dstream.connectors.files.listing import Stat, natural_order
from dstream.connectors.files.reader import Cut, Reader, Room
from dstream.connectors.files.waiting import Waiting
from dstream.core.messages import log
from dstream.core.task import Task
from dstream.graph.contracts import Request, Slice
from dstream.state.cache import CACHE

_LEAST_FILE_BYTES = 4096
"""What a file counts for against the cap however small it is, since each has a fixed cost."""

_REMOTE_PIECES = 16


class Member(NamedTuple):
    """A file of a cohort, as it was found. `later` is the unread bytes of the members after it."""

    name: str
    stat: Stat
    entry: Entry | None
    later: int


class Planner:
    """What it holds only saves work, and follows from committed positions or from `advance`."""

    def __init__(self, files: Files, max_files: int | None, settle_ms: int) -> None:
        self._files, self._watched, self._max_files = files, files.watched, max_files
        self._waiting = Waiting(files.watched, settle_ms)
        self._done: dict[str, Stat] = {}
        self._spent: Json = None
        self._owes_look, self._has_looked = True, False

    def forget(self) -> None:
        """Drop what may follow from a batch that was not committed."""
        self._done, self._spent, self._owes_look = {}, None, True

    def plan(self, position: Json, request: Request) -> Slice | None:
        """The next pieces of the cohort in hand, or else of a new one."""
        cursor = position["cohort"] if position else None
        self._owes_look |= request.look
        if cursor and cursor != self._spent:
            cohort = CACHE.read(request.task.batch, cursor[0], cursor[1], _parse_cohort)
            if taken := self._take(cohort, cursor, position, request):
                return taken
            self._spent = cursor  # It stays in the position until there is another batch.
        if not self._owes_look:
            return None
        taken = self._take(self._look(position, request), None, position, request)
        self._owes_look = taken is not None
        return taken

    def advance(self, position: Json, range: Json, task: Task) -> Json:
        """Write what `range` takes into the ledger."""
        entries = {name: Entry(*entry) for name, entry, _ in range["files"] if not self._watched.skips(name)}
        for name, entry in entries.items():
            if entry.offset == entry.length:
                self._rest(name, Stat(entry.size, int(entry.stamp) if self._watched.storage.local else entry.stamp))
        self._owes_look &= not range["first"]
        return {**ledger.record(task, position, entries), "cohort": range["cohort"]}

    def _rest(self, name: str, stat: Stat) -> None:
        self._done[name] = stat
        self._waiting.forget(name)

    def _look(self, saved: Json, request: Request) -> list[Member]:
        listed, before = self._watched.files(request.task.batch.storage), self._done
        if not listed and not saved and not self._has_looked:
            log.info("there is no file at %s yet", self._watched.url)
        self._has_looked = True
        self._waiting.forget_missing(listed)
        self._done = {name: stat for name, stat in listed.items() if before.get(name) == stat}
        names = listed.keys() - self._done.keys()
        names = {name for name in names if request.final or not self._waiting.is_stuck(name, listed[name])}
        entries, cohort, later = ledger.look_up(request.task, saved, names), [], 0
        for name in names & entries.keys():
            entry, stat = entries[name], listed[name]
            if (entry.size, entry.stamp, entry.offset) == (stat.size, str(stat.stamp), entry.length):
                self._done[name] = stat
        for name in sorted(names - self._done.keys(), key=natural_order, reverse=True):
            known, stat = entries.get(name), listed[name]
            self._waiting.see(name, stat, known.size if known else before.get(name, stat).size)
            if known:  # Now, since a log that was rotated must stop the job before it is read under its new name.
                with self._files.blaming(name), contextlib.suppress(FileNotFoundError):
                    self._files.verify(self._files.open(name, stat.size), known)
            cohort.append(Member(name, stat, known, later))
            later += max(stat.size - (known.span if known else 0), 1)
        return cohort[::-1]

    def _take(self, cohort: Sequence[Member], cursor: Json, saved: Json, request: Request) -> Slice | None:
        at, begun = cursor[2:] if cursor else (0, False)
        budget = math.inf if self._max_files else request.max_bytes
        files: list[Json] = []
        size = left = 0
        # A file that was found by an earlier call may have changed since.
        sizes = ((cohort[n].name, None if cursor else cohort[n].stat.size) for n in range(at, len(cohort)))
        fetches = self._files.open_all(sizes, self._max_files or len(cohort))
        while at < len(cohort) and budget > 0 and len(files) != self._max_files:
            member = cohort[at]
            if files and budget < min(member.stat.size, request.task.batch.settings.task_bytes):
                break  # Better in the next batch than as a crumb.
            if begun:
                member = member._replace(entry=ledger.look_up(request.task, saved, [member.name]).get(member.name))
            cut, entry = self._cut(member, next(fetches), budget, request, begun)
            if entry:
                files.append([member.name, list(entry), [list(piece) for piece in cut.pieces]])
                size += (taken := sum(piece.size for piece in cut.pieces))
                budget -= max(taken, _LEAST_FILE_BYTES)
            # What was appended after the look belongs to a later cohort.
            if begun := bool(entry and cut.left and (entry.size == member.stat.size or entry.span < member.stat.size)):
                left = cut.left + member.later
                break
            at += 1
        if not files:
            return None
        following = None
        if at < len(cohort):
            kept = cursor or CACHE.write(request.task, "json", pa.py_buffer(json.dumps(cohort).encode()), _parse_cohort)
            following, left = [*kept[:2], at, begun], left or cohort[at - 1].later
        return Slice({"files": files, "cohort": following, "first": cursor is None}, size, left, cursor is not None)

    def _cut(
        self, member: Member, fetch: Callable[[], Opened], budget: float, request: Request, begun: bool
    ) -> tuple[Cut, Entry | None]:
        """A member's next pieces, and its entry once they are read; no entry if there are none."""
        name, known = member.name, member.entry
        if self._watched.skips(name):
            return Cut(0), None
        with self._files.blaming(name):
            try:
                reader, present = fetch()
                self._waiting.see(name, stat := present or member.stat, member.stat.size)
                if known:
                    self._files.verify(reader, known)
                cut = self._ask(reader, known, budget, request)
                if not cut.pieces:
                    if not cut.held:
                        self._rest(name, stat)
                    return cut, None
                span = reader.span(offset := cut.pieces[-1].end)
                grown = self._waiting.has_grown(name) or bool(known and known.grown)
                fingerprint = reader.content.fingerprint(span)
                return cut, Entry(
                    stat.size, str(stat.stamp), offset, cut.length, span, fingerprint, cut.unterminated, grown
                )
            except FileNotFoundError:
                if begun:
                    raise
                log.warning("%s went away before it could be read", self._watched.label(name))
            except Changed:
                if known:
                    raise
                self._waiting.see(name, member.stat)
                self._waiting.hold(name, "it does not have the size at which it was listed", request)
        return Cut(0), None

    def _ask(self, reader: Reader, known: Entry | None, budget: float, request: Request) -> Cut:
        content, name = reader.content, reader.content.name
        piece_bytes = request.task.batch.settings.task_bytes
        if not self._watched.storage.local:  # Each cut is a round trip.
            piece_bytes = max(piece_bytes, min(content.size // _REMOTE_PIECES, 4 * piece_bytes))
        takes = functools.partial(self._waiting.takes, name, bool(known and known.grown), request)
        if content.compressed:  # Its size says nothing of what it holds, so not even maxFilesPerBatch lifts this.
            budget = min(budget, request.task.batch.settings.max_batch_bytes)
        if not content.size:
            return Cut(0)
        if content.packed and request.live and self._waiting.is_changing(name):  # Each try unpacks all of it.
            return Cut(0, held="it is being written")
        try:
            cut = reader.cut(known, Room(budget, piece_bytes, (lambda ending: True) if content.compressed else takes))
        except NotWhole as error:
            if request.final:
                raise
            cut = Cut(0, held=f"it is still being written, or is damaged ({error})")
        if cut.held:
            self._waiting.hold(name, cut.held, request, gave_pieces=bool(cut.pieces))
        return cut


def _parse_cohort(data: pa.Buffer) -> list[Member]:
    members = json.loads(data.to_pybytes())
    return [Member(name, Stat(*stat), entry and Entry(*entry), later) for name, stat, entry, later in members]
