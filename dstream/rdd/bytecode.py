"""Two shapes of function that a loop can do in place, known by their bytecode.

Bytecode that differs in any way, as a new release of Python's may, is not recognised. The function is then called.
"""

import dis
import functools
import inspect
import operator
from types import CodeType, FunctionType
from typing import Any

_SUM = (lambda a, b: a + b).__code__.co_code


def adds(fn: Any) -> bool:
    """Whether `fn` returns its first argument plus its second, and does nothing else.

    >>> adds(operator.add), adds(lambda x, y: x + y), adds(lambda x, y: x + x)
    (True, True, False)
    """
    return fn is operator.add or (_takes(fn, 2) and fn.__code__.co_code == _SUM)


def paired_with(fn: Any) -> tuple[Any, ...]:
    """`(constant,)` if `fn` is `lambda row: (row, constant)`, or else nothing.

    >>> paired_with(lambda word: (word, 1)), paired_with(lambda word: (1, word))
    ((1,), ())
    """
    return _paired_with(fn.__code__) if _takes(fn, 1) else ()


def _takes(fn: Any, count: int) -> bool:
    """Whether `fn` is a plain function whose only parameters are so many positional ones."""
    if type(fn) is not FunctionType:
        return False
    code = fn.__code__
    has_others = code.co_kwonlyargcount or code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    return code.co_argcount == count and not has_others


@functools.lru_cache(maxsize=1024)
def _paired_with(code: CodeType) -> tuple[Any, ...]:
    match [(found.opname, found.arg, found.argval) for found in dis.get_instructions(code)]:
        case [
            ("RESUME", *_),
            ("LOAD_FAST" | "LOAD_FAST_BORROW", 0, _),
            ("LOAD_CONST" | "LOAD_SMALL_INT", _, constant),
            ("BUILD_TUPLE", 2, _),
            ("RETURN_VALUE", *_),
        ]:
            return (constant,)
    return ()
