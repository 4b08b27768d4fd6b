"""How a replay differs from what was committed, batch after batch. Neither order nor rounding counts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dstream.checkpoint.records import Commit, Json
from dstream.core.hashing import Indices
from dstream.core.matching import group_rows
from dstream.core.messages import count
from dstream.core.settings import Settings
from dstream.core.storage import Storage
from dstream.core.task import BatchInfo, Task
from dstream.expr.database import SqlError
from dstream.graph.contracts import EngineSink
from dstream.graph.nodes import Node
from dstream.graph.row_fingerprints import EMPTY, TOLERANCE, agree, digest_of, fingerprints_of
from dstream.graph.sink import SinkNode
from dstream.graph.window import between, read_rows
from dstream.history.replay import PastBatch
from dstream.history.retained import Retained
from dstream.history.states import SavedState, in_order, slices

SAMPLE_ROWS = 5
_COMPARED = ("sink", "state", "window")


class Difference(NamedTuple):
    """What differs in one step. `gone` are some rows that only the committed batch has, and `new` only the replay."""

    text: str
    gone: pa.Table | None = None
    new: pa.Table | None = None


class Side(NamedTuple):
    """A step in one batch, as it was committed or as it is replayed."""

    storage: Storage
    commit: Commit
    name: str

    @property
    def value(self) -> Json:
        return self.commit.steps[self.name].value

    def state(self) -> SavedState:
        return SavedState(self.storage, self.commit, self.name)


class Diff:
    """`batches` has, for each thing compared, the batches in which it differs. `unseen` are the callbacks."""

    def __init__(self, live: Retained, storage: Storage, real_sinks: Mapping[SinkNode, EngineSink]) -> None:
        self._live, self._storage, self._real_sinks = live, storage, real_sinks
        self.batches: dict[str, list[int]] = {}
        self.unseen: dict[str, None] = {}
        self._last_equal: dict[Node, tuple[Side, Side]] = {}

    def add(self, past: PastBatch, commit: Commit, names: Mapping[Node, str]) -> list[tuple[str, Difference]]:
        """Compare one batch. Returns the differences of what has not differed before."""
        firsts = []
        with self._live.reading(max(commit.batch - bool(self._last_equal), 0)):
            found = list(self._compare(past, commit, names))
        for subject, difference in found:
            differing = self.batches.setdefault(subject, [])
            if difference:
                firsts += [] if differing else [(subject, difference)]
                differing.append(commit.batch)
        return firsts

    def _compare(
        self, past: PastBatch, commit: Commit, names: Mapping[Node, str]
    ) -> Iterator[tuple[str, Difference | None]]:
        for node, name in ((node, name) for node, name in names.items() if node.role in _COMPARED):
            subject, was = f'{node.role} "{name}"', past.was.get(node)
            if isinstance(node, SinkNode) and node not in self._real_sinks:
                self.unseen[node.label] = None
            elif was is None or past.commit.steps[was].role != node.role:
                yield subject, Difference("the committed batch has no such step")
            else:
                sides = Side(self._live.storage, past.commit, was), Side(self._storage, commit, name)
                yield subject, self._compare_step(node, *sides, is_first=not self.batches.get(subject))
        for name, step in past.commit.steps.items():
            if step.role in _COMPARED and name not in past.was.values():
                yield f'{step.role} "{name}"', Difference("the job has no such step now")
        yield "rejected rows", compare_rejected(past.commit, commit)

    def _compare_step(self, node: Node, old: Side, new: Side, is_first: bool) -> Difference | None:
        if isinstance(node, SinkNode):
            return compare_sink(old, new, self._real_sinks[node], node.sink, with_rows=is_first)
        if node.role == "window":
            return compare_window(old, new)
        difference = compare_state(old, new, self._last_equal.pop(node, None))
        if difference is None:
            self._last_equal[node] = old, new
        return difference


def unmatched(old: Any, new: Any) -> tuple[Indices, Indices]:
    """The places of the rows, of two tables or lists, that are left when equal rows are taken from both.

    >>> [places.tolist() for places in unmatched(["a", "b", "b", 0.3], [0.1 + 0.2, "c", "b", "a"])]
    [[1], [1]]
    """
    fingerprints = [fingerprints_of(old), fingerprints_of(new)]
    hashes = np.concatenate([own.hashes for own in fingerprints])
    phases = np.concatenate([own.all_phases() for own in fingerprints])
    order = np.lexsort((phases, hashes))
    begins = np.ones(len(order), bool)
    begins[1:] = (np.diff(hashes[order]) != 0) | (np.diff(phases[order]) > TOLERANCE)
    groups = np.empty(len(order), np.int64)
    groups[order] = np.cumsum(begins) - 1
    olds, news = groups[: len(old)], groups[len(old) :]
    surplus = np.bincount(olds, minlength=len(order)) - np.bincount(news, minlength=len(order))
    return _firsts(olds, surplus), _firsts(news, -surplus)


def compare_sink(old: Side, new: Side, real: EngineSink, recorder: EngineSink, *, with_rows: bool) -> Difference | None:
    """By their digests. Rows are shown only if the real sink can give back the very rows that were committed."""
    before, after = (side.commit.digests.get(side.name, EMPTY) for side in (old, new))
    if agree(before, after):
        return None
    text = f"{count(after[0], 'row')}, where {before[0]:,} were committed"
    text = text if before[0] != after[0] else f"as many rows as were committed ({after[0]:,}), but not the same"
    if not with_rows:
        return Difference(text)
    olds: Any = _recalled(real, old, before) if before[0] else None
    if olds is None and before[0]:
        return Difference(f"{text}. The committed rows cannot be read back")
    news: Any = recorder.recall(new.commit.batch, new.value) if after[0] else None
    olds, news = (_as_table(rows) for rows in (news[:0] if olds is None else olds, olds[:0] if news is None else news))
    left = [_sample(rows.take(at)) for rows, at in zip((olds, news), unmatched(olds, news), strict=True)]
    return _other_columns(olds, news) or _of_rows([left]) or Difference(text)


def compare_state(old: Side, new: Side, last_equal: tuple[Side, Side] | None) -> Difference | None:
    """By the rows that users see. If the two were equal after the batch before, only keys written since can differ."""
    states = old.state(), new.state()
    if found := _other_columns(*(state.rows((0, 0)) for state in states)):
        return found
    earlier = [side.state() for side in last_equal or ()]
    first = states[0].layout, states[0].view
    alike = earlier and all((state.layout, state.view) == first for state in (*states, *earlier))
    left = []
    for slots in slices(max(state.manifest.size for state in states)):
        keys = None
        if alike:
            changed = (now.keys_changed_since(then.manifest, slots) for now, then in zip(states, earlier, strict=True))
            if not (tables := [table for tables in changed for table in tables]):
                continue
            order, begins = group_rows(keys := pa.concat_tables(tables), states[0].layout.keys)
            keys = keys.take(order[begins])
        rows = [state.rows(slots, keys) for state in states]
        places = unmatched(*map(_unpickled, states, rows))
        left.append([_sample(s.as_text(own.take(at))) for s, own, at in zip(states, rows, places, strict=True)])
    return _of_rows(left)


def compare_window(old: Side, new: Side) -> Difference | None:
    """By the rows that a DStream's window has taken in with this batch."""
    rows = [list(_entered(side)) for side in (old, new)]
    places = unmatched(*rows)
    return _of_rows([[_sample(_as_table([own[at] for at in left])) for own, left in zip(rows, places, strict=True)]])


