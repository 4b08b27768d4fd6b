"""A source of datasets that the program holds, taken in order."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from dstream.checkpoint.records import Json
from dstream.core import codes
from dstream.core.errors import JobError
from dstream.core.keys import encode_keys
from dstream.core.task import Task
from dstream.execution.dataset import Dataset, Leaf, from_partitions, union
from dstream.execution.formats import ROWS
from dstream.graph.batch import Batch
from dstream.graph.contracts import EngineSource, Request, RequiredColumns, Slice
from dstream.graph.nodes import Node
from dstream.graph.source import SourceNode
from dstream.graph.stateful import Stateful
from dstream.graph.window import WindowNode
from dstream.rdd.context import DaskContext
from dstream.rdd.rdd import RDD

_SAMPLE_ROWS = 16


class QueueSource(EngineSource):
    """A position counts the datasets taken, and a range is `[first, end]`. A restart must be given the same ones."""

    default_name = origin = "queue"

    def __init__(self, datasets: Sequence[Dataset], one_at_a_time: bool) -> None:
        self._datasets, self._one_at_a_time = datasets, one_at_a_time
        self._sample = _sample(datasets[0]) if datasets else ""

    def signature(self) -> Json:
        return self._sample

    def incompatibility(self, saved: Json) -> str | None:
        if saved and self._sample and saved != self._sample:
            return "has read from a queue that began with other rows, and would skip as many batches of this one"
        return None

    def plan(self, position: Json, request: Request) -> Slice | None:
        done = position or 0
        self._require(done)
        if request.stopping or done == len(self._datasets):
            return None
        return Slice([done, done + 1 if self._one_at_a_time else len(self._datasets)])

    def read(self, range: Json, columns: RequiredColumns, num_partitions: Callable[[int], int]) -> Dataset:
        first, end = range
        self._require(end)
        return union(self._datasets[first:end])

    def advance(self, position: Json, range: Json, task: Task) -> Json:
        return range[1]

    def describe(self, range: Json) -> str:
        return f"item {range[0]} of queueStream"

    def _require(self, count: int) -> None:
        if count > len(self._datasets):
            raise codes.INPUT_CHANGED(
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


class Queue(SourceNode):
    """Gives `idle` once the queue is used up. That is not input, so it never keeps a job from finishing.

    As in PySpark, it moves on only at ticks whose batch something will read.
    """

    def __init__(self, source: QueueSource, period_ms: int, idle: Dataset) -> None:
        super().__init__("queueStream", source, period_ms)
        self.fingerprint, self._idle = source.signature(), idle

    def planned(self, batch: Batch) -> Json:
        entry = super().planned(batch)
        return entry if entry and _is_read(self, batch) else None

    def compute(self, batch: Batch, *inputs: Dataset | None) -> Dataset | None:
        if not batch.runs(self) or not _is_read(self, batch):
            return None
        return self._idle if self.planned(batch) is None else super().compute(batch)


def queue_node(sc: DaskContext, rdds: Iterable[Any], one_at_a_time: bool, default: Any, period_ms: int) -> Queue:
    """The node for `queueStream`'s arguments."""

    def dataset_of(batch: Any) -> Dataset:
        if not isinstance(batch, RDD | Iterable):
            raise codes.INVALID_ARGUMENT(f"a batch of queueStream must be an RDD or a list of rows, not {batch!r}.")
        return (batch if isinstance(batch, RDD) else sc.parallelize(batch))._dataset

    if isinstance(rdds, RDD):
        raise codes.INVALID_ARGUMENT("queueStream takes a list of RDDs, one per batch.", "For one batch, pass [rdd].")
    datasets = [dataset_of(batch) for batch in rdds]
    has_default = isinstance(default, RDD) or (default is not None and len(default := list(default)) > 0)
    idle = dataset_of(default) if has_default else from_partitions("queueStream", ROWS, [[]])
    if has_default and not datasets:  # PySpark begins such a stream with an empty batch.
        datasets = [dataset_of([])]
    return Queue(QueueSource(datasets, one_at_a_time), period_ms, idle)


def _is_read(node: Node, batch: Batch) -> bool:
    """Whether the node's output in this batch reaches state or an output, now or through windows."""
    readers = defaultdict(list)
    for reader in batch.required_columns:
        for parent in reader.parents:
            readers[parent].append(reader)
    seen, paths = set(), [iter([(node, batch.time_ms - batch.plan.zero_ms)])]
    while paths:
        if (reached := next(paths[-1], None)) is None:
            paths.pop()
        elif isinstance(reached[0], Stateful) or reached[0].period_ms is None or reached[0] not in readers:
            return True
        elif reached not in seen:
            seen.add(reached)
            paths.append(_reads(readers, *reached))
    return False


def _reads(readers: Mapping[Node, list[Node]], node: Node, age_ms: int) -> Iterator[tuple[Node, int]]:
    """Each step that reads what the node gives when the job is `age_ms` old, with the job's age by then."""
    for reader in readers[node]:
        period_ms, span_ms = reader.period_ms or 1, reader.length_ms if isinstance(reader, WindowNode) else 1
        for then_ms in range(age_ms + -age_ms % period_ms, age_ms + span_ms, period_ms):
            yield reader, then_ms
