"""How a file spells numbers and dates, where the value alone does not say: 1,234 and 01/02/2024.

An option decides it, or else the values at the start of the same file do. Nothing is guessed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import pyarrow as pa

from dstream.formats.records import Mask, matches

EPOCH_UNITS = {f"epoch_{unit}": unit for unit in ("s", "ms", "us", "ns")}
GROUP_MARKS = " '\u2019\u00a0\u202f"

_LOW, _HIGH = "(?:0?[1-9]|1[0-2])", "(?:1[3-9]|2[0-9]|3[01])"
_DAY_FIRST, _MONTH_FIRST = rf"^\s*{_HIGH}[-/]{_LOW}[-/]\d{{4}}", rf"^\s*{_LOW}[-/]{_HIGH}[-/]\d{{4}}"
EITHER_ORDER = rf"^\s*{_LOW}[-/]{_LOW}[-/]\d{{4}}"
EITHER_MARK = r"^\s*[+-]?[1-9]\d{0,2}[.,]\d{3}\s*$"

Sample = Callable[[Callable[[pa.DataType], bool]], pa.Array]


class Ambiguous(Exception):
    """A column can be read in two ways. Its arguments are the cause and the remedy."""


def number_pattern(mark: str) -> str:
    """Numbers with this decimal mark, with or without groups of thousands."""
    groups = f"[{',' if mark == '.' else '.'}{GROUP_MARKS}]"
    plain = rf"(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d{{1,4}})?"
    return rf"^\s*[+-]?(?:{plain}|[1-9]\d{{0,2}}(?:{groups}\d{{3}})+(?:[{mark}]\d*)?)\s*$"


class Marks(NamedTuple):
    """The decimal mark, if it is known; and whether 1.234 has a decimal point though it is not."""

    known: str | None
    point_is_decimal: bool


@dataclass(frozen=True)
class Locale:
    """`sample(test)` gives the texts, at the file's start, of the columns whose type passes the test.

    `favours_point` is false where a decimal comma is as likely, as in files with semicolons. In `json`, a number has
    one spelling, and so has a boolean. If the types are `inferred`, nobody has chosen to lose a number's digits.
    """

    sample: Sample
    decimal: str | None = None
    timestamp_format: str | None = None
    favours_point: bool = True
    json: bool = False
    timezone: str | None = None
    inferred: bool = False

    @property
    def epoch_unit(self) -> str | None:
        """The unit in which times are counted since 1970, if they are."""
        return EPOCH_UNITS.get(self.timestamp_format or "")

    @cached_property
    def marks(self) -> Marks:
        """What the file shows of its decimal mark."""
        if self.decimal or self.json:
            return Marks(self.decimal or ".", self.decimal != ",")
        texts = self.sample(is_number)
        point, comma = (matches(texts, number_pattern(mark)) for mark in ".,")
        points, commas = int((point & ~comma).sum()), int((comma & ~point).sum())
        # One stray value must not decide for many that it would change a thousandfold.
        enough = 10 * max(points, commas) >= matches(texts, EITHER_MARK).sum()
        known = {True: ".", False: ",", None: None}[_majority(points, commas) if enough else None]
        return Marks(known, known == "." or (self.favours_point and not commas))

    @cached_property
    def day_first(self) -> bool | None:
        """Whether the day comes before the month, if that is known."""
        given = (self.timestamp_format or "").replace("%-", "%")
        if "%d" in given and "%m" in given and not given.startswith("%Y"):
            return given.index("%d") < given.index("%m")
        texts = self.sample(is_dated)
        return _majority(int(matches(texts, _DAY_FIRST).sum()), int(matches(texts, _MONTH_FIRST).sum()))

    def refuse_habit(self, texts: pa.Array, unclear: Mask, pattern: str, cause: str, remedy: str) -> None:
        """Raise if `unclear` values are this file's way of spelling. A stray one is merely a malformed record."""
        if 2 * unclear.sum() > len(texts) - texts.null_count:
            test = is_dated if pattern == EITHER_ORDER else is_number
            if matches(self.sample(test), pattern).any():
                raise Ambiguous(f'"{texts[int(unclear.argmax())]}" {cause}', remedy)


PLAIN = Locale(lambda test: pa.array([], pa.string()), json=True)
"""For values that programs wrote."""


def is_number(kind: pa.DataType) -> bool:
    """Whether a type is an integer, a float or a decimal."""
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def is_dated(kind: pa.DataType) -> bool:
    """Whether a type is a date or a timestamp."""
    return pa.types.is_date(kind) or pa.types.is_timestamp(kind)


def _majority(ayes: int, noes: int) -> bool | None:
    return True if ayes > 2 * noes else False if noes > 2 * ayes else None
