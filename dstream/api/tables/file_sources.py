"""The method of `StreamingContext` that reads tables from files."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pyarrow as pa

from dstream.api.context_base import ContextBase
from dstream.api.tables.base import Shape
from dstream.api.tables.stream import TableStream
from dstream.connectors.files.files import Files
from dstream.connectors.files.listing import Watched
from dstream.connectors.files.options import check_text_schema, make_options, reader_type
from dstream.connectors.files.schemas import infer_schema
from dstream.connectors.files.tables import TableSource, saved_schema
from dstream.connectors.metadata import Metadata, metadata_columns
from dstream.core import codes
from dstream.core.durations import Duration, to_us
from dstream.core.settings import whole
from dstream.core.storage import Location
from dstream.expr.schemas import SchemaLike, parse_schema, schema_option
from dstream.formats.locale import EPOCH_UNITS
from dstream.formats.twin_names import with_distinct_names
from dstream.graph.source import SourceNode


class FileSources(ContextBase):
    """Sources that watch a folder."""

    def fileStream(
        self,
        path: Location,
        format: str,
        schema: SchemaLike | None = None,
        maxFilesPerBatch: int | None = None,
        onBadRecord: str = "reject",
        *,
        header: bool | None = None,
        delimiter: str | None = None,
        quote: str | None = None,
        escape: str | None = None,
        decimal: str | None = None,
        nullValues: str | Sequence[str] | None = None,
        timestampFormat: str | None = None,
        timezone: str | None = None,
        encoding: str | None = None,
        skipRows: int | None = None,
        allowMissingColumns: bool = False,
        allowAllRejected: bool = False,
        skipFiles: Collection[Location] = (),
        settleTime: Duration | None = None,
        metadata: Metadata = (),
        storageOptions: Mapping[str, Any] | None = None,
    ) -> TableStream:
        """The records of the `csv`, `json`, `parquet` or `text` files at a folder, file or glob, each once.

        Files are taken in natural name order, and files of lines are followed as they grow. Without a `schema`, one
        is inferred and saved in the checkpoint. Malformed records go to the rejected rows, or with
        `onBadRecord="fail"` stop the job. `metadata=["file"]` adds the name of each record's file as a column.
        `docs/reading-files.md` has the other options.

        >>> _ = (folder / "orders.csv").write_text("Item;Price\\ntea;2,5\\n")
        >>> rows(ssc.fileStream(folder, "csv", "item varchar, price double"))
        [{'item': 'tea', 'price': 2.5}]
        """
        reader = reader_type(format)
        locale = {
            "header": header,
            "delimiter": delimiter,
            "quote": quote,
            "escape": escape,
            "decimal": decimal,
            "nullValues": nullValues,
            "timestampFormat": timestampFormat,
            "timezone": timezone,
            "encoding": encoding,
            "skipRows": skipRows,
        }
        options = make_options(reader.format, onBadRecord, allowMissingColumns, locale, allowAllRejected)
        max_files = None if maxFilesPerBatch is None else whole(maxFilesPerBatch, "maxFilesPerBatch")
        settle_ms = None if settleTime is None else to_us(settleTime, "settleTime", allow_zero=True) // 1000
        files = Files(Watched(path, storageOptions, skipFiles), reader, options)
        if reader.format == "text":
            schema = "value varchar" if schema is None else schema
            check_text_schema(parse_schema(schema))
        columns = self._inferred(files) if schema is None else parse_schema(with_distinct_names(schema))
        if schema is None and timestampFormat in EPOCH_UNITS:
            raise codes.MISSING_SCHEMA(
                f'timestampFormat="{timestampFormat}" needs a schema, since nothing shows which numbers are times.',
                f"Pass {schema_option(columns)}, with the type timestamp for those that are.",
            )
        options = dataclasses.replace(options, schema=columns, inferred=schema is None)
        file_column = metadata_columns(metadata, columns, ["file"], ["file"], "source").get("file")
        source = TableSource(dataclasses.replace(files, options=options), max_files, settle_ms, file_column)
        return TableStream(self, SourceNode("fileStream", source), Shape(source.schema))

    def _inferred(self, files: Files) -> pa.Schema:
        """What an earlier run inferred, or else what the files show now."""
        for step in self._job.saved_steps().values():
            same = step.role == "source" and step.origins == [files.watched.url] and isinstance(step.signature, dict)
            if same and step.signature.get("format") == files.reader_type.format and step.signature.get("inferred"):
                return saved_schema(step.signature)
        return self._job.with_retries("inferring a schema", lambda: infer_schema(files, self._job.storage))
