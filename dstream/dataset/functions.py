"""Users' functions as steps: a name that shows where each is written, and a guard that names it when it fails."""

import functools
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any

from dstream.core.errors import blame
from dstream.core.task import Task


def step_name(method: str, fn: Any) -> str:
    """Such as `map(parse at job.py:12)`."""
    return f"{method}({function_name(fn)})"


def function_name(fn: Any) -> str:
    """Such as `parse at job.py:12`."""
    fn = _unwrap(fn)
    name, code = getattr(fn, "__name__", type(fn).__name__), getattr(fn, "__code__", None)
    place = f" at {os.path.basename(code.co_filename)}:{code.co_firstlineno}" if code else ""
    return f"{name}{place}"


def fingerprint(fn: Any) -> str:
    """Text that tells functions apart by what they do, not by where they are written."""
    fn = _unwrap(fn)
    cells = [cell.cell_contents for cell in getattr(fn, "__closure__", None) or () if "empty" not in repr(cell)]
    plain = [
        value for value in (*cells, *(getattr(fn, "__defaults__", None) or ())) if isinstance(value, int | float | str)
    ]
    code = getattr(fn, "__code__", None)
    described = (getattr(fn, "__name__", type(fn).__name__), code and _describe(code), plain)
    return hashlib.sha256(repr(described).encode()).hexdigest()[:12]


def guarded(step: str, task: Task, fn: Callable[..., Iterable[Any]], *args: Any) -> Iterator[Any]:
    """The rows of `fn(*args)`, with any error blamed on `step`."""
    try:
        yield from fn(*args)
    except Exception as error:
        blame(step, error, origin=task.origin)


def _unwrap(fn: Any) -> Any:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return fn


def _describe(code: CodeType) -> tuple[Any, ...]:
    constants = [_describe(c) if isinstance(c, CodeType) else c for c in code.co_consts if not isinstance(c, frozenset)]
    return code.co_code, code.co_names, constants
