"""Sources of what the program holds, taken in order: tables for `tableStream`, and datasets for `queueStream`."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.core import codes
from dstream.core.errors import JobError
from dstream.core.frames import to_arrow
from dstream.core.hashing import encode_keys, hash_columns, hashable
from dstream.core.task import Task
from dstream.execution.dataset import Dataset, Leaf, from_partitions, union
from dstream.execution.formats import ROWS, TABLES
from dstream.expr.schemas import canonical, conform
from dstream.graph.batch import Batch
from dstream.graph.contracts import EngineSource, Request, RequiredColumns, Slice
from dstream.graph.nodes import Node
from dstream.graph.source import SourceNode
from dstream.graph.stateful import Stateful
from dstream.graph.window import WindowNode
from dstream.rdd.context import DaskContext
from dstream.rdd.rdd import RDD

_SAMPLE_ROWS = 16


class FrameSource(EngineSource):
    """A position counts the tables read, with a checksum of the last, since a restart must be given the same ones."""

    default_name = "tables"
    schema: pa.Schema

    def __init__(self, frames: Sequence[Any], schema: pa.Schema | None) -> None:
        self._frames, self._known = frames, 0
        self.schema = schema or _common_schema([to_arrow(frame, "each of tableStream's frames") for frame in frames])
        self.origin = f"tables of {', '.join(self.schema.names)}"
        self._verified = False

    def open(self) -> None:
        self._verified = False

    def plan(self, position: Json, request: Request) -> Slice | None:
        if request.stopping:
            return None
        done = position["count"] if position else 0
        if done and not self._verified and (len(self._frames) < done or self._checksum(done - 1) != position["last"]):
            raise codes.INPUT_CHANGED(
                f"this checkpoint has read {done} of tableStream's frames, and the list no longer begins with those.",
                "Give the same frames again, followed by the new ones, or use a new checkpoint.",
            )
        self._verified = True
        self._known = len(self._frames) if request.look else self._known
        return Slice(done) if done < self._known else None

    def read(self, range: Json, columns: RequiredColumns, num_partitions: Callable[[int], int]) -> Dataset:
        table = self._table(range)
        parts = num_partitions(table.nbytes)
        # Copies, because a pickled slice would carry the whole table.
        pieces = [table] if parts == 1 else [table.take(rows) for rows in np.array_split(np.arange(len(table)), parts)]
        return from_partitions("tableStream", TABLES, pieces)

    def advance(self, position: Json, range: Json, task: Task) -> Json:
        return {"count": range + 1, "last": self._checksum(range)}

    def is_drained(self, position: Json) -> bool:
        return (position["count"] if position else 0) >= self._known

    def describe(self, range: Json) -> str:
        return f"frame {range} of tableStream"

    def _table(self, index: int) -> pa.Table:
        what = self.describe(index)
        if index >= len(self._frames):
            raise codes.INPUT_CHANGED(f"{what} was planned before the restart, and is no longer in the list.")
        try:
            return conform(to_arrow(self._frames[index], what), self.schema)
        except JobError as error:
            raise codes.SCHEMA_MISMATCH(f"{what} does not fit the stream's schema: {error}") from None

    def _checksum(self, index: int) -> int:
        table = self._table(index)
        return int(hash_columns([column for column in table.columns if hashable(column.type)], table.num_rows).sum())


def _common_schema(tables: Sequence[pa.Table]) -> pa.Schema:
    """A column with no value has a say only where no frame has one, since pandas gives it an arbitrary type."""
    types: dict[str, list[tuple[bool, pa.DataType]]] = {}
    for table in tables:
        for name, column in zip(table.column_names, table.columns, strict=True):
            kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
            kind = pa.timestamp(kind.unit, "UTC") if pa.types.is_timestamp(kind) and kind.tz else kind
            types.setdefault(name, []).append((column.null_count < len(column), kind))
    if not types:
        raise codes.MISSING_SCHEMA("tableStream has no frame to infer a schema from.", 'Pass schema="name type, ...".')
    fields = []
    for name, seen in types.items():
        kinds = {kind for has_values, kind in seen if has_values} or {seen[0][1]}
        try:
            fields += pa.unify_schemas([pa.schema([(name, kind)]) for kind in kinds], promote_options="permissive")
        except pa.ArrowException as error:
            raise codes.TYPE_MISMATCH(f"tableStream's frames disagree about a column's type: {error}") from None
    return canonical(pa.schema(fields))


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
