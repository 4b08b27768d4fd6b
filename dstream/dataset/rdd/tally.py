"""Sums by key over lines of text, with pure functions called once for each distinct word or field, not for each row.

Arrow cuts the lines and counts the pieces, without the interpreter's lock. All else is done by Python itself, so only
`str.split` and indexing have a second implementation. Whole numbers add up alike in any order, and keys keep the order
of their first appearance, so the totals are those of the plain loop. Pure steps can be run again unnoticed: at any
surprise, such as an error or a float, the plain loop takes over from the first line that has not been counted.
"""

import contextlib
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.core.task import Task
from dstream.dataset.counts import Counts
from dstream.dataset.rdd import bytecode
from dstream.dataset.rdd.bytecode import Item, Method, Pair
from dstream.dataset.rdd.fusion import Chain, Kind, Step
from dstream.dataset.text import Text

_ROUND_BYTES = 24 << 20
"""How much is counted at once, of lines and their pieces together."""

_PROBE_LINES = 2048
_MOST_DISTINCT = 0.75
"""If more of the first lines' pieces than this are distinct, counting them first would only add work."""

_FLATTEN = object()
_first, _second = operator.itemgetter(0), operator.itemgetter(1)


class _Plan(NamedTuple):
    """Python applies `before` to each line, and `after` to each distinct piece. Each has operations and steps."""

    before: Sequence[Any]
    split: Method | None
    field: int | None
    after: Sequence[Any]


class _Unfit(Exception):
    """These lines are for the plain loop."""


class _Totals:
    """The sums so far, of pieces that Python must first make into pairs."""

    def __init__(self, after: Sequence[Any]) -> None:
        self._after, self._totals = after, dict[Any, int]()

    def add(self, pieces: Counts) -> None:
        """All of the pieces, or none."""
        with _attempt():
            pairs, counts = _apply(self._after, pieces.texts.to_pylist(), pieces.numbers.tolist())
        if not {tuple}.issuperset(map(type, pairs)) or not {2}.issuperset(map(len, pairs)):
            raise _Unfit
        keys, values = list(map(_first, pairs)), list(map(_second, pairs))
        if not {int}.issuperset(map(type, values)) or not _equal_their_copies(keys):
            raise _Unfit
        totals = self._totals
        for key, value in zip(keys, map(operator.mul, values, counts), strict=True):
            totals[key] = totals.get(key, 0) + value

    def pairs(self) -> Iterable[tuple[Any, int]]:
        return self._totals.items()


class _Occurrences:
    """The sums so far, where each piece is paired with 1. They never leave Arrow."""

    def __init__(self) -> None:
        self._parts: list[Counts] = []

    def add(self, pieces: Counts) -> None:
        self._parts.append(pieces)
        if sum(map(len, self._parts)) > 2 * len(self._parts[0]):  # So summing costs no more than its input, in all.
            self._parts = [Counts.concat(self._parts).summed()]

    def pairs(self) -> Iterable[tuple[Any, int]]:
        return Counts.concat(self._parts).summed() if len(self._parts) > 1 else next(iter(self._parts), ())


