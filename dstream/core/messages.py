"""The `dstream` logger. It writes to standard error unless the program has set up logging to a console itself."""

import logging
import shlex
import sys
from datetime import UTC, datetime, timedelta

from dstream.core.secrets import scrub

log = logging.getLogger("dstream")


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not any(getattr(handler, "stream", None) in (sys.stderr, sys.stdout) for handler in logging.root.handlers):
            erase = "\r\x1b[K" if sys.stderr.isatty() else ""  # A progress line may be showing.
            # A notebook paints standard error red.
            is_calm = record.levelno <= logging.INFO and type(sys.stdout).__module__.startswith("ipykernel")
            print(f"{erase}dstream: {self.format(record)}", file=sys.stdout if is_calm else sys.stderr, flush=True)


def _mask(record: logging.LogRecord) -> bool:
    record.msg, record.args = scrub(record.getMessage()), None
    if record.exc_info:
        record.exc_text, record.exc_info = scrub(logging.Formatter().formatException(record.exc_info)), None
    return True


log.addFilter(_mask)
log.addHandler(_Console())
log.setLevel(logging.INFO)


def count(number: int, noun: str) -> str:
    """A number with its noun.

    >>> count(1, "row"), count(1200, "row"), count(2, "batch")
    ('1 row', '1,200 rows', '2 batches')
    """
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"


def savepoint_remedy(url: str, batch: int) -> str:
    """The way on from a damaged checkpoint, by a batch that is whole."""
    return (
        f"Or go on from batch {batch}, which --batch {batch} can still show: "
        f"dstream savepoint {shlex.quote(url)} NEW --batch {batch}\n"
        f"  Then run the job with the checkpoint NEW and new output. That gets the batches from {batch + 1} on, "
        "which the old output may hold too."
    )


def format_time(us: int) -> str:
    """Microseconds since the epoch, in UTC.

    >>> format_time(86_400_000_000)
    '1970-01-02 00:00:00'
    """
    try:
        return str((datetime.fromtimestamp(0, UTC) + timedelta(microseconds=us)).replace(tzinfo=None))
    except OverflowError:
        return "the end of time" if us > 0 else "the start of time"
