"""UDFs as steps: a name that shows where each is written, and its fingerprint."""

import functools
import hashlib
import os
from types import CodeType
from typing import Any

from dstream.core import sources


def step_name(method: str, fn: Any) -> str:
    """Such as `map(parse at job.py:12)`."""
    return f"{method}({function_name(fn)})"


def function_name(fn: Any) -> str:
    """Such as `parse at job.py:12`."""
    fn = _unwrap(fn)
    name, code = getattr(fn, "__name__", type(fn).__name__), getattr(fn, "__code__", None)
    place = f" at {os.path.basename(code.co_filename)}:{code.co_firstlineno}" if code else ""
    return f"{name}{place}"


class Fingerprint(str):
    """Identifies a step by its code alone. `captured` is what the step was given: functions, or other values.

    `legacy` is the fingerprint as formats 1 and 2 had it.
    """

    legacy: str
    captured: dict[str, Any]

    @classmethod
    def of(cls, text: str, legacy: str, /, **captured: Any) -> "Fingerprint":
        """The text, with its attributes."""
        made = cls(text)
        made.legacy, made.captured = legacy, captured
        return made


def code_fingerprint(*functions: Any, method: str | None = None) -> Fingerprint:
    """Tells functions apart by what they do, not by where they are written or by which Python has compiled them."""
    prefix = [method] if method else []
    text, legacy = (" ".join([*prefix, *map(describe, functions)]) for describe in (code_digest, legacy_fingerprint))
    return Fingerprint.of(text, legacy, **{f"function{at}": fn for at, fn in enumerate(functions)})


def given(fingerprint: str, **arguments: Any) -> Fingerprint:
    """A fingerprint with more of the step's arguments, by which it differs from steps that have the same code."""
    return Fingerprint.of(fingerprint, legacy_of(fingerprint), **captured_by(fingerprint), **arguments)


def captured_by(fingerprint: str) -> dict[str, Any]:
    """What a step with this fingerprint was given."""
    return fingerprint.captured if isinstance(fingerprint, Fingerprint) else {}


def legacy_of(fingerprint: str) -> str:
    """A fingerprint as formats 1 and 2 had it."""
    return fingerprint.legacy if isinstance(fingerprint, Fingerprint) else fingerprint


def code_digest(fn: Any) -> str:
    """Of a function's name and source. A library's function is known by name alone, so that it can be upgraded."""
    fn = _unwrap(fn)
    code = getattr(fn, "__code__", None)
    definition = isinstance(code, CodeType) and not sources.is_library(code.co_filename) and sources.definition_of(code)
    described = (getattr(fn, "__name__", type(fn).__name__), sources.outline(definition) if definition else None)
    return hashlib.sha256(ascii(described).encode()).hexdigest()[:12]


def legacy_fingerprint(fn: Any) -> str:
    """What formats 1 and 2 knew a function by. It is compared with their records, and never saved."""
    fn = _unwrap(fn)
    cells = [cell.cell_contents for cell in getattr(fn, "__closure__", None) or () if "empty" not in repr(cell)]
    plain = [
        value for value in (*cells, *(getattr(fn, "__defaults__", None) or ())) if isinstance(value, int | float | str)
    ]
    code = getattr(fn, "__code__", None)
    described = (getattr(fn, "__name__", type(fn).__name__), code and _describe(code), plain)
    return hashlib.sha256(repr(described).encode()).hexdigest()[:12]


def _unwrap(fn: Any) -> Any:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return fn


def _describe(code: CodeType) -> tuple[Any, ...]:
    constants = [_describe(c) if isinstance(c, CodeType) else c for c in code.co_consts if not isinstance(c, frozenset)]
    return code.co_code, code.co_names, constants