def compare_rejected(old: Commit, new: Commit) -> Difference | None:
    """By their number for each reason."""
    before, after = old.progress["rejected"], new.progress["rejected"]
    texts = [
        f"{after.get(reason, 0):,} {reason}, where {before.get(reason, 0):,} were"
        for reason in sorted({*before, *after})
        if before.get(reason) != after.get(reason) and reason != "replanned"  # That is no row, but the user's decision.
    ]
    return Difference("; ".join(texts)) if texts else None


Sample = tuple[int, pa.Table]


def _firsts(groups: Indices, wanted: Indices) -> Indices:
    """The places of the first so many members of each group."""
    order = np.argsort(groups, kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return np.sort(order[ranks < wanted[groups[order]]])


def _recalled(sink: EngineSink, side: Side, digest: Json) -> Any:
    try:
        rows = sink.recall(side.commit.batch, side.value) if side.value else None  # A savepoint drops receipts.
    except (OSError, ValueError, SqlError, pa.ArrowException):  # Output is its reader's to move, rewrite or delete.
        return None
    return rows if not isinstance(rows, pa.Table) or agree(digest_of(rows), digest) else None


def _as_table(rows: Any) -> pa.Table:
    if isinstance(rows, pa.Table):
        return rows
    return pa.table({"row": pa.array([str(row).encode(errors="backslashreplace") for row in rows], pa.large_string())})


def _unpickled(state: SavedState, rows: pa.Table) -> Any:
    if not state.pickled:
        return rows
    names = rows.schema.names
    columns = (state.values(rows, name) if name in state.pickled else rows[name].to_pylist() for name in names)
    return list(zip(*columns, strict=True))


def _entered(side: Side) -> Iterator[Any]:
    info = BatchInfo("", side.commit.batch, side.commit.time_ms, side.storage, Settings.load())
    for kept in between(info, side.value["items"] if side.value else [], info.time_ms - 1, info.time_ms):
        for file in kept["files"]:
            yield from read_rows(side.name, Task("", in_batch=info), file)


def _other_columns(old: pa.Table, new: pa.Table) -> Difference | None:
    olds, news = old.schema.names, new.schema.names
    changes = [f"has lost {name}" for name in olds if name not in news]
    changes += [f"has gained {name}" for name in news if name not in olds]
    return Difference(f"its columns differ: it {', '.join(changes)}") if changes else None


def _sample(rows: pa.Table) -> Sample:
    return rows.num_rows, in_order(rows, SAMPLE_ROWS)


def _of_rows(parts: Sequence[Sequence[Sample]]) -> Difference | None:
    gone, new = (sum(part[side][0] for part in parts) for side in (0, 1))
    if not gone and not new:
        return None
    samples = (in_order(pa.concat_tables(part[side][1] for part in parts), SAMPLE_ROWS) for side in (0, 1))
    return Difference(f"{count(gone, 'row')} only as committed (-), {new:,} only in the replay (+)", *samples)
