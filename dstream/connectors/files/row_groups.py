"""The size of a Parquet row group once decoded, and reading a part of one.

The footer gives only the encoded size, and a value that repeats takes next to no room until it is decoded.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.connectors.files.content import StoredFile
from dstream.formats.records import Offsets

_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}
_DICTIONARY_ROWS, _PREFIXED_ROWS = 1024, 64
_PROBED_BYTES = 1 << 20
_UNEVEN = 4


def open_file(source: Any, **options: Any) -> Any:
    """A `ParquetFile`."""
    import pyarrow.parquet as pq

    return pq.ParquetFile(source, coerce_int96_timestamp_unit="us", page_checksum_verification=True, **options)


def decoded_sizes(source: Any, file: Any, group: int, enough: int) -> tuple[Offsets, Offsets]:
    """Rising row numbers, from 0 to the group's count, and about how many bytes all rows before each decode to.

    Text is looked at unless the group could not exceed `enough` bytes.
    """
    meta = file.metadata.row_group(group)
    columns = [meta.column(at) for at in range(meta.num_columns)]
    widths = (file.schema.column(at).length or _WIDTHS.get(c.physical_type, 8) for at, c in enumerate(columns))
    least = sum(max(c.total_uncompressed_size, c.num_values * w) for c, w in zip(columns, widths, strict=True))
    ends, sizes = np.array([0, meta.num_rows]), np.array([0, max(least, 1)])
    texts = [c for c in columns if c.physical_type == "BYTE_ARRAY"]
    shared = [c for c in texts if c.has_dictionary_page or "DELTA_BYTE_ARRAY" in c.encodings]
    if sum(c.num_values * c.total_uncompressed_size for c in shared) <= enough:
        return ends, sizes
    coded = [c.path_in_schema for c in shared if "DELTA_BYTE_ARRAY" not in c.encodings]
    probe = open_file(
        source, metadata=file.metadata, read_dictionary=coded, buffer_size=_PROBED_BYTES, pre_buffer=False
    )
    step = _DICTIONARY_ROWS if len(coded) == len(shared) else _PREFIXED_ROWS
    step = max(1, min(step, meta.num_rows * _PROBED_BYTES // least))
    batches = probe.iter_batches(step, [group], [c.path_in_schema for c in shared], use_threads=False)
    stored, rows = sum(c.total_uncompressed_size for c in shared), []
    for batch in batches:
        dictionaries: list[pa.Array] = []
        rows.append(np.sum([_text_bytes(array, dictionaries) for array in batch.columns], axis=0))
        longest = sum(pc.max(pc.binary_length(values)).as_py() or 0 for values in dictionaries)
        typical = max(rows[0].mean(), least / meta.num_rows)
        # The first rows come with each whole dictionary. If no value in those is far longer, they stand for the rest.
        if len(rows) == 1 and len(coded) == len(shared) and longest <= _UNEVEN * typical:
            return ends, np.array([0, least + max(round(rows[0].mean() * meta.num_rows) - stored, 0)])
    each = np.concatenate([[0], *rows]) + (least - stored) / meta.num_rows
    return np.arange(meta.num_rows + 1), np.maximum(np.cumsum(each) - each[0], np.arange(meta.num_rows + 1)).astype(int)


def _text_bytes(array: pa.Array, dictionaries: list[pa.Array]) -> Offsets:
    """For each row, at any depth. It adds the dictionaries that it meets to the list."""
    if isinstance(array, pa.ExtensionArray):
        return _text_bytes(array.storage, dictionaries)
    if pa.types.is_struct(array.type):
        return sum((_text_bytes(part, dictionaries) for part in array.flatten()), np.zeros(len(array), int))
    if pa.types.is_map(array.type):
        array = array.cast(pa.list_(array.type.field(0)))
    if pa.types.is_nested(array.type):
        sizes = _text_bytes(array.flatten(), dictionaries)
        counts = pc.fill_null(pc.list_value_length(array), 0).to_numpy()
        return np.bincount(np.repeat(np.arange(len(array)), counts), sizes, len(array)).astype(int)
    if pa.types.is_dictionary(array.type):
        dictionaries.append(values := array.dictionary.cast(pa.large_binary()))
        lengths = pc.binary_length(values).take(array.indices)
    elif pa.types.is_decimal(array.type):
        return np.zeros(len(array), int)
    else:
        lengths = pc.binary_length(array.cast(pa.large_binary()))
    return pc.fill_null(lengths, 0).to_numpy()


@dataclass
class GroupStream:
    """A row group that is decoded a few rows at a time. `held` is what has been decoded from the row `start` on."""

    stored: StoredFile
    batches: Iterator[pa.RecordBatch]
    start: int = 0
    held: list[pa.RecordBatch] = field(default_factory=list)

    def read(self, start: int, end: int) -> list[pa.RecordBatch]:
        """These rows. It goes on from `end`."""
        taken = []
        while self.start < end:
            try:
                batch = self.held.pop() if self.held else next(self.batches)
            finally:
                self.stored.raise_failure()
            wanted = batch[: end - self.start]
            if len(wanted) < len(batch):
                self.held.append(batch[len(wanted) :])
            if self.start + len(wanted) > start:
                taken.append(wanted[max(start - self.start, 0) :])
            self.start += len(wanted)
        return taken
