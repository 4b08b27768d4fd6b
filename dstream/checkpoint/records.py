"""What plans and commits hold, and how each is written. `docs/checkpoints.md` states the format.

A record is a line `dstream <format> <CRC-32 of the rest>`, then JSON. Reading one runs no code.
"""

import dataclasses
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from dstream.core import codes
from dstream.core.task import Task

FORMAT = 3

Json = Any

GRAPH = "graph"
"""The file in which `getOrCreate` saves a job's graph: a line of JSON, then a pickle. The job can do without it."""

_LEAST_BYTES = 8 << 10


@dataclass(frozen=True)
class Plan:
    """Everything that decides a batch's result, fixed before it runs.

    `inputs` maps a source's name to its `origin`, `range`, `size` and `backlog`. DStream steps run only at a `tick`.
    `flush` empties buffers; `finish` closes every window and seals the checkpoint. Steps in `resets` start afresh.
    `clock_ms` is what the machine's clock said.
    """

    batch: int
    time_ms: int
    zero_ms: int
    inputs: dict[str, Json] = field(default_factory=dict)
    watermarks: dict[str, int] = field(default_factory=dict)
    tick: bool = True
    flush: bool = False
    finish: bool = False
    resets: list[str] = field(default_factory=list)
    clock_ms: int = 0


@dataclass(frozen=True)
class Saved:
    """One step in a commit.

    `role`, `base` (its default name), `origins` and `traits` (its fingerprints) let an edited job recognise the step;
    `signature` says what its `value` means; `files` are those that `value` needs. A `disposable` step may be dropped
    unasked.
    """

    role: str
    base: str
    origins: list[str]
    traits: list[str]
    signature: Json
    value: Json
    files: list[str]
    disposable: bool


@dataclass(frozen=True)
class Commit:
    """The whole of a job after one batch.

    `oldest` is the oldest retained batch. `merges` are the ids of compactions still running, whose files a later commit
    may name. `rejected_files` are staged until the batch is published. The plan's inputs for the sources in `dropped`
    were not read, since the user had them planned afresh. `pool` is a file that holds part of the commit's own text.
    `digests` sum up the rows given to each sink that had any. In a savepoint's first commit, `author` is the job that
    made it, whose receipts it may hold. `resets` are the steps that the batch started afresh.
    `clock` lets a restart notice a jump of the machine's clock, and `sinks` a sink that has missed batches.
    """

    batch: int
    time_ms: int
    zero_ms: int
    epoch: int
    oldest: int
    sealed: bool
    steps: dict[str, Saved]
    accumulators: dict[str, str]
    merges: list[str]
    rejected_files: list[str]
    progress: dict[str, Json]
    dropped: list[str] = field(default_factory=list)
    pool: str | None = None
    digests: dict[str, Json] = field(default_factory=dict)
    author: str | None = None
    resets: list[str] = field(default_factory=list)
    clock: Json = None
    sinks: Json = None

    @property
    def files(self) -> set[str]:
        """The files that the state after this batch needs."""
        return {name for saved in self.steps.values() for name in saved.files} | ({self.pool} if self.pool else set())


def encode(record: Plan | Commit | dict[str, Json]) -> bytes:
    body = json.dumps(record, default=vars, separators=(",", ":")).encode() + b"\n"
    return b"dstream %d %08x\n" % (FORMAT, zlib.crc32(body)) + body


def decode(data: bytes, where: str) -> dict[str, Json]:
    """The fields of a record, or a `CheckpointError` that names `where` it is."""
    header = re.match(rb"dstream (\d+) ([^\n]*)\n", data)
    if header and int(header[1]) > FORMAT:
        raise codes.CHECKPOINT_TOO_NEW(
            f"{where} has checkpoint format {int(header[1])}, and this release reads formats up to {FORMAT}.",
            "Upgrade with: pip install --upgrade dask-dstream",
        )
    if not header or header[2] != b"%08x" % zlib.crc32(data[header.end() :]):
        raise codes.CHECKPOINT_CORRUPT(
            f"{where} is damaged: it does not match its checksum.", "Restore it from a copy."
        )
    return json.loads(data[header.end() :])


def encode_graph(header: dict[str, Json], pickled: bytes) -> bytes:
    """The file's bytes, with a checksum of both parts."""
    return json.dumps({**header, "crc32": _checksum(header, pickled)}).encode() + b"\n" + pickled


def decode_graph(data: bytes | None) -> tuple[dict[str, Json], bytes] | None:
    """The two parts; `None` if the file is missing or damaged, or is from before it had a checksum."""
    line, _, pickled = (data or b"").partition(b"\n")
    try:
        header = json.loads(line)
    except ValueError:
        return None
    return (header, pickled) if header.pop("crc32", None) == _checksum(header, pickled) else None


def _checksum(header: dict[str, Json], pickled: bytes) -> int:
    return zlib.crc32(pickled, zlib.crc32(json.dumps(header).encode()))


class Pool:
    """Keeps a wide job's commits small: entries that last from commit to commit are written once, in a pool file.

    A commit's `pooled` lists `[place, pieces]`, where `place` is the path of a list under `steps`, and a piece
    `[start, end, more]` stands for that range of the pool's items followed by the items `more`.
    A pool is a file like any other to the cleaner, so a commit may use only a new one or that of the commit before it.
    """

    def __init__(self) -> None:
        self._name: str | None = None
        self._index: dict[str, int] = {}
        self._seen: set[str] = set()
        self._repeated_bytes = 0

    def pack(self, commit: Commit, previous: Commit | None, task: Task) -> tuple[Commit, dict[str, Json]]:
        """The commit with the name of its pool, and the fields to write for it."""
        steps = {name: dict(vars(saved)) for name, saved in commit.steps.items()}
        lists = [(place, items, [json.dumps(item) for item in items]) for place, items in _lists(steps)]
        entries = (entry for _, items, texts in lists for entry in zip(texts, items, strict=True))
        lasting = {text: item for text, item in entries if text in self._seen}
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
