"""Ctrl-C while no job is running: the command cleans up, prints no traceback, and exits with 130.

This module is loaded before anything slow, so it imports only the standard library.
"""

import contextlib
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

STATUS = 128 + signal.SIGINT

interrupted = False
"""Whether the command has been interrupted. Libraries turn that into other errors, which are then not worth showing."""


def exit_at_once(number: int, frame: FrameType | None) -> NoReturn:
    """A handler that ends the process, which is as safe as any crash."""
    os._exit(128 + number)


def interrupt(number: int, frame: FrameType | None) -> NoReturn:
    """A handler that raises `KeyboardInterrupt`. A second signal ends the process."""
    _note(number, frame)
    sys.unraisablehook = functools.partial(_raise_later, sys.unraisablehook)
    raise KeyboardInterrupt


@contextlib.contextmanager
def handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Meanwhile, Ctrl-C calls `handler`, unless the process was started with it ignored."""
    earlier = signal.getsignal(signal.SIGINT)
    is_ours = earlier != signal.SIG_IGN and threading.current_thread() is threading.main_thread()
    if is_ours:
        signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        if is_ours and signal.getsignal(signal.SIGINT) is handler:
            signal.signal(signal.SIGINT, earlier)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """For work that cannot be undone halfway. Ctrl-C takes effect after it."""
    with handled_by(_note):
        yield
    if interrupted:
        raise KeyboardInterrupt


def _raise_later(earlier: Callable[[Any], object], unraisable: Any) -> None:
    """The signal may come in a finaliser or a garbage collector's callback, where Python would print it and go on."""
    if isinstance(unraisable.exc_value, KeyboardInterrupt):
        sys.unraisablehook = earlier
        signal.signal(signal.SIGINT, interrupt)
        threading.Timer(0.01, os.kill, [os.getpid(), signal.SIGINT]).start()


def _note(number: int, frame: FrameType | None) -> None:
    global interrupted
    interrupted = True
    signal.signal(number, exit_at_once)
