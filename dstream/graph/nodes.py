"""A node is its parents, its period and `compute`. This file has the base, and the kind that keeps nothing."""

import re
from collections.abc import Callable, Mapping, Sequence

from dstream.checkpoint.records import Json
from dstream.core import codes
from dstream.core.columns import EARLIEST
from dstream.execution.dataset import Dataset
from dstream.execution.engine import Scope
from dstream.graph.batch import Batch
from dstream.graph.contracts import RequiredColumns, Watermark

Needs = Callable[[RequiredColumns, int], RequiredColumns]


class Node:
    """A step of a job. A DStream step has a `period_ms`; a table step has none, and runs in every batch.

    `label` is shown to users. `fingerprint` says what the step does, to tell it from similar ones after an edit.
    """

    role: str | None = None
    """For a node that is saved in commits, its kind there."""

    keeps: str | None = None
    """For a node with state, what that holds, as `explain()` says it."""

    default_name = ""
    origin: str | None = None
    disposable = False
    keeper: Callable[[Batch, Dataset], None] | None = None
    """Is given each batch's dataset, which is then persisted."""

    originals: Sequence["Node"] = ()
    """The steps that can backfill its state. That state is dropped if one starts afresh, or after an edit."""

    producers: Sequence["Node"] = ()
    """The steps whose rows its state holds, if they cannot backfill it. None of them may start afresh without it."""

    snapshots_all = False
    """Whether it can give every row of its updating output again."""

    reads_rejected = False
    """Whether it is the job's rejected rows, so that it and the steps after it run in a batch's second phase."""

    takes_name = True
    """Whether `give_name` stops at it, if it is saved."""

    eager = False
    """Whether `compute` runs users' code, which may read an input in part, often or never. They are persisted."""

    def __init__(
        self, label: str, parents: Sequence["Node"], period_ms: int | None, fingerprint: str | None = None
    ) -> None:
        self.label, self.parents, self.period_ms = label, tuple(parents), period_ms
        self.fingerprint = label if fingerprint is None else fingerprint
        self.given_name: str | None = None

    def give_name(self, name: str) -> None:
        """Name the nearest saved step at or above this one, so that its state is known by that name."""
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w .:@-]{0,99}", name):
            raise codes.INVALID_NAME(
                f"{name!r} cannot name a step.", "Use up to 100 letters, digits, spaces and _ - . : @"
            )
        node = self
        while (node.role is None or not node.takes_name) and len(node.parents) == 1:
            [node] = node.parents
        if node.role is None:
            raise codes.INVALID_NAME(f"named({name!r}) follows {node.label}, which has no state.", "Name its inputs.")
        if node.given_name not in (None, name):
            raise codes.INVALID_NAME(
                f"named({name!r}) would rename step {node.given_name!r}, as later ones are stateless."
            )
        node.given_name = name

    def compute(self, batch: Batch, *inputs: Dataset | None) -> Dataset | None:
        """On the driver: the batch's dataset, or `None` when the node does not run."""
        raise NotImplementedError

    def needs(self, required: RequiredColumns, side: int) -> RequiredColumns:
        """The columns that it reads of a parent, given those that later steps read of it."""
        return None

    @property
    def watermark_parents(self) -> Sequence["Node"]:
        """The parents whose watermarks make up its own."""
        return self.parents

    def watermark(self, batch: Batch) -> Watermark:
        """The watermark of its output."""
        marks = [batch.watermarks[parent] for parent in self.parents] or [Watermark(EARLIEST, EARLIEST)]
        return Watermark(min(mark.start for mark in marks), min(mark.end for mark in marks))

    def is_due(self, batch: Batch) -> bool:
        """Whether the batch should run for this node's sake, even with no input."""
        return False

    def has_timers(self, value: Json) -> bool:
        """Whether, with this saved value, it may yet emit rows though it gets no more."""
        return False

    def save(self, batch: Batch, scope: Scope) -> Json:
        """Once the batch's tasks have run: the value to commit."""
        return None

    def can_drop(self, value: Json) -> bool:
        """Whether a later run may drop this saved value unasked, if no step claims it or it no longer fits."""
        return self.disposable

    def files(self, value: Json) -> list[str]:
        """The checkpoint files that a saved value needs."""
        return []

    def signature(self) -> Json:
        """What its saved value means."""
        return None

    def incompatibility(self, saved: Json) -> str | None:
        """Why a value saved under that signature cannot be used."""
        return None

    def has_swapped_sides(self, value: Json, names: Mapping["Node", str]) -> bool:
        """Whether a value was saved with its inputs in another order, given the names that steps had then."""
        return False


class Transform(Node):
    """`fn(batch, *datasets) -> dataset`. A table step gets `None` for a DStream parent that has no output now."""

    def __init__(
        self,
        label: str,
        parents: Sequence[Node],
        fn: Callable[..., Dataset | None],
        period_ms: int | None = None,
        *,
        fingerprint: str | None = None,
        needs: Needs | None = None,
        eager: bool = False,
    ) -> None:
        super().__init__(label, parents, period_ms, fingerprint)
        self.fn, self._needs, self.eager = fn, needs, eager

    def compute(self, batch: Batch, *inputs: Dataset | None) -> Dataset | None:
        if not batch.runs(self) or (self.period_ms is not None and None in inputs):
            return None
        return self.fn(batch, *inputs)

    def needs(self, required: RequiredColumns, side: int) -> RequiredColumns:
        return self._needs(required, side) if self._needs else None
