"""How a command shows an error: the user's own frames, then what went wrong and the remedy."""

import sys

from dstream.core.errors import format_failure


class UsageError(Exception):
    """The command line is wrong."""


def report(error: BaseException) -> None:
    """Print an error to standard error."""
    print(format_failure(error), end="", file=sys.stderr, flush=True)