def tally(chain: Chain) -> tuple[Iterable[tuple[Any, int]], Chain | None]:
    """The sums by key of as many of the chain's first pairs as can be counted, and the other pairs, if any."""
    if type(chain.source) is not Text or (plan := _plan(chain.steps)) is None:
        return (), chain
    task, blocks = chain.task, chain.source.blocks
    match plan.after:
        case [Pair(1 as one)] if type(one) is int:
            sums: _Totals | _Occurrences = _Occurrences()
        case _:
            sums = _Totals(plan.after)
    pending: list[tuple[str | None, pa.Array]] = []
    pieces, size = [], 0
    try:
        for at, block in enumerate(blocks):
            pending.append((task.origin, block))
            with _attempt():
                pieces.append(_pieces(plan, block))
            if at == 0 and _is_diverse(pieces[0][: len(pieces[0]) * _PROBE_LINES // len(block)]):
                raise _Unfit
            if (size := size + block.nbytes + pieces[-1].nbytes) >= _ROUND_BYTES:
                sums.add(_counted(pieces))
                pending, pieces, size = [], [], 0
        if pieces:
            sums.add(_counted(pieces))
    except _Unfit:
        return sums.pairs(), Chain(task, Text(itertools.chain(_again(task, pending), blocks)), chain.steps)
    return sums.pairs(), None


def _plan(steps: Sequence[Step]) -> _Plan | None:
    parts: list[Any] = []
    for step in steps:
        if step.kind is Kind.PAIR:
            parts.append(Pair(step.fn))
        elif step.kind not in (Kind.MAP, Kind.FLAT_MAP, Kind.FILTER) or not bytecode.is_pure(step.fn):
            return None
        elif step.kind is Kind.FILTER:
            parts.append(step)
        else:
            parts += bytecode.operations(step.fn) or [step]
            parts += [_FLATTEN] * (step.kind is Kind.FLAT_MAP)
    plan = _Plan((), None, None, parts)
    for at, (part, following) in enumerate(itertools.pairwise(parts)):
        split = bytecode.method_of(part.fn) if type(part) is Step and part.kind is not Kind.FILTER else part
        is_field = type(following) is Item and type(following.at) is int
        if _is_split(split) and (is_field or following is _FLATTEN):
            plan = _Plan(parts[:at], split, following.at if is_field else None, parts[at + 2 :])
            break
    return None if any(part is _FLATTEN for part in (*plan.before, *plan.after)) else plan


def _is_split(part: Any) -> bool:
    if type(part) is not Method or part.name != "split":
        return False
    return not part.arguments or (list(map(type, part.arguments)) == [str] and part.arguments != ("",))


def _pieces(plan: _Plan, lines: pa.Array) -> pa.Array:
    if plan.before:
        changed, _ = _apply(plan.before, lines.to_pylist(), ())
        if not {str}.issuperset(map(type, changed)):
            raise _Unfit
        lines = pa.array(changed, pa.large_string())
    if plan.split is None:
        return lines
    if plan.split.arguments:
        lists = pc.split_pattern(lines, plan.split.arguments[0].encode())
    else:  # Unlike Python, Arrow finds an empty word at a blank end of a line, and in an empty line.
        trimmed = pc.utf8_trim_whitespace(lines)
        filled = trimmed.filter(pc.not_equal(trimmed, ""))
        if plan.field is not None and len(filled) < len(lines):
            raise _Unfit
        lists = pc.utf8_split_whitespace(filled)
    if plan.field is None:
        return lists.flatten()
    edges = lists.offsets.to_numpy()
    if (np.diff(edges) <= max(plan.field, ~plan.field)).any():
        raise _Unfit
    return lists.values.take((edges[1:] if plan.field < 0 else edges[:-1]) + plan.field)


def _is_diverse(pieces: pa.Array) -> bool:
    return len(pieces.unique()) > _MOST_DISTINCT * len(pieces)


def _counted(pieces: list[pa.Array]) -> Counts:
    distinct, counts = pc.value_counts(pa.chunked_array(pieces)).flatten()
    return Counts(distinct.cast(pa.large_string()), counts.to_numpy())


def _apply(parts: Sequence[Any], rows: Iterable[Any], counts: Iterable[int]) -> tuple[list[Any], Iterable[int]]:
    """The rows that come out, and the counts of those that they came from."""
    for part in parts:
        if type(part) is Method:
            rows = map(operator.methodcaller(part.name, *part.arguments), rows)
        elif type(part) is Item:
            rows = map(operator.itemgetter(part.at), rows)
        elif type(part) is Pair:
            rows = zip(rows, itertools.repeat(part.value))
        elif part.kind is Kind.FILTER:
            rows, asked = itertools.tee(rows)
            kept, counted = itertools.tee(map(bool, map(part.fn, asked)))
            rows, counts = itertools.compress(rows, kept), itertools.compress(counts, counted)
        else:
            rows = map(part.fn, rows)
    return list(rows), counts


def _equal_their_copies(keys: Sequence[Any]) -> bool:
    """A NaN does not, so each row would make a key of its own. Nor is a list any key at all."""
    kinds = set(map(type, keys))
    if not kinds <= bytecode.PLAIN | {tuple} or (float in kinds and any(map(operator.ne, keys, keys))):
        return False
    return tuple not in kinds or _equal_their_copies([part for key in keys if type(key) is tuple for part in key])


@contextlib.contextmanager
def _attempt() -> Iterator[None]:
    """If an error is the user's, the plain loop meets it too, and can name its step and its row."""
    try:
        yield
    except Exception as error:
        raise _Unfit from error


def _again(task: Task, pending: list[tuple[str | None, pa.Array]]) -> Iterator[pa.Array]:
    for task.origin, block in pending:
        yield block
