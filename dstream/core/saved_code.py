"""Functions within saved data, such as the lambda of a `defaultdict` that is a key's state.

Bytecode can crash any Python but the one that compiled it. So it is saved with that Python's version and, where it can
be found, its source. Another Python compiles the source, or else refuses it.
"""

import __future__

import ast
import contextlib
import dis
import functools
import importlib.util
import marshal
import re
import sys
import weakref
from collections.abc import Iterator
from types import CodeType
from typing import Any

from dstream.core import codes, sources
from dstream.core.errors import StateMismatch

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_MANGLED = re.compile(r"\b__\w+(?<!__)\b")
_PRELUDE = {"MAKE_CELL", "COPY_FREE_VARS", "RETURN_GENERATOR", "POP_TOP", "EXTENDED_ARG"}
_ENDINGS = ("RETURN_VALUE", "RETURN_CONST", "RERAISE", "RAISE_VARARGS", "JUMP_BACKWARD")

_loaded_sources: weakref.WeakKeyDictionary[CodeType, str | None] = weakref.WeakKeyDictionary()


class ForeignBytecode(StateMismatch):
    """Saved data holds a function that another version of Python has compiled."""

    code = "PYTHON_MISMATCH"


@functools.lru_cache(maxsize=1024)
def reduce_code(code: CodeType) -> tuple[Any, ...]:
    source = _loaded_sources[code] if code in _loaded_sources else _source_of(code)
    known_as = (code.co_name, code.co_filename, code.co_freevars)
    return load_code, (_PYTHON, importlib.util.MAGIC_NUMBER, marshal.dumps(code), source, *known_as)


@functools.lru_cache(maxsize=1024)
def load_code(
    python: str, magic: bytes, compiled: bytes, source: str | None, name: str, file: str, free: tuple[str, ...]
) -> CodeType:
    """Saved state calls this by name, so it cannot move."""
    code = marshal.loads(compiled) if magic == importlib.util.MAGIC_NUMBER else None
    if code is None or any(isinstance(constant, CodeType) for constant in code.co_consts):
        code = _compile(source, name, file, free) or code
    if code is None:
        raise _refusal(name, f"Python {python}")
    _loaded_sources[code] = source
    return code


def load_legacy_code(*fields: Any) -> CodeType:
    """Formats 1 and 2 have the arguments of `CodeType`, and no version, so the instructions themselves must tell."""
    if not _is_native(fields[6]):
        raise _refusal(fields[11], "another version of Python")
    return CodeType(*fields)


@contextlib.contextmanager
def saved_by(holder: str, way_on: str) -> Iterator[None]:
    """Have a refusal say what holds the function, and how to go on without it."""
    try:
        yield
    except ForeignBytecode as error:
        cause, remedy, *_ = str(error).split("\n  ")
        raise codes.PYTHON_MISMATCH(cause.replace("the checkpoint", holder), f"{remedy}\n  {way_on}") from None


def in_step(name: str) -> contextlib.AbstractContextManager[None]:
    """`saved_by` a step."""
    return saved_by(f'step "{name}"', f"Or start it afresh: --reset {name if ' ' not in name else repr(name)}")


def _refusal(name: str, python: str) -> ForeignBytecode:
    return ForeignBytecode(
        f"the checkpoint holds the function {name} as bytecode from {python}, which Python {_PYTHON} cannot run.",
        "Use the Python that saved it. To upgrade, first have the job replace that value with plain data, or with an "
        "object of a class from the top level of a module.\n"
        "  Or start its step afresh with --reset NAME. `dstream inspect` lists the names.",
    )


def _source_of(code: CodeType) -> str | None:
    """The file may have been edited since it was imported, so it must still compile to this very code."""
    definition = sources.definition_of(code)
    if definition is None or code not in _codes_of(sources.text_of(code.co_filename)):
        return None
    source = ast.unparse(definition)
    return None if _MANGLED.search(source) else source  # Such a name means something else outside its class.


@functools.lru_cache(maxsize=16)
def _codes_of(text: str) -> frozenset[CodeType]:
    module = compile(text, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    return frozenset(sources.codes_in(module))


def _compile(source: str | None, name: str, file: str, free: tuple[str, ...]) -> CodeType | None:
    """Within a function that has the variables of its closure. Nothing is run.

    The functions that it makes may join the state, so their sources are noted too.
    """
    if source is None:
        return None
    scope = f"global {name}" if name.isidentifier() and name not in free else "pass"
    tree: Any = ast.parse(f"def _({', '.join(free)}): {scope}")
    try:
        tree.body[0].body += ast.parse(source).body
        text, file = ast.unparse(tree), file if file.startswith("<saved from ") else f"<saved from {file}>"
        module = compile(text, file, "exec", __future__.annotations.compiler_flag, dont_inherit=True)
    except SyntaxError:  # A newer Python has saved it.
        return None
    [outer] = (code for code in module.co_consts if isinstance(code, CodeType))
    for inner in sources.codes_in(outer):
        if definition := sources.definition_of(inner, text):
            _loaded_sources[inner] = ast.unparse(definition)
    found = [code for code in outer.co_consts if isinstance(code, CodeType) and code.co_name == name]
    return found[-1] if found and found[-1].co_freevars == free else None


def _is_native(bytecode: bytes) -> bool:
    """Versions number the operations differently, and follow each with different amounts of empty cache."""
    sizes = vars(dis)["_inline_cache_entries"]
    names, at = [], 0
    while at < len(bytecode):
        names.append(name := dis.opname[bytecode[at]])
        cache = 2 * (sizes[bytecode[at]] if isinstance(sizes, list) else sizes.get(name, 0))
        if name == "CACHE" or name not in dis.opmap or bytecode[at + 2 : at + 2 + cache] != bytes(cache):
            return False
        at += 2 + cache
    return next((name for name in names if name not in _PRELUDE), "") == "RESUME" and names[-1].startswith(_ENDINGS)
