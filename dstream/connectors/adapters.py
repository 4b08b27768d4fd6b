"""Users' own connectors, behind the engine's contracts. What goes wrong in one is blamed on its class and method.

Tasks use a copy that is made when the job is built, on threads too. So what the driver's object gains later, such as a
connection, is never pickled, and a connector behaves alike wherever it runs.
"""

import copy
import functools
import itertools
import json
import reprlib
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.connectors import custom
from dstream.connectors.staged import CheckpointSink
from dstream.core.columns import visible
from dstream.core.errors import InputError, JobError, blame
from dstream.core.frames import to_arrow
from dstream.core.secrets import scrub
from dstream.core.task import Task
from dstream.execution.dataset import Dataset, Leaf
from dstream.execution.formats import TABLES
from dstream.expr.schemas import conform, parse_schema
from dstream.graph.contracts import EngineSource, Request, RequiredColumns, Slice

_JSON_BYTES = 65_536


class CustomSource(EngineSource):
    """A position is `{"at": the user's}`, and a range lists the positions around and between its pieces."""

    schema: pa.Schema

    def __init__(self, source: custom.Source) -> None:
        self.origin = _name(source, custom.Source, "sourceStream")
        if getattr(source, "schema", None) is None:
            raise JobError(f"{type(source).__name__} has no schema.", 'Set one, such as schema = "id bigint".')
        self.default_name, self.schema = f"source-{type(source).__name__}", parse_schema(source.schema)
        self._source, self._copy, self._settings = source, copy.copy(source), _settings(source)
        self._first = _as_json(source.start, source, "start")
        self._latest: Json = None
        self._before_latest: list[Json] = []

    def close(self) -> None:
        _call(self._source, "close")

    def plan(self, position: Json, request: Request) -> Slice | None:
        if request.stopping:
            return None
        source, start = self._source, position["at"] if position else self._first
        if request.look or start not in self._before_latest:
            self._latest = _as_json(_call(source, "latest"), source, "latest")
        self._before_latest = [start]
        if start == self._latest:
            return None
        piece_bytes = request.task.batch.settings.task_bytes
        most = max(1, request.max_bytes // piece_bytes)
        cuts = _blamed(source, "split", lambda: self._cuts(start, most))
        edges = [_as_json(edge, source, "split") for edge in [start, *cuts, self._latest][: most + 1]]
        ordered = [*edges, self._latest]
        if all(isinstance(edge, int | float) for edge in ordered) and ordered != sorted(ordered):
            raise InputError(
                f"{self.origin} has been read up to {start}, and {type(source).__name__} now gives the positions "
                f"{reprlib.repr([*cuts, self._latest])}, which do not go up from there.",
                "If the input was emptied or replaced, start the source afresh with --reset NAME. "
                "dstream explain shows its name.",
            )
        self._before_latest.append(edges[-1])
        # Only a piece that has been cut is known to be of about a task's size.
        return Slice(edges, min(len(cuts), most) * piece_bytes, piece_bytes if len(cuts) == most else 0)

    def read(self, range: Json, columns: RequiredColumns, num_partitions: Callable[[int], int]) -> Dataset:
        read = functools.partial(_read, self._copy, self.schema)
        return Leaf("sourceStream", TABLES, list(itertools.pairwise(range)), read)

    def advance(self, position: Json, range: Json, task: Task) -> Json:
        return {"at": range[-1]}

    def describe(self, range: Json) -> str:
        return _describe(self.origin, range[0], range[-1])

    def _cuts(self, start: Json, most: int) -> list[Json]:
        cuts = self._source.split(copy.deepcopy(start), copy.deepcopy(self._latest))
        return list(itertools.islice((cut for cut in cuts if cut not in (start, self._latest)), most))


class CustomSink(CheckpointSink):
    """A receipt is `CheckpointSink`'s if the user's was a table, and otherwise `[partition, None, the user's]`."""

    def __init__(self, sink: custom.Sink, key: tuple[str, ...] | None) -> None:
        self.origin, self.default_name = _name(sink, custom.Sink, "toSink"), f"sink-{type(sink).__name__}"
        sink.key = key
        self._sink, self._settings = sink, _settings(sink)
        self._copy = None if type(sink).stage is custom.Sink.stage else copy.copy(sink)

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
        raise JobError(f"{step} takes an object of a subclass of dstream.{base.__name__}, not {given}.")
    name = getattr(connector, "name", None)
    if not isinstance(name, str) or not name:
        raise JobError(
            f"{type(connector).__name__} has no name, by which the checkpoint could tell it from another.",
            "Set self.name to text that says which file, table or queue it uses.",
        )
    return scrub(name)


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
        raise JobError(
            f"{type(connector).__name__}.{method} gave {reprlib.repr(value)}, which a checkpoint cannot hold.",
            "Use Python's own numbers, text, lists, and dicts with text keys, of up to 64 KB as JSON.",
        )
    return json.loads(text)


def _describe(name: str, start: Json, end: Json) -> str:
    return f"{name} from {reprlib.repr(start)} to {reprlib.repr(end)}"


def _read(source: custom.Source, schema: pa.Schema, task: Task, piece: tuple[Json, Json]) -> pa.Table:
    task.origin = _describe(scrub(source.name), *piece)
    frame = _call(source, "read", *copy.deepcopy(piece), origin=task.origin)
    try:
        return conform(to_arrow(frame, "it"), schema)
    except JobError as error:
        raise InputError(f"{type(source).__name__}.read gave a wrong result for {task.origin}: {error}") from None
