"""What a task does on a worker: evaluate a tree of fused steps, and return the result with its ledger.

A ledger lists every execution that went into a result, by task, with the token that the execution drew and its notes.
Dask reruns lost tasks, and a function need not be deterministic. Two tokens for one task mean that some rows came from
one execution and some from another, so rows may be lost or doubled, and the whole attempt is discarded.
"""

import contextlib
import pickle
import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dstream.core import pickles
from dstream.core.errors import DivergedTask, DStreamError, UserCodeError
from dstream.core.task import BatchInfo, Note, Task, running
from dstream.core.world import Ids
from dstream.dataset.formats import Format, size_of

TaskKey = tuple[str, str, int, int, int]
"""A name from a bounded set, since schedulers keep names for ever; then scope, graph, stage and partition."""

Ledger = dict[TaskKey, tuple[str, list[Note]]]

SCRATCH = "scratch"
"""The channel that notes files needed only until the batch ends."""

FOLDED = "folded"

_DIRECT_BYTES = 8 << 20


@dataclass(frozen=True)
class Result:
    """An encoded partition, or a list of them from a shuffle's map side."""

    value: Any
    ledger: Ledger
    origin: str | None = None
    failure: tuple[Exception, str] | None = None

    def __sizeof__(self) -> int:
        return 200 * len(self.ledger) + size_of(self.value)


class Read(NamedTuple):
    """Decode one of the task's inputs."""

    format: Format
    at: int


class Gather(NamedTuple):
    """Concatenate one bucket from each of some map-side inputs."""

    format: Format
    inputs: Sequence[int]
    bucket: int


class Call(NamedTuple):
    """Call one of the stage's functions."""

    function: int
    argument: Any
    children: Sequence["Expression"]


Expression = Read | Gather | Call


@dataclass(frozen=True)
class Program:
    """What all tasks of a stage share. A map side returns buckets, and `spills` them always, never, or if large."""

    functions: list[Any]
    format: Format
    batch: BatchInfo | None
    ids: Ids
    buckets: bool = False
    spills: bool | None = False


class Spilled(NamedTuple):
    """One bucket of a map task's indexed file."""

    name: str
    start: int
    end: int


def run_task(key: TaskKey, program: Program, expression: Expression, *inputs: Result) -> Result:
    """Run one task in this process."""
    task = Task(program.ids.draw(), key[-1], program.batch)
    ledger = merge_ledgers(_own(given.ledger, key) for given in inputs)
    outer = running.set(task)
    try:
        data = _evaluate(expression, program, task, inputs)
        value = [_encode_buckets(data, program, task)] if program.buckets else program.format.encode(data)
    finally:
        running.reset(outer)
    ledger[key] = (task.token, [(c, k, v() if callable(v) else v) for c, k, v in task.notes])
    return Result(value, ledger, task.origin)


def run_shipped(key: TaskKey, catalog: pickles.Catalog, program: bytes, expression: bytes, *inputs: Result) -> Result:
    """Run one task on a cluster. Code is loaded here, where a missing module fails the task and not the worker.

    A failure is returned, not raised: the driver reports it once, and workers would each log it with the user's rows.
    """
    with pickles.using(catalog):
        try:
            return _failed(inputs) or run_task(key, pickle.loads(program), pickle.loads(expression), *inputs)
        except Exception as error:
            trace = error.trace if isinstance(error, UserCodeError) else "".join(traceback.format_exception(error))
            return Result(None, {}, failure=(_portable(error), trace))


def run_barrier(key: TaskKey, ids: Ids, *inputs: Result) -> Result:
    """Collect a wide shuffle's map sides, so that each of its readers has one dependency.

    Their ledgers stay here, in one note, and the readers' ledgers grow by one entry.
    """
    if failed := _failed(inputs):
        return failed
    ledger = merge_ledgers(_own(given.ledger, key) for given in inputs)
    return Result([given.value[0] for given in inputs], {key: (ids.draw(), [(FOLDED, None, pickle.dumps(ledger))])})


def unfold(ledger: Ledger) -> Iterator[Ledger]:
    """A ledger, and all those that barriers have folded into it."""
    yield ledger
    for _, notes in ledger.values():
        if notes and notes[0][0] == FOLDED:
            yield from unfold(pickle.loads(notes[0][2]))


def merge_ledgers(ledgers: Iterable[Ledger], into: Ledger | None = None) -> Ledger:
    """Join ledgers, or raise `DivergedTask`."""
    merged = {} if into is None else into
    for ledger in ledgers:
        for key, entry in ledger.items():
            if merged.setdefault(key, entry)[0] != entry[0]:
                raise DivergedTask(f"task {key[0]} ran twice, and both of its results were used.")
    return merged


def _own(ledger: Ledger, key: TaskKey) -> Ledger:
    """Results held from an earlier scope, such as a cached RDD's, have had their notes counted."""
    return {other: entry for other, entry in ledger.items() if other[1] == key[1]}


def _evaluate(expression: Expression, program: Program, task: Task, inputs: Sequence[Result]) -> Any:
    if isinstance(expression, Read):
        task.origin = inputs[expression.at].origin
        return expression.format.decode(inputs[expression.at].value)
    if isinstance(expression, Gather):
        buckets = [sent[expression.bucket] for at in expression.inputs for sent in inputs[at].value]
        task.origin = None
        return expression.format.concat([expression.format.decode(_fetch(bucket, task)) for bucket in buckets])
    children = [_evaluate(child, program, task, inputs) for child in expression.children]
    return program.functions[expression.function](task, expression.argument, *children)


def _encode_buckets(buckets: Sequence[Any], program: Program, task: Task) -> list[Any]:
    encoded = [program.format.encode(bucket) for bucket in buckets]
    if not (size_of(encoded) > _DIRECT_BYTES if program.spills is None else program.spills):
        return encoded
    pieces = [pickle.dumps(bucket, 5) for bucket in encoded]
    name = task.write("shuffle", b"".join(pieces), durable=False)
    task.note(SCRATCH, None, name)
    spilled, start = [], 0
    for piece in pieces:
        spilled.append(Spilled(name, start, start + len(piece)))
        start += len(piece)
    return spilled


def _fetch(bucket: Any, task: Task) -> Any:
    return pickle.loads(task.batch.storage.read(*bucket)) if isinstance(bucket, Spilled) else bucket


def _failed(inputs: Sequence[Result]) -> Result | None:
    return next((given for given in inputs if given.failure), None)


def _portable(error: Exception) -> Exception:
    """A copy of `error` that the driver can surely unpickle."""
    if isinstance(error, DStreamError) or type(error).__module__ == "builtins":
        with contextlib.suppress(Exception):
            return pickle.loads(pickle.dumps(error))
    return RuntimeError(f"{type(error).__name__}: {error}")
