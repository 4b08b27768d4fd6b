"""The text of a JSON, CSV or text file as rows, with Spark's options and its treatment of malformed records."""

import contextlib
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.core import codes
from dstream.formats.records import all_begin_with, line_bounds, matches, slices
from dstream.spark.errors import IllegalArgumentException, analysis, unsupported
from dstream.spark.expressions import json_values, records
from dstream.spark.expressions.coercion import contains, parts_of
from dstream.spark.expressions.storage import arrow_type
from dstream.spark.queries import json_lines
from dstream.spark.queries.options import Options
from dstream.spark.sql import types as T

_MODES = ("PERMISSIVE", "DROPMALFORMED", "FAILFAST")
_FAULT = "\0malformed"
_BLANKS = "".join(map(chr, range(33)))
_PLAIN_FIELDS = {T.IntegralType: r"^-?\d+$", T.FloatType: r"^-?\d+(\.\d+)?$", T.DoubleType: r"^-?\d+(\.\d+)?$"}
"""How numbers are spelled that Arrow reads as Spark does."""


@dataclass(frozen=True)
class CsvSyntax:
    """How a line of CSV is cut into fields. An empty `quote` or `comment` means none."""

    separator: str
    quote: str
    escape: str
    comment: str
    null: str
    has_header: bool
    trims_left: bool
    trims_right: bool

    @classmethod
    def of(cls, options: Options, *, trims: bool = False) -> "CsvSyntax":
        """Spark `trims` by default when it writes, and not when it reads."""
        separator = options.text("sep", options.text("delimiter", ",")).replace("\\t", "\t")
        marks = [options.text(*each).strip("\0") for each in (("quote", '"'), ("escape", "\\"), ("comment", ""))]
        if not separator or max(map(len, marks)) > 1:
            raise IllegalArgumentException("sep cannot be empty, and quote, escape and comment are one character each.")
        left, right = (options.flag(f"ignore{side}WhiteSpace", trims) for side in ("Leading", "Trailing"))
        return cls(
            separator, marks[0], marks[1], marks[2], options.text("nullValue", ""), options.flag("header"), left, right
        )

    @property
    def quoted(self) -> str:
        """A pattern for what lies between two quotes."""
        quote, escape = re.escape(self.quote), re.escape(self.escape or self.quote)
        return f"(?:{escape}[{quote}{escape}]|[^{quote}])*+"

    def fields(self, line: str) -> list[str]:
        """A field that goes on after its closing quote is taken as it stands, up to the next separator."""
        if not (self.quote and self.quote in line):
            return [self._trimmed(field) for field in line.split(self.separator)]
        quote, escape = re.escape(self.quote), re.escape(self.escape or self.quote)
        end, blanks = f"(?={re.escape(self.separator)}|\\Z)", r"[\0- ]*?"
        inside = f"{blanks * self.trims_left}{quote}({self.quoted})(?:{quote}{blanks}{end}|\\Z)"
        field, found, at = re.compile(f"{inside}|((?:{quote}{self.quoted})?.*?){end}", re.DOTALL), [], 0
        while at <= len(line) and (match := field.match(line, at)):
            plain = match[1] is None
            found.append(self._trimmed(match[2]) if plain else re.sub(f"{escape}([{quote}{escape}])", r"\1", match[1]))
            at = match.end() + len(self.separator)
        return found

    def _trimmed(self, field: str) -> str:
        return field.lstrip(_BLANKS * self.trims_left).rstrip(_BLANKS * self.trims_right)


