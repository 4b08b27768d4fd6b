"""The `metadata` option of sources: columns that say where each record came from."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pyarrow as pa

from dstream.core import codes
from dstream.expr.schemas import check_names

Metadata = bool | Sequence[str] | Mapping[str, str]


def metadata_columns(
    metadata: Metadata, payload: pa.Schema, offered: Collection[str], usual: Sequence[str], source: str
) -> dict[str, str]:
    """The column for each field that the user asks for. `True` asks for the `usual` ones."""
    listed: Any = usual if metadata is True else [metadata] if isinstance(metadata, str) else metadata or ()
    if not isinstance(listed, Mapping | list | tuple) or not all(isinstance(f, str) and f in offered for f in listed):
        raise codes.INVALID_ARGUMENT(f"metadata is True, or some of {', '.join(offered)}; not {metadata!r}.")
    columns = dict(listed) if isinstance(listed, Mapping) else {field: field for field in listed}
    for field, name in columns.items():
        if not isinstance(name, str) or name.lower() in map(str.lower, payload.names):
            raise codes.DUPLICATE_COLUMN(
                f"the metadata {field} cannot be called {name!r}, beside the columns {', '.join(payload.names)}.",
                f'Give it a name of its own: metadata={{"{field}": "{source}_{field}"}}',
            )
    check_names([*payload.names, *columns.values()])
    return columns
