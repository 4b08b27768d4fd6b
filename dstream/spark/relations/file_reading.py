"""Files as a batch relation. They are listed when it is made, and a task reads each of its files whole."""

import fnmatch
import functools
import glob
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from dstream.connectors.files.listing import folder_values
from dstream.core import codes
from dstream.core.storage import Storage
from dstream.core.task import Task
from dstream.execution.dataset import Dataset, Leaf, from_partitions
from dstream.execution.formats import TABLES
from dstream.rdd.files import File
from dstream.rdd.rdd import RDD
from dstream.spark.errors import analysis
from dstream.spark.expressions.coercion import as_nullable
from dstream.spark.expressions.storage import arrow_schema, arrow_type, spark_schema
from dstream.spark.expressions.values import STRING, TIMESTAMP
from dstream.spark.queries.decoding import Decoder
from dstream.spark.queries.file_source import with_folders
from dstream.spark.queries.options import Options, location
from dstream.spark.relations import inference
from dstream.spark.relations.relation import Relation
from dstream.spark.relations.sources import dataset_source
from dstream.spark.sql import types as T

if TYPE_CHECKING:
    from dstream.spark.sql.session import SparkSession

_TASK_BYTES = 32 << 20


class _Input(NamedTuple):
    """A file, and its `name` below the path that was given."""

    file: File
    name: str

    def read(self, encoding: str | None = None) -> bytes:
        with self.file.storage.guard(), self.file.unpacked() as stream:
            data = stream.read()
        return data if encoding is None else data.decode(encoding, "replace").removeprefix("\ufeff").encode()


def read_files(
    session: "SparkSession", format: str, paths: Sequence[str], schema: T.StructType | None, options: Options
) -> Relation:
    """Folders named `column=value` give further columns, unless the option `recursiveFileLookup` is set."""
    pattern, is_flat = options.text("pathGlobFilter", "*"), options.flag("recursiveFileLookup")
    found = (each for path in paths for each in _listed(Storage(location(path))))
    files = [each for each in found if fnmatch.fnmatchcase(posixpath.basename(each.file.path), pattern)]
    files = [each._replace(name="") for each in files] if is_flat else files
    encoding = None if format == "parquet" else options.text("encoding", options.text("charset", "utf-8"))
    given, zone = options.rest(), session._scope().timezone
    if schema is None and format == "parquet":
        schema = _parquet_schema(files if Options(given, "").flag("mergeSchema") else files[:1])
    elif schema is None:
        schema = inference.schema_of(format, (each.read(encoding) for each in files), given, zone)
    schema, stored = with_folders(as_nullable(schema), [each.name for each in files])
    decoder = _decoder(format, stored, given, zone)
    parts, size = [list[_Input]()], 0
    for each in files:
        if parts[-1] and (size := size + each.file.size) > _TASK_BYTES:
            parts, size = [*parts, []], 0
        parts[-1].append(each)
    read = functools.partial(_read, arrow_schema(schema), decoder, encoding)
    return dataset_source(session, schema, lambda: Leaf(format, TABLES, parts, read), format)


def read_lines(
    session: "SparkSession", format: str, lines: RDD, schema: T.StructType | None, options: Options
) -> Relation:
    """The records that an RDD has as text, which pass through the driver."""
    texts = (line if isinstance(line, bytes) else str(line).encode() for line in lines.collect())
    data = b"\n".join(text.replace(b"\n", b" ").replace(b"\r", b" ") if format == "json" else text for text in texts)
    given, zone = options.rest(), session._scope().timezone
    columns: Any = as_nullable(inference.schema_of(format, [data], given, zone) if schema is None else schema)
    decoder = _decoder(format, columns, given, zone)

    def read() -> Dataset:
        return from_partitions(format, TABLES, [_rows(arrow_schema(columns), decoder, data, {}, "the RDD")])

    return dataset_source(session, columns, read, format)


def _decoder(format: str, schema: T.StructType, given: Mapping[str, Any], zone: str) -> Decoder | None:
    options = Options(given, f"the {format} reader")
    decoder = None if format == "parquet" else Decoder.of(format, schema, options, zone)
    options.finish("inferSchema header mergeSchema samplingRatio primitivesAsString")
    return decoder


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _listed(storage: Storage) -> Iterator[_Input]:
    root = storage.path("")
    with storage.guard():
        is_pattern = glob.has_magic(root) and not storage.exists("")
        matches = sorted(storage.fs.glob(root)) if is_pattern else [root] * storage.exists("")
        if not matches:
            raise analysis(codes.PATH_NOT_FOUND, f"The path {storage.url} does not exist.")
        for match in (match for match in matches if not (is_pattern and _is_hidden(posixpath.basename(match)))):
            own = Storage(storage.fs.unstrip_protocol(match)) if is_pattern else storage
            found = own.walk(_is_hidden) if own.fs.isdir(match) else [(match, own.fs.info(match))]
            for path, info in sorted(found, key=lambda pair: pair[0]):
                if not _is_hidden(posixpath.basename(path)):
                    yield _Input(File(own, path, info["size"]), path[len(match) + 1 :])


def _parquet_schema(files: Sequence[_Input]) -> T.StructType:
    import pyarrow.parquet as pq

    if not files:
        raise analysis(codes.MISSING_SCHEMA, "There is no Parquet file to take a schema from.", "Call schema() first.")
    fields: dict[str, T.StructField] = {}
    for each in files:
        with each.file.storage.guard(), each.file.unpacked() as stream:
            parquet = pq.ParquetFile(stream)
            instants = {column.path for column in parquet.schema if column.physical_type == "INT96"}
            for field in spark_schema(parquet.schema_arrow):
                fields.setdefault(field.name, T.StructField(field.name, TIMESTAMP) if field.name in instants else field)
    return T.StructType(list(fields.values()))


def _read(columns: pa.Schema, decoder: Decoder | None, encoding: str | None, task: Task, files: list[_Input]) -> Any:
    tables = (_rows(columns, decoder, each.read(encoding), folder_values(each.name), each.file.url) for each in files)
    return pa.concat_tables([*tables] or [_rows(columns, None, b"", {}, "")])


def _rows(columns: pa.Schema, decoder: Decoder | None, data: bytes, folders: Mapping[str, Any], url: str) -> pa.Table:
    import pyarrow.parquet as pq

    count, found = 0, dict[str, Any]()
    if decoder:
        count, found, malformed = decoder.decode(data, columns.names, is_start=True)
        if len(malformed) and decoder.mode == "FAILFAST":
            cause = f"{url} has a record that does not fit the schema: {malformed[0].as_py()[:200]}"
            raise codes.MALFORMED_RECORD(cause, "Set the option mode to PERMISSIVE or DROPMALFORMED.")
    elif data:
        table = pq.ParquetFile(pa.BufferReader(data), coerce_int96_timestamp_unit="us").read()
        count, found = table.num_rows, dict(zip(table.column_names, table.columns, strict=True))
    found |= {name: pa.repeat(pa.scalar(value, arrow_type(STRING)), count) for name, value in folders.items()}
    found = {name.lower(): values for name, values in found.items()}
    arrays = [found.get(field.name.lower(), pa.nulls(count)).cast(field.type) for field in columns]
    return pa.table(arrays, schema=columns) if arrays else pa.table({"": pa.nulls(count, pa.bool_())})
