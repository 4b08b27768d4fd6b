"""Joins and set operations. Each tags its inputs' values, shuffles their union, and then looks at one key at a time.

Inputs that are already partitioned alike are not shuffled again.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from dstream.core.task import Task
from dstream.rdd import keyed, loops
from dstream.rdd.loops import Function
from dstream.rdd.partitions import union_of
from dstream.rdd.placement import portable_hash

if TYPE_CHECKING:
    from dstream.rdd.rdd import RDD

NO_MATCH = (None,)
"""The values of the side of an outer join that lacks the key."""


def match(method: str, sides: Sequence["RDD"], num_partitions: int | None, emit: Function) -> "RDD":
    """Pair each key with every item of `emit(*its values in each of the sides)`."""
    tagged = [rdd._pipe(method, functools.partial(_tagged, side), keeps_keys=True) for side, rdd in enumerate(sides)]
    finish = functools.partial(_by_side, len(sides), emit)
    return keyed.group(
        sides[0]._wrap(union_of(tagged)), method, num_partitions, portable_hash, loops.values_flattened, finish
    )


def as_keys(method: str, rdd: "RDD") -> "RDD":
    """Pair each row with `None`."""
    return rdd._wrap(rdd._whole(method, lambda rows: zip(rows, itertools.repeat(None)))._dataset)


def cogrouped(*sides: list[Any]) -> list[tuple[keyed.ResultIterable, ...]]:
    """The one value that `cogroup` has for a key."""
    return [tuple(map(keyed.ResultIterable, sides))]


def _tagged(side: int, task: Task, step: str, index: int, rows: Iterable[Any]) -> Iterable[Any]:
    return loops.values_mapped(task, step, index, rows, lambda value: (side, value))


def _by_side(count: int, emit: Function, tagged: list[tuple[int, Any]]) -> Iterable[Any]:
    sides: list[list[Any]] = [[] for _ in range(count)]
    for side, value in tagged:
        sides[side].append(value)
    return emit(*sides)
