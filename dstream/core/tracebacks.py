"""Masks secrets in what Python itself prints for an error that nothing catches, in any thread."""

import contextlib
import functools
import io
import sys
import threading
from collections.abc import Callable
from typing import Any

from dstream.core import secrets

_SHORTEST = 6
"""A variable's name is only a hint, and `TOKENIZERS_PARALLELISM=false` must not hide every "false"."""

_printing = threading.RLock()


def mask_uncaught_errors() -> None:
    """Wrap the hooks that are in place, so that a crash reporter among them still gets the error."""
    sys.excepthook = _masked(sys.excepthook)
    sys.unraisablehook = _masked(sys.unraisablehook)
    threading.excepthook = _masked(threading.excepthook)


def _masked(hook: Callable[..., object]) -> Callable[..., None]:
    @functools.wraps(hook)
    def report(*arguments: Any) -> None:
        printed = io.StringIO()
        with _printing:
            try:
                with contextlib.redirect_stderr(printed):
                    hook(*arguments)
            finally:
                variables = secrets.environment().items()
                secrets.declare(options={name: value for name, value in variables if len(value) >= _SHORTEST})
                print(secrets.scrub(printed.getvalue()), end="", file=sys.stderr, flush=True)

    return report
