"""The loops that run users' functions over a partition, on a worker: `loop(task, step, index, rows, *functions)`.

An error names the step and the row that raised it, and a `StopIteration` from user code is an error like any other.

Neighbouring row steps, and the combiner after them, are fused into one Python loop with no generator between them.
Users' functions are called just as nested generators would call them: on the same rows, in the same order, and no
sooner. The loop's source is made of the fixed lines below; nothing of the user's is ever in it. Each step guards all
that follows it, and an error that a later step has claimed passes through `blame` unchanged.
"""

import enum
import functools
import itertools
import operator
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from dstream.core.errors import NO_ROW, blame
from dstream.core.task import Task
from dstream.rdd import bytecode

Rows = Iterable[Any]
Function = Callable[..., Any]

_ABSENT = object()

_MOST_STEPS = 6
"""Python nests at most 20 blocks, and a step takes up to two."""

_COMBINE = """\
key, value = {{row}}
total = find(key, absent)
if total is not absent:
    totals[key] = {}
else:
    totals[key] = value if create is None else create(value)"""

_GROUP = """\
key, value = {row}
if key in totals:
    totals[key].append(value)
else:
    totals[key] = [value]"""


class Kind(enum.Enum):
    """A step's source, which makes `out` from `row`. The last four end a loop, and fill `totals` instead."""

    MAP = "{out} = {fn}({row})"
    PAIR = "{out} = {row}, {fn}"
    KEY_BY = "{out} = {fn}({row}), {row}"
    MAP_VALUES = "{out} = {row}[0], {fn}({row}[1])"
    FILTER = "if {fn}({row}):\n    {out} = {row}"
    FLAT_MAP = "for {out} in {fn}({row}):"
    FLAT_MAP_VALUES = "for item in {fn}({row}[1]):\n    {out} = {row}[0], item"
    UNFLATTENED = "{out} = {fn}({row})\n{out} = {out} if type({out}) is list else drawn(task, {name}, {out}, {row})"
    COMBINE = _COMBINE.format("{fn}(total, value)")
    ADD = _COMBINE.format("total + value")
    COUNT = "totals[{row}] = find({row}, 0) + {fn}"
    GROUP = _GROUP

    def __call__(self, task: Task, step: str, index: int, rows: Rows, fn: Function) -> Rows:
        """The loop of a row step, which only adds the step to a chain."""
        chain, last = Chain.of(task, rows), RowStep(self, step, fn)
        if self is Kind.MAP and (constant := bytecode.paired_with(fn)):
            last = RowStep(Kind.PAIR, step, *constant)  # It cannot fail and has no effects, so it need not be called.
        return Chain(task, chain.source, (*chain.steps, last))


class RowStep(NamedTuple):
    """`fn` is the user's function; for `PAIR`, the constant that the function would pair each row with.

    `COUNT` stands for a `PAIR` with an `int` and then `ADD`.
    """

    kind: Kind
    name: str
    fn: Any = None


class Chain:
    """The rows that `steps` make of `source`. It is read once, unless a later step takes it over first."""

    def __init__(self, task: Task, source: Iterable[Any], steps: Sequence[RowStep]) -> None:
        self.task, self.source, self.steps = task, source, steps

    @classmethod
    def of(cls, task: Task, rows: Iterable[Any]) -> "Chain":
        """`rows` as a chain that has room for another step."""
        return rows if type(rows) is cls and len(rows.steps) < _MOST_STEPS else cls(task, rows, ())

    def __iter__(self) -> Iterator[Any]:
        rows: Iterator[Any]
        if self.steps and (last := self.steps[-1]).kind is Kind.FLAT_MAP:  # No Python code need touch a list's items.
            rows = itertools.chain.from_iterable(self.run((*self.steps[:-1], last._replace(kind=Kind.UNFLATTENED))))
        else:
            rows = self.run(self.steps) if self.steps else iter(self.source)
        self.source, self.steps = rows, ()
        return rows

    def run(self, steps: Sequence[RowStep], totals: Any = None, create: Function | None = None) -> Any:
        """Pass the source through `steps`. The last fills `totals`, if given; otherwise the rows are yielded."""
        loop = _compiled(tuple(step.kind for step in steps), totals is None)
        return loop(self.task, self.source, totals, create, *(part for step in steps for part in step[1:]))


