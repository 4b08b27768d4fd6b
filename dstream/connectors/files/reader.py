"""What the reader of a format must do: cut a file into pieces on the driver, and read a piece on a worker."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from dstream.connectors.files.content import Content, Unreadable
from dstream.connectors.files.ledger import Entry
from dstream.connectors.files.listing import Watched, folder_values
from dstream.core import codes
from dstream.core.messages import count
from dstream.core.task import Task
from dstream.expr.schemas import schema_option
from dstream.formats.locale import Locale, Sample
from dstream.graph.rejects import Form, reject, warn
from dstream.graph.source import ROWS_IN

UNFINISHED = (
    "its last record may be unfinished. That is read once it is ended, or when the job is finished "
    "(finish=True, or --finish)"
)


@dataclass(frozen=True)
class Options:
    """How files are to be read. `inferred` says that the user did not choose the `schema`, and so left nothing out."""

    schema: pa.Schema = field(default_factory=lambda: pa.schema([]))
    inferred: bool = False
    fails: bool = False
    encoding: str = "utf-8"
    timestamp_format: str | None = None
    timezone: str | None = None
    allow_missing: bool = False
    allow_all_rejected: bool = False
    header: bool | None = None
    delimiter: str | None = None
    quote: str | None = None
    escape: str | None = None
    decimal: str | None = None
    null_values: tuple[str, ...] = ()
    skip_rows: int | None = None
    record_bytes: int = 0

    def locale(self, sample: Sample, *, json: bool = False, favours_point: bool = True) -> Locale:
        """How values are spelled, as far as the options say."""
        return Locale(sample, self.decimal, self.timestamp_format, favours_point, json, self.timezone, self.inferred)


class Piece(NamedTuple):
    """Whole records from `start` to `end`, of about `size` bytes. One that is `oversize` is a record past the limit.

    `dialect` is what the driver found of how the file is written, since a worker may see less of it.
    """

    start: int
    end: int
    size: int
    oversize: bool = False
    dialect: Sequence[Any] = ()


class Ending(enum.Enum):
    """How the end of a file looks, where it is not a record with its line ending."""

    COMPLETE = enum.auto()
    PLAUSIBLE = enum.auto()
    INCOMPLETE = enum.auto()


@dataclass(frozen=True)
class Room:
    """What may be taken of a file: about `budget` bytes, in pieces of `piece_bytes`, and an ending that it `takes`."""

    budget: float
    piece_bytes: int
    takes: Callable[[Ending], bool]


@dataclass
class Cut:
    """The next pieces of a file of that `length`. About `left` bytes did not fit; `held` says why its end waits."""

    length: int
    pieces: list[Piece] = field(default_factory=list)
    left: int = 0
    held: str | None = None
    unterminated: bool = False


class ParsedRows(NamedTuple):
    """The values of those wanted columns that the file has."""

    count: int  # type: ignore[assignment]
    columns: dict[str, pa.Array | pa.ChunkedArray]


class Reader(ABC):
    """One file, as it was at `size`. Any method may raise `Changed`, `NotWhole` or `Unreadable`."""

    format: str
    is_text = False

    grows = True
    """Whether bytes that are appended to the file are further records."""

    _has_warned = False

    def __init__(self, watched: Watched, name: str, size: int, options: Options) -> None:
        self.options, encoding = options, options.encoding if self.is_text else None
        self.content = Content(watched, name, size, unpacks=self.grows, encoding=encoding)
        self.folders = {column.lower(): value for column, value in folder_values(name).items()}

    @abstractmethod
    def cut(self, entry: Entry | None, room: Room) -> Cut:
        """On the driver: what follows the part that `entry` says has been read."""

    @abstractmethod
    def read(self, task: Task, piece: Piece, wanted: pa.Schema, closed: bool) -> ParsedRows:
        """On a worker: the sound records. If `closed`, every column is in use, and no other may be passed over."""

    def joined(self, pieces: list[Piece]) -> list[Piece]:
        """Neighbouring pieces as they are best read, which gives the same rows."""
        return pieces

    def infer(self) -> list[pa.Field]:
        """The file's columns. One that has no value has the null type."""
        return []

    def widen(self, task: Task, piece: Piece | None, wanted: pa.Schema, closed: bool) -> list[pa.Field]:
        """The columns that a piece needs, or else the start of the file: the wanted ones, and if `closed` any other.

        A column may be listed more than once. One that is new and has no value has the null type.
        """
        return list(wanted)

    def first_rows(self, count: int) -> list[bytes]:
        """Of a file whose records are not runs of its bytes: some text for each, which is equal if they are."""
        return []

    def span(self, offset: int) -> int:
        """The stored bytes that all before `offset` comes from."""
        return offset if self.grows and not self.content.packed else self.content.size

    def _length(self, entry: Entry | None) -> int:
        known = entry and self.content.packed and entry.size == self.content.size
        return entry.length if entry and known else self.content.measure()

    def _form(self) -> Form:
        """How its rejected records are written."""
        return Form(self.format, self.content.watched.title, self.content.name)

    def _reject(self, task: Task, origins: pa.Array, details: pa.Array, records: pa.Array, sound: int) -> None:
        """Set malformed records aside, which lie among `sound` others."""
        first = f"{origins[0]}: {details[0]}"
        if self.options.fails:
            raise codes.MALFORMED_RECORD(
                f"{first}. The record is: {pc.utf8_slice_codeunits(records[:1], 0, 200)[0]}",
                'Pass onBadRecord="reject" to reject such records, or skip the file with '
                f"{self.content.watched.skip_option(self.content.name)}. A fixed copy needs a new name.",
            )
        reject(task, "malformed", origins, details, records, self._form())
        task.note(ROWS_IN, None, len(records))
        if len(records) > sound and not self._has_warned:
            self._has_warned = True
            share = f"{len(records):,} of {count(len(records) + sound, 'record')}"
            warn(task, f"rejected {share} read from one file. The first is {first}")

    def _check_columns(
        self, task: Task, wanted: pa.Schema, found: Collection[str], others: list[str], closed: bool
    ) -> None:
        """Given the schema's columns that a header has, and its `others`: pass over no column in silence."""
        others = [name for name in others if name.lower() not in self.folders]
        if closed and others:
            raise Unreadable(
                f"has the column {others[0]!r}, which was not there when the schema was inferred.",
                f"Pass {schema_option(self.options.schema)}, with the new column added or left out.",
            )
        missing = [name for name in wanted.names if name not in found and name.lower() not in self.folders]
        if missing and not self.options.allow_missing:
            if others:
                raise Unreadable(
                    f"has no column {missing[0]!r}, but has {', '.join(map(repr, others[:10]))}.",
                    "Correct the name in schema=..., or pass allowMissingColumns=True to read the column as null.",
                )
            warn(task, f"{self.content.label} has no column {', '.join(missing)}, so that is read as null")
