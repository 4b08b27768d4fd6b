"""What a task does on a worker: evaluate a tree of fused steps, and return the result with its ledger.

A ledger lists every execution that went into a result, by task, with the token that the execution drew and its notes.
Dask reruns lost tasks, and a function need not be deterministic. Two tokens for one task mean that some rows came from
one execution and some from another, so rows may be lost or doubled, and the whole attempt is discarded.
"""

import contextlib
import pickle
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dstream.core import codes
from dstream.core.clock import Ids
from dstream.core.errors import DivergedTask
from dstream.core.task import BatchInfo, Note, Task, running
from dstream.execution import exchange
from dstream.execution.formats import Format, Rows, size_of

TaskKey = tuple[str, str, int, int, int]
"""A name from a bounded set, since schedulers keep names for ever; then scope, graph, stage and partition."""


class Execution(NamedTuple):
    """One run of a task. `worker` is an address, or empty on threads."""

    token: str
    notes: Sequence[Note] = ()
    worker: str = ""
    seconds: float = 0


Ledger = dict[TaskKey, Execution]


class TaskTiming(NamedTuple):
    stage: str
    partition: int
    worker: str
    seconds: float


@dataclass(frozen=True)
class Result:
    """An encoded partition, or a shuffle's map outputs. Only a barrier has a `folded` ledger."""

    value: Any
    ledger: Ledger
    origin: str | None = None
    failure: tuple[Exception, str] | None = None
    folded: Ledger | None = None

    def __sizeof__(self) -> int:
        return 200 * len(self.folded or self.ledger) + size_of(self.value)


class Read(NamedTuple):
    """Decode one of the task's inputs."""

    format: Format
    at: int


class GatherBucket(NamedTuple):
    """Concatenate one bucket from each of some map-side inputs."""

    format: Format
    inputs: Sequence[int]
    bucket: int


class CallFunction(NamedTuple):
    """Call one of the stage's functions."""

    function: int
    argument: Any
    children: Sequence["Expression"]


class Relay(NamedTuple):
    """Pass on the map outputs of all inputs."""


Expression = Read | GatherBucket | CallFunction | Relay


@dataclass(frozen=True)
class Program:
    """What all tasks of a stage share. A map side returns buckets, and if it `spills`, large ones go to a file.

    The driver reads what is `fetched`. Other results are read only by tasks.
    """

    functions: list[Any]
    format: Format
    batch: BatchInfo | None
    ids: Ids
    buckets: bool = False
    spills: bool = False
    fetched: bool = True


@dataclass(frozen=True)
class Lineage:
    """Stands for a partition whose rows do not pickle. Each reader computes them again, as it would in PySpark."""

    program: Program | bytes
    expression: Expression | bytes
    partition: int
    inputs: Sequence[Result]

    @property
    def nbytes(self) -> int:
        """Those of the inputs, which it keeps alive."""
        return sum(size_of(given.value) for given in self.inputs)

    def rows(self) -> Iterator[Any]:
        """The notes of the first execution have counted, so these are dropped."""
        program, expression = _loaded(self.program), _loaded(self.expression)
        task = Task(program.ids.draw(), self.partition, program.batch)
        outer = running.set(task)
        try:
            rows = list(_evaluate(expression, program, task, self.inputs))
        finally:
            running.reset(outer)
        _resolved(task.notes)
        yield from rows


def run_task(
    key: TaskKey, code: Program | bytes, tree: Expression | bytes, *inputs: Result, worker: str = ""
) -> Result:
    """Run one task in this process. On a cluster, its program and expression come pickled."""
    program, expression = _loaded(code), _loaded(tree)
    task, started = Task(program.ids.draw(), key[-1], program.batch), time.perf_counter()
    ledger = merge_ledgers(_own(given.ledger, key) for given in inputs)
    outer = running.set(task)
    value: Any
    try:
        if isinstance(expression, Relay):
            value = exchange.relay(program.format, _map_outputs(inputs), task)
        elif program.buckets:
            value = exchange.send(program.format, _evaluate(expression, program, task, inputs), task, program.spills)
        elif program.fetched or not isinstance(program.format, Rows):
            value = program.format.encode(_evaluate(expression, program, task, inputs))
        else:
            rows, value = list(_evaluate(expression, program, task, inputs)), Lineage(code, tree, key[-1], inputs)
            with contextlib.suppress(Exception):  # An object's own `__reduce__` may raise anything.
                value = program.format.encode(rows)
    finally:
        running.reset(outer)
    ledger[key] = Execution(task.token, _resolved(task.notes), worker, time.perf_counter() - started)
    return Result(value, ledger, task.origin)


def run_barrier(key: TaskKey, ids: Ids, *inputs: Result) -> Result:
    """Collect a wide shuffle's map_outputs, so that each of its readers has one dependency.

    The ledgers are folded away, and each reader's grows by one entry. `run_unfold` takes them to the driver, once.
    """
    if failed := first_failure(inputs):
        return failed
    try:
        folded = merge_ledgers(_own(given.ledger, key) for given in inputs)
    except DivergedTask as error:
        return Result(None, {}, failure=(error, ""))
    return Result(_map_outputs(inputs), {key: Execution(ids.draw())}, folded=folded)


def run_unfold(barrier: Result) -> Result:
    """A barrier's whole ledger. Its own token shows whether the readers saw the same execution of it."""
    return Result(None, {**(barrier.folded or {}), **barrier.ledger}, failure=barrier.failure)


def first_failure(inputs: Sequence[Result]) -> Result | None:
    return next((given for given in inputs if given.failure), None)


def merge_ledgers(ledgers: Iterable[Ledger], into: Ledger | None = None) -> Ledger:
    """Join ledgers, or raise `DivergedTask`."""
    merged = {} if into is None else into
    for ledger in ledgers:
        for key, entry in ledger.items():
            if merged.setdefault(key, entry).token != entry.token:
                raise codes.TASK_DIVERGED(f"task {key[0]} ran twice, and both of its results were used.")
    return merged


def _own(ledger: Ledger, key: TaskKey) -> Ledger:
    """Results persisted in an earlier scope, such as a cached RDD's, have had their notes counted."""
    return {other: entry for other, entry in ledger.items() if other[1] == key[1]}


def _loaded(given: Any) -> Any:
    return pickle.loads(given) if isinstance(given, bytes) else given


def _resolved(notes: Sequence[Note]) -> list[Note]:
    return [(channel, key, value() if callable(value) else value) for channel, key, value in notes]


def _evaluate(expression: Expression, program: Program, task: Task, inputs: Sequence[Result]) -> Any:
    if isinstance(expression, Read):
        task.origin, value = inputs[expression.at].origin, inputs[expression.at].value
        return value.rows() if isinstance(value, Lineage) else expression.format.decode(value)
    if isinstance(expression, GatherBucket):
        task.origin = None
        map_outputs = _map_outputs([inputs[at] for at in expression.inputs])
        return exchange.receive(expression.format, map_outputs, expression.bucket, task)
    assert isinstance(expression, CallFunction)
    children = [_evaluate(child, program, task, inputs) for child in expression.children]
    return program.functions[expression.function](task, expression.argument, *children)


def _map_outputs(inputs: Sequence[Result]) -> list[Any]:
    return [sent for given in inputs for sent in given.value]
