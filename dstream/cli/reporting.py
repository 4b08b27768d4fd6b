"""How a command shows an error, and text or tables that come from a job's data."""

import shutil
import sys

import pyarrow as pa

from dstream.cli import interrupts
from dstream.core.errors import format_failure
from dstream.ui.frames import format_table, printable, shortened


class UsageError(Exception):
    """The command line is wrong."""


def report(error: BaseException) -> None:
    """Print an error to standard error, unless it follows from Ctrl-C."""
    if not (interrupts.interrupted or isinstance(error, KeyboardInterrupt)):
        print(format_failure(error), end="", file=sys.stderr, flush=True)


def show(text: str, lines: int = 1) -> None:
    """Print text from a checkpoint. On a terminal it is shortened to so many lines."""
    width = _terminal_width()
    print(shortened(printable(text), width and width * lines))


def show_table(rows: pa.Table, *, fit: bool = True) -> None:
    """Print a table. On a terminal its text is shortened to fit."""
    print(format_table(rows, _terminal_width() if fit else None))


def _terminal_width() -> int | None:
    return max(shutil.get_terminal_size().columns, 20) if sys.stdout.isatty() else None
