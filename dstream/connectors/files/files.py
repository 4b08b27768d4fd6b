"""A watched path with the way in which its files are read, and the errors that name a file and the way to go on."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from dstream.connectors.files.content import SMALL_BYTES, Changed, NotWhole, Unreadable
from dstream.connectors.files.listing import Stat, Watched
from dstream.connectors.files.reader import Options, Reader
from dstream.core import codes
from dstream.core.errors import InputError
from dstream.formats.locale import Ambiguous

_AHEAD = 16

Opened = tuple[Reader, Stat | None]


@dataclass(frozen=True)
class Files:
    """Workers get a pickled copy."""

    watched: Watched
    reader_type: type[Reader]
    options: Options

    def open(self, name: str, size: int, inode: int = 0) -> Reader:
        """The reader of a file's first `size` bytes. Nothing is fetched yet, or from any but that `inode`."""
        reader = self.reader_type(self.watched, name, size, self.options)
        reader.content.inode = inode
        return reader

    def open_all(
        self, members: Iterable[tuple[str, int | None, int]], ahead: int = _AHEAD
    ) -> Iterator[Callable[[], Opened]]:
        """For each name, size and inode, a call that opens the file; at its present size if none is given.

        On a remote store, where a small file costs one round trip and little else, several are fetched at once.
        """
        if self.watched.storage.local or ahead == 1:
            yield from (functools.partial(self._fetch, *member) for member in members)
            return
        with ThreadPoolExecutor(_AHEAD, "dstream-fetch") as pool:
            waiting: deque[Callable[[], Opened]] = deque()
            for member in members:
                waiting.append(pool.submit(self._fetch, *member).result)
                if len(waiting) >= min(ahead, _AHEAD):
                    yield waiting.popleft()
            yield from waiting

    def edited(self, name: str) -> InputError:
        """The error for a file that is neither what was read, nor new."""
        return self._error(
            codes.INPUT_CHANGED,
            name,
            "has been edited in the part that was read, so some of its records would count twice.",
            "Put the old content back, or delete the file. To have all of it read as new input, first copy it to an "
            "unrelated name.",
        )

    @contextlib.contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        """Turn what is wrong with a file into an `InputError`."""
        try:
            with self.watched.storage.guard():
                yield
        except FileNotFoundError:
            cause = "has vanished before all that was planned of it was read."
            raise self._error(codes.INPUT_CHANGED, name, cause, "Put it back.") from None
        except Changed:
            cause = "has been rewritten, and what was planned of it is in no other file there."
            raise self._error(codes.INPUT_CHANGED, name, cause, "Put the old content back.") from None
        except NotWhole as error:
            cause = f"is cut short or damaged: {error}"
            raise self._error(codes.READ_FAILED, name, cause, "Replace it with a whole one.") from None
        except Ambiguous as error:
            cause, remedy = error.args
            raise self._error(codes.READ_FAILED, name, f"is ambiguous: {cause}.", f"{remedy}.") from None
        except Unreadable as error:
            raise self._error(codes.READ_FAILED, name, *error.args) from None

    def _fetch(self, name: str, size: int | None, inode: int) -> Opened:
        stat = self.watched.stat(name) if size is None else None
        reader = self.open(name, stat.size if stat else size or 0, inode)
        if reader.content.size <= SMALL_BYTES:
            reader.content.raw(0, 1)
        return reader, stat

    def _error(self, code: codes.Code[InputError], name: str, cause: str, remedy: str) -> InputError:
        return code(
            f"{self.watched.label(name)} {cause}",
            f"{remedy} Or leave out every file of this name from now on: pass {self.watched.skip_option(name)}",
        )
