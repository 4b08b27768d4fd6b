"""What a function's bytecode proves about it: that it is pure, that it is a run of simple operations, or that it adds.

Each answer rests on a list of what is known to be harmless. An instruction that is not listed, such as one that a new
release of Python brings, makes the function opaque. It is then called for every row, so only speed is lost.
"""

import dis
import functools
import inspect
import operator
from types import CodeType, FunctionType, MethodDescriptorType
from typing import Any, NamedTuple

PLAIN = frozenset({str, int, float, bool, type(None)})

# Of lists, sets and dicts, these name only `count`, `index` and `get`. Those left out can reach code of the user's.
_METHODS = {name for name in vars(str) if name[0] != "_"} - {"encode", "format", "format_map"} | {"get"}
_BUILTINS = (abs, all, any, bool, chr, float, int, len, max, min, ord, round, sorted, str, sum, tuple)
_CALLABLES = frozenset(map(id, _BUILTINS))
_IDLE = frozenset({"RESUME", "NOP", "PRECALL", "EXTENDED_ARG", "NOT_TAKEN", "COPY_FREE_VARS"})
_ATTRIBUTES = frozenset({"LOAD_METHOD", "LOAD_ATTR"})
_CONSTANTS = frozenset({"LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST"})
_HARMLESS = (
    *("LOAD_FAST", "STORE_FAST", "UNPACK_SEQUENCE", "RETURN_VALUE"),
    *("POP_TOP", "COPY", "SWAP", "PUSH_NULL", "KW_NAMES", "POP_JUMP_", "JUMP_IF_", "JUMP_FORWARD"),
    *("BINARY_SUBSCR", "BINARY_SLICE", "COMPARE_OP", "CONTAINS_OP", "TO_BOOL", "UNARY_NOT", "UNARY_NEGATIVE"),
    *("BUILD_TUPLE", "BUILD_SLICE", "BUILD_STRING", "FORMAT_", "CONVERT_VALUE"),
)
"""Prefixes, since releases differ in such endings as `LOAD_FAST_BORROW`. None of these changes an object."""

_MOST_ITEMS = 1 << 16
"""A larger collection is not looked through, since every task would pay for that, however few its rows."""

_SUMS = ((lambda a, b: a + b).__code__.co_code, (lambda a, b: b + a).__code__.co_code)


class Method(NamedTuple):
    """`row.name(*arguments)`."""

    name: str
    arguments: tuple[Any, ...] = ()


class Item(NamedTuple):
    """`row[at]`."""

    at: Any


class Pair(NamedTuple):
    """`(row, value)`."""

    value: Any


Operation = Method | Item | Pair


def adds(fn: Any) -> bool:
    """Whether `fn` gives the sum of two `int`s, and does nothing else.

    >>> adds(operator.add), adds(lambda x, y: x + y), adds(lambda x, y: x + x)
    (True, True, False)
    """
    return fn is operator.add or ((code := _code_of(fn, 2)) is not None and code.co_code in _SUMS)


def operations(fn: Any) -> tuple[Operation, ...] | None:
    """What `fn` does to its argument, if that is only one operation after another, with constants.

    >>> operations(lambda line: (line.split(",")[2], 1))
    (Method(name='split', arguments=(',',)), Item(at=2), Pair(value=1))
    """
    return None if (code := _code_of(fn, 1)) is None else _operations(code)


def is_pure(fn: Any) -> bool:
    """Whether `fn` has no effects, and gives equal results for equal rows that hold only built-in values.

    That lasts for as long as no other code changes the variables and collections that it reads.

    >>> common = {"a", "the"}
    >>> is_pure(lambda word: word.lower() not in common), is_pure(lambda word: common.add(word))
    (True, False)
    """
    if id(fn) in _CALLABLES or method_of(fn):
        return True
    if (code := _code_of(fn, 1)) is None or (names := _globals_read(code)) is None:
        return False
    try:
        outer = [fn.__globals__[name] if name in fn.__globals__ else fn.__builtins__[name] for name in names]
        outer += [cell.cell_contents for cell in fn.__closure__ or ()]
    except (KeyError, ValueError):  # It reads a variable that is not set.
        return False
    return all(id(value) in _CALLABLES or _is_data(value) for value in outer)


def method_of(fn: Any) -> Method | None:
    """What a function such as `str.split` does to a `str`."""
    is_of_str = type(fn) is MethodDescriptorType and fn.__objclass__ is str
    return Method(fn.__name__) if is_of_str and fn.__name__ in _METHODS else None


def _code_of(fn: Any, arguments: int) -> CodeType | None:
    """The code of a plain function whose only parameters are so many positional ones."""
    if type(fn) is not FunctionType or type(fn.__globals__) is not dict:
        return None
    code = fn.__code__
    has_others = code.co_kwonlyargcount or code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    return code if code.co_argcount == arguments and not has_others else None


def _is_data(value: Any) -> bool:
    if type(value) not in (tuple, list, set, frozenset, dict):
        return type(value) in PLAIN
    parts = [value, value.values()] if type(value) is dict else [value]
    return len(value) <= _MOST_ITEMS and all(PLAIN.issuperset(map(type, part)) for part in parts)


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [found for found in dis.get_instructions(code) if found.opname not in _IDLE]


@functools.lru_cache(maxsize=1024)
def _globals_read(code: CodeType) -> tuple[str, ...] | None:
    """`None` unless every instruction is harmless."""
    instructions = _instructions(code)
    if not all(map(_is_harmless, instructions)):
        return None
    return tuple(found.argval for found in instructions if found.opname == "LOAD_GLOBAL")


def _is_harmless(found: dis.Instruction) -> bool:
    if found.opname in _ATTRIBUTES:
        return found.argval in _METHODS
    if found.opname == "BINARY_OP":
        return not found.argrepr.endswith("=")  # `+=` changes a list.
    if found.opname in _CONSTANTS:
        return type(found.argval) is slice or _is_data(found.argval)
    return found.opname in ("CALL", "CALL_KW", "LOAD_GLOBAL", "LOAD_DEREF") or found.opname.startswith(_HARMLESS)


@functools.lru_cache(maxsize=1024)
def _operations(code: CodeType) -> tuple[Operation, ...] | None:
    first, *rest = _instructions(code)
    if first.opname not in ("LOAD_FAST", "LOAD_FAST_BORROW") or first.arg != 0:
        return None
    done: list[Operation] = []
    name, constants = None, list[Any]()
    for found in rest:
        is_idle, has_operand = name is None and not constants, name is None and len(constants) == 1
        if found.opname == "RETURN_VALUE" and is_idle:
            return tuple(done)
        if found.opname in _ATTRIBUTES and found.argval in _METHODS and is_idle:
            name = found.argval
            continue
        if found.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(found.argval) in PLAIN:
            constants.append(found.argval)
            continue
        if found.opname == "CALL" and name is not None and found.arg == len(constants):
            done.append(Method(name, tuple(constants)))
        elif (found.opname == "BINARY_SUBSCR" or (found.opname, found.argrepr) == ("BINARY_OP", "[]")) and has_operand:
            done.append(Item(*constants))
        elif (found.opname, found.arg) == ("BUILD_TUPLE", 2) and has_operand:
            done.append(Pair(*constants))
        else:
            return None
        name, constants = None, []
    return None
