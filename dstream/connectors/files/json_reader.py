"""Files with a JSON object on each line."""

import re
from collections.abc import Callable
from functools import cached_property

import pyarrow as pa

from dstream.connectors.files.content import Unreadable
from dstream.connectors.files.line_reader import LineReader
from dstream.connectors.files.reader import Ending, Piece
from dstream.core.task import Task
from dstream.graph.rejects import warn
from dstream.kernel import json_records
from dstream.kernel.inference import json_fields
from dstream.kernel.records import MAX_RECORD_BYTES, Sieve, line_bounds
from dstream.kernel.spelling import Spelling

_MAX_INFERRED_KEYS = 2000
_DOCUMENT = re.compile(rb'\s*(?:\[\s*\{|\{[ \t\r]*\n\s*")')
_DATE_VALUES = r""""(\d\d?[-/]\d\d?[-/]\d{4})"""


class JsonReader(LineReader):
    """A last line is whole if it is a valid object, since no such line is the start of another."""

    format = "json"
    padding = b" \t\r"

    def infer(self) -> list[pa.Field]:
        objects = self._objects(self._head()).records
        if (keys := len(json_records.keys_of(objects))) > _MAX_INFERRED_KEYS:
            raise Unreadable(f"has {keys:,} different keys, which is too many for columns.", "Pass schema=...")
        return json_fields(objects, self._spelling)

    def joined(self, pieces: list[Piece]) -> list[Piece]:
        """Each piece costs a query. The limit also keeps an oversize record apart."""
        longer = pieces[:1]
        for piece in pieces[1:]:
            if longer[-1].end == piece.start and piece.end - longer[-1].start <= MAX_RECORD_BYTES:
                piece = Piece(longer[-1].start, piece.end, longer.pop().size + piece.size)
            longer.append(piece)
        return longer

    def _parse(self, task: Task, sieve: Sieve, wanted: pa.Schema, closed: bool) -> dict[str, pa.Array]:
        columns = json_records.read_records(sieve, wanted, self._spelling, closed=closed)
        empty = [name for name, values in columns.items() if values.null_count == len(values) > 0]
        empty = [name for name in empty if name.lower() not in self.folders]
        if empty and not self.options.allow_missing:
            keys = {key.lower(): key for key in json_records.keys_of(sieve.records)}
            others = keys.keys() - {name.lower() for name in self.options.schema.names}
            # The text names no file, since a key that is merely rare would be said of many.
            for name in (name for name in empty if others and name.lower() not in keys):
                warn(
                    task,
                    f"records at {self.content.watched.url} lack the key {name}, which is read as null, and have keys "
                    f"that the schema lacks, such as {keys[min(others)]}. "
                    "If that is right, pass allowMissingColumns=True",
                )
        return columns

    def _data_start(self) -> int:
        start = super()._data_start()
        if _DOCUMENT.match(head := self._glance[start:]):
            objects = len(re.findall(rb"(?m)^\{.*\}\r?$", head))
            if 2 * objects < len(head.strip().splitlines()):
                raise Unreadable(
                    "looks like a JSON array or an indented document, not one object on each line.",
                    "Save it as JSON lines, for example with: jq -c 'if type == \"array\" then .[] else . end'",
                )
        return start

    def _ending(self, tail: bytes) -> tuple[Ending, int]:
        data = self._utf8(tail)
        whole = len(self._objects(Sieve(data, line_bounds(data))))
        return Ending.COMPLETE if whole else Ending.PLAUSIBLE if data.isspace() else Ending.INCOMPLETE, len(tail)

    @cached_property
    def _spelling(self) -> Spelling:
        return Spelling(self._sample, timestamp_format=self.options.timestamp_format, json=True)

    def _sample(self, test: Callable[[pa.DataType], bool]) -> pa.Array:
        """Strings that begin like a date, at any depth. JSON leaves nothing else in doubt."""
        text = "".join(self._head().records.to_pylist())
        return pa.array(re.findall(_DATE_VALUES, text), pa.string())

    @staticmethod
    def _objects(sieve: Sieve) -> Sieve:
        json_records.keep_objects(sieve)
        json_records.keep_valid(sieve)
        return sieve