def drawn(task: Task, step: str, rows: Iterable[Any], source: object) -> Iterator[Any]:
    """The `rows` that `step` made of `source`, which may fail as they are read."""
    try:
        yield from rows
    except Exception as error:
        blame(step, error, source, task.origin)


@functools.lru_cache(maxsize=256)
def _compiled(kinds: tuple[Kind, ...], yields: bool) -> Callable[..., Any]:
    body = [f"yield row{len(kinds)}"] if yields else []
    for at, kind in reversed(list(enumerate(kinds))):
        own = kind.value.format(row=f"row{at}", out=f"row{at + 1}", name=f"name{at}", fn=f"fn{at}").splitlines()
        guarded = own + (_indented(body) if own[0].endswith(":") else body)
        given = f"(row{at}, fn{at})" if kind is Kind.COUNT else f"row{at}"
        handler = f"    blame(name{at}, error, {given}, task.origin)"
        body = ["try:", *_indented(guarded), "except Exception as error:", handler]
    parameters = ", ".join(f"name{at}, fn{at}" for at in range(len(kinds)))
    start = [] if yields else ["find, absent = totals.get, object()"]
    lines = [f"def loop(task, rows, totals, create, {parameters}):"]
    lines += _indented([*start, "for row0 in rows:", *_indented(body)])
    names: dict[str, Any] = {"blame": blame, "drawn": drawn}
    # A file name within the package keeps these frames out of the traceback that the user is shown.
    exec(compile("\n".join(lines), f"{__file__}:loop", "exec"), names)
    return names["loop"]


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def call(task: Task, step: str, fn: Function, *args: Any) -> Rows:
    """The rows of `fn(*args)`, which is called at once, whether or not anyone reads them."""
    try:
        rows = fn(*args)
    except Exception as error:
        blame(step, error, origin=task.origin)
    return rows if type(rows) is list else drawn(task, step, rows, NO_ROW)


def indexed(task: Task, step: str, index: int, rows: Rows, fn: Function) -> Rows:
    """The rows of `fn(index, iterator of rows)`."""
    return call(task, step, fn, index, iter(rows))


def combined(task: Task, step: str, index: int, rows: Rows, merge: Function, create: Function | None = None) -> Rows:
    """A pair for each key, in order of first appearance. Without `create`, a key's first value starts its total."""
    chain, totals = Chain.of(task, rows), dict[Any, Any]()
    steps = [*chain.steps, RowStep(Kind.ADD if merge is operator.add else Kind.COMBINE, step, merge)]
    match chain.steps:
        case [*earlier, RowStep(Kind.PAIR, _, term)] if type(term) is int and create is None and bytecode.adds(merge):
            steps = [*earlier, RowStep(Kind.COUNT, step, term)]
    chain.run(steps, totals, create)
    return totals.items()


def grouped(task: Task, step: str, index: int, rows: Rows) -> Rows:
    """`(key, list of values)` for each key, both in order of appearance."""
    chain, groups = Chain.of(task, rows), dict[Any, list[Any]]()
    chain.run([*chain.steps, RowStep(Kind.GROUP, step)], groups)
    return groups.items()


def folded(task: Task, step: str, index: int, rows: Rows, fn: Function, start: Function | None = None) -> list[Any]:
    """One row: the fold of the partition from `start()`. Without `start`, from its first row, if it has one."""
    rows = iter(rows)
    total = next(rows, _ABSENT) if start is None else start()
    for row in rows:
        try:
            total = fn(total, row)
        except Exception as error:
            blame(step, error, row, task.origin)
    return [] if total is _ABSENT else [total]


def size(rows: Iterable[Any]) -> int:
    """How many rows there are, without keeping them."""
    return sum(1 for _ in rows)


def pipe(words: list[str], env: dict[str, str], check: bool, rows: Iterable[Any]) -> Iterator[str]:
    """The lines that a program prints when it is given the rows as lines."""
    # Through a file, so that earlier steps run, and fail, on the task's own thread, and no pipe can fill up.
    with tempfile.TemporaryFile() as spool:
        spool.writelines(str(row).rstrip("\n").encode() + b"\n" for row in rows)
        spool.seek(0)
        with subprocess.Popen(words, stdin=spool, stdout=subprocess.PIPE, env=env) as program:
            try:
                yield from (line.removesuffix(b"\n").decode() for line in program.stdout or ())
            except BaseException:
                program.kill()
                raise
    if check and program.returncode:
        raise RuntimeError(f"{words[0]} exited with status {program.returncode}.")
