"""Joins and set operations. Each tags its inputs' values, shuffles their union, and then looks at one key at a time.

Inputs that are already partitioned alike are not shuffled again.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Self

from dstream.core.task import Task
from dstream.rdd import loops
from dstream.rdd.base import Function, RDDBase
from dstream.rdd.keyed import KeyedSteps, ResultIterable
from dstream.rdd.partitions import checked, union_of
from dstream.rdd.placement import portable_hash

_NO_MATCH = (None,)


class JoinSteps(KeyedSteps):
    """Steps over the keys of several RDDs."""

    def join(self, other: RDDBase, numPartitions: int | None = None) -> Self:
        """`(key, (left, right))` for every two pairs with equal keys.

        >>> sc.parallelize([("a", 1), ("b", 2)]).join(sc.parallelize([("a", "x")])).collect()
        [('a', (1, 'x'))]
        """
        return self._match("join", [other], numPartitions, itertools.product)

    def leftOuterJoin(self, other: RDDBase, numPartitions: int | None = None) -> Self:
        """`join`, with `None` on the right for keys that `other` lacks.

        >>> sc.parallelize([("b", 2)]).leftOuterJoin(sc.parallelize([("a", "x")])).collect()
        [('b', (2, None))]
        """
        return self._match("leftOuterJoin", [other], numPartitions, lambda a, b: itertools.product(a, b or _NO_MATCH))

    def rightOuterJoin(self, other: RDDBase, numPartitions: int | None = None) -> Self:
        """`join`, with `None` on the left for keys that this RDD lacks.

        >>> sc.parallelize([("b", 2)]).rightOuterJoin(sc.parallelize([("a", "x")])).collect()
        [('a', (None, 'x'))]
        """
        return self._match("rightOuterJoin", [other], numPartitions, lambda a, b: itertools.product(a or _NO_MATCH, b))

    def fullOuterJoin(self, other: RDDBase, numPartitions: int | None = None) -> Self:
        """`join`, with `None` on whichever side lacks the key.

        >>> sorted(sc.parallelize([("b", 2)]).fullOuterJoin(sc.parallelize([("a", "x")])).collect())
        [('a', (None, 'x')), ('b', (2, None))]
        """
        return self._match(
            "fullOuterJoin", [other], numPartitions, lambda a, b: itertools.product(a or _NO_MATCH, b or _NO_MATCH)
        )

    def cogroup(self, other: RDDBase, numPartitions: int | None = None) -> Self:
        """For each key of either RDD, its values in each.

        >>> sc.parallelize([("a", 1), ("a", 2)]).cogroup(sc.emptyRDD()).collect()
        [('a', (ResultIterable([1, 2]), ResultIterable([])))]
        """
        return self._match("cogroup", [other], numPartitions, _side_by_side)

    def groupWith(self, other: RDDBase, *others: RDDBase) -> Self:
        """`cogroup` for any number of RDDs.

        >>> pairs = sc.parallelize([("a", 1)])
        >>> pairs.groupWith(pairs, pairs).mapValues(len).collect()
        [('a', 3)]
        """
        return self._match("groupWith", [other, *others], None, _side_by_side)

    def subtractByKey(self, other: RDDBase, numPartitions: int | None = None) -> Self:
        """The pairs whose keys `other` lacks.

        >>> sc.parallelize([("a", 1), ("b", 2)]).subtractByKey(sc.parallelize([("a", 9)])).collect()
        [('b', 2)]
        """
        return self._match("subtractByKey", [other], numPartitions, lambda ours, theirs: () if theirs else ours)

    def subtract(self, other: RDDBase, numPartitions: int | None = None) -> Self:
        """The rows that `other` lacks, repeats included.

        >>> sc.parallelize([1, 1, 2]).subtract(sc.parallelize([2])).collect()
        [1, 1]
        """
        return self._as_keys("subtract", self).subtractByKey(self._as_keys("subtract", other), numPartitions).keys()

    def intersection(self, other: RDDBase) -> Self:
        """The rows that both RDDs have, once each.

        >>> sc.parallelize([1, 2, 2]).intersection(sc.parallelize([2, 3])).collect()
        [2]
        """
        left, right = self._as_keys("intersection", self), self._as_keys("intersection", other)
        return left._match("intersection", [right], None, lambda a, b: a[:1] if b else ()).keys()

    def _as_keys(self, method: str, rdd: RDDBase) -> Self:
        return self._wrap(checked(rdd)._whole(method, lambda rows: zip(rows, itertools.repeat(None)))._dataset)

    def _match(self, method: str, others: Sequence[RDDBase], num_partitions: int | None, emit: Function) -> Self:
        """Pair each key with every item of `emit(its values here, its values in each of the others)`."""
        sides: list[RDDBase] = [self, *map(checked, others)]
        tagged = [
            rdd._pipe(method, functools.partial(_tagged, side), keeps_keys=True) for side, rdd in enumerate(sides)
        ]
        finish = functools.partial(_by_side, len(sides), emit)
        return self._wrap(union_of(tagged))._group(
            method, num_partitions, portable_hash, loops.values_flattened, finish
        )


def _tagged(side: int, task: Task, step: str, index: int, rows: Iterable[Any]) -> Iterable[Any]:
    return loops.values_mapped(task, step, index, rows, lambda value: (side, value))


def _by_side(count: int, emit: Function, tagged: list[tuple[int, Any]]) -> Iterable[Any]:
    sides: list[list[Any]] = [[] for _ in range(count)]
    for side, value in tagged:
        sides[side].append(value)
    return emit(*sides)


def _side_by_side(*sides: list[Any]) -> list[tuple[ResultIterable, ...]]:
    return [tuple(map(ResultIterable, sides))]
