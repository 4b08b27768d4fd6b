"""Finding the source of a function. Unlike its bytecode, that means the same in every version of Python."""

import ast
import functools
import linecache
import os
import re
import site
import sys
import sysconfig
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

Definition = ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef

WORD = re.compile(r"[^\W_]+")

_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        str(Path(__file__).parents[1]),
    )
)
_NO_MEANING = {"ctx", "type_comment", "annotation", "returns", "type_params", "decorator_list"}


def is_library(file: str | None) -> bool:
    """Whether a file is part of Python, dstream or an installed package. Built-in code has no file."""
    return file is None or file.startswith((*_LIBRARIES, "<frozen"))


def text_of(file: str) -> str:
    """A source file or a notebook's cell; empty if Python has not kept it."""
    linecache.checkcache(file)
    return "".join(linecache.getlines(file))


def script() -> list[str]:
    """The file name and checksum of the job's script. A notebook has none, nor has a job that another program runs."""
    file = getattr(sys.modules["__main__"], "__file__", None)
    text = "" if is_library(file) else text_of(str(file))
    return [os.path.basename(str(file)), f"{zlib.crc32(text.encode()):08x}"] if text else []


def definition_of(code: CodeType, text: str | None = None) -> Definition | None:
    """The `def` or `lambda` that `code` was compiled from. Lambdas on one line are told apart by their columns."""
    found = _definitions(text or text_of(code.co_filename)).get((code.co_name, code.co_firstlineno), [])
    if len(found) < 2:
        return found[0] if found else None
    spans = [((line, column), (last, end)) for line, last, column, end in code.co_positions() if end]

    def fit(node: Any) -> tuple[int, tuple[int, int]]:
        start, end = (node.body.lineno, node.body.col_offset), (node.body.end_lineno, node.body.end_col_offset)
        return sum(start <= first and last <= end for first, last in spans), start

    return max(found, key=fit) if spans else None


def outline(definition: Definition) -> str:
    """A definition without its layout, comments, docstring, annotations, defaults and local names.

    >>> one, other = (ast.parse(text).body[0].value for text in ("lambda x: x+1", "lambda row: (row + 1)  # next"))
    >>> outline(one) == outline(other)
    True
    """
    body = [definition.body] if isinstance(definition, ast.Lambda) else definition.body
    own = [node.arg for node in ast.walk(definition.args) if isinstance(node, ast.arg)]
    numbers = {name: number for number, name in enumerate(dict.fromkeys([*own, *_assigned(body)]))}

    def describe(node: Any) -> Any:
        if isinstance(node, list):
            # A constant alone in a statement, such as a docstring, says nothing.
            return [describe(n) for n in node if not (isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant))]
        if isinstance(node, ast.Name | ast.arg):
            name = node.id if isinstance(node, ast.Name) else node.arg
            return numbers.get(name, name)
        if isinstance(node, ast.JoinedStr):  # Some versions leave empty text between the fields.
            return ["f", *(describe(part) for part in node.values if getattr(part, "value", None) != "")]
        if isinstance(node, ast.Constant) or not isinstance(node, ast.AST):
            return ascii(getattr(node, "value", node))
        # A later version may add fields, which are empty for code that an earlier one could run.
        fields = ((name, value) for name, value in ast.iter_fields(node) if name not in _NO_MEANING)
        return type(node).__name__, [(name, describe(value)) for name, value in fields if value]

    return ascii(describe(body))


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the functions inside it."""
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from codes_in(inner)


def _assigned(body: list[Any]) -> Iterator[str]:
    for node in (node for statement in body for node in ast.walk(statement)):
        if isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id


@functools.lru_cache(maxsize=64)
def words_in(text: str) -> frozenset[str]:
    """The words and numbers that source text spells out."""
    return frozenset(WORD.findall(text))


@functools.lru_cache(maxsize=64)
def _definitions(text: str) -> dict[tuple[str, int], list[Definition]]:
    """By name and first line."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):  # The file has been edited since it was imported.
        return {}
    found: dict[tuple[str, int], list[Definition]] = defaultdict(list)
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            found["<lambda>", node.lineno].append(node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            found[node.name, min(part.lineno for part in (node, *node.decorator_list))].append(node)
    return found
