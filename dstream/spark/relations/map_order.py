"""The order in which Spark sees the keys of a Python dict, which gives the columns of `agg({...})` theirs."""

import functools
import itertools

_MASK, _LISTED_KEYS = 0xFFFFFFFF, 4


def in_map_order(keys: list[str]) -> list[str]:
    """A dict becomes a Java hash table, and then a Scala map, which is a hash trie unless it is small.

    >>> in_map_order(["n", "*"])
    ['*', 'n']
    """
    if len(keys) <= _LISTED_KEYS:
        return sorted(keys, key=lambda key: (_hash(key) ^ _hash(key) >> 16) & 15)
    return _trie(keys, 0)


def _hash(key: str) -> int:
    return functools.reduce(lambda total, letter: (31 * total + ord(letter)) & _MASK, key, 0)


def _trie(keys: list[str], shift: int) -> list[str]:
    """Five bits choose a branch. The keys that have one to themselves come first."""

    def branch(key: str) -> int:
        mixed = (_hash(key) + ~(_hash(key) << 9)) & _MASK
        mixed ^= mixed >> 14
        mixed = (mixed + (mixed << 4)) & _MASK
        return (mixed ^ mixed >> 10) >> shift & 31

    if len(keys) == 1 or shift >= 32:
        return keys
    groups = [list(group) for _, group in itertools.groupby(sorted(keys, key=branch), branch)]
    return [key for group in sorted(groups, key=lambda group: len(group) > 1) for key in _trie(group, shift + 5)]
