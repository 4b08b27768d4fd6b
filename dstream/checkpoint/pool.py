"""Keeps a wide job's commits small: entries that last from commit to commit are written once, in a pool file.

A commit's `pooled` lists `[place, pieces]`, where `place` is the path of a list under `steps`, and a piece
`[start, end, more]` stands for that range of the pool's items followed by the items `more`.
A pool is a file like any other to the cleaner, so a commit may use only a new one or that of the commit before it.
"""

import dataclasses
import json
from collections.abc import Iterator, Sequence

from dstream.checkpoint.records import Commit, Json, encode
from dstream.core.task import Task

_LEAST_BYTES = 8 << 10


class Pool:
    """The pool file in use, as one driver knows it."""

    def __init__(self) -> None:
        self._name: str | None = None
        self._index: dict[str, int] = {}
        self._seen: set[str] = set()
        self._repeated_bytes = 0

    def pack(self, commit: Commit, previous: Commit | None, task: Task) -> tuple[Commit, dict[str, Json]]:
        """The commit with the name of its pool, and the fields to write for it."""
        steps = {name: dict(vars(saved)) for name, saved in commit.steps.items()}
        lists = [(place, items, [json.dumps(item) for item in items]) for place, items in _lists(steps)]
        lasting = {
            t: item for _, items, texts in lists for t, item in zip(texts, items, strict=True) if t in self._seen
        }
        self._seen = {text for *_, texts in lists for text in texts}
        size = sum(map(len, lasting))
        if size < _LEAST_BYTES or previous is None or previous.pool != self._name:
            self._name, self._index, self._repeated_bytes = None, {}, 0
        if size < _LEAST_BYTES:
            return commit, vars(commit)
        # A new pool is written once doing without it has cost as much as it will.
        self._repeated_bytes += sum(len(text) for text in lasting if text not in self._index)
        if self._repeated_bytes >= size:
            self._name = task.write("pool", encode({"items": list(lasting.values())}))
            self._index, self._repeated_bytes = {text: at for at, text in enumerate(lasting)}, 0
        pooled = [(place, self._pieces(items, texts)) for place, items, texts in lists]
        for place, _ in pooled:
            _put(steps, place, None)
        commit = dataclasses.replace(commit, pool=self._name)
        return commit, {**vars(commit), "steps": steps, "pooled": pooled}

    def _pieces(self, items: list[Json], texts: list[str]) -> list[list[Json]]:
        pieces: list[list[Json]] = [[0, 0, []]]
        for item, text in zip(items, texts, strict=True):
            at, last = self._index.get(text), pieces[-1]
            if at is None:
                last[2].append(item)
            elif at == last[1] and not last[2]:
                last[1] += 1
            else:
                pieces.append([at, at + 1, []])
        return pieces


def unpack(fields: dict[str, Json], items: Sequence[Json]) -> None:
    """Put the pool's `items` back into a commit's decoded fields."""
    for place, pieces in fields.pop("pooled"):
        _put(fields["steps"], place, [item for start, end, more in pieces for item in (*items[start:end], *more)])


def _lists(steps: dict[str, Json]) -> Iterator[tuple[list[str], list[Json]]]:
    """Manifests, ledgers, a window's batches, and names of files."""
    for name, step in steps.items():
        value = step["value"]
        members = [(["value", key], value[key]) for key in value] if isinstance(value, dict) else [(["value"], value)]
        for path, items in [(["files"], step["files"]), *members]:
            if isinstance(items, list) and items and isinstance(path[-1], str):
                yield [name, *path], items


def _put(steps: dict[str, Json], place: list[str], items: list[Json] | None) -> None:
    """A step's value is copied, since the driver goes on using it."""
    name, field, *key = place
    steps[name][field] = {**steps[name][field], key[0]: items} if key else items
