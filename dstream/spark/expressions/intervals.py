"""Spark's intervals as text: `1 day 2 hours`, or `1 02:03 day to minute`."""

import datetime
import re
from decimal import Decimal

from dstream.core import codes
from dstream.spark.errors import analysis
from dstream.spark.expressions import tree
from dstream.spark.expressions.literals import UNIT_US
from dstream.spark.sql import types as T

_MONTHS = {"year": 12, "month": 1}
_MICROSECONDS = {**UNIT_US, "week": 7 * UNIT_US["day"], "millisecond": 1000, "microsecond": 1}
_FIELDS = {"week": "day", "millisecond": "second", "microsecond": "second"}
_PART = r"\s*([+-]?)\s*(\d+\.?\d*|\.\d+)\s+([a-z]+?)s?\b\s*"


def is_unit(word: str) -> bool:
    """Whether an interval can count in it."""
    return word.lower().removesuffix("s") in {*_MONTHS, *_MICROSECONDS}


def parse_interval(text: str) -> tree.Literal:
    """The literal that follows the word INTERVAL."""
    parts = _parts(text.lower().strip().removeprefix("interval "))
    units = {_FIELDS.get(unit, unit) for _, unit in parts}
    if not parts or not all(is_unit(unit) and (n % 1 == 0 or unit == "second") for n, unit in parts):
        raise analysis(codes.PARSE_ERROR, f"{text!r} is not an interval.", "Write one such as INTERVAL 5 MINUTES.")
    months = int(sum(count * _MONTHS.get(unit, 0) for count, unit in parts))
    micros = int(sum(count * _MICROSECONDS.get(unit, 0) for count, unit in parts))
    for family, value in [(T.YearMonthIntervalType, months), (T.DayTimeIntervalType, datetime.timedelta(0, 0, micros))]:
        if units <= set(family.units):
            fields = [family.units.index(unit) for unit in units]
            return tree.Literal(value, family(min(fields), max(fields)))
    raise analysis(codes.PARSE_ERROR, f"The interval {text!r} mixes months with days or less.", "Add two intervals.")


def _parts(text: str) -> list[tuple[Decimal, str]]:
    if span := re.fullmatch(r"([+-]*)([\d .:-]+) ([a-z]+) to ([a-z]+)", text):
        units = [*_MONTHS] if span[3] in _MONTHS else [*UNIT_US]
        counts = re.findall(r"\d+(?:\.\d+)?", span[2])
        covered = units[units.index(span[3]) : units.index(span[4]) + 1] if {span[3], span[4]} <= {*units} else []
        sign = (-1) ** span[1].count("-")
        return (
            [(sign * Decimal(n), u) for n, u in zip(counts, covered, strict=True)]
            if len(counts) == len(covered)
            else []
        )
    found = re.findall(_PART, text) if re.fullmatch(f"(?:{_PART})+", text) else []
    return [(Decimal(sign + count), unit) for sign, count, unit in found]
