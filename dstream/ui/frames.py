"""Rows, times and tracebacks as text to show. Control characters in rows are shown, never sent."""

import re
import unicodedata
from typing import TYPE_CHECKING

import pyarrow as pa

from dstream.core.progress import format_seconds
from dstream.expr.database import query
from dstream.formats.locale import is_number

if TYPE_CHECKING:
    import pandas as pd

_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_GAP = "  "
_NARROWEST = 12
_MOST_FAILURE_CHARACTERS = 20_000


def format_frame(frame: "pd.DataFrame") -> str:
    """A table with no index. pandas itself escapes line ends and tabs."""
    return escaped(frame.to_string(index=False, max_colwidth=160))


def format_table(rows: pa.Table, width: int | None = None) -> str:
    """A table with numbers to the right. To fit a `width`, long text loses its middle; no number or time is cut.

    >>> print(format_table(pa.table({"item": ["tea with milk, no sugar", None], "n": [5, 12]}), width=18))
    item             n
    tea wit… sugar   5
    null            12
    """
    columns = [[printable(name), *_cells(rows[at])] for at, name in enumerate(rows.column_names)]
    widths = [max(map(text_width, cells)) for cells in columns]
    kinds = rows.schema.types
    numeric = list(map(is_number, kinds))
    texts = [at for at, kind in enumerate(kinds) if not numeric[at] and not pa.types.is_temporal(kind)]
    if width is not None:
        for at in texts:
            widths[at] = min(widths[at], width)
        for _ in range(sum(widths) + len(_GAP) * (len(widths) - 1) - width):
            if not texts or widths[widest := max(texts, key=widths.__getitem__)] <= _NARROWEST:
                break
            widths[widest] -= 1
    lines = (_GAP.join(map(_padded, cells, widths, numeric)).rstrip() for cells in zip(*columns, strict=True))
    return "\n".join(lines)


def printable(text: str) -> str:
    """Text as one line."""
    return escaped(text).replace("\n", "\\n")


def shortened(text: str, width: int | None) -> str:
    """Text that has lost its middle, if it was wider than `width`."""
    if width is None or text_width(text) <= width:
        return text
    keep = min(width, len(text)) - 1
    while text_width(short := f"{text[: (keep + 1) // 2]}…{text[len(text) - keep // 2 :]}") > width:
        keep -= 1
    return short


def escaped(text: str) -> str:
    """Text in which each control character but a line feed is spelt out, as Python would."""
    return _CONTROLS.sub(lambda control: repr(control[0])[1:-1], text)


def _cells(column: pa.ChunkedArray) -> list[str]:
    if pa.types.is_temporal(column.type):  # Python has neither their range nor their precision.
        column = query("SELECT c::varchar FROM t", t=pa.table({"c": column}))[0]
    return ["null" if value is None else printable(str(value)) for value in column.to_pylist()]


def text_width(text: str) -> int:
    """The columns that text takes in a monospaced font."""
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def _padded(text: str, width: int, to_the_right: bool) -> str:
    text = shortened(text, width)
    padding = " " * (width - text_width(text))
    return padding + text if to_the_right else text + padding


def format_ms(ms: float) -> str:
    """A measured time, roughly.

    >>> [format_ms(ms) for ms in (0, 0.26, 87, 1520, 200_000, 9_000_000)]
    ['0 ms', '0.3 ms', '87 ms', '1.5 s', '3 min', '2.5 h']
    """
    if ms >= 1000:
        return format_seconds(ms / 1000)
    return f"{ms:.0f} ms" if ms >= 10 else f"{round(ms, 1):g} ms"


def middle_cut(text: str) -> str:
    """A traceback, without its middle if it is very long."""
    half = _MOST_FAILURE_CHARACTERS // 2
    return text if len(text) <= 2 * half else f"{text[:half]}\n…\n{text[-half:]}"
