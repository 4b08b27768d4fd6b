"""Objects through which a program looks at its job, such as models, and how a saved graph finds them again.

A recovered job must use the program's own: with a copy, the program would look at an object that nothing updates.
So the graph holds the path to each, and what set-up has assigned to it. One that has no such path is refused.
"""

import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

from dstream.core import codes, pickles

_DEPTH = 4


class Handle:
    """A subclass notes whether a set-up function has made it, and which of its attributes one has assigned."""

    _made_by_set_up = False
    _assigned_by_set_up: frozenset[str] = frozenset()


class HandlePath(NamedTuple):
    """The path of an object in set-up's closure or the name of a module, and then keys, indexes and attributes."""

    keys: tuple[Any, ...]
    kind: type[Handle]
    assigned: dict[str, Any]

    def follow(self, outside: Mapping[str, Any]) -> Handle:
        """This process's own handle, as set-up would have left it."""
        found: Any = {**_modules(), **outside}
        for key in self.keys:
            found = _parts(found).get(key)
        if not isinstance(found, self.kind):
            raise LookupError(f"the program has no {self.kind.__name__} at {' -> '.join(map(str, self.keys))}")
        vars(found).update(self.assigned)
        return found


def path_to(handle: Handle, outside: Mapping[str, Any]) -> HandlePath | None:
    """`outside` is what set-up can see and has not changed. What it has made itself needs no path, and is copied."""
    for roots in (outside,) if handle._made_by_set_up else (outside, _modules()):
        for keys in _search(handle, roots):
            return HandlePath(keys, type(handle), {name: vars(handle)[name] for name in handle._assigned_by_set_up})
    if handle._made_by_set_up:
        return None
    raise codes.NOT_SERIALIZABLE(
        f"getOrCreate could not find this {type(handle).__name__} again after a restart, so it would miss what the "
        "job does.",
        "Keep it in a variable that the set-up function names, or make it in that function.",
    )


def _modules() -> dict[str, ModuleType]:
    return {name: sys.modules[name] for name in sorted(pickles.job_modules() & sys.modules.keys())}


def _search(handle: Handle, roots: Mapping[str, Any]) -> Iterator[tuple[Any, ...]]:
    """The nearest first."""
    level: list[tuple[tuple[Any, ...], Any]] = [((name,), root) for name, root in roots.items()]
    seen = set(map(id, roots.values()))
    for depth in range(_DEPTH + 1):
        yield from (keys for keys, value in level if value is handle)
        holders, level = level if depth < _DEPTH else [], []
        for keys, holder in holders:
            for key, part in _parts(holder).items():
                if id(part) not in seen and not isinstance(part, str | int | float | ModuleType):
                    seen.add(id(part))
                    level.append(((*keys, key), part))


def _parts(value: Any) -> Mapping[Any, Any]:
    """What an object holds, read without running any of its code. Contexts and streams are set-up's to make."""
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if is_dstreams(value) or not type(value).__dictoffset__:
        return {}
    return dict(vars(value))


def is_dstreams(value: object) -> bool:
    """Whether a value's class is one of dstream's own. A class that was made at run time may have no module."""
    return str(type(value).__module__).startswith("dstream.")
