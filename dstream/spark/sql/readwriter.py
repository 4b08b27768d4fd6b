"""`DataFrameReader`, which is `spark.read`, and `DataFrameWriter`, which is `df.write`."""

import os
from typing import TYPE_CHECKING, Any, Self

from dstream.rdd.rdd import RDD
from dstream.spark.errors import IllegalArgumentException, unsupported
from dstream.spark.expressions.ddl import parse_schema
from dstream.spark.queries.options import Options, location
from dstream.spark.sql import types as T
from dstream.spark.sql.dataframe import DataFrame

if TYPE_CHECKING:
    from dstream.spark.sql.session import SparkSession

_FILES = ("csv", "json", "parquet", "text")
_MODES = {"errorifexists": "error", "default": "error"} | {m: m for m in ("error", "append", "overwrite", "ignore")}


class DataFrameReader:
    """Says what a batch DataFrame reads."""

    def __init__(self, session: "SparkSession") -> None:
        self._session, self._format = session, session.conf.get("spark.sql.sources.default")
        self._schema: T.StructType | None = None
        self._options: dict[str, Any] = {}

    def format(self, source: str) -> Self:
        """Choose csv, json, parquet, text, delta or jdbc."""
        self._format = source
        return self

    def schema(self, schema: T.StructType | str) -> Self:
        """Give the columns of files, which are otherwise inferred."""
        self._schema = parse_schema(schema)
        return self

    def option(self, key: str, value: Any) -> Self:
        """Set an option of the format."""
        return self.options(**{key: value})

    def options(self, **options: Any) -> Self:
        """Set several options."""
        self._options |= options
        return self

    def load(self, path: Any = None, format: str | None = None, schema: Any = None, **options: Any) -> DataFrame:
        """The DataFrame of a path, of a list of them, or of what the options name."""
        session, (name, given) = self._session, _chosen(format or self._format, self._options, options, "reader")
        columns = self._schema if schema is None else parse_schema(schema)
        if name == "jdbc":
            from dstream.spark.relations import jdbc

            return DataFrame(jdbc.read(session, given))
        if name == "delta":
            from dstream.spark.relations import delta

            return DataFrame(delta.read(session, _path(path, given), given))
        if name not in _FILES:
            raise unsupported(f"a batch read of the format {name}")
        from dstream.spark.relations import file_reading

        if isinstance(path, RDD):
            return DataFrame(file_reading.read_lines(session, name, path, columns, given))
        paths = [_path(each, given) for each in (path if isinstance(path, list | tuple) else [path])]
        return DataFrame(file_reading.read_files(session, name, paths, columns, given))

    def json(self, path: Any, schema: Any = None, **options: Any) -> DataFrame:
        """The records of JSON files, or of an RDD of text."""
        return self.load(path, "json", schema, **options)

    def csv(self, path: Any, schema: Any = None, sep: str | None = None, **options: Any) -> DataFrame:
        """The same for CSV."""
        return self.load(path, "csv", schema, sep=sep, **options)

    def parquet(self, *paths: Any, **options: Any) -> DataFrame:
        """The rows of Parquet files."""
        return self.load(paths, "parquet", **options)

    def text(self, paths: Any, wholetext: bool | None = None, **options: Any) -> DataFrame:
        """The lines of text files, in a column `value`."""
        return self.load(paths, "text", wholetext=wholetext, **options)

    def jdbc(
        self, url: str, table: str, column: str | None = None, *, properties: Any = None, **more: Any
    ) -> DataFrame:
        """A table of PostgreSQL, MySQL or SQLite."""
        return self.load(None, "jdbc", **{**(properties or {}), **more, "url": url, "dbtable": table})

    def table(self, tableName: str) -> DataFrame:
        """A temporary view."""
        return self._session.table(tableName)


