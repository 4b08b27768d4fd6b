"""Where the records of a JSON file begin and end, whether they are lines, indented, run together or in arrays.

An object is a record if its braces match on one line, or match over several lines and it is valid. What lies between
records is cut into lines, which are either punctuation or malformed. No string spans lines, so a broken line costs only
itself. Nothing depends on what came before a boundary, so reading may begin at any of them.
"""

import json
import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from dstream.formats import records
from dstream.formats.json_records import MAX_DEPTH, STRING, is_valid
from dstream.formats.records import Mask, Offsets, line_bounds, matches, slices

_WINDOW_BYTES = 1 << 20
_MOST_ROUNDS = 16
"""How many invalid objects may enclose a valid one of several lines, which is then still found."""

_MARKS = r"(?:[\s,\[\]\x1e]|\xef\xbb\xbf)*"
_SCALAR = rf'(?:{STRING}|[^{{}}":\s,\[\]]+)'
_BEFORE = rf"^{_MARKS}(?:{_SCALAR}[\s\]]*,{_MARKS})*$"
_AFTER = rf"^{_MARKS}(?:,{_MARKS}{_SCALAR}[\s\]]*)*{_MARKS}(?:\{{|$)"
_DOCUMENT = re.compile(rb'\{[ \t\r]*\n(?:\s*\n)?([ \t]+(?=[^\s{])|(?="[^\n]*:))')

PUNCTUATION = f"^{_MARKS}$"
"""Matches bytes that only stand between records."""


def record_bounds(data: bytes, *, final: bool = True) -> Offsets:
    """Where each record begins, and the last one ends. Unless `final`, only those that no further bytes could change.

    >>> record_bounds(b'[{"a":"}"},{"a":{}}]').tolist()
    [0, 1, 10, 11, 19, 20]
    >>> record_bounds(b'{"a":1}{\\n "a": {\\n }\\n', final=False).tolist()
    [0, 7]
    """
    return np.concatenate([[0], *(bounds[1:] for bounds in _windows(data, 0, final))])


def record_blocks(data: bytes, start: int) -> Iterator[Offsets]:
    """The bounds of the records from a boundary on, as `blocks` that are not all held at once."""
    return (block for bounds in _windows(data, start, True) for block in records.blocks(bounds))


def are_records(data: bytes, lines: Offsets) -> bool:
    """Whether these lines are the records, if that is quick to tell.

    No record goes on past two lines that are valid objects, so only the lines near the others are looked into.
    """
    texts = slices(data, lines)
    odd = (records.first_bytes(texts) != ord("{")) | records.not_utf8(texts)
    if 8 * odd.sum() > len(odd):
        return False
    odd[~odd] = ~is_valid((texts.filter(~odd) if odd.any() else texts).view(pa.string()))
    if 8 * odd.sum() > len(odd) or (odd[-2:].any() and lines[-1] < len(data)):
        return False
    near = records.joined(texts.filter(odd | np.roll(odd, 1) | np.roll(odd, 2))).to_pybytes()
    return np.array_equal(record_bounds(near), line_bounds(near))


def is_document(data: bytes) -> bool:
    """Whether bytes may be the start of an indented object."""
    return re.match(rb'[\s,\[]*\{[ \t\r]*\n\s*(?:"|\Z)', data) is not None


def object_end(chunks: Iterable[bytes]) -> int | None:
    """Where the braces of an object match that is too large to hold."""
    at, depth, carried = 0, 0, b""
    for chunk in chunks:
        data = carried + chunk
        pending = b"\\" * ((len(data) - len(data.rstrip(b"\\"))) % 2)
        probed = data + b" {"  # That brace is seen unless the chunk ends within a string.
        places, opens = _braces(probed, line_bounds(probed))
        is_outside = len(places) > 0 and places[-1] == len(probed) - 1
        levels = depth + np.cumsum(np.where(opens, 1, -1)[: len(places) - is_outside])
        if len(closed := np.flatnonzero(levels <= 0)):
            return at + int(places[closed[0]]) + 1 - len(carried)
        at, depth = at + len(chunk), levels[-1] if len(levels) else depth
        carried = b"" if is_outside else b'"' + pending
    return None


def _windows(data: bytes, at: int, final: bool) -> Iterator[Offsets]:
    size = _WINDOW_BYTES
    while at + size < len(data):
        yield (bounds := _bounds(data[at : at + size], False) + at)
        at, size = int(bounds[-1]), _WINDOW_BYTES if len(bounds) > 1 else 4 * size
    if at < len(data):
        yield _bounds(data[at:], final) + at


def _bounds(data: bytes, final: bool) -> Offsets:
    lines = line_bounds(data)
    starts, ends, unmatched = _objects(data, lines)
    unsure = len(data) if final else _first_unfinished(data, unmatched)
    starts, ends, invalid = _outermost_valid(data, lines, starts, ends)
    if broken := list(_broken_documents(data, np.sort(np.append(unmatched, invalid)), starts, ends)):
        lows, highs = np.array(broken).T
        unsure = min(unsure, lows[-1]) if highs[-1] == len(data) and not final else unsure
        apart = ~_within(starts, lows, highs)
        starts, ends = np.sort(np.append(starts[apart], lows)), np.sort(np.append(ends[apart], highs))
    lines = lines[~_within(lines, starts, ends)]
    alone = _stand_alone(data, lines, starts, ends)
    if not final and not data.endswith(b"\n"):  # What follows the last object on its line may yet spoil it.
        alone &= ends <= (sure := max(data.rfind(b"\n") + 1, data.rfind(b"{")))
        unsure = min(unsure, sure)
    starts, ends = starts[alone], ends[alone]
    cuts = np.zeros(len(data) + 1, bool)
    cuts[lines] = cuts[starts] = True
    following = np.frombuffer(data, np.uint8).take(ends, mode="clip")
    cuts[ends[(following != ord("\n")) & (following != ord("\r"))]] = True
    return np.flatnonzero(cuts[: unsure + 1])


