"""A few of the newest rejected rows for each reason. However many there are, only the heads of a few files are read."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from dstream.checkpoint.writer import published_name
from dstream.core.secrets import scrub
from dstream.core.storage import Storage

_ROWS = 4
_FILES_PER_BATCH = 6
_SHOWN_CHARACTERS = 400
_SEARCHED_CHARACTERS = 10_000


class RejectedSamples:
    """The driver's thread notes file names, and one other thread reads them."""

    def __init__(self) -> None:
        self._files: dict[str, deque[Sequence[str]]] = {}
        self._heads: dict[str, list[dict[str, Any]]] = {}

    def note(self, reasons: Iterable[str], files: Sequence[str]) -> None:
        """A batch has rejected rows for `reasons`, into `files`."""
        for reason in reasons:
            spread = files[:: math.ceil(len(files) / _FILES_PER_BATCH) or 1]
            self._files.setdefault(reason, deque(maxlen=_ROWS)).appendleft([*spread, *files[-1:]])

    def read(self, storage: Storage) -> list[dict[str, Any]]:
        """Newest first."""
        names = dict.fromkeys(name for batches in self._files.copy().values() for b in batches.copy() for name in b)
        self._heads = {name: self._heads.get(name) or _head(storage, name) for name in names}
        by_reason: dict[str, list[dict[str, Any]]] = {}
        for row in _newest_first(row for head in self._heads.values() for row in head):
            by_reason.setdefault(row["reason"], []).append(row)
        return _newest_first(row for rows in by_reason.values() for row in rows[:_ROWS])


def _newest_first(rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(rows, key=lambda row: -row["batch"])


def _head(storage: Storage, staged: str) -> list[dict[str, Any]]:
    import pyarrow.parquet as pq

    with storage.fs.open(storage.path(published_name(staged)), "rb") as file:
        rows = next(pq.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False).iter_batches(_ROWS)).to_pylist()
    texts = ("reason", "origin", "detail", "record")
    return [{"batch": row["batch"], **{name: _short(row[name] or "") for name in texts}} for row in rows]


def _short(text: str) -> str:
    masked = scrub(text[:_SEARCHED_CHARACTERS])  # First, since half a URL would not be known for one.
    return masked if len(masked) <= _SHOWN_CHARACTERS else f"{masked[:_SHOWN_CHARACTERS]}…"
