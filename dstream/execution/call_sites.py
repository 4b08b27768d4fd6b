"""Which node of a job made each dataset, so that a stage of one batch can be found among the stages of another."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple


class CallSite(NamedTuple):
    """The `node`, by its position in the graph, had made `repeat` datasets of this `name` before this one."""

    node: int
    name: str
    repeat: int


_current: ContextVar[tuple[int, Counter[str]] | None] = ContextVar("call site", default=None)


@contextlib.contextmanager
def made_by(node: int) -> Iterator[None]:
    """The datasets that this thread makes meanwhile are that node's."""
    outer = _current.set((node, Counter()))
    try:
        yield
    finally:
        _current.reset(outer)


def next_site(name: str) -> CallSite | None:
    """The site of a dataset that is being made; `None` outside any node."""
    if (current := _current.get()) is None:
        return None
    node, made = current
    made[name] += 1
    return CallSite(node, name, made[name] - 1)
