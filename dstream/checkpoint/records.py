"""What plans and commits hold, and how each is written. `docs/checkpoints.md` states the format.

A record is a line `dstream <format> <CRC-32 of the rest>`, then JSON. Reading one runs no code.
"""

import json
import re
import zlib
from dataclasses import dataclass, field
from typing import Any

from dstream.core import codes

FORMAT = 3

Json = Any

GRAPH = "graph"
"""The file in which `getOrCreate` saves a job's graph: a line of JSON, then a pickle. The job can do without it."""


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
