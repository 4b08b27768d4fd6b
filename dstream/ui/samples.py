"""A few of the newest rejected rows for each reason. However many there are, only a few files are read."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from dstream.checkpoint.writer import published_name
from dstream.core.messages import log
from dstream.core.secrets import scrub
from dstream.core.storage import Storage

_ROWS = 4
_KEPT_FILES = 16
_SHOWN_CHARACTERS = 400
_SEARCHED_CHARACTERS = 10_000

Row = dict[str, Any]


class Samples(NamedTuple):
    """`rows` are newest first. `unreadable` are the reasons whose newest files are all gone or damaged."""

    rows: list[Row]
    unreadable: list[str]


class RejectedSamples:
    """The driver's thread notes file names, and one other thread reads them."""

    def __init__(self) -> None:
        self._files: dict[str, deque[str]] = {}
        self._tails: dict[tuple[str, str], list[Row]] = {}

    def note(self, reason: str, files: Sequence[str]) -> None:
        """A batch has rejected rows for `reason` into `files`, the newest last."""
        self._files.setdefault(reason, deque(maxlen=_KEPT_FILES)).extend(files)

    def read(self, storage: Storage) -> Samples:
        """Each file is read once. One that cannot be is skipped, and tried again next time."""
        tails, samples = {}, Samples([], [])
        for reason, files in self._files.copy().items():
            rows: list[Row] = []
            for name in reversed(files.copy()):
                if len(rows) < _ROWS:
                    tails[reason, name] = self._tails.get((reason, name)) or _tail(storage, name, reason)
                    rows += tails[reason, name]
            samples.rows.extend(rows[:_ROWS])
            if not rows:
                samples.unreadable.append(reason)
        self._tails = tails
        samples.rows.sort(key=lambda row: -row["batch"])
        return samples


def _tail(storage: Storage, staged: str, reason: str) -> list[Row]:
    """A file's last rows, newest first."""
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    rows: deque[Row] = deque(maxlen=_ROWS)
    try:
        with storage.fs.open(storage.path(published_name(staged)), "rb") as file:
            for part in pq.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False).iter_batches(use_threads=False):
                rows.extend(part.filter(pc.equal(part["reason"], reason))[-_ROWS:].to_pylist())
    except (OSError, pa.ArrowException):
        log.debug("could not read rejected rows", exc_info=True)
        return []
    texts = ("reason", "origin", "detail", "record")
    return [{"batch": row["batch"], **{name: _short(row[name] or "") for name in texts}} for row in reversed(rows)]


def _short(text: str) -> str:
    masked = scrub(text[:_SEARCHED_CHARACTERS])  # First, since half a URL would not be known for one.
    return masked if len(masked) <= _SHOWN_CHARACTERS else f"{masked[:_SHOWN_CHARACTERS]}…"
