"""CSV bytes as records, and records as columns of text.

A record is one line, unless a quoted field carries it on: it then runs from a line with an odd number of quotes to
the next such line, provided that this makes a sound record with the right number of fields. So a stray quote costs
one line, and records are the same from whichever of their boundaries the reading begins.
"""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.expr.database import query
from dstream.expr.schemas import sql_type
from dstream.formats.json_records import read_json, validated
from dstream.formats.locale import Ambiguous, Locale
from dstream.formats.records import (
    Mask,
    Offsets,
    Sieve,
    Values,
    as_array,
    escapes,
    fault_where,
    first_bytes,
    first_fault,
    joined,
    line_bounds,
    mask,
    matches,
    slices,
)
from dstream.formats.values import read_values

_MISQUOTED = "a quote is not closed, or a quote or a carriage return is out of place. See quote=... and escape=..."
_BOM = "\ufeff"
_CONTROLS = {"0": "\0", "b": "\b", "n": "\n", "r": "\r", "t": "\t", "Z": "\x1a"}
"""The letters that MySQL and PostgreSQL write after a backslash."""

_NUMBER = re.compile(rb" *[+-]?\d")


class Quoting(NamedTuple):
    """Either character may be empty. The `escape` counts only within quotes, as in Spark, unless it is `bare`."""

    quote: str = '"'
    escape: str = ""
    bare: bool = False

    def quoted(self, *, strict: bool = False) -> str:
        """A regular expression for a field in quotes. Where quotes are escaped, a `strict` one doubles none."""
        quote, escape = _hex(self.quote), _hex(self.escape)
        parts = [f"[^{quote}{escape}]", *([f"{escape}(?s:.)"] if escape else [])]
        return f"{quote}(?:{'|'.join(parts if escape and strict else [*parts, 2 * quote])})*{quote}"


STANDARD = Quoting()


