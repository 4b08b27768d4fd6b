"""The arguments of `fileStream`, checked when the job is built."""

import codecs
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from dstream.checkpoint.records import Saved
from dstream.connectors.files.csv_reader import CsvReader
from dstream.connectors.files.files import Files
from dstream.connectors.files.json_reader import JsonReader
from dstream.connectors.files.lines import TextReader
from dstream.connectors.files.parquet_reader import ParquetReader
from dstream.connectors.files.reader import Options, Reader
from dstream.connectors.files.tables import TableSource, saved_schema
from dstream.connectors.metadata import Metadata, metadata_columns
from dstream.core import codes
from dstream.core.durations import Duration, to_us
from dstream.core.settings import whole
from dstream.expr.schemas import SchemaLike, format_schema, parse_schema, schema_option
from dstream.formats.locale import EPOCH_UNITS
from dstream.formats.text_times import check_format, find_zone
from dstream.formats.twin_names import with_distinct_names

_READERS: dict[str, type[Reader]] = {r.format: r for r in (CsvReader, JsonReader, ParquetReader, TextReader)}
_FORMATS_OF = {"encoding": ["csv", "json", "text"], "timestampFormat": ["csv", "json"], "timezone": ["csv", "json"]}


def reader_type(format: str) -> type[Reader]:
    if not isinstance(format, str) or format.lower() not in _READERS:
        raise codes.INVALID_ARGUMENT(f"fileStream has no format {format!r}.", "It reads csv, json, parquet and text.")
    return _READERS[format.lower()]


def make_options(
    format: str, on_bad_record: str, allow_missing: bool, locale: Mapping[str, Any], allow_all_rejected: bool = False
) -> Options:
    """Options without a schema. `locale` has the arguments that only some formats take, by their public names."""
    if on_bad_record not in ("reject", "fail"):
        raise codes.INVALID_ARGUMENT(f'onBadRecord is "reject" or "fail", not {on_bad_record!r}.')
    given = {name: value for name, value in locale.items() if value is not None}
    for name in given:
        if format not in (formats := _FORMATS_OF.get(name, ["csv"])):
            raise codes.INVALID_ARGUMENT(
                f"{name} is an option of {' and '.join(formats)} files, not of {format} files."
            )
    if not isinstance(given.get("header", True), bool):
        raise codes.INVALID_ARGUMENT(f"header is True or False, not {given['header']!r}.")
    delimiter = given.get("delimiter", ",")
    if not (isinstance(delimiter, str) and len(delimiter) == 1 and delimiter.isascii()) or delimiter in '"\r\n\0':
        raise codes.INVALID_ARGUMENT(
            f"delimiter is one ASCII character other than a quote or a line ending, not {delimiter!r}."
        )
    for name in ("quote", "escape"):
        mark = given.get(name, "")
        if not (isinstance(mark, str) and len(mark) <= 1 and mark.isascii()) or mark in ("\r", "\n", delimiter):
            raise codes.INVALID_ARGUMENT(
                f'{name} is one ASCII character other than the delimiter or a line ending, or "", not {mark!r}.'
            )
    if given.get("decimal", ".") not in (".", ","):
        raise codes.INVALID_ARGUMENT(f'decimal is "." or ",", not {given["decimal"]!r}.')
    if "timestampFormat" in given:
        check_format(given["timestampFormat"])
    if "timezone" in given:
        find_zone(given["timezone"])
    return Options(
        fails=on_bad_record == "fail",
        allow_missing=allow_missing,
        allow_all_rejected=allow_all_rejected,
        encoding=_encoding(given.get("encoding", "utf-8")),
        timestamp_format=given.get("timestampFormat"),
        timezone=given.get("timezone"),
        header=given.get("header"),
        delimiter=given.get("delimiter"),
        # Spark spells none as the null character too.
        quote=given["quote"].strip("\0") if "quote" in given else None,
        escape=given["escape"].strip("\0") if "escape" in given else None,
        decimal=given.get("decimal"),
        null_values=_texts(given.get("nullValues", ())),
        skip_rows=whole(given["skipRows"], "skipRows", 0) if "skipRows" in given else None,
    )


def table_source(
    files: Files,
    schema: SchemaLike | None,
    infer: Callable[[Files], pa.Schema],
    max_files: int | None,
    settle_time: Duration | None,
    metadata: Metadata,
) -> TableSource:
    """`fileStream`'s source. `infer` is called only if there is no schema."""
    max_files = None if max_files is None else whole(max_files, "maxFilesPerBatch")
    settle_ms = None if settle_time is None else to_us(settle_time, "settleTime", allow_zero=True) // 1000
    if files.reader_type.format == "text":
        schema = "value varchar" if schema is None else schema
        if (given := parse_schema(schema)).types[0] != pa.string():  # Other columns can come from folders' names.
            raise codes.INVALID_SCHEMA(
                f"text files give one varchar column, not ({format_schema(given)}).",
                'Leave out the schema and use select(), or read them with format="csv".',
            )
    columns = infer(files) if schema is None else parse_schema(with_distinct_names(schema))
    if schema is None and (unit := files.options.timestamp_format) in EPOCH_UNITS:
        raise codes.MISSING_SCHEMA(
            f'timestampFormat="{unit}" needs a schema, since nothing shows which numbers are times.',
            f"Pass {schema_option(columns)}, with the type timestamp for those that are.",
        )
    options = dataclasses.replace(files.options, schema=columns, inferred=schema is None)
    file_column = metadata_columns(metadata, columns, ["file"], ["file"], "source").get("file")
    return TableSource(dataclasses.replace(files, options=options), max_files, settle_ms, file_column)


def inferred_earlier(files: Files, steps: Iterable[Saved]) -> pa.Schema | None:
    """The schema that an earlier run inferred for these files."""
    for step in steps:
        same = step.role == "source" and step.origins == [files.watched.url] and isinstance(step.signature, dict)
        if same and step.signature.get("format") == files.reader_type.format and step.signature.get("inferred"):
            return saved_schema(step.signature)
    return None


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, TypeError):
        raise codes.INVALID_ARGUMENT(
            f"encoding {name!r} is not one that Python knows.", 'Try "utf-8", "cp1252" or "utf-16".'
        ) from None
    return codecs.lookup(name).name.removesuffix("-sig")


def _texts(values: str | Sequence[str]) -> tuple[str, ...]:
    listed = [values] if isinstance(values, str) else values
    if not isinstance(listed, list | tuple | set) or not all(isinstance(value, str) for value in listed):
        raise codes.INVALID_ARGUMENT(f"nullValues is a text or a list of texts, not {values!r}.")
    return tuple(listed)
