"""Topological order, without recursion, for graphs of any depth."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def inputs_first(roots: Iterable[T], inputs: Callable[[T], Iterable[T]]) -> list[T]:
    """Everything that `roots` reach, each after its inputs and otherwise in the order given.

    >>> inputs_first("d", {"d": "bc", "b": "a", "c": "a", "a": ""}.get)
    ['a', 'b', 'c', 'd']
    """
    order: list[T] = []
    seen: set[T] = set()
    stack = [(item, False) for item in reversed(list(roots))]
    while stack:
        item, expanded = stack.pop()
        if expanded:
            order.append(item)
        elif item not in seen:
            seen.add(item)
            stack.append((item, True))
            stack.extend((other, False) for other in reversed(list(inputs(item))))
    return order
