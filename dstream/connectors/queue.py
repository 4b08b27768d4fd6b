"""A source of datasets that the program holds, taken in order."""

import hashlib
from collections.abc import Callable, Sequence

from dstream.checkpoint.records import Json
from dstream.core.errors import InputError, JobError
from dstream.core.keys import encode_keys
from dstream.core.task import Task
from dstream.dataset.dataset import Dataset, Leaf, union
from dstream.dataset.formats import ROWS
from dstream.graph.contracts import Demand, Request, Slice, Source

_SAMPLE_ROWS = 16


class QueueSource(Source):
    """A position counts the datasets taken, and a range is `[first, end]`. A restart must be given the same ones."""

    base = origin = "queue"

    def __init__(self, datasets: Sequence[Dataset], one_at_a_time: bool) -> None:
        self._datasets, self._one_at_a_time = datasets, one_at_a_time
        self._sample = _sample(datasets[0]) if datasets else ""

    def signature(self) -> Json:
        return self._sample

    def misfit(self, saved: Json) -> str | None:
        if saved and self._sample and saved != self._sample:
            return "has read from a queue that began with other rows, and would skip as many batches of this one"
        return None

    def plan(self, position: Json, request: Request) -> Slice | None:
        done = position or 0
        self._require(done)
        if request.stopping or done == len(self._datasets):
            return None
        return Slice([done, done + 1 if self._one_at_a_time else len(self._datasets)])

    def read(self, range: Json, columns: Demand, width: Callable[[int], int]) -> Dataset:
        first, end = range
        self._require(end)
        return union(self._datasets[first:end])

    def advance(self, position: Json, range: Json, task: Task) -> Json:
        return range[1]

    def describe(self, range: Json) -> str:
        return f"item {range[0]} of queueStream"

    def _require(self, count: int) -> None:
        if count > len(self._datasets):
            raise InputError(
                f"this checkpoint has taken {count} of queueStream's batches, and the list has {len(self._datasets)}.",
                "Give the same batches again, followed by any new ones, or use a new checkpoint.",
            )


def _sample(dataset: Dataset) -> str:
    """A digest of the first rows, the same in every process; empty unless they are plain values already in memory."""
    if not isinstance(dataset, Leaf):
        return ""
    rows: list[object] = []
    for part in dataset.parts:
        if isinstance(part, bytes) and len(rows) < _SAMPLE_ROWS:
            rows += ROWS.decode(part)
    try:
        encoded = encode_keys(rows[:_SAMPLE_ROWS]).to_pylist()
    except (TypeError, JobError):
        return ""
    return hashlib.sha256(repr(encoded).encode()).hexdigest()[:12] if rows else ""
