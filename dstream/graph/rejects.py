"""Dead letters: the rows that a step rejects. They are staged like output, so each is kept exactly once.

Each call writes one Parquet file, whose metadata says under `form` how its records can be written out again.
"""

import base64
import json
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import pyarrow as pa

from dstream.core.columns import visible
from dstream.core.task import Task
from dstream.expr.database import json_lines

REJECTS = "rejects"
WARNINGS = "warnings"
UNMATCHED = "unmatched"
"""The channel that counts, by step, the rows for which a join found no match."""

REASONS = ("malformed", "late", "future", "no time", "error", "replanned")
SCHEMA = pa.schema([("batch", pa.int64()), *((name, pa.string()) for name in ("reason", "origin", "detail", "record"))])

_ENCODING = {
    "use_dictionary": ["batch", "reason", "detail", "record"],
    "column_encoding": {"origin": "DELTA_BYTE_ARRAY"},  # Origins all differ, but only in their last digits.
    "write_statistics": False,
    "write_page_checksum": True,
}

Texts: TypeAlias = str | Sequence[str] | pa.Array | pa.ChunkedArray


class Form(NamedTuple):
    """What records are written in, and the source or step that is their `place`.

    A source's own records were in the file `name`, in that `encoding`, after a `head` such as a CSV header.
    Rows that had reached a step are JSON, and have a `schema`: Arrow's, in base64.
    """

    format: str = "text"
    place: str = ""
    name: str = ""
    head: str = ""
    encoding: str = "utf-8"
    schema: str | None = None

    @classmethod
    def of(cls, schema: pa.Schema) -> "Form":
        """That of a file of rejected rows."""
        saved = json.loads((schema.metadata or {}).get(b"form", "{}"))
        return cls(**{name: saved[name] for name in cls._fields if name in saved})


def reject(task: Task, reason: str, origin: Texts, detail: Texts, records: Texts, form: Form | None = None) -> None:
    """Keep `records`, which are text. `origin` and `detail` are one text for all of them, or one each."""
    assert reason in REASONS
    if not (count := len(records)):
        return
    import pyarrow.parquet as pq

    texts = [
        pa.repeat(value, count) if isinstance(value, str) else value for value in (reason, origin, detail, records)
    ]
    sink, schema = pa.BufferOutputStream(), SCHEMA.with_metadata({"form": json.dumps((form or Form())._asdict())})
    table = pa.table([pa.repeat(task.batch.number, count), *texts], schema=schema)
    pq.write_table(table, sink, compression="zstd", **_ENCODING)
    task.note(REJECTS, reason, (task.write("parquet", memoryview(sink.getvalue())), count))


def warn(task: Task, text: str) -> None:
    """Have the driver show `text`, wherever the task runs. A text that it has shown lately is not repeated."""
    task.note(WARNINGS, text, None)


def reject_rows(task: Task, reason: str, step: str, detail: Texts, rows: pa.Table) -> None:
    """Keep rows of a table, each as a line of JSON."""
    if rows.num_rows:
        columns = rows.select(visible(rows.schema).names)
        records = json_lines(columns)
        origin = f"{task.origin}, at step {step}" if task.origin else f"step {step}"
        form = Form("json", step, schema=base64.b64encode(columns.schema.serialize()).decode())
        reject(task, reason, origin, detail, records, form)
