"""Files with a JSON object on each line."""

import re
from collections.abc import Callable
from functools import cached_property

import pyarrow as pa

from dstream.connectors.files.content import Unreadable
from dstream.connectors.files.line_reader import LineReader
from dstream.connectors.files.reader import Ending
from dstream.core.task import Task
from dstream.graph.rejects import warn
from dstream.kernel import json_records
from dstream.kernel.inference import json_fields
from dstream.kernel.records import Sieve, line_bounds
from dstream.kernel.spelling import Spelling

_DOCUMENT = re.compile(rb'\s*(?:\[\s*\{|\{[ \t\r]*\n\s*")')
_DATE_VALUES = r""""(\d\d?[-/]\d\d?[-/]\d{4})"""


class JsonReader(LineReader):
    """A last line is whole if it is a valid object, since no such line is the start of another."""

    format = "json"
    padding = b" \t\r"

    def infer(self) -> list[pa.Field]:
        return json_fields(self._objects(self._head()).records, self._spelling)

    def _parse(self, task: Task, sieve: Sieve, wanted: pa.Schema, closed: bool) -> dict[str, pa.Array]:
        columns = json_records.read_records(sieve, wanted, self._spelling, closed=closed)
        empty = [name for name, values in columns.items() if values.null_count == len(values) > 0]
        if empty and not self.options.allow_missing:
            keys = {key.lower(): key for key in json_records.keys_of(sieve.records)}
            missing = [name for name in empty if name.lower() not in keys | self.folders]
            others = [keys[key] for key in keys.keys() - {name.lower() for name in self.options.schema.names}]
            if missing and others:
                warn(
                    task,
                    f"no record read from {self.content.label} has the key {', '.join(missing)}, so that is null. "
                    f"Keys that the schema lacks: {', '.join(sorted(others)[:10])}",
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
