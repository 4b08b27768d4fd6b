"""Every error that dstream raises on purpose. A message names the cause and, on a second line, the remedy."""

import contextlib
import os
import reprlib
import traceback
from pathlib import Path
from typing import NoReturn

from dstream.core.secrets import scrub

_PLUMBING = (f"{Path(__file__).parent.parent}{os.sep}", contextlib.__file__)


class DStreamError(Exception):
    """The base of dstream's own errors."""

    def __init__(self, cause: str, remedy: str | None = None) -> None:
        super().__init__(scrub(cause if remedy is None else f"{cause}\n  {remedy}"))


class JobError(DStreamError, ValueError):
    """The job, as written, cannot run or would give a wrong answer."""


class StateMismatch(DStreamError):
    """The checkpoint holds state that no longer fits the job."""


class CheckpointError(DStreamError):
    """The checkpoint is damaged, partial, or of a format that this release cannot read."""


class Superseded(DStreamError):
    """A newer driver has opened the checkpoint, so this one must not act again."""


class InputError(DStreamError):
    """A source's input cannot be read, and setting single records aside would not help."""


class OutputError(DStreamError):
    """A sink's destination cannot take this job's output."""


class Unavailable(DStreamError):
    """An outside system is away, and may come back. The job waits for it, for up to `dstream.outage-timeout`.

    A source, a sink or the job's own code may raise it, on the driver or in a task. The batch is then tried again.
    """


class StorageRefused(DStreamError, OSError):
    """Storage has refused a request, and waiting would not change its answer."""


class DivergedTask(DStreamError):
    """Two executions of one task both reached the results, which may therefore disagree."""


class BatchFailed(DStreamError):
    """A batch failed at every attempt. Nothing of it was committed; the error that stopped it is the cause."""

    def _render_traceback_(self) -> list[str]:
        """What IPython shows."""
        return format_failure(self).splitlines()


class UserCodeError(DStreamError):
    """A function or SQL expression of the job failed. `trace` is the traceback of the user's own frames."""

    trace = ""


class RemoteTraceback(Exception):
    """Stands as the cause of an error that was raised in another process."""


NO_ROW = object()
_short = reprlib.Repr()
_short.maxstring = _short.maxother = 200


def blame(step: str, error: Exception, row: object = NO_ROW, origin: str | None = None) -> NoReturn:
    """Raise the error that says that user code in `step` raised `error`.

    Steps pull rows from one another, so an error that already names its step passes through unchanged.
    """
    if isinstance(error, DStreamError):
        raise error
    on_row = "" if row is NO_ROW else f" on {_short.repr(row)}"
    of_input = f" (input: {origin})" if origin else ""
    blamed = UserCodeError(f"step {step} failed{on_row}{of_input}: {type(error).__name__}: {error}")
    blamed.trace = user_trace(error)
    raise blamed from error


def one_line(error: BaseException) -> str:
    """An error for use inside another message."""
    return str(error) if isinstance(error, DStreamError) else f"{type(error).__name__}: {error}".removesuffix(": ")


def user_trace(error: BaseException, *, chain: bool = True) -> str:
    """Format `error` without dstream's own frames; empty if there are no others."""
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith(_PLUMBING)]
    return "".join(summary.format(chain=chain)) if summary.stack else ""


def format_failure(error: BaseException) -> str:
    """The user's own frames, then what went wrong and the remedy. Secrets are masked."""
    cause = error.__cause__ if isinstance(error, BatchFailed) else None
    if isinstance(cause, UserCodeError):
        text = cause.trace
    elif isinstance(cause, DStreamError):
        text = ""
    elif cause is not None:  # Nobody foresaw it, so every frame may matter.
        remote = cause.__cause__
        is_remote = isinstance(remote, RemoteTraceback)
        text = str(remote).lstrip() if is_remote else "".join(traceback.format_exception(cause))
    else:
        text = user_trace(error, chain=not isinstance(error, DStreamError))
    if cause is not None or not text:
        text += f"{type(error).__name__}: {error}\n"
    return scrub(text.replace("dstream.core.errors.", ""))
