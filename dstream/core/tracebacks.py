"""Masks secrets in what Python itself prints for an error that nothing catches, in any thread."""

import contextlib
import functools
import io
import sys
import threading
from collections.abc import Callable
from typing import Any, TextIO, cast

from dstream.core import secrets

_SHORTEST = 6
"""A variable's name is only a hint, and `TOKENIZERS_PARALLELISM=false` must not hide every "false"."""

_printing = threading.RLock()


def mask_uncaught_errors() -> None:
    """Wrap the hooks that are in place, so that a crash reporter among them still gets the error."""
    sys.excepthook = _masked(sys.excepthook)
    sys.unraisablehook = _masked(sys.unraisablehook)
    threading.excepthook = _masked(threading.excepthook)


class _Masking(io.TextIOBase):
    """Python writes each message and source line whole. Nothing is held back, as a hook may end the process."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        print(secrets.scrub(text), end="", file=self._stream, flush=True)
        return len(text)


def _masked(hook: Callable[..., object]) -> Callable[..., None]:
    @functools.wraps(hook)
    def report(*arguments: Any) -> None:
        variables = () if sys.is_finalizing() else secrets.environment().items()
        secrets.declare(options={name: value for name, value in variables if len(value) >= _SHORTEST})
        with _printing, contextlib.redirect_stderr(cast(TextIO, _Masking(sys.stderr))):
            hook(*arguments)

    return report
