"""A table as the bytes of a Parquet, CSV, JSON-lines or text file."""

import re
from abc import ABC, abstractmethod

import pyarrow as pa
import pyarrow.compute as pc

from dstream.core import codes
from dstream.expr.database import json_lines, query, quote
from dstream.expr.schemas import format_schema
from dstream.formats.locale import is_number

PUBLISHED = re.compile(r"/part-[0-9a-f]{16}-\d{10}-\d{5}-[^/]+$")
"""How the path of a file that `toFiles` has published ends."""

_FORMULA = r"'*(?:\s*[=+\-@\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}]|[\t\r])"
"""How text begins that a spreadsheet may evaluate. Apostrophes may come first, so that adding one can be undone."""


class FileFormat(ABC):
    """One kind of file. Making one refuses columns that it cannot hold."""

    extension: str

    def __init__(self, schema: pa.Schema) -> None:
        self.schema = schema

    def unfit(self, rows: pa.Table) -> pa.ChunkedArray | None:
        """Which rows would not be read back as they are, if any can be so."""
        return None

    def render(self, rows: pa.Table) -> pa.Table:
        """Row for row, what `encode` takes. It runs once for a task, however many files that writes."""
        return rows

    @abstractmethod
    def encode(self, rendered: pa.Table) -> pa.Buffer:
        """One whole file."""


class Parquet(FileFormat):
    """Snappy, which every reader knows."""

    extension = "parquet"

    def __init__(self, schema: pa.Schema) -> None:
        super().__init__(schema)
        for column in (pa.schema([field]) for field in schema):
            try:
                self.encode(column.empty_table())
            except pa.ArrowException:
                raise codes.UNSUPPORTED_TYPE(
                    f"toFiles cannot write the column {format_schema(column)} to Parquet.",
                    "Cast it to another type first. epoch(...) gives an interval's seconds.",
                ) from None

    def encode(self, rendered: pa.Table) -> pa.Buffer:
        import pyarrow.parquet as pq

        sink = pa.BufferOutputStream()
        # A column of mostly distinct values then gives up its dictionary early, which saves time and space.
        pq.write_table(rendered, sink, dictionary_pagesize_limit=min(max(rendered.num_rows, 8 << 10), 64 << 10))
        return sink.getvalue()


class Csv(FileFormat):
    """With a header. Text is always quoted, so that only a null is an empty field."""

    extension = "csv"

    def render(self, rows: pa.Table) -> pa.Table:
        plain = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean, _is_text)
        spelled = [quote(field.name) for field in self.schema if not any(test(field.type) for test in plain)]
        casts = ", ".join(f"{name}::varchar AS {name}" for name in spelled)
        rows = query(f"SELECT * REPLACE ({casts}) FROM t", t=rows) if spelled else rows
        if rows.num_columns == 1 and rows[0].null_count:  # Readers skip an empty line, so the row would be lost.
            return pa.table([pc.fill_null(rows[0].cast(pa.string()), "")], rows.column_names)
        return rows

    def encode(self, rendered: pa.Table) -> pa.Buffer:
        import pyarrow.csv

        sink = pa.BufferOutputStream()
        pyarrow.csv.write_csv(rendered, sink)
        return sink.getvalue()


class SpreadsheetCsv(Csv):
    """An apostrophe comes before any name or text that a spreadsheet would take for a formula."""

    def render(self, rows: pa.Table) -> pa.Table:
        rendered = super().render(rows)
        columns = [
            _escaped(column) if _is_text(column.type) and not is_number(field.type) else column
            for field, column in zip(self.schema, rendered.columns, strict=True)
        ]
        return pa.table(columns, _escaped(pa.array(rendered.column_names)).to_pylist())


def unescaped(texts: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """The texts of a `SpreadsheetCsv` file, as they were given to it."""
    return pc.replace_substring_regex(texts, f"^'({_FORMULA})", r"\1")


def _escaped(texts: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    return pc.replace_substring_regex(texts, f"^({_FORMULA})", r"'\1")


class Lines(FileFormat):
    """A line for each value of the one rendered column."""

    def encode(self, rendered: pa.Table) -> pa.Buffer:
        empty, newline = (pa.scalar(text, pa.large_string()) for text in ("", "\n"))
        lines = pc.binary_join_element_wise(rendered[0].cast(pa.large_string()).combine_chunks(), empty, newline)
        return lines.buffers()[2].slice(0, pc.sum(pc.binary_length(lines)).as_py())


class Json(Lines):
    """An object for each row."""

    extension = "json"

    def render(self, rows: pa.Table) -> pa.Table:
        return pa.table({"line": json_lines(rows)})


class Text(Lines):
    """The values of one text column."""

    extension = "txt"

    def __init__(self, schema: pa.Schema) -> None:
        super().__init__(schema)
        if len(schema) != 1 or not _is_text(schema.types[0]):
            raise codes.INVALID_SCHEMA(
                f'toFiles with format="text" needs one varchar column, not ({format_schema(schema)}).',
                "Make one first, with select(\"concat_ws(' ', a, b) AS value\"), or choose another format.",
            )

    def unfit(self, rows: pa.Table) -> pa.ChunkedArray:
        return pc.fill_null(pc.match_substring_regex(rows[self.schema.names[0]], r"[\r\n]"), True)


FORMATS: dict[str, type[FileFormat]] = {"parquet": Parquet, "csv": Csv, "json": Json, "text": Text}


def _is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)
