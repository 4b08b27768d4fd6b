"""The hidden columns that travel with a table's rows. Users never see them, and cannot take their prefix."""

import pyarrow as pa

PREFIX = "_ds_"

TIME = "_ds_time"
"""Event time, as int64 microseconds since the epoch. Present and never null downstream of a watermark."""

DELETED = "_ds_deleted"
"""In state, a tombstone. In an updating stream (a changelog), a retraction."""

PAIR = "_ds_pair"
"""In an updating stream, an int64 shared within a partition by one key's old row and its new one."""

EARLIEST = -(2**62)
LATEST = 2**62
"""Times before and after every real one, with room to add a duration."""


def key_column(index: int) -> str:
    """In an updating stream, a copy of a key, which outlives any `select`."""
    return f"_ds_key{index}"


def hidden(schema: pa.Schema) -> list[str]:
    return [name for name in schema.names if name.startswith(PREFIX)]


def visible(schema: pa.Schema) -> pa.Schema:
    """The user's own columns."""
    return pa.schema([field for field in schema if not field.name.startswith(PREFIX)])