@dataclass(frozen=True)
class Dialect:
    """Records of `width` fields, parted by one ASCII character and, if they are `spaced`, by spaces after it.

    A line of only delimiters is how a spreadsheet saves a blank row, so it is a record only with `null_rows`.
    A record that `quoting` cannot read is read by the first of the `fallbacks` that can. If one of those has no quote,
    lines that look like rows are never joined: they have all fields, and a number in the field at `numbered`.
    """

    delimiter: str
    width: int
    spaced: bool = False
    null_rows: bool = False
    quoting: Quoting = STANDARD
    fallbacks: tuple[Quoting, ...] = (Quoting(escape="\\"),)
    numbered: int | None = None

    def may_join_lines(self, data: bytes) -> bool:
        """Whether the records of `data` may be other than its lines."""
        quote, escape, bare = self.quoting
        return bool(quote and quote.encode() in data) or (bare and escape.encode() in data)

    def bounds(self, data: bytes) -> tuple[Offsets, int | None]:
        """Where each record begins and the last one ends; and where one begins that more bytes might carry on."""
        lines, (quote, escape, bare) = line_bounds(data), self.quoting
        if not self.may_join_lines(data):
            return lines, None
        view, carried = np.frombuffer(data, np.uint8), None
        escaped = escapes(data, escape) + 1 if escape else np.zeros(0, np.int64)
        if bare and len(breaks := escaped[view[escaped] == ord("\n")] + 1):
            lines = lines[~np.isin(lines, breaks) | (lines == len(data))]
            carried = int(lines[-2]) if breaks[-1] == len(data) else None
        quotes = view == ord(quote) if quote else np.zeros(len(view), bool)
        quotes[escaped] = False
        odd = np.flatnonzero(np.diff(np.searchsorted(np.flatnonzero(quotes), lines)) & 1)
        if not len(odd):
            return lines, carried
        ways = [way for way in self._ways if way.quoting.quote]
        sound, pattern = np.zeros(len(odd), bool), "|".join(way._record(strict=True) for way in ways)
        for first in (0, 1):  # Neighbouring candidates share a line, so every other one fits in one array.
            opens, closes = odd[first:-1:2], odd[first + 1 :: 2]
            if len(opens):
                edges = np.stack([lines[opens], lines[closes + 1]], axis=1).ravel()
                sound[first:-1:2] = matches(slices(data, edges), pattern)[::2]
        if sound.any() and any(not way.quote for way in self.fallbacks):
            sound[:-1] &= ~self._are_rows(slices(data, lines), odd[:-1], odd[1:])
        places = np.arange(len(odd))
        taken = np.flatnonzero(sound & ((places - np.maximum.accumulate(np.where(sound, -1, places))) % 2 == 1))
        inside = np.zeros(len(lines) + 1, np.int32)
        inside[odd[taken] + 1] += 1
        inside[odd[taken + 1] + 1] -= 1
        last = None if len(taken) and taken[-1] == len(odd) - 2 else int(lines[odd[-1]])
        unclosed = "|".join(way._unclosed for way in ways)
        is_open = last is not None and matches(slices(data, np.array([last, len(data)])), unclosed)[0]
        return lines[np.cumsum(inside[:-1]) == 0], last if is_open else carried

    def fits(self, records: pa.Array, *, strict: bool = False) -> Mask:
        """Which records are sound. If `strict`, they have no quote or escape that a writer would have protected."""
        sound = matches(records, self._record(strict=strict))
        if self.quoting.bare:
            escape = _hex(self.quoting.escape)
            sound &= ~matches(records, rf"(?:^|[^{escape}])(?:{escape}{escape})*{escape}\n$")
        return sound

    def looks_like_rows(self, data: bytes) -> bool:
        """Whether lines would be rows if their quotes were text."""
        lines = slices(data, line_bounds(data))
        return bool(self._are_rows(lines, np.array([0]), np.array([len(lines) - 1]))[0])

    def joins_rows(self, data: bytes, bounds: Offsets) -> bool:
        """Whether any of these records is several numbered lines that look like rows."""
        if self.numbered is None or self.width == 1 or len(lines := line_bounds(data)) == len(bounds):
            return False
        places = np.searchsorted(lines, bounds)
        return bool(self._are_rows(slices(data, lines), places[:-1], places[1:] - 1).any())

    def quotes_all(self, line: bytes) -> bool:
        """Whether a line is a record with every field in quotes."""
        if not self.quoting.quote or not line.startswith(self.quoting.quote.encode()):
            return False
        quoted = self.quoting.quoted()
        return bool(matches(pa.array([line]), rf"^{quoted}(?:{self._parting}{quoted})*\r?\n?$")[0])

    def has_bare_delimiters(self, records: pa.Array) -> bool:
        """Whether any record is a line of only delimiters."""
        return bool(matches(records, rf"^\s*{self._mark}[\s{self._mark}]*$").any())

    def split(self, sieve: Sieve, places: Sequence[int], null_values: Sequence[str] = ()) -> list[pa.Array]:
        """The fields at `places` of the sound records. An empty field that is not quoted is null."""
        firsts = first_bytes(sieve.records)
        if (marked := firsts == _BOM.encode()[0]).any():  # Each file that was joined into this one may have had one.
            sieve.records = pc.utf8_ltrim(sieve.records, _BOM)
        if (blank := (firsts <= ord(" ")) | (firsts == ord(self.delimiter)) | marked).any():
            pattern = r"^\s*$" if self.null_rows else rf"^[\s{self._mark}]*$"
            blank[blank] = matches(sieve.records.filter(blank), pattern)
            sieve.drop(blank)
        # Arrow takes a quote that is never closed, or is followed by more text, for part of the value.
        data = np.frombuffer(joined(sieve.records), np.uint8)
        if not any((data == ord(special)).any() for special in self.quoting[:2] if special):
            with contextlib.suppress(pa.ArrowInvalid):
                return self._parse(sieve.records, places, null_values)
        ways, chosen = self._ways, np.where(self.fits(sieve.records), 0, -1)
        for at, way in enumerate(ways[1:], 1):
            if (unsound := chosen < 0).any():
                chosen[unsound] = np.where(way.fits(sieve.records.filter(unsound), strict=way.quoting.bare), at, -1)
        if (unsound := chosen < 0).any():
            misquoted = ~matches(sieve.records, self._record(strict=False, any_width=True))
            ragged = fault_where(unsound, f"the record does not have the file's {self.width} fields")
            sieve.set_aside(first_fault([fault_where(unsound & misquoted, _MISQUOTED), ragged]))
        if not (chosen := chosen[~unsound]).any():
            return self._parse(sieve.records, places, null_values)
        parts = [way._parse(sieve.records.filter(chosen == at), places, null_values) for at, way in enumerate(ways)]
        order = np.argsort(np.argsort(chosen, kind="stable"))
        return [pa.concat_arrays(texts).take(order) for texts in zip(*parts, strict=True)]

    def _parse(self, records: pa.Array, places: Sequence[int], null_values: Sequence[str]) -> list[pa.Array]:
        if not len(records):
            return [pa.array([], pa.string()) for _ in places]
        import pyarrow.csv as csv

        names, (quote, escape, _) = [str(place) for place in range(self.width)], self.quoting
        if self.spaced:
            records = pc.replace_substring_regex(records, f"(^|{self._mark}) *({self._field(strict=False)})", r"\1\2")
        data = self._escaped_for_arrow(joined(records).to_pybytes()) if escape else joined(records)
        wanted = list(dict.fromkeys(names[place] for place in places)) or names[:1]
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(use_threads=False, block_size=data.size + 1, column_names=names),
            csv.ParseOptions(
                delimiter=self.delimiter,
                quote_char=quote or False,
                escape_char=escape or False,
                newlines_in_values=True,
                ignore_empty_lines=False,
            ),
            csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(wanted, pa.string()),
                include_columns=wanted,
                null_values=["", f"{escape}N"] if escape else [""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
        if table.num_rows != len(records):
            raise pa.ArrowInvalid("a carriage return ended a row")
        columns = [as_array(table[names[place]]) for place in places]
        if not null_values:
            return columns
        return [pc.if_else(pc.is_in(texts, pa.array(null_values)), None, texts) for texts in columns]

    def _escaped_for_arrow(self, data: bytes) -> pa.Buffer:
        """Arrow drops every escape character and keeps the next byte, so those that are text are doubled."""
        (quote, escape, bare), view = self.quoting, np.frombuffer(data, np.uint8).copy()
        marks = escapes(data, escape)
        following = view[marks + 1]
        real = np.isin(following, list(f"{quote}{escape}{self.delimiter}\r\n".encode()))
        if bare:
            for letter, control in _CONTROLS.items():
                view[marks[following == ord(letter)] + 1] = ord(control)
            real |= np.isin(following, list(map(ord, _CONTROLS)))
        else:
            quotes = view == ord(quote)
            quotes[marks + 1] = False
            real &= np.logical_xor.accumulate(quotes)[marks]
        texts = view == ord(escape)
        texts[marks[real]] = texts[marks[real] + 1] = False
        return pa.py_buffer(np.insert(view, np.flatnonzero(texts), ord(escape)))

    def _are_rows(self, lines: pa.Array, firsts: Offsets, lasts: Offsets) -> Mask:
        """For each run of lines, whether the first has all fields and most of the others look like rows."""
        like = full = replace(self, quoting=self.quoting._replace(quote="")).fits(lines)
        if self.numbered is not None:
            like = full & matches(lines, rf"^{f'[^{self._mark}]*{self._mark}' * self.numbered} *[+-]?\d")
        counts = np.cumsum(like)
        return full[firsts] & (2 * (counts[lasts] - counts[firsts]) > lasts - firsts)

    @property
    def _ways(self) -> list["Dialect"]:
        return [replace(self, quoting=way) for way in (self.quoting, *self.fallbacks)]

    @property
    def _mark(self) -> str:
        return _hex(self.delimiter)

    @property
    def _parting(self) -> str:
        return f"{self._mark} *" if self.spaced else self._mark

    @property
    def _unclosed(self) -> str:
        opened = self.quoting.quoted().removesuffix(_hex(self.quoting.quote))
        return f"^{' *' if self.spaced else ''}(?:{self._field(strict=True)}{self._parting})*{opened}$"

    def _field(self, *, strict: bool) -> str:
        quote, escape, bare = _hex(self.quoting.quote), _hex(self.quoting.escape), self.quoting.bare
        ends = rf"{self._mark}\r\n{escape if bare else ''}"
        pair = f"|{escape}" + (f"[{quote}{ends}N{''.join(_CONTROLS)}]" if strict else "(?s:.)") if bare else ""
        if strict or (escape and not bare):
            unquoted = f"(?:[^{quote}{ends}]{pair})*"
        else:
            unquoted = f"(?:[^{quote}{' ' if self.spaced else ''}{ends}]{pair})(?:[^{ends}]{pair})*|"
        return f"(?:{self.quoting.quoted(strict=strict)}|{unquoted})" if quote else f"(?:{unquoted})"

    def _record(self, *, strict: bool, any_width: bool = False) -> str:
        one = self._field(strict=strict)
        rest = f"(?:{self._parting}{one})*" if any_width else f"{self._parting}{one}" * (self.width - 1)
        return rf"^{' *' if self.spaced else ''}{one}{rest}\r?\n?$"


def _hex(character: str) -> str:
    return character and f"\\x{ord(character):02x}"


def read_field(texts: pa.Array, kind: pa.DataType, locale: Locale) -> Values:
    """Read a column of any type. A nested value is JSON, or is spelled exactly as DuckDB would spell it."""
    if not pa.types.is_nested(kind):
        return read_values(texts, kind, locale)
    typed = f"try_cast(x AS {sql_type(kind)})"
    sql = f"SELECT if({typed}::varchar = x, to_json({typed})::varchar, nullif(x, '')) FROM t"
    texts = query(sql, t=pa.table({"x": texts}))[0].combine_chunks()
    texts, valid = validated(texts)
    invalid = mask(texts.is_valid()) & ~valid
    as_json = replace(locale, decimal=None, json=True)
    values = read_json(pc.if_else(invalid, None, texts), kind, as_json)
    return Values(values.array, first_fault([fault_where(invalid, "the field is not valid JSON"), values.faults]))


def find_quoting(dialect: Dialect, head: bytes, quote: str | None, escape: str | None, quoted_header: bool) -> Dialect:
    """Complete a dialect from the first records. `quote` and `escape` are the options, where given.

    A way of quoting is chosen if it explains lines that the standard one cannot. Until the file has shown one, the
    others stay as fallbacks, for a record that only they can read.
    """
    fields = head.lstrip(b"\r\n").partition(b"\n")[0].split(dialect.delimiter.encode())
    numbered = next((at for at, field in enumerate(fields[: dialect.width]) if _NUMBER.match(field)), None)
    plain = Quoting('"' if quote is None else quote)
    dialect = replace(dialect, quoting=plain, fallbacks=(), numbered=numbered)
    if escape not in ("", plain.quote) and (escape or "\\") not in (dialect.delimiter, plain.quote):
        dialect = _with_escape(dialect, head, escape)
    shows_quotes = quoted_header or (dialect.quoting.escape and not dialect.quoting.bare)
    return dialect if quote is not None or shows_quotes or dialect.width == 1 else _with_quote(dialect, head)


def _with_escape(dialect: Dialect, head: bytes, given: str | None) -> Dialect:
    plain, escape = dialect.quoting, given or "\\"
    inside, bare = Quoting(plain.quote, escape), Quoting(plain.quote, escape, True)
    as_mysql, as_spark = replace(dialect, quoting=bare), replace(dialect, quoting=inside, fallbacks=(bare, plain))
    if given and not plain.quote:
        return as_mysql
    undecided = as_spark if given else replace(dialect, fallbacks=(inside,) if plain.quote else ())
    mark, special = re.escape(escape), re.escape(f"{plain.quote}{dialect.delimiter}")
    if escape.encode() not in head or not matches(pa.array([head]), rf"{mark}[{special}{mark}N\r\n]")[0]:
        return undecided
    if head.endswith(f"{escape}\n".encode()):  # The last lines may be half of a record, so they show nothing.
        head = head[: head.replace(f"{escape}\n".encode(), b"  ").rfind(b"\n") + 1]
    standard, within, anywhere = (
        _sound_lines(replace(dialect, quoting=way), head) for way in (plain, inside if plain.quote else plain, bare)
    )
    # Spark leaves a backslash outside quotes as it is, and MySQL escapes it.
    unquoted = re.sub(inside.quoted().encode(), b"", head) if plain.quote else head
    has_nulls = re.search(rf"(?m)(?:^|[{special}]){mark}N(?:[{special}]|\r?$)".encode(), unquoted) is not None
    doubles = 2 * escape.encode() in unquoted
    is_bare = anywhere.sum() > within.sum() or (anywhere.sum() == within.sum() and (doubles or has_nulls))
    sound = anywhere if is_bare else within
    gained, lost = (sound & ~standard).sum(), (standard & ~sound).sum()
    if given or gained > 2 * lost or (has_nulls and 2 * escape.encode() in head and not lost):
        return as_mysql if is_bare else as_spark
    if gained and lost <= 2 * gained and (is_bare or 2 * escape.encode() in head):
        raise Ambiguous(
            "a backslash is an escape in some of its records and plain text in others",
            'Pass escape="\\\\" if it is an escape, as Spark and MySQL write it, or escape="" if it is text',
        )
    return undecided


def _with_quote(dialect: Dialect, head: bytes) -> Dialect:
    """Whether quotes enclose fields or are text. A comma-separated file follows RFC 4180 unless it has broken it."""
    literal, has_commas = dialect.quoting._replace(quote=""), dialect.delimiter == ","
    wary = replace(dialect, fallbacks=(*dialect.fallbacks, literal))
    undecided = dialect if has_commas else wary
    if b'"' not in head:
        return undecided
    joined = dialect.bounds(head)[0]
    if has_commas and len(joined) == len(line_bounds(head)):
        return dialect
    bounds, unclosed = wary.bounds(head)
    records, merged = slices(head, bounds), len(np.unique(np.searchsorted(joined, np.setdiff1d(bounds, joined))))
    has_quote, sound = matches(records, '"'), dialect.fits(records, strict=True)
    full = replace(dialect, quoting=literal).fits(records)
    if unclosed is not None and not wary.looks_like_rows(head[unclosed:]):  # The rest of its field may be yet to come.
        has_quote &= bounds[:-1] < unclosed
    edge = re.escape(dialect.delimiter)
    needed = int((has_quote & sound & (~full | matches(records, rf'[^"{edge}]""[^{edge}\r\n]'))).sum())
    enclosed, misplaced = int((has_quote & sound).sum()), int((has_quote & full & ~sound).sum())
    stray = misplaced - 2 * merged
    if (needed and 2 * needed >= stray) or (merged > 2 and stray <= 0) or enclosed > max(misplaced, len(records) / 2):
        return dialect
    is_slight = stray <= 0 and dialect.numbered is None and len(bounds) - len(joined) == merged
    if merged and (stray > 0 if has_commas else is_slight):
        raise Ambiguous(
            "a quote either opens a field of several lines, or is text in one of several rows",
            """Pass quote='"' if quotes enclose fields, or quote="" if they are text""",
        )
    if not has_commas and misplaced and 2 * misplaced >= enclosed:
        return replace(dialect, quoting=literal, fallbacks=(dialect.quoting,))
    return undecided


def _sound_lines(dialect: Dialect, head: bytes) -> Mask:
    """Which lines are in a record that is written exactly by the rules of a dialect."""
    bounds = dialect.bounds(head)[0]
    sound = dialect.fits(slices(head, bounds), strict=True)
    return sound[np.searchsorted(bounds, line_bounds(head)[:-1], "right") - 1]
