"""A folder of files as a query's source. The native source finds and tracks the files; they are read as Spark would."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from dstream.api.context import StreamingContext
from dstream.api.table import TableStream
from dstream.checkpoint.records import Json
from dstream.connectors.files import reader
from dstream.connectors.files.files import Files
from dstream.connectors.files.json_reader import JsonReader
from dstream.connectors.files.lines import TextReader
from dstream.connectors.files.listing import Stat, Watched, folder_values, natural_order
from dstream.connectors.files.options import make_options
from dstream.connectors.files.parquet_reader import ParquetReader
from dstream.connectors.files.planner import Planner
from dstream.connectors.files.tables import TableSource
from dstream.core import codes
from dstream.core.task import Task
from dstream.graph.contracts import Request, Slice
from dstream.graph.source import SourceNode
from dstream.spark.errors import IllegalArgumentException, analysis, unsupported
from dstream.spark.expressions.coercion import as_nullable
from dstream.spark.expressions.storage import arrow_schema
from dstream.spark.queries.decoding import Decoder
from dstream.spark.queries.generated import Leaves
from dstream.spark.queries.options import Options
from dstream.spark.sql import types as T

if TYPE_CHECKING:
    from dstream.spark.sql.session import SparkSession

_WITHOUT_EFFECT = "inferSchema recursiveFileLookup maxFileAge maxCachedFiles mergeSchema header checkpointLocation"
_FOLDER_TYPES = {
    r"-?\d{1,9}": T.IntegerType(),
    r"-?\d{1,18}": T.LongType(),
    r"-?\d+\.?\d*": T.DoubleType(),
    r"\d{4}-\d\d-\d\d": T.DateType(),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Decoding(reader.Options):
    decoder: Decoder


class _Reader(TextReader):
    options: _Decoding

    def read(self, task: Task, piece: reader.Piece, wanted: pa.Schema, closed: bool) -> reader.ParsedRows:
        if piece.oversize:
            return super().read(task, piece, wanted, closed)
        decoder, data = self.options.decoder, self._utf8(self._bytes(max(piece.start, self._start), piece.end))
        count, columns, malformed = decoder.decode(data, wanted.names, is_start=piece.start <= self._start)
        if len(malformed):
            if decoder.mode == "FAILFAST":
                raise codes.MALFORMED_RECORD(
                    f"{self.content.label} has a record that does not fit the schema: {malformed[0].as_py()[:200]}",
                    "Set the option mode to PERMISSIVE or DROPMALFORMED.",
                )
            texts = (self.content.label, "the record does not fit the schema")
            origins, details = (pa.repeat(text, len(malformed)) for text in texts)
            self._reject(task, origins, details, malformed, count)
        return reader.ParsedRows(count, columns)

    def _piece(self, start: int, want: int, length: int, room: reader.Room) -> reader.Piece | None:
        if not self.options.decoder.is_whole:
            return super()._piece(start, want, length, room)
        return reader.Piece(start, length, length - start) if room.takes(reader.Ending.PLAUSIBLE) else None


class _JsonReader(_Reader):
    format = "json"
    joined = JsonReader.joined


class _CsvReader(_Reader):
    format = "csv"


class _ByAge(Planner):
    """An object store's listing has no times here, so its files go by name."""

    newest_first = False

    def _order(self, files: Mapping[str, tuple[Stat, Any]], name: str) -> Any:
        age = stamp if isinstance(stamp := files[name][0].stamp, int) else 0
        return -age if self.newest_first else age, natural_order(name)


class _Source(TableSource):
    """`per_trigger` is the most files in a batch."""

    def __init__(self, files: Files, per_trigger: int | None, newest_first: bool) -> None:
        super().__init__(files, None, 0, None)
        self._planner, self.per_trigger = _ByAge(files, None, 0), per_trigger
        self._planner.newest_first = newest_first

    def plan(self, position: Json, request: Request) -> Slice | None:
        """That files have gone is no reason for a batch, and waits for the next."""
        self._planner._max_files = self.per_trigger
        if (taken := super().plan(position, request)) is None or not taken.range["files"]:
            return None
        return dataclasses.replace(taken, continues=False) if self.per_trigger else taken


def source(session: "SparkSession", format: str, path: str, schema: T.StructType | None, options: Options) -> Leaves:
    per_trigger, newest_first = options.number("maxFilesPerTrigger"), options.flag("latestFirst")
    if options.text("cleanSource", "off").lower() != "off":
        raise unsupported("the option cleanSource", "Remove old files yourself; a query never reads one twice.")
    pattern, whole = options.text("pathGlobFilter"), Watched(path, None)
    if not (whole.storage.exists("") or whole.atomic):
        raise analysis(codes.INVALID_ARGUMENT, f"There is no folder {whole.storage.url}.", "Create it first.")
    watched = Watched(f"{path.rstrip('/')}/**/{pattern}", None) if pattern else whole
    if schema is None and format == "text":
        schema = T.StructType().add("value", T.StringType())
    elif schema is None:
        if session.conf.get("spark.sql.streaming.schemaInference", "false").lower() != "true":
            raise IllegalArgumentException(f"A stream of {format} files needs a schema.", "Call schema() first.")
        options = Options(given := options.rest(), f"the {format} source")
        schema = session.read.load(path, format, **given).schema
    schema, stored = with_folders(as_nullable(schema), watched.files(None).files)
    zone = session._scope().timezone
    locale = {} if format == "parquet" else {"encoding": options.text("encoding", options.text("charset"))}
    reading = dataclasses.replace(
        make_options(format, "reject", True, locale, True), schema=arrow_schema(schema), timezone=zone
    )
    if format == "parquet":
        files = Files(watched, ParquetReader, reading)
    else:
        decoding = _Decoding(**vars(reading), decoder=Decoder.of(format, stored, options, zone))
        files = Files(watched, {"json": _JsonReader, "csv": _CsvReader, "text": _Reader}[format], decoding)
    options.finish(_WITHOUT_EFFECT)

    def make(ssc: StreamingContext) -> TableStream:
        return ssc._table(SourceNode("fileStream", _Source(files, per_trigger, newest_first)), reading.schema)

    return schema, make


def with_folders(schema: Any, names: Iterable[str]) -> tuple[T.StructType, T.StructType]:
    """All the columns, with those of the `column=value` folders of these files last; and the others alone."""
    found: dict[str, set[str]] = {}
    for name in names:
        for column, value in folder_values(name).items():
            found.setdefault(column, set()).update([value] if value else [])
    given = {field.name.lower(): field for field in schema}
    last = [given.pop(name.lower(), None) or T.StructField(name, _type_of(values)) for name, values in found.items()]
    return T.StructType([*given.values(), *last]), T.StructType(list(given.values()))


def _type_of(values: set[str]) -> T.DataType:
    fitting = (kind for pattern, kind in _FOLDER_TYPES.items() if all(re.fullmatch(pattern, each) for each in values))
    return next(fitting, T.StringType()) if values else T.StringType()
