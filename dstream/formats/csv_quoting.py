"""How a CSV file protects its special characters, and how its first records show that.

A way of quoting is chosen if it explains lines that the standard one cannot. Until the file has shown one, the others
stay as fallbacks, for a record that only they can read.
"""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa

from dstream.formats.csv_records import Dialect, Quoting
from dstream.formats.locale import Ambiguous
from dstream.formats.records import Mask, line_bounds, matches, slices

_NUMBER = re.compile(rb" *[+-]?\d")


def find_quoting(dialect: Dialect, head: bytes, quote: str | None, escape: str | None, quoted_header: bool) -> Dialect:
    """Complete a dialect from the first records. `quote` and `escape` are the options, where given."""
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
