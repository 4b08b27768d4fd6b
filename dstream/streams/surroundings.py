"""What a set-up function can see: the code that it is made of, and the objects that exist before it is called."""

import contextlib
import dis
import functools
import hashlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from dstream.core import pickles
from dstream.dataset.functions import fingerprint

_PLAIN = (int, float, str, bytes, type(None), os.PathLike)


class Surroundings:
    """Found by following the names in the set-up function, and in the job's own functions that it names.

    `objects` are known by paths that are the same in each run of one program. `version` changes with that code,
    with the command line, and with the values that are bound into the set-up function.
    """

    def __init__(self, setup: Callable[[], Any]) -> None:
        self.objects: dict[str, Any] = {}
        self._facts: list[object] = [sys.version_info[:2]]
        self._seen: set[int] = set()
        self.modules = {*pickles.job_modules(), str(getattr(getattr(setup, "func", setup), "__module__", None))}
        if _source_file("__main__"):  # A notebook's command line is its kernel's, and differs each time.
            self._facts.append(sys.argv[1:])
        self._visit("setup", setup, is_argument=True)
        self.version = hashlib.sha256(repr(self._facts).encode()).hexdigest()[:16]

    def _visit(self, path: str, value: Any, is_argument: bool) -> None:
        if _is_plain(value):
            self._facts += [(path, value)] if is_argument else []
            return
        if id(value) in self._seen or isinstance(value, ModuleType):
            return
        self._seen.add(id(value))
        if isinstance(value, FunctionType | type):
            if value.__module__ in self.modules:
                self._visit_code(path, value, is_argument)
        elif isinstance(value, functools.partial):
            for name, part in [("func", value.func), *enumerate(value.args), *value.keywords.items()]:
                self._visit(f"{path}.{name}", part, is_argument)
        elif isinstance(value, MethodType):
            self._visit(f"{path}.self", value.__self__, is_argument=False)
            self._visit(f"{path}.func", value.__func__, is_argument)
            for name, part in getattr(value.__self__, "__dict__", {}).items():
                self._visit(f"{path}.self.{name}", part, is_argument=False)
        else:
            self.objects[path] = value

    def _visit_code(self, path: str, code: FunctionType | type, is_argument: bool) -> None:
        if isinstance(code, type):
            for name, member in vars(code).items():
                if isinstance(member, FunctionType):
                    self._visit(f"{path}.{name}", member, is_argument=False)
            return
        self._facts.append(fingerprint(SimpleNamespace(__code__=code.__code__)))  # Its values are judged below.
        bound = dict(enumerate(code.__defaults__ or ())) | (code.__kwdefaults__ or {})
        for name, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                bound[name] = cell.cell_contents
        results = set(_variables(code.__code__, "STORE_DEREF", "STORE_GLOBAL"))  # Such as a count of its calls.
        for key, value in bound.items():
            self._visit(f"{path}.{key}", value, is_argument and key not in results)
        # With no file to compare, as in a notebook, the constants that code reads count as its source.
        unfiled = _source_file(str(code.__module__)) is None
        for name in sorted(set(_variables(code.__code__, "LOAD_GLOBAL", "LOAD_NAME")) & code.__globals__.keys()):
            self._visit(f"{code.__module__}:{name}", code.__globals__[name], unfiled and name not in results)


def checksums(modules: Iterable[str]) -> dict[str, str | None]:
    """A digest of each module's source file, if it has one, wherever the program has been moved."""
    files = {module: _source_file(module) for module in modules}
    return {module: file and hashlib.sha256(Path(file).read_bytes()).hexdigest() for module, file in files.items()}


def _source_file(module: str) -> str | None:
    file = getattr(sys.modules.get(module), "__file__", None)
    if module not in sys.modules:  # Set-up imports it.
        with contextlib.suppress(ImportError, ValueError):
            file = getattr(importlib.util.find_spec(module), "origin", None)
    return file if file and os.path.isfile(file) else None


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else isinstance(value, _PLAIN)


def _variables(code: CodeType, *operations: str) -> Iterator[str]:
    """The names that `code`, and the functions inside it, use in those ways."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in operations)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _variables(inner, *operations)
