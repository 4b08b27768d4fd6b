"""A folder of files as a query's sink. Spark's expressions spell each line, and the native sink publishes the files."""

import functools
import operator
from collections.abc import Callable

import pyarrow as pa

from dstream.api.table import TableStream
from dstream.checkpoint.records import Json
from dstream.connectors.files.sink.formats import Lines
from dstream.connectors.files.sink.sink import FileSink
from dstream.core import codes
from dstream.planner import nodes
from dstream.spark.errors import analysis, unsupported
from dstream.spark.expressions.coercion import parts_of
from dstream.spark.expressions.ddl import backquote
from dstream.spark.queries.decoding import CsvSyntax
from dstream.spark.queries.options import Options
from dstream.spark.sql import functions as F
from dstream.spark.sql import types as T
from dstream.spark.sql.column import Column
from dstream.spark.sql.dataframe import DataFrame

_LINE = "line of the file"
_TIME_FORMATS: dict[T.DataType, tuple[str, str]] = {
    T.DateType(): ("dateFormat", "yyyy-MM-dd"),
    T.TimestampType(): ("timestampFormat", "yyyy-MM-dd'T'HH:mm:ss.SSSXXX"),
    T.TimestampNTZType(): ("timestampNTZFormat", "yyyy-MM-dd'T'HH:mm:ss.SSS"),
}


class Spelled(Lines):
    """Lines that are ready, after any header."""

    def __init__(self, extension: str, header: str | None) -> None:
        super().__init__(pa.schema([(_LINE, pa.string())]))
        self.extension, self._header = extension, header

    def encode(self, rendered: pa.Table) -> pa.Buffer:
        head = pa.table([[] if self._header is None else [self._header]], self.schema.names).cast(rendered.schema)
        return super().encode(pa.concat_tables([head, rendered]))


class _LineSink(FileSink):
    def __init__(self, path: str, schema: pa.Schema, partition_by: list[str], format: Spelled) -> None:
        super().__init__(path, schema, "text", partition_by, None, "append")
        self._format = format

    def recall(self, batch: int, receipts: list[Json]) -> None:
        """Lines of JSON or CSV would be read back as columns."""


def prepare(
    frame: DataFrame, format: str, path: str, partition_by: list[str], options: Options
) -> tuple[DataFrame, Callable[[TableStream], None]]:
    """What the query must compute, and what adds the sink to its stream."""
    stored, folders, lines = spelled(frame, format, partition_by, options)

    def add(rows: TableStream) -> None:
        if lines is None:
            return rows.toFiles(path, format, folders, ifExists="append")
        sink = _LineSink(path, rows.schema, folders, lines)
        rows._output(nodes.Write(rows._plan, sink, "toFiles", sink.screen))
        return None

    return stored, add


def spelled(
    frame: DataFrame, format: str, partition_by: list[str], options: Options
) -> tuple[DataFrame, list[str], Spelled | None]:
    """What files and their folders hold, the columns of the folders, and the format unless it is Parquet."""
    folders = [frame.select(backquote(name)).columns[0] for name in partition_by]
    fields = [field for field in frame.schema if field.name.lower() not in map(str.lower, folders)]
    if not fields:
        raise analysis(codes.INVALID_ARGUMENT, "partitionBy takes every column, which leaves none for the files.")
    places = [F.nullif(_column(name).cast("string"), F.lit("")).alias(name) for name in folders]
    if format == "parquet":
        options.finish("compression truncate header mergeSchema failOnDataLoss")
        stored = frame.select(*(_column(field.name) for field in fields), *places) if places else frame
        return stored, folders, None
    line, header = {"json": _json, "csv": _csv, "text": _text}[format](fields, options)
    if options.text("compression", "none").lower() not in ("none", "uncompressed"):
        raise unsupported(f"the compression of {format} files", "Leave that option out, or write Parquet.")
    options.finish("truncate header failOnDataLoss")
    return frame.select(line.alias(_LINE), *places), folders, Spelled("txt" if format == "text" else format, header)


def _column(name: str) -> Column:
    return F.col(backquote(name))


def _text(fields: list[T.StructField], options: Options) -> tuple[Column, None]:
    if [field.dataType for field in fields] != [T.StringType()]:
        raise analysis(codes.INVALID_SCHEMA, "A text file has one string column.", "Make one with concat_ws.")
    return F.coalesce(_column(fields[0].name), F.lit("")), None


def _json(fields: list[T.StructField], options: Options) -> tuple[Column, None]:
    names = ("timeZone", "ignoreNullFields", *(name for name, _ in _TIME_FORMATS.values()))
    given = {name: value for name in names if (value := options.text(name)) is not None}
    return F.to_json(F.struct(*(_column(field.name) for field in fields)), given or None), None


def _csv(fields: list[T.StructField], options: Options) -> tuple[Column, str | None]:
    syntax, quotes_all = CsvSyntax.of(options, trims=True), options.flag("quoteAll")
    patterns = {kind: options.text(*option) for kind, option in _TIME_FORMATS.items()}
    quote, escape = syntax.quote, syntax.escape or syntax.quote
    marks = [syntax.separator, "\n", "\r", *quote]
    escapes = {escape: escape * 2, quote: escape + quote}

    def cell(field: T.StructField) -> Column:
        kind, value = field.dataType, _column(field.name)
        if parts_of(kind) or kind == T.BinaryType():
            raise analysis(
                codes.UNSUPPORTED_TYPE, f"A CSV file cannot hold {field.name}, which is {kind.simpleString()}."
            )
        text = F.date_format(value, patterns[kind]) if kind in patterns else value.cast("string")
        edges = [r"\A[\x00- ]+"] * syntax.trims_left + [r"[\x00- ]+\z"] * syntax.trims_right
        text = escaped = F.regexp_replace(text, "|".join(edges), "") if edges and kind == T.StringType() else text
        for old, new in escapes.items() if quote else ():
            escaped = F.replace(escaped, F.lit(old), F.lit(new))
        is_quoted = functools.reduce(operator.or_, map(text.contains, marks), F.lit(quotes_all) | (text == ""))
        spelled = F.when(is_quoted, F.concat(F.lit(quote), escaped, F.lit(quote))).otherwise(text)
        return F.coalesce(spelled, F.lit(syntax.null))

    def title(name: str) -> str:
        is_quoted = quotes_all or any(mark in name for mark in marks)
        return quote + "".join(escapes.get(each, each) for each in name) + quote if is_quoted else name

    header = syntax.separator.join(title(field.name) for field in fields) if syntax.has_header else None
    return F.concat_ws(syntax.separator, *map(cell, fields)), header
