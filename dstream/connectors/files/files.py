"""A watched path with the way in which its files are read, and the errors that name a file and the way to go on."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from dstream.connectors.files.content import Changed, NotWhole, Unreadable
from dstream.connectors.files.ledger import Entry
from dstream.connectors.files.listing import Watched
from dstream.connectors.files.reader import Options, Reader
from dstream.core.errors import InputError
from dstream.kernel.spelling import Ambiguous


@dataclass(frozen=True)
class Files:
    """Workers get a pickled copy."""

    watched: Watched
    reader_type: type[Reader]
    options: Options

    def open(self, name: str, size: int) -> Reader:
        """The reader of a file's first `size` bytes. Nothing is fetched yet."""
        return self.reader_type(self.watched, name, size, self.options)

    def verify(self, reader: Reader, entry: Entry) -> None:
        """Raise `Changed` unless the file still begins with the bytes that `entry` stands for."""
        size = reader.content.size
        fits = size >= entry.span if reader.grows else size == entry.span
        if not fits or reader.content.fingerprint(entry.span) != entry.fingerprint:
            raise Changed

    @contextlib.contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        """Turn what is wrong with a file into an `InputError`."""
        try:
            yield
        except FileNotFoundError:
            raise self._error(
                name, "has vanished before all that was planned of it was read.", "Put it back."
            ) from None
        except Changed:
            remedy = "Put the old content back; new content needs a new name."
            raise self._error(name, "has been rewritten since it was planned or read.", remedy) from None
        except NotWhole as error:
            raise self._error(name, f"is cut short or damaged: {error}", "Replace it with a whole one.") from None
        except Ambiguous as error:
            raise self._error(name, f"is ambiguous: {error.args[0]}.", f"{error.args[1]}.") from None
        except Unreadable as error:
            raise self._error(name, *error.args) from None

    def _error(self, name: str, cause: str, remedy: str) -> InputError:
        return InputError(
            f"{self.watched.label(name)} {cause}",
            f"{remedy} Or go on without the rest of this file: pass {self.watched.skip_option(name)}",
        )
