"""The classes of dstream's errors, which `codes` makes. A message is the cause and, on a second line, the remedy."""

import contextlib
import os
import reprlib
import traceback
from pathlib import Path
from typing import NoReturn

from dstream.core.secrets import scrub

_PLUMBING = (f"{Path(__file__).parent.parent}{os.sep}", contextlib.__file__)


class DStreamError(Exception):
    """The base of dstream's own errors. `code` names the kind of fault, and stays the same when wording changes.

    Args:
        cause: What went wrong.
        remedy: What to do about it.
        code: The error code, if not the default of the class.
    """

    code = "UNCLASSIFIED"

    def __init__(self, cause: str, remedy: str | None = None, *, code: str | None = None) -> None:
        super().__init__(scrub(cause if remedy is None else f"{cause}\n  {remedy}"))
        if code:
            self.code = code
        self.add_note(f"  Error code: {self.code}")  # Tracebacks show a note, and messages that quote this one do not.

    @property
    def cause_code(self) -> str | None:
        """The code of the dstream error that caused this one, such as the error that failed a batch."""
        return self.__cause__.code if isinstance(self.__cause__, DStreamError) else None


class JobError(DStreamError, ValueError):
    """The job, as written, cannot run or would give a wrong answer."""

    code = "INVALID_JOB"


class StateMismatch(DStreamError):
    """The checkpoint holds state that no longer fits the job."""

    code = "INCOMPATIBLE_STATE"


class CheckpointError(DStreamError):
    """The checkpoint is damaged, partial, or of a format that this release cannot read."""

    code = "CHECKPOINT_CORRUPT"


class Superseded(DStreamError):
    """A newer driver has opened the checkpoint, which fences this one: it must not act again."""

    code = "DRIVER_FENCED"


class InputError(DStreamError):
    """A source's input cannot be read, and rejecting single records would not help."""

    code = "READ_FAILED"


class OutputError(DStreamError):
    """A sink's destination cannot take this job's output."""

    code = "WRITE_FAILED"


class Unavailable(DStreamError):
    """An outside system is down, and may come back. The job waits for it, for up to `dstream.outage-timeout`.

    A source, a sink or the job's own code may raise it, on the driver or in a task. The batch is then tried again.
    """

    code = "SERVICE_UNAVAILABLE"


class StorageRefused(DStreamError, OSError):
    """Storage has refused a request, and waiting would not change its answer."""

    code = "STORAGE_REFUSED"


class DivergedTask(DStreamError):
    """Two executions of one task both reached the results, which may therefore disagree."""

    code = "TASK_DIVERGED"


class BatchFailed(DStreamError):
    """A batch failed at every attempt. Nothing of it was committed; the error that stopped it is the cause."""

    code = "BATCH_FAILED"

    def _render_traceback_(self) -> list[str]:
        """What IPython shows."""
        return format_failure(self).splitlines()


class UserCodeError(DStreamError):
    """A function or SQL expression of the job failed. `trace` is the traceback of the user's own frames."""

    code = "USER_CODE_FAILED"
    trace = ""


class RemoteTraceback(Exception):
    """Stands as the cause of an error that was raised in another process."""


NO_ROW = object()
BRIEF = reprlib.Repr()
BRIEF.maxstring = BRIEF.maxother = 200


def blame(step: str, error: Exception, row: object = NO_ROW, origin: str | None = None) -> NoReturn:
    """Raise the error that says that user code in `step` raised `error`.

    Steps pull rows from one another, so an error that already names its step passes through unchanged.
    """
    if isinstance(error, DStreamError):
        raise error
    on_row = "" if row is NO_ROW else f" on {BRIEF.repr(row)}"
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
    """The user's own frames, then what went wrong, the remedy and the code. Secrets are masked."""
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
        if isinstance(error, DStreamError):
            text += f"  Error code: {', caused by '.join(filter(None, [error.code, error.cause_code]))}\n"
    return scrub(text.replace("dstream.core.errors.", ""))
