"""Writes rows as a table's Parquet files, one for each partition, on a worker."""

import json
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any
from urllib.parse import quote as percent_encode

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.checkpoint.records import Json
from dstream.core.hashing import with_hash
from dstream.core.matching import group_rows
from dstream.core.storage import Storage
from dstream.core.task import Task

_NULL_FOLDER = "__HIVE_DEFAULT_PARTITION__"


def write_files(storage: Storage, rows: pa.Table, partition_by: Sequence[str], task: Task) -> Iterator[Json]:
    """What the log needs to know of each file."""
    import pyarrow.parquet as pq

    for values, part in _partitions(rows, partition_by):
        pq.write_table(part, buffer := pa.BufferOutputStream(), store_schema=False)
        folders = (f"{_escaped(name)}={_escaped(value or _NULL_FOLDER)}/" for name, value in values.items())
        data, name = buffer.getvalue(), f"{''.join(folders)}part-{task.batch.job}-{task.unique_name('parquet')}"
        storage.write(name, memoryview(data))
        file = {"path": name, "size": data.size, "time_ms": task.batch.time_ms, "stats": _statistics(part)}
        yield {**file, "partition": values} if values else file


def add_action(file: Json) -> Json:
    """A written file as an entry of the log."""
    return {
        "path": percent_encode(file["path"], safe="/="),
        "partitionValues": file.get("partition", {}),
        "size": file["size"],
        "modificationTime": file["time_ms"],
        "dataChange": True,
        "stats": file["stats"],
    }


def _partitions(rows: pa.Table, columns: Sequence[str]) -> Iterator[tuple[dict[str, str | None], pa.Table]]:
    if not columns:
        yield {}, rows
        return
    order, begins = group_rows(with_hash(rows.select(columns), columns), columns)
    starts, data = np.flatnonzero(begins), rows.drop_columns(columns).take(order)
    keys = rows.select(columns).take(order[starts]).to_pylist()
    for key, start, end in zip(keys, starts, [*starts[1:], len(order)], strict=True):
        yield {name: _as_text(value) for name, value in key.items()}, data.slice(start, end - start)


def _as_text(value: Any) -> str | None:
    """A partition value as the log spells it. A time with a zone says so, or Spark would take it as local."""
    if isinstance(value, datetime):
        return value.isoformat("T" if value.tzinfo else " ", "microseconds").replace("+00:00", "Z")
    if isinstance(value, Decimal):
        return format(value, "f")
    return None if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _escaped(text: str) -> str:
    return percent_encode(text, safe="")


def _statistics(rows: pa.Table) -> str:
    """What lets a reader skip a file. Times are in milliseconds there, so they are rounded outwards."""
    least, greatest = {}, {}
    for field, column in zip(rows.schema, rows.columns, strict=True):
        if column.null_count < len(column) and (pa.types.is_integer(field.type) or pa.types.is_temporal(field.type)):
            low, high = (bound.as_py() for bound in pc.min_max(column).values())
            if pa.types.is_timestamp(field.type):
                if high.year == 9999:
                    continue
                high += timedelta(microseconds=999)
                low, high = (time.isoformat(timespec="milliseconds").replace("+00:00", "Z") for time in (low, high))
            least[field.name], greatest[field.name] = low, high
    nulls = {field.name: rows[field.name].null_count for field in rows.schema if not pa.types.is_nested(field.type)}
    counts = {"numRecords": rows.num_rows, "nullCount": nulls}
    return json.dumps({**counts, "minValues": least, "maxValues": greatest}, default=str)