def _braces(data: bytes, lines: Offsets) -> tuple[Offsets, Mask]:
    """Where the braces are that are in no string, and which of them open."""
    view = np.frombuffer(data, np.uint8)
    places = np.flatnonzero((view == ord("{")) | (view == ord("}")))
    if len(places) and b'"' in data:
        quotes = view == ord('"')
        quotes[records.escapes(data, "\\") + 1] = False
        odd = np.concatenate([[False], np.logical_xor.accumulate(quotes)])
        places = places[odd[places] == odd[lines[np.searchsorted(lines, places, "right") - 1]]]
    return places.astype(np.int32), view[places] == ord("{")


def _objects(data: bytes, lines: Offsets) -> tuple[Offsets, Offsets, Offsets]:
    """In order, the starts and ends of all objects at any depth, and the starts of those that have no end."""
    places, opens = _braces(data, lines)
    levels = np.cumsum(opens.view(np.int8) * 2 - 1, dtype=np.int32) - opens
    order = np.argsort(levels, kind="stable").astype(np.int32)
    pairs = opens[order[:-1]] & ~opens[order[1:]] & (np.diff(levels[order]) == 0)
    ends = np.zeros_like(places)
    ends[order[:-1][pairs]] = places[order[1:][pairs]] + 1
    return places[ends > 0], ends[ends > 0], places[opens & (ends == 0)]


def _outermost_valid(data: bytes, lines: Offsets, starts: Offsets, ends: Offsets) -> tuple[Offsets, Offsets, Offsets]:
    """The starts and ends of the outermost objects that are on one line or valid, and the starts of invalid ones."""
    tall, invalid = lines[np.searchsorted(lines, starts, "right")] < ends, np.zeros(len(starts), bool)
    unchecked, text = tall.copy(), b""
    for rounds in range(_MOST_ROUNDS + 1):
        invalid |= unchecked & (rounds == _MOST_ROUNDS)
        reach = np.maximum.accumulate(np.where(invalid, 0, ends))
        outer = np.flatnonzero((reach == ends) & ~invalid)
        if not len(doubtful := outer[unchecked[outer]]):
            break
        # A bad byte or half a surrogate pair changes no record's extent.
        text = text or np.minimum(np.frombuffer(data, np.uint8), 126).tobytes().replace(b"\\u", b"_u")
        invalid[doubtful] = ~is_valid(_slices(text, starts[doubtful], ends[doubtful]).view(pa.string()))
        unchecked[doubtful] = False
    return starts[outer], ends[outer], starts[invalid]


def _broken_documents(data: bytes, lost: Offsets, starts: Offsets, ends: Offsets) -> Iterator[tuple[int, int]]:
    """An indented object that is invalid is one record as far as it is indented, or its parts would become rows."""
    if not len(lost):
        return
    indents = {found.start(): len(found[1]) for found in _DOCUMENT.finditer(data, lost[0])}
    lost, reached = lost[np.isin(lost, list(indents))], 0
    for start in lost[~_within(lost, starts, ends)].tolist():
        if start >= reached:
            pattern = rb"\n[ \t]{0,%d}(?:\}|(?=\{))" % (indents[start] - 1) if indents[start] else rb"\n(?=\{)"
            end = re.compile(pattern).search(data, start)
            yield start, (reached := end.end() if end else len(data))


def _stand_alone(data: bytes, lines: Offsets, starts: Offsets, ends: Offsets) -> Mask:
    """Which objects are not part of a broken line. They share theirs only with what an array may hold."""
    line = np.searchsorted(lines, starts, "right") - 1
    before = _slice_matches(data, np.maximum(lines[line], np.append(0, ends)[:-1]), starts, _BEFORE)
    after = _slice_matches(data, ends, np.minimum(lines[line + 1], np.append(starts, len(data))[1:]), _AFTER)
    return np.maximum.accumulate(np.where(before & after, -1, line)) < line


def _first_unfinished(data: bytes, unmatched: Offsets) -> int:
    """The start of the first object that further lines could make valid."""
    whole, starts = data.rfind(b"\n") + 1, unmatched[-MAX_DEPTH:].tolist()
    if not starts or starts[0] >= whole:
        return starts[0] if starts else len(data)
    text = re.sub(rb",(?=\s*[\]}])", b" ", data[starts[0] : whole]).decode("latin-1").rstrip(" \t\r\n")
    decoder = json.JSONDecoder(object_pairs_hook=len, parse_int=len)
    for start in starts:
        try:
            decoder.raw_decode(text, start - starts[0])
        except json.JSONDecodeError as error:
            if error.pos >= len(text):
                return start
        except RecursionError:
            continue
    return len(data)


def _within(places: Offsets, starts: Offsets, ends: Offsets) -> Mask:
    """Which places are strictly inside one of the ranges, which are in order and do not overlap."""
    return np.append(0, ends)[np.searchsorted(starts, places)] > places


def _slices(data: bytes, starts: Offsets, ends: Offsets) -> pa.Array:
    return slices(data, np.stack([starts, ends], axis=1).ravel()).take(np.arange(0, 2 * len(starts), 2))


def _slice_matches(data: bytes, starts: Offsets, ends: Offsets, pattern: str) -> Mask:
    """Which ranges are empty or match."""
    found = starts == ends
    if not found.all():
        found[~found] = matches(_slices(data, starts[~found], ends[~found]), pattern)
    return found
