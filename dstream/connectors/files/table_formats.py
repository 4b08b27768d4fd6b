"""Folders that are tables with a log of their own. Their data files repeat rows, so none is read as loose files."""

import posixpath
import re
from collections.abc import Iterable, Iterator

from dstream.core import codes

MARKERS = ("_delta_log", ".hoodie", "metadata")
"""The folders whose content can show that their parent is a table."""

_MARKED = re.compile(r"(?P<table>|.*/)(?:(?P<delta>_delta_log)/|(?P<hudi>\.hoodie)/|metadata/[^/]*\.metadata\.json)")
_NAMES = {"delta": "a Delta Lake", "hudi": "an Apache Hudi", "table": "an Apache Iceberg"}


def refuse_tables(paths: Iterable[str], files: Iterable[str]) -> None:
    """Raise if one of `paths` belongs to the log of a table that holds one of `files`. All are whole URLs."""
    marked = filter(None, map(_MARKED.match, paths))
    tables = {found["table"]: _NAMES[found.lastgroup or "table"] for found in marked}
    prefixes = tuple(tables)
    if file := next((file for file in files if file.startswith(prefixes)), None) if tables else None:
        table = next(table for table in tables if file.startswith(table))
        raise codes.READ_FAILED(
            f"{table[:-1]} is {tables[table]} table, and not a folder of loose files. Only its log says which files "
            "count, so rows would be read twice after a compaction, and deleted rows would be read too.",
            "Export its rows to another folder with the table's own library, and read that. "
            "If the table only lies below the watched folder, leave it out with a glob.",
        )


def possible_tables_above(folder: str) -> Iterator[str]:
    """The folders of which this one may be a partition, or the data.

    >>> list(possible_tables_above("/lake/orders/data/day=1"))
    ['/lake/orders/data', '/lake/orders']
    """
    while "=" in (base := posixpath.basename(folder)) or base == "data":
        yield (folder := posixpath.dirname(folder))
