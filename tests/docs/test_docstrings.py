"""The reference is made from docstrings, so each public one must exist and describe every parameter."""

import dataclasses
import inspect
import re

import pytest

from tools.public_api import MADE_BY_DSTREAM, public_api


def _described(doc):
    section = re.search(r"^Args:\n((?: .*\n?)+)", doc, re.MULTILINE)
    return re.findall(r"^    \**(\w+)(?: \(.*?\))?:", section[1], re.MULTILINE) if section else []


def _fault(doc, function):
    """What is wrong with a docstring, if anything."""
    if not doc:
        return "has no docstring"
    taken = [name for name in inspect.signature(function).parameters if name not in ("self", "cls")] if function else []
    if missing := [name for name in taken if name not in _described(doc)]:
        return f"does not describe {', '.join(missing)}"
    return None


def _ours(member):
    return getattr(member, "__module__", "").startswith("dstream.")


def _docstrings(path, member):
    """The name, docstring and function of a public object, and of each of its public methods and properties."""
    if not inspect.isclass(member):
        yield path, inspect.getdoc(member), member
        return
    doc = inspect.cleandoc(member.__doc__ or "")
    if dataclasses.is_dataclass(member) and doc.startswith(f"{member.__name__}("):
        doc = ""  # It is the signature, which Python gives a dataclass that has no docstring.
    # A constructor's parameters are described by the class that defines it.
    constructor = vars(member).get("__init__")
    yield path, doc, constructor if _ours(constructor) and member.__name__ not in MADE_BY_DSTREAM else None
    for name, found in inspect.getmembers(member):
        function = found.fget if isinstance(found, property) else found
        if not name.startswith("_") and inspect.isroutine(function) and _ours(function):
            yield f"{path}.{name}", inspect.getdoc(found), function


@pytest.mark.parametrize(("path", "member"), public_api().items(), ids=list(public_api()))
def test_docstrings_describe_every_parameter(path, member):
    faults = [f"{name} {fault}" for name, *parts in _docstrings(path, member) if (fault := _fault(*parts))]
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)


def test_a_missing_parameter_is_found():
    def join(self, other, *keys, how):
        pass

    assert _fault(None, join) == "has no docstring"
    assert _fault("Join.\n\nArgs:\n    other: A stream.\n        how: no.", join) == "does not describe keys, how"
    assert _fault("Join.\n\nArgs:\n    other: A stream.\n    *keys: Columns.\n    how: The kind.\n", join) is None
