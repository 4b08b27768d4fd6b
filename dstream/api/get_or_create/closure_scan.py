"""What a set-up function can see: the code that it is made of, and the objects that exist before it is called."""

import contextlib
import functools
import hashlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from dstream.core import pickles
from dstream.core.secrets import command_line, is_path
from dstream.core.sources import codes_in
from dstream.graph.captured import CaptureReader, Privacy, Value, bound_values, compiled, global_names, variables

_PLAIN = (int, float, str, bytes, type(None), os.PathLike)


class ClosureScan:
    """Found by following the names in the set-up function, and in the job's own functions that it names.

    `objects` are known by paths that are the same in each run of one program. `version` changes with that code,
    with the command line, with the text that the code reads, and with the values that are bound into the set-up
    function. `private` are the paths of such values that the program does not spell out, which may be secrets.
    """

    def __init__(self, setup: Callable[[], Any]) -> None:
        self.objects: dict[str, Any] = {}
        self._facts: list[object] = [sys.version_info[:2]]
        self._seen: set[int] = set()
        self._values: dict[str, Any] = {}
        self._codes: list[CodeType] = []
        self.modules = {*pickles.job_modules(), str(getattr(getattr(setup, "func", setup), "__module__", None))}
        if _source_file("__main__"):  # A notebook's command line is its kernel's, and differs each time.
            self._facts.append(sys.argv[1:])
        self._visit("setup", setup, is_argument=True)
        reader = self.reader()
        self.private = [path for path, value in self._values.items() if is_private(reader, value, path)]
        self.version = Value(ascii(self._facts)).slow_digest("graph")  # A password may be among them.

    def reader(self, skip: Callable[[Any], bool] = lambda value: False) -> CaptureReader:
        """Tells the values that the program spells out from those that come from elsewhere."""
        reader = CaptureReader(skip, command_line())
        for code in self._codes:
            reader.add_code(code)
        return reader

    def _visit(self, path: str, value: Any, is_argument: bool) -> None:
        if _is_plain(value):
            if is_argument:
                self._facts.append((path, value))
                self._values[path] = value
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
        self._codes.append(code.__code__)
        texts = (text for inner in codes_in(code.__code__) for text in inner.co_consts if isinstance(text, str))
        # A variable that has been set since may now stand where the graph has a default.
        self._facts += [compiled(code.__code__), [text for text in texts if text.isidentifier() and text in os.environ]]
        results = set(variables(code.__code__, "STORE_DEREF", "STORE_GLOBAL"))  # Such as a count of its calls.
        for key, value in bound_values(code).items():
            self._visit(f"{path}.{key}", value, is_argument and key not in results)
        # With no file to compare, as in a notebook, the constants that code reads count as its source.
        unfiled = _source_file(str(code.__module__)) is None
        for name in (name for name in global_names(code.__code__) if name in code.__globals__):
            value = code.__globals__[name]
            counts = unfiled or (isinstance(value, str) and not name.startswith("__") and not is_path(value))
            self._visit(f"{code.__module__}:{name}", value, counts and name not in results)


def is_private(reader: CaptureReader, value: Any, name: str = "") -> bool:
    """Whether any part of a value could be a secret."""
    return any(part.privacy is not Privacy.PUBLIC for part in reader.read(value, name).values())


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
