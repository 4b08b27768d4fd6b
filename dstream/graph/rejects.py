"""Rows that a step sets aside. They are staged like output, so each is kept exactly once, with its reason."""

from collections.abc import Sequence
from typing import TypeAlias

import pyarrow as pa

from dstream.core.columns import visible
from dstream.core.task import Task
from dstream.kernel.database import query, quote_all

REJECTS = "rejects"
WARNINGS = "warnings"
UNMATCHED = "unmatched"
"""The channel that counts, by step, the rows for which a join found no partner."""

REASONS = ("malformed", "late", "future", "no time", "error")
SCHEMA = pa.schema([("batch", pa.int64()), *((name, pa.string()) for name in ("reason", "origin", "detail", "record"))])

Texts: TypeAlias = str | Sequence[str] | pa.Array | pa.ChunkedArray


def reject(task: Task, reason: str, origin: Texts, detail: Texts, records: Texts) -> None:
    """Keep `records`, which are text. `origin` and `detail` are one text for all of them, or one each."""
    assert reason in REASONS
    if not (count := len(records)):
        return
    import pyarrow.parquet as pq

    texts = [
        pa.repeat(value, count) if isinstance(value, str) else value for value in (reason, origin, detail, records)
    ]
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table([pa.repeat(task.batch.number, count), *texts], schema=SCHEMA), sink, compression="zstd")
    task.note(REJECTS, reason, (task.write("parquet", memoryview(sink.getvalue())), count))


def warn(task: Task, text: str) -> None:
    """Have the driver show `text`, wherever the task runs. A text that it has shown lately is not repeated."""
    task.note(WARNINGS, text, None)


def reject_rows(task: Task, reason: str, step: str, detail: Texts, rows: pa.Table) -> None:
    """Keep rows of a table, each as a line of JSON."""
    if rows.num_rows:
        columns = rows.select(visible(rows.schema).names)
        records = query(f"SELECT to_json(struct_pack({quote_all(columns.column_names)}))::varchar FROM t", t=columns)[0]
        reject(task, reason, f"{task.origin}, at step {step}" if task.origin else f"step {step}", detail, records)
