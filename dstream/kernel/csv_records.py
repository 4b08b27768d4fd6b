"""CSV bytes as records, and records as columns of text.

A record is one line, unless a quoted field carries it on: it then runs from a line with an odd number of quotes to
the next such line, provided that this makes a sound record with the right number of fields. So a stray quote costs
one line, and records are the same from whichever of their boundaries the reading begins.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.kernel.database import query
from dstream.kernel.json_records import is_valid, read_json
from dstream.kernel.records import (
    Offsets,
    Sieve,
    Values,
    as_array,
    fault_where,
    first_fault,
    joined,
    line_bounds,
    mask,
    matches,
    slices,
)
from dstream.kernel.schemas import sql_type
from dstream.kernel.spelling import Spelling
from dstream.kernel.text_values import read_values

_QUOTED = r'"(?:[^"]|"")*"'


@dataclass(frozen=True)
class Dialect:
    """Records of `width` fields, parted by one ASCII character and, if they are `spaced`, by spaces after it.

    A line of only delimiters is how a spreadsheet saves a blank row, so it is a record only with `null_rows`.
    """

    delimiter: str
    width: int
    spaced: bool = False
    null_rows: bool = False

    def bounds(self, data: bytes) -> tuple[Offsets, int | None]:
        """Where each record begins and the last one ends; and where one begins that more bytes might carry on."""
        lines = line_bounds(data)
        if b'"' not in data:
            return lines, None
        quotes = np.flatnonzero(np.frombuffer(data, np.uint8) == ord('"'))
        odd = np.flatnonzero(np.diff(np.searchsorted(quotes, lines)) & 1)
        if not len(odd):
            return lines, None
        sound, pattern = np.zeros(len(odd), bool), self._record(stray_quotes=False)
        for first in (0, 1):  # Neighbouring candidates share a line, so every other one fits in one array.
            opens, closes = odd[first:-1:2], odd[first + 1 :: 2]
            if len(opens):
                edges = np.stack([lines[opens], lines[closes + 1]], axis=1).ravel()
                sound[first:-1:2] = matches(slices(data, edges), pattern)[::2]
        places = np.arange(len(odd))
        taken = np.flatnonzero(sound & ((places - np.maximum.accumulate(np.where(sound, -1, places))) % 2 == 1))
        inside = np.zeros(len(lines) + 1, np.int32)
        inside[odd[taken] + 1] += 1
        inside[odd[taken + 1] + 1] -= 1
        last = None if len(taken) and taken[-1] == len(odd) - 2 else int(lines[odd[-1]])
        unclosed = f'^(?:{self._field(stray_quotes=False)}{self._parting})*"(?:[^"]|"")*$'
        is_open = last is not None and matches(slices(data, np.array([last, len(data)])), unclosed)[0]
        return lines[np.cumsum(inside[:-1]) == 0], last if is_open else None

    def quotes_all(self, line: bytes) -> bool:
        """Whether a line is a record with every field in quotes."""
        return bool(matches(pa.array([line]), rf"^{_QUOTED}(?:{self._parting}{_QUOTED})*\r?\n?$")[0])

    def has_bare_delimiters(self, records: pa.Array) -> bool:
        """Whether any record is a line of only delimiters."""
        return bool(matches(records, rf"^\s*{self._mark}[\s{self._mark}]*$").any())

    def split(self, sieve: Sieve, places: Sequence[int], null_values: Sequence[str] = ()) -> list[pa.Array]:
        """The fields at `places` of the sound records. An empty field that is not quoted is null."""
        if len(sieve):
            lengths, data = pc.binary_length(sieve.records).to_numpy(), np.frombuffer(joined(sieve.records), np.uint8)
            firsts = data[np.cumsum(lengths) - lengths]
            blank = (firsts <= ord(" ")) | (firsts == ord(self.delimiter))
            blank[blank] = matches(sieve.records.filter(blank), self._blank) if blank.any() else False
            sieve.drop(blank)
        # Arrow takes a quote that is never closed, or is followed by more text, for part of the value.
        if len(sieve) and not (data == ord('"')).any():
            with contextlib.suppress(pa.ArrowInvalid):
                return self._parse(sieve, places, null_values)
        unsound = ~matches(sieve.records, self._record(stray_quotes=True))
        if unsound.any():
            quoting = ~matches(sieve.records, self._record(stray_quotes=True, any_width=True))
            misquoted = fault_where(quoting, "a quote is not closed, or a quote or a carriage return is out of place")
            ragged = fault_where(unsound, f"the record does not have the file's {self.width} fields")
            sieve.set_aside(first_fault([misquoted, ragged]))
        return self._parse(sieve, places, null_values)

    def _parse(self, sieve: Sieve, places: Sequence[int], null_values: Sequence[str]) -> list[pa.Array]:
        if not len(sieve):
            return [pa.array([], pa.string()) for _ in places]
        import pyarrow.csv as csv

        records, names = sieve.records, [str(place) for place in range(self.width)]
        if self.spaced:
            fields = f"(^|{self._mark}) *({_QUOTED}|[^{self._mark}]*)"
            records = pc.replace_substring_regex(records, fields, r"\1\2")
        data = joined(records)
        wanted = list(dict.fromkeys(names[place] for place in places)) or names[:1]
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(use_threads=False, block_size=data.size + 1, column_names=names),
            csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=True, ignore_empty_lines=False),
            csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(wanted, pa.string()),
                include_columns=wanted,
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
        if table.num_rows != len(sieve):
            raise pa.ArrowInvalid("a carriage return ended a row")
        columns = [as_array(table[names[place]]) for place in places]
        if not null_values:
            return columns
        return [pc.if_else(pc.is_in(texts, pa.array(null_values)), None, texts) for texts in columns]

    @property
    def _mark(self) -> str:
        return f"\\x{ord(self.delimiter):02x}"

    @property
    def _parting(self) -> str:
        return f"{self._mark} *" if self.spaced else self._mark

    @property
    def _blank(self) -> str:
        return r"^\s*$" if self.null_rows else rf"^[\s{self._mark}]*$"

    def _field(self, *, stray_quotes: bool) -> str:
        ends = rf"{self._mark}\r\n"
        if stray_quotes:
            return f'(?:{_QUOTED}|[^"{" " if self.spaced else ""}{ends}][^{ends}]*|)'
        return f'(?:{_QUOTED}|[^"{ends}]*)'

    def _record(self, *, stray_quotes: bool, any_width: bool = False) -> str:
        field = self._field(stray_quotes=stray_quotes)
        rest = f"(?:{self._parting}{field})*" if any_width else f"{self._parting}{field}" * (self.width - 1)
        return rf"^{' *' if self.spaced else ''}{field}{rest}\r?\n?$"


def read_field(texts: pa.Array, kind: pa.DataType, spelling: Spelling) -> Values:
    """Read a column of any type. A nested value is JSON, or is spelled exactly as DuckDB would spell it."""
    if not pa.types.is_nested(kind):
        return read_values(texts, kind, spelling)
    typed = f"try_cast(x AS {sql_type(kind)})"
    sql = f"SELECT if({typed}::varchar = x, to_json({typed})::varchar, nullif(x, '')) FROM t"
    texts = query(sql, t=pa.table({"x": texts}))[0].combine_chunks()
    invalid = mask(texts.is_valid()) & ~is_valid(texts)
    as_json = replace(spelling, decimal=None, json=True)
    values = read_json(pc.if_else(invalid, None, texts), kind, as_json)
    return Values(values.array, first_fault([fault_where(invalid, "the field is not valid JSON"), values.faults]))
