"""A batch DataFrame as a folder of files. They are staged in a hidden folder, and moved once every task has ended."""

import contextlib
import functools
import os
import posixpath
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dstream.connectors.files.sink.partitions import folders_of
from dstream.core import codes
from dstream.core.storage import Storage
from dstream.core.task import Task
from dstream.execution.formats import ROWS, materialize
from dstream.spark.errors import analysis
from dstream.spark.queries.file_sink import spelled
from dstream.spark.queries.options import Options
from dstream.spark.relations.building import dataset_of
from dstream.spark.relations.selection import only_shown
from dstream.spark.sql.dataframe import DataFrame

_STAGING = "_temporary"


def write_files(frame: DataFrame, format: str, path: str, mode: str, partition_by: list[str], options: Options) -> None:
    """To overwrite is to delete every file that was there, or with a dynamic mode those of the partitions written."""
    setting = frame.sparkSession.conf.get("spark.sql.sources.partitionOverwriteMode")
    is_dynamic = options.text("partitionOverwriteMode", setting).lower() == "dynamic" and bool(partition_by)
    if len({name.lower() for name in frame.columns}) < len(frame.columns):
        raise analysis(
            codes.DUPLICATE_COLUMN, f"Files cannot have two columns of one name: {', '.join(frame.columns)}."
        )
    folder, (frame, columns, lines) = Storage(path), spelled(frame, format, partition_by, options)
    if mode in ("error", "ignore") and folder.exists(""):
        if mode == "error":
            raise analysis(codes.OUTPUT_EXISTS, f"{folder.url} exists.", 'Use mode("append") or mode("overwrite").')
        return
    relation, staging = only_shown(frame._relation), f"{_STAGING}/{uuid.uuid4()}"
    encode, extension = (lines.encode, lines.extension) if lines else (_parquet, "snappy.parquet")
    stage = functools.partial(_stage, folder, staging, frame.columns, columns, encode, extension)
    try:
        parts = frame.sparkSession.sparkContext.engine.collect(dataset_of(relation).map("write", stage, ROWS))
        moves = [move for part in parts for move in part]
        replaced = _files(folder) if mode == "overwrite" else []
        written = {posixpath.dirname(final) for _, final in moves}
        folder.publish(moves)
        _delete(folder, [name for name in replaced if not is_dynamic or posixpath.dirname(name) in written])
        folder.write("_SUCCESS", b"")
    finally:
        _delete(folder, [f"{staging}/{name}" for name in folder.list(staging)], staging)


def _files(folder: Storage) -> list[str]:
    with folder.guard():
        return [path[len(folder.root) + 1 :] for path, _ in folder.walk(lambda name: name == _STAGING)]


def _delete(folder: Storage, names: Sequence[str], *emptied: str) -> None:
    """Delete files, and the folders within that this leaves empty."""
    folder.delete(names)
    for name in sorted({*emptied, *map(posixpath.dirname, names)}, reverse=True) if folder.local else ():
        with contextlib.suppress(OSError):
            while name:
                os.rmdir(folder.path(name))
                name = posixpath.dirname(name)


def _parquet(rows: pa.Table) -> pa.Buffer:
    import pyarrow.parquet as pq

    pq.write_table(rows, sink := pa.BufferOutputStream())
    return sink.getvalue()


def _stage(
    folder: Storage,
    staging: str,
    names: Sequence[str],
    columns: Sequence[str],
    encode: Callable[[pa.Table], Any],
    extension: str,
    task: Task,
    index: int,
    data: Any,
) -> list[tuple[str, str]]:
    """Even with no rows, the first task writes a file, which keeps the schema."""
    rows, moves = materialize(data).rename_columns(names), []
    groups = {"": rows} if rows.num_rows or not index else {}
    if columns:
        places = folders_of(rows, columns, case_folds=False)
        if places.null_count:
            raise codes.WRITE_FAILED(
                "a value of partitionBy cannot be a folder's name.", "Partition by shorter values."
            )
        rows = rows.drop_columns(columns)
        groups = {place: rows.filter(pc.equal(places, place)) for place in places.unique().to_pylist()}
    for place, own in groups.items():
        name = f"part-{index:05}-{uuid.uuid4()}-c000.{extension}"
        folder.write(f"{staging}/{name}", memoryview(encode(own)))
        moves.append((f"{staging}/{name}", place + name))
    return moves
