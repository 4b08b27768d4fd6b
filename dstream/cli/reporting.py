"""How a command shows an error: the user's own frames, then what went wrong and the remedy."""

import sys
import traceback

from dstream.core.errors import BatchFailed, DStreamError, RemoteTraceback, UserCodeError, user_trace


class UsageError(Exception):
    """The command line is wrong."""


def report(error: BaseException) -> None:
    """Print an error to standard error."""
    cause = error.__cause__ if isinstance(error, BatchFailed) else None
    if isinstance(cause, UserCodeError):
        text = cause.trace
    elif cause is not None:  # Nobody foresaw it, so every frame may matter.
        remote = cause.__cause__
        text = (
            str(remote).lstrip() if isinstance(remote, RemoteTraceback) else "".join(traceback.format_exception(cause))
        )
    else:
        text = user_trace(error, chain=not isinstance(error, DStreamError))
    if cause is not None or not text:
        text += f"{type(error).__name__}: {error}\n"
    print(text.replace("dstream.core.errors.", ""), end="", file=sys.stderr, flush=True)
