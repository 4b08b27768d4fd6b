"""Writing an RDD as a folder of part files.

Each execution of a task writes a hidden file of its own, and the driver moves in those whose results were used, so a
task may run twice, even at once. `_SUCCESS` comes last. A folder that exists is refused, unless an earlier attempt at
this very batch made it: that batch must be able to run again.
"""

import bz2
import contextlib
import functools
import gzip
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from dstream.core import codes, pickles
from dstream.core.storage import Location, Storage
from dstream.core.task import Task
from dstream.execution.dataset import current_scope
from dstream.rdd import loops
from dstream.rdd.reading import Options

if TYPE_CHECKING:
    from dstream.rdd.rdd import RDD

_STAGING, _OWNER, _DONE = ".staging", ".batch", "_SUCCESS"
_CODECS: dict[str, tuple[str, Callable[[bytes], bytes]]] = {
    "GzipCodec": (".gz", functools.partial(gzip.compress, compresslevel=6, mtime=0)),
    "BZip2Codec": (".bz2", bz2.compress),
}


def save_text(rdd: "RDD", path: Location, compression_codec_class: str | None, storage_options: Options) -> None:
    """Write a line for each row, compressed by the codec that has this Hadoop class name."""
    codec = _CODECS.get(compression_codec_class.rpartition(".")[2]) if compression_codec_class else ("", bytes)
    if codec is None:
        raise codes.UNSUPPORTED_FEATURE(f"{compression_codec_class} is not available.", f"Use {' or '.join(_CODECS)}.")
    suffix, pack = codec

    def encode(rows: Iterable[Any]) -> bytes:
        return pack(b"".join([(row if isinstance(row, bytes) else str(row).encode()) + b"\n" for row in rows]))

    save(rdd, "saveAsTextFile", Storage(path, storage_options), encode, suffix)


def save(rdd: "RDD", method: str, folder: Storage, encode: loops.Function | None = None, suffix: str = "") -> list[str]:
    """Write the folder, and return the names of its parts. By default each is a pickled list of rows."""

    def stage(task: Task, step: str, index: int, rows: Iterable[Any]) -> list[tuple[str, str]]:
        [data] = loops.call(task, step, lambda: [encode(rows) if encode else pickles.dumps(list(rows))])
        folder.write(staged := f"{_STAGING}/{task.token}-{index}", data)
        return [(staged, f"part-{index:05}{suffix}")]

    staging = rdd._pipe(method, stage)
    _claim(folder, staging._dataset.scope)
    try:
        moves = staging._rows()
        folder.delete([_DONE, *(name for name in folder.list() if name.startswith("part-"))])
        folder.publish(moves)
    finally:
        folder.delete(f"{_STAGING}/{name}" for name in folder.list(_STAGING))
        if folder.local:
            with contextlib.suppress(OSError):  # Only an empty folder goes, and a repeated task may still be writing.
                os.rmdir(folder.path(_STAGING))
                os.rmdir(folder.path(""))
    parts = [final for _, final in moves]
    if not set(parts) <= set(folder.list()):
        raise codes.OUTPUT_MISSING(
            f"the workers' files are not at {folder.url}.", "Use a path that all machines share."
        )
    folder.write(_DONE, b"")
    return parts


def _claim(folder: Storage, inherited: Any) -> None:
    """Refuse a folder that is taken. In a batch, leave a mark by which a later attempt knows it."""
    scope = next((scope for scope in (current_scope.get(), inherited) if scope and scope.open), None)
    batch = f"{_OWNER}-{scope.batch.job}-{scope.batch.number}-" if scope else ""
    if folder.exists("") and not (folder.fs.isdir(folder.path("")) and _is_left_over(folder.list(), batch, scope)):
        raise codes.OUTPUT_EXISTS(f"{folder.url} already exists.", "Write to a new folder, or delete that one first.")
    if scope:
        folder.write(batch + scope.name, b"")


def _is_left_over(names: list[str], batch: str, scope: Any) -> bool:
    """Whether a folder holds only what a failed save, or an earlier attempt at this batch, has left."""
    if scope is None or names == [_STAGING]:
        return names == [_STAGING]
    return not names or (any(name.startswith(batch) for name in names) and batch + scope.name not in names)