@dataclass(frozen=True)
class Decoder:
    """`schema` has the columns that are in the files. If it `is_whole`, a record may have several lines."""

    format: str
    schema: T.StructType
    is_whole: bool
    reader: records.Reader
    mode: str = "PERMISSIVE"
    csv: CsvSyntax | None = None

    @classmethod
    def of(cls, format: str, schema: T.StructType, options: Options, zone: str) -> "Decoder":
        if format == "text":
            if [field.dataType for field in schema] != [T.StringType()]:
                raise analysis(codes.INVALID_SCHEMA, f"Text files have one string column, not {schema.simpleString()}.")
            return cls(format, schema, options.flag("wholetext"), records.Reader(schema, zone))
        if (mode := options.text("mode", _MODES[0]).upper()) not in _MODES:
            raise IllegalArgumentException(f"The option mode is one of {', '.join(_MODES)}, not {mode}.")
        corrupt = options.text("columnNameOfCorruptRecord", "_corrupt_record")
        formats = [options.text(name) for name in ("dateFormat", "timestampFormat", "timestampNTZFormat")]
        reader = records.Reader(schema, options.text("timeZone", zone), *formats)
        for field in schema:
            is_nested = format == "csv" and (parts_of(field.dataType) or field.dataType == T.BinaryType())
            if is_nested or contains(field.dataType, T.AnsiIntervalType, T.CalendarIntervalType, T.NullType):
                raise unsupported(f"the type {field.dataType.simpleString()} in {format} files")
        for kind in (T.DateType(), T.TimestampType(), T.TimestampNTZType()):
            if contains(schema, type(kind)):
                reader.time_value(kind)  # A pattern that cannot be read is refused here.
        syntax = CsvSyntax.of(options) if format == "csv" else None
        return cls(format, schema, options.flag("multiLine"), replace(reader, corrupt=corrupt), mode, syntax)

    def decode(self, data: bytes, wanted: list[str], *, is_start: bool) -> tuple[int, dict[str, pa.Array], pa.Array]:
        """The number of rows, those `wanted` columns that files have, and the records that the mode does not let by."""
        texts, names = self.texts(data, is_start=is_start), [name for name in self.schema.names if name in wanted]
        if self.format == "text":
            return len(texts), dict.fromkeys(names, texts), texts[:0]
        shown = self.reader.corrupt if self.reader.corrupt in names else None
        corrupt = shown or (None if self.mode == "PERMISSIVE" else _FAULT)
        fields = [self.schema[name] for name in names if name != shown]
        kind = T.StructType([*fields, *([T.StructField(corrupt, T.StringType())] if corrupt else [])])
        if not (len(kind) and len(texts)):
            return len(texts), {}, texts[:0]
        reader = replace(self.reader, kind=kind, corrupt=corrupt)
        if self.csv:
            columns = dict(zip(kind.names, self._csv_rows(self.csv, reader, texts).flatten(), strict=True))
        else:
            columns = json_lines.read(reader, texts)
        if self.mode == "PERMISSIVE" or corrupt is None:
            return len(texts), columns, texts[:0]
        sound = columns[corrupt].is_null()
        return sound.true_count, {name: columns[name].filter(sound) for name in names}, columns[corrupt].drop_null()

    def texts(self, data: bytes, *, is_start: bool) -> pa.Array:
        """Each record's text."""
        if not self.is_whole:
            texts = _lines(data, keeps_ends=self.format == "json")
        elif self.csv and self.csv.quote:
            quote, text = re.escape(self.csv.quote), data.decode(errors="replace").replace("\r\n", "\n")
            field = f"(?:(?<![^\\n])|(?<={re.escape(self.csv.separator)})){quote}{self.csv.quoted}{quote}"
            texts = pa.array(re.findall(f"(?:{field}|[^\\n])+", text), pa.string())
        else:
            texts = _lines(data) if self.csv else pa.array([data.decode(errors="replace")])
        if self.format == "text" or (self.format == "json" and all_begin_with(texts, b"{")):
            return texts
        skipped = r"^[\x00- ]*$" + (f"|^{re.escape(self.csv.comment)}" if self.csv and self.csv.comment else "")
        texts = texts.filter(~matches(texts, skipped))
        if self.csv:
            return texts[1:] if self.csv.has_header and is_start else texts
        if not matches(texts, r"^\s*\[").any():
            return texts
        return pa.array([record for text in texts.to_pylist() for record in _elements(text)], pa.string())

    def _csv_rows(self, csv: CsvSyntax, reader: records.Reader, texts: pa.Array) -> pa.Array:
        assert isinstance(reader.kind, T.StructType)
        stored = [field for field in self.schema if field.name != self.reader.corrupt]
        wanted = [(at, field) for at, field in enumerate(stored) if field.name in reader.kind.names]
        is_plain = not (csv.trims_left or csv.trims_right or reader.corrupt)
        if is_plain and not (csv.quote and pc.match_substring(texts, csv.quote).true_count):
            with contextlib.suppress(pa.ArrowInvalid):
                fields = pc.split_pattern(texts, csv.separator)
                columns = [
                    _plain(pc.list_element(fields, at), field.dataType, csv.null, reader) for at, field in wanted
                ]
                return pa.StructArray.from_arrays(columns, reader.kind.names)
        reads = [(at, f.name, records._csv_reader(f.dataType, bool(reader.date_format))) for at, f in wanted]
        rows = list(map(csv.fields, texts.to_pylist()))
        values = [
            {name: read(row[at]) for at, name, read in reads if at < len(row) and row[at] not in ("", csv.null)}
            for row in rows
        ]
        is_misshapen = np.array([len(row) != len(stored) for row in rows], bool)
        return reader._records(texts, values, is_misshapen & (len(wanted) == len(stored)))


def _lines(data: bytes, *, keeps_ends: bool = False) -> pa.Array:
    """A line ends at LF, CR or both. What is not UTF-8 becomes the replacement character."""
    data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data
    if np.frombuffer(data, np.uint8).max(initial=0) > 127:
        data = data.decode(errors="replace").encode()
    lines = slices(data, line_bounds(data)).view(pa.string())
    return lines if keeps_ends else pc.ascii_rtrim(lines, "\n")


def _elements(text: str) -> list[str]:
    """An array of objects is a record for each."""
    value: Any = json_values.load(text, members=True, decimals=True) if text.lstrip().startswith("[") else None
    is_array = type(value) is list and all(type(each) is json_values.Members for each in value)
    return list(map(json_values.spell, value)) if is_array else [text]


def _plain(texts: pa.Array, kind: T.DataType, null: str, reader: records.Reader) -> pa.Array:
    """A CSV column all at once, or `ArrowInvalid` if its values must be read one by one."""
    texts = pc.if_else(pc.is_in(texts, pa.array(["", null])), None, texts)
    if isinstance(kind, T.StringType):
        return texts
    if isinstance(kind, T.DatetimeType):
        return reader._times(texts, kind)
    pattern = next((pattern for family, pattern in _PLAIN_FIELDS.items() if isinstance(kind, family)), None)
    if pattern is None or pc.match_substring_regex(texts, pattern).false_count:
        raise pa.ArrowInvalid
    return texts.cast(arrow_type(kind))