class DataFrameWriter:
    """Says where a batch DataFrame goes."""

    def __init__(self, frame: DataFrame) -> None:
        self._frame, self._mode = frame, "error"
        self._format = frame.sparkSession.conf.get("spark.sql.sources.default")
        self._partition_by: list[str] = []
        self._options: dict[str, Any] = {}

    def format(self, source: str) -> Self:
        """Choose csv, json, parquet, text, delta, jdbc, kafka, console or noop."""
        self._format = source
        return self

    def mode(self, saveMode: str | None) -> Self:
        """Say what to do if the destination exists: append, overwrite, ignore, or by default error."""
        if saveMode is not None and saveMode.lower() not in _MODES:
            raise IllegalArgumentException(f"{saveMode!r} is not a save mode.", f"The modes are: {', '.join(_MODES)}.")
        self._mode = _MODES[saveMode.lower()] if saveMode else self._mode
        return self

    def option(self, key: str, value: Any) -> Self:
        """Set an option of the format."""
        return self.options(**{key: value})

    def options(self, **options: Any) -> Self:
        """Set several options."""
        self._options |= options
        return self

    def saveAsTable(self, name: str, *arguments: Any, **options: Any) -> None:
        """Not supported."""
        raise unsupported("writing a table by name, as there is no catalog of lasting tables", "Pass a path to save().")

    insertInto = saveAsTable

    def partitionBy(self, *cols: Any) -> Self:
        """Put rows in `column=value` folders."""
        self._partition_by = list(cols[0] if len(cols) == 1 and isinstance(cols[0], list | tuple) else cols)
        return self

    def save(
        self,
        path: Any = None,
        format: str | None = None,
        mode: str | None = None,
        partitionBy: Any = None,
        **options: Any,
    ) -> None:
        """Write the rows."""
        frame, (name, given) = self._frame, _chosen(format or self._format, self._options, options, "writer")
        mode, columns = self.mode(mode)._mode, self.partitionBy(partitionBy or self._partition_by)._partition_by
        if name in _FILES:
            from dstream.spark.relations.file_writing import write_files

            write_files(frame, name, _path(path, given), mode, columns, given)
        elif name == "delta":
            from dstream.spark.relations import delta

            delta.write(frame._relation, _path(path, given), mode, columns, given)
        elif name == "jdbc":
            from dstream.spark.relations import jdbc

            jdbc.write(frame._relation, mode, given)
        elif name == "kafka":
            from dstream.spark.relations import kafka

            kafka.write(frame, mode, given)
        elif name == "console":
            count, truncates = given.number("numRows", 20), given.flag("truncate", True)
            given.finish()
            frame.show(count, truncates)
        elif name == "noop":
            frame.count()
        else:
            raise unsupported(f"a batch write of the format {name}", "Write with the store's own client, in foreach.")

    def parquet(self, path: Any, mode: str | None = None, partitionBy: Any = None, **options: Any) -> None:
        """Write Parquet files."""
        self.save(path, "parquet", mode, partitionBy, **options)

    def json(self, path: Any, mode: str | None = None, **options: Any) -> None:
        """Write files of JSON lines."""
        self.save(path, "json", mode, **options)

    def csv(self, path: Any, mode: str | None = None, **options: Any) -> None:
        """Write CSV files."""
        self.save(path, "csv", mode, **options)

    def text(self, path: Any, **options: Any) -> None:
        """Write the one column as lines of text."""
        self.save(path, "text", **options)

    def jdbc(self, url: str, table: str, mode: str | None = None, properties: Any = None) -> None:
        """Write to a table of PostgreSQL, MySQL or SQLite."""
        self.save(None, "jdbc", mode, **{**(properties or {}), "url": url, "dbtable": table})


def _chosen(format: str, earlier: dict[str, Any], later: dict[str, Any], role: str) -> tuple[str, Options]:
    name = format.lower().removeprefix("com.databricks.spark.")
    given = earlier | {key: value for key, value in later.items() if value is not None}
    return name, Options(given, f"the {name} {role}")


def _path(path: Any, options: Options) -> str:
    if not (found := options.text("path") if path is None else os.fspath(path)):
        raise IllegalArgumentException("This format needs a path.", "Pass it to load() or save().")
    return location(found)
