"""Runs the public `Source` and `Sink` on the engine. What goes wrong in one is blamed on its class and method.

Tasks use a copy that is made when the job is built, on threads too. So what the driver's object gains later, such as a
connection, is never pickled, and a connector behaves alike wherever it runs.
"""

import copy
import functools
import itertools
import json
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json
from dstream.connectors import custom
from dstream.connectors.staged import CheckpointSink, reject_unfit
from dstream.core import codes
from dstream.core.columns import visible
from dstream.core.errors import JobError, blame, one_line
from dstream.core.frames import to_arrow
from dstream.core.messages import count, log
from dstream.core.secrets import scrub
from dstream.core.task import Task
from dstream.execution.dataset import Dataset, Leaf
from dstream.execution.formats import TABLES, materialize
from dstream.expr.schemas import conform, parse_schema
from dstream.graph.contracts import IS_DELETED, EngineSource, Request, RequiredColumns, Slice, SourcePartition
from dstream.graph.rejects import reject
from dstream.graph.source import ROWS_IN, SourceNode
from dstream.graph.source_partitions import SOURCE_PARTITION, PartitionedSourceNode

_JSON_BYTES = 65_536
_PARTITION = "_partition"


class CustomSource(EngineSource):
    """A position is `{"at": the user's}`, and a range lists the positions around and between its pieces.

    With partitions, a range has that list as `edges` beside its `partitions`, and a position says if it is `behind`.
    """

    label = "sourceStream"
    schema: pa.Schema

    def __init__(self, source: custom.Source) -> None:
        self.origin = _name(source, custom.Source, "sourceStream")
        if getattr(source, "schema", None) is None:
            raise codes.INVALID_CONNECTOR(
                f"{type(source).__name__} has no schema.", 'Set one, such as schema = "id bigint".'
            )
        self.default_name, schema = f"source-{type(source).__name__}", parse_schema(source.schema)
        self._partitioned = _overrides(source, custom.Source.partitionOffsets)
        self.schema = schema.append(SOURCE_PARTITION) if self._partitioned else schema
        self._source, self._copy, self._settings = source, copy.copy(source), _settings(source)
        self._first = _as_json(source.start, source, "start")
        self._latest: Json = None
        self._before_latest: list[Json] = []
        self._acknowledged: Json = None
        self._failing = False

    def node(self) -> SourceNode:
        return (PartitionedSourceNode if self._partitioned else SourceNode)(self.label, self)

    def close(self) -> None:
        _call(self._source, "close")

    def plan(self, position: Json, request: Request) -> Slice | None:
        if request.stopping:
            return None
        source, start, batch = self._source, self._at(position) if position else self._first, request.task.batch
        piece_bytes = batch.settings.task_bytes
        most = max(1, request.max_bytes // piece_bytes)
        _call(source, "prepareBatch", copy.deepcopy(start), batch.time_ms, request.max_bytes // most)
        if request.look or start not in self._before_latest:
            self._latest = _as_json(_call(source, "latest"), source, "latest")
        self._before_latest = [start]
        if start == self._latest:
            return None
        cuts = _blamed(source, "split", lambda: self._cuts(start, most))
        edges = [_as_json(edge, source, "split") for edge in [start, *cuts, self._latest][: most + 1]]
        ordered = [*edges, self._latest]
        if all(isinstance(edge, int | float) for edge in ordered) and ordered != sorted(ordered):
            raise codes.INPUT_CHANGED(
                f"{self.origin} has been read up to {start}, and {type(source).__name__} now gives the positions "
                f"{reprlib.repr([*cuts, self._latest])}, which do not go up from there.",
                "If the input was emptied or replaced, start the source afresh with --reset NAME. "
                "dstream explain shows its name.",
            )
        self._before_latest.append(edges[-1])
        # Without an estimate, only a piece that has been cut is known to be of about a task's size.
        size = self._bytes(start, edges[-1], min(len(cuts), most) * piece_bytes)
        backlog = self._bytes(edges[-1], self._latest, piece_bytes) if len(cuts) == most else 0
        return Slice(self._range(edges), size, backlog, continues=bool(position and position.get("behind")))

    def read(self, range: Json, columns: RequiredColumns, num_partitions: Callable[[int], int]) -> Dataset:
        source, used = self._copy, visible(self.schema)
        if _overrides(source, custom.Source.pruneColumns):
            # A table without columns would not say how many rows there are.
            used = pa.schema([field for field in used if columns is None or field.name in columns] or [used[0]])
            _call(source := copy.copy(source), "pruneColumns", used.names)
        partitions = [partition.name for partition in self.source_partitions(range)] if self._partitioned else None
        read = functools.partial(_read, source, self.schema, used, partitions)
        return Leaf(self.label, TABLES, list(itertools.pairwise(self._edges(range, num_partitions))), read)

    def advance(self, position: Json, range: Json, task: Task) -> Json:
        behind = self._partitioned and any(partition.behind for partition in self.source_partitions(range))
        return {"at": _edges_of(range)[-1], **({"behind": True} if behind else {})}

    def committed(self, position: Json) -> None:
        if position == self._acknowledged:
            return
        try:
            self._source.onCommit(copy.deepcopy(self._at(position)))
            self._acknowledged, self._failing = position, False
        except Exception as error:
            if not self._failing:
                name, cause = type(self._source).__name__, scrub(one_line(error))
                log.warning("%s.onCommit failed, and is called again after the next commit: %s", name, cause)
            self._failing = True

    def source_partitions(self, range: Json) -> list[SourcePartition]:
        if isinstance(range, list):  # It was planned before the class had partitions.
            return self._partitions(range[0], range[-1], range[-1])
        return [SourcePartition(*partition) for partition in range["partitions"]]

    def describe(self, range: Json) -> str:
        edges = _edges_of(range)
        return _describe(self.origin, edges[0], edges[-1])

    def _at(self, position: Json) -> Json:
        return position["at"]

    def _range(self, edges: list[Json]) -> Json:
        if not self._partitioned:
            return edges
        return {"edges": edges, "partitions": list(map(list, self._partitions(edges[0], edges[-1], self._latest)))}

    def _edges(self, range: Json, num_partitions: Callable[[int], int]) -> list[Json]:
        return _edges_of(range)

    def _cuts(self, start: Json, most: int) -> list[Json]:
        cuts = self._source.split(copy.deepcopy(start), copy.deepcopy(self._latest))
        return list(itertools.islice((cut for cut in cuts if cut not in (start, self._latest)), most))

    def _bytes(self, start: Json, end: Json, guess: int) -> int:
        size = _call(self._source, "estimateBytes", *copy.deepcopy([start, end]))
        return guess if size is None else _blamed(self._source, "estimateBytes", lambda: max(int(size), 0))

    def _partitions(self, *positions: Json) -> list[SourcePartition]:
        """Those of a batch's start, its end and the latest position."""
        start, end, latest = offsets = [_call(self._source, "partitionOffsets", copy.deepcopy(at)) for at in positions]
        if not (all(isinstance(o, Mapping) and all(isinstance(name, str) for name in o) for o in offsets) and latest):
            raise codes.INVALID_CONNECTOR(
                f"{type(self._source).__name__}.partitionOffsets gave {reprlib.repr(offsets)} for the positions "
                f"{reprlib.repr(list(positions))}.",
                "Return a dict with each partition's offset, under its name as text.",
            )
        names = sorted({*start, *end, *latest})
        return [SourcePartition(n, bool(start.get(n) != end.get(n)), bool(end.get(n) != latest.get(n))) for n in names]


class CustomSink(CheckpointSink):
    """A receipt is `CheckpointSink`'s if the user's was a table, and otherwise `[partition, None, the user's]`."""

    def __init__(self, sink: custom.Sink, key: tuple[str, ...] | None) -> None:
        self.origin, self.default_name = _name(sink, custom.Sink, "toSink"), f"sink-{type(sink).__name__}"
        sink.key = key
        self._sink, self._settings = sink, _settings(sink)
        self._copy = copy.copy(sink) if _overrides(sink, custom.Sink.stage) else None
        validates = _overrides(sink, custom.Sink.validateRows)
        self.screen = functools.partial(_validate, copy.copy(sink), self.default_name, key) if validates else None

    def __getstate__(self) -> dict[str, Any]:
        is_for_task = "name" in vars(self)  # `getOrCreate` saves the whole of it, before it is attached.
        return {**vars(self), **({"_sink": None, "_settings": None} if is_for_task else {})}

    def stage(self, rows: pa.Table, task: Task) -> Json:
        rows = rows.select(visible(rows.schema).names)
        if self._copy is None:
            return super().stage(rows, task)
        receipt = _call(self._copy, "stage", rows, f"{task.batch.job}-{task.unique_name('').removesuffix('.')}")
        if isinstance(receipt, pa.Table):
            return super().stage(receipt, task)
        return [task.partition, None, _as_json(receipt, self._copy, "stage")]

    def publish(self, job: str, batch: int, receipts: list[Json]) -> None:
        ordered = sorted(receipts, key=lambda receipt: receipt[0])
        theirs = [copy.deepcopy(r[2]) if r[1] is None else next(self.staged([r])) for r in ordered]
        _call(self._sink, "publish", f"{job}-{self.name}", batch, theirs)

    def close(self) -> None:
        _call(self._sink, "close")


def _name(connector: object, base: type, step: str) -> str:
    if not isinstance(connector, base):
        given = f"the class {connector.__name__}" if isinstance(connector, type) else type(connector).__name__
        raise codes.INVALID_CONNECTOR(f"{step} takes an object of a subclass of dstream.{base.__name__}, not {given}.")
    name = getattr(connector, "name", None)
    if not isinstance(name, str) or not name:
        raise codes.INVALID_CONNECTOR(
            f"{type(connector).__name__} has no name, by which the checkpoint could tell it from another.",
            "Set self.name to text that says which file, table or queue it uses.",
        )
    return scrub(name)


def _overrides(connector: object, method: Callable[..., Any]) -> bool:
    return getattr(type(connector), method.__name__) is not method


def _settings(connector: object) -> dict[str, Any]:
    """Its attributes, where `getOrCreate` looks for passwords."""
    return dict(getattr(connector, "__dict__", {}))


def _call(connector: object, method: str, *arguments: Any, origin: str | None = None) -> Any:
    return _blamed(connector, method, lambda: getattr(connector, method)(*arguments), origin)


def _blamed(connector: object, method: str, action: Callable[[], Any], origin: str | None = None) -> Any:
    try:
        return action()
    except Exception as error:
        blame(f"{type(connector).__name__}.{method}", error, origin=origin)


def _as_json(value: Any, connector: object, method: str) -> Json:
    """A copy, if a restarted job would read the same value back. A tuple, for one, would come back as a list."""
    try:
        text = json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        text = None
    if text is None or len(text) > _JSON_BYTES or json.loads(text) != value:
        raise codes.INVALID_CONNECTOR(
            f"{type(connector).__name__}.{method} gave {reprlib.repr(value)}, which a checkpoint cannot hold.",
            "Use Python's own numbers, text, lists, and dicts with text keys, of up to 64 KB as JSON.",
        )
    return json.loads(text)


def _describe(name: str, start: Json, end: Json) -> str:
    return f"{name} from {reprlib.repr(start)} to {reprlib.repr(end)}"


def _edges_of(range: Json) -> list[Json]:
    return list(range if isinstance(range, list) else range["edges"])


def _read(
    source: custom.Source, schema: pa.Schema, used: pa.Schema, partitions: list[str] | None, task: Task, piece: Json
) -> pa.Table:
    task.origin = _describe(scrub(source.name), *piece)
    token = custom.rejected_records.set(rejected := list[tuple[str | bytes, str]]())
    try:
        frame = _call(source, "read", *copy.deepcopy(piece), origin=task.origin)
    finally:
        custom.rejected_records.reset(token)
    if rejected:
        records, reasons = ([_text(value) for value in values] for values in zip(*rejected, strict=True))
        reject(task, "malformed", task.origin, reasons, records)
        task.note(ROWS_IN, None, len(records))
    try:
        table = to_arrow(frame, "it")
        rows = conform(table, used)
        columns = dict(zip(used.names, rows.columns, strict=True))
        if partitions is not None and rows.num_rows:
            columns[SOURCE_PARTITION.name] = _partition_numbers(table, partitions)
    except JobError as error:
        cause = f"{type(source).__name__}.read gave a wrong result for {task.origin}: {error}"
        raise codes.SCHEMA_MISMATCH(cause) from None
    whole = [columns[field.name] if field.name in columns else pa.nulls(len(rows), field.type) for field in schema]
    return pa.table(whole, schema=schema)


def _partition_numbers(table: pa.Table, partitions: list[str]) -> pa.ChunkedArray:
    [names] = conform(table, pa.schema([(_PARTITION, pa.string())])).columns
    numbers = pc.index_in(names, value_set=pa.array(partitions))
    if numbers.null_count:
        unknown = names.filter(numbers.is_null())[0].as_py()
        raise codes.INVALID_CONNECTOR(
            f"{_PARTITION} holds {unknown!r}, and partitionOffsets names only {reprlib.repr(partitions)}."
        )
    return numbers.cast(SOURCE_PARTITION.type)


def _text(value: object) -> str:
    """What is not UTF-8 is kept as escapes."""
    data = value if isinstance(value, bytes) else str(value).encode(errors="backslashreplace")
    return data.decode(errors="backslashreplace")


def _validate(sink: custom.Sink, step: str, key: tuple[str, ...] | None, task: Task, index: int, data: Any) -> pa.Table:
    rows = materialize(data)
    asked = pa.repeat(True, len(rows)) if key is None else pc.invert(rows[IS_DELETED]).combine_chunks()
    given = rows.select(visible(rows.schema).names)
    given = given if key is None else given.filter(asked).drop_columns([IS_DELETED])
    if not given.num_rows:
        return rows
    reasons = _blamed(sink, "validateRows", lambda: pa.array(sink.validateRows(given), pa.string(), from_pandas=True))
    if len(reasons) != given.num_rows:
        raise codes.INVALID_CONNECTOR(
            f"{type(sink).__name__}.validateRows gave {count(len(reasons), 'answer')} for {count(len(given), 'row')}.",
            "Give one for each row: the reason to reject it, or None.",
        )
    reasons = pa.chunked_array(reasons if isinstance(reasons, pa.ChunkedArray) else [reasons]).combine_chunks()
    return reject_unfit(task, step, rows, key, pc.replace_with_mask(pa.nulls(len(rows), pa.string()), asked, reasons))
