"""What a command prints: errors, text and tables from a job's data, and the progress line of `dstream run`."""

import shutil
import sys
import time
from typing import TextIO

import pyarrow as pa
from dask.utils import format_bytes

from dstream.checkpoint.records import Plan
from dstream.cli import interrupts
from dstream.core.errors import format_failure
from dstream.core.messages import count, format_time
from dstream.core.progress import Progress, format_seconds
from dstream.graph.observer import Observer
from dstream.ui.frames import format_table, printable, shortened

_BAR = 20
_LOG_EVERY_SECONDS = 5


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


class ProgressLine(Observer):
    """It has a bar while the job catches up on a backlog. A log gets a new line, at most every few seconds."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._in_place = stream, stream.isatty()
        self._rows_in = self._rows_out = self._rejected = self._worked_off = 0
        self._logged_at = -float("inf")

    def output_started(self, plan: Plan, index: int, label: str) -> None:
        if label.startswith(("pprint", "foreach")):  # These print, and should begin on a clean line.
            self.erase()

    def batch_committed(self, progress: Progress) -> None:
        self._rows_in += sum(progress.rows_in.values())
        self._rows_out += sum(progress.rows_out.values())
        self._rejected += sum(progress.rejected.values())
        parts = [f"batch {progress.batch} in {progress.duration_ms:,.0f} ms"]
        self._worked_off = self._worked_off + progress.input_bytes if progress.backlog_bytes else 0
        if progress.backlog_bytes:
            done = self._worked_off / (self._worked_off + progress.backlog_bytes)
            bar = ("#" * int(done * _BAR)).ljust(_BAR, "-")
            parts.insert(0, f"[{bar}] {int(done * 100)}%, {format_bytes(progress.backlog_bytes)} to go")
        if progress.lag_ms > max(progress.interval_ms, 1000):
            parts.append(f"lag {format_seconds(progress.lag_ms / 1000)}")
        parts.append(f"{count(self._rows_in, 'row')} in, {self._rows_out:,} out, {self._rejected:,} rejected")
        if progress.watermark_us is not None:
            parts.append(f"watermark {format_time(progress.watermark_us)}")
        line = " | ".join(parts)
        if self._in_place:
            print(f"\r{line[: shutil.get_terminal_size().columns - 1]}\x1b[K", end="", file=self._stream, flush=True)
        elif time.monotonic() - self._logged_at >= _LOG_EVERY_SECONDS:
            self._logged_at = time.monotonic()
            print(f"dstream: {line}", file=self._stream, flush=True)

    def erase(self) -> None:
        """Leave the terminal's line empty."""
        if self._in_place:
            print("\r\x1b[K", end="", file=self._stream, flush=True)
