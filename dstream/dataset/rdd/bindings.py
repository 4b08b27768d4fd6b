"""Fixes what a function's outer variables refer to, at the moment when PySpark would pickle that function.

Jobs rely on it without knowing: in `for k in ks: total += rdd.map(lambda x: x * k)`, each step must keep its own `k`.
Only the bindings are copied, never the objects, so the cost does not depend on the data.
"""

import contextlib
import dis
import functools
import sys
from types import CellType, CodeType, FunctionType
from typing import Any

_MODULE_NAMES = ("__name__", "__package__", "__file__", "__builtins__")


class _Rebinds(Exception):
    """A function assigns to an outer variable, which code that we cannot see may read."""


def bound(*functions: Any) -> list[Any]:
    """Copies that later assignments to outer variables do not reach. If any makes such assignments, the originals.

    >>> k = 1
    >>> [times] = bound(lambda x: x * k)
    >>> k = 2
    >>> times(5)
    5
    """
    copies: dict[Any, Any] = {}
    try:
        return [_bind(fn, copies) for fn in functions]
    except _Rebinds:
        return list(functions)


def _bind(fn: Any, copies: dict[Any, Any]) -> Any:
    if not isinstance(fn, FunctionType) or not _travels_by_value(fn):
        return fn
    if fn in copies:
        return copies[fn]
    names = _globals_read(fn.__code__)
    if names is None:
        raise _Rebinds
    used = [name for name in names if name in fn.__globals__]
    if not used and not fn.__closure__:
        return fn
    scope = {name: value for name in _MODULE_NAMES if (value := fn.__globals__.get(name)) is not None}
    cells = tuple(CellType() for _ in fn.__closure__ or ())
    copy = copies[fn] = FunctionType(fn.__code__, scope, fn.__name__, fn.__defaults__, cells)
    copy.__kwdefaults__, copy.__qualname__, copy.__dict__ = fn.__kwdefaults__, fn.__qualname__, fn.__dict__
    scope.update((name, _bind(fn.__globals__[name], copies)) for name in used)
    for cell, original in zip(cells, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            cell.cell_contents = _bind(original.cell_contents, copies)
    return copy


def _travels_by_value(fn: FunctionType) -> bool:
    """A library's functions are pickled by name, and go on seeing their module."""
    return "<" in fn.__qualname__ or fn.__module__ == "__main__" or fn.__module__ not in sys.modules


@functools.lru_cache(maxsize=4096)
def _globals_read(code: CodeType) -> frozenset[str] | None:
    """The global names that `code` reads; `None` if it assigns to any outer variable, or may read any at all."""
    names = set()
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation == "STORE_GLOBAL" or (operation == "STORE_DEREF" and name in code.co_freevars):
            return None
        if operation in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.add(name)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            if (more := _globals_read(inner)) is None:
                return None
            names |= more
    return None if names & {"globals", "eval", "exec"} else frozenset(names)
